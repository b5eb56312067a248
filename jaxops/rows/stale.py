"""Finding which of a batch's rows are out of date, by a stamp that each row has."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._tree import chunks
from jaxops._types import Aval, Ids
from jaxops.lowering.operation import Operation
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


def stale_rows(queries: Sequence[Query]) -> list[Stale]:
    """For each table, the distinct ids whose rows are not up to date."""
    results = STALE(*(x for query in queries for x in query)) if queries else []
    return [Stale(*own) for own in chunks(results, len(Stale._fields))]


def queries_in(args: Sequence[Any]) -> list[Query]:
    """Of the operation's arrays, or of their types."""
    return [Query(*own) for own in chunks(args, len(Query._fields))]


def _by_merging(stamps: jax.Array, now: jax.Array, ids: Ids) -> Stale:
    split = shared_split(ids, [stamps], stamps.ndim)
    ids = ids if split else mesh.replicate(ids)
    is_stale = is_row(ids, stamps.size) & (read_rows(stamps, ids, stamps.ndim) != now)
    ids = merge(Batch.of_ids(jnp.where(is_stale, ids, PAD)), stamps.size, split).ids
    return Stale(ids, jnp.sum(ids != PAD, dtype=jnp.int32))


def _result_types(*avals: Aval) -> list[Aval]:
    all_ids: list[Any] = [query.ids for query in queries_in(avals)]
    return [x for ids in all_ids for x in (ids, ids.update(shape=()))]


STALE = Operation(
    "stale",
    reference=lambda *args: [x for query in queries_in(args) for x in _by_merging(*query)],
    result_types=_result_types,
)
