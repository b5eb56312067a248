"""A stock optimizer's update, as a rule for the engine.

The rule's arguments are the user's own trees, with each table, its gradient and its slots replaced
by their touched rows. Its results are taken apart again, into rows for the engine to write, and
everything else:

    step = RowStep(inner, grads, state, params)
    rule = lambda touched: step.changes(inner.update(*step.arguments(touched).padded))
    updates, state = step.results(*update_rows(rule, step.jobs))
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import jax
import optax
from jax.tree_util import KeyPath, keystr

from jaxops import _boxes, _checks
from jaxops._tree import FlatTree
from jaxops._types import Aval, Leaf, Params, PyTree, Rows, Shape, Table
from jaxops.engine.rule import Change, Job, Touched, Updated
from jaxops.engine.update import padded_length
from jaxops.sparse.gradients import check_gradient
from jaxops.sparse.hints.jobs import job_for, update_from
from jaxops.sparse.row_sparse import RowSparse, is_sparse
from jaxops.transforms.analysis.padding import Padded
from jaxops.transforms.analysis.slots import TracedTable, find_slots, traced_tables
from jaxops.transforms.analysis.traces import Arguments
from jaxops.transforms.leafwise import PARAM
from jaxops.transforms.widened import stored


def flatten_gradients(grads: PyTree) -> FlatTree:
    return FlatTree("updates", grads, is_leaf=lambda x: x is None or is_sparse(x))


def check_arguments(grads: PyTree, params: Params) -> tuple[PyTree, Params]:
    """The gradients and the params, unboxed, with each gradient checked against its param."""
    grads, params = jax.tree.map(_boxes.unboxed, (grads, params), is_leaf=is_sparse)
    flat = flatten_gradients(grads)
    leaves = flat.leaves if params is None else flat.flatten("params", params)
    for path, grad, param in zip(flat.paths, flat.leaves, leaves, strict=True):
        if grad is not None and hasattr(param, "shape"):
            grad = check_gradient(f"updates{path}", grad, f"params{path}", param.shape, param.dtype)
            _checks.same_kind(f"updates{path}", grad.dtype, f"params{path}", param.dtype)
    return grads, params


class RowStep:
    """One update, with a job for each `RowSparse` gradient.

    A job's arrays are its table, under `PARAM`, and then its slots, under their paths in the state.

    Raises:
        MixesRows: If the state depends on a table's size other than by having its rows.
    """

    def __init__(
        self,
        inner: optax.GradientTransformation,
        grads: PyTree,
        state: optax.OptState,
        params: Params,
    ):
        flat = self.grads = flatten_gradients(grads)
        self.state, self._has_params = FlatTree("state", state), params is not None
        self._params = flat.leaves if params is None else flat.flatten("params", params)
        self.sparse: dict[int, RowSparse] = {
            i: x for i, x in enumerate(flat.leaves) if is_sparse(x)
        }
        self.tables = traced_tables(
            {i: (x.row_axes, padded_length(x.indices)) for i, x in self.sparse.items()}
        )
        self.owners = find_slots(inner.init, flat, self._params, self.tables)
        self.jobs = list(map(self._job, self.tables.values()))

    def _job(self, table: TracedTable) -> Job:
        param, name = self._params[table.position], f"updates{self.grads.paths[table.position]}"
        arrays = {PARAM: stored(param)} if self._has_params else {}
        id_shape = param.shape[: table.row_axes]
        for path, slot in zip(self.state.paths, self.state.leaves, strict=True):
            if self.owners.get(path) is table:
                _checks.same_shape(f"state{path}", slot.shape[: len(id_shape)], name, id_shape)
                id_shape, arrays[path] = slot.shape[: len(id_shape)], slot
        return job_for(self.sparse[table.position], id_shape, arrays, arrays.get(PARAM))

    def arguments(self, touched: Sequence[Touched]) -> Arguments:
        """What the optimizer is given, for these rows of each job."""
        tables, seen = self.tables, dict(zip(self.tables, touched, strict=True))
        sums = {i: seen[i].grad.astype(grad.dtype) for i, grad in self.sparse.items()}

        def trees(convert: Callable[[Rows, TracedTable], Leaf]) -> tuple[PyTree, ...]:
            def grad(i: int, leaf: Leaf) -> Leaf:
                return convert(sums[i], tables[i]) if i in tables else leaf

            def rows(table: TracedTable | None, name: str, leaf: Leaf) -> Leaf:
                if table is None:
                    return leaf
                return convert(seen[table.position].rows[name].astype(leaf.dtype), table)

            slots = zip(self.state.paths, self.state.leaves, strict=True)
            params = (rows(tables.get(i), PARAM, leaf) for i, leaf in enumerate(self._params))
            return (
                self.grads.unflatten(itertools.starmap(grad, enumerate(self.grads.leaves))),
                self.state.unflatten(rows(self.owners.get(path), path, x) for path, x in slots),
                self.grads.unflatten(params) if self._has_params else None,
            )

        def types(sizes: Mapping[int, Shape]) -> tuple[PyTree, ...]:
            return trees(lambda x, table: _type(x, sizes[table.growth]))

        # If the table's size is unknown, the batch's rows stand in for the whole table.
        whole = {
            t.growth: cast(Shape, job.id_shape) if all(job.id_shape) else t.with_rows(t.length)
            for t, job in zip(tables.values(), self.jobs, strict=True)
        }
        padded = {t.growth: Padded(t.length, seen[i].is_real) for i, t in tables.items()}
        return Arguments(trees(lambda x, table: x), types, padded, whole)

    def changes(self, result: tuple[PyTree, optax.OptState]) -> tuple[list[Change], PyTree]:
        """What the optimizer returned, as a change for each job, and the rest."""
        updates = self.grads.flatten("inner's updates", result[0])
        changes = {i: Change({}, updates[i]) for i in self.tables}

        def set_aside(keys: KeyPath, x: Leaf) -> Leaf:
            if (path := keystr(keys)) not in self.owners:
                return x
            changes[self.owners[path].position].rows[path] = x
            return 0  # A placeholder, until the engine has written the slot.

        state = jax.tree.map_with_path(set_aside, result[1])
        dense_updates = [None if i in self.tables else x for i, x in enumerate(updates)]
        return list(changes.values()), (dense_updates, state)

    def results(self, done: Sequence[Updated], rest: PyTree) -> tuple[PyTree, optax.OptState]:
        """The updates and the new state, from the engine's results and the rest of `changes`."""
        updates, state = rest
        written: dict[str, Table] = {}
        for (i, grad), job, updated in zip(self.sparse.items(), self.jobs, done, strict=True):
            assert updated.update is not None
            updates[i] = update_from(updated, job, grad, updated.update.dtype)
            written |= updated.tables
        state = jax.tree.map_with_path(lambda keys, x: written.get(keystr(keys), x), state)
        return self.grads.unflatten(updates), state


def _type(x: Rows, id_shape: Shape) -> Aval:
    return jax.typeof(x).update(shape=(*id_shape, *x.shape[len(id_shape) :]))
