"""Following a zero gradient through an optimizer's jaxpr.

A variable has rows if its shape differs between two traces, as `analysis/` explains. Each such
variable gets a `Sum`, which says what it holds for an idle row. A variable that is no such sum gets
the equation to blame instead. That is an error only if it reaches a result, since `g * f(anything)`
is still zero.

Every other variable is the same for all rows, as a rate or a norm is. It is simply computed, if a
sum needs it for a factor. That is right only if no idle row has a part in it, so a reduction over
rows must get nothing but its identity from them.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.core import primitives as p

from jaxops import _checks, _compat
from jaxops._types import Eqn, Var
from jaxops.jaxpr import equations
from jaxops.jaxpr.dataflow import chosen, dataflow_of, fold
from jaxops.jaxpr.primitives import IDENTITIES, Trait, broadcast_axes, has, is_copy, is_understood
from jaxops.jaxpr.variables import is_of, shape_of
from jaxops.sharding import mesh
from jaxops.transforms.analysis.padding import masked_equation
from jaxops.transforms.analysis.row_axes import (
    MixesRows,
    RowAxes,
    is_row_wise,
    paired_equations,
    row_axes,
)
from jaxops.transforms.analysis.traces import Traces
from jaxops.transforms.exact import algebra
from jaxops.transforms.exact.algebra import Factor, Sum
from jaxops.transforms.exact_state import CONSTANT


class Nonlinear(NamedTuple):
    """Some other function of a row's own arrays."""

    cause: Eqn


Idle: TypeAlias = Sum | Nonlinear


class RowType(NamedTuple):
    """What is needed of a table to make factors for its rows."""

    row_axes: int
    rank: int
    dtype: np.dtype
    """The dtype that the factors are computed in."""
    is_narrow: bool
    """Whether the table or its gradient has under 32 bits, so that its updates are rounded so."""


