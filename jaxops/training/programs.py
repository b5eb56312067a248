"""What a `Trainer` compiles: pure functions of a run that has passed its checks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxops import _dtypes
from jaxops._types import Flag, Ids, Leaf, Params, PyTree, Scalar, Tables, TreeDef
from jaxops.autodiff.differentiate import differentiate
from jaxops.autodiff.loss import Options
from jaxops.autodiff.sparse_grad import call_loss
from jaxops.backends.cuda.offload import in_place
from jaxops.lowering.loops import run_if
from jaxops.lowering.scalars import with_scalars_together
from jaxops.ops.vocabulary import VocabularyState
from jaxops.sparse.row_sparse import all_rows, is_sparse
from jaxops.training import checks, offload, seals
from jaxops.training.arguments import StaticValues
from jaxops.training.features import Features
from jaxops.training.optimizer import Optimizer, assemble, zero_gradients
from jaxops.training.plan import Plan
from jaxops.training.raw_ids import RawIds, Table, tables_of
from jaxops.training.run import Run, windows_of
from jaxops.transforms.analysis.row_step import flatten_gradients
from jaxops.transforms.exact import MAX_FIT_ERROR, SCHEDULED, catching_up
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
        offloaded: Tables | None,
    ):
        @functools.cache
        def for_types(treedef: TreeDef, *types: jax.ShapeDtypeStruct) -> Optimizer:
            params = treedef.unflatten(types)
            return offload.with_offload(
                assemble(optimizer, decay, options, params), offloaded, params
            )

        self._loss_fn, self._has_aux = loss_fn, has_aux
        self._row_axes, self._raw_ids = options.row_axes, raw_ids
        self._for_types, self._static_values = for_types, StaticValues()
        # JAX's cache then holds one plan for each function and each set of types.
        self._plan = jit_with_static_leaves(self._new_plan)

    def optimizer(self, params: Params) -> Optimizer:
        return self._for_types(*types_of(params))

    def raw_tables(self, params: Params) -> list[list[Table]]:
        return tables_of(self._raw_ids, params, self._row_axes)

    def plan(self, run: Run, arguments: PyTree, fun: Callable[..., Any] | None = None) -> Plan:
        """The plan of the loss, or of a function to evaluate."""
        return self._plan(run._params, run.vocabularies, arguments=arguments, fun=fun)

    def step(
        self,
        run: Run,
        arguments: PyTree,
        extra: dict[str, Any],
        is_in_place: Flag,
        dense: frozenset[int],
    ) -> tuple[Run, Any]:
        """Admits, catches up, differentiates and updates. The `dense` tables must be up to date."""
        self._static_values.note((*arguments, extra))
        plan = self.plan(run, arguments)
        optimizer, keys = plan.optimizer, Features(self._raw_ids, arguments, needs_all=True)
        run = self._ready_for_rates(run, extra)
        run, given = keys.admitted(run, optimizer.tx, self.raw_tables(run._params), is_in_place)
        batch = plan.batch(run._params, given.arguments)

        run, _ = catch_up(run, dict.fromkeys(plan.whole - dense))
        ids = plan.reads.ids(run._params, batch)
        params, state = offload.fetched(
            optimizer, run._params, run._opt_state, ids, catches_up=True
        )
        params, state = optimizer.catch_up(params, state, ids, dense)

        skip_zeros = optimizer.options.skip_zeros
        (loss, aux), grads = differentiate(plan.loss, params, batch, skip_zeros, as_dense=dense)

        held_losses, defaults = run._held_losses, {"value": loss}
        if held_losses:
            grads, defaults = _as_rows(grads, plan), defaults | {"held_losses": held_losses}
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

    def reads(
        self, run: Run, fun: Callable[..., Any], arguments: PyTree
    ) -> tuple[dict[int, None], dict[int, Ids | None]]:
        """Two lists for `catch_up`: the tables whose rows choose ids, and all that `fun` reads.

        The second is right only if the tables of the first are up to date.
        """
        plan = self.plan(run, arguments, fun)
        listed: dict[int, Ids | None] = dict.fromkeys(plan.whole)
        for i, ids in plan.reads.ids(run._params, self._batch(plan, run, arguments)).items():
            # A pass takes little memory, whereas a row for each of very many ids may not fit.
            is_long = isinstance(ids.size, int) and ids.size >= plan.loss.traced.views[i].num_rows
            listed[i] = None if is_long else ids
        return dict.fromkeys(plan.choosers), listed

    def result(
        self, run: Run, is_in_place: Flag, fun: Callable[..., Any], arguments: PyTree
    ) -> Any:
        """The result of `fun`, once its `reads` are caught up."""
        plan = self.plan(run, arguments, fun)
        batch = self._batch(plan, run, arguments)
        ids = plan.reads.ids(run._params, batch) if plan.optimizer.offloaded else {}
        params, _ = offload.fetched(plan.optimizer, run._params, None, ids, catches_up=False)
        result = plan.loss.aux(params, batch)
        return jax.tree.map(lambda x: _or_nan(is_in_place, jnp.copy(x)), result)

    def params(self, run: Run, averaged: bool, dense: frozenset[int]) -> Params:
        now = current(run, dense)
        return self.average(now, lambda x, like: x.astype(like.dtype)) if averaged else now._params

    def average(self, now: Run, cast: Callable[[Leaf, Leaf], Leaf]) -> Params:
        """Of a run that is up to date. `cast` gives an array the dtype of its param."""
        average = self.optimizer(now._params).average(now._opt_state)
        return jax.tree.map(
            lambda x, y: cast(x, y) if _dtypes.is_inexact(y.dtype) else y, average, now._params
        )

    def forecast(
        self, run: Run, extra: dict[str, Any], num_steps: int = _FORECAST_STEPS
    ) -> jax.Array:
        """The `fit_error` of the next steps. XLA drops all work but that on rings and counts."""
        optimizer, extra = self.optimizer(run._params), {"value": 0.0} | extra
        if windows_of(run._opt_state):
            extra |= {"skips_window": True}

        def idle_step(state: optax.OptState, _: None) -> tuple[optax.OptState, None]:
            gradients = zero_gradients(optimizer.options, run._params)
            return optimizer.tx.update(gradients, state, run._params, **extra)[1], None

        state = optax.tree.set(run._opt_state, fit_error=jnp.zeros_like(run.fit_error))
        return run._replace(_opt_state=lax.scan(idle_step, state, length=num_steps)[0]).fit_error

    def _new_plan(
        self,
        params: Params,
        vocabularies: tuple[VocabularyState, ...],
        arguments: PyTree,
        fun: Callable[..., Any] | None,
    ) -> Plan:
        def loss_and_aux(params: Params, arguments: PyTree) -> tuple[Scalar, PyTree]:
            args, kwargs = arguments
            if fun:
                return 0.0, fun(params, *args, **kwargs)
            before = jax.tree.leaves(arguments)
            result = call_loss(lambda x: self._loss_fn(x, *args, **kwargs), params, self._has_aux)
            checks.check_changes(before, arguments, result)
            return result

        given = Features(self._raw_ids, arguments, needs_all=not fun).found(vocabularies)
        plan = Plan(loss_and_aux, params, given, self.optimizer(params), self.raw_tables(params))
        if fun:
            self._static_values.note(arguments)
        else:
            plan.warn_of_waste()
        return plan

    def _batch(self, plan: Plan, run: Run, arguments: PyTree) -> Sequence[Leaf]:
        given = Features(self._raw_ids, arguments, needs_all=False).found(run.vocabularies)
        return plan.batch(run._params, given.arguments)

    def _ready_for_rates(self, run: Run, extra: dict[str, Any]) -> Run:
        """After a jump in a schedule for `b2`, the rings may not fit a step, and must restart."""
        if SCHEDULED not in self.optimizer(run._params).rates:
            return run
        is_misfit = self.forecast(run, extra, 1) > MAX_FIT_ERROR / 2
        return run_if(is_misfit, lambda run: catch_up(run, None)[0], run)


def catch_up(run: Run, listed: dict[int, Ids | None] | None) -> tuple[Run, None]:
    params, state = catching_up.catch_up_listed(run._params, run._opt_state, listed)
    return run._replace(_params=params, _opt_state=state), None


def caught_up_if_owed(run: Run, tables: frozenset[int]) -> Run:
    """It leaves the given run alive, and makes new arrays only for a table that is owed steps."""
    if not tables:
        return run
    params, state = catching_up.catch_up_if_owed(run._params, run._opt_state, tables)
    return run._replace(_params=params, _opt_state=state)


def current(run: Run, dense: frozenset[int]) -> Run:
    """A copy of the run, with every row up to date. Those of the `dense` tables are already."""
    params, state = catching_up.caught_up_copy(
        run._params, seals.without_seals(run._opt_state), dense
    )
    return jax.tree.map(jnp.copy, run._replace(_params=params, _opt_state=state))


def settle(run: Run, dense: frozenset[int]) -> tuple[Run, None]:
    """As `current`, in place."""
    owed = catching_up.moving_tables(run._params, run._opt_state).keys() - dense
    return catch_up(
        run._replace(_opt_state=seals.without_seals(run._opt_state)), dict.fromkeys(owed)
    )


def on_tables_in_place(program: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """The program, for a run whose tables may be offloaded."""
    return lambda run, **arguments: in_place(functools.partial(program, **arguments), run)


def types_of(tree: PyTree) -> tuple[Any, ...]:
    """The tree's structure, and then the shape and dtype of each leaf."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)


def _as_rows(grads: PyTree, plan: Plan) -> PyTree:
    """A window holds a table's gradient by row, even if the loss uses the table densely."""
    flat = flatten_gradients(grads)
    for i, view in plan.loss.traced.views.items():
        if not is_sparse(flat.leaves[i]):
            flat.leaves[i] = all_rows(flat.leaves[i], view.row_axes)
    return flat.unflatten(flat.leaves)


def _or_nan(is_right: Flag, x: Any) -> Any:
    if is_right is True or not _dtypes.is_inexact(x.dtype):
        return x
    return jnp.where(is_right, x, jnp.nan)
