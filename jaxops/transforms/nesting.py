"""Refusing one of our wrappers inside another that has to go inside it.

From the outside in, the order is `accumulate_gradients` and `stochastic_rounding`, in either order,
and then one of `exact` and `lazy`. What a wrapper holds shows in the state of its inner optimizer.
"""

from collections.abc import Iterable

import optax

from jaxops.transforms.accumulate_gradients import AccumulateGradientsState
from jaxops.transforms.exact_state import ExactState
from jaxops.transforms.stochastic_rounding import StochasticRoundingState
from jaxops.transforms.wrapping import find_states

ACCUMULATE_AROUND_EXACT = "jaxops.accumulate_gradients(jaxops.exact(...), ...)"
_AROUND_EXACT = {
    AccumulateGradientsState: ACCUMULATE_AROUND_EXACT,
    StochasticRoundingState: "jaxops.stochastic_rounding(jaxops.exact(...))",
    ExactState: "one exact for all the tables, or optax.partition around several",
}


def check_inside_exact(inner_state: optax.OptState) -> None:
    for node in find_states(inner_state, tuple(_AROUND_EXACT)).values():
        raise ValueError(
            f"{type(node).__name__} cannot be inside exact, whose update must be applied as it is; "
            f"use {_AROUND_EXACT[type(node)]} instead"
        )


def check_inside_lazy(inner_state: optax.OptState) -> None:
    if find_states(inner_state, ExactState):
        raise ValueError(
            "exact takes the place of lazy, and cannot go inside it; put the whole chain inside "
            "jaxops.exact(...) instead"
        )


def check_slots_of_lazy(inner_state: optax.OptState, slot_paths: Iterable[str]) -> None:
    """`accumulate_gradients` resets its sums inside a loop, where no analysis would follow them."""
    windows = tuple(find_states(inner_state, AccumulateGradientsState))
    if any(path.startswith(windows) for path in slot_paths):
        raise ValueError(
            "lazy cannot accumulate gradients, because each step has other rows; use "
            "jaxops.accumulate_gradients(jaxops.lazy(...), ...) instead"
        )
