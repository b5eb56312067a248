"""Adding to rows of a table."""

import jax
from jax import lax

from jaxops import _dtypes
from jaxops._types import Ids, Table
from jaxops.lowering.operation import operation
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import scatter
from jaxops.rows.merge import merge, merge_with_zeros
from jaxops.rows.read import read_rows
from jaxops.rows.routing import Round, Shards, routed
from jaxops.rows.runs import scatter_add
from jaxops.rows.stacks import count_rows, row_axes_of, with_one_row_axis
from jaxops.rows.write import write_rows
from jaxops.sharding import mesh
from jaxops.sharding.split import shared_split


def add_rows(table: Table, batch: Batch) -> Table:
    """Adds to rows. Ids may repeat; a half-precision row is rounded once."""
    row_axes = row_axes_of(table, batch.values)
    if split := shared_split(batch.ids, [table], row_axes):
        return _routed(Shards.of(split, table, row_axes), table, batch.spread(split))
    return add(table, batch)


def add_in_any_order(table: Table, batch: Batch) -> Table:
    """`add_rows` for a table of at least float32, by a scatter-add that XLA can fuse rows into.

    A GPU leaves the order of that sum to chance, which would make replicas on a mesh drift apart.
    And a CPU would first make a row for each id of a bag. Those two cases keep `add_rows`.
    """

    def by_scatter(table: Table, batch: Batch) -> Table:
        flat = with_one_row_axis(table, row_axes_of(table, batch.values))
        flat = scatter(flat, batch.ids, "add", batch.rows().astype(table.dtype))
        return flat.reshape(table.shape)

    if mesh.is_on_several(table) or mesh.is_on_several(batch.ids):
        return add_rows(table, batch)
    if batch.is_plain:
        return by_scatter(table, batch)
    return lax.platform_dependent(table, batch, cpu=add_rows, default=by_scatter)


@operation("add", lambda table, batch: table)
def add(table: Table, batch: Batch) -> Table:
    if _dtypes.wide(table.dtype) == table.dtype:
        ids, rows = mesh.replicate(batch.ids), mesh.replicate(batch.rows().astype(table.dtype))
        if batch.is_merged:
            return scatter(table, ids, "add", rows, are_distinct=True)
        return scatter_add(table, ids, rows)
    row_axes = row_axes_of(table, batch.values)
    merged = merge_with_zeros(batch, count_rows(table.shape, row_axes))
    old = read_rows(table, merged.ids, row_axes).astype(merged.values.dtype)
    return write_rows(table, merged.ids, old + merged.values)


@routed(lambda shards, table, batch: add.reference(table, batch.replace(is_merged=False)))
def _routed(shards: Shards, table: Table, batch: Batch) -> Table:
    def on_each_device(shard: Table, batch: Batch) -> Table:
        merged = merge(batch, shards.num_rows)

        def serve(round: Round, own: Ids, shard: Table) -> Table:
            return add_rows(shard, Batch(own, round.send(merged.values)))

        return shards.visit(merged.ids, serve, shard)

    return shards.split.map(on_each_device, jax.typeof(table).sharding.spec)(table, batch)
