"""A saved run resumes bit for bit, and its format stays readable."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.helpers import ROOT, assert_close, assert_identical
from tests.scaling.test_checkpoints import through_flax, through_orbax
from tests.training import pinned
from tests.training.dense import ADAMW, TRAINER, Dense, steps, train
from tests.transforms.exact.runs import loss, start

pytestmark = pytest.mark.usefixtures("standard_promotion")

# `saved()`. Never write these again: a new format gets files of its own.
PINNED = ROOT / "tests/data/run_format_1"
WINDOW = jaxops.accumulate_gradients(jaxops.exact(ADAMW, "table"), 3, tables="table", capacity=24)
TRAINERS = {
    "averaged": jaxops.Trainer(loss, ADAMW, "table", average=0.9),
    "window": jaxops.Trainer(loss, WINDOW, "table"),
}


def begun():
    params = start(rows=64)
    # Its 16-bit param adds the rounding's state, and is never read, so no test depends on its bits.
    params["half"] = jnp.zeros(2, "bfloat16")
    return {name: trainer.init(params) for name, trainer in TRAINERS.items()}


def advance(runs, seed):
    return {name: train(TRAINERS[name], x, steps(8, seed, rows=64)) for name, x in runs.items()}


def saved():
    """Rows are owed steps, and the window is open."""
    return advance(begun(), 0)


def through_pickle(runs, target, folder):
    return pickle.loads(pickle.dumps(runs))


@pytest.mark.parametrize("round_trip", [through_flax, through_orbax, through_pickle])
def test_a_run_resumes_bit_for_bit(round_trip, tmp_path):
    restored = round_trip(saved(), begun(), tmp_path)
    assert_identical(advance(restored, 1), advance(saved(), 1))


@pytest.mark.sweep
def test_a_16_bit_table_resumes_with_the_same_rounding(tmp_path):
    params = start() | {"table": jnp.asarray(start()["table"], "bfloat16")}
    run = train(TRAINER, TRAINER.init(params), steps(8))
    restored = through_orbax(run, jax.eval_shape(TRAINER.init, params), tmp_path)
    assert_identical(*(TRAINER.params(train(TRAINER, x, steps(8, 1))) for x in (restored, run)))


def test_a_checkpoint_that_was_opened_with_no_target_is_refused_with_the_remedy(tmp_path):
    restored = through_orbax(TRAINER.init(start()), None, tmp_path)
    with pytest.raises(TypeError, match=r"restore a checkpoint into .* trainer\.init"):
        TRAINER.params(restored)


def test_a_dense_checkpoint_that_was_opened_with_no_target_moves_in(tmp_path):
    dense = Dense().train(steps(3))
    dense.assert_is(
        TRAINER, TRAINER.init(*through_orbax((dense.params, dense.state), None, tmp_path))
    )


@pytest.mark.parametrize(
    ("suffix", "load"),
    [(".pickle", pickle.loads), (".msgpack", lambda x: flax.serialization.from_bytes(begun(), x))],
)
def test_a_run_of_format_1_opens_whole_and_resumes(suffix, load):
    stored, fresh = load(PINNED.with_suffix(suffix).read_bytes()), saved()
    assert jax.tree.map(jax.typeof, stored) == jax.tree.map(jax.typeof, fresh)
    for _ in range(2):
        for name, trainer in TRAINERS.items():
            assert_close(*(trainer.unwrap(x[name]) for x in (stored, fresh)))
        assert_close(*(TRAINERS["averaged"].params(x["averaged"], True) for x in (stored, fresh)))
        assert_close(*(x["window"]._held_losses for x in (stored, fresh)))
        stored, fresh = advance(stored, 1), advance(fresh, 1)


@pytest.mark.parametrize("suffix", [".pickle", ".msgpack"])
def test_a_run_with_raw_ids_and_a_delta_of_it_open_unchanged_and_resume(suffix):
    data = (ROOT / "tests/data/raw_ids_run_format_1").with_suffix(suffix).read_bytes()
    stored = (
        pickle.loads(data)
        if suffix == ".pickle"
        else flax.serialization.from_bytes(pinned.begun(), data)
    )
    assert jax.tree.map(jax.typeof, stored) == jax.tree.map(jax.typeof, pinned.begun())
    changes = (ROOT / "tests/data/raw_ids_changes_format_1.msgpack").read_bytes()
    later, stack = jaxops.apply_changes(
        (stored, pinned.stack(0)), flax.serialization.msgpack_restore(changes)
    )
    assert_identical(stack, pinned.stack(1))
    # These steps admit new keys, so they also pin the rows that a seed of 0 draws.
    resumed = pinned.advance(jax.tree.map(jnp.copy, stored), range(6, 9))
    assert_identical(resumed.vocabularies, later.vocabularies)
    assert_close(*map(pinned.TRAINER.unwrap, (resumed, later)))


def test_the_seals_that_saved_runs_hold_never_change():
    run = pinned.advance(pinned.begun(), [0])
    assert [x.keys[-1].tolist() for x in run.vocabularies] == jaxops.as_keys(
        ["users", "items"]
    ).tolist()
    assert ~run._opt_state.num_stale >> 15 == jaxops.as_keys("items\nusers")[0].item() % 2**16
