"""What is particular to the CUDA kernels. Every test that uses `BackEnds` runs them too."""

import dataclasses
import functools
import json
import re
from unittest import mock

import jax
import jax.numpy as jnp
import kernel_checks
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from jaxops.backends.cuda import nvrtc
from jaxops.backends.cuda.tuning import TUNING, Tuning
from jaxops.engine.rule import Change, Job
from jaxops.engine.run_rows import Rowwise, run_on_rows
from jaxops.engine.update import update_table, update_tables
from jaxops.engine.vector_program import Extent, Instruction, Op, VectorProgram
from jaxops.rows.add import add_rows
from jaxops.rows.batch import Batch
from jaxops.rows.merge_all import merge_all
from jaxops.rows.pool import pool
from jaxops.rows.round import round_rows
from tests import reference
from tests.back_ends import (
    BackEnds,
    assert_same,
    launches_of,
    needs_cuda,
    on_cuda,
    with_cuda_kernels,
)
from tests.batches import DTYPES, ids_for, values_for
from tests.engine.test_programs import MEANINGS
from tests.helpers import assert_close, normal, spec, sweep
from tests.reference import PAD

pytestmark = [
    needs_cuda,
    pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered"),
    pytest.mark.usefixtures("standard_promotion"),
]


@pytest.mark.sweep
def test_the_digests_that_a_gpu_is_held_to_are_the_emulators():
    found, used = {}, set()
    for name, (fun, args) in kernel_checks.all_checks().items():
        used.update(launches_of(fun, *args))
        # The paths for large batches must give the bits of those that a GPU takes for these.
        with with_cuda_kernels(), mock.patch.multiple(TUNING, **dataclasses.asdict(Tuning())):
            found[name] = kernel_checks.digest(jax.jit(functools.partial(fun))(*args))
        assert kernel_checks.digest(on_cuda(fun, *args)) == found[name], name
    assert found == kernel_checks.emulated_digests(), json.dumps(found, indent=2)
    sources = "".join(x.read_text("utf-8") for x in nvrtc.HEADERS.parent.glob("*.py"))
    names = re.findall(r'(?:Kernel|run|for_newcomers)\(\s*"(\w+)"', sources)
    assert used == set(names) - {"double", "trial"}  # An example, and the trial's own.


MERGE = BackEnds(lambda batch: merge_all([batch], nums_rows=(50,))[0])
POOL = BackEnds(pool)
# Around the sizes of both levels of block sums.
RUN_LENGTHS = st.sampled_from([1, 2, 5, 31, 32, 33, 63, 64, 97, 1023, 1024, 1025, 2047, 2048, 4200])


