"""What pickles from the first two releases need, which no new state does.

A pickle names the function that rebuilds each object, and `pickle.loads` offers no hook. So this
module, which is imported with the package, changes what two of those names stand for.
"""

from typing import Any

from jaxops._static import Static, static
from jaxops.ops import accumulator_state
from jaxops.transforms.accumulate_gradients import AccumulateGradientsState

# Old pickles rebuild an accumulator's settings with `jaxops.ops.accumulator_state._static`.
accumulator_state._static = static  # type: ignore[attr-defined]


def _new_state(cls: type, accumulator: Any, inner_state: Any, updated: Any) -> Any:
    """Clears the `max_staleness` of 0 in old pickles, which `init` leaves out of the structure."""
    settings = getattr(accumulator, "settings", None)
    if isinstance(settings, Static) and settings.value.max_staleness is not None:
        accumulator = accumulator_state.without_staleness(accumulator)
    return tuple.__new__(cls, (accumulator, inner_state, updated))


AccumulateGradientsState.__new__ = staticmethod(_new_state)  # type: ignore[assignment]
