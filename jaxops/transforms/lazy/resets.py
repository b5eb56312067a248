"""What an optimizer does from one step to the next that fails when each step has other rows.

Gradient accumulation empties its sums in every eighth step, say. Under `lazy`, only the rows that
the eighth batch lists would be emptied, and the others would carry stale sums into the next window.

Such an optimizer has a *switch*: a scalar that takes the same value again and again, as
`count % 8 == 0` does. We find the switches, and trace the state's flow with each set to 0 and then
to 1. If a slot is built upon in one case and dropped in the other, the optimizer is refused.
`count > 100` is no switch, since it changes only once, as at the end of a warm-up.
"""

import collections
import enum
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives as p

from jaxops._types import Eqn, Jaxpr, Shape, Var
from jaxops.jaxpr.dataflow import Dataflow, chosen, dataflow_of, fold
from jaxops.jaxpr.primitives import Trait, has, is_copy
from jaxops.jaxpr.variables import is_of, is_scalar, shape_of
from jaxops.transforms.analysis.row_axes import MixesRows

Carried = Mapping[int, int]
"""For each argument that is state, the result that takes its place in the next step."""


def check_randomness(flow: Dataflow, longer: Jaxpr, carried: Carried) -> None:
    """Checks an update's random numbers, given two traces that differ only in their rows.

    Raises:
        MixesRows: If the same random numbers go to the same positions in every step.
    """
    shapes = _fixed_draws(flow, carried)
    if shapes and shapes != _fixed_draws(dataflow_of(longer), carried):
        raise MixesRows("depends on a row's position in the table, through a fixed random key")


def find_reset(flow: Dataflow, carried: Carried, slots: Carried) -> int | None:
    """The position of a slot that some switch keeps in some steps and drops in others."""
    for switch in _switches(flow, carried) if slots else ():
        off, on = (_follow(flow, switch, number) for number in (0, 1))
        for i, j in slots.items():
            for dropping, keeping in ((off, on), (on, off)):
                if keeping.builds_on(i, j) and not dropping.keeps(i, j):
                    return i
    return None


def _fixed_draws(flow: Dataflow, carried: Carried) -> list[Shape]:
    """The shapes of the random values whose key never changes."""
    graph = flow.graph
    unchanged = {graph.inputs[i] for i, j in carried.items() if graph.outputs[j] is graph.inputs[i]}
    changing, shapes = set(flow.given) - unchanged, list[Shape]()
    for eqn in graph.eqns:
        if eqn.primitive is p.rng_uniform_p or not changing.isdisjoint(eqn.invars):
            changing.update(eqn.outvars)
        elif has(eqn, Trait.RANDOM):
            shapes += map(shape_of, eqn.outvars)
    return shapes


class _Trend(enum.IntEnum):
    """How a scalar changes from step to step."""

    NONE = 0
    """It does not follow the step count."""
    MONOTONE = 1
    """It goes one way, as a count does, so a condition on it holds for one stretch of the run."""
    RECURRING = 2
    """It may come back to a value that it had before."""


def _switches(flow: Dataflow, carried: Carried) -> list[Var]:
    """The bools and integers that may come back to a value that they had before."""
    graph, trends = flow.graph, collections.defaultdict[Var, _Trend](lambda: _Trend.NONE)
    for i, j in carried.items():
        if is_scalar(graph.inputs[i]):
            trends[graph.inputs[i]] = _trend_of_state(flow, graph.inputs[i], graph.outputs[j])
    for var in filter(is_scalar, flow.given):
        # An integer that the caller passes in is taken for a count, and a bool for a flag.
        if is_of(var, np.bool_, jnp.integer):
            trends.setdefault(var, _Trend.RECURRING if is_of(var, np.bool_) else _Trend.MONOTONE)
    for eqn in graph.eqns:
        if trend := max((trends[x] for x in eqn.invars), default=_Trend.NONE):
            for var in eqn.outvars:
                if is_scalar(var) and flow.numbers[var] is None:
                    trends[var] = trend if _is_aperiodic(eqn, var) else _Trend.RECURRING
    recurring = (var for var, trend in trends.items() if trend is _Trend.RECURRING)
    return [var for var in recurring if is_of(var, np.bool_, jnp.integer)]


