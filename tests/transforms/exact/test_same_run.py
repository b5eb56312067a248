"""`exact` ends where dense optax does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jaxops
from jaxops import RowSparse
from tests.helpers import assert_close, run, sweep
from tests.transforms.exact import runs
from tests.transforms.exact.runs import ROWS, WIDTH, batches, check, start, weight_average

pytestmark = pytest.mark.usefixtures("standard_promotion")

COSINE = optax.warmup_cosine_decay_schedule(0, 0.03, 10, 100)
TABLE = {"table": True, "w": False}


def each_leaf(fun):
    return optax.stateless_with_tree_map(fun)


def pull_to_start(rate):
    def update(updates, first, params):
        return jax.tree.map(lambda u, a, p: u + rate * (a - p), updates, first, params), first

    return optax.GradientTransformation(lambda params: jax.tree.map(jnp.copy, params), update)


def torch_adam(lr, b1=0.9, b2=0.999, eps=1e-8):
    """Adam as PyTorch writes it, with other names, and with no promotion of ranks or dtypes."""

    def init(params):
        return {
            "t": jnp.zeros((), params["w"].dtype),
            "z": optax.tree.zeros_like(params),
            "a": optax.tree.zeros_like(params),
        }

    def update(grads, state, params):
        t = state["t"] + 1
        z = jax.tree.map(lambda m, g: m + (1 - b1) * (g - m), state["z"], grads)
        a = jax.tree.map(lambda v, g: b2 * v + (1 - b2) * g * g, state["a"], grads)
        rate, root = lr / (1 - b1**t), (1 - b2**t) ** 0.5
        steps = jax.tree.map(lambda m, v: -rate * m / (v**0.5 / root + eps), z, a)
        return steps, {"t": t, "z": z, "a": a}

    return optax.GradientTransformation(init, update)


OPTIMIZERS = {
    "sgd": optax.sgd(0.5),
    "momentum": optax.sgd(COSINE, 0.9),
    "nesterov and L2": optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.1, 0.9, True)),
    "adam": optax.adam(0.01),
    "adamw": optax.adamw(COSINE, weight_decay=0.1),
    "nadamw": optax.nadamw(0.01, weight_decay=0.1),
    "eps_root": optax.adam(0.01, eps=0.0, eps_root=1e-6),
    "no decay before adam": optax.chain(optax.add_decayed_weights(0.0), optax.adam(0.01)),
    "rmsprop": optax.rmsprop(0.01, bias_correction=True),
    "centered": optax.rmsprop(0.003, centered=True, momentum=0.9, nesterov=True),
    "adagrad": optax.adagrad(0.1),
    "adadelta": optax.adadelta(1.0, weight_decay=0.0),
    "radam": optax.radam(0.01),
    "yogi": optax.yogi(0.01),
    "novograd": optax.novograd(0.01, weight_decay=0.01),
    "decay schedule": optax.adamw(0.01, weight_decay=optax.linear_schedule(0.5, 0, 70)),
    "injected": optax.inject_hyperparams(optax.adamw)(COSINE, weight_decay=COSINE),
    "injected clip": optax.inject_hyperparams(
        lambda limit: optax.chain(optax.clip(limit), optax.adamw(0.01))
    )(0.05),
    "clip": optax.chain(optax.zero_nans(), optax.clip(0.05), optax.adamw(0.01)),
    "clip by norm": optax.chain(optax.clip_by_global_norm(0.3), optax.adamw(0.01)),
    "clip by largest": optax.chain(
        each_leaf(lambda g, _: g / (1 + jnp.abs(g).max())), optax.adamw(0.01)
    ),
    "clip each row": optax.chain(
        each_leaf(lambda g, _: g / (0.1 + jnp.linalg.norm(g, axis=-1, keepdims=True))),
        optax.adamw(0.01),
    ),
    "plateau": optax.chain(optax.adamw(0.01), optax.contrib.reduce_on_plateau(0.5, 20)),
    "masked decay": optax.adamw(0.01, weight_decay=0.5, mask={"table": False, "w": True}),
    "partition": optax.partition({True: optax.adamw(0.01), False: optax.lion(0.01)}, TABLE),
    "frozen": optax.partition({True: optax.set_to_zero(), False: optax.adam(0.01)}, TABLE),
    "average": optax.chain(optax.adamw(0.01, weight_decay=0.1), weight_average(0.95)),
    "momentum after adam": optax.chain(optax.adam(0.003), optax.trace(0.8), optax.ema(0.5)),
    "pull to start": optax.chain(optax.adam(0.01), pull_to_start(0.02)),
    "pull to a constant": optax.chain(optax.sgd(0.1), each_leaf(lambda u, p: u + 0.01 * (2 - p))),
    "a rate for each column": optax.chain(
        optax.adamw(0.01, weight_decay=0.5), each_leaf(lambda u, _: u * jnp.arange(WIDTH))
    ),
    "every fourth step": optax.chain(optax.adamw(0.01), optax.apply_every(4)),
    "our rmsprop": jaxops.rmsprop(COSINE, centered=True, momentum=0.5),
    "our adagrad": jaxops.rowwise_adagrad(0.1, weight_decay=0.1),
}
ALWAYS = [
    "nesterov and L2",
    "centered",
    "adagrad",
    "injected clip",
    "plateau",
    "average",
    "a rate for each column",
    "our adagrad",
]


@pytest.mark.parametrize("name", sweep(OPTIMIZERS, ALWAYS))
def test_params_and_slots_end_as_in_the_dense_run(name):
    check(OPTIMIZERS[name])


@pytest.mark.parametrize("inner", [torch_adam(0.01), jaxops.rmsprop(0.01, momentum=0.5)])
def test_nothing_goes_by_names_or_needs_promotion(inner):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        params, state = runs.train(jaxops.exact(inner, "table"), start(), batches(60))
    runs.assert_near((params, state.inner_state), runs.train_dense(inner, start(), batches(60)))


def test_a_row_that_is_listed_twice_in_fifty_steps_is_decayed_fifty_times():
    tx = jaxops.exact(optax.add_decayed_weights(-0.02), True)
    ids = [[300] if step in (10, 30) else [jaxops.PAD] for step in range(50)]
    params, state = run(
        tx, jnp.ones((ROWS, 2)), [RowSparse(x, jnp.zeros((1, 2)), (ROWS, 2)) for x in ids]
    )
    assert_close(jaxops.catch_up(params, state)[0], np.full((ROWS, 2), 0.98**50))


def test_the_average_of_a_row_that_moves_once_follows_it():
    tx = jaxops.exact(optax.chain(optax.sgd(1.0), weight_average(0.9)), True)
    grads = [RowSparse([300 if step == 0 else 1], [-1.0], (ROWS,)) for step in range(20)]
    _, state = jaxops.catch_up(*run(tx, jnp.zeros(ROWS), grads))
    assert_close(state.inner_state[1][300], 1 - 0.9**20)


@pytest.mark.parametrize("bad", [[0], [5, 6, 40], range(20, 26)], ids=["first", "few", "too many"])
def test_a_step_that_apply_if_finite_skips_is_skipped_for_idle_rows_too(bad):
    inner, (ids, targets) = (
        optax.apply_if_finite(optax.adamw(0.01, weight_decay=0.5), 99),
        batches(60),
    )
    targets[list(bad), 0, 0] = np.nan
    _, state = check(inner, data=(ids, targets))
    assert state.inner_state.total_notfinite == len(bad)


def test_each_table_follows_its_own_rule():
    def loss(params, batch):
        return sum(runs.loss(params | {"table": x}, batch) for x in params["table"])

    rules = {0: optax.adamw(0.01), 1: optax.sgd(0.1, 0.9), 2: optax.adagrad(0.1)}
    params = start() | {"table": [start()["table"]] * 3}
    check(optax.partition(rules, {"table": [0, 1, 2], "w": 0}), params, loss=loss)


def test_float64_tables_keep_their_precision(x64):
    inner, args = OPTIMIZERS["nesterov and L2"], runs.in_float64(lambda *x: x, start(), batches(60))
    params, state = runs.train(jaxops.exact(inner, "table"), *args)
    runs.assert_near((params, state.inner_state), runs.train_dense(inner, *args), 1e-12)


# Each takes a rate that is a schedule, and the other settings. All are traced, to compile once.
FAMILIES = {
    "sgd": lambda lr, h: optax.chain(
        optax.add_decayed_weights(h["decay"]), optax.sgd(lr, h["b1"], nesterov=True)
    ),
    "adamw": lambda lr, h: optax.adamw(lr, h["b1"], h["b2"], h["eps"], weight_decay=h["decay"]),
    "nadamw": lambda lr, h: optax.chain(
        optax.clip_by_global_norm(h["scale"] / 4),
        optax.nadamw(
            lr, h["b1"], h["b2"], h["eps"], weight_decay=lambda t: 30 * h["decay"] * lr(t)
        ),
        weight_average(h["b2"]),
    ),
    "eps_root": lambda lr, h: optax.adam(lr, h["b1"], h["b2"], h["eps"], h["eps"] ** 2),
    "rmsprop": lambda lr, h: optax.rmsprop(lr, h["b2"], h["eps"], centered=True, momentum=h["b1"]),
    "adagrad": lambda lr, h: optax.chain(
        optax.adagrad(lr), optax.add_decayed_weights(-0.01 * h["decay"])
    ),
    "our rmsprop": lambda lr, h: jaxops.rmsprop(lr, h["b2"], h["eps"], momentum=h["b1"] / 2),
    "our adagrad": lambda lr, h: jaxops.rowwise_adagrad(lr, eps=h["eps"], weight_decay=h["decay"]),
}


@functools.cache
def trainers(family):
    """Jitted runs with `exact` and without, from the settings, a rate for each step, and data."""

    def parts(h, rates):
        return FAMILIES[family](lambda step: rates[step], h), lambda *x: h["scale"] * runs.loss(*x)

    def sparse(h, rates, params, data):
        inner, loss = parts(h, rates)
        return runs.train(jaxops.exact(inner, "table"), params, data, loss)

    def dense(h, rates, params, data):
        inner, loss = parts(h, rates)
        return runs.train_dense(inner, params, data, loss)

    return jax.jit(sparse), jax.jit(dense)


def check_family(family, settings, rates, data):
    sparse, dense = trainers(family)
    args = jax.tree.map(np.float32, settings), np.float32(rates), start(), data
    runs.assert_is_dense_run(sparse(*args), dense, *args)


def amplifies_rounding(family, settings, rates, data):
    """Whether the dense run in float64 moves by 1e-4 if its start moves by float32's last bit.

    It does if a row's first residual all but cancels, and Adam scales that up to a whole step.
    """
    ends = (
        runs.in_float64(trainers(family)[1], settings, np.float32(rates), params, data)
        for params in (start(), jax.tree.map(lambda x: np.nextafter(x, 2 * x), start()))
    )
    return runs.errors(*ends).max() > 1e-4


def powers(low, high):
    return st.floats(low, high).map(lambda x: 10**x)


@st.composite
def schedules(draw, steps):
    t, peak = np.arange(steps), draw(powers(-4, -2))
    period = draw(st.integers(2, steps))
    shapes = [t >= 0, np.minimum(t / period, 1), 0.5 ** (t // period), t % period > 0]
    return peak * draw(st.sampled_from([*shapes, np.cos(np.pi / 2 * (t % period) / period) ** 2]))


@st.composite
def patterns(draw, steps):
    seed = draw(st.integers(0, 2**31))
    (zipf, targets), rng = batches(steps, seed=seed), np.random.default_rng(seed)
    t, gap = np.arange(steps)[:, None], draw(st.integers(1, 70))
    ids = {
        "zipf": zipf,
        "uniform": rng.integers(ROWS, size=zipf.shape),
        "one row": 0 * zipf + gap,
        "in turn": (t % gap * 8 + np.arange(8)) % ROWS,
        "beside the sweep": ((t + gap) % 16 * 16 + np.arange(8) * 3) % ROWS,
        "a burst": np.where(t < gap, zipf, 0),
    }
    return ids[draw(st.sampled_from(list(ids)))].astype(np.int32), targets


SETTINGS = st.fixed_dictionaries(
    {
        "b1": st.floats(0, 0.875).map(lambda x: round(x, 3)) | st.just(0.9),
        "b2": st.floats(0.95, 0.9999),
        "eps": powers(-10, -4),
        "decay": st.just(0) | powers(-4, 0),
        "scale": powers(-11, 4),
    }
)


@pytest.mark.sweep
@pytest.mark.parametrize("family", FAMILIES)
@given(SETTINGS, schedules(200), patterns(200))
def test_random_settings_schedules_and_ids(family, settings, rates, data):
    if family == "sgd":  # Its step grows with the gradient.
        settings["scale"] = min(settings["scale"], 10)
    assume(not amplifies_rounding(family, jax.tree.map(np.float32, settings), rates, data))
    check_family(family, settings, rates, data)


@pytest.mark.usefixtures("fast_machine_code")
@pytest.mark.parametrize("family", sweep(FAMILIES, always=[]))
def test_twenty_thousand_steps_with_gradients_of_any_size(family):
    """Most rows are idle for hundreds of the ring's turns. A gradient is about `scale / 16`."""
    data, t = batches(20_000), np.arange(20_000)
    restarts = 1e-3 * np.cos(np.pi / 2 * (t % 3000) / 3000) ** 2
    for scale in [1.6e-11, 1e-7, 1e-3, 10 if family == "sgd" else 1.6e4]:
        settings = {"b1": 0.9, "b2": 0.999, "eps": 1e-8, "decay": 0.1, "scale": scale}
        check_family(family, settings, restarts, data)


