"""Accumulators beside the real TensorFlow, whose ops need a graph."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import as_dict, assert_close, assert_identical, listed, sweep


@pytest.mark.parametrize("seed", sweep(range(3), always=[0]))
@pytest.mark.parametrize("reduction", ["MEAN", "SUM"])
@pytest.mark.parametrize("sparse", [False, True])
def test_random_call_sequences_agree(tf, session, sparse, reduction, seed):
    v1, rng, shape = tf.compat.v1, np.random.default_rng(seed), (6, 2)
    number, ids, values = (v1.placeholder(t) for t in (tf.int64, tf.int64, tf.float32))
    kind = v1.SparseConditionalAccumulator if sparse else v1.ConditionalAccumulator
    theirs = kind(tf.float32, shape, reduction_type=reduction)
    if sparse:
        ours = jaxops.sparse_conditional_accumulator(shape, capacity=6, reduction=reduction)
        apply = theirs.apply_grad(ids, values, shape, number)
    else:
        ours = jaxops.conditional_accumulator(np.zeros(shape), reduction=reduction)
        apply = theirs.apply_grad(values, number)
    take, set_step = theirs.take_grad(tf.cast(number, tf.int32)), theirs.set_global_step(number)
    count, takes = theirs.num_accumulated(), 0

    for action in rng.choice(["apply", "take", "set"], 80, p=[0.7, 0.2, 0.1]):
        step = int(ours.global_step) + int(rng.integers(-1, 3))
        if action == "apply":
            # TensorFlow merges correctly only if ids are sorted and distinct.
            rows = np.sort(rng.permutation(6)[: rng.choice([0, 2, 4]) if sparse else 6])
            grad = rng.normal(size=(len(rows), 2)).astype(np.float32)
            session.run(apply, {number: step, ids: rows, values: grad})
            if sparse:
                ours = jaxops.sparse_accumulator_apply_gradient(ours, step, rows, grad, shape, True)
            else:
                ours = jaxops.accumulator_apply_gradient(ours, step, grad)
        elif action == "set":
            session.run(set_step, {number: step})
            ours = jaxops.accumulator_set_global_step(ours, step)
        else:
            required = int(rng.integers(1, 4))
            gradient, ours, ready = jaxops.accumulator_take_gradient(ours, required)
            assert ready == (session.run(count) >= required)
            if ready:
                expected, takes = session.run(take, {number: required}), takes + 1
                if sparse:
                    assert listed(gradient) == set(expected.indices)
                    gradient, expected = gradient.to_dense()[expected.indices], expected.values
                assert_close(gradient, expected)
        assert jaxops.accumulator_num_accumulated(ours) == session.run(count)
    assert takes > 2


def sparse_means(tf, session, gradients, shape=(4,), gradient_shape=None):
    """TensorFlow's mean as (row, value) pairs, and a function that gives ours."""
    theirs = tf.compat.v1.SparseConditionalAccumulator(tf.float32, shape)
    for ids, values in gradients:
        session.run(theirs.apply_grad(np.int64(ids), np.float32(values), gradient_shape))
    mean = session.run(theirs.take_grad(1))

    def ours():
        state = jaxops.sparse_conditional_accumulator(shape, capacity=4)
        for ids, values in gradients:
            state = jaxops.sparse_accumulator_apply_gradient(state, 0, ids, values, gradient_shape)
        return as_dict(jaxops.accumulator_take_gradient(state, 1).gradient)

    return list(zip(mean.indices, mean.values, strict=True)), ours


def test_unsorted_ids_are_merged(tf, session):
    theirs, ours = sparse_means(tf, session, [([2, 0], [1, 10]), ([0, 2], [30, 3])])
    assert (theirs, ours()) == ([(0, 30), (2, 2), (0, 10)], {0: 20, 2: 2})


def test_repeats_within_a_gradient_are_summed_first(tf, session):
    theirs, ours = sparse_means(tf, session, [([1, 1], [2, 4]), ([1], [10])])
    assert (theirs, ours()) == ([(1, 6), (1, 4)], {1: 8})


@pytest.mark.parametrize(("row", "shape", "gradient_shape"), [(-99, (4,), None), (9, (None,), [4])])
def test_ids_out_of_range_are_refused(tf, session, row, shape, gradient_shape):
    theirs, ours = sparse_means(tf, session, [([row], [1])], shape, gradient_shape)
    assert theirs == [(row, 1)]
    with pytest.raises(ValueError, match=f"entry 0 is {row}"):
        ours()


