"""RMSProp as an optax transformation, for any mix of dense and row-sparse gradients."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxops import _checks, _dtypes
from jaxops._static import exportable
from jaxops._tree import FlatTree, check_row_axes, is_absent, pick_row_axes
from jaxops._types import Leaf, Params, PyTree, RowAxesSpec, Rows, ScalarOrSchedule
from jaxops.engine.rule import Change
from jaxops.ops.rms_prop_rule import Slots, check_hyperparameters, rms_prop_step
from jaxops.rows.indexing import per_row
from jaxops.sharding import mesh
from jaxops.sparse.gradients import Gradient, check_gradient
from jaxops.sparse.row_sparse import is_sparse
from jaxops.transforms import leafwise, roll_call
from jaxops.transforms.precision import check_precision
from jaxops.transforms.wrapping import check_state

_NAMES = ("learning_rate", "decay", "momentum", "eps")


@exportable
class RMSPropState(NamedTuple):
    """The state of `rmsprop`. Slots have the params' structure, and are at least float32.

    Attributes:
        count: The number of calls to `update` so far, including any that changed nothing.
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
    learning_rate: ScalarOrSchedule,
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-10,
    initial_scale: ArrayLike = 1.0,
    centered: bool = False,
    momentum: ArrayLike | None = None,
    *,
    catch_up: bool = False,
    row_axes: RowAxesSpec = 1,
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
        row_axes: As given to `value_and_sparse_grad`. Only `catch_up` needs it, for its state.

    Returns:
        A transformation whose state is an `RMSPropState`. Updates have the gradient's dtype.

    Raises:
        ValueError: If a concrete hyperparameter is out of range, or `catch_up` has momentum.

    Examples:
        >>> params = {"table": jnp.ones(3)}
        >>> tx = jaxops.rmsprop(0.1)
        >>> grads = {"table": jaxops.RowSparse([1], [3.0], (3,))}
        >>> updates, state = tx.update(grads, tx.init(params))
        >>> print(*(f"{x:.3f}" for x in optax.apply_updates(params, updates)["table"]))
        1.000 0.776 1.000
    """
    centered, catch_up = _checks.flag("centered", centered), _checks.flag("catch_up", catch_up)
    has_momentum = not (momentum is None or leafwise.is_zero(momentum))
    if catch_up and has_momentum:
        raise ValueError(
            "catch_up cannot be combined with momentum, which moves unlisted rows in the dense "
            "optimizer; pass momentum=None"
        )
    rate, momentum = leafwise.fixed_rate(learning_rate), momentum if has_momentum else 0
    hyper = check_hyperparameters(rate, decay, momentum, eps, _NAMES)
    first, _ = _checks.real_scalar("initial_scale", initial_scale, 0)
    row_axes = check_row_axes(row_axes)
    wanted = {"mom": has_momentum, "mg": centered, "last_step": catch_up}

    def init(params: Params) -> RMSPropState:
        roll_call.answer()
        flat = leafwise.check_params(params)
        ranks = pick_row_axes(row_axes, flat)

        def zeros() -> PyTree:
            return flat.unflatten(mesh.full_like(x, 0, _dtypes.wide(x.dtype)) for x in flat.leaves)

        ms = (mesh.full_like(x, first, _dtypes.real(_dtypes.wide(x.dtype))) for x in flat.leaves)
        steps = map(lambda x, k: mesh.full_beside(x, x.shape[:k], 0, jnp.int32), flat.leaves, ranks)
        return RMSPropState(
            count=jnp.zeros((), jnp.int32),
            ms=flat.unflatten(ms),
            mom=zeros() if has_momentum else None,
            mg=zeros() if centered else None,
            last_step=flat.unflatten(steps) if catch_up else None,
        )

    def update(
        updates: PyTree, state: RMSPropState, params: Params = None, **extra_args: Any
    ) -> tuple[PyTree, RMSPropState]:
        check_state(state, RMSPropState, "jaxops.rmsprop")
        flat = FlatTree("state.ms", state.ms)
        columns = {"ms": flat.leaves}
        for name, is_wanted in wanted.items():
            tree = getattr(state, name)
            if flat.leaves and is_wanted == (tree is None):
                raise ValueError(
                    f"state.{name} is {'missing' if is_wanted else 'not needed'}: the state was "
                    "made with other settings of momentum, centered or catch_up"
                )
            if is_wanted:
                columns[name] = flat.flatten(f"state.{name}", tree)
        slots = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        grads = list(map(_check_leaf, flat.paths, flat.flatten("updates", updates), slots))
        check_precision(updates, params)
        count, steps, slots = leafwise.update_leaves(
            _rule, hyper, learning_rate, state.count, grads, slots, params
        )
        trees = {name: flat.unflatten(new[name] for new in slots) for name in columns}
        return flat.unflatten(steps), state._replace(count=count, **trees)

    return optax.GradientTransformationExtraArgs(init, update)


def _check_leaf(path: str, grad: Leaf, slots: Slots) -> Gradient:
    if is_absent(grad):
        return grad
    name, ms = f"updates{path}", slots["ms"]
    grad = check_gradient(name, grad, f"params{path}", ms.shape, ms.dtype)
    _checks.inexact(name, grad.dtype)
    if is_sparse(grad) and slots.get("last_step", ms).ndim < grad.row_axes:
        raise ValueError(
            f"{name} has row_axes={grad.row_axes}; with catch_up, give rmsprop the same row_axes"
        )
    if (last := slots.get("last_step")) is not None:
        _checks.same_shape(
            f"state.last_step{path}", last.shape, f"state.ms{path}", ms.shape[: last.ndim]
        )
    for key in slots.keys() & {"mom", "mg"}:
        _checks.same_shape(f"state.{key}{path}", slots[key].shape, f"state.ms{path}", ms.shape)
        _checks.same_kind(name, grad.dtype, f"params{path}", slots[key].dtype)
    return grad


def _rule(settings: leafwise.Settings, grad: Rows, old: Slots) -> Change:
    hyper, count, last = settings.hyper, settings.num_steps, old.get("last_step")
    idle_steps = None if last is None else per_row(count - last, grad)
    step, new = rms_prop_step(hyper, old, grad, idle_steps)
    if last is not None:
        new["last_step"] = hyper.commit(jnp.full_like(last, optax.safe_increment(count)), last)
    return Change(new, -step.astype(settings.dtype))
