"""`catch_up`: bringing the rows of `exact`'s tables up to date."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxops import _boxes, _checks
from jaxops._tree import FlatTree
from jaxops._types import Ids, Params, PyTree, Table
from jaxops.autodiff.loss import replace
from jaxops.autodiff.rows_read import Reads
from jaxops.jaxpr.provenance import CATCH_UP
from jaxops.rows.batch import Batch
from jaxops.sharding import mesh
from jaxops.sparse.collectives import gather_batch
from jaxops.transforms.exact import rows
from jaxops.transforms.exact.links import check_links, locate
from jaxops.transforms.exact.quotient import MAX_FIT_ERROR
from jaxops.transforms.exact.ring import saved_form, sweep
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

    def warn(reason: str) -> None:
        warnings.warn(
            f"fun {reason}, so catch_up has to make a pass over that table; have fun look up only "
            "ids that it is given or computes without side effects, or call catch_up with no fun",
            stacklevel=6,
        )

    return catch_up_read(params, opt_state, lambda params: fun(params, *args, **kwargs), warn)


def catch_up_read(
    params: Params,
    opt_state: optax.OptState,
    fun: Callable[[Params], PyTree],
    on_whole_table: Callable[[str], None],
    with_sweep: bool = False,
) -> tuple[Params, optax.OptState]:
    """Catches up the rows that `fun(params)` reads, and `with_sweep`, those of the next sweep.

    For each table that takes a whole pass, `on_whole_table` is told what `fun` does to need that.
    """

    def change(tables: list[_Table]) -> list[_Table]:
        reads = _reads(tables, params, fun)
        for i, reason in reads.whole.items():
            on_whole_table(reason)
            tables[i] = _catch_up_whole(tables[i])
        ids = reads.ids([jnp.asarray(x.arrays[0]) for x in tables])
        return _catch_up_some(
            tables,
            [
                None if i in reads.whole else _rows_to_catch_up(x, ids.get(i), with_sweep)
                for i, x in enumerate(tables)
            ],
        )

    return _changing_tables(params, opt_state, change)


def rows_read(
    params: Params, opt_state: optax.OptState, fun: Callable[[Params], PyTree]
) -> tuple[dict[int, None], dict[int, Ids | None]]:
    """The first half of `catch_up_read`, which writes nothing. `catch_up_listed` is the second.

    It gives two lists for that function. The first has the tables whose rows choose ids. The second
    has all that `fun` reads, and is right only if the tables of the first are up to date.
    """
    _, _, tables = _all_tables(params, opt_state)
    if not tables:
        return {}, {}
    reads = _reads(tables, params, fun)
    listed: dict[int, Ids | None] = dict.fromkeys(reads.whole)
    for i, own in reads.ids([jnp.asarray(x.arrays[0]) for x in tables]).items():
        # A pass takes little memory, whereas a row for each of very many ids may not fit.
        is_long = isinstance(own.size, int) and own.size >= tables[i].ring.stamps.size
        listed[i] = None if is_long else _rows_to_catch_up(tables[i], own, with_sweep=False)
    return dict.fromkeys(reads.choosers), listed


def catch_up_listed(
    params: Params, opt_state: optax.OptState, listed: Mapping[int, Ids | None] | None = None
) -> tuple[Params, optax.OptState]:
    """Catches up these rows of these tables. None stands for all rows, or for all tables."""

    def change(tables: list[_Table]) -> list[_Table]:
        ids = dict.fromkeys(range(len(tables))) if listed is None else listed
        for i in (i for i, own in ids.items() if own is None):
            tables[i] = _catch_up_whole(tables[i])
        return _catch_up_some(tables, list(map(ids.get, range(len(tables)))))

    return _changing_tables(params, opt_state, change)


def caught_up_copy(params: Params, opt_state: optax.OptState) -> tuple[Params, optax.OptState]:
    """Catches up all rows, for a caller that keeps the old arrays and may want only some new ones.

    Each new array is computed straight from the old ones, so one that goes unused is never made.
    """

    def copy(table: _Table) -> _Table:
        return _with(table, *_run(rows.catch_up_copy, table))

    return _changing_tables(params, opt_state, lambda tables: list(map(copy, tables)))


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
    params: Params, opt_state: optax.OptState, change: Callable[[list[_Table]], list[_Table]]
) -> tuple[Params, optax.OptState]:
    """The params and the state, after `change` of the tables of every `exact` in the state."""
    flat, nodes, tables = _all_tables(params, opt_state)
    for table in tables and change(tables):
        flat.leaves[table.position] = _boxes.boxer(flat.leaves[table.position])(table.arrays[0])
        nodes.leaves[table.node] = _written(nodes.leaves[table.node], table)
    return flat.unflatten(flat.leaves), nodes.unflatten(nodes.leaves)


def _all_tables(
    params: Params, opt_state: optax.OptState
) -> tuple[FlatTree, FlatTree, list[_Table]]:
    """The leaves of the params, the nodes of the state, and the tables among them."""
    flat = FlatTree("params", params)
    check_links(opt_state, flat)
    nodes = FlatTree("opt_state", opt_state, is_leaf=lambda x: isinstance(x, ExactState))
    states = {i: x for i, x in enumerate(nodes.leaves) if isinstance(x, ExactState)}
    return flat, nodes, [x for i, state in states.items() for x in _tables(i, state, flat)]


def _tables(node: int, state: ExactState, flat: FlatTree) -> list[_Table]:
    slots, tables = jax.tree.leaves(state.inner_state), []
    for number, position in enumerate(locate(state, flat)):
        own = state.rings[number]
        form = saved_form(own, state.forms.value[number])
        name = f"params{flat.paths[position]}"
        table = _checks.as_array(name, flat.leaves[position])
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


def _reads(tables: list[_Table], params: Params, fun: Callable[[Params], PyTree]) -> Reads:
    flat, positions = FlatTree("params", params), [table.position for table in tables]

    def on_tables(*arrays: Table) -> PyTree:
        boxed = [_boxes.boxer(flat.leaves[i])(x) for i, x in zip(positions, arrays, strict=True)]
        return fun(flat.unflatten(replace(flat.leaves, positions, boxed)))

    return Reads(
        on_tables,
        [jnp.asarray(x.arrays[0]) for x in tables],
        [x.form.row_axes for x in tables],
        [f"params{x.form.path}" for x in tables],
    )


def _rows_to_catch_up(table: _Table, ids: Ids | None, with_sweep: bool) -> Ids | None:
    # A replica that caught a row up sooner than the others would round it in another way.
    if ids is not None and (axes := mesh.axes_that_may_differ(ids)):
        ids = gather_batch(Batch.of_ids(ids), axes).ids
    if with_sweep:
        swept = sweep(table.ring)
        ids = swept if ids is None else Batch.of_ids(ids).with_zero_rows(swept).ids
    return ids


def _catch_up_some(tables: list[_Table], ids: list[Ids | None]) -> list[_Table]:
    listed = {
        i: rows.Listed(table.ring, table.arrays, (table.step, table.position), own)
        for i, (table, own) in enumerate(zip(tables, ids, strict=True))
        if own is not None
    }
    if not listed:
        return tables
    with jax.named_scope(CATCH_UP):
        done = rows.catch_up_some(tuple(tables[i].form for i in listed), list(listed.values()))
    new = [
        _with(tables[i], tables[i].ring._replace(stamps=stamps), arrays)
        for i, (stamps, arrays) in zip(listed, done, strict=True)
    ]
    return replace(tables, list(listed), new)


def _catch_up_whole(table: _Table) -> _Table:
    return _with(table, *_run(rows.catch_up_all, table))


def _run(method: Callable[..., PyTree], table: _Table) -> PyTree:
    with jax.named_scope(CATCH_UP):
        return method(table.form, table.ring, table.arrays, (table.step, table.position))


def _with(table: _Table, ring: Ring, new: dict[int, Table]) -> _Table:
    return table._replace(ring=ring, arrays=replace(table.arrays, list(new), list(new.values())))
