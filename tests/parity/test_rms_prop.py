"""RMSProp beside the real TensorFlow: where we agree, then each place where we choose not to."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import assert_close, dense_op, normal, run, sparse_op

HYPER = (0.1, 0.9, 0.0, 1e-10)


def raw_op(tf, state, lr, rho, momentum, epsilon, grad, indices=None):
    variables = {name: tf.Variable(np.asarray(x)) for name, x in state.items()}
    args = {"lr": lr, "rho": rho, "momentum": momentum, "epsilon": epsilon, "grad": grad}
    args = {name: tf.constant(np.asarray(x, state["var"].dtype)) for name, x in args.items()}
    args |= {name: variable.handle for name, variable in variables.items()}
    args |= {} if indices is None else {"indices": indices}
    name = f"Resource{'Sparse' * (indices is not None)}Apply{'Centered' * ('mg' in state)}RMSProp"
    getattr(tf.raw_ops, name)(**args)
    return {name: variable.numpy() for name, variable in variables.items()}


def start(shape=(1,), dtype=np.float32, **values):
    return {
        k: np.full(shape, v, dtype) for k, v in ({"var": 0, "ms": 1, "mom": 0} | values).items()
    }


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("centered", [{}, {"mg": 0}], ids=["plain", "centered"])
@pytest.mark.parametrize("sparse", [False, True])
def test_raw_ops_agree_over_100_steps(tf, sparse, centered, dtype, tolerance):
    rng = np.random.default_rng(0)
    ours = theirs = start((20, 3), dtype, **centered)
    for _ in range(100):
        args = [0.01, 0.9, 0.8, 1e-7, rng.normal(size=(5 if sparse else 20, 3)).astype(dtype)]
        args += [rng.permutation(20)[:5]] if sparse else []
        ours, theirs = (sparse_op if sparse else dense_op)(ours, *args), raw_op(tf, theirs, *args)
    assert_close(ours, theirs, tolerance, tolerance)


@pytest.mark.parametrize("settings", [{}, {"momentum": 0.9}, {"momentum": 0.5, "centered": True}])
def test_the_v1_optimizer_agrees_over_100_steps_with_repeated_ids(tf, settings):
    rng = np.random.default_rng(1)
    params = [normal(0, 20, 3), normal(1, 3)]
    variables = [tf.Variable(np.asarray(x)) for x in params]
    gradients = []
    optimizer = tf.compat.v1.train.RMSPropOptimizer(lambda: 0.1 / (1 + len(gradients)), **settings)
    for step in range(100):
        ids, rows, dense = rng.integers(20, size=8), normal(step, 8, 3), normal(step, 3)
        slices = tf.IndexedSlices(tf.constant(np.asarray(rows)), tf.constant(ids), (20, 3))
        optimizer.apply_gradients(zip([slices, np.asarray(dense)], variables, strict=True))
        gradients.append([jaxops.RowSparse(ids, rows, (20, 3)), dense])
    tx = jaxops.rmsprop(lambda count: 0.1 / (1 + count.astype(float)), **settings)
    params, state = run(tx, params, gradients)
    assert_close(params, [v.numpy() for v in variables], atol=1e-5)
    assert_close(state.ms, [optimizer.get_slot(v, "rms").numpy() for v in variables])


def test_repeated_ids_take_one_step_not_one_each(tf):
    args = start(), *HYPER, [1, 2], [0, 0]
    assert raw_op(tf, *args)["var"] == pytest.approx(-0.2754, abs=1e-4)
    assert sparse_op(*args)["var"].item() == pytest.approx(-0.2236068)


@pytest.mark.parametrize(("grad", "expected"), [(0, 0), (1e-4, -0.3015)])
def test_float16_keeps_its_epsilon(tf, grad, expected):
    args = start(dtype=np.float16, ms=0), *HYPER, [grad]
    assert not np.isfinite(raw_op(tf, *args)["var"])
    assert dense_op(*args)["var"].item() == pytest.approx(expected, abs=1e-3)


def test_float16_squares_do_not_overflow_on_the_way(tf):
    args = start(dtype=np.float16), *HYPER, [300]
    assert np.isinf(raw_op(tf, *args)["ms"])
    assert dense_op(*args)["ms"].item() == 9000


def test_bfloat16_keeps_a_decay_near_one(tf):
    args = start(dtype=jnp.bfloat16), 0.1, 0.999, 0, 1e-10, [10]
    assert raw_op(tf, *args)["ms"] == 1
    assert dense_op(*args)["ms"].item() == pytest.approx(1.099, abs=2**-8)


def test_sparse_bfloat16_runs(tf):
    args = start(dtype=jnp.bfloat16), *HYPER, [1], [0]
    with pytest.raises(tf.errors.OpError, match=r"[Kk]ernel"):
        raw_op(tf, *args)
    assert sparse_op(*args)["var"].item() == pytest.approx(-0.1, rel=2**-8)


def test_complex_gradients_use_the_squared_modulus(tf):
    args = start(dtype=np.complex64, ms=0), *HYPER, [1j]
    assert raw_op(tf, *args)["ms"] == pytest.approx(-0.1, rel=1e-6)
    new = dense_op(*args)
    assert_close([new["ms"][0], new["var"][0]], [0.1, -0.3162278j])


def test_the_mean_square_does_not_cancel(tf):
    args = start(), 0.1, 0, 0, 1e-10, [1e-4]
    assert raw_op(tf, *args)["ms"] == 0
    assert dense_op(*args)["var"].item() == pytest.approx(-0.0995037)


def test_an_infinite_mean_square_gives_a_zero_step(tf):
    args = start(ms=np.inf), *HYPER, [1]
    assert np.isnan(raw_op(tf, *args)["var"])
    assert dense_op(*args)["var"].item() == 0


def test_sparse_centering_keeps_its_epsilon(tf):
    args = start(mg=1), *HYPER, [1], [0]
    assert np.isinf(raw_op(tf, *args)["var"])
    assert sparse_op(*args)["var"].item() == pytest.approx(-10000)


def test_a_negative_variance_is_clamped(tf):
    args = start(mg=1.001), *HYPER, [1]
    assert np.isnan(raw_op(tf, *args)["var"])
    assert dense_op(*args)["var"].item() == pytest.approx(-10000)


def test_a_decay_out_of_range_is_refused(tf):
    args = start(), 0.1, 2, 0, 1e-10, [2]
    assert np.isnan(raw_op(tf, *args)["var"])
    with pytest.raises(ValueError, match="rho"):
        dense_op(*args)


@pytest.mark.parametrize("row", [-1, 2])
def test_an_id_out_of_range_is_skipped_under_jit(tf, row):
    args = start((2,)), *HYPER, np.ones(2, np.float32)
    ids = np.array([0, row], np.int32)
    with pytest.raises(tf.errors.InvalidArgumentError):
        raw_op(tf, *args, ids)
    with pytest.raises(ValueError, match=f"entry 1 is {row}"):
        sparse_op(*args, ids)
    assert_close(jax.jit(lambda ids: sparse_op(*args, ids))(ids)["var"], np.array([-0.1, 0]))


@pytest.mark.usefixtures("x64")
def test_float64_hyperparameters_do_not_pass_through_float32(tf):
    variable = tf.Variable(np.ones(1))
    optimizer = tf.compat.v1.train.RMSPropOptimizer(0.1)
    optimizer.apply_gradients([(np.zeros(1), variable)])
    assert optimizer.get_slot(variable, "rms").numpy().item() == float(np.float32(0.9))
    assert run(jaxops.rmsprop(0.1), np.ones(1), [np.zeros(1)])[1].ms.item() == 0.9


def test_the_documented_settings_match_keras_3(tf):
    rng, table = np.random.default_rng(0), normal(0, 20, 3)
    variable, optimizer = tf.keras.Variable(np.asarray(table)), tf.keras.optimizers.RMSprop(0.01)
    gradients = []
    for step in range(30):
        ids, rows = rng.permutation(20)[:4], np.asarray(normal(step, 4, 3))
        optimizer.apply(
            [tf.IndexedSlices(tf.constant(rows), tf.constant(ids), (20, 3))], [variable]
        )
        gradients.append(jaxops.RowSparse(ids, rows, (20, 3)))
    tx = jaxops.rmsprop(0.01, eps=1e-7, initial_scale=0, catch_up=True)
    assert_close(run(tx, table, gradients)[0], variable.numpy())
