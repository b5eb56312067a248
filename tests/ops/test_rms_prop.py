import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import checkify
from jax.test_util import check_grads

import jaxops
from jaxops import PAD, RowSparse
from tests import reference, strategies
from tests.helpers import (
    MB,
    assert_close,
    assert_identical,
    count_compiles,
    dense_op,
    normal,
    sparse_op,
    spec,
    sweep,
    temporary_bytes,
)

HYPER = (0.1, 0.9, 0.0, 1e-10)
# Drawn values reach 16, so a float32 sum that cancels is off by about 1e-5.
CANCELLING = {"rtol": 1e-4, "atol": 2e-5}


def fresh(*shape, dtype=jnp.float32, centered=False):
    state = {"var": np.ones(shape), "ms": np.ones(shape), "mom": np.zeros(shape)}
    state |= {"mg": np.zeros(shape)} if centered else {}
    return {name: jnp.asarray(x.astype(dtype)) for name, x in state.items()}


@given(st.data(), strategies.shapes, st.booleans(), strategies.hyperparameters)
def test_dense_ops_follow_the_formula(data, shape, centered, hyper):
    state, grad = data.draw(strategies.states(shape, centered)), data.draw(strategies.values(shape))
    assert_close(
        dense_op(state, *hyper, grad), reference.rms_prop(state, *hyper, grad), **CANCELLING
    )


@given(strategies.sparse_problems(strategies.values))
def test_sparse_ops_follow_the_formula(problem):
    state, hyper, grad, ids = problem
    expected = reference.sparse_rms_prop(state, *hyper, grad, ids)
    assert_close(sparse_op(state, *hyper, grad, ids), expected, **CANCELLING)
    rows = RowSparse(ids, grad, state["var"].shape)
    assert_close(dense_op(state, *hyper, rows), expected, **CANCELLING)


@given(st.data(), strategies.table_shapes, st.booleans(), strategies.hyperparameters)
def test_sparse_on_all_rows_equals_dense(data, shape, centered, hyper):
    state, grad = data.draw(strategies.states(shape, centered)), data.draw(strategies.values(shape))
    ids = data.draw(st.permutations(range(shape[0])))
    assert_close(
        sparse_op(state, *hyper, grad[ids], ids), dense_op(state, *hyper, grad), **CANCELLING
    )


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@given(strategies.sparse_problems(), st.sampled_from([-0.0, np.nan, np.inf, 1e-39]))
def test_unlisted_rows_are_bit_identical(dtype, problem, odd_value):
    state, hyper, grad, ids = problem
    state = {name: x.astype(dtype) for name, x in state.items()}
    unlisted = np.setdiff1d(np.arange(len(state["var"])), ids)
    for x in state.values():
        x[unlisted] = odd_value
    for name, new in sparse_op(state, *hyper, grad, ids).items():
        assert_identical(np.asarray(new)[unlisted], state[name][unlisted])


@given(strategies.sparse_problems(), st.randoms())
def test_order_and_splitting_of_ids_do_not_matter(problem, random):
    state, hyper, grad, ids = problem
    order = np.array(random.sample(range(2 * len(ids)), 2 * len(ids)), int)
    split = np.concatenate([grad - 1, np.ones_like(grad)])[order], np.tile(ids, 2)[order]
    assert_close(sparse_op(state, *hyper, *split), sparse_op(state, *hyper, grad, ids))


@given(strategies.sparse_problems())
def test_jit_equals_eager_and_inputs_are_unchanged(problem):
    state, (lr, _, _, epsilon), grad, ids = problem
    # The two programs fuse other multiply-adds. With decays of 1/2 those products are exact, and
    # the centered variance does not cancel, as it does for a decay near 0.
    hyper = lr, 0.5, 0.5, epsilon
    on_device = jax.tree.map(jnp.array, (state, grad, ids))
    eager = sparse_op(on_device[0], *hyper, *on_device[1:])
    assert_close(jax.jit(sparse_op)(on_device[0], *hyper, *on_device[1:]), eager)
    dense_args = on_device[0], *hyper, on_device[0]["var"]
    assert_close(jax.jit(dense_op)(*dense_args), dense_op(*dense_args))
    assert_identical(on_device, (state, grad, ids))


@pytest.mark.parametrize("length", [255, 1024, 1025, 5000])
def test_long_batches_follow_the_formula(length):
    state = fresh(3000, 64, centered=True)
    ids, grad = np.random.default_rng(0).integers(3000, size=length), normal(1, length, 64)
    args = state, 0.1, 0.9, 0.5, 1e-3, grad, ids
    assert_close(sparse_op(*args), reference.sparse_rms_prop(*args))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("centered", sweep([False, True], always=[True]))
