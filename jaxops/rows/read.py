"""Reading rows of a table."""

import math

import jax.numpy as jnp

from jaxops._types import Ids, Rows, Table
from jaxops.lowering.operation import operation
from jaxops.rows.group import group
from jaxops.rows.indexing import gather
from jaxops.rows.routing import Round, Shards, routed
from jaxops.rows.stacks import with_one_row_axis
from jaxops.sharding import mesh
from jaxops.sharding.split import shared_split

# A CPU maps a result this large afresh in every step, and the kernel asks for huge pages.
_MANY_VALUES = 2**23


def read_rows(table: Table, ids: Ids, row_axes: int = 1) -> Rows:
    """`table[ids]`. An id out of range reads some row."""
    if split := shared_split(ids, [table], row_axes):
        return _routed(Shards.of(split, table, row_axes), table, ids)
    if row_axes > 1 and mesh.is_sharded(table):
        return gather(table, ids, row_axes)
    return read(with_one_row_axis(table, row_axes), ids)


def read_for_dense_step(table: Table, ids: Ids, row_axes: int) -> Rows:
    """`read_rows`, for a table that is small beside its batch. XLA then fuses the read away."""
    size = ids.size * math.prod(table.shape[row_axes:])
    if mesh.is_on_several(table) or (isinstance(size, int) and size >= _MANY_VALUES):
        return read_rows(table, ids, row_axes)
    return gather(with_one_row_axis(table, row_axes), ids)


@routed(lambda shards, table, ids: gather(table, mesh.replicate(ids), len(shards.id_shape)))
def _routed(shards: Shards, table: Table, ids: Ids) -> Rows:
    row_axes = len(shards.id_shape)

    def on_each_device(shard: Table, ids: Ids) -> Rows:
        def serve(round: Round, asked: Ids, rows: Rows) -> Rows:
            return round.reply(read_rows(shard, asked, row_axes), rows)

        groups = group(ids, shards.num_rows)
        rows = jnp.zeros((*ids.shape, *shard.shape[row_axes:]), shard.dtype)
        return read_rows(shards.visit(groups.ids, serve, rows), groups.target)

    return shards.split.map(on_each_device)(table, ids)


def by_indexing(table: Table, ids: Ids) -> Rows:
    """What the kernel computes, in a form that `sparse_grad` knows."""
    return table.at[ids].get(mode="clip", wrap_negative_indices=False)


@operation("read", lambda table, ids: table.update(shape=(*ids.shape, *table.shape[1:])))
def read(table: Table, ids: Ids) -> Rows:
    return gather(table, ids)
