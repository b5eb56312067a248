"""A transform made of random primitives is right under `lazy`, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from jaxops import PAD, RowSparse, lazy
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.usefixtures("standard_promotion")

WIDTH = 4


def per_block(size):
    def fun(x, _):
        blocks = x.reshape(-1, size)
        return (blocks * jnp.abs(blocks).max(1, keepdims=True)).reshape(x.shape)

    return fun


# Each takes a value and the params. It maps a row of zeros to zeros, and such rows do not change
# what it does to the others. So on the listed rows, the whole table's result is the right one.
SAFE = {
    "sin": lambda x, _: lax.sin(x),
    "params": lambda x, p: x * lax.tanh(p),
    "select": lambda x, p: lax.select(x > 0, x, x * p),
    "round": lambda x, _: x.astype(jnp.bfloat16).astype(x.dtype) * 0 + x,
    "row norm": lambda x, _: x * lax.rsqrt(1 + jnp.sum(x * x, 1, keepdims=True)),
    "norm": lambda x, _: x / (1 + jnp.linalg.norm(x)),
    "column sums": lambda x, _: x * lax.cos(x.sum(0)),
    "largest": lambda x, _: x / (1 + jnp.abs(x.T).max()),
    "product": lambda x, _: x * jnp.prod(1 + 0.1 * lax.tanh(x)),
    "all": lambda x, _: x * (1 + jnp.all(jnp.abs(x) < 99)),
    "flat sum": lambda x, _: x * lax.cos(x.ravel().sum()),
    "gram": lambda x, _: x @ lax.tanh(x.T @ x),
    "outer": lambda x, _: lax.tanh(x @ x.T) @ x,
    "sort columns": lambda x, _: lax.sort(x, 1),
    "cumsum columns": lambda x, _: lax.cumsum(x.T, 0).T,
    "swap halves": lambda x, _: jnp.concatenate(jnp.split(x, 2, 1)[::-1], 1),
    "pad columns": lambda x, _: lax.pad(x[:, 1:], 0.0, [(0, 0, 0), (0, 1, 0)]),
    "column index": lambda x, _: x * lax.broadcasted_iota(x.dtype, x.shape, 1),
    "half rows": per_block(2),
}
UNSAFE = {
    "row index": lambda x, _: x * lax.broadcasted_iota(x.dtype, x.shape, 0),
    "mean": lambda x, _: x * lax.cos(x.mean()),
    "by size": lambda x, _: x * (2 if x.size > 100 else 3),
    "by length": lambda x, _: lax.sin(x) if len(x) < 6 else x,
    "cumsum": lambda x, _: lax.cumsum(x, 0),
    "sort": lambda x, _: lax.sort(x, 0),
    "reverse": lambda x, _: lax.rev(x, [0]),
    "first row": lambda x, _: x * x[0],
    "shift": lambda x, _: lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0)]),
    "window": lambda x, _: lax.reduce_window(x, 0.0, lax.add, (2, 1), (1, 1), "SAME"),
    "argmax": lambda x, _: x * lax.argmax(jnp.abs(x), 0, jnp.int32),
    "fold": lambda x, _: x.T.reshape(x.shape),
    "pairs of rows": per_block(2 * WIDTH),
    "qr": lambda x, _: x * jnp.linalg.qr(x, "r")[0, 0],
}
CALLS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "cond": lambda f: lambda x, p: lax.cond(jnp.abs(x).sum() > 1e-3, f, lambda x, _: x, x, p),
}


def custom(f):
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(lambda primals, tangents: (f(*primals), tangents[0]))
    return wrapped


# A reduction over the rows inside one of these gets no mask, and so is refused.
SEALED = {
    "scan": lambda f: lambda x, p: lax.scan(lambda x, _: (f(x, p), None), x, length=2)[0],
    "custom_jvp": custom,
}
REDUCING = {"norm", "column sums", "largest", "product", "all", "flat sum", "gram", "outer"}
OPS, WRAPPERS = SAFE | UNSAFE, CALLS | SEALED


def check(steps, num_rows, listed, num_pads):
    def rule(x, params):
        for op, wrapper in steps:
            x = WRAPPERS[wrapper](OPS[op])(x, params)
        return x

    # The slot and the params behind the padding are NaN, so that any leak shows.
    def update(grads, slot, params):
        result = rule(grads * slot, params)
        return result, result

    ids = np.array([*listed, *listed[:1], *[PAD] * num_pads], np.int32)
    values = jnp.where((ids == PAD)[:, None], np.nan, normal(0, len(ids), WIDTH))
    grads, shape = RowSparse(ids, values, (num_rows, WIDTH)), (num_rows, WIDTH)
    is_listed = np.isin(np.arange(num_rows), listed)[:, None]
    clean = 1 + normal(1, *shape) ** 2, normal(2, *shape)
    tx = lazy(optax.GradientTransformation(jnp.ones_like, update))
    refusal = ""
    try:
        updates, slot = tx.update(grads, *(jnp.where(is_listed, x, np.nan) for x in clean))
    except ValueError as error:
        refusal = str(error)
    if refusal:
        assert refusal.startswith("lazy cannot run")
        assert "use optax.partition" in refusal
        assert any(op in UNSAFE or (op in REDUCING and wrapper in SEALED) for op, wrapper in steps)
        return
    expected = jax.jit(update)(grads.to_dense(), *clean)[0]
    assert_close(updates, np.where(is_listed, expected, 0), rtol=1e-3, atol=1e-4)
    assert_close(slot[np.array(listed)], expected[np.array(listed)], rtol=1e-3, atol=1e-4)
    assert np.isnan(np.delete(slot, listed, 0)).all()


@pytest.mark.sweep
@pytest.mark.parametrize("op", OPS)
def test_each_primitive_alone(op):
    check([(op, "plain")], 40, [17, 3, 30], 4)


def steps_of(ops):
    return st.tuples(st.sampled_from(list(ops)), st.sampled_from(list(WRAPPERS)))


@settings(max_examples=2 * settings().max_examples)
@given(
    st.lists(steps_of(SAFE), min_size=1, max_size=3),
    st.lists(steps_of(UNSAFE), max_size=1),
    st.sampled_from([2, 4, 8, 40]),
    st.integers(0, 5),
    st.data(),
)
def test_random_transforms_are_right_or_refused(safe, unsafe, num_rows, num_pads, data):
    listed = data.draw(st.lists(st.integers(0, num_rows - 1), min_size=1, max_size=4, unique=True))
    check(data.draw(st.permutations(safe + unsafe)), num_rows, listed, num_pads)
