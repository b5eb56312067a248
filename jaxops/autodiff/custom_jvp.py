"""Letting a function with a custom derivative, such as `jax.nn.relu`, wait for a lookup.

Its jaxpr and its rule are both fixed to the table's shape, so both are read as views.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from jaxops._types import Array, Atom, Eqn, Ids, Jaxpr, Rows
from jaxops.autodiff import row_wise
from jaxops.autodiff.deferral import MAX_DEPTH, Capture
from jaxops.autodiff.views import Place, Recipe, Source, View, rows_of
from jaxops.jaxpr import jaxprs
from jaxops.jaxpr.flat import flatten
from jaxops.jaxpr.primitives import has_tangent
from jaxops.jaxpr.row_axes import shape_of
from jaxops.rows.read import read_rows
from jaxops.sharding import mesh

NAMES = ("custom_jvp_call", "CustomJVPTraced")


def recipe_for(eqn: Eqn, output: int, k: int, is_nested: bool = False) -> Recipe | None:
    """`row_wise.recipe_for`, for these functions too.

    A rule mostly calls its own function, so the rule of a nested call is read only when it is used.
    """
    if jaxprs.name_of(eqn) not in NAMES:
        return row_wise.recipe_for(eqn, output, k)
    moving = [i for i, x in enumerate(eqn.invars) if has_tangent(x.aval)]
    if not moving or moving[0] < eqn.params.get("num_consts", 0):
        return None
    has_rows = [shape_of(x)[:k] == shape_of(eqn.outvars[output])[:k] for x in eqn.invars]

    @functools.cache
    def slope() -> Callable[..., Rows] | None:
        try:
            closed = _trace_tangent(eqn, output, moving)
        except Exception:  # Whatever the rule does wrong, differentiating it whole will say so.
            return None
        return _on_rows(closed, 0, k, [*has_rows, *(has_rows[i] for i in moving)])

    value = _on_rows(jaxprs.bodies(eqn)[0], output, k, has_rows)
    if not (value and (is_nested or slope())):
        return None

    @jax.custom_jvp
    def combine(ids: Ids, *operands: Array) -> Rows:
        return value(ids, *operands)

    @combine.defjvp
    def _(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Rows, Rows]:
        if not (rule := slope()):
            raise ValueError("a custom_jvp rule mixes a table's rows; look rows up outside it")
        return combine(*primals), rule(*primals, *(tangents[1 + i] for i in moving))

    return Recipe([Source(k if x else 0) for x in has_rows], combine)


def _trace_tangent(eqn: Eqn, output: int, moving: Sequence[int]) -> Jaxpr:
    def tangent(primals: list[Array], tangents: list[Array]) -> jax.Array:
        def call(*values: Array) -> jax.Array:
            given = dict(zip(moving, values, strict=True))
            return jaxprs.bind(eqn, [given.get(i, x) for i, x in enumerate(primals)])[output]

        return jax.jvp(call, [primals[i] for i in moving], tangents)[1]

    types = [x.aval for x in eqn.invars]
    with jaxprs.context_of(eqn):
        return jax.make_jaxpr(tangent)(types, [types[i].to_tangent_aval() for i in moving])


def _on_rows(
    closed: Jaxpr, output: int, k: int, has_rows: Sequence[bool]
) -> Callable[..., Rows] | None:
    """From ids, and those rows of the inputs that have rows, to those rows of the output."""
    flat = flatten(closed, lambda eqn: True, lambda eqn: None)
    if len(flat.invars) != len(has_rows) or any(eqn.effects for eqn in flat.eqns):
        return None
    given = {var: i for i, var in enumerate(flat.invars) if has_rows[i]}
    dependent, others = set(given), []

    def has_input_rows(atom: Atom) -> bool:
        return not isinstance(atom, Literal) and atom in dependent

    for eqn in flat.eqns:
        if any(map(has_input_rows, eqn.invars)):
            dependent.update(eqn.outvars)
        else:
            others.append(eqn)
    makers = {var: eqn for eqn in flat.eqns for var in eqn.outvars}
    capture = Capture(functools.partial(recipe_for, is_nested=True), makers)
    view = capture.view(flat.outvars[output], k, MAX_DEPTH)
    for leaf, route in view.leaves(only_trained=False):
        atom = capture.atoms[leaf]
        if has_input_rows(atom) and (atom not in given or route or leaf.row_axes != k):
            return None
    beside = {leaf: atom for leaf, atom in capture.atoms.items() if not has_input_rows(atom)}
    rest = flat._replace(eqns=others, outvars=list(beside.values()))

    def run(ids: Ids, *operands: Array) -> Rows:
        values = jaxprs.evaluate(
            rest, operands, lambda i, args: jaxprs.bind(others[i], [*map(mesh.retype, args)])
        )
        arrays = dict(zip(beside, map(mesh.retype, values), strict=True))

        def read(leaf: View, place: Place) -> Rows:
            if leaf not in arrays:
                return operands[given[capture.atoms[leaf]]]
            array = arrays[leaf]
            return (
                read_rows(jnp.asarray(array), place.ids, leaf.row_axes) if leaf.row_axes else array
            )

        return rows_of(view, Place(ids, jnp.ones_like(ids, bool)), read)

    return run
