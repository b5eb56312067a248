"""Checking a leaf of a gradient, which may be dense or row-sparse."""

from typing import TypeAlias

import jax
from jax.typing import DTypeLike

from jaxops import _checks
from jaxops._types import Leaf, PartialShape
from jaxops.sparse import guard
from jaxops.sparse.row_sparse import FinalUpdate, RowSparse, check_fits, is_sparse

Gradient: TypeAlias = jax.Array | RowSparse
"""One checked leaf of a gradient or an update."""


def check_gradient(
    name: str, grad: Leaf, owner: str, shape: PartialShape, like: DTypeLike | None = None
) -> Gradient:
    """A dense or row-sparse gradient, checked against the shape of `owner`."""
    if isinstance(grad, FinalUpdate):
        raise ValueError(f"{name} is {guard.FINAL}")
    if is_sparse(grad):
        return check_fits(name, grad, owner, shape)
    array = _checks.as_array(name, grad, like)
    _checks.same_shape(name, array.shape, owner, shape)
    return array
