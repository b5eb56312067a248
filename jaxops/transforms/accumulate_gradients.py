"""Gradient accumulation with a staleness gate, around any optimizer.

Each call submits its gradient to an accumulator. When the window is full, the call also takes the
reduced gradient and runs the optimizer. Otherwise it returns an update of the same type that
changes nothing. The choice is made by `run_if`, since a `cond` would copy the tables.

A gradient whose rows do not fit closes the window too, and is added after the take. No shape can
rule that case out, since the window may hold rows from larger batches than the present one. So that
it costs no second loop, new ids go into the hash table once, at the end of the call. With `flush`
there may be no later update, so then such a gradient joins the window that it closes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxops import _checks
from jaxops._compat import OPAQUE, is_placeholder, stand_in
from jaxops._static import Static, exportable
from jaxops._tree import check_row_axes
from jaxops._types import (
    Aval,
    Flag,
    Params,
    PyTree,
    RowAxesSpec,
    ScalarOrSchedule,
    Shaped,
    Tables,
)
from jaxops.lowering.loops import run_if
from jaxops.ops import accumulator_rules as rules
from jaxops.ops.accumulator_state import (
    AccumulatorState,
    AccumulatorStatus,
    accumulator_for,
    check_reduction,
    without_staleness,
)
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD
from jaxops.sharding import mesh
from jaxops.sparse import held_rows
from jaxops.sparse.gradients import Gradient
from jaxops.sparse.hints.packing import Packed, is_packed, pack, unpack
from jaxops.sparse.row_sparse import (
    FinalUpdate,
    RowSparse,
    as_kind,
    batch_of,
    from_batch,
    is_sparse,
    unchecked,
)
from jaxops.transforms import roll_call
from jaxops.transforms.jitting import jit_with_extra_args
from jaxops.transforms.reminder import remind_of_catch_up
from jaxops.transforms.stochastic_rounding import rounds_stochastically
from jaxops.transforms.wrapping import check_state, check_transformation


@exportable
class AccumulateGradientsState(NamedTuple):
    """The state of `accumulate_gradients`.

    Attributes:
        accumulator: An `AccumulatorState`, whose `global_step` is the number of updates so far.
        inner_state: The state of the inner optimizer.
        updated: Whether the last call ran the inner optimizer.
    """

    accumulator: AccumulatorState
    inner_state: optax.OptState
    updated: jax.Array


@exportable
class HeldLosses(NamedTuple):
    """The losses of the gradients in an open window. The state has no place for them.

    A caller that keeps them passes them to `update` as `held_losses`, and `inner` then gets the
    window's mean as its `value`. A saved run holds this record, so it cannot change or move.
    """

    total: jax.Array
    weight: jax.Array

    def adding(self, loss: jax.Array, weight: ArrayLike, is_accepted: jax.Array) -> "HeldLosses":
        weight = jnp.where(is_accepted, jnp.asarray(weight, self.weight.dtype), 0)
        # The loss of an empty micro-batch is NaN, and its weight of 0 must cancel that.
        term = jnp.where(weight == 0, 0, weight * loss.astype(self.total.dtype))
        return HeldLosses(self.total + term, self.weight + weight)

    def mean(self, otherwise: jax.Array) -> jax.Array:
        mean = self.total / jnp.where(self.weight > 0, self.weight, 1)
        return jnp.where(self.weight > 0, mean.astype(otherwise.dtype), otherwise)

    def after(self, new: AccumulatorState, loss: jax.Array, weight: ArrayLike) -> "HeldLosses":
        """The record for the accumulator that an update with this loss and weight has left."""
        is_held = (new.status == AccumulatorStatus.ACCEPTED.value) & (new.num_accumulated > 0)
        holds_earlier = new.num_accumulated > is_held.astype(jnp.int32)
        earlier = HeldLosses(*(jnp.where(holds_earlier, x, 0) for x in self))
        return earlier.adding(loss, weight, is_held)


class Window(optax.GradientTransformationExtraArgs):
    """What `accumulate_gradients` gives. A `Trainer` can put its own wrappers inside it."""

    inner: Any = None
    """The optimizer that it holds. A copy from `_replace` has none, as it may do other things."""
    around: Callable[[optax.GradientTransformation], optax.GradientTransformationExtraArgs]
    """Makes the same window around another optimizer."""


def accumulate_gradients(
    inner: optax.GradientTransformation,
    num_required: ScalarOrSchedule,
    *,
    tables: Tables = None,
    capacity: PyTree = None,
    row_axes: RowAxesSpec = 1,
    reduction: str = "batch_mean",
    max_staleness: ArrayLike = 0,
    skip_nonfinite: bool = False,
    on_overflow: str = "flush",
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` once for every `num_required` accepted gradients, on their reduction.

    This is `optax.MultiSteps` and TensorFlow's `SyncReplicasOptimizer` in one. In between, updates
    are zero, and neither `inner` nor its schedule advances. `update` takes three optional keywords,
    and hands any others to `inner`:

    - `local_step`: the `state.accumulator.global_step` at which the gradient was computed. Without
      it the gradient is never stale.
    - `weight`: the gradient's share of the mean, such as its number of examples. The default is 1.
    - `flush`: whether to update now, with this gradient and all that is held, as at the end of an
      epoch.

    Args:
        inner: The optimizer. With `tables` it must take `RowSparse` leaves, as `exact` and `lazy`
            do. It is given gradients in the params' dtypes.
        num_required: The number of gradients in an update, or a schedule over the global step.
        tables: As in `conditional_accumulator`.
        capacity: As in `conditional_accumulator`.
        row_axes: As in `conditional_accumulator`.
        reduction: As in `conditional_accumulator`. The default equals one large batch.
        max_staleness: As in `conditional_accumulator`.
        skip_nonfinite: As in `conditional_accumulator`.
        on_overflow: What to do with a gradient whose rows do not fit beside those that are held.
            `"flush"` updates with what is held, and opens the next window with the gradient, so
            none is lost. `"refuse"` drops and counts it, which stops training for good if no later
            gradient fits either.

    Returns:
        A transformation whose state is an `AccumulateGradientsState`.

    Raises:
        ValueError: If a setting is invalid. `update` raises as `accumulator_apply_gradient` does;
            and with `"flush"`, when it is traced, if one gradient has more ids than `capacity`.

    Examples:
        >>> tx = jaxops.accumulate_gradients(optax.sgd(1.0), 2)
        >>> update, state = tx.update(1.0, tx.init(0.0), weight=1)
        >>> print(update, state.updated)
        0.0 False
        >>> update, state = tx.update(4.0, state, weight=3)
        >>> print(update, state.updated)
        -3.25 True
    """
    inner = check_transformation(inner)
    reduction, row_axes = check_reduction(reduction), check_row_axes(row_axes)
    skip_nonfinite = _checks.flag("skip_nonfinite", skip_nonfinite)
    if on_overflow not in ("flush", "refuse"):
        raise ValueError(f'on_overflow must be "flush" or "refuse", but is {on_overflow!r}')
    may_wait = on_overflow == "flush" and tables is not None
    staleness, staleness_ok = _checks.int32_scalar("max_staleness", max_staleness, 0)
    if not callable(num_required):
        _checks.int32_scalar("num_required", num_required, 1)

    around = functools.partial(
        accumulate_gradients,
        num_required=num_required,
        tables=tables,
        capacity=capacity,
        row_axes=row_axes,
        reduction=reduction,
        max_staleness=max_staleness,
        skip_nonfinite=skip_nonfinite,
        on_overflow=on_overflow,
    )

    def init(params: Params) -> AccumulateGradientsState:
        roll_call.answer()
        accumulator = accumulator_for(
            params, tables, capacity, row_axes, reduction, 0, skip_nonfinite, keeps_order=False
        )
        # max_staleness stays out of the state's structure, since inject_hyperparams may trace it.
        accumulator = without_staleness(accumulator)
        if is_placeholder(params):
            accumulator = accumulator._replace(
                settings=stand_in(Static), sums=params if tables is None else OPAQUE
            )
        return AccumulateGradientsState(accumulator, inner.init(params), jnp.zeros((), bool))

    @jit_with_extra_args
    def step(
        submission: rules.Submission,
        state: AccumulateGradientsState,
        params: Params,
        flush: jax.Array | None,
        held_losses: HeldLosses | None,
        /,
        **extra_args: Any,
    ) -> tuple[PyTree, AccumulateGradientsState]:
        accumulator, verdict = rules.examine(
            state.accumulator, submission, jnp.where(staleness_ok, staleness, 0), may_wait
        )
        accumulator, positions = rules.add(accumulator, verdict)
        accumulator = rules.enter(accumulator, positions, verdict, hashed=False)
        required = num_required(accumulator.global_step) if callable(num_required) else num_required
        required, required_ok = _checks.int32_scalar("num_required", required, 1)
        required = required if flush is None else jnp.where(flush, 1, required)
        ready = required_ok & (accumulator.num_accumulated >= required)
        joins = verdict.waits & (False if flush is None else flush)
        if held_losses is not None and "value" in extra_args:
            is_counted = verdict.accepted | joins
            losses = held_losses.adding(extra_args["value"], verdict.weight, is_counted)
            extra_args["value"] = losses.mean(otherwise=extra_args["value"])

        def close(carry: PyTree) -> tuple[PyTree, PyTree]:
            state, positions = carry
            grads, accumulator, updated = (
                rules.take_with(state.accumulator, verdict._replace(accepted=joins))
                if may_wait and flush is not None
                else rules.take(state.accumulator, True)
            )

            def optimize(old: optax.OptState) -> tuple[PyTree, optax.OptState]:
                updates, new = inner.update(grads, old, params, **extra_args)
                new = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), new, old)
                if rounds_stochastically(new):  # A cast would undo its choice of neighbour.
                    return updates, new
                return _in_gradient_dtypes(updates, submission, accumulator), new

            updates, new = _update_if(
                updated if skip_nonfinite else True, optimize, state.inner_state
            )
            if may_wait:
                left = verdict._replace(waits=verdict.waits & ~joins).after_take()
                accumulator, positions = rules.add(accumulator, left)
            else:
                positions = jax.tree.map(lambda x: jnp.full_like(x, PAD), positions)
            return updates, (AccumulateGradientsState(accumulator, new, updated), positions)

        state = AccumulateGradientsState(accumulator, state.inner_state, jnp.bool_(False))
        updates, (state, positions) = _update_if(ready | verdict.waits, close, (state, positions))
        accumulator = rules.enter(state.accumulator, positions, verdict)
        return updates, state._replace(accumulator=accumulator)

    def update(
        updates: PyTree,
        state: AccumulateGradientsState,
        params: Params = None,
        *,
        local_step: ArrayLike | None = None,
        weight: ArrayLike = 1,
        flush: ArrayLike = False,
        held_losses: HeldLosses | None = None,
        skips_window: bool = False,
        **extra_args: Any,
    ) -> tuple[PyTree, AccumulateGradientsState]:
        check_state(state, AccumulateGradientsState, "jaxops.accumulate_gradients")
        # A `Trainer` forecasts the error of `exact`'s fit by updating `inner` alone. Inside the
        # window's branch, XLA would copy the slots although the forecast never uses them.
        if skips_window:
            updates, new = inner.update(updates, state.inner_state, params, **extra_args)
            return updates, state._replace(inner_state=new)
        leaves = rules.check_leaves(state.accumulator, "updates", updates)
        remind_of_catch_up(updates, state.inner_state)
        submission = rules.submit(leaves, local_step, weight)
        may_flush = None if flush is False else _checks.bool_scalar("flush", flush)
        updates, state = step(submission, state, params, may_flush, held_losses, **extra_args)
        if may_wait and _checks.is_traced(state.accumulator.status):
            _check_room(state.accumulator, submission.terms)
        rules.raise_on_overflow(state.accumulator)
        return updates, state

    window = Window(init, update)
    window.inner, window.around = inner, around
    return window


