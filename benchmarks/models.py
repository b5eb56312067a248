"""The standard model, its variations and its training step, for every benchmark of JAX.

The params are `{"table": ..., "layer": ...}`, and a loss takes those and a batch of ids.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import Work, normal
from jax.sharding import PartitionSpec as P

import jaxops

LR, RHO, MOMENTUM, EPSILON = 0.01, 0.9, 0.9, 1e-10


def sparse_rmsprop() -> optax.GradientTransformation:
    return jaxops.rmsprop(LR, momentum=MOMENTUM)


def dense_rmsprop() -> optax.GradientTransformation:
    return optax.rmsprop(LR, RHO, EPSILON, initial_scale=1, momentum=MOMENTUM)


def score(left: jax.Array, right: jax.Array, layer: jax.Array) -> jax.Array:
    return jax.nn.softplus(jnp.sum((left @ layer) * right, axis=1)).mean()


def init_params(work: Work) -> dict[str, np.ndarray]:
    return {"table": work.table(), "layer": normal(work.width, work.width) / work.width**0.5}


def pairs(params: Any, ids: jax.Array) -> jax.Array:
    """The standard model, which scores each id of the first half against one of the second."""
    left, right = (params["table"][x].astype(params["layer"].dtype) for x in jnp.split(ids, 2))
    return score(left, right, params["layer"])


def _scored(rows: jax.Array, params: Any) -> jax.Array:
    return jax.nn.softplus(rows.astype(float) @ params["layer"]).mean()


def one_lookup(params: Any, ids: jax.Array) -> jax.Array:
    return _scored(params["table"][ids], params)


def bags(params: Any, ids: jax.Array) -> jax.Array:
    return _scored(params["table"][ids].astype(float).sum(1), params)


def ragged_bags(params: Any, ids: jax.Array) -> jax.Array:
    offsets = jnp.sort(ids[::16] % len(ids))
    return _scored(jaxops.embedding_bag(params["table"], ids, offsets=offsets), params)


def fields(params: Any, ids: jax.Array) -> jax.Array:
    return _scored(params["table"][jnp.arange(len(ids))[:, None], ids], params)


def many_tables(params: Any, ids: jax.Array) -> jax.Array:
    pooled = [table[own].sum(1) for table, own in zip(params["table"], ids, strict=True)]
    return _scored(jnp.stack(pooled, 1), params)


def split_lookups(params: Any, ids: jax.Array) -> jax.Array:
    return _scored(params["table"].at[ids].get(out_sharding=P("x")), params)


def split_bags(params: Any, ids: jax.Array) -> jax.Array:
    spec = P("x") if jax.sharding.get_abstract_mesh().explicit_axes else None
    return _scored(params["table"].at[ids].get(out_sharding=spec).sum(1), params)


def make_step(
    tx: Any,
    sparse: bool = True,
    loss_fn: Any = pairs,
    tables: Any = "table",
    catches_up: bool = False,
    **options: Any,
) -> Callable[[Any, Any], Any]:
    """`(params, opt_state) = step((params, opt_state), batch)`. `options` go to `sparse_grad`."""
    grad_fn = jaxops.sparse_grad(loss_fn, tables, **options) if sparse else jax.grad(loss_fn)

    def step(state: Any, batch: Any) -> Any:
        params, opt_state = jaxops.catch_up(*state, loss_fn, batch) if catches_up else state
        updates, opt_state = tx.update(grad_fn(params, batch), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    return step
