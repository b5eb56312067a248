"""Finding which of a batch's rows are out of date, by a stamp that each row has."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._types import Ids
from jaxops.lowering.operation import operation
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD, is_row
from jaxops.rows.merge import merge
from jaxops.rows.read import read_rows
from jaxops.sharding import mesh
from jaxops.sharding.split import shared_split


class Query(NamedTuple):
    stamps: jax.Array
    """An int32 for each row of a table."""
    now: jax.Array
    """The stamp of a row that is up to date."""
    ids: Ids


class Stale(NamedTuple):
    ids: Ids
    """The stale rows, merged. A GPU's kernel lists them in no fixed order."""
    number: jax.Array


@operation("stale", lambda queries: [Stale(x.ids, x.ids.update(shape=())) for x in queries])
def stale_rows(queries: Sequence[Query]) -> list[Stale]:
    """For each table, the distinct ids whose rows are not up to date."""
    return [_by_merging(*x) for x in queries]


def _by_merging(stamps: jax.Array, now: jax.Array, ids: Ids) -> Stale:
    split = shared_split(ids, [stamps], stamps.ndim)
    ids = ids if split else mesh.replicate(ids)
    is_stale = is_row(ids, stamps.size) & (read_rows(stamps, ids, stamps.ndim) != now)
    ids = merge(Batch.of_ids(jnp.where(is_stale, ids, PAD)), stamps.size, split).ids
    return Stale(ids, jnp.sum(ids != PAD, dtype=jnp.int32))
