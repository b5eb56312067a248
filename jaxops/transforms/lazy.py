"""Any optax optimizer on just the rows that a gradient lists."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxops import _checks
from jaxops._tree import Layout, PyTree
from jaxops.autodiff.padding import MixesRows, Padded, ignoring_padding
from jaxops.sparse.ids import PAD
from jaxops.sparse.merge import merge
from jaxops.sparse.row_sparse import RowSparse, check_gradient, is_sparse, unchecked
from jaxops.sparse.rows import after, fetch_rows, per_row, write_rows
from jaxops.transforms.accumulate_gradients import AccumulateGradientsState
from jaxops.transforms.wrapping import check_transformation, jit_with_extra_args

_ACCUMULATORS = (optax.MultiStepsState, optax.ApplyEvery, AccumulateGradientsState)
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
        ValueError: From `update`, if `inner` cannot run on a subset of rows. That is so if its
            state is not row-shaped, if it averages over a table (adafactor), if it needs the whole
            params (line searches, lookahead), or if it accumulates gradients (use
            `accumulate_gradients` around `lazy`).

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
        grads: PyTree, state: optax.OptState, params: PyTree, /, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        if not any(map(is_sparse, jax.tree.leaves(grads, is_sparse))):
            return inner.update(grads, state, params, **extra_args)
        return _update_rows(inner, grads, state, params, extra_args)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        layout = _layout(updates)
        if any(map(is_sparse, layout.leaves)):
            _refuse_whole_params(state)
        leaves = layout.leaves if params is None else layout.flatten("params", params)
        for path, grad, param in zip(layout.paths, layout.leaves, leaves, strict=True):
            if grad is not None and hasattr(param, "shape"):
                grad = check_gradient(
                    f"updates{path}", grad, f"params{path}", param.shape, param.dtype
                )
                _checks.same_kind(f"updates{path}", grad.dtype, f"params{path}", param.dtype)
        return step(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(inner.init, update)


class _Table(NamedTuple):
    position: int
    factor: int
    """How many times longer it is made in a second trace, which shows what depends on its rows."""
    grad: RowSparse

    @property
    def length(self) -> int:
        # With fewer than two rows, broadcasting would change the operations traced.
        return max(len(self.grad.indices), 2)


def _layout(grads: PyTree) -> Layout:
    return Layout("updates", grads, is_leaf=lambda x: x is None or is_sparse(x))


def _update_rows(
    inner: optax.GradientTransformationExtraArgs,
    grads: PyTree,
    state: optax.OptState,
    params: PyTree,
    extra_args: dict[str, Any],
) -> tuple[PyTree, optax.OptState]:
    layout, slots = _layout(grads), Layout("state", state)
    leaves = layout.leaves if params is None else layout.flatten("params", params)
    positions = [i for i, grad in enumerate(layout.leaves) if is_sparse(grad)]
    tables = {i: _Table(i, factor, layout.leaves[i]) for factor, i in enumerate(positions, 2)}
    owners = _find_owners(inner, layout, leaves, tables)
    _refuse_accumulators(state, owners)
    slot_tables = [owners.get(path) for path in slots.paths]
    leaf_tables = [tables.get(i) for i in range(len(leaves))]

    num_rows = {i: leaves[i].shape[0] for i in tables}
    for path, slot, table in zip(slots.paths, slots.leaves, slot_tables, strict=True):
        if table is not None:
            i = table.position
            name = f"updates{layout.paths[i]}"
            _checks.same_shape(f"state{path}", slot.shape[:1], name, (num_rows[i],))
            num_rows[i] = len(slot)
    merged = {
        i: merge(t.grad.indices, t.grad.values, num_rows[i], t.length - len(t.grad.indices))
        for i, t in tables.items()
    }

    def touched(arrays: Sequence[Any], owners: Sequence[_Table | None]) -> list[Any]:
        pairs = zip(arrays, owners, strict=True)
        return [x if t is None else fetch_rows(x, merged[t.position].ids) for x, t in pairs]

    small_grads = [
        merged[i].values.astype(grad.dtype) if i in tables else grad
        for i, grad in enumerate(layout.leaves)
    ]
    small_slots = touched(slots.leaves, slot_tables)
    small_params = None if params is None else touched(leaves, leaf_tables)

    def arguments(convert: Any) -> tuple[Any, ...]:
        return (
            layout.unflatten(map(convert, small_grads, leaf_tables)),
            slots.unflatten(map(convert, small_slots, slot_tables)),
            small_params and layout.unflatten(map(convert, small_params, leaf_tables)),
        )

    try:
        updates, new_state = ignoring_padding(
            lambda *args: inner.update(*args, **extra_args),
            arguments(lambda x, table: x),
            arguments(lambda x, t: x if t is None else _type(x, t.factor * t.length)),
            {t.factor: Padded(t.length, merged[i].size) for i, t in tables.items()},
        )
    except MixesRows as reason:
        raise _refusal(f"it {reason}") from None

    reads = list(zip(small_slots, slot_tables, strict=True))
    reads += zip(small_params or (), leaf_tables, strict=False)
    ids = {i: after(merged[i].ids, [x for x, t in reads if t is tables[i]]) for i in tables}
    old_slots = dict(zip(slots.paths, slots.leaves, strict=True))

    def write_back(keys: Any, rows: jax.Array) -> jax.Array:
        path = jax.tree_util.keystr(keys)
        if path not in owners:
            return rows
        return write_rows(old_slots[path], ids[owners[path].position], rows)

    updates = layout.flatten("inner's updates", updates)
    for i, table in tables.items():
        rows = jnp.where(per_row(ids[i] != PAD, updates[i]), updates[i], 0)
        length = len(table.grad.indices)
        updates[i] = unchecked(ids[i][:length], rows[:length], table.grad.shape)
    return layout.unflatten(updates), jax.tree.map_with_path(write_back, new_state)


def _type(x: jax.Array, num_rows: int) -> Any:
    return jax.typeof(x).update(shape=(num_rows, *x.shape[1:]))


def _find_owners(
    inner: optax.GradientTransformation,
    layout: Layout,
    leaves: Sequence[Any],
    tables: dict[int, _Table],
) -> dict[str, _Table]:
    """For each state leaf that has a table's rows, by its path, that table.

    Equal shapes would not tell two tables apart, so this sees how the state grows with each.
    """

    def state_for(is_longer: bool) -> Layout:
        params = list(leaves)
        for i, table in tables.items():
            shape = (table.length * (table.factor if is_longer else 1), *table.grad.shape[1:])
            params[i] = jax.ShapeDtypeStruct(shape, leaves[i].dtype)
        return Layout("state", jax.eval_shape(inner.init, layout.unflatten(params)))

    by_growth = {(t.length, t.length * t.factor): t for t in tables.values()}
    short, long = state_for(False), state_for(True)
    owners = {}
    for path, a, b in zip(short.paths, short.leaves, long.leaves, strict=True):
        if a.shape != b.shape:
            table = by_growth.get((*a.shape[:1], *b.shape[:1]))
            if table is None or a.shape[1:] != b.shape[1:]:
                raise _refusal(f"state{path} depends on a table's size but is not row-shaped")
            owners[path] = table
    return owners


def _refuse_accumulators(state: optax.OptState, owners: dict[str, _Table]) -> None:
    """They would apply only the rows that the last micro-batch happens to list."""
    nodes = Layout("state", state, is_leaf=lambda x: isinstance(x, _ACCUMULATORS))
    for path, node in zip(nodes.paths, nodes.leaves, strict=True):
        if isinstance(node, _ACCUMULATORS) and any(slot.startswith(path) for slot in owners):
            raise ValueError(
                f"lazy cannot accumulate gradients ({type(node).__name__}), because each step has "
                "other rows; use jaxops.accumulate_gradients(jaxops.lazy(...), ...) instead"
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
