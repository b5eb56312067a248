"""Overwriting rows of a table."""

import jax
import jax.numpy as jnp

from jaxops._types import Ids, Rows, Table
from jaxops.lowering.operation import Idle, operation
from jaxops.rows.indexing import PAD, is_row, scatter
from jaxops.rows.routing import Round, Shards, routed
from jaxops.rows.stacks import row_axes_of
from jaxops.sharding import mesh
from jaxops.sharding.split import shared_split


def write_rows(table: Table, ids: Ids, rows: Rows) -> Table:
    """Overwrites the rows of distinct ids."""
    rows, row_axes = rows.astype(table.dtype), row_axes_of(table, rows)
    if split := shared_split(ids, [table], row_axes):
        return _routed(Shards.of(split, table, row_axes), table, ids, split.spread(rows, 0))
    return write(table, ids, rows)


@routed(lambda shards, table, ids, rows: scatter(table, mesh.replicate(ids), "set", rows))
def _routed(shards: Shards, table: Table, ids: Ids, rows: Rows) -> Table:
    def on_each_device(shard: Table, ids: Ids, rows: Rows) -> Table:
        def serve(round: Round, own: Ids, shard: Table) -> Table:
            return write_rows(shard, own, round.send(rows))

        return shards.visit(jnp.where(is_row(ids, shards.num_rows), ids, PAD), serve, shard)

    return shards.split.map(on_each_device, jax.typeof(table).sharding.spec)(table, ids, rows)


@operation("write", lambda table, *_: table, idle=lambda new, x, ids, _: Idle({ids: PAD}, {new: x}))
def write(table: Table, ids: Ids, rows: Rows) -> Table:
    return scatter(table, ids, "set", rows)
