"""Training 16-bit params with steps that are smaller than their rounding.

optax leaves the final addition to `apply_updates`, which rounds to nearest. So we round the update
instead: it is changed so that the sum lands exactly on a 16-bit value, chosen at random.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxops import _boxes, _checks, _dtypes
from jaxops._static import exportable
from jaxops._tree import FlatTree, is_absent
from jaxops._types import Leaf, Params, PyTree
from jaxops.rows.merge import merge
from jaxops.rows.round import make_key, round_rows, round_whole
from jaxops.rows.stacks import count_rows
from jaxops.sharding.split import shared_split
from jaxops.sparse.gradients import Gradient, check_gradient
from jaxops.sparse.hints.registry import Offer
from jaxops.sparse.row_sparse import RowSparse, as_kind, batch_of, from_batch, is_sparse, offer_of
from jaxops.transforms import roll_call
from jaxops.transforms.jitting import jit_with_extra_args
from jaxops.transforms.widened import Widened, is_widened
from jaxops.transforms.wrapping import check_state, check_transformation, find_states


@exportable
class StochasticRoundingState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    """The number of updates. It wraps round, since a count that stopped would repeat its noise."""
    inner_state: optax.OptState


def stochastic_rounding(
    inner: optax.GradientTransformation, *, seed: ArrayLike = 0
) -> optax.GradientTransformationExtraArgs:
    """Lets bfloat16 and float16 params learn from steps that rounding to nearest would erase.

    For such a param, `inner` sees float32 gradients and params, and keeps float32 state. Its update
    is then changed so that `optax.apply_updates` lands on one of the two 16-bit neighbours of the
    exact result, with odds that make the mean exact. Other leaves pass through.

    Put it outside `exact`, `lazy`, `rmsprop` or `rowwise_adagrad`, with nothing after it that
    changes the update. `update` needs the params. A result past the largest finite value is rounded
    to nearest. XLA flushes float32's subnormals to zero, so a bfloat16 value under 2^-119 may not
    move.

    Args:
        inner: The optimizer.
        seed: An int32. With the step count and each value's index, it decides the rounding, so a
            run repeats exactly, also after a resume.

    Returns:
        A transformation whose updates for 16-bit params are float32. Its state has the fields
        `count` and `inner_state`.

    Raises:
        ValueError: From `update`, if it is given no params.

    Examples:
        >>> params = jnp.ones(10_000, jnp.bfloat16)
        >>> tx = jaxops.stochastic_rounding(optax.sgd(0.001))
        >>> updates, state = tx.update(jnp.ones_like(params), tx.init(params), params)
        >>> print(f"{1 + updates.mean():.3f}", jnp.unique(1 + updates))
        0.999 [0.99609375 1.        ]
    """
    inner = check_transformation(inner)
    seed, _ = _checks.int32_scalar("seed", seed)

    def init(params: Params) -> StochasticRoundingState:
        roll_call.answer()
        return StochasticRoundingState(
            jnp.zeros((), jnp.int32), inner.init(jax.tree.map(_wide, params))
        )

    @jit_with_extra_args
    def step(
        grads: PyTree,
        state: StochasticRoundingState,
        params: Params,
        seed: jax.Array,
        /,
        **extra_args: Any,
    ) -> tuple[PyTree, StochasticRoundingState]:
        flat = FlatTree("params", params, is_widened)
        pairs = list(zip(flat.flatten("updates", grads), flat.leaves, strict=True))
        key = make_key(seed, state.count)
        keys = [make_key(key, i) if _is_narrow(x) else None for i, x in enumerate(flat.leaves)]
        updates, inner_state = inner.update(
            flat.unflatten(map(_wide_gradient, (grad for grad, _ in pairs), keys)),
            state.inner_state,
            flat.unflatten(
                Widened(x) if is_sparse(grad) and _is_narrow(x) else _wide(x) for grad, x in pairs
            ),
            **extra_args,
        )
        updates = map(_round, flat.leaves, flat.flatten("inner's updates", updates), keys)
        return flat.unflatten(updates), StochasticRoundingState(state.count + 1, inner_state)

    def update(
        updates: PyTree, state: StochasticRoundingState, params: Params = None, **extra_args: Any
    ) -> tuple[PyTree, StochasticRoundingState]:
        check_state(state, StochasticRoundingState, "jaxops.stochastic_rounding")
        if params is None and jax.tree.leaves(updates):
            raise ValueError(
                "stochastic_rounding needs the params: call update(grads, state, params)"
            )
        updates, params = jax.tree.map(_boxes.unboxed, (updates, params), is_leaf=is_sparse)
        flat = FlatTree("params", params, is_widened)
        grads = flat.flatten("updates", updates)
        for path, grad, x in zip(flat.paths, grads, flat.leaves, strict=True):
            if _is_narrow(x) and not is_absent(grad):
                check_gradient(f"updates{path}", grad, f"params{path}", x.shape)
        return step(updates, state, params, seed, **extra_args)

    return optax.GradientTransformationExtraArgs(init, update)


def rounds_stochastically(state: optax.OptState) -> bool:
    """Whether the optimizer that has this state is, or holds, a `stochastic_rounding`."""
    return bool(find_states(state, StochasticRoundingState))


def _is_narrow(x: Leaf) -> bool:
    return hasattr(x, "dtype") and _dtypes.is_16_bit(x.dtype)


def _wide(x: Leaf) -> Leaf:
    if not _is_narrow(x):
        return x
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(dtype=jnp.float32)
    return _dtypes.widen(_boxes.unboxed(x))


def _wide_gradient(grad: Leaf, key: jax.Array | None) -> Leaf:
    """`key` is None unless the param has 16 bits. The engine's offer is rounded with it."""
    if key is None or not is_sparse(grad):
        return grad if key is None else _wide(grad)
    return from_batch(batch_of(grad), grad.shape, _dtypes.wide(grad.dtype), rounding_key=key)


def _round(param: Leaf, update: Gradient, key: jax.Array | None) -> Gradient:
    if key is None or is_absent(update):
        return update
    if not isinstance(update, RowSparse):
        return round_whole(param, update.astype(jnp.float32), key)
    batch, num_rows = batch_of(update), count_rows(param.shape, update.row_axes)
    merged = merge(batch, num_rows, shared_split(batch.ids, [param], update.row_axes))
    rounded = round_rows(param, merged.ids, merged.values.astype(jnp.float32), key)
    offer = offer_of(update)
    is_ours = offer and offer.is_rounded and offer.table is param
    offer = Offer(param, offer.result) if offer and is_ours else None
    rows = from_batch(merged.replace(values=rounded), param.shape, jnp.float32, offer)
    return as_kind(type(update), rows)