def _update_if(
    condition: Flag, update: Callable[[PyTree], tuple[PyTree, PyTree]], state: PyTree
) -> tuple[PyTree, PyTree]:
    """`update(state)` if the condition holds; else updates that change nothing, and `state`."""
    if condition is True:
        return update(state)
    compiled = jax.jit(lambda state: pack(update(state)))
    traced = compiled.trace(state)
    types = jax.tree.unflatten(traced.out_tree, traced.jaxpr.out_avals)
    no_updates = jax.tree.map(_no_update, types[0], is_leaf=lambda x: is_sparse(x) or is_packed(x))
    waiting = jax.tree.map(mesh.retype, (no_updates, state), types)
    return unpack(run_if(jnp.asarray(condition), lambda value: compiled(value[1]), waiting))


def _check_room(accumulator: AccumulatorState, terms: list[rules.Term | None]) -> None:
    """Refuses a step whose gradient might not fit even in an empty accumulator."""
    flat, shapes = rules.flat_sums(accumulator), accumulator.settings.value.shapes
    for path, held, shape, term in zip(flat.paths, flat.leaves, shapes, terms, strict=True):
        if not isinstance(term, Batch):
            continue
        capacity, length = len(held.indices), term.ids.shape[0]
        most = jax.core.min_dim(length, held_rows.num_rows(held, shape) or PAD)
        if jax.core.max_dim(most, capacity) != capacity:
            is_symbolic = jax.export.is_symbolic_dim(length)
            remedy = f"constrain {length} <= {capacity}" if is_symbolic else f"raise it to {most}"
            raise ValueError(
                f"updates{path} has {length} ids, which may name more rows than the capacity of "
                f"{capacity}, and under jit such a gradient would be lost; {remedy}, or pass "
                'on_overflow="refuse" to drop and count the gradients that do not fit'
            )


