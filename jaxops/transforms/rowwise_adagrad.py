"""Adagrad with one number of state for each row."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxops import _boxes, _checks, _dtypes
from jaxops._tree import FlatTree, is_absent
from jaxops._types import (
    Aval,
    Gradient,
    Leaf,
    Params,
    PyTree,
    Rows,
    Scalar,
    ScalarOrSchedule,
    Shape,
)
from jaxops.engine.update import Change, Job, update_table
from jaxops.rows.indexing import per_row
from jaxops.sharding import mesh
from jaxops.sparse.hints import jit_keeping_hints
from jaxops.sparse.row_sparse import batch_of, check_gradient, from_batch, is_sparse
from jaxops.transforms.widened import stored
from jaxops.transforms.wrapping import check_state


class RowwiseAdagradState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    sum_of_squares: PyTree
    """Like the params, but without their last axis, unless that is the only one."""


class _Hyperparameters(NamedTuple):
    lr: Scalar
    eps: Scalar
    weight_decay: Scalar | None
    max_norm: Scalar | None
    are_valid: list[jax.Array | None]
    """For each, whether it is in range; None if it was checked as a concrete value."""


def rowwise_adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.0,
    eps: ArrayLike = 1e-8,
    *,
    weight_decay: ArrayLike = 0.0,
    max_norm: ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adagrad that keeps one number for each row: FBGEMM's `EXACT_ROWWISE_ADAGRAD`.

    ```text
    s = s + mean(|g|^2)
    w = (1 - lr * weight_decay) * w - lr * g / (sqrt(s) + eps)
    w = w * min(1, max_norm / norm(w))
    ```

    The mean and the norm are over the last axis; each entry of a vector stands alone. A `RowSparse`
    gradient gives a `RowSparse` update, and only the rows that it lists are decayed and limited. A
    traced hyperparameter out of range leaves the params and `s` unchanged.

    Args:
        learning_rate: A number or a schedule.
        initial_accumulator_value: The first value of `s`.
        eps: Added outside the root.
        weight_decay: Decoupled from the gradient. Unless it is 0, `update` needs the params.
        max_norm: The largest norm that a step leaves a row with. `update` then needs the params.
            None is no limit, and so is 0, as in FBGEMM.

    Returns:
        A transformation whose state has the fields `count` and `sum_of_squares`, which is at least
        float32. Updates have the gradient's dtype.

    Raises:
        ValueError: If a concrete hyperparameter is out of range, or `update` lacks the params.

    Examples:
        >>> tx = jaxops.rowwise_adagrad(0.5)
        >>> grads = jaxops.RowSparse([2], [[1.0, 7.0]], (3, 2))
        >>> updates, state = tx.update(grads, tx.init(jnp.zeros((3, 2))))
        >>> print(updates.values, state.sum_of_squares)
        [[-0.1 -0.7]] [ 0.  0. 25.]
    """
    schedule = learning_rate if callable(learning_rate) else None
    decays = not _is_zero(weight_decay)
    max_norm = None if _is_zero(max_norm) else max_norm
    checked = [
        _checks.real_scalar("learning_rate", 0 if schedule else learning_rate),
        _checks.real_scalar("eps", eps, 0),
        _checks.real_scalar("weight_decay", weight_decay, 0) if decays else (None, None),
        (None, None) if max_norm is None else _checks.real_scalar("max_norm", max_norm, 0),
    ]
    hyper = _Hyperparameters._make([*(x for x, _ in checked), [ok for _, ok in checked]])
    first, _ = _checks.real_scalar("initial_accumulator_value", initial_accumulator_value, 0)

    def init(params: Params) -> RowwiseAdagradState:
        def slot(path: str, leaf: Leaf) -> jax.Array:
            x: Aval = _checks.param_like(f"params{path}", leaf)
            dtype = _dtypes.real(_dtypes.wide(x.dtype))
            return mesh.full_per_row(x, first, dtype, len(_slot_shape(x.shape)))

        flat = FlatTree("params", params)
        sums = flat.unflatten(map(slot, flat.paths, flat.leaves))
        return RowwiseAdagradState(jnp.zeros((), jnp.int32), sums)

    def update(
        updates: PyTree, state: RowwiseAdagradState, params: Params = None, **extra_args: Any
    ) -> tuple[PyTree, RowwiseAdagradState]:
        check_state(state, RowwiseAdagradState, "jaxops.rowwise_adagrad")
        flat = FlatTree("state.sum_of_squares", state.sum_of_squares)
        arrays = [{"s": s} for s in flat.leaves]
        if decays or max_norm is not None:
            if params is None and arrays:
                raise ValueError(
                    "weight_decay and max_norm need the params: call update(grads, state, params)"
                )
            for own, param in zip(arrays, flat.flatten("params", params), strict=True):
                own["w"] = _boxes.unboxed(stored(param))
        grads = list(map(_check_leaf, flat.paths, flat.flatten("updates", updates), arrays))
        rate = schedule(state.count) if schedule else None
        count, results = _update(hyper, rate, state.count, grads, arrays)
        steps, sums = (flat.unflatten(pair[i] for pair in results) for i in (0, 1))
        return steps, RowwiseAdagradState(count, sums)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_zero(setting: object) -> bool:
    return isinstance(setting, int | float) and setting == 0


