"""Any optax optimizer on just the rows that a gradient lists."""

from typing import Any

import jax
import optax

from jaxops._types import Params, PyTree
from jaxops.engine.rule import Change, Touched
from jaxops.engine.update import update_rows
from jaxops.sparse.row_sparse import is_sparse
from jaxops.transforms import nesting, roll_call
from jaxops.transforms.analysis.integers import ignoring_integers
from jaxops.transforms.analysis.row_axes import MixesRows
from jaxops.transforms.analysis.row_step import RowStep, check_arguments, flatten_gradients
from jaxops.transforms.analysis.traces import on_some_rows, trace_update
from jaxops.transforms.jitting import jit_with_extra_args
from jaxops.transforms.lazy.across_steps import check_across_steps
from jaxops.transforms.precision import check_precision
from jaxops.transforms.stochastic_rounding import rounds_stochastically
from jaxops.transforms.wrapping import check_transformation, find_states

_ROUND_OUTSIDE = (
    "Inside lazy, stochastic_rounding lacks the ids of the rows; use "
    "jaxops.stochastic_rounding(jaxops.lazy(...)) instead"
)
_NEED_WHOLE_PARAMS = (
    optax.LookaheadState,
    optax.ScaleByBacktrackingLinesearchState,
    optax.ScaleByZoomLinesearchState,
)


def lazy(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs a stock optimizer, or a chain of them, on the touched rows of each table.

    For a `RowSparse` gradient, repeated ids are summed, and `inner` sees only the listed rows of
    the gradient, the params and its state. Dense leaves pass through whole, in the same call, so a
    global norm covers both. Other rows keep their values and state: they get no momentum step and
    no weight decay. Step counts are shared by all rows, as in PyTorch's `SparseAdam`. For the
    dense optimizer's own results, use `exact`.

    Args:
        inner: Any transformation whose state for a table is either kept row by row or does not
            depend on the row count.

    Returns:
        A transformation with exactly the state of `inner`, so a dense run's checkpoint loads.

    Raises:
        ValueError: From `update`, if `inner` cannot run on a subset of rows. That is so if it
            depends on a table's size (adafactor) or on a row's position, if it combines rows other
            than by a reduction, if it needs the whole params (line searches, lookahead), or if it
            resets a row's state every few steps (SAM, and any accumulation: use
            `accumulate_gradients` around `lazy`). Also if a table has 16 bits, and `lazy` is not
            inside `stochastic_rounding`.

    Warns:
        UserWarning: If `inner` keeps an average of the weights, which would stall for rows that
            rest, or if rows pass through a call that cannot be looked into, such as a callback.

    Examples:
        >>> tx = jaxops.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)))
        >>> params = jnp.ones(3)
        >>> grads = jaxops.RowSparse([1], [5.0], (3,))
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> print(*(f"{x:.3f}" for x in optax.apply_updates(params, updates)))
        1.000 0.900 1.000
    """
    inner = check_transformation(inner)

    def init(params: Params) -> optax.OptState:
        roll_call.answer()
        return inner.init(params)

    @jit_with_extra_args
    def step(
        grads: PyTree, state: optax.OptState, params: Params, /, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        def update(grads: PyTree, state: optax.OptState, params: Params) -> PyTree:
            if not any(map(is_sparse, jax.tree.leaves(grads, is_sparse))):
                return inner.update(grads, state, params, **extra_args)
            try:
                return _step_on_rows(inner, grads, state, params, extra_args)
            except MixesRows as reason:
                raise _refusal(f"it {reason}") from reason.__cause__

        return ignoring_integers(inner.init, update, flatten_gradients(grads), state, params)

    def update(
        updates: PyTree, state: optax.OptState, params: Params = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        roll_call.answer()
        if any(map(is_sparse, jax.tree.leaves(updates, is_sparse))):
            _refuse_known_states(state)
        updates, params = check_arguments(updates, params)
        try:
            check_precision(updates, params)
        except ValueError as error:
            if rounds_stochastically(state):
                raise ValueError(f"{error}. {_ROUND_OUTSIDE}") from None
            raise
        return step(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(init, update)


def _step_on_rows(
    inner: optax.GradientTransformationExtraArgs,
    grads: PyTree,
    state: optax.OptState,
    params: Params,
    extra_args: dict[str, Any],
) -> tuple[PyTree, optax.OptState]:
    step = RowStep(inner, grads, state, params)
    nesting.check_slots_of_lazy(state, step.owners)

    def rule(touched: list[Touched]) -> tuple[list[Change], PyTree]:
        traces = trace_update(lambda *x: inner.update(*x, **extra_args), step.arguments(touched))
        result = on_some_rows(traces)()
        check_across_steps(traces)
        return step.changes(result)

    return step.results(*update_rows(rule, step.jobs))


def _refuse_known_states(state: optax.OptState) -> None:
    # A line search evaluates the loss, and lookahead moves every row at each of its syncs.
    for node in find_states(state, _NEED_WHOLE_PARAMS).values():
        raise _refusal(f"it needs the whole params ({type(node).__name__})")
    nesting.check_inside_lazy(state)


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"lazy cannot run this optimizer on the touched rows, because {reason}; "
        "use optax.partition to give the tables another optimizer"
    )
