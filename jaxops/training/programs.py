"""What a `Trainer` compiles: pure functions of a run that has passed its checks."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxops import _dtypes
from jaxops._types import Flag, Ids, Params, PyTree, Scalar, TreeDef
from jaxops.autodiff.differentiate import Options, TracedLoss, differentiate
from jaxops.autodiff.sparse_grad import check_result
from jaxops.lowering.loops import run_if
from jaxops.lowering.scalars import with_scalars_together
from jaxops.training import checks, seals
from jaxops.training.arguments import StaticValues
from jaxops.training.features import Features
from jaxops.training.optimizer import Optimizer, assemble
from jaxops.training.pairing import pair_lookups
from jaxops.training.raw_ids import RawIds, Table, tables_of
from jaxops.training.run import Run, windows_of
from jaxops.transforms import exact
from jaxops.transforms.jitting import jit_with_static_leaves

# Within this many idle steps, all but a tenth of Adam's `mu` has decayed, even with b1 = 0.95.
_FORECAST_STEPS = 48


class Programs:
    """The arguments are the checked settings of a trainer."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        has_aux: bool,
        optimizer: optax.GradientTransformationExtraArgs,
        decay: Scalar | None,
        options: Options,
        raw_ids: tuple[RawIds, ...],
    ):
        @functools.cache
        def for_types(treedef: TreeDef, *types: jax.ShapeDtypeStruct) -> Optimizer:
            return assemble(optimizer, decay, options, treedef.unflatten(types))

        def call(params: Params, fun: Callable[..., Any], arguments: PyTree) -> Any:
            self._static_values.note(arguments)
            return _call(fun, params, arguments)[0]

        self._loss_fn, self._has_aux = loss_fn, has_aux
        self._options, self._raw_ids = options, raw_ids
        self._for_types, self._static_values = for_types, StaticValues()
        # This gives `reads` and `result` one trace, so that they agree on which rows are read.
        self._call = jit_with_static_leaves(call)

    def optimizer(self, params: Params) -> Optimizer:
        return self._for_types(*types_of(params))

    def raw_tables(self, params: Params) -> list[list[Table]]:
        return tables_of(self._raw_ids, params, self._options.row_axes)

    def step(
        self, run: Run, arguments: PyTree, extra: dict[str, Any], is_in_place: Flag
    ) -> tuple[Run, Any]:
        def loss_and_aux(params: Params) -> tuple[Scalar, PyTree]:
            result, changed = _call(self._loss_fn, params, arguments)
            checks.check_changes(arguments, changed, result)
            return check_result(result, self._has_aux)

        self._static_values.note((*arguments, extra))
        optimizer, held_losses = self.optimizer(run._params), run._held_losses
        if exact.SCHEDULED in optimizer.rates:  # After a jump in b2, the rings may not fit a step.
            is_misfit = self.forecast(run, extra, 1) > exact.MAX_FIT_ERROR / 2
            run = run_if(is_misfit, lambda run: catch_up(run, None)[0], run)
        keys, tables = Features(self._raw_ids, arguments, True), self.raw_tables(run._params)
        run, (arguments, features) = keys.admitted(run, optimizer.tx, tables, is_in_place)
        # One trace serves both the catch-up and the gradient, so they agree on which rows are read.
        traced, passes = TracedLoss(loss_and_aux, run._params, self._options), list[str]()
        pair_lookups(traced, run._params, features, tables)
        params, state = exact.catch_up_read(
            run._params, run._opt_state, traced, passes.append, with_sweep=optimizer.adds_exact
        )
        (loss, aux), grads = differentiate(traced, params, returns_loss=True)
        for reason in passes:  # A loss that cannot be differentiated has had its error by now.
            warnings.warn(
                f"loss_fn {reason}, so every step makes a pass over that table; do that part with "
                "trainer.evaluate or outside the trainer, and pass its result to step",
                stacklevel=1,
            )

        defaults = {"value": loss} | ({"held_losses": held_losses} if held_losses else {})
        updates, state = optimizer.tx.update(
            grads, state, params, **(extra if "value" in extra else defaults | extra)
        )
        for window in windows_of(state).values():
            held_losses = held_losses.after(window, loss, extra.get("weight", 1))
        params = optax.apply_updates(params, updates)
        state = seals.seal_rings(state, run._opt_state, optimizer, is_in_place is True)
        run = Run(_dtypes.increment(run.count), run.vocabularies, params, state, held_losses)
        loss = _or_nan(is_in_place, loss)
        return with_scalars_together(run), (loss, aux) if self._has_aux else loss

    def reads(self, run: Run, **call: Any) -> tuple[dict[int, None], dict[int, Ids | None]]:
        """The rows that `fun` reads with its `arguments`, as `exact.rows_read` lists them."""
        return exact.rows_read(run._params, run._opt_state, self._traced(run, **call))

    def result(self, run: Run, is_in_place: Flag, **call: Any) -> Any:
        """The result of `fun`, once its `reads` are caught up."""
        result = self._traced(run, **call).aux(run._params)
        return jax.tree.map(lambda x: _or_nan(is_in_place, jnp.copy(x)), result)

    def params(self, run: Run, averaged: bool) -> Params:
        def in_place_of(x: jax.Array, average: jax.Array) -> jax.Array:
            return average.astype(x.dtype) if _dtypes.is_inexact(x.dtype) else x

        now = current(run)
        if not averaged:
            return now._params
        average = self.optimizer(now._params).average(now._opt_state)
        return jax.tree.map(in_place_of, now._params, average)

    def forecast(
        self, run: Run, extra: dict[str, Any], num_steps: int = _FORECAST_STEPS
    ) -> jax.Array:
        """The `fit_error` of the next steps. XLA drops all work but that on rings and counts."""
        optimizer, extra = self.optimizer(run._params), {"value": 0.0} | extra
        if windows_of(run._opt_state):
            extra |= {"skips_window": True}

        def idle_step(state: optax.OptState, _: None) -> tuple[optax.OptState, None]:
            gradients = optimizer.zero_gradients(run._params)
            return optimizer.tx.update(gradients, state, run._params, **extra)[1], None

        state = optax.tree.set(run._opt_state, fit_error=jnp.zeros_like(run.fit_error))
        return run._replace(_opt_state=lax.scan(idle_step, state, length=num_steps)[0]).fit_error

    def _traced(self, run: Run, fun: Callable[..., Any], arguments: PyTree) -> TracedLoss:
        def as_aux(params: Params) -> tuple[Scalar, PyTree]:
            return 0.0, self._call(params, fun=fun, arguments=arguments)

        arguments, features = Features(self._raw_ids, arguments, needs_all=False).found(run)
        traced = TracedLoss(as_aux, run._params, self._options)
        pair_lookups(traced, run._params, features, self.raw_tables(run._params))
        return traced


def catch_up(run: Run, listed: dict[int, Ids | None] | None) -> tuple[Run, None]:
    params, state = exact.catch_up_listed(run._params, run._opt_state, listed)
    return run._replace(_params=params, _opt_state=state), None


def current(run: Run) -> Run:
    """A copy of the run, with every row up to date."""
    params, state = exact.caught_up_copy(run._params, seals.without_seals(run._opt_state))
    return jax.tree.map(jnp.copy, run._replace(_params=params, _opt_state=state))


def types_of(tree: PyTree) -> tuple[Any, ...]:
    """The tree's structure, and then the shape and dtype of each leaf."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)


def _call(fun: Callable[..., PyTree], params: Params, arguments: PyTree) -> tuple[PyTree, PyTree]:
    """The result of `fun(params, *args, **kwargs)`, and the arguments as it left them."""
    # An nnx variable may be changed only in the trace that made it, so the containers are new.
    args, kwargs = own = jax.tree.map(lambda x: x, arguments)
    return fun(params, *args, **kwargs), own


def _or_nan(is_right: Flag, x: Any) -> Any:
    if is_right is True or not _dtypes.is_inexact(x.dtype):
        return x
    return jnp.where(is_right, x, jnp.nan)
