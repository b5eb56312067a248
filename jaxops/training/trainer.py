"""The methods of a `Trainer`. Each is its checks, and then one compiled function of the run."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxops import _checks, _dtypes
from jaxops._types import Params, PyTree, RowAxesSpec, Scalar, Tables, TreeDef
from jaxops.autodiff.differentiate import TracedLoss, check_options, differentiate
from jaxops.autodiff.sparse_grad import check_result
from jaxops.lowering.scalars import with_scalars_together
from jaxops.ops.vocabulary import vocabulary
from jaxops.training import checks, moving
from jaxops.training.features import Features
from jaxops.training.optimizer import Optimizer, assemble
from jaxops.training.pairing import check_lookups
from jaxops.training.raw_ids import RawIds, Table, check_raw_ids, tables_of
from jaxops.training.run import Run, windows_of
from jaxops.transforms.accumulate_gradients import HeldLosses
from jaxops.transforms.exact import catch_up_read, caught_up_copy
from jaxops.transforms.jitting import jit_with_static_leaves
from jaxops.transforms.wrapping import check_transformation


class Trainer:
    """Gives dense optax's training run, at the cost of the rows that each step touches.

    A trainer holds only settings. All that changes is in a *run*, which each step takes and
    returns. A row that a step does not read gets its weight decay and momentum later, when it is
    next needed. So a run does not show its tables: `params`, `evaluate` and `unwrap` bring them up
    to date first.

    Args:
        loss_fn: `loss_fn(params, *args, **kwargs)` returns a real scalar.
        optimizer: A stock optax optimizer, which is wrapped in `exact`. One that holds any
            transform of jaxops, such as `lazy` or `accumulate_gradients`, is used as it is. If a
            param has 16 bits, `stochastic_rounding` is put around it, unless it holds that already.
        tables: Which leaves of the params are tables: a key name in their paths, several names, a
            boolean prefix tree, or a function from the params to one.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        average: The decay of an average of the weights, which starts at the params, and after each
            step becomes `average * itself + (1 - average) * params`. It needs a stock optimizer.
        raw_ids: A `RawIds` for each vocabulary. Its features then hold keys in the arguments of
            `step` and `evaluate`, and rows in those of the functions that they call.
        row_axes: As in `value_and_sparse_grad`.
        skip_zeros: As in `value_and_sparse_grad`.
        keep_sharded: As in `value_and_sparse_grad`.

    Examples:
        >>> def loss_fn(params, ids):
        ...     return params["embedding"][ids].sum()
        >>> trainer = jaxops.Trainer(loss_fn, optax.adamw(0.1, weight_decay=1.0), "embedding")
        >>> run = trainer.init({"embedding": jnp.ones(1000)})
        >>> for ids in jnp.array([[7], [8]]):
        ...     run, loss = trainer.step(run, ids)
        >>> print(*(f"{x:.3f}" for x in trainer.params(run)["embedding"][jnp.array([7, 8, 500])]))
        0.653 0.736 0.810
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        tables: Tables,
        *,
        has_aux: bool = False,
        average: ArrayLike | None = None,
        raw_ids: RawIds | Sequence[RawIds] = (),
        row_axes: RowAxesSpec = 1,
        skip_zeros: bool = False,
        keep_sharded: bool = False,
    ):
        self._loss_fn = _checks.function("loss_fn", loss_fn)
        self._has_aux = _checks.flag("has_aux", has_aux)
        self._options = check_options(
            checks.check_tables(tables), row_axes, skip_zeros, keep_sharded
        )
        self._decay = None if average is None else _checks.real_scalar("average", average, 0, 1)[0]
        self._raw_ids = check_raw_ids(raw_ids)
        optimizer = check_transformation(optimizer, "optimizer")

        @functools.cache
        def for_types(treedef: TreeDef, *types: jax.ShapeDtypeStruct) -> Optimizer:
            return assemble(optimizer, self._decay, self._options, treedef.unflatten(types))

        self._for_types = for_types
        self._compiled_step, self._compiled_evaluate = map(_donating, (self._step, self._evaluate))
        self._compiled_params = jax.jit(self._params, static_argnums=1)
        self._compiled_current = jax.jit(self._current)

    def init(self, params: Params, opt_state: optax.OptState | None = None) -> Run:
        """Starts a run, on copies of the arrays, which keep their shardings.

        Args:
            params: Only what is trained. Batch statistics and random streams go to `step` as
                arguments, and come back in `aux`.
            opt_state: The state of the optimizer that the trainer was given, as from a dense run or
                from `unwrap`. 16-bit slots are widened. By default it is `optimizer.init(params)`.
                With `raw_ids` it is refused, since its rows have no keys.

        Raises:
            ValueError: If `tables` matches nothing, `params` holds something that is not trained,
                `opt_state` or a `RawIds` does not fit, or the optimizer is one that `exact` or
                `lazy` refuses.
            TypeError: If a stock transform would meet a table's gradient outside `exact` or `lazy`.
        """
        params = checks.check_params(params)
        if self._raw_ids and opt_state is not None:
            raise ValueError(
                "with raw_ids, a run starts with no keys, so the rows of opt_state would belong to "
                "none; leave it out, or to resume, restore a saved run into trainer.init(params)"
            )
        optimizer, tables = self._optimizer(params), self._raw_tables(params)
        params = moving.copied(lambda: params, params)
        state = moving.started(optimizer, self._fresh(params), opt_state)
        no_losses = HeldLosses(jnp.zeros(()), jnp.zeros(())) if windows_of(state) else None
        count, held_losses = moving.copied(lambda: (jnp.int32(0), no_losses), params)
        vocabularies = moving.copied(lambda: tuple(map(_vocabulary, self._raw_ids, tables)), params)
        return Run(count, vocabularies, params, state, held_losses)

    def step(
        self, run: Run, *args: Any, update_args: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> tuple[Run, Any]:
        """Trains on one batch. It is compiled, and also works inside `jit`, `scan` and `vmap`.

        Args:
            run: It is donated, so go on with the one that comes back.
            *args: The other arguments of `loss_fn`. Arrays and numbers among their leaves are
                traced. Bools and all else are static, so each new value compiles the step again.
            update_args: Extra arguments for the optimizer, such as `weight` and `flush` for
                `accumulate_gradients`. Unless these have a `value`, the optimizer gets the loss as
                `value`, and inside `accumulate_gradients`, the window's mean loss.
            **kwargs: The keyword arguments of `loss_fn`.

        Returns:
            `(run, loss)`, or with `has_aux`, `(run, (loss, aux))`.

        Raises:
            ValueError: If the run was donated already, the loss uses a table densely, or a
                feature of `raw_ids` is missing or is looked up in a table that is not its own.
            TypeError: If `run` is not a run, a static argument is not hashable, or a feature does
                not hold keys.

        Warns:
            UserWarning: If each step has to make a pass over a table, as when its rows choose ids.
        """
        checks.check_run(run)
        if not isinstance(update_args, Mapping | None):
            raise TypeError(f"update_args must be a dict, but is a {type(update_args).__name__}")
        self._check_features((args, kwargs), needs_all=True)
        return self._compiled_step(run, arguments=(args, kwargs), extra=dict(update_args or {}))

    def evaluate(
        self, run: Run, fun: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> tuple[Run, Any]:
        """Calls `fun(params, *args, **kwargs)`, compiled, on params that are up to date.

        It costs the rows that `fun` reads, or a pass over a table that it reads whole. The run is
        donated, and the arguments are as in `step`. As under `jax.jit`, each new `fun` is compiled,
        and what it closes over is fixed then. So define it once, and pass it whatever changes.

        With `raw_ids`, it may be given any of the features. It finds their keys, and admits none.

        Returns:
            `(run, result)`. Training goes on as it would have, but for rounding.

        Raises:
            ValueError: If the run was donated already, or its `fit_error` is over 1e-3.
        """
        checks.check_run(run)
        checks.check_fit(run)
        self._check_features((args, kwargs), needs_all=False)
        return self._compiled_evaluate(
            run, fun=_checks.function("fun", fun), arguments=(args, kwargs)
        )

    def params(self, run: Run, averaged: bool = False) -> Params:
        """The params as dense optax would have them, or their average, in new arrays.

        It makes one pass over each table and its slots, and leaves the run as it is.

        Raises:
            ValueError: As `evaluate` does, or for `averaged` if the trainer has no `average`.
        """
        checks.check_run(run)
        checks.check_fit(run)
        if _checks.flag("averaged", averaged) and self._decay is None:
            raise ValueError("this trainer keeps no average; make it with a decay: average=0.999")
        return self._compiled_params(run, bool(averaged))

    def unwrap(self, run: Run) -> tuple[Params, optax.OptState]:
        """`params(run)`, and the state of the optimizer that the trainer was given, in new arrays.

        With a stock optimizer, dense optax can go on from these. It raises as `params` does.
        """
        checks.check_run(run)
        checks.check_fit(run)
        now = self._compiled_current(run)
        return now._params, self._optimizer(now._params).own_state(now._opt_state)

    def replace(self, run: Run, params: Params, opt_state: optax.OptState | None = None) -> Run:
        """A run that goes on from other params: to edit or grow them, or to change a setting.

        It keeps the count, the state of stochastic rounding, the average, the vocabularies and the
        gradients in an open window. It makes a pass over each table and slot, and leaves the old
        run as it is.

        Args:
            run: The run so far.
            params: They have the structure and dtypes of the run's, and take its shardings. An
                array may have grown at the end of any axis. Its new values start with new slots,
                and are their own average.
            opt_state: As in `init`. By default, the run's own is kept.

        Raises:
            ValueError: As `init` and `params` do, or if part of the state cannot be kept. That is
                so for an array that shrank, unless `opt_state` is all the state that it has, and
                for a table of `raw_ids` with another number of rows.
        """
        checks.check_run(run)
        checks.check_fit(run)
        params = moving.edited(checks.check_params(params), run._params)
        self._check_vocabularies(run, params)
        optimizer, old = self._optimizer(params), self._compiled_current(run)
        # With the same types, the old state serves as the pattern, and no new one need be made.
        is_same = _types(old._opt_state) == _types(optimizer.state_types)
        fresh = old._opt_state if is_same else self._fresh(params)
        state = moving.continued(optimizer, fresh, opt_state, old, params)
        return old._replace(_params=params, _opt_state=state)

    def _optimizer(self, params: Params) -> Optimizer:
        return self._for_types(*_types(params))

    def _optimizer_of(self, run: Run) -> Optimizer:
        optimizer = self._optimizer(run._params)
        checks.check_state(run, optimizer)
        self._check_vocabularies(run, run._params)
        return optimizer

    def _raw_tables(self, params: Params) -> list[list[Table]]:
        return tables_of(self._raw_ids, params, self._options.row_axes)

    def _check_vocabularies(self, run: Run, params: Params) -> None:
        checks.check_vocabularies(
            run, [(x.path, x.type.shape[0]) for x, *_ in self._raw_tables(params)]
        )

    def _check_features(self, arguments: PyTree, needs_all: bool) -> None:
        """Checks them ahead of `jit`, which would narrow raw ids, or refuse them in its words."""
        if self._raw_ids:
            Features(self._raw_ids, arguments, needs_all)

    def _fresh(self, params: Params) -> optax.OptState:
        return moving.copied(lambda: self._optimizer(params).tx.init(params), params)

    def _step(self, run: Run, arguments: PyTree, extra: dict[str, Any]) -> tuple[Run, Any]:
        def loss_and_aux(params: Params) -> tuple[Scalar, PyTree]:
            result, changed = _call(self._loss_fn, params, arguments)
            checks.check_changes(arguments, changed, result)
            return check_result(result, self._has_aux)

        optimizer, held_losses = self._optimizer_of(run), run._held_losses
        keys, tables = Features(self._raw_ids, arguments, True), self._raw_tables(run._params)
        run, (arguments, features) = keys.admitted(run, optimizer.tx, tables)
        # One trace serves both the catch-up and the gradient, so they agree on which rows are read.
        traced, passes = TracedLoss(loss_and_aux, run._params, self._options), list[str]()
        check_lookups(traced, run._params, features, tables)
        params, state = catch_up_read(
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
        run = Run(_dtypes.increment(run.count), run.vocabularies, params, state, held_losses)
        return with_scalars_together(run), (loss, aux) if self._has_aux else loss

    def _evaluate(self, run: Run, fun: Callable[..., Any], arguments: PyTree) -> tuple[Run, Any]:
        def as_aux(params: Params) -> tuple[Scalar, PyTree]:
            return 0.0, _call(fun, params, arguments)[0]

        self._optimizer_of(run)
        arguments, features = Features(self._raw_ids, arguments, needs_all=False).found(run)
        traced = TracedLoss(as_aux, run._params, self._options)
        check_lookups(traced, run._params, features, self._raw_tables(run._params))
        params, state = catch_up_read(run._params, run._opt_state, traced, lambda reason: None)
        return run._replace(_params=params, _opt_state=state), traced.aux(params)

    def _current(self, run: Run) -> Run:
        """The run with every row up to date."""
        self._optimizer_of(run)
        params, state = caught_up_copy(run._params, run._opt_state)
        return jax.tree.map(jnp.copy, run._replace(_params=params, _opt_state=state))

    def _params(self, run: Run, averaged: bool) -> Params:
        def in_place_of(x: jax.Array, average: jax.Array) -> jax.Array:
            return average.astype(x.dtype) if _dtypes.is_inexact(x.dtype) else x

        now = self._current(run)
        if not averaged:
            return now._params
        average = self._optimizer(now._params).average(now._opt_state)
        return jax.tree.map(in_place_of, now._params, average)


def _vocabulary(settings: RawIds, tables: list[Table]) -> PyTree:
    num_rows = tables[0].type.shape[0]
    return vocabulary(num_rows, min_count=settings.min_count, num_shared=settings.num_shared)


def _call(fun: Callable[..., PyTree], params: Params, arguments: PyTree) -> tuple[PyTree, PyTree]:
    """The result of `fun(params, *args, **kwargs)`, and the arguments as it left them."""
    # An nnx variable may be changed only in the trace that made it, so the containers are new.
    args, kwargs = own = jax.tree.map(lambda x: x, arguments)
    return fun(params, *args, **kwargs), own


def _types(tree: PyTree) -> tuple[Any, ...]:
    """The tree's structure, and then the shape and dtype of each leaf."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)


def _donating(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fun(run, **arguments)`, compiled. Under a transformation, donating is left to its caller."""
    donating, keeping = (jit_with_static_leaves(fun, donates) for donates in (True, False))

    def call(run: Run, **arguments: PyTree) -> PyTree:
        arguments = jax.tree.map(checks.check_argument, arguments)
        leaves = run.count, *jax.tree.leaves(arguments)
        is_traced = any(isinstance(x, jax.core.Tracer) for x in leaves)
        return (keeping if is_traced else donating)(run, **arguments)

    return call
