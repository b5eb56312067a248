"""Moving the user's arrays into a run, and a run's own state on to edited or grown params.

A run is donated, so each of its arrays is a copy that nothing else holds. States are lined up by
the paths of their leaves, since their structures also record shapes and settings.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxops import _checks
from jaxops._tree import FlatTree, key_names, map_records
from jaxops._types import Ids, Leaf, Params, PyTree, Shape
from jaxops.ops.accumulator_rules import with_rows_moved
from jaxops.ops.accumulator_state import AccumulatorState
from jaxops.rows.indexing import PAD, gather, per_row, scatter
from jaxops.sharding import mesh
from jaxops.training.optimizer import Optimizer
from jaxops.training.run import Run, windows_of
from jaxops.training.vocabularies import Moves
from jaxops.transforms.exact_state import Ring
from jaxops.transforms.reset_rows import slot_owners, up_to_date
from jaxops.transforms.stochastic_rounding import StochasticRoundingState
from jaxops.transforms.wrapping import find_states

_NEW_RUN = (
    "start a new run with trainer.init(params, opt_state, vocabularies=trainer.vocabularies(run))"
)


def copied(make: Callable[[], PyTree], params: Params) -> PyTree:
    """`make()` in arrays of its own. Those that have no device yet go where the params are."""
    placed = [x for x in jax.tree.leaves(params) if _is_placed(x)]
    leaves, treedef = jax.tree.flatten(make())
    for i, x in enumerate(leaves):  # Each array is freed as soon as it has been copied.
        if placed and not (_is_placed(x) or isinstance(x, jax.core.Tracer)):
            x = jax.device_put(x, mesh.whole_copies(placed[0].sharding))
        leaves[i] = _copy(x)
    return jax.tree.unflatten(treedef, leaves)


def fresh_state(optimizer: Optimizer, params: Params) -> optax.OptState:
    """One program takes less time to compile than one for each shape of zeros.

    But on a mesh, only zeros that are made outside `jit` are sure to be sharded as their param is.
    """
    if any(_checks.is_traced(x) or mesh.has_mesh(x) for x in jax.tree.leaves(params)):
        return copied(lambda: optimizer.tx.init(params), params)
    return optimizer.compiled_init(params)


def edited(new: Params, old: Params) -> Params:
    """Copies of the new params, sharded as the old ones are."""
    flat = FlatTree("the run's params", old)

    def take(path: str, x: jax.Array, like: jax.Array) -> jax.Array:
        if (x.dtype, x.ndim) != (like.dtype, like.ndim):
            raise ValueError(
                f"params{path} is {x.dtype}{list(x.shape)}, but the run has {like.dtype}"
                f"{list(like.shape)}; keep its dtype and rank, or {_NEW_RUN}"
            )
        return _copy_like(x, like)

    return flat.unflatten(map(take, flat.paths, flat.flatten("params", new), flat.leaves))


def beside(tree: PyTree, params: Params) -> PyTree:
    """Copies of the small arrays in `tree`, on each device that has a part of the params."""
    placed = [mesh.whole_copies(x.sharding) for x in jax.tree.leaves(params) if _is_placed(x)]
    return jax.tree.map(lambda x: _copy(jax.device_put(x, placed[0]) if placed else x), tree)


def with_rows(params: Params, moves: Moves) -> Params:
    """The params, with the rows of some tables in another order."""
    leaves, treedef = jax.tree.flatten(params)
    for i, ids in moves.items():
        leaves[i] = _rows(leaves[i], ids, leaves[i])
    return jax.tree.unflatten(treedef, leaves)


def started(
    optimizer: Optimizer,
    fresh: optax.OptState,
    given: optax.OptState | None,
    params: Params,
    moves: Moves,
    except_at: tuple[str, ...] = (),
) -> optax.OptState:
    """The state `fresh`, with the user's `given` state in its place, after the `moves`.

    The parts at the paths `except_at`, which include any window, are left as they are in `fresh`.
    """
    if given is None:
        return fresh
    flat, taken = FlatTree("state", fresh), _taken(optimizer, fresh, given, except_at)
    for path, i in _slots(optimizer, params, moves).items():
        if path in taken:
            taken[path] = _rows(taken[path], moves[i], taken[path])
    state = flat.unflatten(map(taken.get, flat.paths, flat.leaves))
    return state if except_at else _with_held_rows(state, params, moves)


def continued(
    optimizer: Optimizer,
    fresh: optax.OptState,
    given: optax.OptState | None,
    params: Params,
    moves: Moves,
    old: Run,
    old_moves: Moves,
) -> optax.OptState:
    """As `started`, with all else from a run that is up to date, after its `old_moves`."""
    old = old._replace(_opt_state=_with_held_rows(old._opt_state, old._params, old_moves))
    shapes = [
        (len(old_moves[i]), *x.shape[1:]) if i in old_moves else x.shape
        for i, x in enumerate(jax.tree.leaves(old._params))
    ]
    kept, growth = _kept(old, shapes, params), _growth(shapes, params)
    flat, slots = FlatTree("state", fresh), _slots(optimizer, params, old_moves)
    counts = (f"{path}.count" for path in find_states(fresh, StochasticRoundingState))
    always_kept, own_paths = (*windows_of(fresh), *counts), set(_own_paths(optimizer, flat))

    def leaf(path: str, new: jax.Array) -> jax.Array:
        is_own = path in own_paths
        if path not in kept or (given is not None and is_own and not path.startswith(always_kept)):
            return new
        x = _rows(kept[path], old_moves[slots[path]], new) if path in slots else kept[path]
        return _grown(x, new, growth, path, is_own)

    # New rows have missed no step. The old state has to borrow the structure of the new one.
    now = flat.unflatten(jax.tree.leaves(old._opt_state))
    fresh = up_to_date(fresh, now)
    state = started(optimizer, fresh, given, params, moves, always_kept)
    return flat.unflatten(map(leaf, flat.paths, jax.tree.leaves(state)))


def _slots(optimizer: Optimizer, params: Params, moves: Moves) -> dict[str, int]:
    """For each slot of a table that moves, by its path in the state, the table's position."""
    if not moves:
        return {}
    return slot_owners(optimizer.tx, FlatTree("params", params), dict.fromkeys(moves, 1))