@pytest.mark.parametrize("length", sweep([100, 900, 17_000], always=[17_000]))
@given(st.lists(RUN_LENGTHS, min_size=1, max_size=30), st.data())
@settings(max_examples=settings().max_examples // 3)
def test_a_run_is_summed_wherever_it_lies_among_the_blocks(length, runs, data):
    ids = np.full(length, data.draw(st.sampled_from([PAD, -1, 49, 50])), np.int32)
    real = np.repeat(np.arange(len(runs)), runs)[:length]
    ids[: len(real)] = real
    ids, rows = np.random.default_rng(0).permutation(ids), data.draw(values_for((length, 6), "f4"))
    is_real, sums = (ids >= 0) & (ids < 50), np.zeros((50, 6), np.float32)
    np.add.at(sums, ids[is_real], rows[is_real])
    for merged in MERGE(Batch(ids, rows)):
        is_listed = merged.ids != PAD
        assert sorted(merged.ids[is_listed]) == sorted(set(ids[is_real]))
        assert_same(merged.values[is_listed], sums[merged.ids[is_listed]])
        assert not merged.values[~is_listed].any()


def test_tables_with_over_2_to_the_32_rows_between_them_are_kept_apart():
    ids = np.resize(np.int32([PAD - 1, 0, PAD, -1, PAD - 1, 5]), 1200)
    batches = [Batch(np.roll(ids, i), np.full(1200, i + 1, np.float32)) for i in range(5)]
    for i, merged in enumerate(on_cuda(lambda x: merge_all(x, nums_rows=(None,) * 5), batches), 1):
        found = dict(zip(merged.ids.tolist(), merged.values.tolist(), strict=True))
        assert found == {0: 200 * i, 5: 200 * i, PAD - 1: 400 * i, PAD: 0}


SPECIAL = np.float32(
    [0, -0.0, 1, -1, 0.3, -2.5, 1.00390625, 65520, 1e-7, 1e15, np.inf, -np.inf, np.nan]
)
ELEMENTWISE = [op for op in Op if op not in (Op.ROW_SUM, Op.LOOK_UP, Op.ROUND_AT_RANDOM)]


@pytest.mark.parametrize("width", sweep([13, 1], always=[13]))
def test_each_instruction_has_the_references_result_at_special_values_and_signed_zeros(width):
    sources = [x.reshape(-1, width) for x in np.meshgrid(*[SPECIAL] * 3)]
    instructions = tuple(Instruction(op, (1, 2, 3)[: MEANINGS[op][0]]) for op in ELEMENTWISE)
    count = 3 + len(ELEMENTWISE)
    stores = tuple((table, count - 2 + table) for table in range(3, count))
    program = VectorProgram((Extent.FULL,) * (1 + count), count, instructions, stores, None)

    def run(batch, tables):
        return run_on_rows(Rowwise(program, batch, batch, tables, [], len(batch.ids))).stores

    batch = Batch(np.arange(len(sources[0]), dtype=np.int32), sources[0], is_merged=True)
    expected, actual, *_ = BackEnds(run)(batch, sources + sources[:1] * len(ELEMENTWISE))
    for op, ours, theirs in zip(ELEMENTWISE, actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=3e-7, err_msg=op.name)
        assert np.array_equal(*(np.signbit(x[x == x]) for x in (ours, theirs))), op.name


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_every_16_bit_value_is_widened_and_every_tie_rounded_to_even(dtype):
    def converted(values, dtype):
        rows = np.resize(values, (-(-len(values) // 64), 64))
        batch = Batch(np.arange(len(rows), dtype=np.int32), rows, is_merged=True)
        # -0 is the one number whose sum with any other is that other.
        return on_cuda(add_rows, np.full(rows.shape, -0.0, dtype), batch).ravel()[: len(values)]

    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = halves.astype(np.float32)
    assert_same(converted(halves, np.float32), wide)
    ordered = np.sort(wide[np.isfinite(wide)].astype(float))
    ordered = np.append(ordered, 2 * ordered[-1] - ordered[-2])
    ties = ((ordered[1:] + ordered[:-1]) / 2).astype(np.float32)
    values = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    values = np.append(values, np.float32([1e-45, 1e5, 3.4e38]))
    assert_same(converted(values, dtype), values.astype(dtype))


@pytest.mark.parametrize("dtype", sweep(DTYPES[1:], always=DTYPES[1:2]), ids=str)
def test_rounding_at_random_is_the_references_where_lost_bits_or_the_range_decide(dtype):
    # Lost bits decide for a few values in a million. Powers of two have a smaller gap below them.
    rng, shape, info = np.random.default_rng(0), (16_384, 150), jnp.finfo(dtype)
    old = rng.choice([-1, 1], shape) * rng.choice([1, 1.5, 2 - float(info.eps)], shape)
    scales = 2.0 ** rng.integers(max(info.minexp - 12, -60), info.maxexp, (len(old), 1))
    update = rng.standard_normal(shape) * 2.0 ** rng.integers(-26, 4, shape) * scales
    update[0, :3] = np.nan, np.inf, -np.inf
    table, ids, key = (old * scales).astype(dtype), np.arange(len(old), dtype=np.int32), np.int32(7)

    def in_the_kernel(table, batch, key):
        job = Job(batch, table.shape[:1], {}, table, key)
        return update_table(lambda grad, _: Change({}, grad), job).applied

    batch = Batch(ids, update.astype(np.float32), is_merged=True)
    assert launches_of(in_the_kernel, table, batch, key) == ["update"]
    rounded = np.asarray(jax.jit(round_rows)(table, ids, batch.values, key))
    expected = (table.astype(np.float32) + rounded).astype(dtype)
    assert_same(on_cuda(in_the_kernel, table, batch, key), expected)


@pytest.mark.parametrize("width", sweep([200, 257, 1100, 4100], always=[257]))
def test_one_sum_along_a_row_may_depend_on_another_however_wide_the_row(width):
    tx = jaxops.rowwise_adagrad(0.5, 0.1, weight_decay=0.1, max_norm=12.0)

    def step(table, ids, rows):
        update, state = tx.update(jaxops.RowSparse(ids, rows, table.shape), tx.init(table), table)
        return table + update, state

    args = normal(0, 30, width), np.arange(50, dtype=np.int32) % 23, normal(1, 50, width)
    expected, actual, *_ = BackEnds(step)(*args)
    assert_close(actual, expected)
    assert launches_of(step, *args) == ["sort", "update"]


@pytest.mark.parametrize("width", [64, 2048])
def test_every_lane_reads_a_rows_own_number_before_one_overwrites_it(width):
    def rule(grad, rows):
        return Change({"table": rows["count"][:, None] * grad, "count": rows["count"] + 1})

    def step(arrays, batch):
        return update_table(rule, Job(batch, (1,), arrays)).tables

    arrays = {"table": np.zeros((1, width), "f4"), "count": np.ones(1, "f4")}
    new = on_cuda(step, arrays, Batch(np.int32([0, 0]), np.ones((2, width), "f4")))
    assert (new["table"] == 2).all()
    assert new["count"] == 2


@pytest.mark.parametrize("length", sweep([256, 257, 9000], always=[257]))
@given(data=st.data())
@settings(max_examples=settings().max_examples // 6)
def test_long_bags(length, data):
    table, ids = data.draw(values_for((40, 3, 2), "f4")), data.draw(ids_for(40, 2 * length))
    weights = np.resize(np.float32([1, -0.5, 0, 2]), len(ids))
    sums = reference.embedding_bag(table, ids, weights, np.arange(len(ids)) // length, 2, "sum")
    for result in POOL(table, ids.reshape(2, 1, length), weights.reshape(2, 1, length)):
        np.testing.assert_array_equal(result[:, 0], sums)


@pytest.mark.parametrize("dtype", ["float64", "complex64", "float8_e4m3fn"])
@pytest.mark.usefixtures("x64")
def test_a_table_of_another_dtype_gets_the_plain_forms_and_its_neighbour_the_kernels(dtype):
    def step(tables, ids):
        rules = [lambda grad, rows: Change({"x": grad.astype(rows["x"].dtype)})] * 2
        jobs = [Job(Batch(ids, x[:3]), (9,), {"x": x}) for x in tables]
        return [x.tables["x"] for x in update_tables(rules, jobs)]

    args = [np.ones((9, 2), x) for x in ("float32", dtype)], np.int32([4, PAD, 4])
    expected = np.where(np.arange(9) == 4, 2, 1).repeat(2).reshape(9, 2)
    assert_same(on_cuda(step, *args), [expected.astype(x.dtype) for x in args[0]])
    assert launches_of(step, *args).count("update") == 1


def test_an_export_has_no_kernel():
    tx = jaxops.lazy(optax.adam(0.1))

    def step(table, ids):
        grad = jaxops.sparse_grad(lambda x: jnp.sum(x[ids].sum(1) ** 2), True)(table)
        return table + tx.update(grad, tx.init(table), table)[0]

    args = spec(90, 8), spec(10, 3, dtype="int32")
    assert launches_of(step, *args) == ["pool", "sort", "update"]
    with with_cuda_kernels():
        assert (
            "xla.gpu"
            not in jax.export.export(jax.jit(step), platforms=["cuda"])(*args).mlir_module()
        )
