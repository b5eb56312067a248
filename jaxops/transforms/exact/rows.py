"""Writing what rows have missed into a table and its slots, or into copies of them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _dtypes
from jaxops._types import Ids, Rows, Table
from jaxops.engine.rule import Change, Job, Updated
from jaxops.engine.update import update_tables
from jaxops.rows.add import add_rows
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD
from jaxops.rows.round import make_key, round_for, round_rows, round_whole
from jaxops.rows.stale import Query, stale_rows
from jaxops.sharding import mesh
from jaxops.transforms.exact import ring
from jaxops.transforms.exact_state import Form, Ring

STAMPS = "stamps"
"""The stamps' key among a job's arrays. No slot has it, since a path starts with `.` or `[`."""
CaughtUp: TypeAlias = tuple[jax.Array, dict[int, Table]]
"""The new stamps, and the arrays that changed. Returning any other from a jit would copy it."""
_Seed: TypeAlias = tuple[jax.Array, jax.Array | int]
"""The step count and the table's position, which seed the rounding of a 16-bit table."""

# A pass over a table takes this many values at a time. If it took all at once, XLA would copy the
# table and each slot.
_CHUNK_VALUES = 2**20
# A copy is quickest in one piece, but XLA then holds up to 15 factors for each row. With fewer
# values than this in a row, those would outweigh half a slot, so such a table is copied in chunks.
_WIDE = 32


class Listed(NamedTuple):
    """A table, and the ids of the rows to catch up."""

    ring: Ring
    arrays: Sequence[Table]
    seed: _Seed
    ids: Ids


@functools.partial(jax.jit, static_argnums=0)
def catch_up_some(forms: tuple[Form, ...], tables: Sequence[Listed]) -> list[CaughtUp]:
    """Takes all the tables at once, so that on a GPU they can share launches."""
    stale = stale_rows([Query(x.ring.stamps, x.ring.position, x.ids) for x in tables])
    return _catch_up(forms, [x._replace(ids=y.ids) for x, y in zip(tables, stale, strict=True)])


@functools.partial(jax.jit, static_argnums=0)
def catch_up_all(
    form: Form, own: Ring, arrays: Sequence[Table], seed: _Seed
) -> tuple[Ring, dict[int, Table]]:
    """The ring starts afresh, so that it agrees with that of `init`, as a grown table needs."""
    if mesh.is_sharded(arrays[0]) or own.stamps.size == 0:
        return catch_up_copy(form, own, arrays, seed)
    stamps, new = _catch_up_in_chunks(form, own, arrays, seed)
    return ring.restarted(own._replace(stamps=stamps)), new


def catch_up_copy(
    form: Form, own: Ring, arrays: Sequence[Table], seed: _Seed
) -> tuple[Ring, dict[int, Table]]:
    """As `catch_up_all`, but no new array is computed from another, so an unused one is dropped."""
    # On a mesh, taking all rows at once keeps each on its own device.
    is_wide = math.prod(arrays[0].shape[form.row_axes :]) >= _WIDE
    if mesh.is_sharded(arrays[0]) or is_wide or own.stamps.size <= _CHUNK_VALUES:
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
        first = jnp.int32(i) * length
        ids = jnp.where(offsets < own.stamps.size - first, first + offsets, PAD)
        current = [done[1].get(k, x) for k, x in enumerate(arrays)]
        return _catch_up([form], [Listed(own._replace(stamps=done[0]), current, seed, ids)])[0]

    moving = {k: arrays[k] for k in ring.changing(form)}
    return lax.fori_loop(0, num_chunks, chunk, (own.stamps, moving))


def _catch_up(forms: Sequence[Form], tables: Sequence[Listed]) -> list[CaughtUp]:
    """The ids must be merged."""
    rules = [functools.partial(_rule, form, x.ring) for form, x in zip(forms, tables, strict=True)]
    jobs = list(map(_job, forms, tables))
    return list(map(_result, forms, jobs, update_tables(rules, jobs)))


def _job(form: Form, listed: Listed) -> Job:
    own, arrays, seed, ids = listed
    row = jnp.zeros((1, *arrays[0].shape[form.row_axes :]), own.probes.dtype)
    no_gradient = Batch(ids, row, jnp.full_like(ids, PAD), is_merged=True)
    named = {str(k): x for k, x in enumerate(arrays)} | {STAMPS: own.stamps}
    job = Job(no_gradient, own.stamps.shape, named)
    return job._replace(target=arrays[0], rounding_key=_key(seed)) if _is_narrow(arrays[0]) else job


def _rule(form: Form, own: Ring, _: Rows, rows: dict[str, Rows]) -> Change:
    """A 16-bit table's change is the rule's update, since it has to be rounded at random."""
    new = ring.missed(own, form, rows[STAMPS], [rows[str(k)] for k in range(len(form.terms))])
    change = new.pop(0) if _is_narrow(rows["0"]) else None
    if change is None:
        new[0] = rows["0"] + new[0]
    stamps = jnp.full_like(rows[STAMPS], own.position)
    return Change({str(k): x for k, x in new.items()} | {STAMPS: stamps}, change)


def _result(form: Form, job: Job, updated: Updated) -> CaughtUp:
    written, update, applied = updated
    new = {k: written[str(k)] for k in ring.changing(form)}
    if applied is not None:
        new[0] = applied
    elif update is not None:
        assert job.rounding_key is not None
        rounded = round_rows(job.target, update.ids, update.values, job.rounding_key)
        new[0] = add_rows(job.target, update.replace(values=rounded))
    return written[STAMPS], new


def _is_narrow(table: Table) -> bool:
    return _dtypes.wide(table.dtype) != table.dtype


def _key(seed: _Seed) -> jax.Array:
    """A key for rounding. The extra 0 makes it differ from the key of `stochastic_rounding`."""
    return make_key(*seed, 0)
