import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import checkify, multihost_utils

from jaxops import PAD, RowSparse, rowwise_adagrad
from jaxops.rows.group import first_by_hashing, first_by_sorting
from tests import reference, strategies
from tests.helpers import (
    BFLOAT16_IN_PLACE,
    MB,
    as_dict,
    assert_close,
    assert_identical,
    spec,
    temporary_bytes,
)


def example():
    return RowSparse([1, 2, 1], [3.0, 4.0, 2.0], (4,))


@given(strategies.sparse_problems())
def test_dense_coalesced_and_added_forms_hold_the_row_sums(problem):
    state, _, values, ids = problem
    rows = RowSparse(ids, values, state["var"].shape)
    sums = reference.row_sums(ids, values)
    expected = np.zeros(rows.shape)
    for row, total in sums.items():
        expected[row] = total
    merged = rows.coalesce()
    assert merged.indices.tolist() == [*sums, *[PAD] * (len(ids) - len(sums))]
    assert not np.any(merged.values[len(sums) :])
    assert_close([rows, merged, rows + rows], [expected, expected, 2 * expected])
    assert_close([state["var"] + rows, rows + state["var"]], [state["var"] + expected] * 2)


@pytest.mark.parametrize("first", [first_by_hashing, first_by_sorting])
@given(st.integers(0, 2**16), st.sampled_from([1, 50, 2**15]), st.sampled_from([1, 2**16]))
def test_both_merge_methods_find_the_first_copy_of_each_id(first, seed, spread, stride):
    ids = np.random.default_rng(seed).integers(spread, size=3000, dtype=np.int32) * stride
    _, starts, inverse = np.unique(ids, return_index=True, return_inverse=True)
    np.testing.assert_array_equal(jax.jit(first)(ids), starts[inverse])


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1], [1, 2, 0]])
def test_repeats_sum_in_any_order(order):
    rows = RowSparse(np.array([1, 2, 1])[order], np.array([3.0, 4, 2])[order], (3,))
    assert as_dict(rows.coalesce()) == {1: 5, 2: 4}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_repeats_are_summed_in_float32(dtype):
    rows = RowSparse([1] * 4096, jnp.ones(4096, dtype), (2,))
    for dense in (rows.to_dense(), rows.coalesce().to_dense(), jnp.zeros(2, dtype) + rows):
        assert_identical(dense, jnp.array([0, 4096], dtype))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("bad", [-1, -3, 3, 2**31 - 2, -(2**31)])
def test_an_id_out_of_range_raises_if_concrete_and_is_padding_if_traced(bad, dtype):
    def dense(ids):
        rows = RowSparse(ids, jnp.array([np.nan, 2], dtype), (3,))
        return rows.to_dense(), rows.coalesce().to_dense(), jnp.zeros(3, dtype) + rows

    ids = jnp.array([bad, 1])
    with pytest.raises(ValueError, match=rf"in \[0, 3\) or be PAD, but entry 0 is {bad}"):
        dense(ids)
    assert_identical(jax.jit(dense)(ids), (jnp.array([0, 2, 0], dtype),) * 3)


def test_checkify_reports_a_traced_bad_id_and_plain_jit_pays_nothing():
    def dense(ids):
        return RowSparse(ids, jnp.ones(1), (3,)).to_dense()

    checked = checkify.checkify(jax.jit(dense))
    assert "indices must be in [0, 3)" in checked(jnp.array([3]))[0].get()
    assert checked(jnp.array([PAD]))[0].get() is None
    assert not jax.make_jaxpr(dense)(jnp.array([3])).effects
    with jax.enable_checks():
        assert_close(jax.jit(lambda ids: dense(ids))(jnp.array([0])), np.array([1, 0, 0]))


@pytest.mark.parametrize(
    "ids", [np.array([2**32 + 1]), [2**32 + 1], np.uint64([2**63 + 1]), [2**70]]
)
def test_a_wide_id_is_refused_not_wrapped(ids):
    with pytest.raises(ValueError, match="indices"):
        RowSparse(ids, [1.0], (3,))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "int64", "uint64"])
def test_traced_ids_of_any_width_never_wrap(dtype):
    bad = {"int8": -1, "uint8": 255, "uint32": 2**32 - 1}.get(dtype, 2**32 + 1)
    dense = jax.jit(lambda ids: RowSparse(ids, jnp.ones(2), (3,)).to_dense())
    assert dense(jnp.array([bad, 2], dtype)).tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (([0.5], [1.0], (3,)), TypeError, "indices must hold integers"),
        (([True], [1.0], (3,)), TypeError, "indices must hold integers"),
        (([[0]], [1.0], (3,)), ValueError, r"indices must be a vector, but has shape \(1, 1\)"),
        (([0, 1], [1.0], (3,)), ValueError, "indices lists 2 rows"),
        (([0], [[1.0]], (3, 2)), ValueError, r"rows of shape \(1,\), but shape has \(2,\)"),
        (([0], [1.0], ()), ValueError, "rank 1 or more"),
        (([0], [1.0], 3), TypeError, "sequence of static integers"),
        (([0], [[1.0]], (3, None)), ValueError, "only the row count may be unknown"),
        (([0], [1.0], (2**31,)), ValueError, "int32 ids reach only"),
        (([0], ["a"], (3,)), TypeError, "values must be a numeric array"),
        (([0], [True], (3,)), TypeError, "values must hold numbers"),
        (([0], np.array([2**40]), (3,)), ValueError, "do not fit in int32"),
    ],
)
def test_bad_parts_are_named(args, error, message):
    with pytest.raises(error, match=message):
        RowSparse(*args)


