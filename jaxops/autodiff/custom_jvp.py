"""Letting a function with a custom derivative, such as `jax.nn.relu`, wait for a lookup.

Its jaxpr and its rule are both fixed to the table's shape, so both are read as views.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import primitives as p

from jaxops import _compat
from jaxops._types import Eqn, Ids, Jaxpr, Rows
from jaxops.autodiff import row_wise
from jaxops.autodiff.deferral import MAX_DEPTH, Capture
from jaxops.autodiff.views import Place, Recipe, Source, View, rows_of
from jaxops.jaxpr import equations
from jaxops.jaxpr.graph import graph_of, open_jit
from jaxops.jaxpr.variables import has_tangent, shape_of
from jaxops.rows.read import read_rows
from jaxops.sharding import mesh


def recipe_for(eqn: Eqn, output: int, k: int, is_nested: bool = False) -> Recipe | None:
    """`row_wise.recipe_for`, for these functions too.

    A rule mostly calls its own function, so the rule of a nested call is read only when it is used.
    """
    if _compat.primitive_of(eqn) is not p.custom_jvp_call_p:
        return row_wise.recipe_for(eqn, output, k)
    moving = [i for i, x in enumerate(eqn.invars) if has_tangent(x.aval)]
    if not moving or moving[0] < eqn.params.get("num_consts", 0):
        return None
    has_rows = [shape_of(x)[:k] == shape_of(eqn.outvars[output])[:k] for x in eqn.invars]

    @functools.cache
    def slope() -> Callable[..., Rows] | None:
        try:
            closed = _trace_tangent(eqn, output, moving)
        except Exception:
            # The rule is the user's, and may raise anything. The call then does not wait, and is
            # refused if a gradient reaches it.
            return None
        return _on_rows(closed, 0, k, [*has_rows, *(has_rows[i] for i in moving)])

    value = _on_rows(_compat.bodies(eqn)[0], output, k, has_rows)
    if not (value and (is_nested or slope())):
        return None

    @jax.custom_jvp
    def combine(ids: Ids, *operands: jax.Array) -> Rows:
        return value(ids, *operands)

    @combine.defjvp
    def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[Rows, Rows]:
        if not (rule := slope()):
            raise ValueError("a custom_jvp rule mixes a table's rows; look rows up outside it")
        return combine(*primals), rule(*primals, *(tangents[1 + i] for i in moving))

    return Recipe([Source(k if x else 0) for x in has_rows], combine)


def _trace_tangent(eqn: Eqn, output: int, moving: Sequence[int]) -> Jaxpr:
    def tangent(primals: list[jax.Array], tangents: list[jax.Array]) -> jax.Array:
        def call(*values: jax.Array) -> jax.Array:
            given = dict(zip(moving, values, strict=True))
            return equations.bind(eqn, [given.get(i, x) for i, x in enumerate(primals)])[output]

        return jax.jvp(call, [primals[i] for i in moving], tangents)[1]

    types = [x.aval for x in eqn.invars]
    with equations.context_of(eqn):
        return jax.make_jaxpr(tangent)(types, [types[i].to_tangent_aval() for i in moving])


def _on_rows(
    closed: Jaxpr, output: int, k: int, has_rows: Sequence[bool]
) -> Callable[..., Rows] | None:
    """From ids, and those rows of the inputs that have rows, to those rows of the output."""
    graph = graph_of(closed).expanded(open_jit)
    if len(graph.inputs) != len(has_rows) or any(eqn.effects for eqn in graph.eqns):
        return None
    given = {var: i for i, var in enumerate(graph.inputs) if has_rows[i]}
    from_rows, others = set(given), []
    for eqn in graph.eqns:
        if from_rows.isdisjoint(eqn.invars):
            others.append(eqn)
        else:
            from_rows.update(eqn.outvars)
    capture = Capture(functools.partial(recipe_for, is_nested=True), graph.makers)
    view = capture.view(graph.outputs[output], k, MAX_DEPTH)
    for leaf, route in view.leaves(only_trained=False):
        var = capture.variables[leaf]
        if var in from_rows and (var not in given or route or leaf.row_axes != k):
            return None
    beside = {leaf: var for leaf, var in capture.variables.items() if var not in from_rows}
    rest = dataclasses.replace(graph, eqns=others, outputs=list(beside.values()))

    def run(ids: Ids, *operands: jax.Array) -> Rows:
        values = rest.evaluate(operands, lambda eqn, x: equations.bind(eqn, [*map(mesh.retype, x)]))
        arrays = dict(zip(beside, map(mesh.retype, values), strict=True))

        def read(leaf: View, place: Place) -> Rows:
            if leaf not in arrays:
                return operands[given[capture.variables[leaf]]]
            array = arrays[leaf]
            return (
                read_rows(jnp.asarray(array), place.ids, leaf.row_axes) if leaf.row_axes else array
            )

        return rows_of(view, Place(ids, jnp.ones_like(ids, bool)), read)

    return run
