"""`catch_up`: bringing the rows of `exact`'s tables up to date."""

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxops import _boxes, _checks
from jaxops._tree import FlatTree, map_records
from jaxops._types import Ids, Params
from jaxops.autodiff.differentiate import rewrite_loss
from jaxops.autodiff.loss import trace_loss
from jaxops.autodiff.rows_read import Reads
from jaxops.autodiff.views import View
from jaxops.jaxpr.provenance import CATCH_UP
from jaxops.lowering.loops import run_if
from jaxops.rows.batch import Batch
from jaxops.sharding import mesh
from jaxops.sharding.split import split_of
from jaxops.sparse.collectives import gather_batch
from jaxops.transforms.exact import rows
from jaxops.transforms.exact.links import check_links, locate
from jaxops.transforms.exact.quotient import MAX_FIT_ERROR
from jaxops.transforms.exact.ring import may_owe, saved_form, sweep
from jaxops.transforms.exact.rows import Behind
from jaxops.transforms.exact_state import ExactState, Ring
from jaxops.transforms.wrapping import find_states

_Tables: TypeAlias = dict[int, Behind]


def catch_up(
    params: Params,
    opt_state: optax.OptState,
    fun: Callable[..., Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Params, optax.OptState]:
    """Gives rows of `exact`'s tables the steps that they have missed.

    Begin each training step with it, so that the gradient is taken where a dense run would take it.
    Call it with no `fun` before you evaluate or export the params, save them without the state,
    edit them or grow a table. Keep both of its results, or neither. Calling it more often than
    needed changes the run only by rounding, which for a 16-bit table is stochastic.

    Args:
        params: Those that the optimizer is given.
        opt_state: A state that holds one or more `exact`. Around those may be chains, masks,
            partitions, `inject_hyperparams`, `accumulate_gradients` and `stochastic_rounding`.
        fun: Usually the loss. The rows that `fun(params, *args, **kwargs)` reads are brought up to
            date, whether or not they get a gradient. It is traced, and only its ids are computed.
            Under `pmap` or `shard_map`, each device takes the ids of all, so replicas stay equal.
            With None, all rows are brought up to date, at the cost of a pass over each table.
        *args: The other arguments of `fun`.
        **kwargs: Its keyword arguments.

    Returns:
        `(params, opt_state)`.

    Raises:
        ValueError: If the state holds no `exact`, or a wrapper or another link acts on its tables.
            Outside `jit`, also if the state's `fit_error` is over 1e-3.
        TypeError: If there are `args` or `kwargs` but no `fun`.

    Warns:
        UserWarning: If all of a table has to be caught up, because `fun` reads it densely, picks
            ids by its rows, or has a side effect such as a write to a `jax.Ref`.

    Examples:
        >>> tx = jaxops.exact(optax.add_decayed_weights(-0.5), tables=True)
        >>> params = jnp.ones(1000)
        >>> grads = jaxops.RowSparse([7], [0.0], (1000,))
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> params = optax.apply_updates(params, updates)
        >>> params, state = jaxops.catch_up(params, state, lambda table, i: table[i], 500)
        >>> print(params[500], params[501])
        0.5 1.0
    """
    if not (callable(fun) or (fun is None and not args and not kwargs)):
        raise TypeError(
            f"fun must be callable, but is a {type(fun).__name__}; call catch_up(params, "
            "opt_state, loss_fn, *args) for the rows that the loss reads, or catch_up(params, "
            "opt_state) for all"
        )
    states = find_states(opt_state, ExactState).values()
    if not states:
        raise ValueError(
            "opt_state holds no state of jaxops.exact, so it has no rows to catch up; call "
            "catch_up(params, opt_state), with an optimizer from jaxops.exact(inner, tables), and "
            "restore a checkpoint into the structure of tx.init(params)"
        )
    for state in states:
        check_fit(state.fit_error, "call catch_up for all rows just before it", "opt_state")
    if fun is None:
        return catch_up_listed(params, opt_state)
    views = {
        i: View(x.arrays[0].shape, k, i, split=split_of(x.arrays[0], k), lists_every_read=True)
        for i, x in moving_tables(params, opt_state).items()
        for k in [x.form.row_axes]
    }
    if not views:
        return params, opt_state
    traced = trace_loss(lambda params: (0.0, fun(params, *args, **kwargs)), params, views, [])
    reads = Reads(rewrite_loss(traced), params, ())
    for reason in reads.whole.values():
        warnings.warn(
            f"fun {reason}, so catch_up has to make a pass over that table; have fun look up only "
            "ids that it is given or computes without side effects, or call catch_up with no fun",
            stacklevel=2,
        )
    params, opt_state = catch_up_listed(params, opt_state, dict.fromkeys(reads.whole))
    return catch_up_listed(params, opt_state, reads.ids(params, ()))


def moving_tables(params: Params, opt_state: optax.OptState) -> _Tables:
    """The tables that change while their rows are idle.

    Here and below, a table goes by its position among the leaves of the params.
    """
    flat = FlatTree("params", params)
    check_links(opt_state, flat)
    states = find_states(opt_state, ExactState).values()
    return {i: x for state in states for i, x in _tables(state, flat).items()}


def catch_up_listed(
    params: Params,
    opt_state: optax.OptState,
    listed: Mapping[int, Ids | None] | None = None,
    swept: Collection[int] = (),
) -> tuple[Params, optax.OptState]:
    """Catches up these rows of these tables. None stands for all rows, or for all tables.

    The `swept` tables also catch up the rows of their next sweep.
    """
    tables = moving_tables(params, opt_state)
    given = dict.fromkeys(tables) if listed is None else listed
    whole = {i: x for i, x in tables.items() if i in given and given[i] is None}
    some = {i: x for i, x in tables.items() if i not in whole and (i in given or i in swept)}
    ids = [_rows_to_catch_up(x.ring, given.get(i), i in swept) for i, x in some.items()]
    with jax.named_scope(CATCH_UP):
        done = rows.catch_up_some(list(some.values()), ids) if some else []
        new = {i: some[i].having(x) for i, x in zip(some, done, strict=True)}
        new |= {i: x.having(rows.catch_up_all(x)).restarted() for i, x in whole.items()}
    return _with_tables(params, opt_state, new)


def catch_up_if_owed(
    params: Params, opt_state: optax.OptState, tables: Collection[int]
) -> tuple[Params, optax.OptState]:
    """Catches up all rows of these tables, unless their rings show that no row is owed a step."""
    owes = {i: may_owe(x.ring) for i, x in moving_tables(params, opt_state).items() if i in tables}
    if not any(map(_checks.is_traced, owes.values())):
        return catch_up_listed(params, opt_state, {i: None for i, x in owes.items() if x})
    return run_if(
        jnp.any(jnp.array(list(owes.values()))),
        lambda old: catch_up_listed(old[0], old[1], dict.fromkeys(owes)),
        (params, opt_state),
    )


def caught_up_copy(
    params: Params, opt_state: optax.OptState, but: Collection[int] = ()
) -> tuple[Params, optax.OptState]:
    """Catches up all rows, for a caller that keeps the old arrays and may want only some new ones.

    Each new array is computed straight from the old ones, so one that goes unused is never made.
    """
    tables = {i: x for i, x in moving_tables(params, opt_state).items() if i not in but}
    new = {i: x.having(rows.catch_up_copy(x)).restarted() for i, x in tables.items()}
    return _with_tables(params, opt_state, new)


def check_fit(fit_error: jax.Array, remedy: str, holder: str) -> None:
    """`remedy` says what to do about a change of rates, and `holder` names what has the state."""
    if not _checks.is_traced(fit_error) and (error := np.asarray(fit_error).max()) > MAX_FIT_ERROR:
        raise ValueError(
            f"exact followed Adam's idle steps with a relative error of up to {error:.1e}, so this "
            "may not be dense optax's run. Either b2 or eps changed while rows were owed steps, or "
            f"b1 came close to b2. To accept the error, go on with {holder} = optax.tree.set("
            f"{holder}, fit_error=jnp.float32(0)). To avoid it at such a change, {remedy}"
        )


def _tables(state: ExactState, flat: FlatTree) -> _Tables:
    slots, tables = jax.tree.leaves(state.inner_state), {}
    for i, own, form in zip(locate(state, flat), state.rings, state.forms.value, strict=True):
        form, name, table = saved_form(own, form), f"params{flat.paths[i]}", flat.leaves[i]
        if not isinstance(table, jax.ShapeDtypeStruct):
            table = _checks.as_array(name, table)
        _checks.same_shape(
            f"the rows of {name}", table.shape[: form.row_axes], "the state", own.stamps.shape
        )
        if any(form.terms):
            arrays = [table, *(_boxes.unboxed(slots[k]) for k in form.slots)]
            tables[i] = Behind(form, own, arrays, (state.count, i))
    return tables


def _with_tables(
    params: Params, opt_state: optax.OptState, new: _Tables
) -> tuple[Params, optax.OptState]:
    """The params and the state, with the arrays and the rings of these tables."""
    flat = FlatTree("params", params)

    def written(state: ExactState) -> ExactState:
        (slots, treedef), rings = jax.tree.flatten(state.inner_state), list(state.rings)
        for number, i in enumerate(locate(state, flat)):
            if x := new.get(i):
                flat.leaves[i], rings[number] = _boxes.boxer(flat.leaves[i])(x.arrays[0]), x.ring
                for k, slot in zip(x.form.slots, x.arrays[1:], strict=True):
                    slots[k] = _boxes.boxer(slots[k])(slot)
        return state._replace(inner_state=jax.tree.unflatten(treedef, slots), rings=tuple(rings))

    opt_state = map_records(written, ExactState, opt_state)
    return flat.unflatten(flat.leaves), opt_state


def _rows_to_catch_up(ring: Ring, ids: Ids | None, with_sweep: bool) -> Ids:
    if ids is None:
        return sweep(ring)
    # A replica that caught a row up sooner than the others would round it in another way.
    if axes := mesh.axes_that_may_differ(ids):
        ids = gather_batch(Batch.of_ids(ids), axes).ids
    return Batch.of_ids(ids).with_zero_rows(sweep(ring)).ids if with_sweep else ids
