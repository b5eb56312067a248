"""Differentiating the rewritten loss, and gathering its sites into a gradient for each table.

One call of `jax.value_and_grad` gives the gradients of the dense params and of every site's zeros.
Each site's gradient and ids make a batch, and the batches of one table are joined end to end. A
table that the loss also uses densely is differentiated too, but only through those uses.
"""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops import _compat, _dtypes
from jaxops._types import Axes, Leaf, Params, PyTree, Rows, Scalar, Table, TreeDef
from jaxops.autodiff.loss import TracedLoss, check_closures, replace
from jaxops.autodiff.reading import materialize
from jaxops.autodiff.rewrite import rewrite
from jaxops.autodiff.rewritten import Arrays, DenseUse, Rewritten, Site
from jaxops.autodiff.sources import source_of
from jaxops.autodiff.views import View
from jaxops.lowering.after import after
from jaxops.rows.add import add_in_any_order
from jaxops.rows.batch import Batch, collapse, join
from jaxops.sharding import mesh
from jaxops.sparse.collectives import gather_batch
from jaxops.sparse.row_sparse import from_batch


class RewrittenLoss(NamedTuple):
    traced: TracedLoss
    rewritten: Rewritten
    dense_uses: dict[View, DenseUse]

    def zeros(self, tables: Arrays) -> list[Rows]:
        return [site.zeros(tables[site.table]) for site in self.rewritten.sites]

    def run(
        self, arrays: Arrays, others: Sequence[Leaf], zeros: Sequence[Rows]
    ) -> tuple[list[jax.Array], list[Batch]]:
        """The jaxpr's results, and what each site lists. `others` are its inputs but the tables."""
        arrays = dict(arrays)
        results, listings = self.rewritten.run(
            arrays, [*self.traced.views.values(), *others], zeros
        )
        return materialize(arrays, results), listings

    def aux(self, params: Params, batch: Sequence[Leaf]) -> PyTree:
        tables, dense = self.traced.inputs(params)
        return self.traced.rebuild_aux(
            self.run(tables, [*dense, *batch], self.zeros(tables))[0][1:]
        )

    def sites_of(self, table: View) -> list[Site]:
        """Those that make the table's gradient."""
        return [x for x in self.rewritten.sites if x.table is table and x.has_gradient]


def rewrite_loss(traced: TracedLoss) -> RewrittenLoss:
    views = [*traced.views.values(), *[None] * len(traced.dense_at)]
    live = [True] + [False] * (len(traced.jaxpr.out_avals) - 1)
    return RewrittenLoss(traced, *rewrite(traced.jaxpr, views, live))


def differentiate(
    fun: RewrittenLoss,
    params: Params,
    batch: Sequence[Leaf],
    skip_zeros: bool,
    returns_loss: bool = True,
    *,
    as_dense: Collection[int] = (),
    may_be_stale: Collection[View] = (),
) -> tuple[tuple[Scalar, PyTree], PyTree]:
    """`((loss, aux), grads)`.

    A table's gradient is a `RowSparse`, unless it comes in part from a dense use, or the table's
    position is in `as_dense`. It is then an array, of at least float32.
    """
    tables, dense = fun.traced.inputs(params)
    wholes = [view for view, use in fun.dense_uses.items() if use.has_gradient]

    def run(dense: list[jax.Array], own: list[Table], zeros: list[Rows]) -> tuple[Scalar, PyTree]:
        arrays = tables | {view.whole: x for view, x in tables.items() if view.table in as_dense}
        arrays |= {view.whole: x for view, x in zip(wholes, own, strict=True)}
        (loss, *aux), listings = fun.run(arrays, [*dense, *batch], zeros)
        return loss, (aux, listings)

    # allow_int admits the dtypes that are backed by integers, but have a tangent type of their own.
    grad_fn = jax.value_and_grad(run, (0, 1, 2), has_aux=True, allow_int=True)
    args = dense, [tables[view] for view in wholes], fun.zeros(tables)
    check_closures(fun.traced, grad_fn, *args)
    (loss, (aux, listings)), (dense_grads, whole_grads, row_grads) = grad_fn(*args)

    parts: dict[View, list[Batch]] = {view: [] for view in tables}
    for site, listed, values in zip(fun.rewritten.sites, listings, row_grads, strict=True):
        if site.has_gradient:
            own = listed.replace(values=values)
            parts[site.table].append(site_gradient(site, own, tables[site.table]))
    batches = [join(x) if x else _no_rows(view, tables[view]) for view, x in parts.items()]
    batches = [x.replace(source=source_of(x.values)) for x in batches]
    if skip_zeros:
        batches = [x.without_zeros() for x in batches]

    @functools.cache
    def late_zero(axes: Axes) -> jax.Array:
        """A zero that depends on every read of the old tables, so that their writes wait."""
        results = (
            loss if returns_loss else None,
            aux,
            dense_grads,
            whole_grads,
            [(x.source.array if x.source else x.values, x.weights) for x in batches],
        )
        return after(mesh.vary(jnp.int32(0), axes), results)

    def gradient(view: View, rows: Batch) -> Leaf:
        table = tables[view]
        if view in wholes:
            return add_in_any_order(_dtypes.widen(whole_grads[wholes.index(view)]), rows)
        if view.table in as_dense:
            return add_in_any_order(jnp.zeros_like(table, _dtypes.wide(table.dtype)), rows)
        late_ids = rows.ids + late_zero(_compat.varying_axes(jax.typeof(rows.ids)))
        rows = rows.replace(ids=late_ids, may_be_stale=bool(parts[view]) and view in may_be_stale)
        is_fixed = _compat.is_in_loop(late_ids) and not _compat.is_in_loop(table)
        return from_batch(rows.replace(is_of_fixed_table=is_fixed), table.shape, table.dtype)

    treedef: TreeDef = jax.tree.structure(params)
    grads = replace(
        [None] * treedef.num_leaves,
        [*fun.traced.views, *fun.traced.dense_at],
        [*map(gradient, tables, batches), *dense_grads],
    )
    return (loss, fun.traced.rebuild_aux(aux)), treedef.unflatten(grads)


def site_gradient(site: Site, batch: Batch, table: Table) -> Batch:
    for _ in site.lengths:
        batch = collapse(batch)
    # Inside shard_map, jax.grad sums over the axes along which the param is the same everywhere.
    shared = site.varying_axes - _compat.varying_axes(jax.typeof(table))
    return gather_batch(batch, tuple(sorted(shared, key=str))) if shared else batch


def _no_rows(view: View, table: Table) -> Batch:
    return Batch(jnp.zeros(0, jnp.int32), jnp.zeros((0, *view.row_shape), table.dtype))
