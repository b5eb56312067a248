"""Summing the rows of equal ids."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops import _dtypes
from jaxops._types import Array, Aval, Ids, Rows
from jaxops.kernels import mesh
from jaxops.kernels.batch import Batch
from jaxops.kernels.group import group
from jaxops.kernels.indexing import PAD, scatter, zero_padding
from jaxops.kernels.primitive import Kernel, holds_floats


class Merged(NamedTuple):
    """Distinct ids in order of first appearance, then `PAD`; their sums, at least float32."""

    ids: Ids
    values: Rows
    size: jax.Array


def merge(batch: Batch, num_rows: int | None) -> Merged:
    """Sums the rows of equal ids, and drops those out of range. The length stays."""
    if batch.is_merged:
        ids, rows = mesh.replicate(batch.ids), _dtypes.widen(mesh.replicate(batch.rows()))
        return Merged(ids, zero_padding(ids, rows), jnp.sum(ids != PAD, dtype=jnp.int32))
    groups = group(batch.ids, num_rows)
    (sums,) = _KERNEL(*batch.replace(ids=groups.target).operands())
    return Merged(groups.ids, sums, groups.size)


def _reference(*operands: Array) -> list[Rows]:
    batch = Batch.of(*operands)
    rows = _dtypes.widen(mesh.replicate(batch.rows()))
    return [scatter(jnp.zeros_like(rows), batch.ids, "add", rows)]


def row_types(ids: Aval, values: Aval, dtype: DTypeLike) -> Aval:
    """The type of a row for each id."""
    return values.update(shape=(*ids.shape, *values.shape[1:]), dtype=dtype, weak_type=False)


_KERNEL = Kernel(
    "merge",
    reference=_reference,
    result_types=lambda target, bags, weights, values: [
        row_types(target, values, _dtypes.wide(values.dtype))
    ],
    accepts=lambda target, bags, weights, values: holds_floats(values) and target.size > 0,
)
