"""Running a function on padded rows as if the padding were not there.

A compiled step has a fixed number of rows, of which only the first few are real. The function is
traced twice, for two lengths of each table. Comparing the two jaxprs shows which axes count rows.
Every reduction over such an axis then gets a mask, and anything else that mixes rows, or that
depends on their number, is refused.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params
from jax.extend.core import primitives as p

from jaxops import _checks
from jaxops._types import Array, Atom, Jaxpr, PyTree, Scalar
from jaxops.tracing import jaxprs
from jaxops.tracing.primitives import IDENTITIES, Trait, has


class Padded(NamedTuple):
    """One table's rows: how many there are with the padding, and how many are real."""

    length: int
    size: jax.Array


class MixesRows(Exception):
    """The function's result on the real rows would depend on the padding."""


_Tables = Mapping[float, Padded]
"""By the factor by which the table is longer in the second trace."""
_Step = Callable[[Sequence[Array]], Sequence[Array]]

_AXIS_PARAMS = ("axis", "axes", "dimension", "dimensions")
_WINDOW_PARAMS = {"dimension_numbers", "window_dimensions", "padding_config", "fft_type"}


def ignoring_padding(
    fun: Callable[..., PyTree], args: PyTree, longer_args: PyTree, tables: _Tables
) -> PyTree:
    """`fun(*args)`, with real rows that do not depend on the padding.

    Args:
        fun: The function.
        args: Its arguments, in which each table has at least two rows.
        longer_args: Their types, with the rows of each table multiplied by its key in `tables`.
        tables: The rows of each table.

    Raises:
        MixesRows: If masks cannot keep the padding out.
    """
    closed, result = jax.make_jaxpr(fun, return_shape=True)(*args)
    step = _rewrite(closed, jax.make_jaxpr(fun)(*longer_args), tables) or _evaluator(closed)
    return jax.tree.unflatten(jax.tree.structure(result), step(jax.tree.leaves(args)))


def _evaluator(closed: Jaxpr) -> _Step:
    jaxpr, consts = jaxprs.open_jaxpr(closed)
    return lambda args: jax.core.eval_jaxpr(jaxpr, consts, *args)


def _rewrite(closed: Jaxpr, closed_longer: Jaxpr, tables: _Tables) -> _Step | None:
    """The jaxpr with masks; None if it needs none."""
    (jaxpr, consts), (longer, longer_consts) = map(jaxprs.open_jaxpr, (closed, closed_longer))
    if jaxpr is longer:
        return None
    if [eqn.primitive for eqn in jaxpr.eqns] != [eqn.primitive for eqn in longer.eqns]:
        raise MixesRows("chooses its operations by the number of rows")
    _check_constants([*consts, *jaxpr.outvars], [*longer_consts, *longer.outvars])
    steps = [_rewrite_equation(a, b, tables) for a, b in zip(jaxpr.eqns, longer.eqns, strict=True)]
    if not any(steps):
        return None

    def apply(position: int, operands: list[Array]) -> Sequence[Array]:
        step = steps[position]
        return step(operands) if step else jaxprs.bind(jaxpr.eqns[position], operands)

    return lambda args: jaxprs.evaluate(closed, args, apply)


def _rewrite_equation(eqn: JaxprEqn, longer: JaxprEqn, tables: _Tables) -> _Step | None:
    primitive, params = eqn.primitive, eqn.params
    _check_constants(eqn.invars, longer.invars)
    inputs = list(map(_row_axes, eqn.invars, longer.invars))
    if primitive is p.jit_p:
        return _rewrite(params["jaxpr"], longer.params["jaxpr"], tables)
    if primitive is p.cond_p:
        return _cond(params["branches"], longer.params["branches"], tables)
    if bodies := list(zip(jaxprs_in_params(params), jaxprs_in_params(longer.params), strict=True)):
        is_scan_over_rows = params.get("length") != longer.params.get("length")
        is_scatter = has(eqn, Trait.SCATTERS) and any(inputs)
        if is_scan_over_rows or is_scatter or any(_rewrite(a, b, tables) for a, b in bodies):
            raise MixesRows(f"combines rows inside {primitive}")
        if has(eqn, Trait.WRAPS_BODY):
            return None
    if not any(inputs):
        return None
    if primitive in IDENTITIES:
        return _masked(eqn, inputs, [params["axes"]], tables)
    if primitive is p.dot_general_p:
        return _masked(eqn, inputs, params["dimension_numbers"][0], tables)
    if eqn.outvars and not _is_row_wise(eqn, inputs, _row_axes(eqn.outvars[0], longer.outvars[0])):
        raise MixesRows(f"combines rows with {primitive}")
    return None


