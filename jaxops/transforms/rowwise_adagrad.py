"""Adagrad with one number of state for each row."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxops import _boxes, _checks, _dtypes
from jaxops._static import exportable
from jaxops._tree import FlatTree, is_absent
from jaxops._types import Leaf, Params, PyTree, Rows, ScalarOrSchedule, Shape
from jaxops.engine.rule import Change
from jaxops.ops.hyperparameters import Hyperparameters
from jaxops.rows.indexing import per_row
from jaxops.sharding import mesh
from jaxops.sparse.gradients import Gradient, check_gradient
from jaxops.sparse.row_sparse import is_sparse
from jaxops.transforms import leafwise, roll_call
from jaxops.transforms.leafwise import PARAM, LeafArrays
from jaxops.transforms.precision import check_precision
from jaxops.transforms.widened import stored
from jaxops.transforms.wrapping import check_state


@exportable
class RowwiseAdagradState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    sum_of_squares: PyTree
    """Like the params, but without their last axis, unless that is the only one."""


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
        weight_decay: Decoupled from the gradient, as in FBGEMM's `WeightDecayMode.DECOUPLE`. Unless
            it is 0, `update` needs the params.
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
    rate = leafwise.fixed_rate(learning_rate)
    hyper = Hyperparameters({}).adding("lr", rate, name="learning_rate").adding("eps", eps, 0)
    if not leafwise.is_zero(weight_decay):
        hyper = hyper.adding("weight_decay", weight_decay, 0)
    if not (max_norm is None or leafwise.is_zero(max_norm)):
        hyper = hyper.adding("max_norm", max_norm, 0)
    first, _ = _checks.real_scalar("initial_accumulator_value", initial_accumulator_value, 0)

    def init(params: Params) -> RowwiseAdagradState:
        roll_call.answer()

        def slot(x: jax.Array) -> jax.Array:
            dtype = _dtypes.real(_dtypes.wide(x.dtype))
            return mesh.full_beside(x, _slot_shape(x.shape), first, dtype)

        flat = leafwise.check_params(params)
        return RowwiseAdagradState(jnp.zeros((), jnp.int32), flat.unflatten(map(slot, flat.leaves)))

    def update(
        updates: PyTree, state: RowwiseAdagradState, params: Params = None, **extra_args: Any
    ) -> tuple[PyTree, RowwiseAdagradState]:
        check_state(state, RowwiseAdagradState, "jaxops.rowwise_adagrad")
        flat = FlatTree("state.sum_of_squares", state.sum_of_squares)
        arrays = [{"s": s} for s in flat.leaves]
        if hyper.values.keys() & {"weight_decay", "max_norm"}:
            if params is None and arrays:
                raise ValueError(
                    "weight_decay and max_norm need the params: call update(grads, state, params)"
                )
            for own, param in zip(arrays, flat.flatten("params", params), strict=True):
                own[PARAM] = _boxes.unboxed(stored(param))
        grads = list(map(_check_leaf, flat.paths, flat.flatten("updates", updates), arrays))
        check_precision(updates, params)
        count, steps, slots = leafwise.update_leaves(
            _rule, hyper, learning_rate, state.count, grads, arrays, params
        )
        sums = flat.unflatten(new["s"] for new in slots)
        return flat.unflatten(steps), RowwiseAdagradState(count, sums)

    return optax.GradientTransformationExtraArgs(init, update)


def _slot_shape(shape: Shape) -> Shape:
    return shape[:-1] if len(shape) > 1 else shape


def _check_leaf(path: str, grad: Leaf, arrays: LeafArrays) -> Gradient:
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
    shape = arrays[PARAM].shape if PARAM in arrays else (*s.shape, *grad.shape[s.ndim :][-1:])
    if _slot_shape(shape) != s.shape:
        raise ValueError(
            f"state.sum_of_squares{path} has shape {s.shape}, which does not go with {shape}"
        )
    return check_gradient(name, grad, f"params{path}", shape)


def _rule(settings: leafwise.Settings, grad: Rows, old: LeafArrays) -> Change:
    hyper, grad, real = settings.hyper, _dtypes.widen(grad), old["s"].dtype
    axes = range(old["s"].ndim, grad.ndim)

    def times(factor: jax.Array, x: Rows) -> Rows:
        return per_row(factor, x).astype(x.dtype) * x

    lr, eps = hyper.get("lr", real), hyper.get("eps", real)
    s = old["s"] + jnp.mean(_dtypes.abs_sq(grad), axes).astype(real)
    step = times(-lr / (jnp.sqrt(s) + eps), grad)
    if "weight_decay" in hyper.values:
        step -= times(lr * hyper.get("weight_decay", real), old[PARAM].astype(step.dtype))
    if "max_norm" in hyper.values:
        new, limit = old[PARAM].astype(step.dtype) + step, hyper.get("max_norm", real)
        norm = jnp.sqrt(jnp.sum(_dtypes.abs_sq(new), axes)).astype(real)
        step += times(jnp.where((norm > limit) & (limit > 0), limit / norm - 1, 0), new)
    return Change({"s": hyper.commit(s, old["s"])}, hyper.commit_step(step).astype(settings.dtype))
