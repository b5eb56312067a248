"""A table of under 32 bits is refused outside `stochastic_rounding`, and learns inside it."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxops
from tests.helpers import sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")

OPTIMIZERS = {
    "rmsprop": jaxops.rmsprop(1e-3),
    "rowwise_adagrad": jaxops.rowwise_adagrad(1e-3),
    "lazy": jaxops.lazy(optax.adam(1e-3)),
    "exact": jaxops.exact(optax.rmsprop(1e-3), True),
    "a window": jaxops.accumulate_gradients(jaxops.rmsprop(1e-3), 2, tables=True, capacity=2),
    "a chain": optax.chain(jaxops.lazy(optax.clip(1.0)), jaxops.rmsprop(1e-3)),
}


def train(tx, table, state=None, steps=200):
    def step(run, _):
        grads = jaxops.sparse_grad(lambda t: t[0].sum(), True)(run[0])
        updates, state = tx.update(grads, run[1], run[0])
        return (optax.apply_updates(run[0], updates), state), None

    return jax.lax.scan(step, (table, tx.init(table) if state is None else state), length=steps)[0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_refuses(name, dtype):
    with pytest.raises(ValueError, match=rf"params is {dtype}.*inside jaxops.stochastic_rounding"):
        train(OPTIMIZERS[name], jnp.ones((2, 4), dtype))


@pytest.mark.parametrize("name", sweep(OPTIMIZERS, always=["rmsprop"]))
def test_the_remedy_learns_as_float32_does(name):
    tx, table = OPTIMIZERS[name], jnp.ones((2, 4096))
    rounded, _ = train(jaxops.stochastic_rounding(tx), table.astype("bfloat16"))
    moved = 1 - train(tx, table)[0][0].mean()
    assert 1 - float(rounded[0].astype(float).mean()) == pytest.approx(float(moved), rel=0.03)


def test_the_dtype_is_that_of_the_table_and_not_of_its_gradient():
    tx, table = jaxops.rmsprop(0.1), jnp.ones(3)
    wide, narrow = (jaxops.RowSparse([1], jnp.ones(1, x), (3,)) for x in ("float32", "bfloat16"))
    with pytest.raises(ValueError, match="is bfloat16"):
        tx.update(wide, tx.init(table), table.astype("bfloat16"))
    with pytest.raises(ValueError, match="pass the params"):
        tx.update(narrow, tx.init(table))
    assert optax.apply_updates(table, tx.update(narrow, tx.init(table), table)[0])[1] < 1


def test_rounding_another_leaf_does_not_excuse_the_table():
    parts = {"table": optax.sgd(0.1), "w": jaxops.stochastic_rounding(optax.sgd(0.1))}
    tx = jaxops.lazy(optax.partition(parts, {x: x for x in parts}))
    params = {x: jnp.ones(3, "bfloat16") for x in parts}
    grads = params | {"table": jaxops.RowSparse([1], params["w"][:1], (3,))}
    with pytest.raises(ValueError, match=r"params\['table'\] is bfloat16"):
        tx.update(grads, tx.init(params), params)


def test_exact_knows_its_table_by_a_dense_gradient_too():
    tx, table = OPTIMIZERS["exact"], jnp.ones(3, "bfloat16")
    with pytest.raises(ValueError, match="stochastic_rounding"):
        tx.update(table, tx.init(table), table)


def test_a_float8_table_is_sent_to_bfloat16():
    tx, table = OPTIMIZERS["lazy"], jnp.ones(3, "float8_e4m3fn")
    with pytest.raises(ValueError, match="keep it in bfloat16, and put"):
        tx.update(jaxops.RowSparse([1], table[:1], (3,)), tx.init(table), table)


@pytest.mark.parametrize("name", sweep(["lazy", "rmsprop"], always=["lazy"]))
def test_a_state_that_was_saved_outside_moves_inside(name):
    """With the manual's recipe. Dense gradients make the same state as sparse ones did."""
    tx, table = OPTIMIZERS[name], jnp.ones((2, 4096), "bfloat16")
    _, saved = tx.update(jnp.ones_like(table), tx.init(table), table)

    rounded = jaxops.stochastic_rounding(tx)
    state = rounded.init(table)
    new, treedef = jax.tree.flatten(state.inner_state)
    kept = [x.astype(y.dtype) for x, y in zip(jax.tree.leaves(saved), new, strict=True)]
    state = state._replace(inner_state=jax.tree.unflatten(treedef, kept))

    actual, state = train(rounded, table, state)
    expected, _ = train(tx, table.astype(float), jax.tree.unflatten(treedef, kept))
    assert optax.tree.get(state.inner_state, "count") == 201
    assert float(actual[0].astype(float).mean()) == pytest.approx(
        float(expected[0].mean()), abs=0.005
    )
