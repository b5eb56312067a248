"""Saved state resumes exactly, and the released format stays readable."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from tests.helpers import ROOT, assert_close, assert_identical, make_mesh

pytestmark = pytest.mark.usefixtures("standard_promotion")

# Written by the first release. Never write it again: a new format gets a file of its own.
FORMAT_1 = ROOT / "tests/data/state_format_1.msgpack"

INNER = {
    "momentum": jaxops.rmsprop(optax.linear_schedule(0.1, 0.01, 4), centered=True, momentum=0.9),
    "catch_up": jaxops.rmsprop(0.1, catch_up=True),
    "lazy": jaxops.lazy(optax.adam(0.1)),
}
TX = {
    k: jaxops.accumulate_gradients(tx, 4, tables="table", capacity=8, on_overflow="refuse")
    for k, tx in INNER.items()
}


def start(place=lambda params: params):
    params = place({"table": np.arange(48, dtype="f4").reshape(12, 4) / 8, "w": np.ones(2, "f4")})
    return {name: (jax.tree.map(jnp.copy, params), tx.init(params)) for name, tx in TX.items()}


@jax.jit
def micro_step(runs, i):
    ids = jnp.stack([i, 11, i % 2])
    grads = {
        "table": jaxops.RowSparse(ids, jnp.full((3, 4), i + 1.0), (12, 4)),
        "w": jnp.full(2, i - 2.0),
    }

    def update(tx, params, state):
        updates, state = tx.update(
            grads, state, params, weight=i + 1, local_step=jnp.where(i == 1, -1, 9)
        )
        return optax.apply_updates(params, updates), state

    return {name: update(TX[name], *run) for name, run in runs.items()}


def advance(runs, steps):
    for i in steps:
        runs = micro_step(runs, i)
    return runs


# One gradient is stale, so the save comes after one update and two of four micro-steps.
BEFORE, AFTER = range(7), range(7, 9)


@pytest.fixture
def saved():
    runs = advance(start(), BEFORE)
    accumulator = runs["lazy"][1].accumulator
    assert (accumulator.global_step, accumulator.num_accumulated) == (1, 2)
    return runs


def through_flax(runs, target, folder):
    restored = flax.serialization.from_bytes(target, flax.serialization.to_bytes(runs))
    return jax.device_put(restored, jax.tree.map(lambda x: x.sharding, target))


def through_orbax(runs, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", runs)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", target)


@pytest.mark.parametrize("round_trip", [through_flax, through_orbax])
def test_a_run_saved_in_mid_window_resumes_bit_identically(round_trip, saved, tmp_path):
    assert_identical(advance(round_trip(saved, start(), tmp_path), AFTER), advance(saved, AFTER))


@pytest.mark.parametrize("round_trip", [through_flax, through_orbax])
@pytest.mark.sweep
def test_it_resumes_on_another_mesh(round_trip, saved, tmp_path):
    def sharded(spec):
        return start(lambda params: jax.device_put(params, {"table": spec, "w": P()}))

    with jax.set_mesh(make_mesh((4,), ("x",), (AxisType.Auto,))):
        runs = advance(sharded(P("x")), BEFORE)
        unbroken = jax.device_get(advance(runs, AFTER))
    with jax.set_mesh(make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)):
        restored = round_trip(runs, sharded(P(None, "b")), tmp_path)
        assert restored["momentum"][1].inner_state.ms["table"].sharding.spec == P(None, "b")
        assert_identical(advance(restored, AFTER), unbroken)


def test_state_saved_in_format_1_opens_whole_and_resumes(saved):
    stored = flax.serialization.msgpack_restore(FORMAT_1.read_bytes())
    assert jax.tree.structure(stored) == jax.tree.structure(flax.serialization.to_state_dict(saved))
    restored = flax.serialization.from_state_dict(start(), stored)
    assert jax.tree.map(jax.typeof, restored) == jax.tree.map(jax.typeof, saved)
    assert_close(restored, saved)
    assert_close(advance(restored, AFTER), advance(saved, AFTER))
