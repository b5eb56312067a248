"""The few numbers that only a real GPU can choose. `benchmarks/on_device.py` tries others."""

import dataclasses
import math


@dataclasses.dataclass
class Tuning:
    """Only `own` changes any bits of a result, and those only through a sum along a row."""

    block: int = 128
    """Threads in a block."""
    own: int = 4
    """Values of a row that a lane should hold."""
    flight: int = 4
    """Rows that a group loads at a time, when it sums them."""
    chunk: int = 8
    """In a long batch, the sorted positions that each group looks at for the start of a run."""
    most_comparisons: int = 2**28
    """Ids are sorted in one launch, by comparing all pairs, if that takes no more than this."""


TUNING = Tuning()
_WARP = 32


def row_layout(width: int, stretch: int = 1) -> dict[str, int]:
    """The constants of `device/tiles.cuh`. For a wide row, a lane may hold `stretch` times more."""
    vector = math.gcd(width, 4)
    lanes = min(1 << (math.ceil(width / max(TUNING.own, vector)) - 1).bit_length(), _WARP)
    vectors = min(math.ceil(width / (lanes * vector)), max(stretch * TUNING.own // vector, 1))
    own, flight = vectors * vector, TUNING.flight
    return {"kWidth": width, "kLanes": lanes, "kVector": vector, "kOwn": own, "kFlight": flight}
