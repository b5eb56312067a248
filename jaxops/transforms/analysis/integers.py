"""Letting a stock optimizer pass over integer params, whose gradient is None."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from jaxops import _checks, _dtypes
from jaxops._tree import FlatTree
from jaxops._types import Leaf, Params, PyTree
from jaxops.transforms.widened import widen_tables


def ignoring_integers(
    init: Callable[[Params], optax.OptState],
    update: Callable[[PyTree, optax.OptState, Params], PyTree],
    grads: FlatTree,
    state: optax.OptState,
    params: Params,
) -> tuple[PyTree, optax.OptState]:
    """`update`, with a zero update and unchanged slots for each integer or bool param.

    `optax.apply_updates` cannot add None, and masks need every leaf to stay in its place. So the
    optimizer sees floats with a gradient of zero there.
    """
    leaves = grads.leaves if params is None else grads.flatten("params", params)
    idle = [g is None and _is_integer(x) for g, x in zip(grads.leaves, leaves, strict=True)]
    if not any(idle):
        return update(grads.unflatten(grads.leaves), state, params)

    def replaced(values: list[Leaf], make: Callable[[Leaf], Leaf]) -> PyTree:
        items = zip(values, leaves, idle, strict=True)
        return grads.unflatten(make(param) if is_idle else x for x, param, is_idle in items)

    floats = replaced(leaves, lambda x: x.astype(jnp.float32))
    types = jax.eval_shape(lambda x: init(widen_tables(x)), floats)

    def is_idle_slot(slot: Leaf, wanted: Leaf) -> bool:
        return _is_integer(slot) and _dtypes.is_inexact(wanted.dtype)

    updates, new_state = update(
        replaced(grads.leaves, lambda x: jnp.zeros_like(x, jnp.float32)),
        jax.tree.map(lambda x, t: x.astype(t.dtype) if is_idle_slot(x, t) else x, state, types),
        floats,
    )
    new_state = jax.tree.map(
        lambda x, t, y: x if is_idle_slot(x, t) else y, state, types, new_state
    )
    return replaced(grads.flatten("inner's updates", updates), jnp.zeros_like), new_state


def _is_integer(x: Leaf) -> bool:
    return _checks.is_array(x) and (jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == bool)
