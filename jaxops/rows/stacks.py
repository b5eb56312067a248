"""Tables whose first few axes together make up a row's id, which counts rows in C order.

A stack of shape `[26, 1000, 16]` with `row_axes=2` has 26,000 rows of 16 values, and `table[2, 5]`
is row 2005. It is not simply reshaped, because XLA would copy it, or move it between devices.
"""

import math
from collections.abc import Sequence
from typing import cast

import jax
from jax import lax

from jaxops._types import Ids, PartialShape, Shape, Shaped, Table
from jaxops.sharding import mesh


def count_rows(shape: PartialShape, row_axes: int) -> int | None:
    """None if it is unknown. Only the first size of a shape can be."""
    return None if shape[0] is None else math.prod(cast(Shape, shape[:row_axes]))


def row_axes_of(table: Shaped, rows: Shaped) -> int:
    """The number of the table's axes that the first axis of `rows` stands for."""
    return table.ndim - rows.ndim + 1


def with_one_row_axis(table: Table, row_axes: int) -> Table:
    """The table with its row axes flattened. A sharded one is kept, as that could move it."""
    return table if row_axes == 1 or mesh.is_sharded(table) else lax.collapse(table, 0, row_axes)


def unravel(ids: Ids, sizes: Shape) -> tuple[jax.Array, ...]:
    """The position on each row axis. For an id out of range, the first is out of range."""
    positions = []
    for size in reversed(sizes[1:]):
        ids, position = divmod(ids, max(size, 1))
        positions.append(position)
    return ids, *reversed(positions)


def ravel(positions: Sequence[jax.Array], sizes: Shape) -> Ids:
    ids = positions[0]
    for position, size in zip(positions[1:], sizes[1:], strict=True):
        ids = ids * size + position
    return ids
