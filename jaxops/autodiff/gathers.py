"""Which rows a `gather` reads, and which of them get its gradient.

The two differ for an id out of range. `table[ids]` reads the nearest row, but JAX drops its
gradient. `mode="clip"` reads that row and trains it. `mode="fill"`, the default of `jnp.take`,
reads a fill value and trains nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import _dtypes
from jaxops._types import Eqn, Rows, Scalar
from jaxops.jaxpr.primitives import is_understood
from jaxops.rows.indexing import PAD, per_row
from jaxops.rows.stacks import ravel

_Mode = lax.GatherScatterMode


def picks_rows(count: int, num_rows: int) -> bool:
    """Whether reading `count` consecutive rows is a lookup, and not a use of the whole table."""
    return count < num_rows or num_rows <= 1


def is_known(eqn: Eqn) -> bool:
    """Whether its mode and its other parameters are ones that the functions here follow."""
    modes = _Mode.CLIP, _Mode.PROMISE_IN_BOUNDS, _Mode.FILL_OR_DROP
    return is_understood(eqn) and eqn.params["mode"] in modes


def window_axes(eqn: Eqn) -> dict[int, int]:
    """For each axis of the result that is a slice of the operand, the operand's axis."""
    numbers = eqn.params["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = (axis for axis in range(eqn.invars[0].aval.ndim) if axis not in dropped)
    return dict(zip(numbers.offset_dims, kept, strict=True))


def starts(
    eqn: Eqn, indices: jax.Array, batch: Sequence[jax.Array] | None = None
) -> tuple[list[jax.Array], jax.Array]:
    """Where each window starts on each axis, in range, and whether it was in range already.

    If `indices` are only some of the equation's indices, `batch` has their coordinates in the whole
    array of indices.
    """
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    shape, (indices, _) = eqn.invars[0].aval.shape, _dtypes.to_int32(indices)
    zeros = jnp.zeros_like(indices, shape=indices.shape[:-1])
    found, is_inside = [zeros] * len(shape), zeros == 0
    # Taking the indices column by column lets XLA undo the stacking of the model's own ids.
    for i, axis in enumerate(numbers.start_index_map):
        found[axis] = jnp.clip(indices[..., i], 0, shape[axis] - sizes[axis])
        is_inside &= found[axis] == indices[..., i]
    for axis, i in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        found[axis] = zeros + (batch[i] if batch else lax.broadcasted_iota("int32", zeros.shape, i))
    return found, is_inside


def is_trained(eqn: Eqn, is_inside: jax.Array) -> jax.Array:
    """Only "clip" trains the row that it clamps to. The other modes drop the gradient."""
    return is_inside | (eqn.params["mode"] == _Mode.CLIP)


def dropping_gradient(eqn: Eqn, rows: Rows, is_inside: jax.Array) -> Rows:
    return jnp.where(per_row(is_trained(eqn, is_inside), rows), rows, lax.stop_gradient(rows))


def filled(eqn: Eqn, rows: Rows, is_inside: jax.Array) -> Rows:
    if eqn.params["mode"] != _Mode.FILL_OR_DROP:
        return rows
    return jnp.where(per_row(is_inside, rows), rows, jnp.asarray(_fill(eqn), rows.dtype))


def _fill(eqn: Eqn) -> Scalar:
    return np.nan if eqn.params["fill_value"] is None else eqn.params["fill_value"]


def is_of_whole_rows(eqn: Eqn, row_axes: int) -> bool:
    """Whether its result is laid out as a list of the rows that it reads."""
    table, indices = (var.aval for var in eqn.invars)
    numbers = eqn.params["dimension_numbers"]
    return (
        is_known(eqn)
        and eqn.params["slice_sizes"][row_axes:] == table.shape[row_axes:]
        and all(axis < row_axes for axis in numbers.operand_batching_dims)
        and all(axis >= indices.ndim - 1 for axis in numbers.offset_dims)
    )


class Selection(NamedTuple):
    ids: jax.Array
    """The rows to read, all in range."""
    listed: jax.Array
    """The same, with `PAD` for those whose gradient the gather drops."""
    is_read: jax.Array
    """Whether the result holds the row, and not `fill`."""
    fill: Scalar


def select_rows(eqn: Eqn, indices: jax.Array, row_axes: int) -> Selection:
    """The rows that a gather reads, given that it takes one whole row for each index."""
    positions, is_inside = starts(eqn, indices)
    ids = ravel(positions[:row_axes], eqn.invars[0].aval.shape[:row_axes])
    listed = jnp.where(is_trained(eqn, is_inside), ids, PAD)
    if eqn.params["mode"] == _Mode.FILL_OR_DROP:
        return Selection(ids, listed, is_inside, _fill(eqn))
    return Selection(ids, listed, jnp.ones_like(is_inside), 0)
