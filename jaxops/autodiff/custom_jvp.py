"""Letting a function with a custom derivative, such as `jax.nn.relu`, wait for a lookup.

The function's jaxpr and its derivative rule were both traced for the whole table. To run them on a
few rows, we turn each into a view, and read that view's rows.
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
from jaxops.autodiff.views import Recipe, RowRequest, Source, View, rows_of
from jaxops.jaxpr import equations
from jaxops.jaxpr.graph import graph_of, open_jit
from jaxops.jaxpr.variables import has_tangent, shape_of
from jaxops.rows.read import read_rows
from jaxops.sharding import mesh


def recipe_for(eqn: Eqn, output: int, k: int, is_nested: bool = False) -> Recipe | None:
    """`row_wise.recipe_for`, extended to calls of a `custom_jvp` function.

    A derivative rule mostly calls its own function again. Tracing the rule of that nested call at
    once would never end, so it is traced only when JAX asks for it.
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
    """The jaxpr as a function of just some rows; None if it mixes rows.

    The function takes ids, and then each input: its rows at those ids if it `has_rows`, and else
    all of it. It gives the output's rows at the same ids.
    """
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
    for leaf, index_map in view.leaves(only_trained=False):
        var = capture.variables[leaf]
        if var in from_rows and (var not in given or index_map or leaf.row_axes != k):
            return None
    beside = {leaf: var for leaf, var in capture.variables.items() if var not in from_rows}
    rest = dataclasses.replace(graph, eqns=others, outputs=list(beside.values()))

    def run(ids: Ids, *operands: jax.Array) -> Rows:
        values = rest.evaluate(operands, lambda eqn, x: equations.bind(eqn, [*map(mesh.retype, x)]))
        arrays = dict(zip(beside, map(mesh.retype, values), strict=True))

        def read(leaf: View, request: RowRequest) -> Rows:
            if leaf not in arrays:
                return operands[given[capture.variables[leaf]]]
            array = arrays[leaf]
            return (
                read_rows(jnp.asarray(array), request.ids, leaf.row_axes)
                if leaf.row_axes
                else array
            )

        return rows_of(view, RowRequest(ids, jnp.ones_like(ids, bool)), read)

    return run
