"""The norm of a gradient that may be row-sparse."""

import jax
import jax.numpy as jnp

from jaxops import _checks, _dtypes
from jaxops._tree import FlatTree
from jaxops._types import Leaf, PyTree
from jaxops.rows.merge import merge_with_zeros
from jaxops.rows.stacks import count_rows
from jaxops.sharding.split import split_of
from jaxops.sparse.row_sparse import batch_of, is_sparse, unbatched


def global_norm(tree: PyTree) -> jax.Array:
    """The Euclidean norm of all the leaves together: `optax.global_norm` for a mixed tree.

    The rows of a repeated id are summed first, so the result is that of the dense tree.

    Args:
        tree: A pytree of arrays and `RowSparse` arrays.

    Returns:
        A real scalar, at least float32.

    Examples:
        >>> grads = {"table": jaxops.RowSparse([1, 1], [1.0, 2.0], (9,)), "bias": jnp.array(4.0)}
        >>> print(jaxops.global_norm(grads))
        5.0
    """

    def squares(path: str, x: Leaf) -> jax.Array:
        if is_sparse(x):
            batch = batch_of(unbatched(f"tree{path}", x))
            x = merge_with_zeros(batch, count_rows(x.shape, x.row_axes), split_of(batch.ids)).values
        x = jnp.asarray(_checks.as_array(f"tree{path}", x))
        x = _dtypes.widen(x) if _dtypes.is_inexact(x.dtype) else x.astype(float)
        return jnp.sum(_dtypes.abs_sq(x))

    flat = FlatTree("tree", tree, is_leaf=is_sparse)
    sums = list(map(squares, flat.paths, flat.leaves))
    dtype = max((x.dtype for x in sums), key=lambda x: x.itemsize, default=jnp.float32)
    return jnp.sqrt(sum((x.astype(dtype) for x in sums), jnp.zeros((), dtype)))
