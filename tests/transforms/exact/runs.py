"""Training one model with dense optax and with `exact`, and measuring how far apart they end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from tests.reference import f64

ROWS, WIDTH = 600, 4


def weight_average(decay):
    def update(updates, average, params):
        new = optax.apply_updates(params, updates)
        return updates, optax.incremental_update(new, average, 1 - decay)

    return optax.GradientTransformation(lambda params: jax.tree.map(jnp.copy, params), update)


def start(rows=ROWS, width=WIDTH):
    table = 0.3 * np.random.default_rng(0).standard_normal((rows, width), np.float32)
    return {"table": table, "w": np.ones(width, np.float32)}


def batches(steps, rows=ROWS, width=WIDTH, seed=0):
    """Zipf ids, so that some rows are listed in most steps, and most rows in none."""
    rng = np.random.default_rng(seed)
    ids = (rng.zipf(1.3, (steps, 8)) * 7919 % rows).astype(np.int32)
    return ids, rng.standard_normal((steps, 8, width), np.float32)


def loss(params, batch):
    ids, targets = batch
    return jnp.mean((params["table"][ids] * params["w"][None] - targets) ** 2)


def exact_step(tx, loss=loss, tables="table", **options):
    grad_fn = jaxops.sparse_grad(loss, tables, **options)

    def step(run, batch):
        params, state = jaxops.catch_up(*run, loss, batch)
        updates, state = tx.update(grad_fn(params, batch), state, params, value=jnp.float32(1))
        return optax.apply_updates(params, updates), state

    return step


def dense_step(tx, loss=loss):
    def step(run, batch):
        update = optax.with_extra_args_support(tx).update
        updates, state = update(jax.grad(loss)(run[0], batch), run[1], run[0], value=jnp.float32(1))
        return optax.apply_updates(run[0], updates), state

    return step


def scan(step, run, data):
    return jax.lax.scan(lambda run, batch: (step(run, batch), None), run, data)[0]


def train(tx, params, data, loss=loss, tables="table", **options):
    """The params and the state after a full catch-up. `tx` holds an `exact`."""
    step = exact_step(tx, loss, tables, **options)
    return jaxops.catch_up(*scan(step, (params, tx.init(params)), data))


def train_dense(tx, params, data, loss=loss):
    return scan(dense_step(tx, loss), (params, tx.init(params)), data)


def in_float64(fun, *args):
    def widen(x):
        return f64(x) if jnp.issubdtype(np.asarray(x).dtype, jnp.floating) else x

    with jax.enable_x64():
        return jax.device_get(fun(*jax.tree.map(widen, args)))


def errors(actual, expected):
    """For each leaf, the largest difference, relative to the leaf's largest value."""
    pairs = zip(*(map(f64, jax.tree.leaves(x)) for x in (actual, expected)), strict=True)
    return np.array([np.abs(a - b).max() / max(np.abs(b).max(), 1e-300) for a, b in pairs])


def assert_near(actual, expected, bound=1e-4):
    assert (errors(actual, expected) <= bound).all(), errors(actual, expected)


def assert_is_dense_run(run, train_dense, *args):
    """Within 1e-4 of the run in float64, or within twice the error of that in float32."""
    params, state = run
    expected = in_float64(train_dense, *args)
    own = errors((params, state.inner_state), expected)
    if not (own <= 1e-4).all():
        assert (own <= np.maximum(1e-4, 2 * errors(train_dense(*args), expected))).all(), own
    assert state.num_stale == 0
    assert state.fit_error < 1e-3


def check(inner, params=None, data=None, loss=loss, tables="table", row_axes=1, **options):
    """Holds `exact(inner)` to the dense run, and returns its own."""
    params, data = start() if params is None else params, batches(100) if data is None else data
    tx = jaxops.exact(inner, tables, row_axes=row_axes)
    run = train(tx, params, data, loss, tables, row_axes=row_axes, **options)
    assert_is_dense_run(run, functools.partial(train_dense, inner, loss=loss), params, data)
    return run
