"""The optimizer that a `Trainer` runs: the user's, inside those of our wrappers that it needs.

From the outside in, with each part there only if it is needed:

    stochastic_rounding(the user's window(exact(chain(the user's optimizer, an average))))
"""

import functools
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxops import _checks, _dtypes
from jaxops._tree import FlatTree, pick_row_axes, pick_tables
from jaxops._types import Ids, Leaf, Params, PyTree, Scalar
from jaxops.autodiff.loss import Options
from jaxops.backends.cuda.offload import in_place
from jaxops.sparse.guard import is_refusal
from jaxops.sparse.row_sparse import unchecked
from jaxops.sparse.shapes import table_shape
from jaxops.training.run import AverageState, windows_of
from jaxops.transforms.accumulate_gradients import Window
from jaxops.transforms.exact import catching_up, is_proved, make_exact
from jaxops.transforms.exact_state import ExactState
from jaxops.transforms.roll_call import roll_call
from jaxops.transforms.stochastic_rounding import rounds_stochastically, stochastic_rounding
from jaxops.transforms.wrapping import find_states, with_required_args

_Transform: TypeAlias = optax.GradientTransformationExtraArgs
_AS_IT_IS = (
    "The optimizer holds a transform of jaxops, so Trainer uses it as it is. Each stock transform "
    "that acts on a table must then be inside its jaxops.exact or jaxops.lazy."
)


class Optimizer(NamedTuple):
    """All that a trainer knows of its optimizer, for params of certain shapes and dtypes."""

    tx: _Transform
    compiled_init: Callable[[Params, frozenset[str]], optax.OptState]
    """It leaves a scalar in place of each leaf at these paths. Its other arrays are new, and have
    no weak types, which the first step would change."""
    state_types: optax.OptState
    options: Options
    """Its `tables` is a tree of bools."""
    moving: frozenset[int]
    """The tables whose idle rows are owed steps, by their positions among the params."""
    rates: frozenset[str]
    """The rates of each Adam inside an `exact`."""
    adds_rounding: bool
    adds_exact: bool
    adds_average: bool
    is_in_window: bool
    """Whether the added `exact` is inside the user's `accumulate_gradients`."""
    offloaded: Mapping[int, int] = {}
    """The tables in the host's memory, each with its `row_axes`."""
    offloaded_slots: Mapping[str, int] = {}
    """The slots in the host's memory, by their paths in the state, each with its table."""

    @property
    def trusts_trainer(self) -> bool:
        """Whether its `exact` counts on `catch_up` below, and so can take the dense step.

        In a window it cannot, since a held row may be from before the last update.
        """
        return self.adds_exact and not self.is_in_window

    def catch_up(
        self, params: Params, state: optax.OptState, ids: dict[int, Ids], dense: Collection[int]
    ) -> tuple[Params, optax.OptState]:
        """Catches up the rows that a step reads, and those that its update must find up to date."""
        swept = self.moving - set(dense) if self.trusts_trainer else ()
        listed = {i: x for i, x in ids.items() if i not in dense}
        return catching_up.catch_up_listed(params, state, listed, swept)

    def own_state(self, state: optax.OptState) -> optax.OptState:
        """The state of the user's optimizer, in that of `tx`."""
        state = state.inner_state if self.adds_rounding else state
        if not self.adds_exact:
            return state
        inner = self._inside_exact(state)
        inner = inner[0] if self.adds_average else inner
        return state._replace(inner_state=inner) if self.is_in_window else inner

    def average(self, state: optax.OptState) -> Params:
        return self._inside_exact(state)[1].average

    def _inside_exact(self, state: optax.OptState) -> optax.OptState:
        (own,) = find_states(state, ExactState).values()
        return own.inner_state


def assemble(
    given: _Transform, average: Scalar | None, options: Options, types: Params
) -> Optimizer:
    """The optimizer for params of these types. It raises whatever its first update would."""
    window = given if isinstance(given, Window) and given.inner else None
    is_stock = not _holds_ours(window.inner if window else given, types)
    if average is not None and not is_stock:
        raise ValueError(
            "average needs a stock optax optimizer, which Trainer wraps in exact, but this one "
            "holds a transform of jaxops; under that, the average would miss idle rows' steps"
        )
    options = options._replace(tables=_pick_tables(options, types, takes_complex=not is_stock))
    build = functools.partial(_build, given, average, options, types)
    if window and is_stock and average is None:
        try:  # A stock optimizer that leaves the tables alone takes their rows as it is.
            return build(adds_exact=False)
        except TypeError as error:
            if not (isinstance(error.__cause__, Exception) and is_refusal(error.__cause__)):
                raise
    return build(adds_exact=is_stock)


def zero_gradients(options: Options, params: Params) -> PyTree:
    """A gradient that lists one row of each table."""
    flat = FlatTree("params", params)
    is_table, ranks = pick_tables(options.tables, flat), pick_row_axes(options.row_axes, flat)

    def gradient(i: int, x: jax.Array) -> Leaf:
        if not is_table[i]:
            return jnp.zeros_like(x) if _dtypes.is_inexact(x.dtype) else None
        rows = jnp.zeros((1, *x.shape[ranks[i] :]), x.dtype)
        return unchecked(jnp.zeros(1, jnp.int32), rows, x.shape)

    return flat.unflatten(gradient(*x) for x in enumerate(flat.leaves))


