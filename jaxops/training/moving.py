"""Moving the user's arrays into a run, and a run's own state on to edited or grown params.

States are lined up by the paths of their leaves, since their structures also record shapes and
settings. The results may share memory with the arguments, which `owning.py` then deals with.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxops import _checks, _dtypes
from jaxops._tree import FlatTree, key_names, map_records
from jaxops._types import Ids, Leaf, Params, Shape
from jaxops.ops.accumulator_rules import with_rows_moved
from jaxops.ops.accumulator_state import AccumulatorState
from jaxops.rows.indexing import PAD, gather, per_row, scatter
from jaxops.sharding import memory, mesh
from jaxops.training import offload
from jaxops.training.optimizer import Optimizer
from jaxops.training.owning import beside, home_of, own, placed_like
from jaxops.training.programs import types_of
from jaxops.training.run import Run, windows_of
from jaxops.training.vocabularies import Moves
from jaxops.transforms.exact_state import Ring
from jaxops.transforms.reset_rows import slot_owners, up_to_date
from jaxops.transforms.stochastic_rounding import StochasticRoundingState
from jaxops.transforms.wrapping import find_states

_NEW_RUN = (
    "start a new run with trainer.init(params, opt_state, vocabularies=trainer.vocabularies(run))"
)


def fresh_state(
    optimizer: Optimizer, params: Params, unneeded: Collection[str] = ()
) -> optax.OptState:
    """The state of `init`. It may have only the types of the leaves at the `unneeded` paths.

    One program takes less time to compile than one for each shape of zeros. But on a mesh, only
    zeros that are made outside `jit` are sure to be sharded as their param is.
    """
    if any(_checks.is_traced(x) or mesh.has_mesh(x) for x in jax.tree.leaves(params)):
        return own(beside(optimizer.tx.init(params), params), params)
    on_host, types = optimizer.offloaded_slots.keys(), _by_path(optimizer.state_types)
    state = FlatTree("state", optimizer.compiled_init(params, frozenset({*unneeded, *on_host})))
    others = offload.fresh_slots(optimizer, params, on_host - set(unneeded))
    for path in unneeded:
        place = offload.host_of(params) if path in on_host else home_of(params)
        others[path] = jax.ShapeDtypeStruct(types[path].shape, types[path].dtype, sharding=place)
    return state.unflatten(map(others.get, state.paths, state.leaves))


def edited(new: Params, old: Params) -> Params:
    """The new params, placed as the old ones are."""
    flat = FlatTree("the run's params", old)

    def take(path: str, x: jax.Array, like: jax.Array) -> jax.Array:
        if (x.dtype, x.ndim) != (like.dtype, like.ndim):
            raise ValueError(
                f"params{path} is {x.dtype}{list(x.shape)}, but the run has {like.dtype}"
                f"{list(like.shape)}; keep its dtype and rank, or {_NEW_RUN}"
            )
        return placed_like(x, like)

    return flat.unflatten(map(take, flat.paths, flat.flatten("params", new), flat.leaves))


def with_rows(params: Params, moves: Moves) -> Params:
    """The params, with the rows of some tables in another order."""
    leaves, treedef = jax.tree.flatten(params)
    for i, ids in moves.items():
        leaves[i] = _rows(leaves[i], ids, leaves[i])
    return jax.tree.unflatten(treedef, leaves)


def taken_from(
    given: optax.OptState | None, optimizer: Optimizer, except_at: tuple[str, ...] = ()
) -> dict[str, jax.Array]:
    """The leaves of the user's state, by their paths in a run's, but for the parts `except_at`."""
    if given is None:
        return {}
    wanted, found = FlatTree("", optimizer.own_state(optimizer.state_types)), FlatTree("", given)
    names, by_name = _names(wanted), dict(zip(_names(found), found.leaves, strict=True))
    if odd := sorted(by_name.keys() ^ set(names)):
        raise ValueError(
            f"opt_state and optimizer.init(params) differ at {'/'.join(odd[0])}; pass a state of "
            "the optimizer that Trainer was given, for these params"
        )
    items = zip(_own_paths(optimizer), wanted.paths, names, wanted.leaves, strict=True)
    return {
        own: _checked(path, by_name[name], like)
        for own, path, name, like in items
        if not own.startswith(except_at)
    }


def started(
    optimizer: Optimizer, params: Params, taken: dict[str, jax.Array], moves: Moves
) -> optax.OptState:
    """A new state, with the leaves that were `taken` from the user's, after the `moves`."""
    state = _with_taken(optimizer, params, fresh_state(optimizer, params, taken), taken, moves)
    return _with_held_rows(state, params, moves) if taken else state


