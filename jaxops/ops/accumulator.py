"""TensorFlow's accumulator ops."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops import _checks, _dtypes
from jaxops._static import exportable
from jaxops._types import Flag, Leaf, PartialShape, PyTree
from jaxops.ops import accumulator_rules as rules
from jaxops.ops.accumulator_state import AccumulatorState
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD
from jaxops.sparse.gradients import Gradient
from jaxops.sparse.held_rows import HeldRows, row_axes
from jaxops.sparse.hints.packing import jit_keeping_hints
from jaxops.sparse.ids import check_ids
from jaxops.sparse.shapes import check_rows


@exportable
class TakeResult(NamedTuple):
    """The outcome of a take."""

    gradient: PyTree
    state: AccumulatorState
    ready: jax.Array


def accumulator_apply_gradient(
    state: AccumulatorState, local_step: ArrayLike, gradient: PyTree, *, weight: ArrayLike = 1
) -> AccumulatorState:
    """Adds a gradient unless it is stale: TensorFlow's `AccumulatorApplyGradient`.

    The gradient is admitted or refused whole. `state.status` says which, and `state.refused` counts
    the refusals. Under `jit`, a wrong value that would raise in an eager call is a refusal too.

    Args:
        state: The accumulator.
        local_step: The global step at which the gradient was computed. A future step is accepted.
        gradient: A pytree like the accumulator's, with a `RowSparse` for each table. A None leaf
            adds nothing.
        weight: The gradient's share of a mean and its factor in a sum, such as its number of
            examples. At least 0. With 0 the gradient counts, but adds nothing and lists no rows,
            even if it is NaN.

    Returns:
        The new state.

    Raises:
        ValueError: If a shape or the structure is wrong, even for a stale gradient; if a concrete
            step or weight is out of range; or if an eager call overflows the capacity.
        TypeError: If a dtype is wrong, or a leaf is sparse where it should be dense or the reverse.

    Examples:
        >>> state = jaxops.accumulator_set_global_step(jaxops.conditional_accumulator(0.0), 5)
        >>> state = jaxops.accumulator_apply_gradient(state, 4, 100.0)
        >>> print(jaxops.AccumulatorStatus(int(state.status)).name, state.refused.stale)
        STALE 1
    """
    return _apply(state, local_step, rules.check_leaves(state, "gradient", gradient), weight)


def sparse_accumulator_apply_gradient(
    state: AccumulatorState,
    local_step: ArrayLike,
    gradient_indices: Leaf,
    gradient_values: Leaf,
    gradient_shape: Leaf = None,
    has_known_shape: bool | None = None,
    *,
    weight: ArrayLike = 1,
) -> AccumulatorState:
    """Adds rows unless they are stale: TensorFlow's `SparseAccumulatorApplyGradient`.

    This is `accumulator_apply_gradient` for an accumulator of one table. Unlike in TensorFlow, ids
    may be unsorted or repeated, and an id out of range is never accepted.

    Args:
        state: An accumulator from `sparse_conditional_accumulator`.
        local_step: The global step at which the gradient was computed.
        gradient_indices: A vector of row ids, which may hold `PAD`.
        gradient_values: One row for each id.
        gradient_shape: The shape of the dense gradient. It must agree with the accumulator's, and
            its row count bounds the ids.
        has_known_shape: True requires `gradient_shape`, False ignores it, None checks it if given.
        weight: As in `accumulator_apply_gradient`.

    Returns:
        The new state.

    Raises:
        ValueError: As `accumulator_apply_gradient`, and if a concrete id or `gradient_shape` is
            wrong.

    Examples:
        >>> state = jaxops.sparse_conditional_accumulator((3,), capacity=3)
        >>> state = jaxops.sparse_accumulator_apply_gradient(state, 0, [0, 1], [2.0, 4.0])
        >>> state = jaxops.sparse_accumulator_apply_gradient(state, 0, [2, 1], [8.0, 6.0])
        >>> print(jaxops.accumulator_take_gradient(state, 2).gradient.to_dense())
        [2. 5. 8.]
    """
    held = rules.flat_sums(state).leaves
    if len(held) != 1 or not isinstance(held[0], HeldRows):
        raise TypeError(
            "state must hold exactly one table; for any other accumulator, pass RowSparse leaves "
            "to accumulator_apply_gradient"
        )
    (shape,), (dtype,) = state.settings.value.shapes, state.settings.value.dtypes
    ids, values = check_rows(
        "gradient_indices",
        gradient_indices,
        "gradient_values",
        gradient_values,
        "the accumulator",
        shape,
        like=_dtypes.wide(dtype),
        row_axes=row_axes(held[0], shape),
    )
    rules.check_dtype("gradient_values", values.dtype, dtype)
    if has_known_shape is None:
        has_known_shape = gradient_shape is not None
    shape_is_valid: Flag = True
    if _checks.flag("has_known_shape", has_known_shape):
        shape_is_valid = _check_gradient_shape(gradient_shape, shape, ids)
    return _apply(state, local_step, [Batch(ids, values)], weight, shape_is_valid)


def accumulator_take_gradient(state: AccumulatorState, num_required: ArrayLike) -> TakeResult:
    """Reduces and clears what is held: TensorFlow's `(Sparse)AccumulatorTakeGradient`.

    With at least `num_required` gradients held, it reduces all of them and adds 1 to the global
    step. With fewer, where TensorFlow would block, `ready` is false, the gradient is empty (zeros,
    or only `PAD`) and the state is unchanged. `num_required=1` flushes. Under `skip_nonfinite`, a
    result that overflows is dropped and counted, and `ready` is false.

    Returns:
        The named tuple `(gradient, state, ready)`. A table's gradient is a `RowSparse` of length
        `capacity`, which lists each row once, in order of arrival, and then `PAD`.

    Raises:
        ValueError: If a concrete `num_required` is below 1. A traced one is never ready.

    Examples:
        >>> state = jaxops.accumulator_apply_gradient(jaxops.conditional_accumulator(0.0), 0, 3.0)
        >>> print(jaxops.accumulator_take_gradient(state, 2).ready)
        False
        >>> gradient, state, ready = jaxops.accumulator_take_gradient(state, 1)
        >>> print(gradient, state.global_step, ready)
        3.0 1 True
    """
    rules.flat_sums(state)
    return _take(state, *_checks.int32_scalar("num_required", num_required, 1))


def accumulator_set_global_step(
    state: AccumulatorState, new_global_step: ArrayLike
) -> AccumulatorState:
    """Sets the step and keeps what is held: TensorFlow's `AccumulatorSetGlobalStep`.

    Returns:
        The new state.

    Raises:
        ValueError: If a concrete step does not fit in int32. A traced one changes nothing.

    Examples:
        >>> state = jaxops.conditional_accumulator(0.0)
        >>> print(jaxops.accumulator_set_global_step(state, 7).global_step)
        7
    """
    rules.flat_sums(state)
    step, fits = _checks.int32_scalar("new_global_step", new_global_step)
    return state._replace(global_step=jnp.where(fits, step, state.global_step))


def accumulator_num_accumulated(state: AccumulatorState) -> jax.Array:
    """The number of gradients held, as int32: TensorFlow's `AccumulatorNumAccumulated`.

    Examples:
        >>> state = jaxops.accumulator_apply_gradient(jaxops.conditional_accumulator(0.0), 0, 3.0)
        >>> print(jaxops.accumulator_num_accumulated(state))
        1
    """
    rules.flat_sums(state)
    return state.num_accumulated


def _apply(
    state: AccumulatorState,
    local_step: ArrayLike,
    leaves: Sequence[Gradient | Batch | None],
    weight: ArrayLike,
    shape_is_valid: Flag = True,
) -> AccumulatorState:
    if local_step is None:
        raise TypeError("local_step must be an integer, but is None")
    submission = rules.submit(leaves, local_step, weight, shape_is_valid)
    max_staleness = state.settings.value.max_staleness
    if max_staleness is None:
        warnings.warn(
            "this accumulator belongs to accumulate_gradients, whose max_staleness it does not "
            "know, so it uses 0; pass the gradient to that transformation's update instead",
            stacklevel=3,
        )
    state = rules.admit(state, submission, max_staleness or 0)
    rules.raise_on_overflow(state)
    return state


@jit_keeping_hints
def _take(state: AccumulatorState, num_required: jax.Array, is_valid: jax.Array) -> TakeResult:
    ready = is_valid & (state.num_accumulated >= num_required)
    return TakeResult(*rules.take(state, ready))


def _check_gradient_shape(given: Leaf, declared: PartialShape, ids: jax.Array) -> Flag:
    """Whether the shape is the accumulator's and holds the ids. Raises where that is known."""
    if given is None:
        raise ValueError("has_known_shape is True, but gradient_shape is missing")
    if isinstance(given, list | tuple):
        given = [-1 if size is None else size for size in given]
    given = _checks.integer_vector("gradient_shape", given)
    if len(given) != len(declared):
        raise ValueError(f"gradient_shape has rank {len(given)}, but the accumulator is {declared}")
    rule = f"gradient_shape must agree with the accumulator's {declared}"
    if not _checks.is_traced(given):
        sizes = tuple(given.tolist())
        if not _checks.shapes_agree(sizes, declared) or sizes[0] < -1:
            raise ValueError(f"{rule}, but is {sizes}")
        if declared[0] is not None or not 0 <= sizes[0] < PAD:
            return True
        if not _checks.is_traced(ids):
            check_ids("gradient_indices", ids, sizes[0])
            return True
    given, _ = _dtypes.to_int32(given)
    ok = jnp.all((ids < given[0]) | (ids == PAD) | (given[0] == -1)) | (declared[0] is not None)
    for axis, size in enumerate(declared):
        ok &= given[axis] >= -1 if size is None else given[axis] == size
    _checks.report(ok, f"{rule} and hold gradient_indices")
    return ok
