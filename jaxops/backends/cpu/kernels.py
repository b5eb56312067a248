"""For each kernel in csrc/, the types that it accepts and how it is called."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxops._dtypes import KERNEL_FLOATS
from jaxops._types import Aval, Shape
from jaxops.backends.cpu.call import Call, implements
from jaxops.backends.cpu.encode import encode
from jaxops.engine.run_rows import NUM_MERGED, UPDATE_ROWS, suits_a_kernel
from jaxops.engine.run_whole import UPDATE_WHOLE
from jaxops.engine.vector_program import VectorProgram
from jaxops.lowering.after import AFTER
from jaxops.lowering.cut import CUT
from jaxops.rows.accumulator.drain import DRAIN
from jaxops.rows.accumulator.find import FIND
from jaxops.rows.accumulator.insert import INSERT
from jaxops.rows.add import ADD
from jaxops.rows.batch import NUM_OPERANDS
from jaxops.rows.fill import FILL, with_values
from jaxops.rows.group import GROUP
from jaxops.rows.indexing import PAD
from jaxops.rows.merge_all import SUM_GROUPS
from jaxops.rows.pool import DOTS, POOL, bags_shape
from jaxops.rows.read import READ
from jaxops.rows.round import ROUND
from jaxops.rows.stacks import row_axes_of
from jaxops.rows.sum import SUM
from jaxops.rows.vocabulary.admit import ADMIT, changed_arrays
from jaxops.rows.vocabulary.look_up import LOOK_UP
from jaxops.rows.write import WRITE

# Smaller arrays stay in the cache between XLA's own passes, and XLA can fuse their neighbours in.
_MIN_WHOLE_VALUES = 2**15


def _hold_floats(*avals: Aval) -> bool:
    """Whether a kernel can compute with all of these, and has anything to do."""
    return all(x.dtype in KERNEL_FLOATS and x.size > 0 for x in avals)


def _can_move(*tables: Aval) -> bool:
    """Whether a kernel can copy rows of all these tables."""

    def is_known(dtype: np.dtype) -> bool:
        is_float8 = jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits == 8
        return dtype in KERNEL_FLOATS or dtype == jnp.int32 or is_float8

    return all(is_known(x.dtype) and x.size > 0 for x in tables)


def _are_large(*arrays: Aval, **_: object) -> bool:
    return _hold_floats(*arrays) and arrays[0].size >= _MIN_WHOLE_VALUES


def _has_bags(table: Aval, ids: Aval, *_: Aval, num_bags: int | None) -> bool:
    return _hold_floats(table) and ids.size > 0 and num_bags != 0


@implements(FIND)
@implements(LOOK_UP, version=2)
@implements(READ, lambda table, ids: _can_move(table))
@implements(SUM, _are_large)
@implements(SUM_GROUPS, lambda ids, bags, weights, values: _hold_floats(values) and ids.size > 0)
def _with_arrays_alone(*_: Aval, **__: object) -> Call:
    return Call()


@implements(AFTER)
@implements(DRAIN, lambda sums, *_, dtype: _hold_floats(sums, sums.update(dtype=dtype)))
def _overwriting_the_first(*_: Aval, **__: object) -> Call:
    return Call(in_place={0: 0})


@implements(ADD, lambda table, ids, *rest, **_: _hold_floats(table, rest[-1]) and ids.size > 0)
def _add(table: Aval, *batch: Aval, is_merged: bool) -> Call:
    return Call([is_merged], in_place={0: 0}, row_axes={0: row_axes_of(table, batch[-1])})


@implements(CUT, lambda whole, **_: _can_move(whole))
def _cut(whole: Aval, *, axis: int, pieces: Sequence[tuple[int, Shape]]) -> Call:
    spans = (x for start, shape in pieces for x in (start, math.prod(shape[axis:])))
    return Call([math.prod(whole.shape[:axis]), math.prod(whole.shape[axis:]), *spans])


@implements(WRITE, lambda table, ids, rows: _can_move(table))
def _write(table: Aval, ids: Aval, rows: Aval) -> Call:
    return Call(in_place={0: 0}, row_axes={0: row_axes_of(table, rows)})


@implements(FILL, lambda ids, *arrays: _can_move(*arrays), version=2)
def _fill(ids: Aval, *arrays: Aval) -> Call:
    row_axes = {i: row_axes_of(*pair) for i, pair in enumerate(with_values(arrays), 1)}
    return Call(in_place={i: i - 1 for i in row_axes}, row_axes=row_axes)


@implements(GROUP)
def _group(ids: Aval, *, num_rows: int, may_have_gaps: bool) -> Call:
    return Call([num_rows])


@implements(POOL, _has_bags)
@implements(DOTS, _has_bags)
def _pool(table: Aval, ids: Aval, *_: Aval, num_bags: int | None) -> Call:
    return Call([math.prod(bags_shape(ids, num_bags)), math.prod(table.shape[1:])])


@implements(ROUND, lambda table, ids, update, key: _hold_floats(table, update))
def _round(*_: Aval) -> Call:
    return Call(in_place={2: 0})


@implements(INSERT)
def _insert(*_: Aval) -> Call:
    return Call(in_place={0: 0, 1: 1})


@implements(ADMIT, version=2)
def _admit(keys: Aval, where: Aval, now: Aval, *state: Aval) -> Call:
    return Call(in_place={3 + i: 3 + k for k, i in enumerate(changed_arrays(state))})


@implements(UPDATE_WHOLE, _are_large)
def _update_whole(grad: Aval, *_: Aval, program: VectorProgram) -> Call:
    in_place = {1 + table: i for i, (table, _) in enumerate(program.stores)}
    return Call(encode(program, math.prod(grad.shape[1:])), in_place)


@implements(UPDATE_ROWS, suits_a_kernel, version=5)
def _update_rows(
    *avals: Aval,
    program: VectorProgram,
    num_rows: int | None,
    row_axes: int,
    is_merged: bool,
    keeps_order: bool,
) -> Call:
    """The kernel merges the batch itself, so XLA deletes a merge that nothing else reads."""
    width = math.prod(avals[NUM_MERGED + NUM_OPERANDS - 1].shape[1:])
    return Call(
        [PAD if num_rows is None else num_rows, is_merged, keeps_order, *encode(program, width)],
        in_place={NUM_OPERANDS + table: 1 + i for i, (table, _) in enumerate(program.stores)},
        row_axes={NUM_OPERANDS + table: row_axes for table in range(program.num_tables)},
        first=NUM_MERGED,
    )
