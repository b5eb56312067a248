"""Rewriting the lookups inside a model's own `shard_map`.

In the body, the table is one device's shard, and that is rewritten as a table of its own. Outside,
each of its sites becomes a site of the whole table, with one more axis for the devices, as a site
in a `scan` has one for the turns. A device lists its ids as those of the whole table.

If the table is split by columns, a device's rows are only parts of the table's. It then takes its
own columns of the zeros, and the gradient of the other columns is zero.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import primitives as p
from jax.sharding import PartitionSpec

from jaxops._types import Axes, Eqn, Jaxpr, PyTree, Rows
from jaxops.autodiff import liveness
from jaxops.autodiff.reading import materialize
from jaxops.autodiff.rewritten import Arrays, Operand, Outcome, Rewrite, Rewritten, Site, Views
from jaxops.autodiff.views import View, changes_memory
from jaxops.jaxpr.graph import graph_of
from jaxops.jaxpr.primitives import Trait, has
from jaxops.jaxpr.shard_maps import inside, manual_axes, shard_map_like
from jaxops.rows.batch import Batch
from jaxops.rows.owners import from_shard
from jaxops.sharding import mesh
from jaxops.sharding.layout import Layout, Names, names_by_axis, to_spec


class _Shard(NamedTuple):
    table: View
    own: View
    """The table as the body sees it."""
    layout: Layout
    work: list[Eqn]
    """The casts and `stop_gradient`s that the table went through. They are moved into the body."""


class _Devices(NamedTuple):
    """The devices that differ at a site. Those with the same columns come first in their order."""

    site: Site
    shard: _Shard
    others: Names

    @property
    def names(self) -> Names:
        return self.others + self.shard.layout.columns

    def outer_site(self, axes: Axes) -> Site:
        return self.site._replace(
            table=self.shard.table,
            varying_axes=self.site.varying_axes - axes,
            lengths=(self.shard.layout.size_of(self.names), *self.site.lengths),
            is_on_shards=True,
        )

    @property
    def zeros_spec(self) -> PartitionSpec:
        return self.shard.layout.rows_spec(self.others, *[()] * len(self.site.lengths), ())

    def own_zeros(self, zeros: Rows) -> Rows:
        columns = self.shard.layout.columns
        index = lax.axis_index(columns) if columns else 0
        return zeros if zeros is None else lax.dynamic_index_in_dim(zeros, index, keepdims=False)

    def listing(self, listed: Batch) -> Batch:
        listed = listed.replace(ids=from_shard(self.shard.layout, listed.ids))
        return jax.tree.map(lambda x: x[None], listed)


def shard_map(rewrite: Rewrite, eqn: Eqn, views: Views, live: Sequence[bool]) -> Rewritten:
    shards = {i: x for i, view in enumerate(views) if view and (x := _shard(eqn, i, view))}
    live_inputs = liveness.live_operands(eqn, live)

    def note_whole(positions: Sequence[int], operation: str) -> None:
        own = [views[i] for i in positions], [live_inputs[i] for i in positions]
        rewrite.note_whole(*own, operation)

    def rewrite_body() -> Rewritten:
        own = [shards[i].own if i in shards else None for i in range(len(views))]
        body = rewrite(_with_work(eqn.params["jaxpr"], shards), own, live)
        rewrite.note_whole(body.views, live, "its result")
        return body

    note_whole([i for i in range(len(views)) if i not in shards], "shard_map")
    while True:
        body = inside(eqn, rewrite_body)
        uses = {i: rewrite.dense_uses.pop(x.own, None) for i, x in shards.items()}
        if not any(uses.values()):
            break
        for i, use in uses.items():
            if use:
                note_whole([i], f"{use.blamed[0]}, inside the shard_map")
                del shards[i]

    axes, by_view = manual_axes(eqn), {x.own: x for x in shards.values()}
    devices = [_devices(eqn, site, by_view[site.table], axes) for site in body.sites]

    def on_each_device(args: list[Any], zeros: list[Rows]) -> PyTree:
        arrays = {x.own: args[i] for i, x in shards.items()}
        args = [shards[i].own if i in shards else x for i, x in enumerate(args)]
        results, listings = body.run(arrays, args, list(map(_Devices.own_zeros, devices, zeros)))
        return materialize(arrays, results), list(map(_Devices.listing, devices, listings))

    def run(arrays: Arrays, args: Sequence[Operand], zeros: Sequence[Rows]) -> Outcome:
        tables = {i: mesh.retype(arrays[x.table], eqn.invars[i].aval) for i, x in shards.items()}
        args = materialize(arrays, [tables.get(i, x) for i, x in enumerate(args)])
        specs = [x.zeros_spec for x in devices]
        zeros = [
            x if x is None else mesh.with_spec(x, y) for x, y in zip(zeros, specs, strict=True)
        ]
        in_specs = list(eqn.params["in_specs"]), specs
        out_specs = list(eqn.params["out_specs"]), [to_spec(x.names) for x in devices]
        results, listings = shard_map_like(eqn, on_each_device, in_specs, out_specs)(args, zeros)
        return results, jax.tree.map(mesh.retype, listings)

    return Rewritten(run, [None] * len(eqn.outvars), [x.outer_site(axes) for x in devices])


def _shard(eqn: Eqn, operand: int, view: View) -> _Shard | None:
    """None unless the view is a table that has at most been cast, placed or frozen."""
    spec, work = eqn.params["in_specs"][operand], []
    if len(view.tables) != 1 or spec.unreduced or spec.reduced:
        return None
    table, *steps = view.history(*view.tables)
    for step in steps:
        last = step.eqns[-1]
        if not has(last, Trait.KEEPS_VALUES) or changes_memory(last):
            return None
        if last.primitive in (p.convert_element_type_p, p.stop_gradient_p):
            work.append(last)
        elif not (step.recipe and step.recipe.keeps_rows):
            return None
    names = names_by_axis(eqn.params["mesh"], spec, len(table.shape))
    layout = Layout(eqn.params["mesh"], table.shape, names, table.row_axes)
    own = View(
        layout.shard_shape, table.row_axes, table.table, lists_every_read=table.lists_every_read
    )
    return _Shard(table, own, layout, work)


def _with_work(closed: Jaxpr, shards: dict[int, _Shard]) -> Jaxpr:
    """The body, which first does the work that each table had been through."""
    if not any(x.work for x in shards.values()):
        return closed
    graph = graph_of(closed)
    types = [var.aval for var in graph.inputs]
    for i, shard in shards.items():
        if shard.work:
            types[i] = types[i].update(dtype=shard.work[0].invars[0].aval.dtype)

    def body(*given: jax.Array) -> list[jax.Array]:
        args = list(given)
        for i, shard in shards.items():
            for eqn in shard.work:
                is_cast = eqn.primitive is p.convert_element_type_p
                dtype = eqn.outvars[0].aval.dtype
                args[i] = args[i].astype(dtype) if is_cast else lax.stop_gradient(args[i])
        return graph.evaluate(args)

    return jax.make_jaxpr(body)(*types)


def _devices(eqn: Eqn, site: Site, shard: _Shard, axes: Axes) -> _Devices:
    """Without `check_vma`, types do not say where a site varies, so it may on any axis."""
    varying = axes & site.varying_axes if eqn.params["check_vma"] else axes
    others = varying - set(shard.layout.columns)
    return _Devices(site, shard, tuple(x for x in eqn.params["mesh"].axis_names if x in others))
