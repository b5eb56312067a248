"""What a rule does from one step to the next that fails when each step has other rows."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives as p

from jaxops._types import Jaxpr
from jaxops.jaxpr.dataflow import COPIES, Dataflow, Number, Value, chosen, flatten, fold
from jaxops.jaxpr.row_axes import MixesRows

Carried = Mapping[int, int]
"""For each argument that is state, the result that takes its place in the next step."""


class ResetsRows(MixesRows):
    """The rule empties or refills the state at `position` on some steps, and uses it on others."""

    def __init__(self, position: int):
        self.position = position


def check_history(closed: Jaxpr, longer: Jaxpr, carried: Carried) -> None:
    """Takes two traces that differ only in the number of rows.

    Raises:
        ResetsRows: If a shared scalar decides, again and again, whether a row's state is dropped.
            Accumulating gradients and SAM do that, and a row that is not listed then misses it.
        MixesRows: If the same random numbers go to the same positions in every step.
    """
    flow = flatten(closed)
    if fixed := _fixed_draws(flow, carried):
        other = flatten(longer).values
        if any(flow.values[i].aval.shape != other[i].aval.shape for i in fixed):
            raise MixesRows("depends on a row's position in the table, through a fixed random key")
    slots = {i: j for i, j in carried.items() if closed.in_avals[i] != longer.in_avals[i]}
    for switch in _switches(flow, carried) if slots else ():
        off, on = (_follow(flow, switch, number) for number in (0, 1))
        for i, j in slots.items():
            for dropping, keeping in ((off, on), (on, off)):
                if keeping.builds_on(i, j) and not dropping.keeps(i, j):
                    raise ResetsRows(i)


def _fixed_draws(flow: Dataflow, carried: Carried) -> list[int]:
    """The positions of the random values whose key never changes."""
    constant = {flow.inputs[i] for i, j in carried.items() if flow.outputs[j] is flow.inputs[i]}
    changing: set[Value] = set()
    for value in flow.values:
        is_new = (value.is_given and value not in constant) or value.primitive is p.rng_uniform_p
        if is_new or not changing.isdisjoint(value.operands):
            changing.add(value)
    return [i for i, value in enumerate(flow.values) if value.is_random and value not in changing]


class _Trend(enum.IntEnum):
    """How a scalar follows the steps."""

    NONE = 0
    ONE_WAY = 1
    """As a step count does, so that a condition on it holds for one stretch of the run."""
    RECURRING = 2


_KEEP_ONE_WAY = {
    *COPIES,
    *(p.add_p, p.sub_p, p.mul_p, p.neg_p, p.max_p, p.min_p, p.clamp_p, p.select_n_p),
    *(p.exp_p, p.log_p, p.pow_p, p.integer_pow_p, p.square_p, p.sqrt_p, p.rsqrt_p),
    *(p.eq_p, p.ne_p, p.lt_p, p.le_p, p.gt_p, p.ge_p, p.is_finite_p),
}


def _switches(flow: Dataflow, carried: Carried) -> list[Value]:
    """The bools and integers that may come back to a value that they had before."""
    trends = {
        flow.inputs[i]: _trend_of(flow.inputs[i], flow.outputs[j]) for i, j in carried.items()
    }
    for value in flow.values:
        if not value.is_scalar or value.number is not None:
            trends[value] = _Trend.NONE
        elif value.is_given and value not in trends:
            trend = _Trend.ONE_WAY if value.is_of(jnp.integer) else _Trend.NONE
            trends[value] = _Trend.RECURRING if value.is_of(np.bool_) else trend
        elif value not in trends:
            trend = max((trends[x] for x in value.operands), default=_Trend.NONE)
            trends[value] = _Trend.RECURRING if trend and not _keeps_one_way(value) else trend
    return [
        value
        for value, trend in trends.items()
        if trend is _Trend.RECURRING and (value.is_of(np.bool_) or value.is_of(jnp.integer))
    ]


def _keeps_one_way(value: Value) -> bool:
    if value.primitive in (p.and_p, p.or_p, p.not_p):
        return value.is_of(np.bool_)
    if value.is_of(jnp.integer) and any(x.is_of(jnp.floating) for x in value.operands):
        return False
    return value.primitive in _KEEP_ONE_WAY or (
        value.primitive is p.div_p and value.is_of(jnp.floating)
    )


def _trend_of(old: Value, new: Value) -> _Trend:
    """One way if the state only counts up, or is only ever set to one constant."""

    def moves(value: Value) -> set[float | str]:
        if value is old or value.number is not None:
            return {"stay" if value.number is None else value.number}
        if value.primitive in COPIES:
            return moves(value.operands[0])
        if value.primitive is p.select_n_p:
            return set().union(*map(moves, value.operands[1:]))
        if value.primitive is p.add_p:
            for start, step in (value.operands, value.operands[::-1]):
                if (step.number or 0) > 0 and moves(start) <= {"stay", "up"}:
                    return {"up"}
        return {"other"}

    found = moves(new) - {"stay"}
    if "up" in found and old.is_of(jnp.integer):
        found.discard(jnp.iinfo(old.aval.dtype).max)
    if "other" in found or len(found) > 1:
        return _Trend.RECURRING
    return _Trend.ONE_WAY if found else _Trend.NONE


class _Flows(NamedTuple):
    """For each result, a bit for each array argument that reaches it."""

    always: list[int]
    """Whatever the other scalars choose."""
    ever: list[int]
    several: int
    """The arguments that reach more than one result."""

    def keeps(self, argument: int, result: int) -> bool:
        return bool(self.always[result] >> argument & 1)

    def builds_on(self, argument: int, result: int) -> bool:
        """Whether the state is kept and is not just passed on, as it is by a skipped step."""
        is_used = self.ever[result] != 1 << argument or self.several >> argument & 1
        return self.keeps(argument, result) and bool(is_used)


def _follow(flow: Dataflow, switch: Value, number: int) -> _Flows:
    numbers: dict[Value, Number] = {}
    always = {x: 0 if x.is_scalar else 1 << i for i, x in enumerate(flow.inputs)}
    ever = dict(always)
    for value in flow.values:
        known = [numbers[x] for x in value.operands]
        numbers[value] = number if value is switch else fold(value, known)
        sources = value.operands if numbers[value] is None else ()
        is_choice = value.primitive is p.select_n_p and bool(sources)
        if is_choice and known[0] is not None:
            sources, is_choice = [sources[chosen(value, known[0])]], False
        for bits in (always, ever):
            bits.setdefault(value, 0)
            for source in sources:
                bits[value] |= bits[source]
        if is_choice and sources[0].is_scalar:
            for source in sources[1:]:
                always[value] &= always[source]
    once = several = 0
    for output in flow.outputs:
        once, several = once | ever[output], several | once & ever[output]
    return _Flows([always[x] for x in flow.outputs], [ever[x] for x in flow.outputs], several)