def _rows(x: jax.Array, ids: Ids, fresh: jax.Array) -> jax.Array:
    """`x[ids]`, sharded as `fresh` is, and with the row of `fresh` where an id is `PAD`."""
    if any(a > b for a, b in zip(x.shape[1:], fresh.shape[1:], strict=True)):
        return x  # It has lost columns, which `_grown` refuses.
    rows = mesh.retype(gather(x, ids), jax.typeof(fresh))
    others = fresh[:, *map(slice, x.shape[1:])]
    return _copy_like(jnp.where(per_row(ids == PAD, rows), others, rows), fresh)


def _with_held_rows(state: optax.OptState, params: Params, moves: Moves) -> optax.OptState:
    """The state, in which the gradients that are held by id have followed their rows."""
    flat, places = FlatTree("params", params), {}
    for i, ids in moves.items() if windows_of(state) else ():
        nowhere = jnp.full_like(ids, PAD, shape=len(flat.leaves[i]))
        places[flat.paths[i]] = scatter(nowhere, ids, "min", lax.iota(jnp.int32, len(ids)))
    moved = map_records(lambda x: with_rows_moved(x, places), AccumulatorState, state)
    return jax.tree.map(lambda x, y: x if x is y else _copy_like(x, y), moved, state)


def _taken(
    optimizer: Optimizer, fresh: optax.OptState, given: optax.OptState, except_at: tuple[str, ...]
) -> dict[str, jax.Array]:
    """Copies of the leaves of the user's state, by their paths in `fresh`."""
    wanted, found = FlatTree("", optimizer.own_state(fresh)), FlatTree("", given)
    names, by_name = _names(wanted), dict(zip(_names(found), found.leaves, strict=True))
    if odd := sorted(by_name.keys() ^ set(names)):
        raise ValueError(
            f"opt_state and optimizer.init(params) differ at {'/'.join(odd[0])}; pass a state of "
            "the optimizer that Trainer was given, for these params"
        )
    own_paths = _own_paths(optimizer, FlatTree("state", fresh))
    return {
        own: _copy_like(_checked(path, by_name[name], like), like)
        for own, path, name, like in zip(own_paths, wanted.paths, names, wanted.leaves, strict=True)
        if not own.startswith(except_at)
    }


def _own_paths(optimizer: Optimizer, state: FlatTree) -> list[str]:
    """Where each leaf of the user's optimizer's state is, in the whole state."""
    return jax.tree.leaves(optimizer.own_state(state.unflatten(state.paths)))


