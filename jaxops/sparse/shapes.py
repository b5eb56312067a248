"""Checking a table's shape, and rows against it."""

import jax
from jax.typing import DTypeLike

from jaxops import _checks
from jaxops._types import Leaf, PartialShape
from jaxops.rows.indexing import PAD
from jaxops.rows.stacks import count_rows
from jaxops.sparse.ids import check_ids


def table_shape(name: str, shape: Leaf, row_axes: int = 1) -> PartialShape:
    """A table's shape, with None for an unknown row count."""
    sizes = _checks.partial_shape(name, shape)
    if len(sizes) < row_axes:
        raise ValueError(
            f"{name} must have rank {row_axes} or more to have rows, but has shape {sizes}"
            + ("; row_axes can be a dict by key name" if row_axes > 1 else "")
        )
    num_rows = None if sizes[0] == -1 else sizes[0]
    if (num_rows or 0) < 0 or any(size is None or size < 0 for size in sizes[1:]):
        raise ValueError(f"only the row count may be unknown in {name}, but it is {sizes}")
    if num_rows is None and row_axes > 1:
        raise ValueError(f"{name} must be known when row_axes is {row_axes}, but is {sizes}")
    if (total := count_rows((num_rows, *sizes[1:]), row_axes) or 0) > PAD:
        raise ValueError(f"{name} has {total} rows, but int32 ids reach only {PAD}")
    return (num_rows, *sizes[1:])


def check_rows(
    ids_name: str,
    ids: Leaf,
    name: str,
    values: Leaf,
    owner: str,
    shape: PartialShape,
    like: DTypeLike | None = None,
    row_axes: int = 1,
) -> tuple[jax.Array, jax.Array]:
    """Ids and values as arrays, checked against each other and the shape of the table `owner`."""
    ids = check_ids(ids_name, ids, count_rows(shape, row_axes))
    rows = _checks.as_array(name, values, like)
    _checks.summable(name, rows.dtype)
    if rows.shape == ids.shape == (0,) and not _checks.is_array(values):
        rows = rows.reshape(0, *shape[row_axes:])
    if rows.shape[:1] != ids.shape:
        raise ValueError(f"{name} has shape {rows.shape}, but {ids_name} lists {ids.size} rows")
    if rows.shape[1:] != (row := shape[row_axes:]):
        raise ValueError(f"{name} has rows of shape {rows.shape[1:]}, but {owner} has {row}")
    return ids, rows
