"""Row ids: what counts as one, and the id that names no row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _checks, _dtypes

PAD: int = _dtypes.INT32_MAX
"""The id that names no row, for filling a batch up to a fixed length. It is the largest int32."""


def is_row(ids: Any, num_rows: int | None) -> Any:
    return (ids >= 0) & (ids < (PAD if num_rows is None else num_rows))


def in_range(ids: Any, num_rows: int | None) -> jax.Array:
    """`ids`, with `PAD` in place of those that name no row."""
    return jnp.where(is_row(ids, num_rows), ids, PAD)


def take(x: jax.Array, positions: jax.Array) -> jax.Array:
    """`x[positions]` for a batch-sized `x`. A position out of range reads the nearest entry."""
    return x.at[positions].get(mode="clip", wrap_negative_indices=False)


def put(x: jax.Array, positions: jax.Array, method: str, values: jax.Array) -> jax.Array:
    """`x.at[positions].<method>(values)` for a batch-sized `x`, dropping those out of range."""
    return getattr(x.at[positions], method)(values, mode="drop", wrap_negative_indices=False)


def check_ids(name: str, ids: Any, num_rows: int | None) -> Any:
    """`ids` as an int32 vector. A traced id out of range stays out of range."""
    ids = _checks.integer_vector(name, ids)
    rule = f"{name} must be in [0, {PAD if num_rows is None else num_rows}) or be PAD"
    if _checks.is_traced(ids):
        if ids.dtype != jnp.int32 or ids.weak_type:
            narrowed, fits = _dtypes.to_int32(ids)
            ids = jnp.where(fits, narrowed, -1)
        _checks.report(is_row(ids, num_rows) | (ids == PAD), rule)
        return ids
    host = np.asarray(ids)
    bad = np.flatnonzero(~(is_row(host, num_rows) | (host == PAD)))
    if bad.size:
        raise ValueError(f"{rule}, but entry {bad[0]} is {host[bad[0]]}")
    return ids if ids.dtype == np.int32 else host.astype(np.int32)
