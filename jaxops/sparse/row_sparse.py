"""The row-sparse array."""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeGuard, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike, DTypeLike

from jaxops import _checks, _compat, _dtypes
from jaxops._types import Leaf, PartialShape, Rows, Shape
from jaxops.rows.add import add_rows
from jaxops.rows.batch import Batch, expand, join
from jaxops.rows.merge_all import merge_in_order
from jaxops.rows.stacks import count_rows
from jaxops.sharding import mesh
from jaxops.sparse import guard
from jaxops.sparse.hints import registry
from jaxops.sparse.hints.registry import Hint, Offer
from jaxops.sparse.ids import check_ids
from jaxops.sparse.shapes import check_rows, table_shape

_LEAF_KEYS = tuple(map(GetAttrKey, ("_tripwire", "_guard", "indices", "values")))


@jax.tree_util.register_pytree_with_keys_class
class RowSparse(metaclass=guard.WithRemedy):
    """An array that is zero outside the listed rows: TensorFlow's `IndexedSlices`.

    `table + rows` adds the rows to a dense table, which is all that `optax.apply_updates` needs.
    It also has `-`, `astype`, and `*` and `/` by a scalar, all at the cost of its rows.

    It is a pytree, so it crosses `jit`, `scan`, `vmap` and `shard_map`. Leaf-by-leaf arithmetic,
    which is what a stock optax transform does, would corrupt the indices and raises instead.
    Mapping `jnp.zeros_like` over it gives one that lists no rows.

    Args:
        indices: A vector of row ids. They may repeat (the values then sum), be in any order or be
            `PAD`. A traced id out of range counts as `PAD`; it never wraps or clamps.
        values: One row for each id, of shape `(len(indices), *shape[row_axes:])`.
        shape: The shape of the dense array. `shape[0]` is None or -1 if the row count is unknown.
        row_axes: How many leading axes make up a row's id. With 2, a `[fields, rows, width]` array
            has `fields * rows` rows, which `indices` counts in C order.

    Raises:
        ValueError: If the shapes disagree or a concrete id is out of range.
        TypeError: If the indices are not integers or the values are not numbers.

    Examples:
        >>> rows = jaxops.RowSparse([2, 0, 2], [1.0, 5.0, 3.0], shape=(4,))
        >>> print(rows.to_dense())
        [5. 0. 4. 0.]
        >>> print(jnp.ones(4) + rows)
        [6. 1. 5. 1.]
        >>> print(jnp.ones(4) - 0.5 * rows)
        [-1.5  1.  -1.   1. ]
    """

    __slots__ = ("_guards", "_hint", "_indices", "_known_ids", "_shape", "_values")
    __array_ufunc__ = None  # This makes `numpy_table + rows` call __radd__.

    def __init__(
        self, indices: Leaf, values: Leaf, shape: Sequence[int | None], *, row_axes: int = 1
    ):
        row_axes = _checks.static_int("row_axes", row_axes, 1)
        self._shape = table_shape("shape", shape, row_axes)
        ids, rows = check_rows(
            "indices", indices, "values", values, "shape", self._shape, row_axes=row_axes
        )
        self._indices, self._values = jnp.asarray(ids), jnp.asarray(rows)
        self._guards = guard.new_guards(ids.shape)
        self._known_ids: jax.Array | None = self._indices
        self._hint: Hint | None = None

    @property
    def indices(self) -> jax.Array:
        """The row ids, as int32."""
        if self._known_ids is not None:
            return self._known_ids
        ids = guard.sealed(self._indices, self._guards[1])
        if not isinstance(ids, jax.core.Tracer):  # A tracer may not outlive the present trace.
            self._known_ids = ids
        return ids

    @property
    def values(self) -> jax.Array:
        """One row for each id."""
        return self._values

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of the dense array, starting with None if the row count is unknown."""
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return self._values.dtype

    @property
    def ndim(self) -> int:
        """The rank of the dense array."""
        return len(self._shape)

    @property
    def row_axes(self) -> int:
        """How many leading axes of the dense array make up a row's id."""
        return self.ndim - self._values.ndim + self._indices.ndim

    def astype(self, dtype: DTypeLike) -> "RowSparse":
        """The same rows in another dtype. For an integer one, repeats are summed first."""
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        _checks.summable("the result of astype", dtype)
        if dtype == self.dtype:
            return self
        if dtype == _dtypes.wide(self.dtype) and self._hint:
            return as_kind(type(self), from_batch(self._hint.batch, self.shape, dtype))
        rows = self if _dtypes.is_inexact(dtype) else self.coalesce()
        return as_kind(type(self), unchecked(rows.indices, rows.values.astype(dtype), self.shape))

    def to_dense(self) -> jax.Array:
        """The dense array, which costs the whole table. Repeats are summed in float32 or wider."""
        if self.shape[0] is None:
            raise ValueError("to_dense needs a known row count; add the rows to a table instead")
        return _to_dense(batch_of(unbatched("rows", self)), self.shape, self.dtype)

    def coalesce(self) -> "RowSparse":
        """The same array and length, with each row listed once.

        Rows come in order of first appearance, followed by `PAD` with zero values.
        """
        num_rows = count_rows(self.shape, self.row_axes)
        merged = _coalesce(batch_of(unbatched("rows", self)), num_rows, self.dtype)
        return as_kind(type(self), from_padded(merged, self.shape))

    @overload
    def __add__(self, other: "RowSparse") -> "RowSparse": ...
    @overload
    def __add__(self, other: ArrayLike) -> jax.Array: ...
    def __add__(self, other: "ArrayLike | RowSparse") -> "jax.Array | RowSparse":
        unbatched("rows", self)
        if isinstance(other, RowSparse):
            _checks.same_shape("the right operand", other.shape, "the left", self.shape)
            if other.dtype != self.dtype:
                raise TypeError(f"cannot add rows of dtypes {self.dtype} and {other.dtype}")
            return concatenate([self, unbatched("rows", other)])
        table = _checks.as_array("table", other)
        check_fits("rows", self, "table", table.shape)
        _checks.on_device("table", table)
        if _dtypes.is_inexact(table.dtype):
            _checks.same_kind("rows", self.dtype, "table", table.dtype)
        elif table.dtype != self.dtype:
            raise TypeError(f"rows has dtype {self.dtype}, but table has {table.dtype}")
        if (offer := offer_of(self)) and offer.table is other and not offer.is_rounded:
            return offer.result
        is_carry = _compat.is_in_loop(other) and _compat.maker_of(other)[0] is None
        if is_carry and batch_of(self).is_of_fixed_table:
            warnings.warn(
                "this loop sums gradients in a dense array, which costs the whole table; to sum "
                "over micro-batches at the cost of their rows, use jaxops.accumulate_map",
                stacklevel=2,
            )
        return _add_rows(table, batch_of(self))

    __radd__ = __add__

    def __sub__(self, other: "ArrayLike | RowSparse") -> Any:
        return self + -(other if isinstance(other, RowSparse) else _checks.as_array("table", other))

    def __rsub__(self, other: ArrayLike) -> jax.Array:
        return -self + other

    def __neg__(self) -> "RowSparse":
        return self._scaled(operator.neg)

    def __mul__(self, factor: ArrayLike) -> "RowSparse":
        return self._scaled(operator.mul, factor)

    def __truediv__(self, divisor: ArrayLike) -> "RowSparse":
        return self._scaled(operator.truediv, divisor)

    __rmul__ = __mul__
    __rtruediv__ = __pow__ = __abs__ = guard.refuse

    def _scaled(self, op: Callable[..., Rows], *by: Leaf) -> "RowSparse":
        for x in by:
            if not (isinstance(x, int | float | complex) or (_checks.is_array(x) and not x.shape)):
                raise TypeError(f"only a scalar can multiply or divide a {guard.REMEDY}")
        values = op(self.values, *by)
        if not self._hint or _dtypes.is_complex(values.dtype):
            return unchecked(self.indices, values, self.shape)
        batch = self._hint.batch
        own = batch.values.astype(_dtypes.wide(values.dtype))
        own = op(own, *(jnp.asarray(x, own.dtype) for x in by))
        batch = batch.replace(values=own.astype(values.dtype) if batch.is_plain else own)
        return from_batch(batch, self.shape, values.dtype, rounding_key=self._hint.rounding_key)

    def __array__(self, *args: object, **kwargs: object) -> np.ndarray:
        raise TypeError("a RowSparse is not converted implicitly; call .to_dense()")

    def __repr__(self) -> str:
        parts = f"indices={self.indices!r}, values={self.values!r}, shape={self.shape}"
        is_stacked = all(map(_checks.is_array, (self._indices, self._values))) and self.row_axes > 1
        return (
            f"RowSparse({parts}, row_axes={self.row_axes})" if is_stacked else f"RowSparse({parts})"
        )

    def __reduce__(self) -> tuple[object, ...]:
        return unchecked, (self.indices, self.values, self.shape)

    def tree_flatten(self) -> tuple[tuple[Leaf, ...], PartialShape]:
        return (*self._guards, self._indices, self._values), self._shape

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, Leaf]], PartialShape]:
        leaves, shape = self.tree_flatten()
        return list(zip(_LEAF_KEYS, leaves, strict=True)), shape

    @classmethod
    def tree_unflatten(cls, shape: PartialShape, leaves: Sequence[Leaf]) -> "RowSparse":
        rows = object.__new__(cls)
        tripwire, key, rows._indices, rows._values = leaves
        rows._guards, rows._shape = guard.rearm(tripwire, key), shape
        rows._hint = registry.find(leaves, shape)
        rows._known_ids = rows._indices if rows._hint else None
        return rows