def _slot_shape(shape: Shape) -> Shape:
    return shape[:-1] if len(shape) > 1 else shape


def _check_leaf(path: str, grad: Leaf, arrays: dict[str, jax.Array]) -> Gradient:
    if is_absent(grad):
        return grad
    name, s = f"updates{path}", arrays["s"]
    grad = grad if is_sparse(grad) else _checks.as_array(name, grad, s.dtype)
    _checks.inexact(name, grad.dtype)
    if is_sparse(grad) and grad.row_axes > s.ndim > 0:
        raise ValueError(
            f"{name} has row_axes={grad.row_axes}, but rowwise_adagrad takes a mean over the last "
            "axis; give the table one more axis, of size 1"
        )
    shape = arrays["w"].shape if "w" in arrays else (*s.shape, *grad.shape[s.ndim :][-1:])
    if _slot_shape(shape) != s.shape:
        raise ValueError(
            f"state.sum_of_squares{path} has shape {s.shape}, which does not go with {shape}"
        )
    return check_gradient(name, grad, f"params{path}", shape)


@jit_keeping_hints
def _update(
    hyper: _Hyperparameters,
    rate: Leaf,
    count: jax.Array,
    grads: list[Gradient],
    arrays: list[dict[str, jax.Array]],
) -> tuple[jax.Array, list[tuple[Gradient, jax.Array]]]:
    """The new count, and each leaf's update and new sums."""
    if rate is not None:
        lr, ok = _checks.real_scalar("learning_rate(count)", rate)
        hyper = hyper._replace(lr=lr, are_valid=[*hyper.are_valid, ok])

    def update(grad: Gradient, arrays: dict[str, jax.Array]) -> tuple[Gradient, jax.Array]:
        if is_absent(grad):
            return grad, arrays["s"]
        rule = functools.partial(_rule, hyper, grad.dtype)
        if not is_sparse(grad):
            change = rule(grad, arrays)
            return change.update, change.rows["s"]
        updated = update_table(
            rule, Job(batch_of(grad), arrays["s"].shape[: grad.row_axes], arrays)
        )
        return from_batch(updated.update, grad.shape, grad.dtype), updated.tables["s"]

    return optax.safe_increment(count), list(map(update, grads, arrays))


def _rule(hyper: _Hyperparameters, dtype: jnp.dtype, grad: Rows, old: dict[str, Rows]) -> Change:
    grad, real = _dtypes.widen(grad), old["s"].dtype
    axes = range(old["s"].ndim, grad.ndim)

    def times(factor: jax.Array, x: Rows) -> Rows:
        return per_row(factor, x).astype(x.dtype) * x

    lr, eps = jnp.asarray(hyper.lr, real), jnp.asarray(hyper.eps, real)
    s = old["s"] + jnp.mean(_dtypes.abs_sq(grad), axes).astype(real)
    step = times(-lr / (jnp.sqrt(s) + eps), grad)
    if hyper.weight_decay is not None:
        step -= times(lr * jnp.asarray(hyper.weight_decay, real), old["w"].astype(step.dtype))
    if hyper.max_norm is not None:
        new, limit = old["w"].astype(step.dtype) + step, jnp.asarray(hyper.max_norm, real)
        norm = jnp.sqrt(jnp.sum(_dtypes.abs_sq(new), axes)).astype(real)
        step += times(jnp.where((norm > limit) & (limit > 0), limit / norm - 1, 0), new)
    for ok in hyper.are_valid:
        if ok is not None:
            s, step = jnp.where(ok, s, old["s"]), jnp.where(ok, step, 0)
    return Change({"s": s}, step.astype(dtype))
