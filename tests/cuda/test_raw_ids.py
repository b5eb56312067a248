"""A trainer on raw ids has the same run on every back end. tests/vocabulary has admission alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from tests.back_ends import BackEnds, assert_same, launches_of, needs_cuda, on_cuda
from tests.helpers import assert_close, normal, sweep

pytestmark = [needs_cuda, pytest.mark.usefixtures("standard_promotion")]


def on_a_sphere(key, shape, dtype):
    """XLA cannot compute one value of this without the others."""
    row = jax.random.normal(key, shape, dtype)
    return row / jnp.linalg.norm(row)


ADAMW = optax.adamw(0.1, eps=1e-3, weight_decay=0.5)
WINDOW = jaxops.accumulate_gradients(jaxops.lazy(ADAMW), 3, tables=True, capacity=200)
# The optimizer, and the other settings of the trainer and of its raw ids.
SETTINGS = {
    "an average": (ADAMW, {"average": 0.5}, {"pad": 0}),
    "a window": (WINDOW, {}, {"min_count": 2}),
    "rows that are drawn whole": (
        jaxops.rowwise_adagrad(0.1, 0.1),
        {},
        {"initializer": on_a_sphere},
    ),
}


def loss_fn(params, word):
    rows = jaxops.embedding_bag(params["table"], word).sum(1)
    return jnp.sum((rows + jaxops.embedding_bag(params["bias"], word) - 1) ** 2) / len(word)


def train(name, params, batches):
    tx, options, own = SETTINGS[name]
    raw_ids = jaxops.RawIds("word", True, num_shared=3, **own)
    trainer = jaxops.Trainer(loss_fn, tx, True, raw_ids=raw_ids, **options)
    run = jax.lax.scan(lambda run, x: trainer.step(run, word=x), trainer.init(params), batches)[0]
    averaged = trainer.params(run, averaged="average" in options)
    return run.vocabularies, (trainer.unwrap(run), averaged)


PARAMS = {"table": normal(0, 200, 6) / 10, "bias": normal(1, 200) / 10}


@pytest.mark.sweep
@pytest.mark.parametrize("name", SETTINGS)
def test_every_back_end_admits_evicts_and_resets_alike(name):
    back_ends = BackEnds(functools.partial(train, name))

    @given(st.integers(0, 2**32), st.sampled_from([500, 150, 2**40]))
    @settings(max_examples=settings().max_examples // 6)
    def check(seed, num_keys):
        keys = jaxops.as_keys(np.random.default_rng(seed).integers(num_keys, size=(8, 40, 2)))
        expected, *others = back_ends(PARAMS, keys)
        for vocabularies, values in others:
            assert_same(vocabularies, expected[0])
            assert_close(values, expected[1], rtol=1e-4, atol=1e-5)

    check()


@pytest.mark.parametrize("min_count", sweep([1, 2], always=[]))
def test_a_batch_with_far_more_new_keys_than_the_table_has_rows(min_count):
    """Each queue is then far longer than its bucket, and most keys read only the start of it."""
    keys = jaxops.as_keys(np.random.default_rng(0).integers(3000, size=4000))
    vocab = jaxops.vocabulary(140, min_count=min_count, num_shared=1)
    expected = jax.jit(jaxops.vocabulary_admit)(vocab, keys)
    assert expected[1].occupied.sum() == 139
    assert_same(on_cuda(jaxops.vocabulary_admit, vocab, keys), expected)


def test_finding_takes_one_launch_and_resetting_one_for_each_width():
    vocab, keys = jaxops.vocabulary(200), jaxops.as_keys(range(50))
    assert launches_of(jaxops.vocabulary_find, vocab, keys) == ["look_up"]
    tx = jaxops.lazy(ADAMW)

    def reset(params, ids):
        return jaxops.reset_rows(tx, params, tx.init(params), True, ids, 0.0)

    assert launches_of(reset, PARAMS, np.arange(50, dtype=np.int32)) == ["fill", "fill"]