@jax.tree_util.register_pytree_with_keys_class
class FinalUpdate(RowSparse):
    """An update from `exact`. It also carries steps that rows missed, so it may only be applied."""

    __slots__ = ()

    @classmethod
    def tree_unflatten(cls, shape: PartialShape, leaves: Sequence[Leaf]) -> RowSparse:
        if guard.is_zeroed(leaves[1]):
            raise ValueError(f"zeros cannot take the place of {guard.FINAL}")
        return super().tree_unflatten(shape, leaves)

    def _scaled(self, op: Callable[..., Rows], *by: Leaf) -> NoReturn:
        raise ValueError(f"this is {guard.FINAL}")


def as_kind(kind: type[RowSparse], rows: RowSparse) -> RowSparse:
    """The same rows, and any hint, as a `RowSparse` or as a `FinalUpdate`."""
    if type(rows) is kind:
        return rows
    leaves, shape = rows.tree_flatten()
    result = kind.tree_unflatten(shape, leaves)
    result._known_ids = rows._known_ids
    return result


def is_sparse(x: object) -> TypeGuard[RowSparse]:
    """Whether `x` is a `RowSparse`. As `is_leaf`, it has a tree map take each one whole.

    Examples:
        >>> grads = {"table": jaxops.RowSparse([1], [8.0], (3,))}
        >>> halved = jax.tree.map(lambda g: g / 2, grads, is_leaf=jaxops.is_sparse)
        >>> print(halved["table"].to_dense())
        [0. 4. 0.]
    """
    return isinstance(x, RowSparse)


