"""Keeping tables in the host's memory, so that they may be larger than the GPU.

Such a table is *offloaded*, along with each slot of its shape. Stamps, row-wise slots and
vocabularies stay on the device. The run is the same pytree either way, and the trainer's programs
are the same functions, which `backends/cuda/offload.py` runs on the arrays where they are.
"""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Sharding

from jaxops import _dtypes
from jaxops._tree import FlatTree, pick_row_axes, pick_tables
from jaxops._types import Ids, Leaf, Params, Table, Tables
from jaxops.backends.cuda.offload import in_place, why_not_available
from jaxops.lowering.operation import operation
from jaxops.rows.fetch import fetch_rows
from jaxops.rows.read import read_rows
from jaxops.rows.write import write_rows
from jaxops.sharding import memory, mesh
from jaxops.training.optimizer import Optimizer
from jaxops.training.run import Run
from jaxops.transforms.exact import catching_up, ring
from jaxops.transforms.reset_rows import slot_owners

# New slots are computed this many values at a time.
_CHUNK_VALUES = 2**22


def with_offload(optimizer: Optimizer, offload: Tables | None, types: Params) -> Optimizer:
    """The optimizer, which then knows the tables that `offload` picks, and their slots."""
    if offload is None or offload is False:
        return optimizer
    flat, is_table = FlatTree("params", types), jax.tree.leaves(optimizer.options.tables)
    is_picked = is_table if offload is True else pick_tables(offload, flat, "offload")
    picked = [i for i, x in enumerate(is_picked) if x]
    for i in picked:
        if not is_table[i]:
            raise ValueError(
                f"offload picks params{flat.paths[i]}, which is not among tables; add it to those, "
                "or leave it out of offload"
            )
    if lack := why_not_available():
        if jax.default_backend() == "cpu":  # Its memory is the host's already.
            return optimizer
        raise ValueError(
            f"offload needs {lack}; without that, split the table over several devices"
        )
    ranks = pick_row_axes(optimizer.options.row_axes, flat)
    tables = {i: ranks[i] for i in picked if flat.leaves[i].size}
    for i in tables:
        if flat.leaves[i].dtype not in _dtypes.KERNEL_FLOATS:
            raise TypeError(
                f"params{flat.paths[i]} has dtype {flat.leaves[i].dtype}, but an offloaded table "
                "must be float32, bfloat16 or float16; cast it, or leave it out of offload"
            )
    state = FlatTree("state", optimizer.state_types)
    slot_types = dict(zip(state.paths, state.leaves, strict=True))
    slots = {
        path: i
        for path, i in slot_owners(optimizer.tx, flat, tables).items()
        if slot_types[path].shape == flat.leaves[i].shape
        and slot_types[path].dtype in _dtypes.KERNEL_FLOATS
    }
    return optimizer._replace(offloaded=tables, offloaded_slots=slots)


def host_of(params: Params) -> Sharding:
    """The host's memory, for the device that the params are on."""
    arrays = [x for x in jax.tree.leaves(params) if isinstance(x, jax.Array)]
    if any(map(mesh.has_mesh, [jnp.zeros(()), *arrays])):
        raise ValueError(
            "offload works on one GPU, but these params are on a mesh, or one is set; leave "
            "offload out and split the table over the mesh, or put the params on one device"
        )
    sharding: Any = next((x for x in arrays if x.committed), jnp.zeros(())).sharding
    if (platform := next(iter(sharding.device_set)).platform) != jax.default_backend():
        raise ValueError(
            f"offload is for a GPU, but these params are on a {platform.upper()} device; pass "
            "NumPy arrays, which np.asarray makes of those with no copy"
        )
    return sharding.with_memory_kind(memory.HOST)


def placed(leaves: Mapping[Leaf, Leaf], on_host: Collection[Leaf], params: Params) -> list[Leaf]:
    """The leaves, of which those with the keys `on_host` are there, and no others."""

    def moved(x: Leaf, is_wanted: bool) -> Leaf:
        if not is_wanted:
            return jax.device_put(x, jax.memory.Space.Device) if memory.is_offloaded(x) else x
        if memory.is_offloaded(x):
            return memory.with_host_type(x)
        return _only_as_a_type(x) if _is_staged(x) else memory.offloaded(x, host_of(params))

    return [moved(x, key in on_host) for key, x in leaves.items()]


def _is_staged(x: Leaf) -> bool:
    return any(isinstance(y, jax.core.Tracer) for y in (x, jnp.zeros(())))