def _holds_ours(tx: _Transform, types: Params) -> bool:
    def as_seen_inside(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """Our wrappers show a stock optimizer floats of at least 32 bits, even for integers."""
        return x.update(dtype=_dtypes.wide(x.dtype) if _dtypes.is_inexact(x.dtype) else jnp.float32)

    params = jax.tree.map(as_seen_inside, types)
    with roll_call() as answers:
        state = jax.eval_shape(tx.init, params)
        # `lazy` has no state of its own, so a wrapper may call its `update` and not its `init`.
        if not answers.has_ours:
            with_required_args(lambda x: jax.eval_shape(tx.update, params, state, params, **x))
    return answers.has_ours


def _pick_tables(options: Options, types: Params, takes_complex: bool) -> PyTree:
    """`tables=True` picks each leaf that can be a table, provided that there is one."""
    flat = FlatTree("params", types)
    picked, ranks = pick_tables(options.tables, flat), pick_row_axes(options.row_axes, flat)
    kind = jnp.inexact if takes_complex else jnp.floating
    able = [
        jnp.issubdtype(x.dtype, kind) and x.ndim >= k
        for x, k in zip(flat.leaves, ranks, strict=True)
    ]
    if options.tables is True and any(able):
        picked = able
    for path, x, rank, is_table in zip(flat.paths, flat.leaves, ranks, picked, strict=True):
        if is_table:
            _checks.inexact(f"the table params{path}", x.dtype)
            table_shape(f"the table params{path}", x.shape, rank)
    return flat.unflatten(picked)


def _build(
    given: _Transform, average: Scalar | None, options: Options, types: Params, adds_exact: bool
) -> Optimizer:
    tx, window = given, given if adds_exact and isinstance(given, Window) else None
    if adds_exact:
        tx = window.inner if window else given
        tx = tx if average is None else optax.chain(tx, _weight_average(average))
        tx = make_exact(tx, options.tables, options.row_axes, is_caught_up=not window)
        tx = window.around(tx) if window else tx
    adds_rounding = any(_dtypes.is_16_bit(x.dtype) for x in jax.tree.leaves(types)) and (
        adds_exact or not rounds_stochastically(jax.eval_shape(given.init, types))
    )
    if adds_rounding:
        tx = stochastic_rounding(tx)
    with roll_call() as answers:
        state = jax.eval_shape(tx.init, types)
    if len(windows := windows_of(state)) > 1:
        raise ValueError(
            f"the optimizer has {len(windows)} windows, but a Trainer keeps the mean loss of only "
            "one; put one accumulate_gradients around the whole optimizer"
        )
    moving = frozenset(catching_up.moving_tables(types, state))
    gradients = jax.eval_shape(functools.partial(zero_gradients, options), types)
    if adds_exact and not window and is_proved(state):  # Only the cheap checks are left.
        gradients = jax.tree.map(lambda x: x if _dtypes.is_inexact(x.dtype) else None, types)
    _try_update(tx, gradients, state, types, adds_exact)
    wrappers = adds_rounding, adds_exact, average is not None, window is not None

    # With its params kept, the program runs on their device.
    init = jax.jit(functools.partial(_state_without, tx), static_argnums=1, keep_unused=True)
    return Optimizer(tx, init, state, options, moving, frozenset(answers.rates), *wrappers)


def _state_without(tx: _Transform, params: Params, paths: frozenset[str]) -> optax.OptState:
    def init(params: Params) -> optax.OptState:
        flat = FlatTree("state", tx.init(params))
        leaves = (
            0 if path in paths else x for path, x in zip(flat.paths, flat.leaves, strict=True)
        )
        return flat.unflatten(jnp.asarray(x, jnp.result_type(x)) for x in leaves)

    return in_place(init, params)


def _weight_average(decay: Scalar) -> optax.GradientTransformation:
    """The last link of a chain: it averages the params as they will be after each update."""

    def update(updates: PyTree, state: AverageState, params: Params) -> PyTree:
        new = optax.apply_updates(params, updates)
        return updates, AverageState(optax.incremental_update(new, state.average, 1 - decay))

    return optax.GradientTransformation(AverageState, update)


def _try_update(
    tx: _Transform, gradients: PyTree, state: optax.OptState, types: Params, adds_exact: bool
) -> None:
    made_up: dict[str, float] = {}

    def update(extra_args: dict[str, float]) -> None:
        made_up.update(extra_args)
        jax.eval_shape(tx.update, gradients, state, types, value=0.0, **extra_args)

    try:
        with_required_args(update)
    except (TypeError, ValueError) as error:
        if adds_exact:
            raise
        if made_up:  # A made-up argument may be to blame, and the first step will tell.
            return
        if is_refusal(error):
            raise TypeError(
                f"{_transform_in(error)} acts on a table's gradient, which is a RowSparse, outside "
                f"jaxops.exact and jaxops.lazy. {_AS_IT_IS} To clip all the params by one norm, "
                "put the whole chain inside one of those"
            ) from error
        error.add_note(_AS_IT_IS)
        raise


def _transform_in(error: Exception) -> str:
    """The innermost transformation whose `update` was running."""
    names = (frame.f_code.co_qualname for frame, _ in traceback.walk_tb(error.__traceback__))
    found = [x.split(".")[0] for x in names if x.endswith((".update", ".update_fn"))]
    stock = [x for x in found if hasattr(optax, x) and x != "with_extra_args_support"]
    return f"optax.{stock[-1]}" if stock and stock[-1] != "chain" else "a transform"
