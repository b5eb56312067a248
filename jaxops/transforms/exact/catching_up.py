"""`catch_up`: bringing the rows of `exact`'s tables up to date."""

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxops import _boxes, _checks
from jaxops._tree import FlatTree
from jaxops._types import Ids, Params, PyTree, Table
from jaxops.autodiff.differentiate import rewrite_loss
from jaxops.autodiff.loss import replace, trace_loss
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
from jaxops.transforms.exact_state import ExactState, Form, Ring
from jaxops.transforms.wrapping import find_states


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
        for i, x in _all_tables(params, opt_state)[2].items()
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


def moving_tables(params: Params, opt_state: optax.OptState) -> dict[int, Ring]:
    """The ring of each table that changes while its rows are idle.

    Here and below, a table goes by its position among the leaves of the params.
    """
    return {i: x.ring for i, x in _all_tables(params, opt_state)[2].items()}


def catch_up_listed(
    params: Params,
    opt_state: optax.OptState,
    listed: Mapping[int, Ids | None] | None = None,
    swept: Collection[int] = (),
) -> tuple[Params, optax.OptState]:
    """Catches up these rows of these tables. None stands for all rows, or for all tables.

    The `swept` tables also catch up the rows of their next sweep.
    """

    def change(tables: dict[int, _Table]) -> dict[int, _Table]:
        given = dict.fromkeys(tables) if listed is None else listed
        whole = [i for i in tables if i in given and given[i] is None]
        some = {
            i: _rows_to_catch_up(x, given.get(i), i in swept)
            for i, x in tables.items()
            if i not in whole and (i in given or i in swept)
        }
        with jax.named_scope(CATCH_UP):
            forms = tuple(tables[i].form for i in some)
            done = rows.catch_up_some(forms, list(some.values())) if some else []
            new = {i: _with(tables[i], *x) for i, x in zip(some, done, strict=True)}
            return new | {i: _run(rows.catch_up_all, tables[i]) for i in whole}

    return _changing_tables(params, opt_state, change)


def catch_up_if_owed(
    params: Params, opt_state: optax.OptState, tables: Collection[int]
) -> tuple[Params, optax.OptState]:
    """Catches up all rows of these tables, unless their rings show that no row is owed a step."""
    owes = {i: may_owe(x) for i, x in moving_tables(params, opt_state).items() if i in tables}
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

    def copy(tables: dict[int, _Table]) -> dict[int, _Table]:
        return {i: _run(rows.catch_up_copy, x) for i, x in tables.items() if i not in but}

    return _changing_tables(params, opt_state, copy)


def check_fit(fit_error: jax.Array, remedy: str, holder: str) -> None:
    """`remedy` says what to do about a change of rates, and `holder` names what has the state."""
    if not _checks.is_traced(fit_error) and (error := np.asarray(fit_error).max()) > MAX_FIT_ERROR:
        raise ValueError(
            f"exact followed Adam's idle steps with a relative error of up to {error:.1e}, so this "
            "may not be dense optax's run. Either b2 or eps changed while rows were owed steps, or "
            f"b1 came close to b2. To accept the error, go on with {holder} = optax.tree.set("
            f"{holder}, fit_error=jnp.float32(0)). To avoid it at such a change, {remedy}"
        )


class _Table(NamedTuple):
    """A table that changes while its rows are idle, and where its parts came from."""

    position: int
    """The table's position among the leaves of the params."""
    node: int
    """The position of the table's `ExactState` among the nodes of the optimizer's state."""
    number: int
    """The table's position among the rings of that `ExactState`."""
    form: Form
    ring: Ring
    arrays: list[Table]
    step: jax.Array


def _changing_tables(
    params: Params,
    opt_state: optax.OptState,
    change: Callable[[dict[int, _Table]], dict[int, _Table]],
) -> tuple[Params, optax.OptState]:
    """The params and the state, with the tables that `change` gives, of those of every `exact`."""
    flat, nodes, tables = _all_tables(params, opt_state)
    for i, table in change(tables).items():
        flat.leaves[i] = _boxes.boxer(flat.leaves[i])(table.arrays[0])
        nodes.leaves[table.node] = _written(nodes.leaves[table.node], table)
    return flat.unflatten(flat.leaves), nodes.unflatten(nodes.leaves)


def _all_tables(
    params: Params, opt_state: optax.OptState
) -> tuple[FlatTree, FlatTree, dict[int, _Table]]:
    """The leaves of the params, the nodes of the state, and the tables among them."""
    flat = FlatTree("params", params)
    check_links(opt_state, flat)
    nodes = FlatTree("opt_state", opt_state, is_leaf=lambda x: isinstance(x, ExactState))
    states = {i: x for i, x in enumerate(nodes.leaves) if isinstance(x, ExactState)}
    tables = (x for i, state in states.items() for x in _tables(i, state, flat))
    return flat, nodes, {x.position: x for x in tables}


def _tables(node: int, state: ExactState, flat: FlatTree) -> list[_Table]:
    slots, tables = jax.tree.leaves(state.inner_state), []
    for number, position in enumerate(locate(state, flat)):
        own = state.rings[number]
        form = saved_form(own, state.forms.value[number])
        name = f"params{flat.paths[position]}"
        table = flat.leaves[position]
        if not isinstance(table, jax.ShapeDtypeStruct):
            table = _checks.as_array(name, table)
        _checks.same_shape(
            f"the rows of {name}", table.shape[: form.row_axes], "the state", own.stamps.shape
        )
        if any(form.terms):
            arrays = [table, *(_boxes.unboxed(slots[i]) for i in form.slots)]
            tables.append(_Table(position, node, number, form, own, arrays, state.count))
    return tables


def _written(state: ExactState, table: _Table) -> ExactState:
    slots, treedef = jax.tree.flatten(state.inner_state)
    new = [
        _boxes.boxer(slots[i])(x) for i, x in zip(table.form.slots, table.arrays[1:], strict=True)
    ]
    return state._replace(
        inner_state=jax.tree.unflatten(treedef, replace(slots, table.form.slots, new)),
        rings=tuple(replace(state.rings, [table.number], [table.ring])),
    )


def _rows_to_catch_up(table: _Table, ids: Ids | None, with_sweep: bool) -> rows.Listed:
    # A replica that caught a row up sooner than the others would round it in another way.
    if ids is not None and (axes := mesh.axes_that_may_differ(ids)):
        ids = gather_batch(Batch.of_ids(ids), axes).ids
    if ids is None:
        ids = sweep(table.ring)
    elif with_sweep:
        ids = Batch.of_ids(ids).with_zero_rows(sweep(table.ring)).ids
    return rows.Listed(table.ring, table.arrays, (table.step, table.position), ids)


def _run(method: Callable[..., PyTree], table: _Table) -> _Table:
    return _with(table, *method(table.form, table.ring, table.arrays, (table.step, table.position)))


def _with(table: _Table, ring: Ring | jax.Array, new: dict[int, Table]) -> _Table:
    """The table with these arrays, and with a new ring or only new stamps."""
    ring = ring if isinstance(ring, Ring) else table.ring._replace(stamps=ring)
    return table._replace(ring=ring, arrays=replace(table.arrays, list(new), list(new.values())))