def _is_aperiodic(eqn: Eqn, result: Var) -> bool:
    """Whether the equation cannot help to make a periodic value of a count.

    Rounding to an integer can, since `count - 8 * (count // 8)` is a remainder.
    """
    if eqn.primitive in (p.and_p, p.or_p, p.not_p):
        return is_of(result, np.bool_)
    if is_of(result, jnp.integer) and any(is_of(x, jnp.floating) for x in eqn.invars):
        return False
    if eqn.primitive is p.div_p:
        return is_of(result, jnp.floating)
    return is_copy(eqn) or has(eqn, Trait.APERIODIC)


def _trend_of_state(flow: Dataflow, old: Var, new: Var) -> _Trend:
    """Monotone if the state only counts up, or is only ever set to one constant."""

    def moves(var: Var) -> set[float | str]:
        """What may happen to the state: it stays, goes up, is set to a number, or anything else."""
        if var is old:
            return {"stay"}
        if (number := flow.numbers.get(var)) is not None:
            return {number}
        if (eqn := flow.graph.makers.get(var)) is None:
            return {"other"}
        if is_copy(eqn):
            return moves(eqn.invars[0])
        if eqn.primitive is p.select_n_p:
            return set().union(*map(moves, eqn.invars[1:]))
        if eqn.primitive is p.add_p:
            for start, step in (eqn.invars, eqn.invars[::-1]):
                if (flow.numbers.get(step) or 0) > 0 and moves(start) <= {"stay", "up"}:
                    return {"up"}
        return {"other"}

    found = moves(new) - {"stay"}
    if "up" in found and is_of(old, jnp.integer):
        found.discard(jnp.iinfo(old.aval.dtype).max)  # That is where optax's counts stop.
    if "other" in found or len(found) > 1:
        return _Trend.RECURRING
    return _Trend.MONOTONE if found else _Trend.NONE


class _Reach(NamedTuple):
    """For each result, a bit for each array argument that reaches it."""

    always: list[int]
    """The arguments that reach the result whichever way the other scalars' conditions go."""
    ever: list[int]
    several: int
    """The arguments that reach more than one result."""

    def keeps(self, argument: int, result: int) -> bool:
        return bool(self.always[result] >> argument & 1)

    def builds_on(self, argument: int, result: int) -> bool:
        """Whether the old slot is kept and also used. A skipped step only passes it on."""
        is_used = self.ever[result] != 1 << argument or self.several >> argument & 1
        return self.keeps(argument, result) and bool(is_used)


def _follow(flow: Dataflow, switch: Var, number: int) -> _Reach:
    """Which arguments reach which results in a step in which the switch is `number`."""
    graph, numbers = flow.graph, flow.numbers | {switch: number}
    bits = {var: 1 << i for i, var in enumerate(graph.inputs) if not is_scalar(var)}
    always, ever = (collections.defaultdict(int, bits) for _ in range(2))
    for eqn in graph.eqns:
        known = [numbers.get(x) for x in eqn.invars]
        sources, is_choice = eqn.invars, eqn.primitive is p.select_n_p
        if is_choice and known[0] is not None:
            sources, is_choice = [sources[chosen(eqn, known[0])]], False
        for var in eqn.outvars:
            numbers[var] = number if var is switch else fold(eqn, known)
            if numbers[var] is not None:
                continue
            for source in sources:
                always[var] |= always[source]
                ever[var] |= ever[source]
            if is_choice and is_scalar(sources[0]):
                for source in sources[1:]:
                    always[var] &= always[source]
    once = several = 0
    for output in graph.outputs:
        once, several = once | ever[output], several | once & ever[output]
    return _Reach([always[x] for x in graph.outputs], [ever[x] for x in graph.outputs], several)
