"""A sum over all of a batch's rows is what plain JAX gives, and needs no row for each id."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from jaxops.engine.rule import Change, Job
from jaxops.engine.update import update_rows
from jaxops.rows.batch import Batch
from tests import batches
from tests.back_ends import BackEnds, kernels_in, needs_kernels
from tests.batches import DTYPES
from tests.helpers import (
    MB,
    assert_close,
    normal,
    spec,
    step_temporary_bytes,
    sweep,
    temporary_bytes,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered"),
    pytest.mark.usefixtures("standard_promotion"),
]

# Each takes a function that sums over the real rows, the gradient and the table's rows. It gives
# the totals to report, and new rows.
RULES = {
    "of the gradient": lambda total, g, x: ([n := total(g * g)], x + g / (1 + n)),
    "of the table": lambda total, g, x: ([n := total(abs(x))], x / (1 + n) + g),
    "only reported": lambda total, g, x: ([total(abs(x + g))], x + g),
    "of a term that is not 0 for padding": lambda total, g, x: ([total(abs(g) + 1)], x),
    "one from another": lambda total, g, x: (
        [a := total(g * g), b := total(abs(x + g / (1 + a)))],
        x + g / (1 + b),
    ),
    "of rows that XLA computes": lambda total, g, x: (
        [n := total(abs(jnp.tanh(x) * g))],
        x / (1 + n),
    ),
    "beside a maximum": lambda total, g, x: ([total(g * g), jnp.nanmax(abs(g))], x + g),
}


def stepped(name, table, ids, rows):
    def rule(touched):
        ((grad, old, is_real),) = touched
        mask = jnp.expand_dims(is_real, range(1, grad.ndim))
        totals, new = RULES[name](
            lambda x: jnp.where(mask, x, 0).sum(), grad, old["x"].astype("f4")
        )
        return [Change({"x": new.astype(table.dtype)})], totals

    (updated,), totals = update_rows(rule, [Job(Batch(ids, rows), table.shape[:1], {"x": table})])
    return totals, updated.tables["x"]


STEPPED = BackEnds(stepped, 0)
SIZES = [((5,), 7), ((30, 2, 32), 50), ((3, 1100), 5), ((9000, 16), 5000)]


@pytest.mark.parametrize("name", sweep(RULES, always=["one from another"]))
@given(data=st.data())
@settings(max_examples=settings().max_examples // 3)
def test_totals_and_rows_are_those_of_plain_jax(name, data):
    batch = data.draw(batches.batches(DTYPES[0], SIZES))
    ids, sums = batches.merged(batch)
    # The row of zeros gives a maximum something to take.
    grad, old = (batches.padded(x.astype("f4"), len(ids) + 1, 0) for x in (sums, batch.table[ids]))
    totals, new = RULES[name](lambda x: np.sum(np.asarray(x)[:-1], dtype=float), grad, old)
    expected = batch.table.copy()
    expected[ids] = new[:-1]
    for result in STEPPED(name, *batch):
        assert_close(result, (totals, expected), equal_nan=True)


@needs_kernels
@pytest.mark.parametrize(
    ("name", "passes"), [("of the gradient", 2), ("one from another", 3), ("beside a maximum", 1)]
)
def test_a_first_pass_is_made_unless_xla_needs_the_merged_rows_anyway(name, passes):
    args = name, spec(90, 8), spec(40, dtype="int32"), spec(40, 8)
    kernels = kernels_in(STEPPED.native.lower(*args).compile())
    assert (kernels.count("update_rows"), "merge" in kernels) == (passes, passes == 1)


@pytest.mark.parametrize("width", sweep([5, 300], always=[5]))
def test_neither_padding_nor_the_end_of_a_vector_counts(width):
    args = np.ones((9, width), "f4"), np.int32([4, jaxops.PAD, 4, 0]), np.zeros((4, width), "f4")
    for totals, _ in STEPPED("of a term that is not 0 for padding", *args):
        assert totals == [2 * width]


@pytest.mark.memory
@needs_kernels
def test_a_total_that_reads_a_table_is_taken_before_the_table_is_overwritten():
    args = spec(100_000, 64), spec(40, dtype="int32"), spec(40, 64)
    assert temporary_bytes(functools.partial(stepped, "only reported"), *args, donate=0) < MB


NOT_TOTALS = {
    "the mask lies along the columns": lambda mask, g: jnp.where(mask[None], g + 1, 0).sum(),
    "it is transposed": lambda mask, g: jnp.where(jnp.tile(mask[:, None], 4).T, g + 1, 0).sum(),
    "padding counts": lambda mask, g: jnp.where(mask[:, None], g, 1).sum(),
    "only padding counts": lambda mask, g: jnp.where(mask[:, None], 0, g + 1).sum(),
}


@pytest.mark.parametrize("name", NOT_TOTALS)
def test_a_sum_that_only_looks_like_one_is_left_to_xla(name):
    def total(ids, rows):
        def rule(touched):
            return [Change({})], NOT_TOTALS[name](touched[0].is_real, touched[0].grad)

        return update_rows(rule, [Job(Batch(ids, rows, is_merged=True), (9,), {})])[1]

    ids, rows = np.int32([3, 5, 1, jaxops.PAD]), normal(0, 4, 4).at[3].set(0)
    assert_close(jax.jit(total)(ids, rows), NOT_TOTALS[name](ids < 9, rows))


def test_effects_keep_their_order_around_a_total():
    def step(table, ids):
        scale = jax.new_ref(jnp.float32(1))

        def rule(touched):
            scale[...] = jnp.float32(3)
            terms = touched[0].grad * scale[...]
            return [Change({})], jnp.where(touched[0].is_real, terms, 0).sum()

        return update_rows(rule, [Job(Batch(ids, table[ids]), (4,), {})])[1]

    assert jax.jit(step)(jnp.ones(4), np.int32([1, 1, 2])) == 9


CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))


@pytest.mark.memory
@needs_kernels
@pytest.mark.filterwarnings("ignore:.*catch_up")
@pytest.mark.parametrize("name", ["lazy", "exact"])
@pytest.mark.parametrize("shape", [(100_000, 64), (4, 25_000, 64)], ids=["table", "stack"])
def test_clipping_bags_by_a_global_norm_makes_no_row_for_each_id(name, shape):
    def loss_fn(table, ids):
        return jnp.sum(table[*[ids % 4] * (len(shape) - 2), ids].sum(1) ** 2)

    row_axes = len(shape) - 1
    tx = jaxops.exact(CLIPPED, True, row_axes=row_axes) if name == "exact" else jaxops.lazy(CLIPPED)
    ids = spec(1024, 64, dtype="int32")  # A row for each would take 16 MB.
    assert step_temporary_bytes(loss_fn, tx, spec(*shape), ids, row_axes=row_axes) < 3 * MB


@pytest.mark.memory
@needs_kernels
def test_nor_does_global_norm():
    def norm(table, ids):
        grad = jaxops.sparse_grad(lambda x: jnp.sum(x[ids].sum(1) ** 2), True)(table)
        return jaxops.global_norm(grad)

    assert temporary_bytes(norm, spec(100_000, 64), spec(1024, 64, dtype="int32")) < 3 * MB


def test_the_derivative_of_a_clipped_step_is_the_dense_one():
    ids, table = np.int32([3, 0, 3, jaxops.PAD]), normal(0, 5, 2)
    inner = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1))

    def outcome(tx, convert, rows):
        update, _ = tx.update(convert(jaxops.RowSparse(ids, rows, table.shape)), tx.init(table))
        return jnp.sum(jnp.sin(table + update))

    ours = functools.partial(outcome, jaxops.lazy(inner), lambda x: x)
    dense = functools.partial(outcome, inner, jaxops.RowSparse.to_dense)
    rows = normal(1, 3, 4, 2)
    assert_close(*(jax.jit(jax.vmap(jax.grad(f)))(rows) for f in (ours, dense)))