@pytest.mark.parametrize(("value", "count", "wrong"), [(40000, 2, np.inf), (1, 3000, 0.683)])
def test_float16_is_summed_in_float32(tf, session, value, count, wrong):
    theirs = tf.compat.v1.ConditionalAccumulator(tf.float16, ())
    ours, apply = (
        jaxops.conditional_accumulator(np.float16(0)),
        theirs.apply_grad(np.float16(value)),
    )
    for _ in range(count):
        session.run(apply)
        ours = jaxops.accumulator_apply_gradient(ours, 0, np.float16(value))
    assert session.run(theirs.take_grad(1)) == pytest.approx(wrong, abs=1e-3)
    assert jaxops.accumulator_take_gradient(ours, 1).gradient == value


def test_equal_accumulators_share_nothing(tf):
    first, second = (tf.compat.v1.ConditionalAccumulator(tf.float32, (5,)) for _ in range(2))
    first.apply_grad(np.ones(5, np.float32))
    assert second.num_accumulated() == 1
    first, second = (jaxops.conditional_accumulator(np.zeros(5)) for _ in range(2))
    first = jaxops.accumulator_apply_gradient(first, 0, np.ones(5))
    assert (first.num_accumulated, second.num_accumulated) == (1, 0)


def test_workers_may_look_rows_up_in_any_order(tf, session):
    # SyncReplicasOptimizer hands the unsorted slices of tf.gather to the accumulator like this.
    table, lookups = tf.compat.v1.Variable(np.zeros(3, np.float32)), ([2, 0], [0, 2])
    slices = [tf.gradients(tf.gather(table, ids), table)[0] for ids in lookups]
    theirs, _ = sparse_means(tf, session, [session.run((s.indices, s.values)) for s in slices])
    assert sum(value for row, value in theirs if row == 0) == 2

    ours = jaxops.sparse_conditional_accumulator((3,), capacity=3)
    for ids in lookups:
        rows = jaxops.sparse_grad(lambda t, i: t[i].sum(), True)(jnp.zeros(3), np.array(ids))
        ours = jaxops.accumulator_apply_gradient(ours, 0, rows)
    assert as_dict(jaxops.accumulator_take_gradient(ours, 2).gradient) == {0: 1, 2: 1}


def test_a_take_of_too_few_gradients_returns_at_once(tf, session):
    theirs = tf.compat.v1.ConditionalAccumulator(tf.float32, ())
    with pytest.raises(tf.errors.DeadlineExceededError):
        session.run(theirs.take_grad(1), options=tf.compat.v1.RunOptions(timeout_in_ms=50))
    assert not jaxops.accumulator_take_gradient(jaxops.conditional_accumulator(0.0), 1).ready


def test_a_stale_gradient_is_counted_and_its_shape_is_checked(tf, session):
    theirs = tf.compat.v1.SparseConditionalAccumulator(tf.float32, (4, 2))
    session.run(theirs.apply_grad([0], np.ones((1, 3), np.float32), local_step=-1))
    assert session.run(theirs.num_accumulated()) == 0

    ours = jaxops.sparse_conditional_accumulator((4, 2), capacity=4)
    ours = jaxops.sparse_accumulator_apply_gradient(ours, -1, [0], np.ones((1, 2)))
    assert ours.refused.stale == 1
    with pytest.raises(ValueError, match="shape"):
        jaxops.sparse_accumulator_apply_gradient(ours, -1, [0], np.ones((1, 3)))


def test_only_the_row_count_may_be_open(tf, session):
    theirs = tf.compat.v1.SparseConditionalAccumulator(tf.float32, (4, None))
    session.run(theirs.apply_grad([0], np.ones((1, 3), np.float32)))
    assert session.run(theirs.take_grad(1)).values.shape == (1, 3)
    with pytest.raises(ValueError, match="shape"):
        jaxops.sparse_conditional_accumulator((4, None), capacity=4)


def test_a_take_lists_int32_ids_in_order_of_arrival(tf, session):
    theirs = tf.compat.v1.SparseConditionalAccumulator(tf.float32, (4,))
    ours = jaxops.sparse_conditional_accumulator((4,), capacity=3)
    for row in (3, 1):
        session.run(theirs.apply_grad([row], [1.0]))
        ours = jaxops.sparse_accumulator_apply_gradient(ours, 0, [row], [1.0])
    assert_identical(session.run(theirs.take_grad(1)).indices, np.int64([1, 3]))
    ids = jaxops.accumulator_take_gradient(ours, 1).gradient.indices
    assert_identical(ids, np.int32([3, 1, jaxops.PAD]))


def test_a_step_beyond_int32_is_refused(tf, session):
    theirs = tf.compat.v1.ConditionalAccumulator(tf.float32, ())
    session.run(theirs.apply_grad(1.0, local_step=2**31))
    assert session.run(theirs.num_accumulated()) == 1
    with pytest.raises(ValueError, match="local_step"):
        jaxops.accumulator_apply_gradient(jaxops.conditional_accumulator(0.0), 2**31, 1.0)
