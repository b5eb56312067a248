"""Writing what rows have missed into a table and its slots, or into copies of them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _dtypes
from jaxops._static import STATIC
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

# A pass over a table takes this many values at a time. If it took all at once, XLA would copy the
# table and each slot.
_CHUNK_VALUES = 2**20
# A copy is quickest in one piece, but XLA then holds up to 15 factors for each row. With fewer
# values than this in a row, those would outweigh half a slot, so such a table is copied in chunks.
_WIDE = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Behind:
    """A table whose rows may have missed steps."""

    form: Form = dataclasses.field(metadata=STATIC)
    ring: Ring
    arrays: list[Table]
    """The table, and then its slots."""
    seed: tuple[jax.Array, jax.Array | int]
    """The step count and the table's position, which seed the rounding of a 16-bit table."""

    def having(self, done: CaughtUp) -> "Behind":
        arrays = [done[1].get(k, x) for k, x in enumerate(self.arrays)]
        return Behind(self.form, self.ring._replace(stamps=done[0]), arrays, self.seed)

    def restarted(self) -> "Behind":
        """A fresh ring agrees with that of `init`, as a grown table needs."""
        return dataclasses.replace(self, ring=_restarted(self.ring))

    @property
    def key(self) -> jax.Array:
        """The extra 0 makes it differ from the key of `stochastic_rounding`."""
        return make_key(*self.seed, 0)

    @property
    def chunks(self) -> tuple[int, int]:
        """The number of rows in each chunk of a pass over the table, and the number of chunks."""
        num_rows, width = (
            self.ring.stamps.size,
            math.prod(self.arrays[0].shape[self.form.row_axes :]),
        )
        length = max(min(_CHUNK_VALUES // max(width, 1), num_rows), 1)
        return length, -(-num_rows // length)


_restarted = jax.jit(ring.restarted)


@jax.jit
def catch_up_some(tables: Sequence[Behind], ids: Sequence[Ids]) -> list[CaughtUp]:
    """Takes all the tables at once, so that on a GPU they can share launches."""
    if any(mesh.is_sharded(x.arrays[0]) for x in tables):
        # Only its owner knows if a row is stale. It costs less to catch them all up than to ask.
        return _catch_up(tables, ids, are_merged=False)
    queries = [Query(x.ring.stamps, x.ring.position, y) for x, y in zip(tables, ids, strict=True)]
    return _catch_up(tables, [x.ids for x in stale_rows(queries)])


@jax.jit
def catch_up_all(x: Behind) -> CaughtUp:
    if mesh.is_sharded(x.arrays[0]) or x.ring.stamps.size == 0:
        return catch_up_copy(x)
    length, num_chunks = x.chunks

    def chunk(i: jax.Array, done: CaughtUp) -> CaughtUp:
        offsets, first = jnp.arange(length, dtype=jnp.int32), jnp.int32(i) * length
        ids = jnp.where(offsets < x.ring.stamps.size - first, first + offsets, PAD)
        return _catch_up([x.having(done)], [ids])[0]

    moving = {k: x.arrays[k] for k in ring.changing(x.form)}
    return lax.fori_loop(0, num_chunks, chunk, (x.ring.stamps, moving))


def catch_up_copy(x: Behind) -> CaughtUp:
    """As `catch_up_all`, but no new array is computed from another, so an unused one is dropped."""
    # On a mesh, taking all rows at once keeps each on its own device.
    is_wide = math.prod(x.arrays[0].shape[x.form.row_axes :]) >= _WIDE
    if mesh.is_sharded(x.arrays[0]) or is_wide or x.ring.stamps.size <= _CHUNK_VALUES:
        return x.ring.stamps, _now(x, x.ring.stamps, x.arrays)
    stamps, *flat = (lax.collapse(y, 0, x.form.row_axes) for y in (x.ring.stamps, *x.arrays))
    length, num_chunks = x.chunks

    def chunk(i: jax.Array, done: dict[int, Table]) -> dict[int, Table]:
        first = jnp.minimum(jnp.int32(i) * length, len(stamps) - length)
        part, *rows = (lax.dynamic_slice_in_dim(y, first, length) for y in (stamps, *flat))
        new = _now(x, part, rows, first + jnp.arange(length, dtype=jnp.int32))
        return {k: lax.dynamic_update_slice_in_dim(done[k], new[k], first, 0) for k in done}

    blank = {k: jnp.empty_like(flat[k]) for k in ring.changing(x.form)}
    new = lax.fori_loop(0, num_chunks, chunk, blank)
    return x.ring.stamps, {k: y.reshape(x.arrays[k].shape) for k, y in new.items()}


def _now(x: Behind, stamps: jax.Array, rows: list[Rows], ids: Ids | None = None) -> dict[int, Rows]:
    """Rows of each array, caught up. Without `ids`, they are the whole table."""
    old, new = rows[0], ring.missed(x.ring, x.form, stamps, rows)
    if _is_narrow(old):
        key = x.key
        new[0] = round_whole(old, new[0], key) if ids is None else round_for(old, ids, new[0], key)
    new[0] = old.astype(new[0].dtype) + new[0]
    return {k: y.astype(rows[k].dtype) for k, y in new.items()}


def _catch_up(
    tables: Sequence[Behind], ids: Sequence[Ids], are_merged: bool = True
) -> list[CaughtUp]:
    rules = [functools.partial(_rule, x.form, x.ring) for x in tables]
    jobs = [_job(x, y, are_merged) for x, y in zip(tables, ids, strict=True)]
    return list(map(_result, (x.form for x in tables), jobs, update_tables(rules, jobs)))


def _job(x: Behind, ids: Ids, are_merged: bool) -> Job:
    table, stamps = x.arrays[0], x.ring.stamps
    no_gradient = Batch.of_zeros(ids, table.shape[x.form.row_axes :], x.ring.probes.dtype)
    named = {str(k): y for k, y in enumerate(x.arrays)} | {STAMPS: stamps}
    job = Job(no_gradient.replace(is_merged=are_merged), stamps.shape, named)
    return job._replace(target=table, rounding_key=x.key) if _is_narrow(table) else job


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
