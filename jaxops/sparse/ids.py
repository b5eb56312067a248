"""Checking the row ids that a user gives."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _checks, _dtypes
from jaxops._types import Leaf
from jaxops.rows.indexing import PAD, is_row


def check_ids(name: str, ids: Leaf, num_rows: int | None) -> jax.Array:
    """`ids` as an int32 vector. A traced id out of range stays out of range."""
    return check_range(name, _checks.integer_vector(name, ids), num_rows)


def check_range(name: str, ids: jax.Array, num_rows: int | None) -> jax.Array:
    """As `check_ids`, for an array of integers of any shape."""
    rule = f"{name} must be in [0, {PAD if num_rows is None else num_rows}) or be PAD"
    if _checks.is_traced(ids):
        if ids.dtype != jnp.int32 or ids.weak_type:
            narrowed, fits = _dtypes.to_int32(ids)
            ids = jnp.where(fits, narrowed, -1)
        _checks.report(is_row(ids, num_rows) | (ids == PAD), rule)
        return ids
    host = _checks.on_host(np.asarray(ids))
    bad = np.flatnonzero(~(is_row(host, num_rows) | (host == PAD)))
    if bad.size:
        raise ValueError(f"{rule}, but entry {bad[0]} is {host.ravel()[bad[0]]}")
    return ids if ids.dtype == np.int32 else host.astype(np.int32)
