"""The accumulator's two rules: which gradients it admits, and how it reduces them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops import _checks, _dtypes
from jaxops._tree import Layout, PyTree, is_absent
from jaxops.ops.accumulator_state import AccumulatorState, AccumulatorStatus, Refusals
from jaxops.sparse import held_rows
from jaxops.sparse.held_rows import HeldRows
from jaxops.sparse.ids import PAD, is_row
from jaxops.sparse.row_sparse import check_gradient, is_sparse, unchecked
from jaxops.sparse.rows import per_row

_OVERFLOW = "the gradient's rows do not fit in the accumulator; raise capacity, or take more often"


class Submission(NamedTuple):
    """A gradient whose shapes have been checked. A traced value may still be invalid."""

    leaves: list[Any]
    """An array, an (ids, values) pair or None for each leaf."""
    local_step: Any
    """None is never stale."""
    weight: Any
    step_is_valid: Any
    weight_is_valid: Any
    shape_is_valid: Any = True


def sums_layout(state: AccumulatorState) -> Layout:
    if not isinstance(state, AccumulatorState):
        raise TypeError(f"state must be an AccumulatorState, but is a {type(state).__name__}")
    return Layout("the accumulator", state.sums, is_leaf=lambda x: isinstance(x, HeldRows))


def check_leaves(state: AccumulatorState, name: str, gradient: PyTree) -> list[Any]:
    layout, settings = sums_layout(state), state.settings.value

    def check(path: str, held: Any, shape: tuple[Any, ...], dtype: Any, grad: Any) -> Any:
        if is_absent(grad):
            return None
        if is_sparse(grad) and not isinstance(held, HeldRows):
            raise TypeError(
                f"{name}{path} is a RowSparse, but the accumulator holds it densely; name it in "
                "tables and give a capacity"
            )
        if isinstance(held, HeldRows) and not is_sparse(grad):
            raise TypeError(f"{name}{path} is dense, but is in tables; pass a RowSparse")
        grad = check_gradient(name + path, grad, "the accumulator", shape, _dtypes.wide(dtype))
        check_dtype(name + path, grad.dtype, dtype)
        return (grad.indices, grad.values) if is_sparse(grad) else grad

    grads = layout.flatten(name, gradient)
    return list(map(check, layout.paths, layout.leaves, settings.shapes, settings.dtypes, grads))


def check_dtype(name: str, dtype: Any, declared: Any) -> None:
    if _dtypes.wide(dtype) != _dtypes.wide(declared):
        raise TypeError(f"{name} has dtype {dtype}, but the accumulator has {declared}")


def submit(leaves: list[Any], local_step: Any, weight: Any) -> Submission:
    step, step_ok = None, True
    if local_step is not None:
        step, step_ok = _checks.int32_scalar("local_step", local_step)
    weight, weight_ok = _checks.real_scalar("weight", weight, 0)
    return Submission(leaves, step, weight, step_ok, True if weight_ok is None else weight_ok)


@jax.jit
def admit(state: AccumulatorState, submission: Submission, max_staleness: Any) -> AccumulatorState:
    """Adds the whole gradient, or counts a refusal and leaves every sum as it was."""
    layout, settings = sums_layout(state), state.settings.value
    weight = jnp.asarray(submission.weight, state.weight.dtype)
    in_range, fits = [submission.shape_is_valid], []
    finite = [submission.weight_is_valid, jnp.isfinite(weight)]

    def prepare(held: Any, shape: tuple[Any, ...], grad: Any) -> Any:
        """The weighted values and, for a table, where they would go. Records the leaf's checks."""
        if grad is None:
            return None
        ids, values = grad if isinstance(held, HeldRows) else (None, grad)
        values = _dtypes.widen(values)
        # The mean over an empty micro-batch is NaN, and its weight of 0 must cancel that.
        values = jnp.where(weight == 0, 0, weight.astype(values.dtype) * values)
        if settings.skip_nonfinite:
            is_padding = False if ids is None else per_row(ids == PAD, values)
            finite.append(jnp.all(jnp.isfinite(values) | is_padding))
        if ids is None:
            return values
        placement = held_rows.place(held, ids, shape[0])
        in_range.append(jnp.all(is_row(ids, shape[0]) | (ids == PAD)))
        fits.append(placement.size <= len(held.indices))
        return placement, values

    prepared = list(map(prepare, layout.leaves, settings.shapes, submission.leaves))
    fresh = [submission.step_is_valid]
    if submission.local_step is not None:
        # Written so that the subtraction cannot wrap for a very negative step.
        oldest = jnp.maximum(state.global_step, _dtypes.INT32_MIN + max_staleness) - max_staleness
        fresh.append(submission.local_step >= oldest)
    passed = [
        functools.reduce(jnp.logical_and, checks, jnp.bool_(True))
        for checks in (fresh, in_range, finite, fits)
    ]
    accept = jnp.all(jnp.stack(passed))
    status = jnp.where(accept, 0, jnp.argmin(jnp.stack(passed)).astype(jnp.int32) + 1)
    if fits:
        _checks.report(status != AccumulatorStatus.OVERFLOW.value, _OVERFLOW)

    def add(held: Any, item: Any) -> Any:
        if item is None:
            return held
        if isinstance(held, HeldRows):
            return held_rows.add(held, item[0], item[1], weight, accept)
        return jnp.where(accept, held + item, held)

    return state._replace(
        num_accumulated=_dtypes.increment(state.num_accumulated, accept),
        weight=jnp.where(accept, state.weight + weight, state.weight),
        status=status,
        refused=Refusals._make(
            _dtypes.increment(count, status == code) for code, count in enumerate(state.refused, 1)
        ),
        sums=layout.unflatten(map(add, layout.leaves, prepared)),
    )