def unchecked(indices: jax.Array, values: jax.Array, shape: PartialShape) -> RowSparse:
    """A `RowSparse` from parts that are known to fit together."""
    rows = RowSparse.tree_unflatten(shape, (*guard.new_guards(indices.shape), indices, values))
    rows._known_ids = indices
    return rows


def from_batch(
    batch: Batch,
    shape: PartialShape,
    dtype: DTypeLike,
    offer: Offer | None = None,
    rounding_key: jax.Array | None = None,
) -> RowSparse:
    """A `RowSparse` that has the batch, and the last two arguments, for its hint."""
    rows = unchecked(batch.ids, expand(batch, jnp.dtype(dtype)), shape)
    rows._hint = registry.register(Hint(*rows.tree_flatten(), batch, offer, rounding_key))
    return rows


def from_padded(batch: Batch, shape: PartialShape) -> RowSparse:
    """`from_batch`, for a batch that has a row for each id, and 0 for `PAD`."""
    rows = unchecked(batch.ids, batch.values, shape)
    rows._hint = registry.register(Hint(*rows.tree_flatten(), batch))
    return rows


def all_rows(dense: jax.Array, row_axes: int) -> RowSparse:
    """A dense array as the list of all its rows."""
    rows = jax.lax.collapse(mesh.replicate(jnp.asarray(dense)), 0, row_axes)
    return from_batch(Batch(jnp.arange(len(rows), dtype=jnp.int32), rows), dense.shape, rows.dtype)


