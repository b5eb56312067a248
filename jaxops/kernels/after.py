"""Ordering a write to a table after the reads of it."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._types import Ids, PyTree
from jaxops.kernels import mesh


def after(ids: Ids, earlier: PyTree) -> Ids:
    """`ids` unchanged, but computed from every array in `earlier`.

    XLA updates a table in place only if every read of the old table is certain to come before the
    write; otherwise it copies the table. A write at these ids has to wait for `earlier`. An
    `optimization_barrier` does not have that effect in JAX 0.10.
    """
    axes = mesh.varying_axes(jax.typeof(ids))
    for x in jax.tree.leaves(earlier):
        is_number = jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool
        if is_number and x.size and mesh.varying_axes(jax.typeof(x)) <= axes:
            total = jnp.sum(lax.stop_gradient(x).real.astype(jnp.float32))
            ids = ids + ((total < 0) & (total > 0)).astype(ids.dtype)
    return ids
