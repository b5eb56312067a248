"""Finding a hint again after a tree map has flattened and rebuilt its `RowSparse`."""

import dataclasses
import operator
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxops._types import Leaf, PartialShape, Table
from jaxops.rows.batch import Batch


class Offer(NamedTuple):
    table: Table
    result: Table
    """The table plus the update."""
    is_rounded: bool = False
    """Whether the update was first rounded, with the gradient's `rounding_key`."""


@dataclasses.dataclass(eq=False)
class Hint:
    leaves: Sequence[Leaf]
    """The leaves of the `RowSparse`. The hint holds only for these very objects."""
    shape: PartialShape
    """What the batch says of its ids is true only for a table of this shape."""
    batch: Batch
    offer: Offer | None = None
    rounding_key: jax.Array | None = None


# The key is the identity of the last leaf. An entry lasts while some RowSparse holds its hint.
_HINTS: weakref.WeakValueDictionary[int, Hint] = weakref.WeakValueDictionary()


def register(hint: Hint) -> Hint | None:
    """The hint for its `RowSparse` to hold; None if the arrays are concrete.

    Concrete arrays can be donated, and a hint would keep memory in use beside them.
    """
    if not isinstance(hint.leaves[-1], jax.core.Tracer):
        return None
    if hint.shape[0] is None:
        # It may yet be added to a table that lacks some of its rows, which a merge must drop.
        hint.batch = hint.batch.replace(is_merged=False)
    _HINTS[id(hint.leaves[-1])] = hint
    return hint


def find(leaves: Sequence[Leaf], shape: PartialShape) -> Hint | None:
    hint = _HINTS.get(id(leaves[-1]))
    is_same = hint and hint.shape == shape and all(map(operator.is_, hint.leaves, leaves))
    return hint if is_same else None
