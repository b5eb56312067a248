import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from jaxops import PAD, AccumulatorStatus, RowSparse
from jaxops import accumulator_apply_gradient as apply
from jaxops import accumulator_set_global_step as set_step
from jaxops import accumulator_take_gradient as take
from jaxops import conditional_accumulator as dense_accumulator
from jaxops import sparse_accumulator_apply_gradient as sparse_apply
from jaxops import sparse_conditional_accumulator as sparse_accumulator
from tests import reference
from tests.back_ends import needs_kernels
from tests.helpers import (
    as_dict,
    assert_close,
    assert_identical,
    compiled,
    count_compiles,
    spec,
    temporary_bytes,
)

INT32_MAX = 2**31 - 1


def test_weights_give_the_mean_over_examples():
    state = apply(apply(dense_accumulator(0.0), 0, 1, weight=1), 0, 4, weight=3)
    assert take(state, 2).gradient == 3.25


def test_a_total_weight_of_zero_gives_zero():
    gradient, _, ready = take(apply(dense_accumulator(0.0), 0, np.nan, weight=0), 1)
    assert (gradient, ready) == (0, True)


def test_a_short_window_is_not_ready_but_can_be_flushed():
    state = apply(apply(dense_accumulator(0.0), 0, 2), 0, 4)
    assert_identical(tuple(take(state, 4)), (np.float32(0), state, False))
    assert take(state, 1).gradient == 3


def test_stale_gradients_are_dropped_and_future_ones_kept():
    state = set_step(dense_accumulator(0.0), 5)
    for gradient, local_step in [(100, 4), (1, 5), (3, 6)]:
        state = apply(state, local_step, gradient)
    assert (state.num_accumulated, state.refused.stale, take(state, 2).gradient) == (2, 1, 2)


@pytest.mark.parametrize(
    ("reduction", "expected"), [("MEAN", [2, 5, 8]), ("batch_mean", [1, 5, 4]), ("Sum", [2, 10, 8])]
)
def test_the_three_reductions(reduction, expected):
    state = sparse_accumulator((3,), capacity=3, reduction=reduction)
    state = sparse_apply(sparse_apply(state, 0, [0, 1], [2, 4]), 0, [1, 2], [6, 8])
    assert take(state, 2).gradient.to_dense().tolist() == expected


def test_unsorted_ids_are_merged():
    state = sparse_apply(sparse_accumulator((2,), capacity=4), 0, [1, 0], [4, 2])
    assert as_dict(take(sparse_apply(state, 0, [0, 1], [6, 8]), 2).gradient) == {0: 4, 1: 6}


@pytest.mark.parametrize("stride", [1, 2**18, 262139])
def test_thousands_of_rows_fill_the_capacity_exactly(stride):
    rng = np.random.default_rng(0)
    ids = stride * rng.permutation(np.resize(np.arange(4096), 12 * 1000))
    values = rng.integers(-9, 9, len(ids)).astype(np.float32)
    state = sparse_accumulator((None,), capacity=4096, reduction="sum")
    for batch in zip(np.split(ids, 12), np.split(values, 12), strict=True):
        state = sparse_apply(state, 0, *batch)
    with pytest.raises(ValueError, match="holds 4096 of 4096"):
        sparse_apply(state, 0, [PAD - 1], [1.0])
    assert as_dict(take(state, 12).gradient) == reference.row_sums(ids, values)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex64"])
def test_3000_ones_average_to_one_in_their_own_dtype(dtype):
    one = jnp.ones(1, dtype)
    state = dense_accumulator([one, one], tables=[False, True], capacity=1)
    state = jax.lax.fori_loop(
        0, 3000, lambda _, s: apply(s, 0, [one, RowSparse([0], one, (1,))]), state
    )
    dense, rows = take(state, 3000).gradient
    assert_identical([dense, rows.values], [one, one])


@pytest.mark.usefixtures("x64")
def test_float64_weights_and_sums_keep_their_precision():
    state = apply(apply(dense_accumulator(np.zeros(())), 0, 1.0, weight=0.1), 0, 2.0, weight=0.2)
    assert_close(take(state, 2).gradient, 5 / 3, rtol=1e-15, atol=0)


def test_infinity_is_refused_but_padding_may_hold_anything():
    state = sparse_accumulator((3,), capacity=3, skip_nonfinite=True)
    assert sparse_apply(state, 0, [1], [np.inf]).status == AccumulatorStatus.NON_FINITE
    assert as_dict(take(sparse_apply(state, 0, [PAD, 1], [np.nan, 2]), 1).gradient) == {1: 2}


def test_a_none_leaf_adds_nothing():
    state = apply(dense_accumulator([0.0, 0.0, None]), 0, [None, 2.0, None])
    assert take(state, 1).gradient == [0, 2, None]


