"""The few numbers that only a real GPU can choose. `benchmarks/on_device.py` tries others."""

import dataclasses
import math


@dataclasses.dataclass
class Tuning:
    """Only `own` and `small_lookup` can change the order of a sum, and so the bits of a result."""

    block: int = 128
    """Threads in a block."""
    own: int = 4
    """Values of a row that a lane should hold."""
    flight: int = 4
    """Rows that a group loads at a time, when it sums them."""
    chunk: int = 8
    """The sorted positions that each group looks at for the start of a run."""
    few_threads: int = 2**21
    """Up to this many threads, each position gets a group of its own instead, to fill the GPU."""
    resident_threads: int = 2**18
    """About as many as a GPU runs at once. They share work whose amount only the GPU knows."""
    most_comparisons: int = 2**28
    """Ids are sorted in one launch, by comparing all pairs, if that takes no more than this."""
    small_array: int = 2**20
    """With no more values than this, an array is quicker to copy than a launch is to start."""
    small_lookup: int = 2**20
    """If bags of one length have no more values than this in all their rows, XLA pools them. It
    can fuse them with the work around them, and with the bags of other tables."""


TUNING = Tuning()
WARP = 32
# A row that can keep this many lanes busy gets several warps, up to that many lanes.
_FEWEST_IN_BLOCK, _MOST_IN_BLOCK = 128, 256


def row_layout(width: int, stretch: int = 1) -> dict[str, int]:
    """The constants of `device/tiles.cuh`. For a wide row, a lane may hold `stretch` times more."""
    vector = math.gcd(width, 4)
    lanes = 1 << (math.ceil(width / max(TUNING.own, vector)) - 1).bit_length()
    lanes = min(lanes, _MOST_IN_BLOCK if lanes >= _FEWEST_IN_BLOCK else WARP)
    vectors = min(math.ceil(width / (lanes * vector)), max(stretch * TUNING.own // vector, 1))
    own, flight = vectors * vector, TUNING.flight
    return {"kWidth": width, "kLanes": lanes, "kVector": vector, "kOwn": own, "kFlight": flight}
