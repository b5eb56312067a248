"""Going between a table's ids and those of one device's shard, inside `shard_map`.

Of 8 rows on two devices, the second device holds rows 4 to 7, which it knows as 0 to 3:

    the table's ids [5, 1, 7]    are that device's [1, PAD, 3]
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._types import Ids, Rows
from jaxops.rows.indexing import PAD, is_row, per_row
from jaxops.rows.stacks import count_rows, ravel, unravel
from jaxops.sharding.layout import Layout


def to_shard(layout: Layout, ids: Ids) -> Ids:
    """The ids in this device's shard. One that names no row of the shard is out of its range."""
    if not layout.rows:
        return ids
    sizes = layout.shard_shape[: layout.row_axes]
    whole = unravel(ids, layout.shape[: layout.row_axes])
    positions = [x - start for x, start in zip(whole, layout.starts(), strict=False)]
    is_own = functools.reduce(jnp.logical_and, map(is_row, positions, sizes))
    return jnp.where(is_own, ravel(positions, sizes), PAD)


def from_shard(layout: Layout, ids: Ids) -> Ids:
    """The table's ids for these of the shard's, and `PAD` for any that is out of range."""
    sizes = layout.shard_shape[: layout.row_axes]
    own = unravel(ids, sizes)
    positions = [x + start for x, start in zip(own, layout.starts(), strict=False)]
    is_real = is_row(ids, count_rows(sizes, layout.row_axes))
    return jnp.where(is_real, ravel(positions, layout.shape[: layout.row_axes]), PAD)


def from_owners(layout: Layout, own: Ids, rows: Rows) -> Rows:
    """For each id, the row that its owner has. `own` is the result of `to_shard`."""
    if not layout.rows:
        return rows
    # Adding -0 changes nothing, whereas +0 would turn a row's -0 into +0.
    nothing = -np.zeros((), rows.dtype)
    return lax.psum(jnp.where(per_row(own != PAD, rows), rows, nothing), layout.rows)
