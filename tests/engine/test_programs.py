"""The machine that runs vector programs equals its references and float64 NumPy."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxops.engine.run_rows import Rowwise, run_on_rows
from jaxops.engine.run_whole import run_on_whole
from jaxops.engine.vector_program import Extent, Instruction, Op, VectorProgram, extent_of
from jaxops.rows.batch import Batch as KernelBatch
from jaxops.rows.indexing import zero_padding
from jaxops.rows.merge_all import merge_in_order
from tests.back_ends import BackEnds, assert_same, kernels_in, needs_kernels
from tests.batches import DTYPES, SIZES, batches, merged, padded, values_for
from tests.helpers import sweep
from tests.reference import PAD, f64

pytestmark = pytest.mark.filterwarnings(
    "ignore:(invalid value|overflow|divide by zero) encountered"
)

FLOAT32 = DTYPES[0]
# For each operation, its number of sources and its meaning for arrays of [rows, width].
MEANINGS = {
    Op.COPY: (1, np.positive),
    Op.ADD: (2, np.add),
    Op.SUB: (2, np.subtract),
    Op.MUL: (2, np.multiply),
    Op.DIV: (2, np.divide),
    Op.MAX: (2, np.maximum),
    Op.MIN: (2, np.minimum),
    Op.NEG: (1, np.negative),
    Op.ABS: (1, np.abs),
    Op.SIGN: (1, np.sign),
    Op.SQRT: (1, np.sqrt),
    Op.RSQRT: (1, lambda x: 1 / np.sqrt(x)),
    Op.EQ: (2, np.equal),
    Op.NE: (2, np.not_equal),
    Op.LT: (2, np.less),
    Op.LE: (2, np.less_equal),
    Op.NOT: (1, lambda x: 1 - x),
    Op.IS_FINITE: (1, np.isfinite),
    Op.SELECT: (3, lambda which, x, y: np.where(which == 0, x, y)),
    Op.ROUND_BFLOAT16: (1, lambda x: x.astype(jnp.bfloat16)),
    Op.ROUND_FLOAT16: (1, lambda x: x.astype(jnp.float16)),
    Op.ROW_SUM: (1, lambda x: x.sum(axis=1, keepdims=True)),
}


def for_inputs(program, *shapes):
    """The program, with the extents of inputs of these shapes. The first is the gradient's."""
    lists = {sources[1] for op, sources in program.instructions if op is Op.LOOK_UP}
    inputs = (Extent.LIST if i in lists else extent_of(x, shapes[0]) for i, x in enumerate(shapes))
    return program._replace(inputs=tuple(inputs))


def on_whole(program, grad, arrays, operands):
    program = for_inputs(program, *(x.shape for x in (grad, *arrays, *operands)))
    return run_on_whole(grad, arrays, operands, program=program)


def on_rows(program, ids, values, tables, operands):
    batch, rows = KernelBatch(ids, values), [(len(ids), *x.shape[1:]) for x in tables]
    program = for_inputs(program, values.shape, *rows, *(x.shape for x in operands))
    merged = merge_in_order(batch, len(tables[0]))
    ids, stored, update, _ = run_on_rows(
        Rowwise(program, batch, merged, tables, operands, len(tables[0]))
    )
    return ids, stored, None if update is None else zero_padding(ids, update)


ON_ROWS = BackEnds(on_rows, 0)
ON_WHOLE = BackEnds(on_whole, 0)


def evaluate(program, inputs, shape):
    """Every value of the program, for inputs that broadcast to rows of this shape."""
    flat = shape[0], int(np.prod(shape[1:]))
    values = [f64(x) if x.ndim == 0 else f64(x).reshape(len(x), x[:1].size or 1) for x in inputs]
    values = [np.broadcast_to(x, flat) if flat[0] else np.zeros(flat) for x in values]
    for op, sources in program.instructions:
        values.append(np.broadcast_to(f64(MEANINGS[op][1](*(values[i] for i in sources))), flat))
    return [x.reshape(shape) for x in values]


def expected_on_rows(program, batch, tables, operands):
    ids, sums = merged(batch)
    length = len(batch.ids)
    operands = [x[: len(ids)] if x.shape[:1] == (length,) else x for x in operands]
    values = evaluate(program, [sums, *(x[ids] for x in tables), *operands], sums.shape)
    stored = []
    for table, source in program.stores:
        stored.append(tables[table].copy())
        rows = values[source]
        stored[-1][ids] = rows[(slice(None), *[0] * (rows.ndim - stored[-1].ndim))]
    update = program.update and padded(values[program.update[0]], length, 0).astype(
        program.update[1]
    )
    return padded(ids, length, PAD), stored, update