class IdleRows:
    """What each variable of a traced update holds for an idle row.

    `types` has each table's `RowType`, keyed by the table's growth. The variables are those of
    `self.graph`.
    """

    def __init__(self, traces: Traces, types: Mapping[int, RowType], reads_arrays: bool):
        self._flow, longer = (
            dataflow_of(x, reads_arrays=reads_arrays) for x in (traces.closed, traces.longer)
        )
        self._types, self._padded, self.graph = types, traces.args.tables, self._flow.graph
        self._twins = dict(paired_equations(self.graph, longer.graph))
        inputs = zip(self.graph.inputs, jax.tree.leaves(traces.args.padded), strict=True)
        self._values = self.graph.constants | dict(inputs)
        self.idle: dict[Var, Idle] = {}

    def follow(self, inputs: Mapping[Var, Sum]) -> None:
        """Fills in `idle` for every variable with rows, given the sums for the arguments.

        Raises:
            MixesRows: If an idle row has a part in anything but its own results.
        """
        self.idle.update(inputs)
        for eqn in self.graph.ancestors(self.graph.outputs):
            twin = self._twins[eqn]
            operands = list(map(row_axes, eqn.invars, twin.invars))
            results = list(map(row_axes, eqn.outvars, twin.outvars))
            if self._reduces_rows(eqn, operands):
                self._check_reduction(eqn, operands)
            elif any(operands + results):
                self._check_row_wise(eqn, operands, results)
            for var, axes in zip(eqn.outvars, results, strict=True):
                if axes:
                    value = self._idle(eqn, axes)
                    self.idle[var] = self._blame(eqn) if value is None else value

    def describe(self, eqn: Eqn) -> str:
        line = equations.user_line([*self._flow.callers[eqn], eqn], or_in="optax")
        return f"{_compat.name_of(eqn)} ({line})"

    def _blame(self, eqn: Eqn) -> Nonlinear:
        idle = map(self.idle.get, eqn.invars)
        return next((x for x in idle if isinstance(x, Nonlinear)), Nonlinear(eqn))

    @staticmethod
    def _reduces_rows(eqn: Eqn, operands: Sequence[RowAxes]) -> bool:
        if eqn.primitive is p.dot_general_p:
            reduced = eqn.params["dimension_numbers"][0]
        else:
            reduced = [eqn.params["axes"]] if eqn.primitive in IDENTITIES else []
        return any(
            not rows.keys().isdisjoint(x) for rows, x in zip(operands, reduced, strict=False)
        )

    def _check_reduction(self, eqn: Eqn, operands: Sequence[RowAxes]) -> None:
        identity, first = IDENTITIES.get(eqn.primitive, 0), eqn.invars[0]
        if is_of(first, np.bool_):
            identity = identity > 0 if math.isinf(identity) else bool(identity)
        elif eqn.primitive is p.reduce_max_p and self._made_by(first, p.abs_p, p.square_p):
            identity = 0
        if identity not in [self._number(x) for x in eqn.invars if x in self.idle]:
            raise MixesRows(
                f"has a reduction that idle rows would feed, {self.describe(eqn)}, as a trust "
                "ratio has, or clipping that comes after momentum or weight decay"
            )

    def _check_row_wise(self, eqn: Eqn, operands: list[RowAxes], results: list[RowAxes]) -> None:
        if has(eqn, Trait.RANDOM) or eqn.primitive is p.random_gamma_p:
            raise MixesRows(f"draws random numbers for each row, with {self.describe(eqn)}")
        is_within_rows = eqn.primitive in IDENTITIES or eqn.primitive is p.dot_general_p
        is_apart = is_within_rows or is_row_wise(eqn, operands, results)
        if not is_apart or any(len(axes) > 1 for axes in results):
            raise MixesRows(f"has {self.describe(eqn)}, which is not known to treat rows apart")

    def _idle(self, eqn: Eqn, axes: RowAxes) -> Idle | None:
        result, numbers = eqn.outvars[0], list(map(self._number, eqn.invars))
        if self._gives_zero(eqn, numbers):
            return {}
        if not (len(eqn.outvars) == 1 and eqn.invars):
            return None
        if eqn.primitive is p.select_n_p and eqn.invars[0] in self.idle and numbers[0] is not None:
            return self.idle[eqn.invars[chosen(eqn, numbers[0])]]
        if None not in numbers and (number := fold(eqn, numbers)) is not None:
            return {CONSTANT: number} if number else {}
        if list(axes) != [0] or (own := self._types.get(axes[0])) is None:
            return None
        if len(shape_of(result)) > own.rank or not _is_real(result):
            return None
        if is_copy(eqn):
            return self._copied(eqn, own)
        if eqn.primitive not in _RULES or not is_understood(eqn):
            return None
        operands = [self._operand(var, own) for var in eqn.invars]
        sums = [x for x in operands if isinstance(x, dict)]
        if len(sums) < len(operands):
            return None
        value = _RULES[eqn.primitive](eqn, *sums)
        return value if is_of(result, jnp.floating) or any(value is x for x in sums) else None

    def _gives_zero(self, eqn: Eqn, numbers: Sequence[float | None]) -> bool:
        is_zero = [self.idle.get(var) == {} for var in eqn.invars]
        if eqn.primitive in (p.mul_p, p.and_p, p.dot_general_p):
            return any(is_zero)
        if eqn.primitive is p.div_p:
            return is_zero[0]
        if eqn.primitive is p.select_n_p:
            return all(number == 0 for number in numbers[1:]) and all(is_zero[1:])
        if eqn.primitive is p.min_p:
            return self._clips_zero(*eqn.invars) or self._clips_zero(*eqn.invars[::-1])
        return has(eqn, Trait.KEEPS_ZERO) and all(is_zero)

    def _clips_zero(self, limit: Var, raised: Var) -> bool:
        """Whether `min(limit, raised)` is `min(limit, max(-limit, 0))`, for a traced limit."""
        if limit in self.idle or not (larger := self._made_by(raised, p.max_p)):
            return False
        origin = self.graph.origin(limit, is_copy)
        for low, x in (larger.invars, larger.invars[::-1]):
            negated = self._made_by(low, p.neg_p)
            is_limit = negated and self.graph.origin(negated.invars[0], is_copy) is origin
            if is_limit and self.idle.get(x) == {}:
                _checks.report(self._value(limit) >= 0, "a gradient's limit must not be negative")
                return True
        return False

    def _copied(self, eqn: Eqn, own: RowType) -> Idle | None:
        old, new = eqn.invars[0], eqn.outvars[0]
        if old not in self.idle:  # This is a broadcast to the rows.
            axes = broadcast_axes(eqn)
            if axes is None:
                return None
            sizes = dict(zip(axes, shape_of(old), strict=True))
            shape = [sizes.get(axis, 1) for axis in range(len(shape_of(new)))]
            return self._shared(old, shape, own)
        value = self.idle[old]
        if old.aval.dtype != new.aval.dtype and isinstance(value, dict):
            is_exact = is_of(old, jnp.floating) or algebra.constant(value) is not None
            is_wide = new.aval.dtype.itemsize >= 4 or own.is_narrow
            is_switch = is_of(old, np.bool_) and is_of(new, jnp.integer)
            return (
                value if is_switch or (is_exact and is_wide and is_of(new, jnp.floating)) else None
            )
        return value if _keeps_axes(eqn) else None

    def _operand(self, var: Var, own: RowType) -> Idle | None:
        return self.idle[var] if var in self.idle else self._shared(var, shape_of(var), own)

    def _shared(self, var: Var, shape: Sequence[int], own: RowType) -> Sum | None:
        """A variable that all rows share, as a constant. It meets the rows with this `shape`."""
        if (number := self._number(var)) is not None:
            return {CONSTANT: number}
        if not _is_real(var) or math.prod(shape[: own.row_axes]) != 1:
            return None
        # Inside `shard_map`, JAX marks a value as varying just because it meets a shard's rows.
        var = self.graph.origin(var, lambda eqn: eqn.primitive.name == "pvary")
        value = mesh.replicate(jnp.asarray(self._value(var)).astype(own.dtype))
        row = (*shape, *[1] * own.rank)[own.row_axes : own.rank]
        return {CONSTANT: value.reshape(() if value.size == 1 else row)}

    def _number(self, var: Var) -> float | None:
        """The number that fills the variable's idle rows, if that is known while tracing."""
        if var not in self.idle:
            return self._flow.numbers.get(var)
        value = self.idle[var]
        number = algebra.constant(value) if isinstance(value, dict) else None
        return number if isinstance(number, float) else None

    def _value(self, var: Var) -> jax.Array:
        for eqn in self.graph.ancestors([var], known=self._values):
            if eqn.effects and eqn.primitive is not p.select_n_p:
                raise MixesRows(f"steers idle rows with {self.describe(eqn)}, which has an effect")
            run = masked_equation(eqn, self._twins[eqn], self._padded)
            with equations.context_of(eqn):
                operands = [self._values[x] for x in eqn.invars]
                results = run(operands) if run else equations.bind(eqn, operands)
            self._values.update(zip(eqn.outvars, results, strict=True))
        return self._values[var]

    def _made_by(self, var: Var, *primitives: Primitive) -> Eqn | None:
        eqn = self.graph.makers.get(self.graph.origin(var, is_copy))
        return eqn if eqn and eqn.primitive in primitives else None


