"""`exact` beside the library's other parts, and its checks of how it is used."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import jaxops
from jaxops import RowSparse
from tests.back_ends import BackEnds, kernels_in, needs_kernels
from tests.helpers import (
    BFLOAT16_IN_PLACE,
    MB,
    assert_close,
    assert_identical,
    import_nnx,
    normal,
    spec,
    sweep,
    temporary_bytes,
)
from tests.transforms.exact import runs
from tests.transforms.exact.runs import ROWS, WIDTH, batches, check, start

pytestmark = pytest.mark.usefixtures("standard_promotion")

ADAMW = optax.adamw(0.01, weight_decay=0.5)
AVERAGED = optax.chain(ADAMW, runs.weight_average(0.9))
EXACT = jaxops.exact(ADAMW, "table")
GRADS = {"table": RowSparse([1, 4], jnp.ones((2, WIDTH)), (ROWS, WIDTH)), "w": jnp.ones(WIDTH)}


def error(rows, batch):
    return jnp.mean((rows - batch[1][: len(rows)]) ** 2)


def stack(shape):
    return {"table": start()["table"].reshape(shape)}


MODELS = {
    "bags": (lambda p, b: error(p["table"][b[0].reshape(2, 4)].mean(1), b), {}),
    "embedding_bag": (
        lambda p, b: error(
            jaxops.embedding_bag(p["table"], b[0].reshape(2, 4), weights=b[1][:2]), b
        ),
        {},
    ),
    "shared": (lambda p, b: error(p["table"][b[0]] * p["table"][b[0] // 2 + 1], b), {}),
    "a stopped target": (
        lambda p, b: error(p["table"][b[0]] - jax.lax.stop_gradient(p["table"][b[0] // 3]), b),
        {},
    ),
    "skip_zeros": (
        lambda p, b: error(p["table"][b[0]] * (b[0] % 2)[:, None], b),
        {"skip_zeros": True},
    ),
    "stacked": (
        lambda p, b: error(p["table"][b[0] % 3, b[0] // 3], b),
        {"params": stack((3, -1, WIDTH)), "row_axes": 2},
    ),
    "a vector": (lambda p, b: error(p["table"][b[0]][:, None], b), {"params": stack(-1)}),
    "rows that are matrices": (
        lambda p, b: error(p["table"][b[0]].reshape(8, 4), b),
        {"params": stack((-1, 2, 2))},
    ),
    "one row": (lambda p, b: error(p["table"][b[0] * 0], b), {"params": start(1)}),
    "no lookup": (lambda p, b: error(p["w"][None], b), {}),
}


@pytest.mark.parametrize("name", sweep(MODELS, always=["bags"]))
def test_each_kind_of_model_has_its_dense_run(name):
    loss, options = MODELS[name]
    check(AVERAGED, data=batches(50), loss=loss, **options)


@pytest.mark.parametrize("width", sweep([64, 48, 5], always=[]))
def test_every_back_end_has_the_dense_run(width):
    """Enough rows and ids for a ring of some length, for threads, and for chunks with no kernel."""
    params, rng = start(3000, width), np.random.default_rng(0)
    data = rng.integers(3000, size=(12, 1200), dtype=np.int32), normal(0, 12, 1200, width)
    tx, expected = jaxops.exact(AVERAGED, "table"), runs.train_dense(AVERAGED, params, data)
    for actual, state in BackEnds(lambda *x: runs.train(tx, *x))(params, data):
        runs.assert_near((actual, state.inner_state), expected)


@pytest.mark.sweep
def test_a_dense_gradient_catches_up_every_row_and_steps_it():
    first, middle, last = (batches(n, seed=n) for n in (10, 2, 11))

    def train(tx, step):
        run = runs.scan(step, (start(), tx.init(start())), first)
        for grads in middle[1]:
            grads = {"table": jnp.resize(grads, (ROWS, WIDTH)), "w": grads[0]}
            updates, state = tx.update(grads, run[1], run[0])
            assert updates["table"].shape == (ROWS, WIDTH)
            run = jax.tree.map(jnp.add, run[0], updates), state
        return runs.scan(step, run, last)

    params, state = jaxops.catch_up(*train(EXACT, runs.exact_step(EXACT)))
    runs.assert_near((params, state.inner_state), train(ADAMW, runs.dense_step(ADAMW)))


def test_an_integer_param_is_left_alone():
    def loss(params, batch):
        return runs.loss(params, (params["order"][batch[0]], batch[1]))

    order, data = np.arange(ROWS, dtype=np.int32)[::-1], batches(20)
    params, _ = runs.train(EXACT, start() | {"order": order}, data, loss)
    assert_identical(params.pop("order"), order)
    runs.assert_near(params, runs.train_dense(ADAMW, start(), (order[data[0]], data[1]))[0])


WINDOW = jaxops.accumulate_gradients(EXACT, 3, tables="table", capacity=24)


def test_windows_give_the_run_of_multi_steps():
    params, state = runs.train(WINDOW, start(), batches(62))
    dense, multi = runs.train_dense(optax.MultiSteps(ADAMW, 3), start(), batches(62))
    runs.assert_near((params, state.inner_state.inner_state), (dense, multi.inner_opt_state))
    assert (state.inner_state.num_stale, state.inner_state.count) == (0, 20)


@pytest.mark.sweep
def test_an_open_window_moves_neither_the_ring_nor_the_stamps():
    state = WINDOW.init(start())
    assert_identical(WINDOW.update(GRADS, state, start())[1].inner_state, state.inner_state)


@pytest.mark.parametrize("dtype", sweep(["bfloat16", "float16"], always=["bfloat16"]))
def test_a_16_bit_table_keeps_a_decay_that_is_under_its_rounding(dtype):
    """Rows are caught up in three ways: when read, when swept, and at the end."""
    tx = jaxops.stochastic_rounding(jaxops.exact(optax.adamw(1e-3, weight_decay=0.01), True))
    ids = np.arange(200)[:, None] % 4 * 100 + np.arange(100)

    def train():
        return runs.train(tx, jnp.ones((ROWS, 256), dtype), ids, lambda t, i: 0 * t[i].sum(), True)

    table, state = jax.jit(train)()
    assert (table.dtype, state.inner_state.inner_state[0].mu.dtype) == (dtype, "float32")
    for part in np.split(np.float64(table), [400]):
        assert 1 - part.mean() == pytest.approx(1 - (1 - 1e-5) ** 200, rel=0.03)
    assert_identical(jaxops.catch_up(table, state)[0], table)


@pytest.mark.parametrize(
    ("tx", "remedy"),
    [
        (
            jaxops.exact(jaxops.stochastic_rounding(ADAMW), "table"),
            r"stochastic_rounding\(jaxops.exact",
        ),
        (
            jaxops.exact(jaxops.accumulate_gradients(ADAMW, 2), "table"),
            r"accumulate_gradients\(jaxops.exact",
        ),
        (jaxops.exact(EXACT, "table"), "one exact"),
        (jaxops.lazy(EXACT), "inside jaxops.exact"),
        (optax.chain(EXACT, optax.scale(0.5)), "jaxops.exact"),
        (optax.chain(EXACT, jaxops.lazy(optax.scale(0.5))), "applied unchanged"),
        (optax.chain(WINDOW, jaxops.rmsprop(0.5)), "applied unchanged"),
        (optax.chain(jaxops.stochastic_rounding(EXACT), EXACT), "applied unchanged"),
        (optax.apply_if_finite(EXACT, 3), "apply_if_finite .* inside exact"),
    ],
)
def test_the_wrong_order_is_refused_with_the_right_one(tx, remedy):
    with pytest.raises((ValueError, TypeError), match=remedy):
        jax.eval_shape(lambda: tx.update(GRADS, tx.init(start()), start()))


def test_an_update_can_be_read_and_moved_but_not_scaled():
    update = jax.jit(EXACT.update)(GRADS, EXACT.init(start()), start())[0]["table"]
    assert_close(start()["table"] + update.coalesce(), start()["table"] + update.to_dense())
    assert_close(jaxops.global_norm(update), jnp.linalg.norm(update.to_dense()))
    for change in (lambda x: 0.5 * x, lambda x: -x.coalesce(), lambda x: x.astype("float16") / 2):
        with pytest.raises(ValueError, match="applied unchanged"):
            change(update)


def test_wrong_arguments_are_refused():
    params, state = start(), EXACT.init(start())
    stacked = RowSparse([1], [1.0], (ROWS, WIDTH), row_axes=2)
    for grads, pattern in [
        (
            {"w": RowSparse([1], [1.0], (WIDTH,))},
            r"updates\['w'\] is a RowSparse, but is not among",
        ),
        ({"table": None}, "is None, but is one of exact's tables"),
        ({"table": stacked}, "give exact the same row_axes"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            EXACT.update(GRADS | grads, state, params)
    with pytest.raises(ValueError, match="needs the params"):
        EXACT.update(GRADS, state)
    with pytest.raises(TypeError, match="made by another optimizer"):
        EXACT.update(GRADS, ADAMW.init(params), params)
    with pytest.raises(ValueError, match="matches no key"):
        jaxops.exact(ADAMW, "tabel").init(params)
    with pytest.raises(TypeError, match="is complex"):
        EXACT.init({"table": jnp.ones(3, "complex64")})
    with pytest.raises(TypeError, match="inner must be an optax transformation"):
        jaxops.exact(optax.adamw, "table")


@pytest.mark.sweep
def test_it_is_exported_with_a_symbolic_batch_and_resumes_from_there():
    step, run = runs.exact_step(EXACT), (start(), EXACT.init(start()))
    (n,) = jax.export.symbolic_shape("n")
    exported = jax.export.export(jax.jit(step))(run, (spec(n, dtype="int32"), spec(n, WIDTH)))
    for batch in zip(*batches(20), strict=True):
        run = exported.call(run, batch)
    runs.assert_near(jaxops.catch_up(*run)[0], runs.train_dense(ADAMW, start(), batches(20))[0])


@pytest.mark.sweep
def test_a_sweep_of_rates_runs_under_vmap():
    def train(lr):
        return runs.train(jaxops.exact(optax.adamw(lr), "table"), start(), batches(20))[0]

    def dense(lr):
        return runs.train_dense(optax.adamw(lr), start(), batches(20))[0]

    runs.assert_near(*(jax.vmap(f)(jnp.array([0.01, 0.03])) for f in (train, dense)))


def big(tx, rows=10**6, dtype="float32"):
    params = {"table": spec(rows, 64, dtype=dtype), "w": spec(64)}
    return (params, jax.eval_shape(tx.init, params)), (spec(1024, dtype="int32"), spec(1024, 64))


COSTS = {
    "adamw": EXACT,
    "clipped and averaged": jaxops.exact(
        optax.chain(optax.clip_by_global_norm(1), AVERAGED), "table"
    ),
    "if finite": jaxops.exact(optax.apply_if_finite(ADAMW, 3), "table"),
    "rowwise": jaxops.exact(jaxops.rowwise_adagrad(0.1, weight_decay=0.1), "table"),
    "window": jaxops.accumulate_gradients(EXACT, 3, tables="table", capacity=3072),
}


@pytest.mark.memory
@pytest.mark.parametrize("name", sweep(COSTS, always=["adamw"]))
def test_a_step_copies_no_table_and_not_even_the_stamps(name):
    tx = COSTS[name]
    small, large = (
        temporary_bytes(runs.exact_step(tx), *big(tx, n), donate=0) for n in (10**6, 16 * 10**6)
    )
    assert small < 16 * MB
    assert large < 48 * MB  # The stamps are 61 MB.


@pytest.mark.memory
@pytest.mark.parametrize("dtype", [BFLOAT16_IN_PLACE])
def test_a_step_copies_no_16_bit_table(dtype):
    tx = jaxops.stochastic_rounding(EXACT)
    assert temporary_bytes(runs.exact_step(tx), *big(tx, dtype=dtype), donate=0) < 16 * MB


@pytest.mark.memory
def test_a_full_catch_up_copies_no_table():
    run, _ = big(COSTS["clipped and averaged"])
    assert temporary_bytes(lambda run: jaxops.catch_up(*run), run, donate=0) < 32 * MB


def test_the_state_adds_four_bytes_a_row_and_a_ring_that_grows_as_the_root():
    def ring_bytes(rows):
        (_, state), _ = big(EXACT, rows)
        own = jax.tree.leaves(state._replace(inner_state=None))
        return sum(x.size * x.dtype.itemsize for x in own) - 4 * rows

    assert 0 < ring_bytes(10**6) < MB / 2
    assert ring_bytes(10**8) < 10.01 * ring_bytes(10**6)


@needs_kernels
def test_catching_up_and_updating_are_one_kernel_each():
    run, batch = big(EXACT)
    kernels = kernels_in(
        jax.jit(runs.exact_step(EXACT), donate_argnums=0).lower(run, batch).compile()
    )
    assert kernels.count("update_rows") == 2
    assert not {"merge", "write"} & set(kernels)


@pytest.mark.sweep
def test_linen():
    model, data = nn.Embed(ROWS, WIDTH), batches(20)
    params = model.init(jax.random.key(0), data[0][0])

    def loss(params, batch):
        return error(model.apply(params, batch[0]), batch)

    def step(state, batch):
        params, opt_state = jaxops.catch_up(state.params, state.opt_state, loss, batch)
        grads = jaxops.sparse_grad(loss, "embedding")(params, batch)
        return state.replace(params=params, opt_state=opt_state).apply_gradients(grads=grads)

    state = TrainState.create(apply_fn=None, params=params, tx=jaxops.exact(ADAMW, "embedding"))
    state = runs.scan(step, state, data)
    runs.assert_near(
        jaxops.catch_up(state.params, state.opt_state)[0],
        runs.train_dense(ADAMW, params, data, loss)[0],
    )


@pytest.mark.sweep
def test_equinox():
    key = jax.random.key(0)
    layers = eqx.nn.Embedding(ROWS, WIDTH, key=key), eqx.nn.Lambda(jnp.tanh)
    params, static = eqx.partition(eqx.nn.Sequential(layers), eqx.is_array)

    def loss(params, batch):
        return error(jax.vmap(eqx.combine(params, static))(batch[0]), batch)

    actual, _ = runs.train(jaxops.exact(ADAMW, "weight"), params, batches(20), loss, "weight")
    runs.assert_near(actual, runs.train_dense(ADAMW, params, batches(20), loss)[0])


@pytest.mark.sweep
def test_nnx_draws_the_same_random_numbers_and_keeps_the_same_statistics():
    nnx = import_nnx()
    import jaxops.nnx

    def loss(model, rngs, batch):
        negatives = jax.random.randint(rngs.negatives(), (8,), 0, ROWS)
        return error(model(batch[0]) - model(negatives), batch)

    def train(tx, grad_fn, catch_up):
        rngs = nnx.Rngs(0, negatives=1)
        layers = nnx.Embed(ROWS, WIDTH, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.BatchNorm(WIDTH, use_bias=False, rngs=rngs))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, rngs, batch):
            catch_up(model, optimizer, loss, rngs, batch)
            optimizer.update(model, grad_fn(model, rngs, batch)[1])

        for batch in zip(*batches(20), strict=True):
            step(model, optimizer, rngs, batch)
        catch_up(model, optimizer)
        return nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat, nnx.RngCount)), optimizer

    grad_fn = jaxops.nnx.value_and_sparse_grad(loss, "embedding")
    actual, optimizer = train(jaxops.exact(ADAMW, "embedding"), grad_fn, jaxops.nnx.catch_up)
    expected, dense = train(ADAMW, nnx.value_and_grad(loss), lambda *_: None)
    runs.assert_near((actual, optimizer.opt_state.inner_state), (expected, dense.opt_state))
    assert optimizer.opt_state.num_stale[...] == 0
