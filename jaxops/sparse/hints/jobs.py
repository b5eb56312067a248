"""Taking a gradient's hint to the engine, and the engine's offer back with the update."""

import jax
from jax.typing import DTypeLike

from jaxops import _dtypes
from jaxops._types import Leaf, PartialShape, Table
from jaxops.engine.rule import Job, Updated
from jaxops.sparse.hints.registry import Offer
from jaxops.sparse.row_sparse import RowSparse, batch_of, from_batch, rounding_key_of


def job_for(grad: RowSparse, id_shape: PartialShape, tables: dict[str, Table], target: Leaf) -> Job:
    """`target` is what the update will most likely be added to, and may be anything."""
    is_narrow = isinstance(target, jax.Array) and _dtypes.is_16_bit(target.dtype)
    return Job(
        batch_of(grad), id_shape, tables, target, rounding_key_of(grad) if is_narrow else None
    )


def update_from(updated: Updated, job: Job, grad: RowSparse, dtype: DTypeLike) -> RowSparse:
    """The update keeps the gradient's key, since it is the gradient of a chain's next link."""
    assert updated.update is not None
    offer = None
    if updated.applied is not None:
        offer = Offer(job.target, updated.applied, job.rounding_key is not None)
    return from_batch(updated.update, grad.shape, dtype, offer, rounding_key_of(grad))
