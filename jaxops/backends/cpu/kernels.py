"""For each kernel in csrc/, the types that it accepts and how it is called."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._dtypes import KERNEL_FLOATS
from jaxops._types import Ids, PyTree, Rows, Shape, Shaped, Table
from jaxops.backends.cpu.call import Call, implements
from jaxops.backends.cpu.encode import encode
from jaxops.engine.run_rows import Rowwise, run_on_rows
from jaxops.engine.run_whole import run_on_whole
from jaxops.engine.vector_program import VectorProgram
from jaxops.lowering.after import wait_for
from jaxops.lowering.cut import cut_pieces
from jaxops.rows.accumulator.drain import drain
from jaxops.rows.accumulator.find import find
from jaxops.rows.accumulator.insert import insert
from jaxops.rows.add import add
from jaxops.rows.batch import Batch
from jaxops.rows.fill import fill_rows
from jaxops.rows.group import find_groups
from jaxops.rows.indexing import PAD
from jaxops.rows.merge_all import sum_groups
from jaxops.rows.pool import Pool, dots, pool_one
from jaxops.rows.read import read
from jaxops.rows.round import round_at
from jaxops.rows.stacks import row_axes_of
from jaxops.rows.sum import sum_terms
from jaxops.rows.vocabulary.admit import admit
from jaxops.rows.vocabulary.look_up import look_up
from jaxops.rows.write import write

# Smaller arrays stay in the cache between XLA's own passes, and XLA can fuse their neighbours in.
_MIN_WHOLE_VALUES = 2**15


def _hold_floats(*avals: Shaped) -> bool:
    """Whether a kernel can compute with all of these, and has anything to do."""
    return all(x.dtype in KERNEL_FLOATS and x.size > 0 for x in avals)


def _can_move(*tables: Shaped) -> bool:
    """Whether a kernel can copy rows of all these tables."""

    def is_known(dtype: np.dtype) -> bool:
        is_float8 = jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits == 8
        return dtype in KERNEL_FLOATS or dtype == jnp.int32 or is_float8

    return all(is_known(x.dtype) and x.size > 0 for x in tables)


def _are_large(*args: PyTree, **_: object) -> bool:
    arrays = jax.tree.leaves(args)
    return _hold_floats(*arrays) and arrays[0].size >= _MIN_WHOLE_VALUES


def _can_sum(batch: Batch) -> bool:
    return _hold_floats(batch.values) and batch.ids.size > 0


def _arrays(batch: Batch) -> list[jax.Array | None]:
    """In the order of csrc/merging/batch.h."""
    return [batch.ids, batch.bags, batch.weights, batch.values]


def _has_bags(x: Pool, *_: Shaped) -> bool:
    return _hold_floats(x.table) and x.ids.size > 0 and x.num_bags != 0


@implements(find)
@implements(look_up, version=2)
@implements(read, lambda table, ids: _can_move(table))
@implements(sum_terms, _are_large)
def _with_arrays_alone(*_: PyTree, **__: object) -> Call:
    return Call()


@implements(wait_for)
@implements(drain, lambda sums, *_, dtype: _hold_floats(sums, sums.update(dtype=dtype)))
def _overwriting_the_first(*_: PyTree, **__: object) -> Call:
    return Call(in_place={0: 0})


@implements(sum_groups, _can_sum)
def _sum_groups(batch: Batch) -> Call:
    return Call(arrays=_arrays(batch))


@implements(add, lambda table, batch: _hold_floats(table) and _can_sum(batch))
def _add(table: Table, batch: Batch) -> Call:
    row_axes = row_axes_of(table, batch.values)
    return Call([batch.is_merged], {0: 0}, {0: row_axes}, [table, *_arrays(batch)])


@implements(cut_pieces, lambda whole, **_: _can_move(whole))
def _cut(whole: jax.Array, *, axis: int, pieces: Sequence[tuple[int, Shape]]) -> Call:
    spans = (x for start, shape in pieces for x in (start, math.prod(shape[axis:])))
    return Call([math.prod(whole.shape[:axis]), math.prod(whole.shape[axis:]), *spans])


@implements(write, lambda table, ids, rows: _can_move(table))
def _write(table: Table, ids: Ids, rows: Rows) -> Call:
    return Call(in_place={0: 0}, row_axes={0: row_axes_of(table, rows)})


@implements(fill_rows, lambda ids, tables, values: _can_move(*tables, *values), version=2)
def _fill(ids: Ids, tables: list[Table], values: list[Rows]) -> Call:
    row_axes = dict(enumerate(map(row_axes_of, tables, values), 1))
    return Call(in_place={i: i - 1 for i in row_axes}, row_axes=row_axes)


@implements(find_groups)
def _group(ids: Ids, *, num_rows: int, may_have_gaps: bool) -> Call:
    return Call([num_rows])


@implements(pool_one, _has_bags)
@implements(dots, _has_bags)
def _pool(x: Pool, rows: Rows | None = None) -> Call:
    arrays = x.table, x.ids, x.bags, x.weights if rows is None else rows
    return Call([math.prod(x.bags_shape), math.prod(x.table.shape[1:])], arrays=arrays)


@implements(round_at, lambda table, ids, update, key: _hold_floats(table, update))
def _round(*_: jax.Array) -> Call:
    return Call(in_place={2: 0})


@implements(insert)
def _insert(*_: jax.Array) -> Call:
    return Call(in_place={0: 0, 1: 1})


@implements(admit, version=2)
def _admit(*args: PyTree) -> Call:
    """Three arguments and three results come first. It overwrites each later array but scalars."""
    changed = [i for i, x in enumerate(jax.tree.leaves(args)) if i >= 3 and x.ndim]
    return Call(in_place={i: result for result, i in enumerate(changed, 3)})


@implements(run_on_whole, _are_large)
def _update_whole(grad: jax.Array, *_: PyTree, program: VectorProgram) -> Call:
    in_place = {1 + table: i for i, (table, _) in enumerate(program.stores)}
    return Call(encode(program, math.prod(grad.shape[1:])), in_place)


@implements(run_on_rows, lambda work: work.suits_a_kernel, version=6)
def _update_rows(work: Rowwise) -> Call:
    """The kernel merges the batch itself, so XLA deletes a merge that nothing else reads."""
    program, batch = work.program, _arrays(work.batch)
    flags = PAD if work.num_rows is None else work.num_rows, work.batch.is_merged, work.keeps_order
    return Call(
        [*flags, *encode(program, math.prod(work.batch.values.shape[1:]))],
        in_place={len(batch) + table: 1 + i for i, (table, _) in enumerate(program.stores)},
        row_axes={len(batch) + table: work.row_axes for table in range(program.num_tables)},
        arrays=[*batch, *work.tables, *work.operands],
    )
