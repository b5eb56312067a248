"""Summing the rows of equal ids."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops import _dtypes
from jaxops._types import Ids, Rows
from jaxops.kernels import mesh
from jaxops.kernels.group import group
from jaxops.kernels.indexing import scatter
from jaxops.kernels.primitive import Kernel, holds_floats


class Merged(NamedTuple):
    """Distinct ids in order of first appearance, then `PAD`; their sums, at least float32."""

    ids: Ids
    values: Rows
    size: jax.Array


def merge(ids: Ids, values: Rows, num_rows: int | None) -> Merged:
    """Sums the values of equal ids, and drops those out of range. The length stays."""
    groups = group(ids, num_rows)
    return Merged(groups.ids, _KERNEL(groups.target, values)[0], groups.size)


def _reference(target: Ids, values: Rows) -> list[Rows]:
    values = _dtypes.widen(mesh.replicate(values))
    return [scatter(jnp.zeros_like(values), target, "add", values)]


_KERNEL = Kernel(
    "merge",
    reference=_reference,
    result_types=lambda target, values: [
        values.update(dtype=_dtypes.wide(values.dtype), weak_type=False)
    ],
    accepts=lambda target, values: holds_floats(values),
)
