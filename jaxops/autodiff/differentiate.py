"""Differentiating the rewritten loss, and gathering its sites into a gradient for each table.

One call of `jax.value_and_grad` gives the gradients of the dense params and of every site's zeros.
Each site's gradient and ids make a batch, and the batches of one table are joined end to end.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jaxops import _boxes, _checks, _compat
from jaxops._tree import FlatTree, check_row_axes, pick_row_axes, pick_tables
from jaxops._types import Axes, Leaf, Params, PyTree, RowAxesSpec, Scalar, Table, Tables
from jaxops.autodiff.diagnosis import rewrite_loss
from jaxops.autodiff.loss import (
    Loss,
    check_closures,
    is_differentiable,
    refuse_reference,
    replace,
    trace_loss,
)
from jaxops.autodiff.reading import materialize
from jaxops.autodiff.rewrite import rewrite
from jaxops.autodiff.rewritten import Site
from jaxops.autodiff.sources import source_of
from jaxops.autodiff.views import View
from jaxops.jaxpr.provenance import CATCH_UP, is_outside_scope
from jaxops.lowering.after import after
from jaxops.rows.batch import Batch, collapse, join
from jaxops.sharding import mesh
from jaxops.sharding.split import split_of
from jaxops.sparse.collectives import gather_batch
from jaxops.sparse.row_sparse import from_batch
from jaxops.sparse.shapes import table_shape


class Options(NamedTuple):
    tables: Tables
    row_axes: RowAxesSpec
    skip_zeros: bool
    keep_sharded: bool


def check_options(
    tables: Tables, row_axes: RowAxesSpec, skip_zeros: bool, keep_sharded: bool
) -> Options:
    flags = _checks.flag("skip_zeros", skip_zeros), _checks.flag("keep_sharded", keep_sharded)
    return Options(tables, check_row_axes(row_axes), *flags)


class TracedLoss:
    """A loss that is traced once, and may then be evaluated and differentiated at other params.

    Those must have the same types. All its uses agree on whatever Python decided while tracing.
    """

    def __init__(self, fun: Loss, params: Params, options: Options):
        flat, self.options = FlatTree("params", params), options
        self.views, self.dense_at = _sort_leaves(flat, options)
        self.traced = trace_loss(fun, flat, list(self.views), self.dense_at)

    def __call__(self, params: Params) -> list[jax.Array]:
        """The loss, and then the arrays in aux."""
        tables, dense = self.inputs(params)
        return jaxpr_as_fun(self.traced.jaxpr)(*tables.values(), *dense)

    def aux(self, params: Params) -> PyTree:
        """Its aux, with work that comes before a lookup done only on the rows that are read."""
        (tables, dense), jaxpr = self.inputs(params), self.traced.jaxpr
        rewritten = rewrite(jaxpr, [*tables, *[None] * len(dense)], [False] * len(jaxpr.out_avals))
        results, _ = rewritten.run(tables, [*tables, *dense], [])
        return self.traced.rebuild_aux(materialize(tables, results[1:]))

    def inputs(self, params: Params) -> tuple[dict[View, Table], list[Leaf]]:
        """The tables, and the other params that have a gradient."""
        leaves = jax.tree.leaves(params)
        tables = {view: jnp.asarray(_boxes.unboxed(leaves[i])) for i, view in self.views.items()}
        return tables, [leaves[i] for i in self.dense_at]


def differentiate(
    fun: TracedLoss, params: Params, returns_loss: bool
) -> tuple[tuple[Scalar, PyTree], PyTree]:
    flat, views, dense_at, traced = FlatTree("params", params), fun.views, fun.dense_at, fun.traced
    tables, dense = fun.inputs(params)
    names = [f"params{flat.paths[i]}" for i in views]
    rewritten = rewrite_loss(traced.jaxpr, list(tables), names)

    def run(dense: list[jax.Array], zeros: list[jax.Array]) -> tuple[jax.Array, tuple[list, list]]:
        arrays = dict(tables)
        results, ids = rewritten.run(arrays, [*tables, *dense], zeros)
        loss, *aux = materialize(arrays, results)
        return loss, (aux, ids)

    zeros = [site.zeros(tables[site.table]) for site in rewritten.sites]
    # allow_int admits the dtypes that are backed by integers, but have a tangent type of their own.
    grad_fn = jax.value_and_grad(run, (0, 1), has_aux=True, allow_int=True)
    check_closures(traced, grad_fn, dense, zeros)
    (loss, (aux, ids)), (dense_grads, row_grads) = grad_fn(dense, zeros)

    grads = replace([None] * len(flat.leaves), dense_at, dense_grads)
    parts: dict[View, list[Batch]] = {view: [] for view in tables}
    for site, listed, values in zip(rewritten.sites, ids, row_grads, strict=True):
        parts[site.table].append(
            site_gradient(site, listed.replace(values=values), tables[site.table])
        )
    batches = [join(x) if x else _no_rows(view, tables[view]) for view, x in parts.items()]
    batches = [batch.replace(source=source_of(batch.values)) for batch in batches]
    if fun.options.skip_zeros:
        batches = [batch.without_zeros() for batch in batches]

    @functools.cache
    def late_zero(axes: Axes) -> jax.Array:
        """A zero that depends on every read of the old tables, so that their writes wait."""
        results = (
            loss if returns_loss else None,
            aux,
            dense_grads,
            [(x.source.array if x.source else x.values, x.weights) for x in batches],
        )
        return after(mesh.vary(jnp.int32(0), axes), results)

    for i, table, batch in zip(views, tables.values(), batches, strict=True):
        late_ids = batch.ids + late_zero(_compat.varying_axes(jax.typeof(batch.ids)))
        may_be_stale = bool(parts[views[i]]) and is_outside_scope(table, CATCH_UP)
        batch = batch.replace(ids=late_ids, may_be_stale=may_be_stale)
        grads[i] = from_batch(batch, table.shape, table.dtype)
    return (loss, traced.rebuild_aux(aux)), flat.unflatten(grads)


def _sort_leaves(flat: FlatTree, options: Options) -> tuple[dict[int, View], list[int]]:
    """The tables by their positions, and the positions of the other leaves that have a gradient."""
    views: dict[int, View] = {}
    dense_at = []
    is_table, row_axes = (
        pick_tables(options.tables, flat),
        pick_row_axes(options.row_axes, flat),
    )
    for i, (path, leaf) in enumerate(zip(flat.paths, flat.leaves, strict=True)):
        refuse_reference(f"params{path}", leaf)
        if is_table[i]:
            table = _checks.param_like(f"the table params{path}", leaf)
            table_shape(f"the table params{path}", table.shape, row_axes[i])
            split = split_of(table, row_axes[i]) if options.keep_sharded else None
            views[i] = View(table.shape, row_axes[i], len(views), split=split)
        elif is_differentiable(leaf):
            dense_at.append(i)
    return views, dense_at


def site_gradient(site: Site, batch: Batch, table: Table) -> Batch:
    for _ in site.lengths:
        batch = collapse(batch)
    # Inside shard_map, jax.grad sums over the axes along which the param is the same everywhere.
    shared = site.varying_axes - _compat.varying_axes(jax.typeof(table))
    return gather_batch(batch, tuple(sorted(shared, key=str))) if shared else batch


def _no_rows(view: View, table: Table) -> Batch:
    return Batch(jnp.zeros(0, jnp.int32), jnp.zeros((0, *view.row_shape), table.dtype))
