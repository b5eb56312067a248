"""Any optax optimizer on just the rows that a gradient lists.

The optimizer's whole `update` becomes one rule for the engine. Its arguments are the user's own
trees, with each table, its gradient and its slots replaced by their touched rows. Its results are
taken apart again, into rows for the engine to write, and everything else.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from jax.tree_util import KeyPath, keystr

from jaxops import _boxes, _checks
from jaxops._tree import FlatTree
from jaxops._types import Aval, Leaf, Params, PyTree, Rows, Shape, Table
from jaxops.engine.update import Change, Job, Touched, update_rows
from jaxops.sparse.row_sparse import batch_of, check_gradient, from_batch, is_sparse
from jaxops.transforms.accumulate_gradients import AccumulateGradientsState
from jaxops.transforms.lazy.integers import ignoring_integers
from jaxops.transforms.lazy.padding import Padded
from jaxops.transforms.lazy.row_axes import MixesRows
from jaxops.transforms.lazy.row_state import SparseLeaf, find_owners
from jaxops.transforms.lazy.some_rows import Arguments, update_some_rows
from jaxops.transforms.stochastic_rounding import rounds_stochastically
from jaxops.transforms.widened import stored
from jaxops.transforms.wrapping import check_transformation, jit_with_extra_args

_PARAM = "param"  # Slots are keyed by their paths, which start with a dot or a bracket.
_ROUND_OUTSIDE = (
    "stochastic_rounding needs the ids of the rows; use "
    "jaxops.stochastic_rounding(jaxops.lazy(...)) instead"
)
_NEED_WHOLE_PARAMS = (
    optax.LookaheadState,
    optax.ScaleByBacktrackingLinesearchState,
    optax.ScaleByZoomLinesearchState,
)


def lazy(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs a stock optimizer, or a chain of them, on the touched rows of each table.

    For a `RowSparse` gradient, repeated ids are summed, and `inner` sees only the listed rows of
    the gradient, the params and its state. Dense leaves pass through whole, in the same call, so a
    global norm covers both. Other rows keep their values and state: they get no momentum step and
    no weight decay. Step counts are shared by all rows, as in PyTorch's `SparseAdam`.

    Args:
        inner: Any transformation whose state for a table is either kept row by row or does not
            depend on the row count.

    Returns:
        A transformation with exactly the state of `inner`, so a dense run's checkpoint loads.

    Raises:
        ValueError: From `update`, if `inner` cannot run on a subset of rows. That is so if it
            depends on a table's size (adafactor) or on a row's position, if it combines rows other
            than by a reduction, if it needs the whole params (line searches, lookahead), or if it
            resets a row's state every few steps (SAM, and any accumulation: use
            `accumulate_gradients` around `lazy`).

    Warns:
        UserWarning: If `inner` keeps an average of the weights, which would stall for rows that
            rest, or if rows pass through a call that cannot be looked into, such as a callback.

    Examples:
        >>> tx = jaxops.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)))
        >>> params = jnp.ones(3)
        >>> grads = jaxops.RowSparse([1], [5.0], (3,))
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> print(*(f"{x:.3f}" for x in optax.apply_updates(params, updates)))
        1.000 0.900 1.000
    """
    inner = check_transformation(inner)

    @jit_with_extra_args
    def step(
        grads: PyTree, state: optax.OptState, params: Params, /, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        def update(grads: PyTree, state: optax.OptState, params: Params) -> PyTree:
            if not any(map(is_sparse, jax.tree.leaves(grads, is_sparse))):
                return inner.update(grads, state, params, **extra_args)
            try:
                return _step_on_rows(inner, grads, state, params, extra_args)
            except MixesRows as reason:
                if rounds_stochastically(state):
                    raise ValueError(_ROUND_OUTSIDE) from None
                raise _refusal(f"it {reason}") from reason.__cause__

        return ignoring_integers(inner.init, update, _flatten(grads), state, params)

    def update(
        updates: PyTree, state: optax.OptState, params: Params = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        updates, params = jax.tree.map(_boxes.unboxed, (updates, params), is_leaf=is_sparse)
        flat = _flatten(updates)
        if any(map(is_sparse, flat.leaves)):
            _refuse_whole_params(state)
        leaves = flat.leaves if params is None else flat.flatten("params", params)
        for path, grad, param in zip(flat.paths, flat.leaves, leaves, strict=True):
            if grad is not None and hasattr(param, "shape"):
                grad = check_gradient(
                    f"updates{path}", grad, f"params{path}", param.shape, param.dtype
                )
                _checks.same_kind(f"updates{path}", grad.dtype, f"params{path}", param.dtype)
        return step(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _flatten(grads: PyTree) -> FlatTree:
    return FlatTree("updates", grads, is_leaf=lambda x: x is None or is_sparse(x))


def _step_on_rows(
    inner: optax.GradientTransformationExtraArgs,
    grads: PyTree,
    state: optax.OptState,
    params: Params,
    extra_args: dict[str, Any],
) -> tuple[PyTree, optax.OptState]:
    flat, slots = _flatten(grads), FlatTree("state", state)
    leaves = flat.leaves if params is None else flat.flatten("params", params)
    positions = [i for i, grad in enumerate(flat.leaves) if is_sparse(grad)]
    tables = {i: SparseLeaf(i, factor, flat.leaves[i]) for factor, i in enumerate(positions, 2)}
    owners = find_owners(inner, flat, leaves, tables)
    _refuse_accumulators(state, owners)
    old_slots = dict(zip(slots.paths, slots.leaves, strict=True))
    arrays: dict[int, dict[str, Table]] = {
        i: {} if params is None else {_PARAM: stored(leaves[i])} for i in tables
    }
    id_shapes = {i: leaves[i].shape[: table.grad.row_axes] for i, table in tables.items()}
    for path, slot in old_slots.items():
        if path in owners:
            i = owners[path].position
            name = f"updates{flat.paths[i]}"
            own = slot.shape[: len(id_shapes[i])]
            _checks.same_shape(f"state{path}", own, name, id_shapes[i])
            id_shapes[i], arrays[i][path] = own, slot

    def rule(touched: list[Touched]) -> tuple[list[Change], PyTree]:
        seen = dict(zip(tables, touched, strict=True))
        sums = {i: seen[i].grad.astype(table.grad.dtype) for i, table in tables.items()}

        def arguments(convert: Callable[[Rows, SparseLeaf], Leaf]) -> tuple[PyTree, ...]:
            def grad(i: int, leaf: Leaf) -> Leaf:
                return convert(sums[i], tables[i]) if i in tables else leaf

            def rows(table: SparseLeaf | None, name: str, leaf: Leaf) -> Leaf:
                if table is None:
                    return leaf
                return convert(seen[table.position].rows[name].astype(leaf.dtype), table)

            own_params = (rows(tables.get(i), _PARAM, leaf) for i, leaf in enumerate(leaves))
            return (
                flat.unflatten(itertools.starmap(grad, enumerate(flat.leaves))),
                slots.unflatten(rows(owners.get(path), path, x) for path, x in old_slots.items()),
                None if params is None else flat.unflatten(own_params),
            )

        def types(sizes: Mapping[int, Shape]) -> tuple[PyTree, ...]:
            return arguments(lambda x, table: _type(x, sizes[table.factor]))

        # If the table's size is unknown, the batch's rows stand in for the whole table.
        whole = {
            t.factor: id_shapes[i] if all(id_shapes[i]) else t.with_rows(t.length)
            for i, t in tables.items()
        }
        updates, new_state = update_some_rows(
            lambda *args: inner.update(*args, **extra_args),
            Arguments(arguments(lambda x, table: x), types),
            {t.factor: Padded(t.length, seen[i].is_real) for i, t in tables.items()},
            whole,
        )
        updates = flat.flatten("inner's updates", updates)
        changes = {i: Change({}, updates[i]) for i in tables}

        def set_aside(keys: KeyPath, x: Leaf) -> Leaf:
            if (path := keystr(keys)) not in owners:
                return x
            changes[owners[path].position].rows[path] = x
            return 0  # This holds the slot's place in the tree, until the engine has written it.

        new_state = jax.tree.map_with_path(set_aside, new_state)
        dense_updates = [None if i in tables else x for i, x in enumerate(updates)]
        return list(changes.values()), (dense_updates, new_state)

    jobs = [Job(batch_of(t.grad), id_shapes[i], arrays[i]) for i, t in tables.items()]
    results, (updates, new_state) = update_rows(rule, jobs)
    written: dict[str, Table] = {}
    for (i, table), updated in zip(tables.items(), results, strict=True):
        assert updated.update is not None
        updates[i] = from_batch(updated.update, table.grad.shape, updated.update.values.dtype)
        written |= updated.tables
    new_state = jax.tree.map_with_path(lambda keys, x: written.get(keystr(keys), x), new_state)
    return flat.unflatten(updates), new_state


def _type(x: Rows, id_shape: Shape) -> Aval:
    return jax.typeof(x).update(shape=(*id_shape, *x.shape[len(id_shape) :]))


def _refuse_accumulators(state: optax.OptState, owners: dict[str, SparseLeaf]) -> None:
    """`accumulate_gradients` resets its sums inside a loop, where no analysis follows them."""
    nodes = FlatTree("state", state, is_leaf=lambda x: isinstance(x, AccumulateGradientsState))
    for path, node in zip(nodes.paths, nodes.leaves, strict=True):
        if isinstance(node, AccumulateGradientsState) and any(x.startswith(path) for x in owners):
            raise ValueError(
                "lazy cannot accumulate gradients, because each step has other rows; use "
                "jaxops.accumulate_gradients(jaxops.lazy(...), ...) instead"
            )


def _refuse_whole_params(state: optax.OptState) -> None:
    """A line search evaluates the loss, and lookahead moves every row at each of its syncs."""
    for node in jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, _NEED_WHOLE_PARAMS)):
        if isinstance(node, _NEED_WHOLE_PARAMS):
            raise _refusal(f"it needs the whole params ({type(node).__name__})")


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"lazy cannot run this optimizer on the touched rows, because {reason}; "
        "use optax.partition to give the tables another optimizer"
    )
