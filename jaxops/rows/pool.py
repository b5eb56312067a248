"""Summing the rows of each bag of ids, without a row for each id in between."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxops import _compat, _dtypes
from jaxops._tree import chunks
from jaxops._types import Aval, Eqn, Ids, Rows, Shape, Table
from jaxops.lowering.operation import Operation
from jaxops.rows.batch import as_operand, is_given
from jaxops.rows.indexing import is_row, per_row
from jaxops.rows.runs import sum_by
from jaxops.sharding import mesh

_T = TypeVar("_T")


class Pool(NamedTuple):
    """The arguments of `pool`."""

    table: Table
    ids: Ids
    weights: jax.Array | None
    bags: Ids | None
    num_bags: int | None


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
    if len(pools) == 1:
        return POOL(*_operands(*pools[0][:4]), num_bags=pools[0].num_bags)
    operands = [x for own in pools for x in _operands(*own[:4])]
    return POOL_ALL(*operands, nums_bags=tuple(x.num_bags for x in pools))


def by_pool(
    args: Sequence[_T], nums_bags: Sequence[int | None]
) -> list[tuple[Sequence[_T], int | None]]:
    """The arguments of `POOL_ALL`, as those of `POOL` for each table."""
    return list(zip(chunks(args, len(args) // len(nums_bags)), nums_bags, strict=True))


def _operands(
    table: Table, ids: Ids, weights: jax.Array | None, bags: Ids | None
) -> tuple[jax.Array, ...]:
    if weights is not None:
        weights = weights.astype(_dtypes.real(_dtypes.wide(table.dtype)))
    given = (jax.typeof(x) for x in (table, ids, bags, weights) if x is not None)
    axes = frozenset().union(*map(_compat.varying_axes, given))
    weights = None if weights is None else mesh.vary(weights, axes)
    return table, ids, as_operand(bags), as_operand(weights)


def rows_or_zeros(table: Table, ids: Ids) -> Rows:
    """`table[ids]`, in a form that `sparse_grad` knows, with zeros for an id out of range."""
    sharding = mesh.lookup_sharding(table, ids)
    return table.at[ids].get(
        mode="fill", fill_value=0, wrap_negative_indices=False, out_sharding=sharding
    )


def _pool(
    table: Table, ids: Ids, bags: Ids, weights: jax.Array, *, num_bags: int | None
) -> list[Rows]:
    is_real = is_row(ids, table.shape[0])
    if num_bags is not None:
        is_real &= is_row(bags, num_bags)
    rows = _dtypes.widen(rows_or_zeros(table, jnp.where(is_real, ids, -1)))
    if is_given(weights):
        rows = rows * per_row(jnp.where(is_real, weights, 0), rows).astype(rows.dtype)
    if num_bags is None:
        if ids.shape[-1] == 1:
            # The kernel sums from 0, which turns -0 into 0. XLA would skip a sum of one term, so we
            # add a 0 that it cannot see through.
            rows = rows + lax.optimization_barrier(jnp.zeros((), rows.dtype))
        return [rows.sum(ids.ndim - 1)]
    return [sum_by(mesh.retype(bags), mesh.retype(rows), num_bags)]


def _dots(
    table: Table, ids: Ids, bags: Ids, rows: Rows, *, num_bags: int | None
) -> list[jax.Array]:
    """The transpose of `_pool` in its weights."""
    ones = mesh.vary(
        jnp.ones_like(ids, _dtypes.real(rows.dtype)), _compat.varying_axes(jax.typeof(rows))
    )
    _, pull_back = jax.vjp(lambda w: _pool(table, ids, bags, w, num_bags=num_bags)[0], ones)
    return list(pull_back(rows))


def bags_shape(ids: Aval, num_bags: int | None) -> Shape:
    return ids.shape[:-1] if num_bags is None else (num_bags,)


def _transpose_weights(
    cotangents: Sequence[Rows], *args: jax.Array, num_bags: int | None
) -> jax.Array:
    return DOTS(*args[:3], ad.instantiate_zeros(cotangents[0]), num_bags=num_bags)[0]


def for_each_pool(function: Callable[..., Sequence[_T]]) -> Callable[..., list[_T]]:
    def run(*args: object, nums_bags: Sequence[int | None]) -> list[_T]:
        return [function(*own, num_bags=x)[0] for own, x in by_pool(args, nums_bags)]

    return run


def _prune(eqn: Eqn, is_used: list[bool]) -> Eqn:
    """Without the tables whose sums go unused, so that nothing seems to depend on those."""
    pools = itertools.compress(by_pool(eqn.invars, eqn.params["nums_bags"]), is_used)
    operands, nums_bags = zip(*pools, strict=True)
    return eqn.replace(
        invars=[x for own in operands for x in own],
        outvars=list(itertools.compress(eqn.outvars, is_used)),
        params={"nums_bags": nums_bags},
    )


POOL = Operation(
    "pool",
    reference=_pool,
    result_types=lambda table, ids, *_, num_bags: [
        table.update(
            shape=(*bags_shape(ids, num_bags), *table.shape[1:]),
            dtype=_dtypes.wide(table.dtype),
            weak_type=False,
        )
    ],
    transposes={3: _transpose_weights},
)
POOL_ALL = Operation(
    "pool_all",
    reference=for_each_pool(POOL),
    result_types=for_each_pool(POOL.result_types),
    prune=_prune,
)
DOTS = Operation(
    "dots",
    reference=_dots,
    result_types=lambda table, ids, bags, rows, num_bags: [
        ids.update(dtype=_dtypes.real(rows.dtype), weak_type=False)
    ],
)