def test_adding_checks_the_table():
    with pytest.raises(ValueError, match=r"rows has shape \(4,\), but table has \(5,\)"):
        jnp.ones(5) + example()
    with pytest.raises(TypeError, match="rows has dtype float32, but table has int32"):
        jnp.ones(4, int) + example()
    with pytest.raises(TypeError, match="to_dense"):
        np.asarray(example())


def test_an_unknown_row_count_is_checked_against_the_table_it_meets():
    rows = RowSparse([5], [1.0], (-1,))
    assert rows.shape == (None,)
    assert (jnp.zeros(6) + rows)[5] == 1
    with pytest.raises(ValueError, match="entry 0 is 5"):
        jnp.zeros(5) + rows
    with pytest.raises(ValueError, match="known row count"):
        rows.to_dense()


def test_it_crosses_jit_scan_cond_vmap_and_pickle():
    rows = example()
    stack = jax.vmap(lambda x: RowSparse(rows.indices, x * rows.values, (4,)))(jnp.ones(2))
    for result in (
        jax.jit(lambda x: x)(rows),
        jax.lax.scan(lambda c, _: (c.coalesce(), None), rows, length=2)[0],
        jax.lax.cond(True, lambda: rows, rows.coalesce),
        jax.vmap(RowSparse.to_dense)(stack)[1],
        pickle.loads(pickle.dumps(rows)),
        jax.device_put(jax.device_get(rows)),
    ):
        assert_close(result, np.array([0, 5, 4, 0]))
    with pytest.raises(ValueError, match="stack of RowSparse"):
        stack.to_dense()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("source", [example, jax.jit(example)], ids=["built", "returned"])
@pytest.mark.parametrize(
    "misuse",
    [
        lambda g: optax.clip_by_global_norm(1.0).update(g, ()),
        lambda g: (tx := optax.sgd(optax.constant_schedule(0.1))).update(g, tx.init(None)),
        lambda g: (tx := optax.adam(0.1)).update(g, tx.init({"table": jnp.ones(4)})),
        lambda g: optax.scale(2.0).update(g, ()),
        lambda g: jax.tree.map(jnp.add, g, g),
        lambda g: jax.tree.map(lambda x: x / 2, g),
        lambda g: jax.tree.map(lambda x: x.astype(jnp.bfloat16), g),
    ],
)
@pytest.mark.usefixtures("standard_promotion")
def test_leafwise_arithmetic_raises_and_names_the_remedy(misuse, source, wrap):
    with pytest.raises((TypeError, ValueError), match=r"inside jaxops\.lazy"):
        wrap(misuse)({"table": source()})


@pytest.mark.memory
@pytest.mark.parametrize("dtype", ["float32", "float16", BFLOAT16_IN_PLACE])
def test_adding_to_a_donated_table_does_not_copy_it(dtype):
    def add(table, ids, values):
        return table + RowSparse(ids, values, table.shape)

    args = spec(10**6, 64, dtype=dtype), spec(256, dtype="int32"), spec(256, 64, dtype=dtype)
    assert temporary_bytes(add, *args, donate=0) < MB


@pytest.mark.parametrize("source", [example, jax.jit(example)], ids=["built", "returned"])
def test_process_allgather_is_told_what_to_do(source):
    rows = source()
    with pytest.raises(TypeError, match=r"pass \(rows.indices, rows.values\) instead"):
        multihost_utils.process_allgather(rows)
    parts = multihost_utils.process_allgather((rows.indices, rows.values), tiled=True)
    assert_close(RowSparse(*parts, rows.shape), rows)


def test_leaves_that_are_rebuilt_for_a_smaller_table_lose_no_row():
    small = jax.tree.structure(RowSparse([0], [1.0], (4,)))

    @jax.jit
    def shrunk(ids):
        merged = RowSparse(ids, jnp.ones(3), (9,)).coalesce()
        return jax.tree.unflatten(small, jax.tree.leaves(merged)).to_dense()

    assert shrunk(jnp.array([0, 8, 2])).tolist() == [1, 0, 1, 0]


def test_an_update_of_unknown_size_loses_no_row_in_a_smaller_table():
    tx = rowwise_adagrad(1.0, eps=0.0)

    @jax.jit
    def added(ids):
        update, _ = tx.update(RowSparse(ids, jnp.ones(3), (None,)), tx.init(jnp.zeros(9)))
        return jnp.zeros(4) - update

    assert added(jnp.array([0, 8, 2])).tolist() == [1, 0, 1, 0]