@pytest.mark.usefixtures("fast_machine_code")
@pytest.mark.sweep
def test_a_decay_that_float32_barely_shows_is_summed_without_bias():
    """`optax.adamw(1e-3)` takes 1e-7 a step. Dense float32 ends 1.5e-4 from the true value."""
    rows, tx = 2**17, jaxops.exact(optax.adamw(1e-3), True)
    first = jnp.linspace(0.5, 2, rows * 8).reshape(rows, 8)

    def step(run, i):
        updates, state = tx.update(RowSparse(i[None], jnp.zeros((1, 8)), (rows, 8)), run[1], run[0])
        return optax.apply_updates(run[0], updates), state

    params, _ = jaxops.catch_up(*runs.scan(step, (first, tx.init(first)), jnp.arange(20_000)))
    assert_close(params, np.float64(first) * (1 - 1e-7) ** 20_000, rtol=1e-5, atol=0)


@pytest.mark.parametrize("first", [2**24 - 30, 2**31 - 30])
def test_the_step_count_may_pass_float32s_integers_and_int32s_end(first):
    inner, params, data = optax.adamw(0.01, weight_decay=0.1), start(), batches(60)
    tx = jaxops.exact(inner, "table")
    late = optax.tree.set(inner.init(params), count=jnp.int32(first))
    state = tx.init(params)._replace(inner_state=late, count=jnp.int32(first))
    actual, state = jaxops.catch_up(*runs.scan(runs.exact_step(tx), (params, state), data))
    runs.assert_near(
        (actual, state.inner_state), runs.scan(runs.dense_step(inner), (params, late), data)
    )


def test_a_dense_run_moves_into_exact_and_back():
    inner = optax.adamw(optax.cosine_decay_schedule(0.05, 300), weight_decay=0.3)
    tx, data = jaxops.exact(inner, "table"), batches(300)
    first, second, third = zip(*(np.split(x, 3) for x in data), strict=True)
    params, dense = runs.train_dense(inner, start(), first)
    moved = params, tx.init(params)._replace(inner_state=dense)
    params, state = jaxops.catch_up(*runs.scan(runs.exact_step(tx), moved, second))
    params, dense = runs.scan(runs.dense_step(inner), (params, state.inner_state), third)
    end = params, state._replace(inner_state=dense)
    runs.assert_is_dense_run(end, functools.partial(runs.train_dense, inner), start(), data)
