"""The rows of a gradient or an update, in the form that costs the kernels least.

A `Batch` is how ids and their rows go about inside the package. `RowSparse` is its public face,
with a shape, checks and guards. In the plain form there is a row of values for each id. The
gradient of pooled bags has only a row for each bag, which its ids share:

    row i = weights[i] * values[bags[i]]
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxops import _dtypes
from jaxops._static import STATIC
from jaxops._types import Ids, Rows, Shape
from jaxops.rows.indexing import PAD, gather, is_row, per_row, zero_padding
from jaxops.sharding import mesh
from jaxops.sharding.layout import typed_names
from jaxops.sharding.split import Split, split_axis, split_of


class Source(NamedTuple):
    """A larger array that holds some rows, which are `array[positions]`, perhaps widened."""

    array: Rows
    positions: Ids


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """A row for each id. The values that only `PAD` refers to may be anything, NaN included."""

    ids: Ids
    values: Rows
    """A row for each id, or with `bags`, for each bag."""
    bags: Ids | None = None
    """For each id, its row of `values`. One out of range gives it a row of zeros."""
    weights: jax.Array | None = None
    """For each id, a float32 factor of its row."""
    source: Source | None = None
    """Where `values` can also be read, which spares XLA from making them."""
    is_merged: bool = dataclasses.field(default=False, metadata=STATIC)
    """Whether each id is `PAD`, or a row of the table that no other id names. A merge on one CPU
    puts every `PAD` last, which its kernels rely on. Elsewhere, `PAD` may be in any position."""
    may_be_stale: bool = dataclasses.field(default=False, metadata=STATIC)
    """Whether `sparse_grad` made it, from a table that had not been through `catch_up`."""
    is_of_fixed_table: bool = dataclasses.field(default=False, metadata=STATIC)
    """Whether `sparse_grad` made it inside a loop, from a table that the loop does not carry."""

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def is_plain(self) -> bool:
        return self.bags is None and self.weights is None

    def replace(self, **changes: Any) -> "Batch":
        source = None if "values" in changes else self.source
        return dataclasses.replace(self, **{"source": source, **changes})

    def from_source(self) -> "Batch":
        """The same sum, for a reader that takes only the rows of `values` that its ids list."""
        if self.source is None:
            return self
        array, bags = self.source
        if self.bags is not None:
            bags = jnp.where(is_row(self.bags, len(bags)), gather(bags, self.bags), PAD)
        return self.replace(values=array, bags=bags)

    def rows(self) -> Rows:
        """A row for each id, which for `PAD` may be anything."""
        rows = self.values if self.bags is None else gather(self.values, self.bags)
        if self.weights is not None:
            rows = _dtypes.widen(rows)
            rows = rows * per_row(self.weights, rows).astype(rows.dtype)
        if self.bags is not None:
            rows = jnp.where(per_row(is_row(self.bags, self.values.shape[0]), rows), rows, 0)
        return rows

    def is_finite(self) -> jax.Array:
        """Whether the values and the weight of every listed row are finite."""
        is_ok = jnp.isfinite(self.values).all(range(1, self.values.ndim))
        if self.bags is not None:
            is_ok = gather(is_ok, self.bags)
        if self.weights is not None:
            is_ok &= jnp.isfinite(self.weights)
        if self.bags is not None:
            is_ok |= ~is_row(self.bags, self.values.shape[0])
        return jnp.all(is_ok | (self.ids == PAD))

    def without_zeros(self) -> "Batch":
        """The same sum, with `PAD` for each id whose row is all zero."""
        columns = range(1, self.values.ndim)
        is_kept, is_finite = (self.values != 0).any(columns), jnp.isfinite(self.values).all(columns)
        if self.bags is not None:
            is_kept, is_finite = gather(is_kept, self.bags), gather(is_finite, self.bags)
        if self.weights is not None:
            # Zero times NaN or infinity is NaN, so such a row is kept even if one factor is zero.
            is_kept = (is_kept & (self.weights != 0)) | ~(is_finite & jnp.isfinite(self.weights))
        if self.bags is not None:
            is_kept &= is_row(self.bags, self.values.shape[0])
        return self.replace(ids=jnp.where(is_kept, self.ids, PAD), is_merged=False)

    def with_zero_rows(self, ids: Ids) -> "Batch":
        """The same sum, with a zero row for each of these ids. Only a split batch is copied."""
        if split := split_of(self.ids):
            zeros = jnp.zeros((len(ids), *self.values.shape[1:]), self.dtype)
            return join([self, Batch(mesh.retype(ids), zeros).spread(split)])
        batch, widths = jax.tree.map(mesh.gather_rows, self), (0, len(ids))
        bags = lax.iota(jnp.int32, self.ids.shape[0]) if batch.bags is None else batch.bags
        return Batch(
            jnp.concatenate([batch.ids, ids]),
            batch.values,
            jnp.pad(bags, widths, constant_values=PAD),
            None if batch.weights is None else jnp.pad(batch.weights, widths),
            batch.source,
        )

    def spread(self, split: Split) -> "Batch":
        """The same sum, with a row for each id, and a part on each device."""
        rows = self.values if self.is_plain else jax.tree.map(mesh.replicate, self).rows()
        return Batch(split.spread(self.ids, PAD), split.spread(rows, 0), is_merged=self.is_merged)

    @staticmethod
    def of_ids(ids: Ids) -> "Batch":
        """A batch of zeros, for a caller that wants only the ids of a merge or a join."""
        return Batch(ids, jnp.zeros_like(ids, jnp.float32))

    @staticmethod
    def of_zeros(ids: Ids, row_shape: Shape, dtype: DTypeLike) -> "Batch":
        """A row of zeros for each id, which takes no memory."""
        return Batch(ids, jnp.zeros((1, *row_shape), dtype), jnp.full_like(ids, PAD))


@jax.jit(static_argnums=1)
def expand(batch: Batch, dtype: np.dtype) -> Rows:
    """A row for each id, and 0 for `PAD`."""
    return zero_padding(batch.ids, batch.rows()).astype(dtype)


def join(batches: Sequence[Batch]) -> Batch:
    """All the rows of the batches."""

    def joined(arrays: Sequence[jax.Array]) -> jax.Array:
        are_alike = len({typed_names(x)[1:] for x in arrays}) == 1
        return jnp.concatenate(list(map(mesh.gather_rows if are_alike else mesh.replicate, arrays)))

    def bags_of(batch: Batch, offset: int) -> Ids:
        if batch.bags is None:
            return offset + jnp.arange(batch.ids.shape[0], dtype=jnp.int32)
        return jnp.where(is_row(batch.bags, batch.values.shape[0]), offset + batch.bags, PAD)

    def weights_of(batch: Batch) -> jax.Array:
        return jnp.ones(batch.ids.shape, jnp.float32) if batch.weights is None else batch.weights

    if len(batches) == 1:
        return batches[0]
    if len(splits := {split_of(batch.ids) for batch in batches}) == 1 and (split := splits.pop()):
        return split.map(lambda *parts: join(parts))(*(batch.spread(split) for batch in batches))
    values = [batch.values for batch in batches]
    if len({x.dtype for x in values}) > 1:
        values = list(map(_dtypes.widen, values))
    result = Batch(joined([batch.ids for batch in batches]), joined(values))
    if any(batch.bags is not None for batch in batches):
        offsets = itertools.accumulate((x.shape[0] for x in values), initial=0)
        result = result.replace(bags=joined(list(map(bags_of, batches, offsets))))
    if any(batch.weights is not None for batch in batches):
        result = result.replace(weights=joined(list(map(weights_of, batches))))
    return result


def collapse(stack: Batch) -> Batch:
    """Joins batches that are stacked, as by `scan`, along the innermost axis of the stack."""
    # Each batch's source counts its rows from 0, so the joint batch has none.
    stack, axis = stack.replace(source=None), stack.ids.ndim - 2
    if split_axis(stack.ids) == axis + 1 and (split := split_of(stack.ids, axis + 2)):
        return split.map(collapse, split.spec(axis))(stack)
    if stack.bags is not None:
        num_bags = stack.values.shape[axis + 1]
        offsets = num_bags * lax.broadcasted_iota(jnp.int32, stack.bags.shape, axis)
        bags = jnp.where(is_row(stack.bags, num_bags), stack.bags + offsets, PAD)
        stack = stack.replace(bags=bags)
    return jax.tree.map(lambda x: lax.collapse(x, axis, axis + 2), stack).replace(is_merged=False)
