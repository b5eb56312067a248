"""Moving rows of an offloaded table to the device and back. XLA does this for any other table."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._types import Ids, PyTree, Rows, Table
from jaxops.backends.cuda.call import implements
from jaxops.backends.cuda.offloaded import Fetched, Offloaded, is_offloaded
from jaxops.backends.cuda.resets import can_fill, filled
from jaxops.backends.cuda.sets import enter, fits_a_set
from jaxops.rows.fetch import fetch_rows
from jaxops.rows.indexing import PAD
from jaxops.rows.read import read
from jaxops.rows.write import write


def _can_copy(table: PyTree, ids: PyTree, *_: object) -> bool:
    return is_offloaded(table) and can_fill(ids, [table])


def _can_fetch(tables: PyTree, ids: PyTree, row_axes: int) -> bool:
    return fits_a_set(ids) and all(_can_copy(x, ids) and not x.fetched for x in tables)


@implements(read, _can_copy)
def _read(table: Table, ids: Ids) -> Rows:
    sources = jnp.clip(ids.ravel(), 0, len(table) - 1)
    (rows,) = _copied([table], lax.iota(jnp.int32, ids.size), sources)
    return rows.reshape(*ids.shape, *table.shape[1:])


@implements(write, _can_copy)
def _write(table: Table, ids: Ids, rows: Rows) -> Table:
    return filled([(table, rows)], ids, None)[0]


@implements(fetch_rows, _can_fetch)
def _fetch(tables: list[Offloaded], ids: Ids, row_axes: int) -> list[Offloaded]:
    num_rows, row = math.prod(tables[0].shape[:row_axes]), tables[0].shape[row_axes:]
    found = enter(ids, num_rows)
    positions = jnp.where(found.distinct == PAD, PAD, found.firsts)
    flat = [x.replace(shape=(num_rows, *row)) for x in tables]
    pairs = zip(tables, _copied(flat, positions, found.distinct), strict=True)
    return [x.replace(fetched=Fetched(rows, found.distinct, found.set)) for x, rows in pairs]


def put_back(table: Offloaded) -> Table:
    """The array in the host's memory, with any fetched rows written to it."""
    if not table.fetched:
        return table.host
    whole: PyTree = table.replace(fetched=None)
    written: PyTree = _write(whole, table.fetched.ids, table.fetched.rows)
    return written.host


def _copied(tables: PyTree, positions: Ids, ids: Ids) -> list[Rows]:
    """A row of each table for each id. Where a position is `PAD`, that row may be anything."""
    results: PyTree = (jax.ShapeDtypeStruct((len(ids), *x.shape[1:]), x.dtype) for x in tables)
    return filled(list(zip(results, tables, strict=True)), positions, ids)