class Continuation:
    """How a run's state goes on to new params. Making one raises if it cannot, and changes nothing.

    Args:
        optimizer: That of the new params.
        params: The new params.
        given: The user's state, if any, whose rows have to make the `moves` as the params' have.
        moves: Those of the user's rows.
        old: The run so far.
        old_moves: Those of the run's rows.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        params: Params,
        given: optax.OptState | None,
        moves: Moves,
        old: Run,
        old_moves: Moves,
    ):
        self._optimizer, self._params = optimizer, params
        self._moves, self._old_moves = moves, old_moves
        self._slots, types = _slots(optimizer, params, old_moves), optimizer.state_types
        counts = (f"{path}.count" for path in find_states(types, StochasticRoundingState))
        shapes = [
            _shape_after(x, old_moves.get(i)) for i, x in enumerate(jax.tree.leaves(old._params))
        ]
        kept, growth = _kept(old, shapes, params), _growth(shapes, params)
        self._taken = taken_from(given, optimizer, (*windows_of(types), *counts))
        self._kept, self._unchanged = set[str](), set[str]()
        for path, new in _by_path(types).items():
            if path in kept and path not in self._taken:
                shape = _shape_after(kept[path], old_moves.get(self._slots.get(path, -1)))
                if shape != new.shape and (shape, new.shape) not in growth:
                    raise _cannot_keep(path, shape, new.shape, path in _own_paths(optimizer))
                self._kept.add(path)
                if shape == new.shape and path not in self._slots:
                    self._unchanged.add(path)

    def state(self, now: Run) -> optax.OptState:
        """The new state, given the old run with every row up to date. It shares their arrays."""
        optimizer, params, old_moves = self._optimizer, self._params, self._old_moves
        old = _with_held_rows(now._opt_state, now._params, old_moves)
        # With the same types, the old state serves as the pattern, and no new one need be made.
        if old_moves or types_of(old) != types_of(optimizer.state_types):
            types, known = _by_path(optimizer.state_types), self._unchanged | self._taken.keys()
            unneeded = [x for x in known if _dtypes.is_inexact(types[x].dtype)]
            flat = FlatTree("state", fresh_state(optimizer, params, unneeded))
        else:
            flat = FlatTree("state", old)
        # New rows have missed no step. The old state has to borrow the structure of the new one.
        fresh = up_to_date(*map(flat.unflatten, (flat.leaves, jax.tree.leaves(old))))
        state = _with_taken(optimizer, params, fresh, self._taken, self._moves)
        old_leaves = _by_path(old)

        def leaf(path: str, new: jax.Array) -> jax.Array:
            if path not in self._kept:
                return new
            if path in self._slots:
                return _grown(_rows(old_leaves[path], old_moves[self._slots[path]], new), new)
            return _grown(old_leaves[path], new)

        return flat.unflatten(map(leaf, flat.paths, jax.tree.leaves(state)))


def _with_taken(
    optimizer: Optimizer,
    params: Params,
    fresh: optax.OptState,
    taken: dict[str, jax.Array],
    moves: Moves,
) -> optax.OptState:
    flat, slots = FlatTree("state", fresh), _slots(optimizer, params, moves) if taken else {}

    def leaf(path: str, like: Leaf) -> jax.Array:
        if path not in taken:
            return like
        x = placed_like(taken[path], like)
        return _rows(x, moves[slots[path]], x) if path in slots else x

    return flat.unflatten(map(leaf, flat.paths, flat.leaves))


def _by_path(state: optax.OptState) -> dict[str, Leaf]:
    flat = FlatTree("state", state)
    return dict(zip(flat.paths, flat.leaves, strict=True))


def _shape_after(x: jax.Array, ids: Ids | None) -> Shape:
    return x.shape if ids is None else (len(ids), *x.shape[1:])


def _slots(optimizer: Optimizer, params: Params, moves: Moves) -> dict[str, int]:
    """For each slot of a table that moves, by its path in the state, the table's position."""
    if not moves:
        return {}
    return slot_owners(optimizer.tx, FlatTree("params", params), dict.fromkeys(moves, 1))


