"""Giving each array of a run memory of its own, and the right place.

A run is donated, so no two of its arrays may share memory, and none may share it with an array that
the user keeps. A run is put together from whatever arrays have the right values. Only then are
those copied that need it, which with `donate=True` is hardly any.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxops import _checks
from jaxops._types import Leaf, Params, PyTree
from jaxops.sharding import memory, mesh


def own(tree: PyTree, kept: PyTree = ()) -> PyTree:
    """The tree, in arrays that share memory with neither each other nor those in `kept`."""
    leaves, treedef = jax.tree.flatten(tree)
    taken = {None, *map(memory.address, jax.tree.leaves(kept))}
    for i, x in enumerate(leaves):
        if (address := memory.address(x)) in taken or jax.typeof(x).weak_type:
            leaves[i] = copy(x)
        taken.add(address)
    return jax.tree.unflatten(treedef, leaves)


def copy(x: Leaf) -> jax.Array:
    """With no weak type, which the first step would change, so that the second compiled again."""
    is_local = isinstance(x, jax.Array) and not _checks.is_traced(x) and x.is_fully_addressable
    if is_local and memory.is_offloaded(x):
        return memory.offloaded(x, x.sharding)
    # Unlike `jnp.array`, this copy is not compiled anew for each shape.
    x = jax.device_put(x, may_alias=False) if is_local else jnp.array(x)
    return x.astype(x.dtype) if jax.typeof(x).weak_type else x


def discard(donated: PyTree, but: PyTree) -> None:
    """Frees the arrays that a donating call has left alive, unless its result holds them."""
    held = {None, *map(memory.address, jax.tree.leaves(but))}
    for x in jax.tree.leaves(donated):
        if memory.address(x) not in held:
            x.delete()


def beside(tree: PyTree, params: Params) -> PyTree:
    """The tree. An array that has no device yet goes to each that has a part of the params."""
    if (home := home_of(params)) is None:
        return tree
    return jax.tree.map(
        lambda x: x if is_placed(x) or isinstance(x, jax.core.Tracer) else _put(x, home), tree
    )


def moved_beside(tree: PyTree, params: Params) -> PyTree:
    """Copies of the small arrays in `tree`, on each device that has a part of the params."""
    home = home_of(params)
    return jax.tree.map(lambda x: copy(jax.device_put(x, home) if home else x), tree)


def home_of(params: Params) -> Sharding | None:
    """The memory of each device that has a part of the params; None if they may go anywhere."""
    placed = (mesh.whole_copies(x.sharding) for x in jax.tree.leaves(params) if is_placed(x))
    return next((x.with_memory_kind(memory.DEVICE) for x in placed), None)


def placed_like(x: Leaf, like: Leaf) -> jax.Array:
    """`x`, with the dtype and the sharding of an array or a type. It may share its memory."""
    if isinstance(like, jax.core.Tracer):
        return mesh.retype(jnp.asarray(x, like.dtype), jax.typeof(like))
    sharding = like.sharding if isinstance(like, jax.ShapeDtypeStruct) or is_placed(like) else None
    if sharding and sharding.memory_kind == memory.HOST and not isinstance(x, jax.core.Tracer):
        if memory.is_offloaded(x) and (x.dtype, x.sharding) == (like.dtype, sharding):
            return memory.with_host_type(x)
        return memory.offloaded(np.asarray(x, like.dtype), sharding)
    if memory.is_offloaded(x) and not sharding:
        x = jax.device_put(x, jax.memory.Space.Device)
    x = _put(x, sharding)
    return x if x.dtype == like.dtype else x.astype(like.dtype)


def is_placed(x: Leaf) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed


def _put(x: Leaf, sharding: Sharding | None) -> jax.Array:
    """It shares all of the memory of `x` or none, and never that of a NumPy array."""
    if not isinstance(x, jax.Array):
        return copy(jax.device_put(x, sharding)) if sharding else jnp.array(x)
    if sharding is None or isinstance(x, jax.core.Tracer):
        return x if sharding is None else jax.device_put(x, sharding)
    return jax.device_put(x, sharding, may_alias=x.sharding.is_equivalent_to(sharding, x.ndim))