@pytest.mark.parametrize(
    ("declared", "given", "known", "message"),
    [
        ((4, 2), (4, 2), True, None),
        ((4, 2), (9,), False, None),
        ((None, 2), (-1, 2), True, None),
        ((-1, 2), (3, 2), None, None),
        ((4, 2), None, True, "gradient_shape is missing"),
        ((4, 2), (5, 2), None, r"but is \(5, 2\)"),
        ((4, 2), (-1, 2), True, r"but is \(-1, 2\)"),
        ((4, 2), (4, 2, 1), True, "has rank 3"),
        ((None, 2), (2, 2), True, r"gradient_indices must be in \[0, 2\)"),
    ],
)
def test_gradient_shape_is_checked_when_known(declared, given, known, message):
    args = sparse_accumulator(declared, capacity=2), 0, np.array([2]), np.ones((1, 2)), given, known
    if message is None:
        assert sparse_apply(*args).num_accumulated == 1
    else:
        with pytest.raises(ValueError, match=message):
            sparse_apply(*args)
    if given is not None and len(given) == 2:
        for static in ([5], [4, 5]) if declared[0] is None else ([5],):
            state = jax.jit(sparse_apply, static_argnums=static)(*args)
            assert (state.refused.bad_index, state.num_accumulated) == (
                (1, 0) if message else (0, 1)
            )


MIXED = {"a": {"embedding": spec(9, 2)}, "b": {"embedding": spec(9)}, "w": spec(2)}


@pytest.mark.parametrize(
    ("tables", "capacity"),
    [
        (["b", "a"], [5, 3]),
        ("embedding", {"a": 3, "b": 5}),
        ("embedding", {"a": {"embedding": 3}, "b": {"embedding": 5}, "w": None}),
    ],
)
def test_each_table_can_have_its_own_capacity(tables, capacity):
    sums = dense_accumulator(MIXED, tables=tables, capacity=capacity).sums
    assert [len(sums[name]["embedding"].indices) for name in "ab"] == [3, 5]


