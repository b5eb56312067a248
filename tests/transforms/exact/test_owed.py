"""What a row is owed is in the state, whichever optimizer opens it, and however the table grows."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxops
from tests.helpers import ROOT, assert_identical, sweep
from tests.transforms.exact import runs
from tests.transforms.exact.runs import WIDTH, batches, start

pytestmark = pytest.mark.usefixtures("standard_promotion")


def sgdw(lr=0.1, momentum=0.9, decay=0.1):
    return optax.chain(optax.add_decayed_weights(decay), optax.sgd(lr, momentum))


def adamw(lr=0.01, b1=0.9, decay=0.5):
    return optax.adamw(lr, b1, weight_decay=decay)


def rmsprop(momentum=0.9):
    return jaxops.rmsprop(0.01, momentum=momentum)


def begin(inner, steps=21):
    tx = jaxops.exact(inner, "table")
    return runs.scan(runs.exact_step(tx), (start(), tx.init(start())), batches(steps))


def opened(run, inner):
    target = start(), jaxops.exact(inner, "table").init(start())
    return flax.serialization.from_bytes(target, flax.serialization.to_bytes(run))


ZEROS = {
    "adamw with no decay": (adamw(), adamw(decay=0.0)),
    "adamw with an array for b1": (adamw(), adamw(b1=jnp.float32(0))),
    "sgd with no decay": (sgdw(), sgdw(decay=0.0)),
    "sgd with no momentum": (sgdw(), sgdw(momentum=0.0)),
    "sgd with no rate": (sgdw(), sgdw(lr=0.0)),
    "from no decay": (adamw(decay=0.0), adamw()),
}


@pytest.mark.parametrize("name", sweep(ZEROS, always=["adamw with no decay"]))
def test_a_run_that_resumes_with_a_zero_rate_is_the_dense_one(name):
    first, second = ZEROS[name]
    run, dense = opened(begin(first), second), runs.train_dense(first, start(), batches(21))
    runs.assert_near(jaxops.catch_up(*run)[0], dense[0])
    later = batches(20, seed=1)
    run = runs.scan(runs.exact_step(jaxops.exact(second, "table")), run, later)
    runs.assert_near(jaxops.catch_up(*run)[0], runs.scan(runs.dense_step(second), dense, later)[0])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (adamw(), adamw(b1=0.0)),
        pytest.param(adamw(b1=0.0), adamw(), marks=pytest.mark.sweep),
        pytest.param(sgdw(momentum=None), sgdw(momentum=None, decay=0.0), marks=pytest.mark.sweep),
        pytest.param(sgdw(momentum=None, decay=0.0), sgdw(momentum=None), marks=pytest.mark.sweep),
    ],
)
def test_a_ring_of_another_shape_is_refused_and_the_remedy_gives_the_dense_run(first, second):
    saved, tx, later = begin(first), jaxops.exact(second, "table"), batches(20, seed=1)
    with pytest.raises(ValueError, match=r"catch_up, and put its inner_state into"):
        runs.scan(runs.exact_step(tx), opened(saved, second), later)
    params, state = jaxops.catch_up(*saved)
    run = params, tx.init(params)._replace(inner_state=state.inner_state)
    dense = runs.scan(runs.dense_step(second), runs.train_dense(first, start(), batches(21)), later)
    runs.assert_near(jaxops.catch_up(*runs.scan(runs.exact_step(tx), run, later))[0], dense[0])


# `begin(NO_MOMENTUM)`. Never write these again: a new format gets files of its own.
PINNED = ROOT / "tests/data/exact_zero_rate_format_1"
NO_MOMENTUM = adamw(b1=0.0)


@pytest.mark.parametrize("suffix", [".pickle", ".msgpack"])
def test_a_state_that_was_saved_with_a_zero_rate_opens_and_resumes(suffix):
    tx, data = jaxops.exact(NO_MOMENTUM, "table"), PINNED.with_suffix(suffix).read_bytes()
    target = start(), tx.init(start())
    run = pickle.loads(data) if suffix == ".pickle" else flax.serialization.from_bytes(target, data)
    assert jax.tree.map(jnp.shape, run) == jax.tree.map(jnp.shape, target)
    later, dense = batches(20, seed=1), runs.train_dense(NO_MOMENTUM, start(), batches(21))
    actual, _ = jaxops.catch_up(*runs.scan(runs.exact_step(tx), run, later))
    runs.assert_near(actual, runs.scan(runs.dense_step(NO_MOMENTUM), dense, later)[0])


@pytest.mark.sweep
def test_a_state_that_was_saved_with_an_array_of_zero_keeps_its_smaller_ring():
    inner, data = adamw(b1=jnp.float32(0)), PINNED.with_suffix(".msgpack").read_bytes()
    tx, later = jaxops.exact(inner, "table"), batches(20, seed=1)
    run = flax.serialization.from_bytes((start(), tx.init(start())), data)
    actual, _ = jaxops.catch_up(*runs.scan(runs.exact_step(tx), run, later))
    dense = runs.scan(runs.dense_step(inner), runs.train_dense(inner, start(), batches(21)), later)
    runs.assert_near(actual, dense[0])


RATES = {
    "b1": lambda x: adamw(b1=x),
    "the learning rate": lambda x: adamw(lr=0.01 * x),
    "the decay": lambda x: sgdw(momentum=None, decay=x),
    "rmsprop's momentum": rmsprop,
}


@pytest.mark.parametrize("name", sweep(RATES, always=["b1"]))
def test_an_injected_rate_may_start_from_zero(name):
    def injected(wrap):
        schedule = optax.linear_schedule(0.0, 0.8, 10)
        return optax.inject_hyperparams(lambda x: wrap(RATES[name](x)))(schedule)

    params, state = runs.train(injected(lambda x: jaxops.exact(x, "table")), start(), batches(30))
    runs.assert_near(params, runs.train_dense(injected(lambda x: x), start(), batches(30))[0])
    assert state.inner_state.forms.value[0].moves_param


def test_a_term_that_is_not_owed_adds_nothing_even_to_an_infinite_row():
    params, state = begin(optax.rmsprop(0.01), 3)
    params = params | {"table": params["table"].at[599].set(jnp.inf)}
    assert_identical(jaxops.catch_up(params, state)[0], params)


@pytest.mark.parametrize("more", sweep([10, 9000], always=[10]))
def test_a_grown_table_has_the_dense_run(more):
    """With the manual's recipe. The larger table has a longer ring."""

    def grow(tx, params, state):
        def with_old_rows(new, old):
            if new.shape[1:] != old.shape[1:]:
                return new
            return old if new.shape == old.shape else new.at[: len(old)].set(old)

        grown = params | {"table": jnp.concatenate([params["table"], jnp.ones((more, WIDTH))])}
        return grown, jax.tree.map(with_old_rows, tx.init(grown), state)

    tx, later = jaxops.exact(adamw(), "table"), batches(20, rows=600 + more, seed=1)
    run = grow(tx, *jaxops.catch_up(*begin(adamw())))
    assert_identical(jaxops.catch_up(*run)[0], run[0])
    dense = grow(adamw(), *runs.train_dense(adamw(), start(), batches(21)))
    actual, _ = jaxops.catch_up(*runs.scan(runs.exact_step(tx), run, later))
    runs.assert_near(actual, runs.scan(runs.dense_step(adamw()), dense, later)[0])