@operation("offload", lambda table: table)
def _only_as_a_type(table: Table) -> Table:
    """It can be traced, as by `jax.eval_shape(trainer.init, params)`, but not compiled."""
    raise ValueError(
        "under jit, this would put a whole offloaded table on the device; call trainer.init and "
        "trainer.replace outside jit, and after a restore, take the first step outside it too"
    )


def placed_params(params: Params, optimizer: Optimizer) -> Params:
    leaves, treedef = jax.tree.flatten(params)
    return jax.tree.unflatten(treedef, placed(dict(enumerate(leaves)), optimizer.offloaded, params))


def placed_run(run: Run, optimizer: Optimizer) -> Run:
    """A checkpoint does not say what was offloaded, so a restored run's arrays may be anywhere."""
    state = FlatTree("state", run._opt_state)
    by_path = dict(zip(state.paths, state.leaves, strict=True))
    leaves = placed(by_path, optimizer.offloaded_slots, run._params)
    params = placed_params(run._params, optimizer)
    return run._replace(_params=params, _opt_state=state.unflatten(leaves))


def fresh_slots(optimizer: Optimizer, params: Params, paths: Collection[str]) -> dict[str, Leaf]:
    """These offloaded slots, as `init` makes them."""
    state, slots = FlatTree("state", optimizer.state_types), {}
    for path, x in zip(state.paths, state.leaves, strict=True):
        if path in paths:
            slots[path] = memory.offloaded(np.zeros(x.shape, x.dtype), host_of(params))
    fill = functools.partial(in_place, functools.partial(_initialized, optimizer))
    return jax.jit(fill, donate_argnums=0)(slots, params) if slots else {}


def _initialized(optimizer: Optimizer, slots: dict[str, Table], params: Params) -> dict[str, Table]:
    """A chunk of a slot's rows is what `init` gives for a table that has only those rows."""
    leaves, treedef = jax.tree.flatten(params)

    def fill(i: int, length: int, chunk: jax.Array, own: dict[str, Table]) -> dict[str, Table]:
        ids, row_axes = chunk * length + lax.iota(jnp.int32, length), optimizer.offloaded[i]
        rows = jnp.expand_dims(read_rows(leaves[i], ids, row_axes), range(1, row_axes))
        short = jax.tree.unflatten(treedef, [*leaves[:i], rows, *leaves[i + 1 :]])
        state = FlatTree("state", optimizer.tx.init(short))
        new = dict(zip(state.paths, state.leaves, strict=True))
        return {x: write_rows(own[x], ids, lax.collapse(new[x], 0, row_axes)) for x in own}

    for i, row_axes in optimizer.offloaded.items():
        if own := {path: x for path, x in slots.items() if optimizer.offloaded_slots[path] == i}:
            num_rows = math.prod(leaves[i].shape[:row_axes])
            length = min(math.ceil(_CHUNK_VALUES * num_rows / leaves[i].size), num_rows)
            body, count = functools.partial(fill, i, length), math.ceil(num_rows / length)
            slots = slots | lax.fori_loop(jnp.int32(0), jnp.int32(count), body, own)
    return slots


def fetched(
    optimizer: Optimizer,
    params: Params,
    state: optax.OptState,
    ids: Mapping[int, Ids],
    *,
    catches_up: bool,
) -> tuple[Params, optax.OptState]:
    """Fetches the offloaded rows that a program will use more than once.

    Those are the rows that it looks up. If it `catches_up`, they include their slots and the sweep.
    """
    if not optimizer.offloaded:
        return params, state
    flat, slots = FlatTree("params", params), FlatTree("state", state)
    behind = catching_up.moving_tables(params, state) if catches_up else {}
    for i, row_axes in optimizer.offloaded.items():
        own = ids.get(i, jnp.zeros(0, jnp.int32))
        if i in behind and optimizer.trusts_trainer:
            own = jnp.concatenate([own, ring.sweep(behind[i].ring)])
        owners = (optimizer.offloaded_slots.get(x) for x in slots.paths)
        places = [k for k, owner in enumerate(owners) if owner == i and i in behind]
        arrays = [flat.leaves[i], *(slots.leaves[k] for k in places)]
        flat.leaves[i], *new = fetch_rows(arrays, own, row_axes=row_axes)
        for k, x in zip(places, new, strict=True):
            slots.leaves[k] = x
    return flat.unflatten(flat.leaves), slots.unflatten(slots.leaves)
