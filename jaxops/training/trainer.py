"""The methods of a `Trainer`. Each is its checks, and then compiled functions of the run."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxops import _checks
from jaxops._types import Flag, Params, PyTree, RowAxesSpec, Tables
from jaxops.autodiff.loss import check_options
from jaxops.ops.vocabulary import VocabularyState
from jaxops.sharding import mesh
from jaxops.sharding.layout import Placement, placement_of, placing
from jaxops.training import checks, donation, moving, owning, resuming, seals
from jaxops.training import offload as offloading
from jaxops.training import vocabularies as keyed
from jaxops.training.arguments import check_arguments, signature
from jaxops.training.features import Features
from jaxops.training.programs import (
    Programs,
    catch_up,
    caught_up_if_owed,
    current,
    on_tables_in_place,
    settle,
)
from jaxops.training.raw_ids import RawIds, check_raw_ids
from jaxops.training.run import Run, noted, windows_of
from jaxops.transforms.accumulate_gradients import HeldLosses
from jaxops.transforms.exact import MAX_FIT_ERROR, SCHEDULED
from jaxops.transforms.jitting import jit_with_static_leaves
from jaxops.transforms.wrapping import check_transformation


class Trainer:
    """Gives dense optax's training run, at the cost of the rows that each step touches.

    A trainer holds only settings. All that changes is in a *run*, which each step takes and
    returns. A row that a step does not read gets its weight decay and momentum later, when it is
    next needed. So a run does not show its tables: `params`, `evaluate` and `unwrap` bring them up
    to date first. It shows `count`, the number of steps so far, `fit_error`, `vocabularies`, and
    under `accumulate_gradients`, `refused`. It is a pytree that orbax, flax and pickle save.

    Args:
        loss_fn: `loss_fn(params, *args, **kwargs)` returns a real scalar.
        optimizer: A stock optax optimizer, alone or inside `accumulate_gradients`, is wrapped in
            `exact`. One that holds another transform of jaxops, such as `lazy`, is used as it is.
            If a param has 16 bits, `stochastic_rounding` is put around it, unless it holds that.
        tables: Which leaves of the params are tables: a key name in their paths, several names, a
            boolean prefix tree, or a function from the params to one. `True` is always safe, since
            a table takes dense optax's step if the loss reads all of it, or if that is cheaper.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        average: The decay of an average of the weights, which starts at the params, and after each
            step becomes `average * itself + (1 - average) * params`. It needs a stock optimizer.
        raw_ids: A `RawIds` for each vocabulary. Its features then hold keys in the arguments of
            `step` and `evaluate`, and rows in those of the functions that they call.
        offload: Which tables stay in the host's memory with their slots, so that they may be
            larger than the GPU. It picks them as `tables` does. On a CPU, it changes nothing.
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
        offload: Tables | None = None,
        row_axes: RowAxesSpec = 1,
        skip_zeros: bool = False,
        keep_sharded: bool = False,
    ):
        loss_fn, has_aux = _checks.function("loss_fn", loss_fn), _checks.flag("has_aux", has_aux)
        tables = checks.check_tables("tables", tables)
        options = check_options(tables, row_axes, skip_zeros, keep_sharded)
        offload = None if offload is None else checks.check_tables("offload", offload)
        self._decay = None if average is None else _checks.real_scalar("average", average, 0, 1)[0]
        self._raw_ids, self._checked_features = check_raw_ids(raw_ids), set[Hashable]()
        optimizer = check_transformation(optimizer, "optimizer")
        programs = Programs(
            loss_fn, has_aux, optimizer, self._decay, options, self._raw_ids, offload
        )
        self._optimizer, self._raw_tables = programs.optimizer, programs.raw_tables
        self._plan, self._average = on_tables_in_place(programs.plan), programs.average
        donations = donation.Donations()
        self._step, self._catch_up, self._settle, self._take = (
            donations.compile(on_tables_in_place(x))
            for x in (programs.step, catch_up, settle, lambda run: (run, None))
        )
        self._reads, self._result, self._forecast = (
            jit_with_static_leaves(on_tables_in_place(x))
            for x in (programs.reads, programs.result, programs.forecast)
        )
        self._params = jax.jit(programs.params, static_argnums=(1, 2))
        self._current = jax.jit(current, static_argnums=1)
        self._last_placement: Placement | None = None

    def init(
        self,
        params: Params,
        opt_state: optax.OptState | None = None,
        *,
        vocabularies: Sequence[VocabularyState] | None = None,
        donate: bool = False,
    ) -> Run:
        """Starts a run, on copies of the arrays, which keep their shardings.

        Args:
            params: Only what is trained. Batch statistics and random streams go to `step` as
                arguments, and come back in `aux`.
            opt_state: The state of the optimizer that the trainer was given, as from a dense run or
                from `unwrap`. 16-bit slots are widened. By default it is `optimizer.init(params)`.
            vocabularies: For each of `raw_ids`, the keys that the rows of `params` and `opt_state`
                belong to, as from `trainer.vocabularies`. If a table is longer than its vocabulary,
                or `num_shared` has changed, the keys move to new rows, and take their values along.
                By default there are no keys, and the tables of `raw_ids` give only their shapes.
            donate: Whether the arrays of `params` and `opt_state` become the run's, with no copy.
                They are then deleted, unless they are NumPy's or the call is refused.

        Raises:
            ValueError: If `tables` matches nothing, `params` holds something that is not trained,
                `opt_state`, a `RawIds` or a vocabulary does not fit, or the optimizer is one that
                `exact` or `lazy` refuses.
            TypeError: If a stock transform would meet a table's gradient outside `exact` or `lazy`.
        """
        params = checks.check_params(params)
        if self._raw_ids and opt_state is not None and vocabularies is None:
            raise ValueError(
                "without vocabularies, a run starts with no keys, so the rows of opt_state would "
                "belong to none; also pass vocabularies=trainer.vocabularies(run), for the run "
                "that the params and opt_state come from"
            )
        optimizer, tables = self._optimizer(params), self._raw_tables(params)
        given, donates = (params, opt_state), _donates(donate, params, opt_state)
        taken, kept = moving.taken_from(opt_state, optimizer), () if donates else given
        params = offloading.placed_params(params, optimizer)
        params = owning.own(owning.beside(params, params), kept)
        if vocabularies is None:
            params, vocabularies = keyed.with_no_keys(params, self._raw_ids, tables)
        own, moves = keyed.fitted(vocabularies, self._raw_ids, tables)
        params = moving.with_rows(params, moves)
        state = moving.started(optimizer, params, taken, moves)
        no_losses = HeldLosses(jnp.zeros(()), jnp.zeros(())) if windows_of(state) else None
        count, own, held_losses = owning.moved_beside((jnp.int32(0), own, no_losses), params)
        run = owning.own(Run(count, own, params, state, held_losses), kept)
        if donates:
            run, _ = self._take(run, run)
            owning.discard(given, but=run)
        self._placement(params)
        return noted(run, self if opt_state is None else None)

    def step(
        self, run: Run, *args: Any, update_args: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> tuple[Run, Any]:
        """Trains on one batch. It is compiled, and also works inside `jit`, `scan` and `vmap`.

        Args:
            run: It is donated, so go on with the one that comes back. If this trainer did not make
                it, as after a restore, it is first checked against the trainer's settings.
            *args: The other arguments of `loss_fn`. Arrays and numbers among their leaves are
                traced. Bools and all else are static, so each new value compiles the step again.
            update_args: Extra arguments for the optimizer, such as `weight` and `flush` for
                `accumulate_gradients`. Unless these have a `value`, the optimizer gets the loss as
                `value`, and inside `accumulate_gradients`, the window's mean loss.
            **kwargs: The keyword arguments of `loss_fn`.

        Returns:
            `(run, loss)`, or with `has_aux`, `(run, (loss, aux))`.

        Raises:
            ValueError: If the run was donated already or has other settings, an integer does not
                fit 32 bits, or a feature of `raw_ids` is missing or is looked up in a table that is
                not its own. The run is then left as it was.
            TypeError: If `run` is not a run, a static argument is not hashed by its value, or a
                feature does not hold keys.

        Warns:
            UserWarning: If each step has to make a pass over a table, as for a tied softmax;
                or if a static argument keeps changing.
        """
        checks.check_run(run)
        if not isinstance(update_args, Mapping | None):
            raise TypeError(f"update_args must be a dict, but is a {type(update_args).__name__}")
        self._check_features((args, kwargs), needs_all=True)
        *arguments, extra = check_arguments((args, kwargs, dict(update_args or {})), run)
        ready, is_in_place = self._resumed(run)
        if run._notes.checked_by is not self and is_in_place is True:
            ready = self._under_own_rates(ready, extra)
        notes, batch = run._notes, (signature(arguments), _sharding_of(run))
        is_as_before = batch == notes.batch and notes.checked_by is self
        dense, placement = (
            notes.dense,
            notes.placement if is_as_before else self._placement(ready._params),
        )
        with placing(placement):
            if not is_as_before:
                dense = self._plan(ready, arguments=tuple(arguments)).dense_tables(
                    _platform_of(ready)
                )
                ready = caught_up_if_owed(ready, dense - notes.dense)
            new, result = self._step(
                run,
                ready,
                arguments=tuple(arguments),
                extra=extra,
                is_in_place=is_in_place,
                dense=dense,
            )
        new._notes.dense, new._notes.placement, new._notes.batch = dense, placement, batch
        return noted(new, self if is_in_place is True else None), result

    def evaluate(
        self, run: Run, fun: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> tuple[Run, Any]:
        """Calls `fun(params, *args, **kwargs)`, compiled, on params that are up to date.

        It costs the rows that `fun` reads, or a pass over a table that it reads whole. The run is
        donated, and the arguments are as in `step`. As under `jax.jit`, each new `fun` is compiled,
        and what it closes over is fixed then. So define it once, and pass it whatever changes. If
        `fun` fails, even on the device, `recover` gives the run back whole.

        With `raw_ids`, it may be given any of the features. It finds their keys, and admits none.

        Returns:
            `(run, result)`. Training goes on as it would have, but for rounding.

        Raises:
            ValueError: If the run was donated already, or its `fit_error` is over 1e-3.
        """
        checks.check_run(run)
        checks.check_fit(run)
        self._check_features((args, kwargs), needs_all=False)
        arguments = check_arguments((args, kwargs), run)
        call = {"fun": _checks.function("fun", fun), "arguments": arguments}
        ready, is_in_place = self._resumed(run)
        with placing(self._placement(ready._params)):
            # The calls that consume the run compute no part of `fun`, not even its ids.
            choosers, listed = self._reads(ready, **call)
            if choosers:
                ready, _ = self._catch_up(run, ready, listed=choosers)
                _, listed = self._reads(ready, **call)
            jax.block_until_ready(listed)  # An error on the device would spread to the run.
            ready, _ = self._catch_up(run, ready, listed=listed)
            result = self._result(ready, **call, is_in_place=is_in_place)
        return noted(ready, self if run._notes.checked_by is self else None), result

    def recover(self, run: Run) -> Run:
        """The run to go on with, after an interrupt or an error in `step` or `evaluate`.

        That is `run` itself, if it is alive. If the trainer's last call consumed it, it is the run
        that the call made. Its `count` then says whether the batch was applied.

        Raises:
            ValueError: If the run was consumed by an earlier call, by a `jit` of your own, or by a
                step that then failed on the device.
        """
        checks.check_is_run(run)
        return donation.recover(run)

    def params(self, run: Run, averaged: bool = False, *, donate: bool = False) -> Params:
        """The params as dense optax would have them, or their average.

        It makes one pass over each table and its slots. An offloaded table stays on the host.

        Args:
            run: It is left as it is, and the result is in new arrays.
            averaged: Whether to give the average of the weights.
            donate: Whether to consume the run instead, and give its own arrays. Its slots are freed
                when you drop `run`. Until then, `recover` can give it back.

        Raises:
            ValueError: As `evaluate` does, or for `averaged` if the trainer has no `average`.
        """
        ready, donates = self._readable(run), _donates(donate, run)
        if _checks.flag("averaged", averaged) and self._decay is None:
            raise ValueError("this trainer keeps no average; make it with a decay: average=0.999")
        optimizer = self._optimizer(ready._params)
        if not (donates or optimizer.offloaded):
            return self._params(ready, bool(averaged), ready._notes.dense)
        if not (donates or averaged or optimizer.moving):
            return jax.tree.map(owning.copy, ready._params)
        now = self._now(run, ready, donates)
        return self._average(now, owning.placed_like) if averaged else now._params

    def unwrap(self, run: Run, *, donate: bool = False) -> tuple[Params, optax.OptState]:
        """`params(run)`, and the state of the optimizer that the trainer was given.

        With a stock optimizer, dense optax can go on from these. It donates and raises as `params`
        does.
        """
        now = self._now(run, self._readable(run), _donates(donate, run))
        return now._params, self._optimizer(now._params).own_state(now._opt_state)

    def vocabularies(self, run: Run) -> tuple[VocabularyState, ...]:
        """Copies of the run's vocabularies, which later steps leave alive.

        A table of raw ids means nothing without its vocabulary, so keep these with `params(run)`.
        """
        checks.check_run(run)
        if run._notes.checked_by is not self:
            resuming.check_order(run, self._raw_tables(run._params))
        return jax.tree.map(jnp.copy, run.vocabularies)

    def replace(
        self,
        run: Run,
        params: Params,
        opt_state: optax.OptState | None = None,
        *,
        vocabularies: Sequence[VocabularyState] | None = None,
        donate: bool = False,
    ) -> Run:
        """A run that goes on from other params: to edit or grow them, or to change a setting.

        It keeps the count, the state of stochastic rounding, the average and the gradients in an
        open window. In a table of raw ids, what it keeps follows its key to whichever row that now
        has. It makes a pass over each table and slot, and leaves the old run as it is.

        Args:
            run: The run so far.
            params: They have the structure and dtypes of the run's, and take its shardings. An
                array may have grown at the end of any axis. New values, and those of a key that the
                run lacks, start with new slots, and are their own average.
            opt_state: As in `init`. By default, the run's own is kept.
            vocabularies: As in `init`. With `raw_ids`, they are required.
            donate: Whether to consume the old run, `params` and `opt_state`, to reuse their memory.

        Raises:
            ValueError: As `init` and `params` do, or if part of the state cannot be kept. That is
                so for an array that shrank, unless `opt_state` is all the state that it has.
        """
        old = self._readable(run)
        if self._raw_ids and vocabularies is None:
            raise ValueError(
                "with raw_ids, replace must be told which keys the rows of params belong to, since "
                "rows change hands; pass vocabularies=trainer.vocabularies(run), taken at the same "
                "step as the params"
            )
        params = checks.check_params(params)
        given, donates = (params, opt_state), _donates(donate, run, params, opt_state)
        params = moving.edited(params, old._params)
        optimizer, tables = self._optimizer(params), self._raw_tables(params)
        own, moves = keyed.fitted(vocabularies or (), self._raw_ids, tables)
        params, own = moving.with_rows(params, moves), owning.moved_beside(own, params)
        old_moves = keyed.moves_between(old.vocabularies, own, tables)
        continuation = moving.Continuation(optimizer, params, opt_state, moves, old, old_moves)
        now = self._now(run, owning.own(old, given) if donates else old, donates)
        new = now._replace(vocabularies=own, _params=params, _opt_state=continuation.state(now))
        new = owning.own(new, () if donates else given)
        if donates:
            new, _ = self._take(run, new)
            owning.discard((given, now), but=new)
        self._placement(params)
        return noted(new, self if run._notes.checked_by is self and opt_state is None else None)

    def _now(self, held: Run, run: Run, donates: bool) -> Run:
        """The run with every row up to date: a copy, or else in the memory of the `held` run."""
        dense = held._notes.dense
        if donates:
            return self._settle(held, resuming.with_own_arrays(run), dense=dense)[0]
        if not self._optimizer(run._params).offloaded:
            return self._current(run, dense)
        if _checks.is_traced(run.count):
            raise ValueError(
                "an offloaded table cannot be copied under jit; make this call outside it"
            )
        copy = jax.tree.map(owning.copy, run)
        return self._settle(copy, copy, dense=dense)[0]

    def _placement(self, params: Params) -> Placement | None:
        """How the tables lie on an Auto mesh. Traced ones are taken to lie as the last ones did."""
        leaves = jax.tree.leaves(params)
        if not mesh.mesh_of(*leaves).auto_axes:
            return None
        if not any(map(_checks.is_traced, leaves)):
            is_table = jax.tree.leaves(self._optimizer(params).options.tables)
            self._last_placement = placement_of(itertools.compress(leaves, is_table))
        return self._last_placement

    def _check_features(self, arguments: PyTree, needs_all: bool) -> None:
        """Checks them ahead of `jit`, which would narrow raw ids, or refuse them in its words."""
        if not self._raw_ids:
            return
        leaves, treedef = jax.tree.flatten(arguments)
        kind = treedef, needs_all, *(getattr(x, "dtype", None) for x in leaves)
        if kind not in self._checked_features:
            Features(self._raw_ids, arguments, needs_all)
            self._checked_features.add(kind)

    def _readable(self, run: Run) -> Run:
        """The run, once it is known that its params can be brought up to date."""
        checks.check_run(run)
        checks.check_fit(run)
        return run if run._notes.checked_by is self else self._adopted(run)

    def _adopted(self, run: Run) -> Run:
        """A run that this trainer did not make, after the checks that reading it needs."""
        optimizer = self._optimizer(run._params)
        resuming.check_state(run, optimizer)
        resuming.check_order(run, self._raw_tables(run._params))
        return offloading.placed_run(resuming.with_windows(run, optimizer), optimizer)

    def _resumed(self, run: Run) -> tuple[Run, Flag]:
        """The run under this trainer's settings, and `resuming.is_in_place`."""
        if run._notes.checked_by is self:
            return run, True
        run = self._adopted(run)
        is_in_place = resuming.is_in_place(run, self._raw_ids, self._raw_tables(run._params))
        return resuming.with_own_arrays(resuming.with_min_counts(run, self._raw_ids)), is_in_place

    def _under_own_rates(self, run: Run, extra: dict[str, Any]) -> Run:
        """The run, or if its rings do not fit this optimizer's rates, a copy that is caught up."""
        optimizer = self._optimizer(run._params)
        if not optimizer.rates or seals.has_rates(run._opt_state, optimizer):
            return run
        if SCHEDULED in optimizer.rates:  # Each step looks ahead by itself.
            return run
        error = self._forecast(run, extra=extra)
        if _checks.is_traced(error) or not error > MAX_FIT_ERROR:
            return run
        run = self._now(run, run, donates=False)
        if (error := self._forecast(run, extra=extra)) > MAX_FIT_ERROR:
            raise ValueError(
                "at the rates that Adam now has, exact would follow its idle steps with a relative "
                f"error of {error:.1e}, and its limit is {MAX_FIT_ERROR}; lower b1 or raise b2. If "
                "the optimizer's state holds them, use run = optax.tree.set(run, b1=...)"
            )
        return run


def _sharding_of(run: Run) -> object:
    """It changes if a step has taken the run to the mesh of its batch."""
    return None if _checks.is_traced(run.count) else getattr(run.count, "sharding", None)


def _platform_of(run: Run) -> str:
    """Under a transformation, the run is taken to be where JAX puts new arrays."""
    is_placed = isinstance(run.count, jax.Array) and not _checks.is_traced(run.count)
    return next(iter(run.count.devices())).platform if is_placed else jax.default_backend()


def _donates(donate: bool, *arguments: PyTree) -> bool:
    """Under a transformation, only its caller can donate."""
    leaves = jnp.zeros(()), *jax.tree.leaves(arguments)
    return _checks.flag("donate", donate) and not any(
        isinstance(x, jax.core.Tracer) for x in leaves
    )
