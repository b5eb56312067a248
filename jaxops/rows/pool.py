"""Summing the rows of each bag of ids, without a row for each id in between."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _compat, _dtypes
from jaxops._static import STATIC
from jaxops._types import Aval, Ids, PyTree, Rows, Shape, Table, Var
from jaxops.lowering.operation import Bound, operation
from jaxops.rows.indexing import is_row, per_row
from jaxops.rows.runs import sum_by
from jaxops.rows.stacks import count_rows, unravel
from jaxops.sharding import mesh


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """The arguments of `pool`."""

    table: Table
    ids: Ids
    weights: jax.Array | None
    bags: Ids | None
    num_bags: int | None = dataclasses.field(metadata=STATIC)
    row_axes: int = dataclasses.field(default=1, metadata=STATIC)
    """It is 1 unless the table is sharded, since any other can be flattened."""

    @property
    def row_shape(self) -> Shape:
        return self.table.shape[self.row_axes :]

    @property
    def bags_shape(self) -> Shape:
        return self.ids.shape[:-1] if self.num_bags is None else (self.num_bags,)


def pool(
    table: Table,
    ids: Ids,
    weights: jax.Array | None = None,
    bags: Ids | None = None,
    num_bags: int | None = None,
) -> Rows:
    """For each bag, the weighted sum of its rows, in float32 or wider.

    A bag is the last axis of `ids`, unless `ids` is a vector and `bags` names each one's bag. An id
    or a bag out of range adds nothing, whatever its weight.
    """
    return pool_all([Pool(table, ids, weights, bags, num_bags)])[0]


def pool_all(pools: Sequence[Pool]) -> list[Rows]:
    """`pool` of each. On a GPU they share launches."""
    pools = list(map(_with_typed_weights, pools))
    return [pool_one(*pools)] if len(pools) == 1 else pool_several(pools)


def _with_typed_weights(x: Pool) -> Pool:
    if x.weights is None:
        return x
    axes = frozenset().union(*(_compat.varying_axes(jax.typeof(y)) for y in jax.tree.leaves(x)))
    weights = x.weights.astype(_dtypes.real(_dtypes.wide(x.table.dtype)))
    return dataclasses.replace(x, weights=mesh.vary(weights, axes))


def rows_or_zeros(table: Table, ids: Ids, row_axes: int = 1) -> Rows:
    """`table[ids]`, in a form that `sparse_grad` knows, with zeros for an id out of range."""
    sharding = mesh.lookup_sharding(table, ids, row_axes)
    return table.at[unravel(ids, table.shape[:row_axes])].get(
        mode="fill", fill_value=0, wrap_negative_indices=False, out_sharding=sharding
    )


def _sum_type(x: PyTree) -> Aval:
    shape = *x.bags_shape, *x.row_shape
    return x.table.update(shape=shape, dtype=_dtypes.wide(x.table.dtype), weak_type=False)


def _transpose_weights(cotangent: Rows, x: Pool) -> jax.Array:
    return dots(dataclasses.replace(x, weights=None), cotangent)


@operation("pool", _sum_type, transposes={2: _transpose_weights})
def pool_one(x: Pool) -> Rows:
    is_real = is_row(x.ids, count_rows(x.table.shape, x.row_axes))
    if x.bags is not None:
        is_real &= is_row(x.bags, x.num_bags)
    rows = _dtypes.widen(rows_or_zeros(x.table, jnp.where(is_real, x.ids, -1), x.row_axes))
    if x.weights is not None:
        rows = rows * per_row(jnp.where(is_real, x.weights, 0), rows).astype(rows.dtype)
    if x.bags is not None:
        return sum_by(mesh.retype(x.bags), mesh.retype(rows), *x.bags_shape)
    if x.ids.shape[-1] == 1:
        # The kernel sums from 0, which turns -0 into 0. XLA would skip a sum of one term, so we
        # add a 0 that it cannot see through.
        rows = rows + lax.optimization_barrier(jnp.zeros((), rows.dtype))
    return rows.sum(x.ids.ndim - 1)


@operation("dots", lambda x, rows: x.ids.update(dtype=_dtypes.real(rows.dtype), weak_type=False))
def dots(x: Pool, rows: Rows) -> jax.Array:
    """The transpose of `pool` in its weights."""
    ones = jnp.ones_like(x.ids, _dtypes.real(rows.dtype))
    ones = mesh.vary(ones, _compat.varying_axes(jax.typeof(rows)))
    _, pull_back = jax.vjp(lambda w: pool_one.reference(dataclasses.replace(x, weights=w)), ones)
    return pull_back(rows)[0]


def _prune(call: Bound, used: set[Var]) -> Bound:
    """Without the tables whose sums go unused, so that nothing seems to depend on those."""
    pools = {x: y for x, y in zip(call.results, *call.args, strict=True) if x in used}
    return Bound((list(pools.values()),), list(pools), {})


@operation("pool_all", lambda pools: list(map(_sum_type, pools)), prune=_prune)
def pool_several(pools: Sequence[Pool]) -> list[Rows]:
    return list(map(pool_one, pools))
