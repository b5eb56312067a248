"""Reading and pooling rows. Each device takes those that it owns, and the devices add them up."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._dtypes import KERNEL_FLOATS
from jaxops._types import Ids, PyTree, Rows, Table
from jaxops.lowering.operation import Thunk
from jaxops.rows.owners import from_owners, to_shard
from jaxops.rows.pool import Pool, dots, pool_all, pool_one, pool_several
from jaxops.rows.read import read
from jaxops.sharding.layout import Layout, Names, known_mesh, layout_of, on_each_device, to_spec


@read.on_mesh
def _read(table: Table, ids: Ids) -> Thunk | None:
    layout = layout_of([table], 1, table.shape[1:])
    if not (layout and known_mesh(ids) and table.dtype in {*KERNEL_FLOATS, jnp.dtype("int32")}):
        return None

    def on_shard(shard: Table, ids: Ids) -> Rows:
        own = to_shard(layout, jnp.clip(ids, 0, len(table) - 1))
        return from_owners(layout, own, read(shard, own))

    batch = [layout.spare_axes(ids), *[()] * ids.ndim][: ids.ndim]
    specs = (layout.spec(table), to_spec(*batch)), layout.rows_spec(*batch)
    return lambda: on_each_device(layout.mesh, on_shard, *specs)(table, ids)


@pool_one.on_mesh
def _pool(x: Pool) -> Thunk | None:
    run = _pool_all([x])
    return run and (lambda: run()[0])


@pool_several.on_mesh
def _pool_all(pools: Sequence[Pool]) -> Thunk | None:
    layouts = [y for x in pools if (y := _layout(x))]
    if len(layouts) < len(pools):
        return None

    def on_shards(pools: Sequence[Pool]) -> list[Rows]:
        sums = pool_all(list(map(_on_shard, pools, layouts)))
        return [lax.psum(x, y.rows) for x, y in zip(sums, layouts, strict=True)]

    in_specs = list(map(_specs, pools, layouts))
    out_specs = [y.rows_spec(*_bag_axes(x, y)) for x, y in zip(pools, layouts, strict=True)]
    return lambda: on_each_device(layouts[0].mesh, on_shards, (in_specs,), out_specs)(list(pools))


@dots.on_mesh
def _dots(x: Pool, rows: Rows) -> Thunk | None:
    if not (layout := _layout(x)):
        return None

    def on_shard(x: Pool, rows: Rows) -> jax.Array:
        return lax.psum(dots(_on_shard(x, layout), rows), layout.rows + layout.columns)

    specs = _specs(x, layout), layout.rows_spec(*_bag_axes(x, layout))
    return lambda: on_each_device(layout.mesh, on_shard, specs, specs[0].ids)(x, rows)


def _layout(x: Pool) -> Layout | None:
    is_filled = known_mesh(x) and x.num_bags != 0
    return layout_of([x.table], x.row_axes, x.row_shape) if is_filled else None


def _bag_axes(x: Pool, layout: Layout) -> list[Names]:
    """How the bags are shared out. A ragged bag's ids may be anywhere, so those are not."""
    first = layout.spare_axes(x.ids) if x.bags is None else ()
    return [first, *[()] * x.ids.ndim][: len(x.bags_shape)]


def _specs(x: Pool, layout: Layout) -> PyTree:
    by_id = jax.tree.map(lambda _: to_spec(*_bag_axes(x, layout)), x)
    return dataclasses.replace(by_id, table=layout.spec(x.table))


def _on_shard(x: Pool, layout: Layout) -> Pool:
    table = lax.collapse(x.table, 0, x.row_axes)
    return dataclasses.replace(x, table=table, ids=to_shard(layout, x.ids), row_axes=1)