@pytest.mark.parametrize(
    "dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64, jnp.complex64, jnp.complex128]
)
def test_every_dtype_is_kept_and_right_to_its_precision(dtype, centered):
    state = fresh(3, 2, dtype=dtype, centered=centered)
    phase = 1 - 2j if jnp.issubdtype(dtype, jnp.complexfloating) else 1
    grad = (np.arange(1, 7).reshape(3, 2) / 4 * phase).astype(dtype)
    eps = float(jnp.finfo(dtype).eps)
    rtol = eps if eps > 1e-4 else 8 * eps  # Half precision is rounded only once.
    for actual, expected in (
        (dense_op(state, *HYPER, grad), reference.rms_prop(state, *HYPER, grad)),
        (
            sparse_op(state, *HYPER, grad, [2, 0, 2]),
            reference.sparse_rms_prop(state, *HYPER, grad, [2, 0, 2]),
        ),
    ):
        assert {x.dtype for x in actual.values()} == {jnp.dtype(dtype)}
        assert_close(actual, expected, rtol=rtol, atol=0)


def test_half_precision_variables_take_float32_slots():
    state = fresh(2) | {"var": jnp.ones(2, jnp.bfloat16)}
    new = dense_op(state, 0.1, 0.999, 0, 1e-10, jnp.zeros(2, jnp.bfloat16))
    assert new["var"].dtype == jnp.bfloat16
    assert_close(new["ms"], np.full(2, 0.999))


def test_pytrees_mix_dense_sparse_and_absent_leaves():
    var = {"a": jnp.ones(3), "b": [jnp.ones(3), jnp.ones(3)], "c": None, "d": optax.MaskedNode()}
    grad = var | {"a": jnp.full(3, 3.0), "b": [RowSparse([1], [3.0], (3,)), None]}
    zeros = jax.tree.map(jnp.zeros_like, var)
    moved = 0.7763932
    expected = var | {"a": np.full(3, moved), "b": [np.array([1, moved, 1]), np.ones(3)]}
    assert_close(jaxops.apply_rms_prop(var, var, zeros, *HYPER, grad).var, expected)


@pytest.mark.parametrize(("ids", "rows"), [([1], (1, 1)), ({"a": [0], "b": np.array([2])}, (0, 2))])
def test_sparse_pytrees_share_ids_or_have_their_own(ids, rows):
    var = {"a": jnp.ones(3), "b": jnp.ones(3)}
    new = jaxops.sparse_apply_rms_prop(var, var, var, *HYPER, {"a": [3.0], "b": [3.0]}, ids).var
    assert (np.argmin(new["a"]), np.argmin(new["b"])) == rows


def test_repeated_ids_are_summed_into_one_step():
    new = sparse_op(fresh(3), *HYPER, [1, 2], [1, 1])
    assert_close(new["var"], np.array([1, 0.7763932, 1]))


def test_a_listed_row_with_a_zero_gradient_is_updated():
    assert_close(sparse_op(fresh(2), *HYPER, [0], [1])["ms"], np.array([1, 0.9]))


def test_ids_out_of_range_raise_if_concrete_and_change_nothing_if_traced():
    args = fresh(3), *HYPER, jnp.ones(2), jnp.array([-1, 3])
    with pytest.raises(ValueError, match="entry 0 is -1"):
        sparse_op(*args)
    assert_identical(jax.jit(sparse_op)(*args), fresh(3))
    assert "indices must be in" in checkify.checkify(jax.jit(sparse_op))(*args)[0].get()


def test_padding_moves_neither_the_first_nor_the_last_row():
    state = fresh(3) | {"mom": jnp.ones(3)}
    new = sparse_op(state, 0.1, 0.9, 0.9, 1e-10, [np.nan, 1, 5], [PAD, 1, PAD])
    assert new["var"][::2].tolist() == new["mom"][::2].tolist() == [1, 1]
    assert new["var"][1] < 1


@pytest.mark.parametrize(
    ("position", "value", "name"),
    [(0, np.nan, "lr"), (1, 1.5, "rho"), (1, -0.1, "rho"), (2, -1, "momentum"), (3, -1, "epsilon")],
)
def test_a_bad_hyperparameter_raises_if_concrete_and_changes_nothing_if_traced(
    position, value, name
):
    hyper = [*HYPER[:position], float(value), *HYPER[position + 1 :]]
    for op, args in ((dense_op, [jnp.ones(2)]), (sparse_op, [jnp.ones(1), jnp.array([1])])):
        with pytest.raises(ValueError, match=f"{name} must be finite"):
            op(fresh(2), *hyper, *args)
        error, new = checkify.checkify(jax.jit(op))(fresh(2), *hyper, *args)
        assert name in error.get()
        assert_identical(new, fresh(2))


