"""Taking the batch behind each `RowSparse` through `jit` and loops, which would drop it.

A `RowSparse` must show a row for each id, so it carries its cheaper `Batch` as a hint, outside its
pytree. A `jit` passes only leaves. So at our own boundaries, each hinted one is swapped for a
`Packed`, whose leaves are the batch's, and is swapped back on the other side.
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxops._types import Leaf, PartialShape, PyTree, Table
from jaxops.engine.fused_apply import Applied, rounding, rounding_key
from jaxops.rows.batch import Batch
from jaxops.sparse.row_sparse import (
    RowSparse,
    applied_of,
    as_kind,
    batch_of,
    from_batch,
    from_padded,
    has_hint,
    is_sparse,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A `RowSparse` whose leaves are those of its batch."""

    batch: Batch
    shape: PartialShape = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    kind: type[RowSparse] = dataclasses.field(metadata={"static": True})
    applied: Table | None = None
    """For a result, its sum with one of the arguments' leaves."""
    applied_to: int | None = dataclasses.field(default=None, metadata={"static": True})
    is_rounded: bool = dataclasses.field(default=False, metadata={"static": True})
    is_padded: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether the batch's values are the `RowSparse`'s own, so that they need no expanding."""


def is_packed(x: Leaf) -> bool:
    return isinstance(x, Packed)


def pack(tree: PyTree, arguments: PyTree = ()) -> PyTree:
    """For a function's results, give this and `unpack` its packed arguments, on their own sides."""
    positions = {id(x): i for i, x in enumerate(jax.tree.leaves(arguments))}

    def packed(x: Leaf) -> Leaf:
        if not has_hint(x):
            return x
        parts, applied = (batch_of(x), x.shape, x.dtype, type(x)), applied_of(x)
        if applied and id(applied.before) in positions:
            return Packed(*parts, applied.after, positions[id(applied.before)], applied.is_rounded)
        return Packed(*parts, is_padded=batch_of(x).values is x.values)

    return jax.tree.map(packed, tree, is_leaf=is_sparse)


def unpack(tree: PyTree, arguments: PyTree = ()) -> PyTree:
    leaves = jax.tree.leaves(arguments)

    def restore(x: Leaf) -> Leaf:
        if not is_packed(x):
            return x
        if x.is_padded:
            return as_kind(x.kind, from_padded(x.batch, x.shape))
        # A NumPy array is not the same table for being the same object.
        before = None if x.applied_to is None else leaves[x.applied_to]
        applied = (
            Applied(before, x.applied, x.is_rounded) if isinstance(before, jax.Array) else None
        )
        return as_kind(x.kind, from_batch(x.batch, x.shape, x.dtype, applied))

    return jax.tree.map(restore, tree, is_leaf=lambda x: is_packed(x) or is_sparse(x))


def jit_keeping_hints(
    fun: Callable[..., PyTree], jit: Callable[..., Callable[..., PyTree]] = jax.jit
) -> Callable[..., PyTree]:
    """`jit(fun)`, for which hints on the positional arguments and on the results survive."""
    plain = jit(fun)

    @jit
    def packed(keys: list[jax.Array | None], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        with rounding(jax.tree.leaves(args), keys):
            return pack(fun(*unpack(args), **kwargs), args)

    def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args)):
            args = pack(args)
            keys = list(map(rounding_key, jax.tree.leaves(args)))
            return unpack(packed(keys, *args, **kwargs), args)
        return plain(*args, **kwargs)

    return call
