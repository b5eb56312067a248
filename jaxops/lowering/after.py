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
from jaxops.lowering.operation import ACCELERATORS, Implementation, Operation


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
    return AFTER(ids, *arrays)[0] if arrays else ids


def computed_from(old: jax.Array, new: jax.Array) -> jax.Array:
    """`new` unchanged, but with a real dependence on the `old` rows that it will overwrite.

    Routed reads and writes are loops, which a GPU's scheduler may reorder in spite of a barrier.
    """
    value = old.real.astype(jnp.float32)
    return jnp.where((value < 0) & (value > 0), old.astype(new.dtype), new)


def _reference(ids: Ids, *earlier: jax.Array) -> list[Ids]:
    for x in earlier:
        total = jnp.sum(x.real.astype(jnp.float32))
        # This adds 0, but XLA cannot prove that it does, and so keeps the dependence.
        ids = ids + ((total < 0) & (total > 0)).astype(ids.dtype)
    return [ids]


def _by_barrier(ids: Ids, *earlier: jax.Array) -> list[Ids]:
    # A GPU's scheduler may still pass a barrier. For a scalar, the real dependence costs nothing.
    (ids,) = _reference(ids, *(x for x in earlier if not x.shape))
    arrays = [x for x in earlier if x.shape]
    return lax.optimization_barrier([ids, *arrays])[:1] if arrays else [ids]


AFTER = Operation(
    "after",
    reference=_reference,
    result_types=lambda ids, *earlier: [ids],
)
AFTER.add(Implementation(ACCELERATORS, _by_barrier))