def _is_real(var: Var) -> bool:
    return is_of(var, np.bool_, jnp.integer, jnp.floating)


def _keeps_axes(copy: Eqn) -> bool:
    """Whether the copy moves no axis, and at most adds or drops trailing axes of size 1."""
    old, new = shape_of(copy.invars[0]), shape_of(copy.outvars[0])
    if copy.primitive is p.broadcast_in_dim_p:
        return broadcast_axes(copy) == tuple(range(len(old)))
    is_plain = is_understood(copy) or has(copy, Trait.KEEPS_VALUES)
    return is_plain and all(a == b for a, b in itertools.zip_longest(old, new, fillvalue=1))


def _power(x: Sum | None, exponent: Factor | None) -> Sum | None:
    if x is None or not isinstance(exponent, int | float):
        return None
    if exponent in (-1, -0.5):
        base = _power(x, -exponent)
        return None if base is None else algebra.reciprocal(base)
    if exponent == 2:
        return algebra.multiply(x, x)
    return x if exponent == 1 else algebra.sqrt(x) if exponent == 0.5 else None


def _divide(eqn: Eqn, x: Sum, y: Sum) -> Sum | None:
    inverse = algebra.reciprocal(y)
    return None if inverse is None else algebra.multiply(x, inverse)


def _select(eqn: Eqn, which: Sum, *options: Sum) -> Sum | None:
    position = algebra.constant(which)
    if position is None and any(x is not options[0] for x in options):
        return None
    return algebra.select(0.0 if position is None else position, options)


_RULES: dict[Primitive, Callable[..., Sum | None]] = {
    p.add_p: lambda eqn, x, y: algebra.add(x, y),
    p.add_jaxvals_p: lambda eqn, x, y: algebra.add(x, y),
    p.sub_p: lambda eqn, x, y: algebra.add(x, algebra.scale(y, -1.0)),
    p.neg_p: lambda eqn, x: algebra.scale(x, -1.0),
    p.mul_p: lambda eqn, x, y: algebra.multiply(x, y),
    p.div_p: _divide,
    p.sqrt_p: lambda eqn, x: _power(x, 0.5),
    p.rsqrt_p: lambda eqn, x: _power(x, -0.5),
    p.pow_p: lambda eqn, x, y: _power(x, algebra.constant(y)),
    p.integer_pow_p: lambda eqn, x: _power(x, eqn.params["y"]),
    p.select_n_p: _select,
}