def _cond(branches: Sequence[Jaxpr], longer: Sequence[Jaxpr], tables: _Tables) -> _Step | None:
    steps = [_rewrite(a, b, tables) for a, b in zip(branches, longer, strict=True)]
    if not any(steps):
        return None
    calls = [step or _evaluator(branch) for step, branch in zip(steps, branches, strict=True)]
    return lambda args: lax.switch(args[0], calls, args[1:])


def _masked(
    eqn: JaxprEqn,
    inputs: Sequence[dict[int, float]],
    reduced: Sequence[Sequence[int]],
    tables: _Tables,
) -> _Step | None:
    """A reduction that sees its identity in place of the padding."""
    masks = [
        {axis: factor for axis, factor in rows.items() if axis in axes}
        for rows, axes in zip(inputs, reduced, strict=True)
    ]

    def mask(x: jax.Array, axes: dict[int, float]) -> jax.Array:
        for axis, factor in axes.items():
            length, size = tables[factor]
            fill: Scalar = IDENTITIES.get(eqn.primitive, 0)
            if math.isinf(fill):  # With no real row, an infinity would get into the state.
                fill = jnp.where(size > 0, fill, 0)
            position = lax.broadcasted_iota(jnp.int32, x.shape, axis)
            is_real = position < size * (x.shape[axis] // length)
            x = jnp.where(is_real, x, jnp.asarray(fill).astype(x.dtype))
        return x

    return (lambda args: jaxprs.bind(eqn, list(map(mask, args, masks)))) if any(masks) else None


def _is_row_wise(
    eqn: JaxprEqn, inputs: Sequence[dict[int, float]], output: dict[int, float]
) -> bool:
    """Whether each row of the result comes from the same row of the operands."""
    primitive, params = eqn.primitive, eqn.params
    if has(eqn, Trait.MOVES_AXES):
        return True
    shapes, result = list(map(jaxprs.shape, eqn.invars)), jaxprs.shape(eqn.outvars[0])
    if primitive is p.reshape_p:
        # Later axes may be folded into the row axis. That keeps the real rows at its front.
        before = [math.prod(shapes[0][:axis]) for axis in inputs[0]]
        return not params["dimensions"] and before == [math.prod(result[:axis]) for axis in output]
    rows = {axis for axes in inputs for axis in axes}
    named = [np.ravel(params[key]) for key in _AXIS_PARAMS if params.get(key) is not None]
    if named:
        return rows.isdisjoint(np.concatenate(named).tolist())
    if primitive is p.slice_p:
        steps = params["strides"] or (1,) * len(result)
        is_whole = all(result[axis] == shapes[0][axis] and steps[axis] == 1 for axis in rows)
        return is_whole and output == inputs[0]
    is_elementwise = all(
        not shape
        or (len(shape) == len(result) and all(map(lambda a, b: a in (1, b), shape, result)))
        for shape in shapes
    )
    return (
        is_elementwise and _WINDOW_PARAMS.isdisjoint(params) and primitive is not p.dynamic_slice_p
    )


def _row_axes(atom: Atom, longer: Atom) -> dict[int, float]:
    """The axes that count rows, each with its table's factor."""
    shapes = getattr(atom.aval, "shape", ()), getattr(longer.aval, "shape", ())
    if len(shapes[0]) != len(shapes[1]):
        raise MixesRows("chooses its shapes by the number of rows")
    return {axis: b / a for axis, (a, b) in enumerate(zip(*shapes, strict=True)) if a != b}


def _check_constants(values: Sequence[Atom], longer: Sequence[Atom]) -> None:
    def is_same(a: Atom, b: Atom) -> bool:
        if isinstance(a, Literal) and isinstance(b, Literal):
            return np.asarray(a.val).tobytes() == np.asarray(b.val).tobytes()
        if a is b or not (_checks.is_array(a) and _checks.is_array(b)):
            return True
        if _checks.is_traced(a) or _checks.is_traced(b) or not jnp.issubdtype(a.dtype, jnp.number):
            return a.shape == b.shape
        return np.asarray(a).tobytes() == np.asarray(b).tobytes()

    if len(values) != len(longer) or not all(map(is_same, values, longer)):
        raise MixesRows("uses the number of rows, as a mean over the table does")