def _in_gradient_dtypes(
    updates: PyTree, submission: rules.Submission, accumulator: AccumulatorState
) -> PyTree:
    def cast(update: Gradient | None, dtype: np.dtype | None) -> Gradient | None:
        if update is None or dtype is None or isinstance(update, FinalUpdate):
            return update
        if not is_sparse(update):
            return update.astype(dtype)
        batch = batch_of(update)
        batch = batch.replace(values=batch.rows().astype(dtype), bags=None, weights=None)
        return from_batch(batch, update.shape, dtype)

    flat = rules.flat_sums(accumulator)
    return flat.unflatten(map(cast, flat.flatten("inner's updates", updates), submission.dtypes))


def _no_update(like: Aval | RowSparse | Packed) -> Gradient | Packed:
    """An update that changes nothing, given one whose leaves are types."""
    if isinstance(like, Packed):
        zeros = jax.tree.map(_zeros, like.batch)
        return dataclasses.replace(like, batch=zeros.replace(ids=zeros.ids + PAD))
    if isinstance(like, RowSparse):
        ids = jnp.full(like.indices.shape, PAD, jnp.int32)
        return as_kind(type(like), unchecked(ids, _zeros(like.values), like.shape))
    return _zeros(like)


def _zeros(like: Shaped) -> jax.Array:
    return jnp.zeros(like.shape, like.dtype)