def table():
    return sparse_accumulator((4, 2), capacity=2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dense_accumulator(0.0, reduction="max"), ValueError, "reduction must be one of"),
        (lambda: dense_accumulator(0.0, max_staleness=-1), ValueError, "max_staleness must be in"),
        (lambda: dense_accumulator({"n": 0}), TypeError, r"like\['n'\] must have a floating"),
        (lambda: dense_accumulator(MIXED, tables="a"), ValueError, "tables and capacity go"),
        (lambda: dense_accumulator(MIXED, tables="a", capacity={"b": 1}), ValueError, "one entry"),
        (lambda: dense_accumulator(0.0, tables=True, capacity=1), ValueError, "rank 1 or more"),
        (lambda: sparse_accumulator((4,), capacity=0), ValueError, "capacity must be in"),
        (lambda: sparse_accumulator((4,), capacity=2.5), TypeError, "capacity must be an integer"),
        (lambda: sparse_accumulator((4,), "int32", capacity=1), TypeError, "floating or complex"),
        (lambda: apply(None, 0, 1.0), TypeError, "state must be an AccumulatorState"),
        (lambda: apply(dense_accumulator(spec(2)), -1, 1.0), ValueError, r"has shape \(\)"),
        (lambda: apply(dense_accumulator(0.0), 0, np.int32(1)), TypeError, "has dtype int32"),
        (lambda: apply(dense_accumulator(MIXED), 0, {}), ValueError, "does not have the structure"),
        (lambda: apply(dense_accumulator(0.0), 0.5, 1.0), TypeError, "local_step must be an int"),
        (lambda: apply(dense_accumulator(0.0), None, 1.0), TypeError, "local_step must be an int"),
        (lambda: apply(dense_accumulator(0.0), 2**32, 1.0), ValueError, "local_step must be in"),
        (lambda: apply(dense_accumulator(0.0), 0, 1.0, weight=-1), ValueError, "weight must be"),
        (lambda: apply(table(), 0, np.ones((4, 2))), TypeError, "dense, but is in tables"),
        (
            lambda: apply(dense_accumulator(spec(2)), 0, RowSparse([0], [1.0], (2,))),
            TypeError,
            "name it in tables",
        ),
        (lambda: sparse_apply(dense_accumulator(0.0), 0, [0], [1]), TypeError, "exactly one table"),
        (lambda: sparse_apply(table(), 0, [0], [[1]]), ValueError, r"rows of shape \(1,\)"),
        (lambda: sparse_apply(table(), 0, [4], [[1, 1]]), ValueError, "entry 0 is 4"),
        (lambda: take(table(), 0), ValueError, "num_required must be in"),
        (lambda: set_step(table(), np.int64(2**31)), ValueError, "new_global_step must be in"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("weight", [-1.0, np.nan, np.inf])
def test_a_traced_bad_weight_is_refused(weight):
    state = jax.jit(apply)(dense_accumulator(0.0), 0, 1.0, weight=weight)
    assert (state.refused.non_finite, state.sums, state.weight) == (1, 0, 0)


def test_a_traced_num_required_below_one_is_never_ready():
    assert not jax.jit(take)(apply(dense_accumulator(0.0), 0, 1.0), 0).ready


def test_checkify_reports_an_overflow():
    error, _ = checkify.checkify(jax.jit(sparse_apply))(table(), 0, np.arange(3), np.ones((3, 2)))
    assert "raise capacity" in error.get()


def test_counters_stop_instead_of_wrapping():
    state = set_step(dense_accumulator(0.0), INT32_MAX)
    state = take(apply(state, INT32_MAX, 1.0), 1).state
    assert state.global_step == INT32_MAX
    state = state._replace(refused=state.refused._replace(stale=jnp.int32(INT32_MAX)))
    state = apply(state, INT32_MAX - 1, 1.0)
    assert (state.status, state.refused.stale) == (AccumulatorStatus.STALE, INT32_MAX)


def test_the_staleness_bound_does_not_wrap():
    state = dense_accumulator(0.0, max_staleness=5)
    assert apply(set_step(state, -(2**31)), 0, 1.0).num_accumulated == 1
    assert apply(set_step(state, INT32_MAX), -(2**31), 1.0).refused.stale == 1


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("step", [2**32 + 5, 5 - 2**32])
def test_a_traced_int64_step_is_refused_not_wrapped(step):
    state = dense_accumulator(0.0)
    assert jax.jit(apply)(state, np.int64(step), 1.0).refused.stale == 1
    assert jax.jit(set_step)(state, np.int64(step)).global_step == 0


@pytest.mark.memory
def test_memory_does_not_depend_on_the_row_count():
    def sizes(num_rows):
        state = sparse_accumulator((num_rows, 16), capacity=1024)
        batch = spec(256, dtype="int32"), spec(256, 16)
        return (
            sum(x.nbytes for x in jax.tree.leaves(state)),
            temporary_bytes(sparse_apply, state, 0, *batch, donate=0),
            temporary_bytes(take, state, 1, donate=0),
        )

    assert sizes(10**4) == sizes(10**8)


@pytest.mark.memory
def test_an_apply_does_no_work_in_proportion_to_what_is_held():
    def temporaries(capacity):
        state = jax.eval_shape(lambda: sparse_accumulator((10**8, 16), capacity=capacity))
        return temporary_bytes(
            sparse_apply, state, 0, spec(256, dtype="i4"), spec(256, 16), donate=0
        )

    assert temporaries(2**14) == temporaries(2**22) < 2**16


@needs_kernels
def test_a_traced_take_writes_its_rows_once():
    state = jax.eval_shape(lambda: sparse_accumulator((10**6, 16), capacity=1024))
    program = compiled(jax.jit(take, donate_argnums=0).lower(state, 1)).as_text()
    assert not re.search(r"= f32\[1024,16\]\S* fusion", program)
    assert re.search(r"= \(f32\[1024,16\].* custom-call", program)


@pytest.mark.parametrize("skip_nonfinite", [False, True])
@pytest.mark.parametrize("num_required", [1, 2])
def test_a_traced_take_has_zeros_for_its_padding(num_required, skip_nonfinite):
    state = sparse_accumulator((9,), capacity=4, skip_nonfinite=skip_nonfinite)
    state = sparse_apply(state, 0, [5, PAD, 2, 2], [1.0, np.nan, 3e38, 3e38])
    taken = jax.jit(take)(state, num_required).gradient
    is_kept = num_required == 1 and not skip_nonfinite
    assert taken.indices.tolist() == ([5, 2, PAD, PAD] if is_kept else [PAD] * 4)
    assert taken.values.tolist() == ([1, np.inf, 0, 0] if is_kept else [0] * 4)


def test_eager_calls_compile_once():
    state = sparse_accumulator((17, 3), capacity=7)
    with count_compiles() as compiles:
        for step in (1, 2):
            state = sparse_apply(state, step, [step], np.ones((1, 3)), weight=step)
    assert len(compiles) == 1


@pytest.mark.sweep
def test_it_works_under_vmap_grad_and_pickle():
    def mean_of_row_one(ids, values):
        state = pickle.loads(pickle.dumps(empty))
        state = sparse_apply(sparse_apply(state, 0, ids, values), 0, [1], [0.0])
        return take(state, 2).gradient.to_dense()[1]

    empty = jax.device_get(sparse_accumulator((4,), capacity=3))
    grads = jax.vmap(jax.grad(mean_of_row_one, 1))(jnp.array([[1, 1], [3, 1]]), jnp.ones((2, 2)))
    assert grads.tolist() == [[0.5, 0.5], [0, 0.5]]