def raise_on_overflow(state: AccumulatorState) -> None:
    """Reading the status waits for the computation, so only accumulators with tables do it."""
    layout = sums_layout(state)
    fill = [
        (path, held)
        for path, held in zip(layout.paths, layout.leaves, strict=True)
        if isinstance(held, HeldRows)
    ]
    is_known = fill and not _checks.is_traced(state.status)
    if is_known and int(state.status) == AccumulatorStatus.OVERFLOW:
        sizes = (f"table{path} holds {held.size} of {len(held.indices)}" for path, held in fill)
        raise ValueError(f"{_OVERFLOW} ({', '.join(sizes)})")


@jax.jit
def take(state: AccumulatorState, ready: Any) -> tuple[PyTree, AccumulatorState]:
    """The reduced gradient and the cleared state if `ready`; else an empty one and `state`."""
    layout, settings = sums_layout(state), state.settings.value

    def reduce(total: jax.Array, weight: jax.Array, dtype: Any) -> jax.Array:
        if settings.reduction != "sum":
            total = total / per_row(jnp.where(weight > 0, weight, 1), total).astype(total.dtype)
        return jnp.where(ready, total, 0).astype(dtype)

    def gradient(held: Any, shape: tuple[Any, ...], dtype: Any) -> Any:
        if not isinstance(held, HeldRows):
            return reduce(held, state.weight, dtype)
        weight = held.weights if settings.reduction == "mean" else state.weight
        return unchecked(
            jnp.where(ready, held.indices, PAD), reduce(held.values, weight, dtype), shape
        )

    def clear(held: Any) -> Any:
        new = held_rows.cleared(held) if isinstance(held, HeldRows) else 0
        return jax.tree.map(functools.partial(jnp.where, ready), new, held)

    grads = layout.unflatten(map(gradient, layout.leaves, settings.shapes, settings.dtypes))
    return grads, state._replace(
        global_step=_dtypes.increment(state.global_step, ready),
        num_accumulated=clear(state.num_accumulated),
        weight=clear(state.weight),
        sums=layout.unflatten(map(clear, layout.leaves)),
    )
