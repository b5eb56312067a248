"""Pooled lookups."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops import _checks, _dtypes
from jaxops._types import Ids, Leaf, Rows, Table
from jaxops.lowering.cumulative import running_max, running_sum
from jaxops.rows.indexing import PAD, gather, is_row, per_row, scatter
from jaxops.rows.pool import pool, rows_or_zeros
from jaxops.rows.runs import sum_by
from jaxops.sharding import mesh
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
    offsets: Leaf = None,
) -> jax.Array:
    """Looks ids up and pools each bag of them, much as PyTorch's `EmbeddingBag` does.

    ```text
    sum    Σ w x
    mean   Σ w x / Σ w
    sqrtn  Σ w x / sqrt(Σ w²)
    max    the largest x in each column
    ```

    An empty bag gives 0 and a finite gradient, as does one whose divisor is 0. Sums run in float32
    or wider. Under `value_and_sparse_grad` the table's gradient is a `RowSparse`; `jax.grad` works
    too. On a CPU, only `"max"` makes a row for each id.

    It departs from `EmbeddingBag` in these ways:

    - `"mean"` takes weights, and divides by their sum. PyTorch allows weights only with `"sum"`.
    - Rows that tie for a `"max"` share its gradient equally. PyTorch gives it all to the first.
    - There is no `padding_idx`. Replace that id with `PAD`, which is not counted in a mean either.
    - `offsets` always ends with the end of the last bag, as with `include_last_offset=True`, and
      need not start at 0.

    Args:
        table: A floating array with a row for each id.
        ids: Of shape `[..., length]`, with each bag filled up with `PAD`. With `segment_ids`
            or `offsets`, a vector. A traced id out of range counts as `PAD`.
        weights: One for each id, or None for ones. They get gradients. `"max"` takes none.
        combiner: `"sum"`, `"mean"`, `"sqrtn"` or `"max"`.
        segment_ids: For each id, its bag, in any order. `PAD`, or a traced one out of range, leaves
            the id out.
        num_bags: The static number of bags. `segment_ids` needs it.
        offsets: In place of `segment_ids`, `num_bags + 1` positions that never fall: bag `b` holds
            `ids[offsets[b]:offsets[b + 1]]`. Ids before the first, and from the last on, are in no
            bag. Traced offsets are clipped to `[0, len(ids)]`, and one that falls counts as the
            largest before it.

    Returns:
        A row for each bag, in the table's dtype.

    Raises:
        ValueError: If the combiner is unknown, the shapes disagree, a concrete id, segment id or
            offset is out of range, or concrete offsets fall.
        TypeError: If the ids are not integers, or the table or the weights are not real floats.

    Examples:
        >>> table = jnp.array([1.0, 2.0, 6.0])
        >>> print(jaxops.embedding_bag(table, [[0, 2], [1, jaxops.PAD]], combiner="mean"))
        [3.5 2. ]
        >>> print(jaxops.embedding_bag(table, [0, 2, 1], segment_ids=[2, 2, 0], num_bags=3))
        [2. 0. 7.]
        >>> print(jaxops.embedding_bag(table, [0, 2, 1], offsets=[0, 2, 2, 3]))
        [7. 0. 2.]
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
    if num_bags is not None:
        num_bags = _checks.static_int("num_bags", num_bags, 0)
    if offsets is not None:
        if segment_ids is not None:
            raise ValueError("give either offsets or segment_ids, and not both")
        offsets = _check_offsets(offsets, ids, num_bags)
        segment_ids, num_bags = _bags_at(offsets, ids.shape[0]), offsets.shape[0] - 1
    elif (segment_ids is None) != (num_bags is None):
        raise ValueError("segment_ids and num_bags go together")
    elif num_bags is not None:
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


