"""Ordering a write to a table after the reads of it.

XLA updates a table in place only if every read of the old table is certain to come before the
write. Otherwise it copies the table. Nothing in a program's data flow need force that order, so we
add a false dependence: the ids of the write are computed from the results of the reads. Off
the CPU, an `optimization_barrier` does that for a large result, with no pass over it. The CPU
compiler drops barriers too early.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _compat
from jaxops._types import Ids, PyTree
from jaxops.lowering.operation import ACCELERATORS, Implementation, operation


def after(ids: Ids, earlier: PyTree) -> Ids:
    """`ids` unchanged, but such that a write at them has to wait for every array in `earlier`."""
    axes = _compat.varying_axes(jax.typeof(ids))
    arrays = [
        lax.stop_gradient(x)
        for x in jax.tree.leaves(earlier)
        if isinstance(x, jax.Array)
        and (jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool)
        and x.size != 0
        and _compat.varying_axes(jax.typeof(x)) <= axes
    ]
    return wait_for(ids, arrays) if arrays else ids


def _never(x: jax.Array) -> jax.Array:
    """False, but XLA cannot prove that, and so keeps the dependence on `x`."""
    return (x < 0) & (x > 0)


@operation("after", lambda ids, earlier: ids)
def wait_for(ids: Ids, earlier: list[jax.Array]) -> Ids:
    for x in earlier:
        ids = ids + _never(jnp.sum(x.real.astype(jnp.float32))).astype(ids.dtype)
    return ids


def _by_barrier(ids: Ids, earlier: list[jax.Array]) -> Ids:
    # A GPU's scheduler may still pass a barrier. For a scalar, the real dependence costs nothing.
    ids = wait_for.reference(ids, [x for x in earlier if not x.shape])
    arrays = [x for x in earlier if x.shape]
    return lax.optimization_barrier([ids, *arrays])[0] if arrays else ids


wait_for.add(Implementation(ACCELERATORS, _by_barrier))
