"""A table in the host's memory, as the kernels see it.

A kernel reads and writes such a table in place, across the link to the host. The link is the whole
cost of a step, and a step uses a row several times: in each bag that lists it, in the catch-up and
in the update. So the step first *fetches* the distinct rows that it will read, and at its end puts
them back. In between, a kernel looks each id up in a hash set of the fetched ones:

    fetched ids   7   3   7   9         row 3 is rows[1]
    rows         [7] [3]  -  [9]        row 5 is host[5]

An `Offloaded` has a shape and a dtype, so the code that launches kernels takes it for an array.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._static import STATIC
from jaxops._types import Ids, Rows, Shape, Table


class Fetched(NamedTuple):
    rows: Rows
    ids: Ids
    """They are distinct, with `PAD` in place of each repeat."""
    set: jax.Array
    """The hash set of `device/sets.cuh`, which gives the position of each id."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Offloaded:
    host: Table
    shape: Shape = dataclasses.field(metadata=STATIC)
    """That of `host`, or another of the same size. XLA would copy `host` to reshape it."""
    fetched: Fetched | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.host.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def replace(self, **changes: Any) -> "Offloaded":
        return dataclasses.replace(self, **changes)


def is_offloaded(x: object) -> bool:
    return isinstance(x, Offloaded)
