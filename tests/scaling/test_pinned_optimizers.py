"""The states of rowwise_adagrad and stochastic_rounding open and resume as they were saved."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxops
from tests.helpers import ROOT, assert_close, assert_identical

pytestmark = pytest.mark.usefixtures("standard_promotion")

# `advance(start(), range(3))`. Never write these again: a new format gets files of its own.
PINNED = ROOT / "tests/data/rounded_rowwise_format_1"
TX = jaxops.stochastic_rounding(jaxops.rowwise_adagrad(0.01), seed=7)


def start():
    params = {"table": jnp.arange(48, dtype=jnp.bfloat16).reshape(3, 16), "w": jnp.ones(2)}
    return params, TX.init(params)


def advance(run, steps):
    params, state = run
    for i in steps:
        rows = jaxops.RowSparse([i % 3, 1], jnp.full((2, 16), i + 1, jnp.bfloat16), (3, 16))
        updates, state = TX.update({"table": rows, "w": jnp.ones(2)}, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


@pytest.mark.parametrize(
    ("suffix", "load"),
    [(".pickle", pickle.loads), (".msgpack", lambda x: flax.serialization.from_bytes(start(), x))],
)
def test_it_opens_whole_and_resumes_with_the_same_rounding(suffix, load):
    stored, fresh = load(PINNED.with_suffix(suffix).read_bytes()), advance(start(), range(3))
    assert jax.tree.map(jax.typeof, stored) == jax.tree.map(jax.typeof, fresh)
    assert_close(stored, fresh)
    resumed, unbroken = (advance(x, range(3, 9))[0]["table"] for x in (stored, fresh))
    assert_identical(resumed, unbroken)
    assert (resumed != fresh[0]["table"]).any()
