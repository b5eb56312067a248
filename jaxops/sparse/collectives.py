"""Summing gradients over a mesh axis."""

from collections.abc import Hashable

from jax import lax

from jaxops.sparse.row_sparse import RowSparse, unchecked


def gather_rows(rows: RowSparse, axis_name: Hashable) -> RowSparse:
    """The sum over the axis, as the list of every device's rows."""
    ids, values = lax.all_gather((rows.indices, rows.values), axis_name, tiled=True, to="invarying")
    return unchecked(ids, values, rows.shape)