def assert_agrees(actual, expected):
    """As close as one rounding to the dtype allows, with NaN and infinity in the same places."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    eps = 4 * float(jnp.finfo(actual.dtype).eps)
    np.testing.assert_allclose(f64(actual), f64(expected), rtol=eps, atol=eps)


def check_on_rows(program, batch, tables, operands):
    ids, stored, update = expected_on_rows(program, batch, tables, operands)
    for result in ON_ROWS(program, batch.ids, batch.rows, tables, operands):
        assert_same(result[0], ids)
        for (table, _), actual, expected in zip(program.stores, result[1], stored, strict=True):
            assert_agrees(actual, expected)
            assert_same(
                np.delete(actual, ids[ids != PAD], 0), np.delete(tables[table], ids[ids != PAD], 0)
            )
        if program.update:
            assert_agrees(result[2], update)


def test_every_operation_has_a_meaning_here():
    assert set(MEANINGS) == set(Op) - {Op.LOOK_UP, Op.ROUND_AT_RANDOM}  # Those have own tests.


@pytest.mark.parametrize(
    "op", [op for op in MEANINGS if op is not Op.ROW_SUM], ids=lambda op: op.name
)
def test_each_operation_on_every_combination_of_special_values(op):
    special = [0, -0.0, 1, -1, 0.3, -2.5, 1.00390625, 65520, 1e-7, 1e15, np.inf, -np.inf, np.nan]
    inputs = [np.resize(x, 2**15 + 5).astype(np.float32) for x in np.meshgrid(*[special] * 3)]
    program = VectorProgram(
        (), 2, (Instruction(op, (0, 1, 2)[: MEANINGS[op][0]]),), ((0, 3),), None
    )
    expected = evaluate(program, inputs, inputs[0].shape)[-1].astype(np.float32)
    for (result,) in ON_WHOLE(program, inputs[0], inputs[1:], []):
        np.testing.assert_allclose(result, expected, rtol=3e-7)


# With s and t the tables: s = a * s + |g|; t = t + sum(g); update = g * scale / sqrt(s + 1) * gain.
# A GPU's plain rsqrt is off by two last bits, which a final sum could cancel into many more.
SAMPLE = VectorProgram(
    inputs=(),
    num_tables=2,
    instructions=tuple(
        Instruction(op, tuple(sources))
        for op, *sources in [
            (Op.MUL, 3, 1),
            (Op.ABS, 0),
            (Op.ADD, 7, 8),
            (Op.COPY, 0),
            (Op.ROW_SUM, 10),
            (Op.ADD, 2, 11),
            (Op.ADD, 9, 4),
            (Op.SQRT, 13),
            (Op.MUL, 0, 5),
            (Op.DIV, 15, 14),
            (Op.MUL, 16, 6),
        ]
    ),
    stores=((0, 9), (1, 12)),
    update=(17, FLOAT32),
)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(data=st.data())
def test_an_update_of_rows_with_every_kind_of_table_and_operand(dtype, data):
    batch = data.draw(batches(dtype, SIZES[2:]))
    shape, length = batch.table.shape, len(batch.ids)
    tables = [np.abs(batch.table), data.draw(values_for(shape[:1], np.float32))]
    per_row, for_all = (length,), (1, *shape[1:])
    operands = [np.array(0.5, dtype), np.array(1, np.float32)]
    operands += [data.draw(values_for(shape, dtype)) for shape in (per_row, for_all)]
    check_on_rows(SAMPLE._replace(update=(17, dtype)), batch, tables, operands)


@st.composite
def programs(draw, num_tables, has_rows):
    """Of operations that keep multiples of 1/8 exact, so that no rounding can flip a comparison."""
    inexact = {Op.MUL, Op.DIV, Op.SQRT, Op.RSQRT, Op.ROUND_BFLOAT16, Op.ROUND_FLOAT16}
    ops = [op for op in MEANINGS if op not in inexact and (has_rows or op is not Op.ROW_SUM)]
    first, instructions = num_tables + 2, []
    for op in draw(st.lists(st.sampled_from(ops), min_size=1, max_size=14)):
        last = first + len(instructions) - 1
        sources = st.one_of(st.just(last), st.integers(0, last))
        if op is Op.ROW_SUM:
            instructions.append(Instruction(Op.COPY, (draw(st.integers(0, first - 1)),)))
            sources = st.just(last + 1)
        instructions.append(Instruction(op, tuple(draw(sources) for _ in range(MEANINGS[op][0]))))
    results = st.integers(first, first + len(instructions) - 1)
    changed = draw(st.sets(st.integers(0, num_tables - 1), min_size=1))
    stores = tuple((table, draw(results)) for table in sorted(changed))
    update = draw(st.none() | st.tuples(results, st.sampled_from(DTYPES))) if has_rows else None
    return VectorProgram((), num_tables, tuple(instructions), stores, update)


@given(programs(2, has_rows=True), st.sampled_from(DTYPES), st.data())
@settings(max_examples=settings().max_examples // 2)
@pytest.mark.sweep
def test_random_programs_on_rows(program, dtype, data):
    batch = data.draw(batches(dtype, SIZES[2:]))
    tables = [batch.table, data.draw(values_for(batch.table.shape, np.float32))]
    check_on_rows(program, batch, tables, [np.array(0.5, np.float32)])


@pytest.mark.parametrize("row", sweep([(), (5,), (16,), (48,), (4, 32)], []), ids=str)
@given(data=st.data())
@settings(max_examples=settings().max_examples // 3)
def test_random_sums_and_products_with_values_that_are_looked_up_by_row(row, data):
    """Tables: 1 has rows, and 2 holds int32 keys. Operands: 3 is an int32; 4 and 5 are lists."""
    rng = np.random.default_rng(data.draw(st.integers(0, 2**31)))
    ids = rng.permutation(900)[:700].astype(np.int32)
    grad, table = (rng.integers(-1, 2, (n, *row)).astype(np.float32) for n in (700, 900))
    keys = rng.choice([-(2**31), -1, 0, 1, 2, 350, 699, 2**24 + 1, PAD], 900).astype(np.int32)
    lists = [rng.integers(-2, 3, n).astype(np.float32) for n in (3, 700)]
    values = {0: f64(grad), 1: f64(table[ids])}
    instructions = [Instruction(Op.COPY, (3,))]
    ops = st.lists(st.sampled_from([Op.LOOK_UP, Op.ADD, Op.MUL, Op.SUB]), max_size=14)
    for op in [Op.LOOK_UP, Op.LOOK_UP, *data.draw(ops), Op.ADD]:
        if op is Op.LOOK_UP:
            sources = 2, 4 + len(instructions) % 2  # A program reads each of its lists.
            found = np.take(lists[sources[1] - 4], keys[ids], mode="clip")
            value = f64(found).reshape(-1, *[1] * len(row))
        else:
            some = st.sampled_from(sorted(values, reverse=True))
            sources = data.draw(st.permutations([max(values), data.draw(some)]))
            value = MEANINGS[op][1](*(values[i] for i in sources))
        values[6 + len(instructions)] = value
        instructions.append(Instruction(op, tuple(sources)))
    stored, last = data.draw(st.sampled_from(sorted(values)[2:])), max(values)
    program = VectorProgram((), 2, tuple(instructions), ((0, stored), (1, 6)), (last, FLOAT32))
    new_table, new_keys = table.copy(), keys.copy()
    new_table[ids], new_keys[ids] = values[stored], 2**24 + 3
    for _, tables, update in ON_ROWS(
        program, ids, grad, [table, keys], [np.int32(2**24 + 3), *lists]
    ):
        assert_agrees(tables[0], new_table)
        assert_same(tables[1], new_keys)
        assert_agrees(update, np.broadcast_to(values[last], grad.shape).astype(np.float32))


@given(programs(2, has_rows=False), st.sampled_from([(2**15,), (3, 90_001)]), st.data())
@settings(max_examples=settings().max_examples // 2)
def test_random_programs_on_whole_arrays(program, shape, data):
    inputs = [data.draw(values_for(shape, data.draw(st.sampled_from(DTYPES)))) for _ in range(3)]
    scalar = np.array(0.5, np.float32)
    values = evaluate(program, [*inputs, scalar], shape)
    for results in ON_WHOLE(program, inputs[0], inputs[1:], [scalar]):
        for (table, source), result in zip(program.stores, results, strict=True):
            assert_agrees(result, values[source].astype(inputs[1 + table].dtype))


@needs_kernels
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_these_tests_reach_the_kernels(dtype):
    ones = functools.partial(np.ones, dtype=dtype)
    program = VectorProgram((), 1, (Instruction(Op.ADD, (0, 1)),), ((0, 2),), None)
    rows = ON_ROWS.native.lower(program, np.zeros(2, np.int32), ones(2), [ones(9)], [])
    assert kernels_in(rows.compile()) == ["update_rows"]
    whole = ON_WHOLE.native.lower(program, ones(2**15), [ones(2**15)], [])
    assert kernels_in(whole) == ["update_whole"]