def _rows(x: jax.Array, ids: Ids, fresh: jax.Array) -> jax.Array:
    """`x[ids]`, sharded as `fresh` is, and with the row of `fresh` where an id is `PAD`."""
    if not memory.is_offloaded(fresh):
        return placed_like(_picked(x, ids, fresh), fresh)
    is_new, rows = np.asarray(ids) == PAD, np.asarray(x).take(np.asarray(ids), 0, mode="clip")
    rows[is_new] = np.asarray(fresh)[is_new, *map(slice, x.shape[1:])]
    return placed_like(rows, fresh)


@jax.jit
def _picked(x: jax.Array, ids: Ids, fresh: jax.Array) -> jax.Array:
    rows = mesh.retype(gather(x, ids), jax.typeof(fresh))
    return jnp.where(per_row(ids == PAD, rows), fresh[:, *map(slice, x.shape[1:])], rows)


def _with_held_rows(state: optax.OptState, params: Params, moves: Moves) -> optax.OptState:
    """The state, in which the gradients that are held by id have followed their rows."""
    flat, places = FlatTree("params", params), {}
    for i, ids in moves.items() if windows_of(state) else ():
        nowhere = jnp.full_like(ids, PAD, shape=len(flat.leaves[i]))
        places[flat.paths[i]] = scatter(nowhere, ids, "min", lax.iota(jnp.int32, len(ids)))
    moved = map_records(lambda x: with_rows_moved(x, places), AccumulatorState, state)
    return jax.tree.map(lambda x, y: x if x is y else placed_like(x, y), moved, state)


def _own_paths(optimizer: Optimizer) -> list[str]:
    """Where each leaf of the user's optimizer's state is, in the whole state."""
    state = FlatTree("state", optimizer.state_types)
    return jax.tree.leaves(optimizer.own_state(state.unflatten(state.paths)))


def _names(state: FlatTree) -> list[tuple[str, ...]]:
    """Each leaf's path, in a form that is the same in a state that `nnx.Optimizer` holds."""
    names = (tuple(key_names(keys)) for keys in state.keys)
    return [x[:-1] if x[-1:] == ("value",) else x for x in names]


def _checked(path: str, x: Leaf, like: jax.Array) -> jax.Array:
    """A leaf of the user's state. Its width may differ from the run's, as a 16-bit slot's does."""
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
    return x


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
    items = _by_path(old._opt_state).items()
    return {path: x for path, x in items if not path.startswith(tuple(empty))}


def _growth(old: list[Shape], new: Params) -> set[tuple[Shape, Shape]]:
    """The old and new shapes of a slot that follows the first axes of a param that has grown."""
    return {
        (shape[:rank], x.shape[:rank])
        for shape, x in zip(old, jax.tree.leaves(new), strict=True)
        for rank in range(1, x.ndim + 1)
        if all(m <= n for m, n in zip(shape[:rank], x.shape, strict=False))
    }


def _cannot_keep(path: str, old: Shape, new: Shape, is_own: bool) -> ValueError:
    remedy = "pass an opt_state for the new params" if is_own else _NEW_RUN
    return ValueError(
        f"replace cannot tell which values to keep of the state at {path}, whose shape goes "
        f"from {old} to {new}. It can only add to the end of an axis; {remedy}"
    )


def _grown(old: jax.Array, fresh: jax.Array) -> jax.Array:
    """The old values, followed on each axis by those of `fresh`, which it may consume."""
    if old.shape == fresh.shape:
        return old
    if memory.is_offloaded(fresh):
        grown = np.array(fresh)
        grown[*map(slice, old.shape)] = np.asarray(old)
        return placed_like(grown, fresh)
    return placed_like(_overwritten(fresh, old), fresh)


@jax.jit(donate_argnums=0)
def _overwritten(x: jax.Array, start: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice(x, start, (0,) * x.ndim)
