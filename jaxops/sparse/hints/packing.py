"""Taking hints through our own `jit`s and loops, which would drop them.

A `jit` passes only a pytree's leaves. So on the way in, each `RowSparse` that has a hint is swapped
for a `Packed`, whose leaves are the hint's arrays, and on the other side it is swapped back.
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxops._static import STATIC
from jaxops._types import Leaf, PartialShape, PyTree, Table
from jaxops.rows.batch import Batch
from jaxops.sparse.hints.registry import Offer
from jaxops.sparse.row_sparse import (
    RowSparse,
    as_kind,
    batch_of,
    from_batch,
    from_padded,
    has_hint,
    is_sparse,
    offer_of,
    rounding_key_of,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A `RowSparse` whose leaves are those of its batch."""

    batch: Batch
    shape: PartialShape = dataclasses.field(metadata=STATIC)
    dtype: np.dtype = dataclasses.field(metadata=STATIC)
    kind: type[RowSparse] = dataclasses.field(metadata=STATIC)
    rounding_key: jax.Array | None
    offered: Table | None = None
    """The result in its offer."""
    offered_for: int | None = dataclasses.field(default=None, metadata=STATIC)
    """The position of the offer's table among the leaves of the function's arguments."""
    is_rounded: bool = dataclasses.field(default=False, metadata=STATIC)
    is_padded: bool = dataclasses.field(default=False, metadata=STATIC)
    """Whether the batch's values are the `RowSparse`'s own, so that they need no expanding."""


def is_packed(x: Leaf) -> bool:
    return isinstance(x, Packed)


def pack(tree: PyTree, arguments: PyTree = ()) -> PyTree:
    """The tree, with a `Packed` for each hinted `RowSparse`.

    An offer is kept only if the tree is a function's result, and the offer's table is among that
    function's packed `arguments`. Pass them as the function sees them, and to `unpack` as the
    caller sees them.
    """
    positions = {id(x): i for i, x in enumerate(jax.tree.leaves(arguments))}

    def packed(x: Leaf) -> Leaf:
        if not has_hint(x):
            return x
        parts, offer = (batch_of(x), x.shape, x.dtype, type(x), rounding_key_of(x)), offer_of(x)
        if offer and id(offer.table) in positions:
            return Packed(*parts, offer.result, positions[id(offer.table)], offer.is_rounded)
        return Packed(*parts, is_padded=batch_of(x).values is x.values)

    return jax.tree.map(packed, tree, is_leaf=is_sparse)


def unpack(tree: PyTree, arguments: PyTree = ()) -> PyTree:
    leaves = jax.tree.leaves(arguments)

    def restore(x: Leaf) -> Leaf:
        if not is_packed(x):
            return x
        if x.is_padded:
            return as_kind(x.kind, from_padded(x.batch, x.shape))
        table = None if x.offered_for is None else leaves[x.offered_for]
        # A NumPy array may be changed in place, so its identity would not vouch for its values.
        offer = Offer(table, x.offered, x.is_rounded) if isinstance(table, jax.Array) else None
        return as_kind(x.kind, from_batch(x.batch, x.shape, x.dtype, offer, x.rounding_key))

    return jax.tree.map(restore, tree, is_leaf=lambda x: is_packed(x) or is_sparse(x))


def jit_keeping_hints(
    fun: Callable[..., PyTree], jit: Callable[..., Callable[..., PyTree]] = jax.jit
) -> Callable[..., PyTree]:
    """`jit(fun)`, for which hints on the positional arguments and on the results survive."""
    plain = jit(fun)

    @jit
    def packed(*args: PyTree, **kwargs: PyTree) -> PyTree:
        return pack(fun(*unpack(args), **kwargs), args)

    def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args)):
            args = pack(args)
            return unpack(packed(*args, **kwargs), args)
        return plain(*args, **kwargs)

    return call