def _names(state: FlatTree) -> list[tuple[str, ...]]:
    """Each leaf's path, in a form that is the same in a state that `nnx.Optimizer` holds."""
    names = (tuple(key_names(keys)) for keys in state.keys)
    return [x[:-1] if x[-1:] == ("value",) else x for x in names]


def _checked(path: str, x: Leaf, like: jax.Array) -> jax.Array:
    """A leaf of the user's state. It takes the run's width, which widens 16-bit slots."""
    name = f"opt_state{path}"
    x = x if isinstance(x, jax.Array) else _checks.as_array(name, x, like.dtype)
    if x.shape != like.shape:
        raise ValueError(
            f"{name} has shape {x.shape}, but these params need {like.shape}; after growing the "
            "params, grow opt_state too, or leave it out of replace"
        )
    if x.dtype == like.dtype:
        return x
    kinds = jnp.integer, jnp.floating, jnp.complexfloating
    if not any(jnp.issubdtype(x.dtype, y) and jnp.issubdtype(like.dtype, y) for y in kinds):
        raise TypeError(f"{name} has dtype {x.dtype}, but the optimizer keeps {like.dtype} there")
    return x.astype(like.dtype)


def _kept(old: Run, shapes: list[Shape], params: Params) -> dict[str, Leaf]:
    """The leaves of the old state, but for those that hold nothing: rings, and empty windows."""
    empty = list(find_states(old._opt_state, Ring))
    flat = FlatTree("params", params)
    pairs = zip(flat.paths, shapes, flat.leaves, strict=True)
    reshaped = [path for path, old, x in pairs if old[1:] != x.shape[1:] or old > x.shape]
    for path, window in windows_of(old._opt_state).items() if reshaped else ():
        if _checks.is_traced(window.num_accumulated) or window.num_accumulated > 0:
            raise ValueError(
                f"the run holds gradients for params{reshaped[0]} in an open window, so that array "
                "can only gain rows at its end; first close the window, with a step that has "
                'update_args={"flush": True}, and call replace outside jit'
            )
        empty.append(f"{path}.sums")
    state = FlatTree("state", old._opt_state)
    items = zip(state.paths, state.leaves, strict=True)
    return {path: x for path, x in items if not path.startswith(tuple(empty))}


def _growth(old: list[Shape], new: Params) -> set[tuple[Shape, Shape]]:
    """The old and new shapes of a slot that follows the first axes of a param that has grown."""
    return {
        (shape[:rank], x.shape[:rank])
        for shape, x in zip(old, jax.tree.leaves(new), strict=True)
        for rank in range(1, x.ndim + 1)
        if all(m <= n for m, n in zip(shape[:rank], x.shape, strict=False))
    }


def _grown(
    old: jax.Array, fresh: jax.Array, growth: set[tuple[Shape, Shape]], path: str, is_own: bool
) -> jax.Array:
    """The old values, followed on each axis by those of `fresh`."""
    if old.shape == fresh.shape:
        return old
    if (old.shape, fresh.shape) not in growth:
        remedy = "pass an opt_state for the new params" if is_own else _NEW_RUN
        raise ValueError(
            f"replace cannot tell which values to keep of the state at {path}, whose shape goes "
            f"from {old.shape} to {fresh.shape}. It can only add to the end of an axis; {remedy}"
        )
    return _copy_like(lax.dynamic_update_slice(fresh, old, (0,) * old.ndim), fresh)


def _is_placed(x: Leaf) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed


def _copy_like(x: jax.Array, like: jax.Array) -> jax.Array:
    if isinstance(like, jax.core.Tracer):
        return _copy(mesh.retype(jnp.asarray(x), jax.typeof(like)))
    return _copy(jax.device_put(x, like.sharding) if _is_placed(like) else x)


def _copy(x: Leaf) -> jax.Array:
    """With no weak type, which the first step would change, so that the second compiled again."""
    is_local = isinstance(x, jax.Array) and not _checks.is_traced(x) and x.is_fully_addressable
    # Unlike `jnp.array`, this copy is not compiled anew for each shape.
    x = jax.device_put(x, may_alias=False) if is_local else jnp.array(x)
    return x.astype(x.dtype) if jax.typeof(x).weak_type else x