def tree(x):
    return {"item": {"embedding": x}}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"grad": tree(np.ones(2))}, ValueError, r"grad\['item'\]\['embedding'\] has shape \(2,\)"),
        ({"grad": tree(1.0)}, ValueError, r"has shape \(\), but var.* has \(3, 2\)"),
        ({"ms": tree(np.ones((1, 2)))}, ValueError, r"ms\['item'\].* has shape \(1, 2\)"),
        ({"mom": {"item": {}}}, ValueError, r"mom does not .* var \(missing \['item'\]\['emb"),
        ({"grad": tree(np.ones((3, 2), "f2"))}, TypeError, "float16, but var.* has float32"),
        ({"grad": tree(np.ones((3, 2), "c8"))}, TypeError, "complex64, but var.* has float32"),
        ({"var": tree(np.ones((3, 2), "i4"))}, TypeError, "floating or complex dtype"),
        ({"ms": tree(None)}, TypeError, "ms.* must be a numeric array, but is a NoneType"),
        ({"lr": np.ones(2)}, ValueError, r"lr must be a scalar, but has shape \(2,\)"),
        ({"rho": 1j}, TypeError, "rho must be a real number"),
        ({"use_locking": [0]}, TypeError, "use_locking must be True or False"),
        (
            {"grad": tree(RowSparse([0], np.ones((1, 4)), (3, 4)))},
            ValueError,
            r"has rows of shape \(4,\), but var.* has \(2,\)",
        ),
        ({"grad": tree(RowSparse([0], np.ones((1, 2)), (9, 2)))}, ValueError, r"shape \(9, 2\)"),
    ],
)
def test_bad_arguments_are_named_with_their_path(change, error, message):
    arguments = dict.fromkeys(["var", "ms", "mom", "grad"], tree(jnp.ones((3, 2))))
    arguments |= dict(zip(["lr", "rho", "momentum", "epsilon"], HYPER, strict=True))
    with pytest.raises(error, match=message):
        jaxops.apply_rms_prop(**arguments | change)


def test_sparse_ops_need_rows():
    with pytest.raises(ValueError, match="var must have rank 1 or more"):
        sparse_op(fresh(), *HYPER, [1.0], [0])
    with pytest.raises(ValueError, match="indices lists 2 rows"):
        sparse_op(fresh(3), *HYPER, [1.0], [0, 1])
    assert_identical(sparse_op(fresh(3, 2), *HYPER, [], []), fresh(3, 2))


def test_an_eager_call_compiles_once_whatever_the_hyperparameters():
    state = fresh(11, 3)
    with count_compiles() as compiles:
        for hyper in (HYPER, (1, 0.5, 0, np.float32(0.1))):
            sparse_op(state, *hyper, np.ones((2, 3)), [4, 1])
    assert len(compiles) == 1


def test_long_batches_under_vmap_skip_only_their_own_padding():
    ids = jnp.array([np.zeros(1500, int), np.arange(1500)])

    def update(ids):
        return sparse_op(fresh(1500, 64), *HYPER, jnp.ones((1500, 64)), ids)["ms"]

    assert_close(jax.vmap(update)(ids), jnp.stack(list(map(update, ids))))


def test_ops_work_under_vmap():
    ids, rates = jnp.array([[0, 0], [2, 1]]), jnp.array([0.1, 0.2])

    def update(lr, ids):
        return sparse_op(fresh(3), lr, *HYPER[1:], jnp.ones(2), ids)["var"]

    assert_close(jax.vmap(update)(rates, ids), jnp.stack(list(map(update, rates, ids))))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("length", sweep([3, 2500], always=[3]))
def test_ops_have_derivatives(length):
    ids = np.resize([2, PAD, 0], length)

    def update(lr, grad):
        state = fresh(3, 64, dtype=jnp.float64, centered=True)
        return sparse_op(state, lr, 0.9, 0.5, 1e-3, grad, ids)

    check_grads(update, (0.1, normal(0, length, 64).astype(float) / length), order=1, eps=1e-6)


@pytest.mark.memory
@pytest.mark.parametrize("width", [1, 64])
def test_a_scan_of_sparse_steps_does_not_copy_the_table(width):
    def many(state, grads, ids):
        return jax.lax.scan(lambda s, x: (sparse_op(s, *HYPER, *x), None), state, (grads, ids))[0]

    state = dict.fromkeys(["var", "mg", "ms", "mom"], spec(10**6, width))
    batches = spec(100, 256, width), spec(100, 256, dtype="int32")
    assert temporary_bytes(many, state, *batches, donate=0) < MB


def test_a_variance_below_zero_counts_as_zero():
    new = jaxops.apply_centered_rms_prop(1.0, 2.0, 3.0, 0.0, 0.5, 1.0, 0.0, 0.25, 3.0)
    assert new.mom == 0.5 * 3 / 0.25**0.5  # The mean square is 3, and the mean's square is 4.
