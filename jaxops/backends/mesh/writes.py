"""Overwriting rows, and adding to them. Each device gets all the ids, and takes its own."""

import jax
from jax.sharding import PartitionSpec

from jaxops._types import Ids, PyTree, Rows, Table
from jaxops.lowering.operation import Thunk
from jaxops.rows.add import add
from jaxops.rows.batch import Batch
from jaxops.rows.owners import to_shard
from jaxops.rows.stacks import row_axes_of
from jaxops.rows.write import write
from jaxops.sharding.layout import Layout, known_mesh, layout_of, on_each_device


@write.on_mesh
def _write(table: Table, ids: Ids, rows: Rows) -> Thunk | None:
    layout = layout_of([table], row_axes_of(table, rows), rows.shape[1:])
    if not (layout and known_mesh(ids)):
        return None

    def on_shard(shard: Table, ids: Ids, rows: Rows) -> Table:
        return write(shard, to_shard(layout, ids), rows)

    specs = layout.spec(table), PartitionSpec(), layout.rows_spec(())
    return lambda: on_each_device(layout.mesh, on_shard, specs, specs[0])(table, ids, rows)


@add.on_mesh
def _add(table: Table, batch: Batch) -> Thunk | None:
    layout = layout_of([table], row_axes_of(table, batch.values), batch.values.shape[1:])
    if not (layout and known_mesh(batch)):
        return None

    def on_shard(shard: Table, batch: Batch) -> Table:
        return add(shard, own_part(layout, batch))

    specs = layout.spec(table), batch_specs(layout, batch.from_source())
    return lambda: on_each_device(layout.mesh, on_shard, specs, specs[0])(
        table, batch.from_source()
    )


def batch_specs(layout: Layout, batch: Batch) -> PyTree:
    """Each device gets all of the batch, but only its own columns."""
    return jax.tree.map(lambda _: PartitionSpec(), batch).replace(values=layout.rows_spec(()))


def own_part(layout: Layout, batch: Batch) -> Batch:
    """It does not count as merged, since a CPU's kernels would then need its `PAD` last."""
    return batch.replace(ids=to_shard(layout, batch.ids), is_merged=False)
