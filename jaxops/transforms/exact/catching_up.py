"""`catch_up`: bringing the rows of `exact`'s tables up to date."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxops import _boxes, _checks
from jaxops._tree import FlatTree
from jaxops._types import Ids, Params, PyTree, Table
from jaxops.autodiff.loss import replace
from jaxops.autodiff.rows_read import DependentIds, Reads
from jaxops.jaxpr.provenance import CATCH_UP
from jaxops.rows.batch import Batch
from jaxops.sharding import mesh
from jaxops.sparse.collectives import gather_batch
from jaxops.transforms.exact import rows
from jaxops.transforms.exact.links import check_links, locate
from jaxops.transforms.exact.quotient import MAX_FIT_ERROR
from jaxops.transforms.exact.ring import saved_form
from jaxops.transforms.exact_state import ExactState, Form, Ring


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
        ValueError: If the state holds no `exact`, a wrapper or another link acts on its tables, or
            an id depends on rows that `fun` looks up. Outside `jit`, also if the state's
            `fit_error` is over 1e-3.
        TypeError: If there are `args` or `kwargs` but no `fun`.

    Warns:
        UserWarning: If `fun` reads a table densely, so that all of it has to be caught up.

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
    nodes = FlatTree("opt_state", opt_state, is_leaf=lambda x: isinstance(x, ExactState))
    states = {i: x for i, x in enumerate(nodes.leaves) if isinstance(x, ExactState)}
    if not states:
        raise ValueError(
            "opt_state holds no state of jaxops.exact, so it has no rows to catch up; call "
            "catch_up(params, opt_state), with an optimizer from jaxops.exact(inner, tables), and "
            "restore a checkpoint into the structure of tx.init(params)"
        )
    flat = FlatTree("params", params)
    check_links(opt_state, flat)
    for state in states.values():
        _check_fit(state.fit_error)
    tables = [table for i, state in states.items() for table in _tables(i, state, flat)]
    tables = (
        [_catch_up_whole(x) for x in tables]
        if fun is None
        else _catch_up_read(tables, flat, lambda p: fun(p, *args, **kwargs))
    )
    for table in tables:
        flat.leaves[table.position] = _boxes.boxer(flat.leaves[table.position])(table.arrays[0])
        nodes.leaves[table.node] = _written(nodes.leaves[table.node], table)
    return flat.unflatten(flat.leaves), nodes.unflatten(nodes.leaves)


def _check_fit(fit_error: jax.Array) -> None:
    if not _checks.is_traced(fit_error) and (error := np.asarray(fit_error).max()) > MAX_FIT_ERROR:
        raise ValueError(
            f"exact followed Adam's idle steps with a relative error of up to {error:.1e}, so this "
            "is not dense optax's run. Either b1 came close to b2, or eps changed while rows were "
            "owed steps: call catch_up for all rows just before such a change. To go on from this "
            "state all the same, use optax.tree.set(opt_state, fit_error=jnp.float32(0))"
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


def _catch_up_read(
    tables: list[_Table], flat: FlatTree, fun: Callable[[Params], PyTree]
) -> list[_Table]:
    positions = [table.position for table in tables]

    def on_tables(*arrays: Table) -> PyTree:
        boxed = [_boxes.boxer(flat.leaves[i])(x) for i, x in zip(positions, arrays, strict=True)]
        return fun(flat.unflatten(replace(flat.leaves, positions, boxed)))

    if not tables:
        return []
    reads = Reads(
        on_tables, [jnp.asarray(x.arrays[0]) for x in tables], [x.form.row_axes for x in tables]
    )
    for i, use in reads.dense.items():
        warnings.warn(
            f"fun reads all of params{tables[i].form.path}, in {use}, so catch_up has to make a "
            "pass over that table; look up only the rows that it needs, or call catch_up with no "
            "fun",
            stacklevel=3,
        )
    tables = [_catch_up_whole(x) if i in reads.dense else x for i, x in enumerate(tables)]
    try:
        ids = reads.ids([jnp.asarray(x.arrays[0]) for x in tables])
    except DependentIds as error:
        path = tables[error.position].form.path
        raise ValueError(
            f"the ids that fun looks up depend on rows of params{path}, which may be out of date, "
            "so catch_up cannot know them. Catch up the rows that choose the ids first, with a "
            "function that reads just those; then compute the ids outside the loss, and pass them "
            "to it"
        ) from None
    return [_catch_up_some(x, ids[i]) if i in ids else x for i, x in enumerate(tables)]


def _catch_up_some(table: _Table, ids: Ids) -> _Table:
    # A replica that caught a row up sooner than the others would round it in another way.
    if axes := mesh.axes_that_may_differ(ids):
        ids = gather_batch(Batch.of_ids(ids), axes).ids
    stamps, new = _run(rows.catch_up_some, table, ids)
    return _with(table, table.ring._replace(stamps=stamps), new)


def _catch_up_whole(table: _Table) -> _Table:
    return _with(table, *_run(rows.catch_up_all, table))


def _run(method: Callable[..., PyTree], table: _Table, *args: jax.Array) -> PyTree:
    with jax.named_scope(CATCH_UP):
        return method(table.form, table.ring, table.arrays, (table.step, table.position), *args)


def _with(table: _Table, ring: Ring, new: dict[int, Table]) -> _Table:
    return table._replace(ring=ring, arrays=replace(table.arrays, list(new), list(new.values())))