def _check_offsets(offsets: Leaf, ids: Ids, num_bags: int | None) -> jax.Array:
    offsets = _checks.integer_vector("offsets", offsets)
    if ids.ndim != 1:
        raise ValueError(f"with offsets, ids must be a vector, but has shape {ids.shape}")
    count, length = offsets.shape[0], ids.shape[0]
    if count == 0 or num_bags not in (None, count - 1):
        raise ValueError(
            "offsets must have the start of each bag and then the end of the last, but has "
            f"{count} entries" + ("" if num_bags is None else f" for num_bags={num_bags}")
        )
    rule = f"offsets must be in [0, {length}], as ids has that length"
    if _checks.is_traced(offsets) or jax.export.is_symbolic_dim(length):
        offsets = mesh.replicate(_dtypes.to_int32(offsets)[0])
        _checks.report((offsets >= 0) & (offsets <= length), rule)
        _checks.report(offsets[1:] >= offsets[:-1], "offsets must never fall")
        return offsets
    host = np.asarray(offsets)
    if (bad := np.flatnonzero((host < 0) | (host > length))).size:
        raise ValueError(f"{rule}, but entry {bad[0]} is {host[bad[0]]}")
    if (bad := 1 + np.flatnonzero(host[1:] < host[:-1])).size:
        raise ValueError(
            f"offsets must never fall, but entry {bad[0]} is {host[bad[0]]}, after "
            f"{host[bad[0] - 1]}; if these are the bags' lengths, pass 0 and then their running sum"
        )
    return _checks.on_host(host.astype(np.int32))


@jax.jit(static_argnums=1)
def _bags_at(offsets: jax.Array, length: int) -> Ids:
    """The bag of each of `length` ids. It is out of range for an id that is in none."""
    starts = running_max(jnp.clip(offsets, 0, length))
    return (
        running_sum(scatter(jnp.zeros(length, jnp.int32), starts, "add", jnp.ones_like(starts))) - 1
    )


@jax.jit(static_argnums=(4, 5))
def _embedding_bag(
    table: Table,
    ids: Ids,
    weights: jax.Array | None,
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
        assert num_bags is not None
        return sum_by(mesh.retype(bags), mesh.retype(x), num_bags)

    if combiner == "max":
        rows = _dtypes.widen(rows_or_zeros(table, ids))
        rows = jnp.where(per_row(is_real, rows), rows, -np.inf)
        if bags is None:
            pooled = rows.max(ids.ndim - 1, initial=-np.inf)
        else:
            pooled = jax.ops.segment_max(mesh.retype(rows), mesh.retype(bags), num_bags)
        is_filled = total(jnp.ones_like(ids)) > 0
        return jnp.where(per_row(is_filled, pooled), pooled, 0).astype(table.dtype)
    if combiner != "sum" and weights is not None:
        weights = jnp.where(is_real, weights.astype(_dtypes.wide(table.dtype)), 0)
        weights = _near_one(weights, bags, num_bags)
    pooled = pool(table, ids, weights, bags, num_bags)
    if combiner != "sum":
        own = jnp.where(is_real, (is_real if weights is None else weights).astype(pooled.dtype), 0)
        divisor = total(own if combiner == "mean" else own * own)
        is_zero = per_row(divisor == 0, pooled)
        divisor = jnp.where(is_zero, 1, per_row(divisor, pooled))
        pooled = jnp.where(is_zero, 0, pooled / (divisor if combiner == "mean" else divisor**0.5))
    return pooled.astype(table.dtype)


def _near_one(weights: jax.Array, bags: Ids | None, num_bags: int | None) -> jax.Array:
    """The weights, scaled so that each bag's largest is near 1.

    A mean does not depend on the scale, but its derivative squares the sum of the weights, which
    would overflow or vanish. The scale is a power of two, so it rounds nothing.
    """
    sizes, info = lax.stop_gradient(jnp.abs(weights)), jnp.finfo(weights.dtype)
    if bags is None:
        largest = sizes.max(-1, keepdims=True, initial=0)
    else:
        bags = mesh.retype(bags)
        largest = gather(jax.ops.segment_max(mesh.retype(sizes), bags, num_bags), bags)
    largest = jnp.where(largest > 0, jnp.clip(largest, info.tiny, 1 / info.tiny), 1)
    return weights / lax.reduce_precision(largest, info.nexp, mantissa_bits=0)
