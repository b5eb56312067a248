"""The optimizer that a `Trainer` runs: the user's, inside those of our wrappers that it needs.

From the outside in, with each wrapper there only if it is needed:

    stochastic_rounding(exact(chain(the user's, an average of the weights)))
"""

import functools
import traceback
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxops import _checks, _dtypes
from jaxops._tree import FlatTree, pick_row_axes, pick_tables
from jaxops._types import Jaxpr, Leaf, Params, PyTree, Scalar
from jaxops.autodiff.differentiate import Options
from jaxops.jaxpr.provenance import RATES, scopes_after
from jaxops.sparse.guard import is_refusal
from jaxops.sparse.row_sparse import unchecked
from jaxops.sparse.shapes import table_shape
from jaxops.training.run import AverageState, windows_of
from jaxops.transforms.exact import TRACED, check_links, make_exact
from jaxops.transforms.stochastic_rounding import rounds_stochastically, stochastic_rounding
from jaxops.transforms.wrapping import holds_ours, with_required_args

_AS_IT_IS = (
    "The optimizer holds a transform of jaxops, so Trainer uses it as it is. Each stock transform "
    "that acts on a table must then be inside its jaxops.exact or jaxops.lazy."
)


class Optimizer(NamedTuple):
    """It is made for params of certain shapes and dtypes."""

    tx: optax.GradientTransformationExtraArgs
    state_types: optax.OptState
    adds_rounding: bool
    adds_exact: bool
    """If so, each update must follow a catch-up of its rows and of the sweep's."""
    adds_average: bool
    rates: frozenset[str]
    """The rates of each Adam inside an `exact`, as its trace shows them."""
    zero_gradients: Callable[[Params], PyTree]

    @property
    def own_path(self) -> str:
        """Where the state of the user's optimizer is, in that of `tx`."""
        return ".inner_state" * (self.adds_rounding + self.adds_exact) + "[0]" * self.adds_average

    def own_state(self, state: optax.OptState) -> optax.OptState:
        return self._unwrapped(state)[0] if self.adds_average else self._unwrapped(state)

    def average(self, state: optax.OptState) -> Params:
        return self._unwrapped(state)[1].average

    def _unwrapped(self, state: optax.OptState) -> optax.OptState:
        for _ in range(self.adds_rounding + self.adds_exact):
            state = state.inner_state
        return state


def assemble(
    given: optax.GradientTransformationExtraArgs,
    average: Scalar | None,
    options: Options,
    types: Params,
) -> Optimizer:
    """The optimizer for params of these types. It raises whatever its first update would."""
    zero_gradients = functools.partial(_zero_gradients, options)
    gradients = jax.eval_shape(zero_gradients, types)
    tx, adds_exact = given, not holds_ours(given, jax.tree.map(_as_seen_inside, types))
    if average is not None:
        if not adds_exact:
            raise ValueError(
                "average needs a stock optax optimizer, which Trainer wraps in exact, but this one "
                "holds a transform of jaxops; under that, the average would miss idle rows' steps"
            )
        tx = optax.chain(tx, _weight_average(average))
    if adds_exact:
        tx = make_exact(tx, options.tables, options.row_axes, is_caught_up=True)
    adds_rounding = any(_dtypes.is_16_bit(x.dtype) for x in jax.tree.leaves(types)) and (
        adds_exact or not rounds_stochastically(jax.eval_shape(given.init, types))
    )
    if adds_rounding:
        tx = stochastic_rounding(tx)
    state = jax.eval_shape(tx.init, types)
    check_links(state, FlatTree("params", types))
    if len(windows := windows_of(state)) > 1:
        raise ValueError(
            f"the optimizer has {len(windows)} windows, but a Trainer keeps the mean loss of only "
            "one; put one accumulate_gradients around the whole optimizer"
        )
    update = _try_update(tx, gradients, state, types, adds_exact)
    rates = frozenset(scopes_after(update, RATES) if update else [TRACED])
    wrappers = adds_rounding, adds_exact, average is not None
    return Optimizer(tx, state, *wrappers, rates, zero_gradients)


def _as_seen_inside(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Our wrappers show a stock optimizer floats of at least 32 bits, even for integer params."""
    return x.update(dtype=_dtypes.wide(x.dtype) if _dtypes.is_inexact(x.dtype) else jnp.float32)


def _weight_average(decay: Scalar) -> optax.GradientTransformation:
    """The last link of a chain: it averages the params as they will be after each update."""

    def update(updates: PyTree, state: AverageState, params: Params) -> PyTree:
        new = optax.apply_updates(params, updates)
        return updates, AverageState(optax.incremental_update(new, state.average, 1 - decay))

    return optax.GradientTransformation(AverageState, update)


def _zero_gradients(options: Options, params: Params) -> PyTree:
    """A gradient that lists one row of each table."""
    flat = FlatTree("params", params)
    is_table, ranks = pick_tables(options.tables, flat), pick_row_axes(options.row_axes, flat)

    def gradient(i: int, x: jax.Array) -> Leaf:
        if not is_table[i]:
            return jnp.zeros_like(x) if _dtypes.is_inexact(x.dtype) else None
        _checks.inexact(name := f"the table params{flat.paths[i]}", x.dtype)
        table_shape(name, x.shape, ranks[i])
        rows = jnp.zeros((1, *x.shape[ranks[i] :]), x.dtype)
        return unchecked(jnp.zeros(1, jnp.int32), rows, x.shape)

    return flat.unflatten(gradient(*x) for x in enumerate(flat.leaves))


def _try_update(
    tx: optax.GradientTransformationExtraArgs,
    gradients: PyTree,
    state: optax.OptState,
    types: Params,
    adds_exact: bool,
) -> Jaxpr | None:
    """A trace of an update; None if that needs extra arguments which cannot be made up."""
    made_up: dict[str, float] = {}

    def update(extra_args: dict[str, float]) -> Jaxpr:
        made_up.update(extra_args)
        return jax.make_jaxpr(tx.update)(gradients, state, types, value=0.0, **extra_args)

    try:
        return with_required_args(update)
    except (TypeError, ValueError) as error:
        if adds_exact:
            raise
        if made_up:  # A made-up argument may be to blame, and the first step will tell.
            return None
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
