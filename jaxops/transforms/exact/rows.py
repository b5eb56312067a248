"""Writing what rows have missed into a table and its slots, or into copies of them."""

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _dtypes
from jaxops._types import Ids, Rows, Table
from jaxops.engine.rule import Change, Job
from jaxops.engine.update import update_table
from jaxops.rows.add import add_rows
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD
from jaxops.rows.round import make_key, round_for, round_rows, round_whole
from jaxops.sharding import mesh
from jaxops.transforms.exact import ring
from jaxops.transforms.exact_state import Form, Ring

STAMPS = "stamps"
"""The stamps' key among a job's arrays. No slot has it, since a path starts with `.` or `[`."""
CaughtUp: TypeAlias = tuple[jax.Array, dict[int, Table]]
"""The new stamps, and the arrays that changed. Returning any other from a jit would copy it."""
_Seed: TypeAlias = tuple[jax.Array, jax.Array]
"""The step count and the table's position, which seed the rounding of a 16-bit table."""

# A pass over a table takes this many values at a time. If it took all at once, XLA would copy the
# table and each slot.
_CHUNK_VALUES = 2**20
# A copy is quickest in one piece, but XLA then holds up to 15 factors for each row. With fewer
# values than this in a row, those would outweigh half a slot, so such a table is copied in chunks.
_WIDE = 32


@functools.partial(jax.jit, static_argnums=0)
def catch_up_some(
    form: Form, own: Ring, arrays: Sequence[Table], seed: _Seed, ids: Ids
) -> CaughtUp:
    return _catch_up(form, own, arrays, seed, ring.stale_rows(own, ids))


@functools.partial(jax.jit, static_argnums=0)
def catch_up_all(
    form: Form, own: Ring, arrays: Sequence[Table], seed: _Seed
) -> tuple[Ring, dict[int, Table]]:
    """The ring starts afresh, so that it agrees with that of `init`, as a grown table needs."""
    if mesh.is_sharded(arrays[0]):
        return catch_up_copy(form, own, arrays, seed)
    stamps, new = _catch_up_in_chunks(form, own, arrays, seed)
    return ring.restarted(own._replace(stamps=stamps)), new


def catch_up_copy(
    form: Form, own: Ring, arrays: Sequence[Table], seed: _Seed
) -> tuple[Ring, dict[int, Table]]:
    """As `catch_up_all`, but no new array is computed from another, so an unused one is dropped."""
    # On a mesh, taking all rows at once keeps each on its own device.
    if mesh.is_sharded(arrays[0]) or math.prod(arrays[0].shape[form.row_axes :]) >= _WIDE:
        return ring.restarted(own), _now(form, own, arrays, seed)
    stamps, *flat = (lax.collapse(x, 0, form.row_axes) for x in (own.stamps, *arrays))
    length, num_chunks = _chunks(form, own, arrays[0])

    def chunk(i: jax.Array, done: dict[int, Table]) -> dict[int, Table]:
        first = jnp.minimum(jnp.int32(i) * length, len(stamps) - length)
        part, *rows = (lax.dynamic_slice_in_dim(x, first, length) for x in (stamps, *flat))
        ids = first + jnp.arange(length, dtype=jnp.int32)
        new = _now(form, own._replace(stamps=part), rows, seed, ids)
        return {k: lax.dynamic_update_slice_in_dim(done[k], new[k], first, 0) for k in done}

    blank = {k: jnp.empty_like(flat[k]) for k in ring.changing(form)}
    new = lax.fori_loop(0, num_chunks, chunk, blank)
    return ring.restarted(own), {k: x.reshape(arrays[k].shape) for k, x in new.items()}


def _now(
    form: Form, own: Ring, arrays: Sequence[Rows], seed: _Seed, ids: Ids | None = None
) -> dict[int, Rows]:
    """The rows that `own` has the stamps of, caught up. Without `ids`, they are the whole table."""
    old, new = arrays[0], ring.missed(own, form, own.stamps, arrays)
    if _is_narrow(old):
        key = _key(seed)
        new[0] = round_whole(old, new[0], key) if ids is None else round_for(old, ids, new[0], key)
    new[0] = old.astype(new[0].dtype) + new[0]
    return {k: x.astype(arrays[k].dtype) for k, x in new.items()}


def _chunks(form: Form, own: Ring, table: Table) -> tuple[int, int]:
    """The number of rows in each chunk of a pass over the table, and the number of chunks."""
    num_rows, width = own.stamps.size, math.prod(table.shape[form.row_axes :])
    length = max(min(_CHUNK_VALUES // max(width, 1), num_rows), 1)
    return length, -(-num_rows // length)


def _catch_up_in_chunks(form: Form, own: Ring, arrays: Sequence[Table], seed: _Seed) -> CaughtUp:
    length, num_chunks = _chunks(form, own, arrays[0])

    def chunk(i: jax.Array, done: CaughtUp) -> CaughtUp:
        offsets = jnp.arange(length, dtype=jnp.int32)
        first = i.astype(jnp.int32) * length
        ids = jnp.where(offsets < own.stamps.size - first, first + offsets, PAD)
        current = [done[1].get(k, x) for k, x in enumerate(arrays)]
        return _catch_up(form, own._replace(stamps=done[0]), current, seed, ids)

    moving = {k: arrays[k] for k in ring.changing(form)}
    return lax.fori_loop(jnp.int32(0), num_chunks, chunk, (own.stamps, moving))


def _catch_up(form: Form, own: Ring, arrays: Sequence[Table], seed: _Seed, ids: Ids) -> CaughtUp:
    """Catches up the rows of these ids, which must be merged."""
    table = arrays[0]

    def rule(_: Rows, rows: dict[str, Rows]) -> Change:
        new = ring.missed(own, form, rows[STAMPS], [rows[str(k)] for k in range(len(arrays))])
        change = new.pop(0) if _is_narrow(table) else None
        if change is None:
            new[0] = rows["0"] + new[0]
        stamps = jnp.full_like(rows[STAMPS], own.position)
        return Change({str(k): x for k, x in new.items()} | {STAMPS: stamps}, change)

    row = jnp.zeros((1, *table.shape[form.row_axes :]), own.probes.dtype)
    no_gradient = Batch(ids, row, jnp.full_like(ids, PAD), is_merged=True)
    named = {str(k): x for k, x in enumerate(arrays)} | {STAMPS: own.stamps}
    written, update, _ = update_table(rule, Job(no_gradient, own.stamps.shape, named))
    new = {k: written[str(k)] for k in ring.changing(form)}
    if update is not None:
        rounded = round_rows(table, update.ids, update.values, _key(seed))
        new[0] = add_rows(table, update.replace(values=rounded))
    return written[STAMPS], new


def _is_narrow(table: Table) -> bool:
    return _dtypes.wide(table.dtype) != table.dtype


def _key(seed: _Seed) -> jax.Array:
    """A key for rounding. The extra 0 makes it differ from the key of `stochastic_rounding`."""
    return make_key(*seed, 0)
