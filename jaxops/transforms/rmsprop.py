"""RMSProp as an optax transformation, for any mix of dense and row-sparse gradients."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxops import _checks, _dtypes
from jaxops._tree import Layout, PyTree, is_absent
from jaxops.ops.rms_prop_rule import Hyperparameters, Slots, check_hyperparameters, rms_prop_step
from jaxops.sparse import mesh
from jaxops.sparse.merge import merge
from jaxops.sparse.row_sparse import check_gradient, is_sparse, unchecked
from jaxops.sparse.rows import per_row, update_rows

_NAMES = ("learning_rate", "decay", "momentum", "eps")


class RMSPropState(NamedTuple):
    """The state of `rmsprop`. Slots have the params' structure, and are at least float32.

    Attributes:
        count: The number of updates so far.
        ms: The running mean square. It is real for complex params.
        mom: The momentum, with TensorFlow's sign: the last step subtracted. None without momentum.
        mg: The running mean. None unless centered.
        last_step: For each row, `count` after its last update. None unless `catch_up`.
    """

    count: jax.Array  # type: ignore[assignment]
    ms: PyTree
    mom: PyTree
    mg: PyTree
    last_step: PyTree


def rmsprop(
    learning_rate: ArrayLike | Callable[[Any], ArrayLike],
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-10,
    initial_scale: ArrayLike = 1.0,
    centered: bool = False,
    momentum: ArrayLike | None = None,
    *,
    catch_up: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """RMSProp with optax's argument names and the defaults of TensorFlow's v1 optimizer.

    The rule is that of `apply_rms_prop` or `apply_centered_rms_prop`. A `RowSparse` gradient gives
    a `RowSparse` update and touches only the rows that it lists.

    Args:
        learning_rate: A number or a schedule. It is applied before momentum.
        decay: The decay of the running means, in [0, 1].
        eps: Added under the root.
        initial_scale: The first value of the mean square.
        centered: Whether to divide by the estimated standard deviation of the gradient.
        momentum: The decay of the momentum. None and 0 keep no momentum slot.
        catch_up: Whether a listed row first decays its slots for the steps that it sat out. A
            sparse run then equals the dense optimizer, for a constant `decay`.

    Returns:
        A transformation whose state is an `RMSPropState`. Updates have the gradient's dtype.

    Raises:
        ValueError: If a concrete hyperparameter is out of range, or `catch_up` has momentum.

    Examples:
        >>> params = {"table": jnp.ones(3)}
        >>> tx = jaxops.rmsprop(0.1)
        >>> grads = {"table": jaxops.RowSparse([1], [3.0], (3,))}
        >>> updates, state = tx.update(grads, tx.init(params))
        >>> print(optax.apply_updates(params, updates)["table"].round(3))
        [1.    0.776 1.   ]
    """
    centered, catch_up = _checks.flag("centered", centered), _checks.flag("catch_up", catch_up)
    has_momentum = not (momentum is None or (isinstance(momentum, int | float) and momentum == 0))
    if catch_up and has_momentum:
        raise ValueError(
            "catch_up cannot be combined with momentum, which moves unlisted rows in the dense "
            "optimizer; pass momentum=None"
        )
    schedule = Partial(learning_rate) if callable(learning_rate) else None
    hyper = check_hyperparameters(
        learning_rate if schedule is None else 0,
        decay,
        momentum if has_momentum else 0,
        eps,
        _NAMES,
    )
    initial_scale, _ = _checks.real_scalar("initial_scale", initial_scale, 0)
    wanted = {"mom": has_momentum, "mg": centered, "last_step": catch_up}

    def init(params: PyTree) -> RMSPropState:
        layout = Layout("params", params)
        leaves = [
            _checks.param_like(f"params{path}", leaf)
            for path, leaf in zip(layout.paths, layout.leaves, strict=True)
        ]

        def slot(make: Callable[[Any], jax.Array], is_wanted: bool = True) -> PyTree:
            return layout.unflatten(map(make, leaves)) if is_wanted else None

        def zeros(x: Any) -> jax.Array:
            return mesh.full_like(x, 0, _dtypes.wide(x.dtype))

        return RMSPropState(
            count=jnp.zeros((), jnp.int32),
            ms=slot(
                lambda x: mesh.full_like(x, initial_scale, _dtypes.real(_dtypes.wide(x.dtype)))
            ),
            mom=slot(zeros, has_momentum),
            mg=slot(zeros, centered),
            last_step=slot(lambda x: mesh.zero_per_row(x, jnp.int32), catch_up),
        )

    def update(
        updates: PyTree, state: RMSPropState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, RMSPropState]:
        layout = Layout("state.ms", state.ms)
        absent = [None] * len(layout.leaves)
        columns = {"ms": layout.leaves}
        for name, is_wanted in wanted.items():
            tree = getattr(state, name)
            if layout.leaves and is_wanted == (tree is None):
                raise ValueError(
                    f"state.{name} is {'missing' if is_wanted else 'not needed'}: the state was "
                    "made with other settings of momentum, centered or catch_up"
                )
            columns[name] = layout.flatten(f"state.{name}", tree) if is_wanted else absent
        leaves = [
            _check_leaf(path, grad, Slots(ms, mom, mg), last_step)
            for path, grad, ms, mom, mg, last_step in zip(
                layout.paths, layout.flatten("updates", updates), *columns.values(), strict=True
            )
        ]
        count, results = _update(hyper, schedule, state.count, leaves)
        rows = [(*leaf.slots, leaf.last_step) for leaf in results]
        trees = {
            name: layout.unflatten(row[i] for row in rows)
            for i, name in enumerate(columns)
            if wanted.get(name, True)
        }
        return layout.unflatten(leaf.grad for leaf in results), state._replace(count=count, **trees)

    return optax.GradientTransformationExtraArgs(init, update)


class _Leaf(NamedTuple):
    grad: Any
    slots: Slots
    last_step: Any


def _check_leaf(path: str, grad: Any, slots: Slots, last_step: Any) -> _Leaf:
    for name, slot in zip(("mom", "mg"), slots[1:], strict=True):
        if slot is not None:
            _checks.same_shape(f"state.{name}{path}", slot.shape, f"state.ms{path}", slots.ms.shape)
    if not is_absent(grad):
        name = f"updates{path}"
        grad = check_gradient(name, grad, f"params{path}", slots.ms.shape, slots.ms.dtype)
        _checks.inexact(name, grad.dtype)
        for slot in jax.tree.leaves(slots[1:]):
            _checks.same_kind(name, grad.dtype, f"params{path}", slot.dtype)
    return _Leaf(grad, slots, last_step)


@jax.jit
def _update(
    hyper: Hyperparameters, schedule: Partial | None, count: jax.Array, leaves: list[_Leaf]
) -> tuple[jax.Array, list[_Leaf]]:
    """The new count and leaves, with updates in the place of gradients."""
    if schedule is not None:
        lr, ok = _checks.real_scalar("learning_rate(count)", schedule(count))
        if ok is not None:
            hyper = hyper._replace(valid=ok if hyper.valid is None else ok & hyper.valid)
        hyper = hyper._replace(lr=lr)
    new_count = optax.safe_increment(count)

    def rule(dtype: Any, state: tuple[Slots, Any], grad: jax.Array) -> tuple[Any, jax.Array]:
        slots, last_step = state
        idle_steps = None
        if last_step is not None:
            idle_steps = per_row(count - last_step, grad)
            stamp = jnp.full_like(last_step, new_count)
            last_step = stamp if hyper.valid is None else jnp.where(hyper.valid, stamp, last_step)
        slots, step = rms_prop_step(hyper, slots, grad, idle_steps)
        return (slots, last_step), (-step).astype(dtype)

    def update(grad: Any, *state: Any) -> _Leaf:
        if is_absent(grad):
            return _Leaf(grad, *state)
        if not is_sparse(grad):
            state, step = rule(grad.dtype, state, grad)
            return _Leaf(step, *state)
        shape = state[0].ms.shape
        merged = merge(grad.indices, grad.values, shape[0])
        state, step = update_rows(functools.partial(rule, grad.dtype), state, merged)
        return _Leaf(unchecked(merged.ids, step, grad.shape), *state)

    return new_count, [update(*leaf) for leaf in leaves]
