"""Rewriting a pooled lookup, whose gradient has a row for each bag and not for each id.

Every id of a bag gets the bag's gradient times its own weight. So the site's zeros are added to the
bags' sums, and it lists each id's bag and weight. The kernels take the gradient in that form.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops import _compat
from jaxops._types import Eqn, Ids, Leaf, Rows
from jaxops.autodiff.reading import materialize
from jaxops.autodiff.rewritten import Arrays, Begun, Operand, Outcome, Rewritten, Site, listing
from jaxops.autodiff.views import RowRequest, View, move
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD, is_row
from jaxops.rows.pool import Pool, pool_all
from jaxops.rows.stacks import with_one_row_axis
from jaxops.sharding import layout, mesh


class Pooling(NamedTuple):
    """What `pool` is called with, and what the gradient lists."""

    ids: Ids
    weights: jax.Array | None
    bags: Ids | None
    finish: Callable[[Rows], Rows]
    """Turns the bags' sums into the equation's result, which is then only reshaped and cast."""
    listing: Batch
    reads: Ids
    """All the rows that the model looks up, of which masks may leave some out of `ids`."""
    dropped: Ids | None = None
    """In the shape of `ids`, the rows that were multiplied by their weights and then masked out."""


def pooled_lookup(
    eqn: Eqn,
    view: View,
    is_live: bool,
    *,
    plan: Callable[..., Pooling],
    num_ids: int,
    num_bags: int,
    has_weights: bool,
) -> Rewritten:
    """`plan` takes the operands after the table, which is a plain view."""
    result = eqn.outvars[0].aval
    axes = _compat.varying_axes(result)
    (table,) = view.tables

    sites = [Site(table, num_ids, axes, (), num_bags, has_weights)] if is_live else []
    if table.lists_every_read:
        sites.append(Site(table, num_ids, axes, has_gradient=False))

    def begin(arrays: Arrays, args: Sequence[Operand], zeros: Sequence[Rows]) -> Begun:
        operands, whole = materialize(arrays, args[1:]), arrays[table]
        # Each operand has a sharding of its own, so we leave it to the compiler to reconcile them.
        with layout.automatic([whole]):
            x = plan(*map(mesh.retype, operands))
            rows, ids = with_one_row_axis(mesh.retype(whole), table.row_axes), x.ids
            own_bags, row_axes = (
                None if x.bags is None else num_bags,
                rows.ndim - len(table.row_shape),
            )
            pooled = Pool(rows, _in_table(view, arrays, ids), x.weights, x.bags, own_bags, row_axes)

        def finish(sums: Rows) -> Outcome:
            with layout.automatic([whole]):
                if x.dropped is not None and x.weights is not None:
                    sums = sums + _discarded(pooled, _in_table(view, arrays, x.dropped), x.weights)
                sums = mesh.vary(sums.reshape(num_bags, *table.row_shape), axes)
                sums = sums + mesh.retype(zeros[0]) if is_live else sums
                value = x.finish(sums.reshape(num_bags, *view.row_shape))
                value = value.reshape(result.shape).astype(result.dtype)
                listed = (x.listing if site.has_gradient else listing(x.reads) for site in sites)
                in_table = [y.replace(ids=_in_table(view, arrays, y.ids)) for y in listed]
                in_table = jax.tree.map(lambda y: mesh.vary(y.ravel(), axes), in_table)
            with mesh.context_of(whole):
                in_table = jax.tree.map(mesh.retype, in_table)
            return [mesh.retype(value, result)], in_table

        return Begun(whole, pooled, finish)

    def run(arrays: Arrays, args: Sequence[Operand], zeros: Sequence[Rows]) -> Outcome:
        begun = begin(arrays, args, zeros)
        return begun.finish(pool_begun([begun])[0])

    return Rewritten(run, [None], sites, begin)


def pool_begun(begun: Sequence[Begun]) -> list[Rows]:
    with layout.automatic([x.table for x in begun]):
        return pool_all([x.pool for x in begun])


def _discarded(x: Pool, ids: Ids, weights: jax.Array) -> Rows:
    """A row of zeros, through which each weight gets the gradient `Σ 0 * row`.

    That is NaN for a row that is not finite, as it is in JAX. XLA deletes the sum itself.
    """
    as_one_bag = Pool(x.table, ids.reshape(1, -1), weights.reshape(1, -1), None, None, x.row_axes)
    return jnp.where(False, pool_all([as_one_bag])[0], 0)


def _in_table(view: View, arrays: Arrays, ids: Ids) -> Ids:
    """The ids in the table itself of these rows of a plain view."""
    start = request = RowRequest(ids.ravel(), is_row(ids.ravel(), view.num_rows))
    for step in view.history(*view.tables)[:0:-1]:
        request = move(step, 0, request, [mesh.retype(arrays[x]) for x in step.operands[1:]])
    return (
        ids
        if request is start
        else jnp.where(request.is_listed, request.ids, PAD).reshape(ids.shape)
    )


def pool_call(eqn: Eqn, view: View, is_live: bool) -> Rewritten:
    """`pooled_lookup` for the `pool` operation, which `embedding_bag` calls."""

    def given(*operands: Leaf) -> Pool:
        return eqn.params["in_tree"].unflatten([eqn.invars[0].aval, *operands])[0]

    types = given(*(var.aval for var in eqn.invars[1:]))
    num_bags = math.prod(types.bags_shape)

    def plan(*operands: jax.Array) -> Pooling:
        x = given(*operands)
        if (own := x.bags) is None:
            own = jnp.arange(num_bags, dtype=jnp.int32).reshape(*x.bags_shape, 1)
            own = jnp.broadcast_to(own, x.ids.shape)
        ids = jnp.where(is_row(x.ids, x.table.shape[0]) & is_row(own, num_bags), x.ids, PAD)
        return Pooling(x.ids, x.weights, x.bags, lambda y: y, listing(ids, own, x.weights), ids)

    sizes = {"num_ids": types.ids.size, "num_bags": num_bags}
    has_weights = types.weights is not None
    return pooled_lookup(eqn, view, is_live, plan=plan, has_weights=has_weights, **sizes)
