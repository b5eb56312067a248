"""Summing gradients over a mesh axis."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _checks, _dtypes
from jaxops._tree import FlatTree
from jaxops._types import Leaf, PyTree
from jaxops.rows.batch import Batch, collapse
from jaxops.sharding import mesh
from jaxops.sparse.gradients import Gradient
from jaxops.sparse.row_sparse import batch_of, from_batch, is_sparse, unbatched


def psum(grads: PyTree, axis_name: Hashable) -> PyTree:
    """`jax.lax.psum` for a tree of dense and row-sparse gradients.

    A `RowSparse` leaf becomes the list of every device's rows, so nothing table-sized is sent. Half
    precision is summed in float32.

    Inside `shard_map`, the gradient of a replicated param is already summed over the devices, by
    `value_and_sparse_grad` as by `jax.grad`. Use `psum` on per-device gradients: those of params
    marked with `jax.lax.pcast(..., to="varying")`, or any under `check_vma=False`.

    Args:
        grads: A pytree of arrays and `RowSparse` arrays.
        axis_name: A mapped axis, or a tuple of them.

    Returns:
        The sum, which is the same on every device.

    Examples:
        >>> def total(row):
        ...     return jaxops.psum(jaxops.RowSparse(row[None], [1.0], (3,)), "i").to_dense()
        >>> print(jax.vmap(total, axis_name="i")(jnp.array([2, 0, 2]))[0])
        [1. 0. 2.]
    """

    def total(path: str, x: Leaf) -> Gradient:
        if is_sparse(x):
            batch = gather_batch(batch_of(unbatched(f"grads{path}", x)), axis_name)
            return from_batch(batch, x.shape, x.dtype)
        x = _checks.as_array(f"grads{path}", x)
        return jnp.asarray(lax.psum(_dtypes.widen(x), axis_name), x.dtype)

    flat = FlatTree("grads", grads, is_leaf=is_sparse)
    return flat.unflatten(map(total, flat.paths, flat.leaves))


def gather_batch(batch: Batch, axis_name: Hashable) -> Batch:
    """The sum over the axis, as the list of every device's rows."""
    names = axis_name if isinstance(axis_name, tuple | list) else (axis_name,)
    # Like lax.psum, type the result as equal on all devices. An axis of vmap has no such types.
    is_mesh_axis = set(names) <= set(jax.sharding.get_abstract_mesh().manual_axes)
    if is_mesh_axis:
        batch = jax.tree.map(lambda x: mesh.vary(x, frozenset(names)), batch)
    return collapse(lax.all_gather(batch, axis_name, to="invarying" if is_mesh_axis else "varying"))
