"""Pooled lookups."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops import _checks, _dtypes
from jaxops._types import Array, Ids, Leaf, Rows, Table
from jaxops.kernels import mesh
from jaxops.kernels.indexing import PAD, is_row, per_row
from jaxops.kernels.pool import pool, rows_or_zeros
from jaxops.sparse.ids import check_ids, check_range
from jaxops.sparse.shapes import table_shape

_COMBINERS = ("sum", "mean", "sqrtn", "max")


def embedding_bag(
    table: ArrayLike,
    ids: Leaf,
    weights: Leaf = None,
    *,
    combiner: str = "sum",
    segment_ids: Leaf = None,
    num_bags: int | None = None,
) -> jax.Array:
    """Looks ids up and pools each bag of them: PyTorch's `EmbeddingBag`.

    ```text
    sum    Σ w x
    mean   Σ w x / Σ w
    sqrtn  Σ w x / sqrt(Σ w²)
    max    the largest x in each column
    ```

    An empty bag gives 0 and a finite gradient, as does one whose divisor is 0. Sums run in float32
    or wider. Under `value_and_sparse_grad` the table's gradient is a `RowSparse`; `jax.grad` works
    too. On a CPU, only `"max"` makes a row for each id.

    Args:
        table: A floating array with a row for each id.
        ids: Of shape `[..., length]`, with each bag filled up with `PAD`. With `segment_ids`, a
            vector. A traced id out of range counts as `PAD`.
        weights: One for each id, or None for ones. They get gradients. `"max"` takes none.
        combiner: `"sum"`, `"mean"`, `"sqrtn"` or `"max"`.
        segment_ids: For each id, its bag, in any order. `PAD`, or a traced one out of range, leaves
            the id out.
        num_bags: The static number of bags. It goes with `segment_ids`.

    Returns:
        A row for each bag, in the table's dtype.

    Raises:
        ValueError: If the combiner is unknown, the shapes disagree, or a concrete id or segment id
            is out of range.
        TypeError: If the ids are not integers, or the table or the weights are not real floats.

    Examples:
        >>> table = jnp.array([1.0, 2.0, 6.0])
        >>> print(jaxops.embedding_bag(table, [[0, 2], [1, jaxops.PAD]], combiner="mean"))
        [3.5 2. ]
        >>> print(jaxops.embedding_bag(table, [0, 2, 1], segment_ids=[2, 2, 0], num_bags=3))
        [2. 0. 7.]
    """
    if combiner not in _COMBINERS:
        raise ValueError(f"combiner must be one of {_COMBINERS}, but is {combiner!r}")
    rows = _checks.as_array("table", table)
    if not jnp.issubdtype(rows.dtype, jnp.floating):
        raise TypeError(f"table must hold real floats, but has dtype {rows.dtype}")
    num_rows = table_shape("table", rows.shape)[0]
    ids = check_range("ids", _checks.integers("ids", ids), num_rows)
    if ids.ndim == 0:
        raise ValueError("ids must have an axis to pool over, but has shape ()")
    if (segment_ids is None) != (num_bags is None):
        raise ValueError("segment_ids and num_bags go together")
    if num_bags is not None:
        num_bags = _check_num_bags(num_bags)
        segment_ids = check_ids("segment_ids", segment_ids, num_bags)
        _checks.same_shape("ids", ids.shape, "segment_ids", segment_ids.shape)
    if weights is not None:
        if combiner == "max":
            raise ValueError('combiner="max" takes no weights')
        weights = _checks.as_array("weights", weights)
        _checks.same_shape("weights", weights.shape, "ids", ids.shape)
        if _dtypes.is_complex(weights.dtype):
            raise TypeError(f"weights must be real, but has dtype {weights.dtype}")
    return _embedding_bag(rows, ids, weights, segment_ids, combiner, num_bags)


def _check_num_bags(num_bags: Leaf) -> int:
    if _checks.is_traced(num_bags):
        raise TypeError("num_bags must be a static integer, but is traced; mark it as static")
    _checks.int32_scalar("num_bags", num_bags, 0)
    return operator.index(num_bags)


@jax.jit(static_argnums=(4, 5))
def _embedding_bag(
    table: Table,
    ids: Ids,
    weights: Array | None,
    bags: Ids | None,
    combiner: str,
    num_bags: int | None,
) -> Rows:
    is_real = is_row(ids, table.shape[0])
    if bags is not None:
        is_real &= is_row(bags, num_bags)
    ids = jnp.where(is_real, ids, PAD)

    def total(x: jax.Array) -> jax.Array:
        x = jnp.where(is_real, x, 0)
        if bags is None:
            return x.sum(-1)
        return jax.ops.segment_sum(mesh.retype(x), mesh.retype(bags), num_bags)

    if combiner == "max":
        rows = _dtypes.widen(rows_or_zeros(table, ids))
        rows = jnp.where(per_row(is_real, rows), rows, -np.inf)
        if bags is None:
            pooled = rows.max(ids.ndim - 1, initial=-np.inf)
        else:
            pooled = jax.ops.segment_max(mesh.retype(rows), mesh.retype(bags), num_bags)
        is_filled = total(jnp.ones_like(ids)) > 0
        return jnp.where(per_row(is_filled, pooled), pooled, 0).astype(table.dtype)
    pooled = pool(table, ids, weights, bags, num_bags)
    if combiner != "sum":
        own = jnp.where(is_real, (is_real if weights is None else weights).astype(pooled.dtype), 0)
        divisor = total(own if combiner == "mean" else own * own)
        is_zero = per_row(divisor == 0, pooled)
        divisor = jnp.where(is_zero, 1, per_row(divisor, pooled))
        pooled = jnp.where(is_zero, 0, pooled / (divisor if combiner == "mean" else divisor**0.5))
    return pooled.astype(table.dtype)
