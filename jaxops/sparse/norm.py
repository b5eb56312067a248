"""The norm of a gradient that may be row-sparse."""

import jax
import jax.numpy as jnp

from jaxops import _checks, _dtypes
from jaxops._tree import FlatTree
from jaxops._types import PyTree
from jaxops.engine.rule import Change, Job, Touched
from jaxops.engine.update import update_rows
from jaxops.rows.indexing import per_row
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

    flat = FlatTree("tree", tree, is_leaf=is_sparse)
    named = {f"tree{path}": x for path, x in zip(flat.paths, flat.leaves, strict=True)}
    jobs = {
        name: Job(batch_of(unbatched(name, x)), x.shape[: x.row_axes], {})
        for name, x in named.items()
        if is_sparse(x)
    }
    # The engine can sum over a batch's merged rows without making them.
    of_rows = dict(zip(jobs, update_rows(_rule, [*jobs.values()])[1], strict=True)) if jobs else {}
    sums = [
        of_rows[name] if name in jobs else jnp.sum(_squares(_checks.as_array(name, x)))
        for name, x in named.items()
    ]
    dtype = max((x.dtype for x in sums), key=lambda x: x.itemsize, default=jnp.float32)
    return jnp.sqrt(sum((x.astype(dtype) for x in sums), jnp.zeros((), dtype)))


def _rule(touched: list[Touched]) -> tuple[list[Change], list[jax.Array]]:
    sums = [jnp.where(per_row(x.is_real, x.grad), _squares(x.grad), 0).sum() for x in touched]
    return [Change({})] * len(touched), sums


def _squares(x: jax.Array) -> jax.Array:
    x = jnp.asarray(x)
    return _dtypes.abs_sq(_dtypes.widen(x) if _dtypes.is_inexact(x.dtype) else x.astype(float))