def has_hint(x: Leaf) -> bool:
    return is_sparse(x) and x._hint is not None


def batch_of(rows: RowSparse) -> Batch:
    return rows._hint.batch if rows._hint else Batch(rows.indices, rows.values)


def offer_of(rows: RowSparse) -> Offer | None:
    return rows._hint.offer if rows._hint else None


def rounding_key_of(rows: RowSparse) -> jax.Array | None:
    return rows._hint.rounding_key if rows._hint else None


def concatenate(parts: Sequence[RowSparse]) -> RowSparse:
    """The sum of row-sparse arrays of one shape, as the list of all their rows."""
    shape = next((part.shape for part in parts if part.shape[0] is not None), parts[0].shape)
    if len(parts) == 1:
        return parts[0]
    if len(found := {part.row_axes for part in parts}) > 1:
        raise ValueError(f"cannot add RowSparse arrays that differ in row_axes: {sorted(found)}")
    batch = join(list(map(batch_of, parts)))
    if any(map(has_hint, parts)):
        return from_batch(batch, shape, parts[0].dtype)
    return unchecked(batch.ids, batch.values, shape)


def check_fits(name: str, rows: RowSparse, owner: str, shape: PartialShape) -> RowSparse:
    """Checks the rows against the shape of the table `owner`."""
    own, row = rows.shape[rows.row_axes :], shape[rows.row_axes :]
    if shape and own != row:
        raise ValueError(f"{name} has rows of shape {own}, but {owner} has {row}")
    _checks.same_shape(name, rows.shape, owner, shape)
    unbatched(name, rows)
    if rows.shape[0] is None:
        check_ids(f"{name}.indices", rows.indices, shape[0])
    return rows


def unbatched(name: str, rows: RowSparse) -> RowSparse:
    """Refuses the stack of row-sparse arrays that `vmap` or `scan` returns."""
    if rows._indices.ndim != 1:
        raise ValueError(
            f"{name} is a stack of RowSparse arrays, with indices of shape {rows.indices.shape}; "
            "map over it with jax.vmap, or sum it with jaxops.accumulate_map"
        )
    return rows


_add_rows = jax.jit(add_rows)


@jax.jit(static_argnums=(1, 2))
def _to_dense(batch: Batch, shape: Shape, dtype: np.dtype) -> jax.Array:
    return add_rows(jnp.zeros(shape, _dtypes.wide(dtype)), batch).astype(dtype)


@jax.jit(static_argnums=(1, 2))
def _coalesce(batch: Batch, num_rows: int | None, dtype: np.dtype) -> Batch:
    merged = merge_in_order(batch, num_rows)
    return merged.replace(values=merged.values.astype(dtype))
