"""A vocabulary beside a sharded table, and in checkpoints."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops.rows.vocabulary.directory import Directory, hash_keys
from tests.helpers import ROOT, assert_close, assert_identical, compiled, make_mesh, normal, sweep
from tests.scaling.test_checkpoints import through_flax, through_orbax
from tests.vocabulary import model

pytestmark = pytest.mark.usefixtures("standard_promotion")

# `advance(start(), range(6))`. Never write these again: a new format gets files of its own.
PINNED = ROOT / "tests/data/vocabulary_two_buckets_format_1"
# The same, from a release that put each key in its first bucket.
ONE_BUCKET = ROOT / "tests/data/vocabulary_format_1"
LOADERS = {".pickle": pickle.loads, ".msgpack": lambda x: flax.serialization.from_bytes(start(), x)}
ROWS = 136
ADAMW = optax.adamw(0.1)


def keys_at(step):
    numbers = (step * 37 + np.arange(96) ** 2 % 89).tolist()
    return jaxops.as_keys([f"user-{x}" if x % 2 else x << 29 for x in numbers])


def start():
    return [jaxops.vocabulary(ROWS, min_count=x, num_shared=5) for x in (1, 3)]


def advance(vocabs, steps):
    for step in steps:
        vocabs = [jaxops.vocabulary_admit(x, keys_at(step))[1] for x in vocabs]
    return vocabs


def test_the_hash_of_keys_never_changes():
    hashes = np.stack(hash_keys(jaxops.as_keys([0, 1, 2**32, -1])), 1)
    assert hashes.tolist() == [
        [0xAE6F80F1, 0x25ABC15E],
        [0xA07C7A97, 0x411FB7AF],
        [0x23064794, 0x4A0D2A68],
        [0xCA4D4754, 0x39D33E9A],
    ]


@pytest.mark.parametrize("num_buckets", [3, 2**16 + 1, 2**25 - 1])
def test_a_bucket_is_the_same_share_of_the_hash_in_a_table_of_any_size(num_buckets):
    keys, slots = keys_at(0), model.Slots(0, 0)
    own, slots.buckets = Directory(None, range(num_buckets), None, None), range(num_buckets)
    buckets = (x(jnp.asarray(keys)).tolist() for x in (own.first_bucket, own.second_bucket))
    expected = map(slots.buckets_of, keys.view(np.uint64)[:, 0].tolist())
    assert list(zip(*buckets, strict=True)) == list(expected)


@pytest.mark.parametrize("suffix", LOADERS)
def test_a_vocabulary_of_one_bucket_opens_with_every_key_on_its_row_and_resumes(suffix):
    for stored in LOADERS[suffix](ONE_BUCKET.with_suffix(suffix).read_bytes()):
        rows = np.flatnonzero(stored.occupied)
        keys = np.asarray(stored.keys)[rows]
        assert len(rows) == stored.num_admitted - stored.num_evicted > 40
        assert jaxops.vocabulary_find(stored, keys).tolist() == rows.tolist()
        again, new, _ = jaxops.vocabulary_admit(stored, keys)
        assert (again.tolist(), new.num_admitted) == (rows.tolist(), stored.num_admitted)
    # Each key that waited needs just the rest of its count.
    is_held = np.ravel((stored.waiting.tags != 0) & (stored.waiting.counts == 2))
    keys = np.asarray(stored.waiting.keys)[is_held][::4]
    assert len(keys) == 25
    assert jaxops.vocabulary_contains(jaxops.vocabulary_admit(stored, keys)[1], keys).all()


@pytest.mark.parametrize("suffix", LOADERS)
def test_format_1_opens_whole_and_resumes(suffix):
    stored = LOADERS[suffix](PINNED.with_suffix(suffix).read_bytes())
    fresh = advance(start(), range(6))
    assert stored[0].num_evicted > 0
    assert stored[1].waiting.counts.any()
    assert_identical(stored, fresh)
    assert_identical(advance(stored, range(6, 9)), advance(fresh, range(6, 9)))


def test_the_saved_settings_win_over_those_of_the_target(tmp_path):
    saved = advance(start(), range(6))
    target = [jaxops.vocabulary(ROWS, min_count=x, num_shared=2) for x in (1, 9)]
    assert_identical(through_orbax(saved, target, tmp_path), saved)
    misfit = flax.serialization.from_bytes(target[0], flax.serialization.to_bytes(saved[1]))
    with pytest.raises(TypeError, match="saved with a min_count"):
        jaxops.vocabulary_find(misfit, keys_at(0))


def window(tx):
    return jaxops.accumulate_gradients(tx, 4, tables=True, capacity=384)


# The kind of mesh, the optimizer, and whether ids stay split.
SETUPS = {
    "auto": (AxisType.Auto, jaxops.lazy(ADAMW), False),
    "explicit": (AxisType.Explicit, jaxops.rowwise_adagrad(0.1), False),
    "exact": (AxisType.Explicit, jaxops.exact(ADAMW, True), True),
    "window": (AxisType.Explicit, window(jaxops.lazy(ADAMW)), True),
}


def make_step(name, is_on_mesh):
    kind, tx, keep_sharded = SETUPS[name]
    sharding = P("x") if is_on_mesh and kind == AxisType.Explicit else None

    def loss(table, rows):
        return jnp.sin(table.at[rows].get(out_sharding=sharding)).sum()

    grad_fn = jaxops.sparse_grad(loss, True, keep_sharded=keep_sharded and is_on_mesh)

    def step(run, keys):
        rows, vocab, fresh = jaxops.vocabulary_admit(run[2], keys, keys[:, 0] % 7 != 0)
        table, state = jaxops.reset_rows(tx, *run[:2], True, fresh, normal(1, 3, 4))
        if name == "exact":
            table, state = jaxops.catch_up(table, state, loss, rows)
        updates, state = tx.update(grad_fn(table, rows), state, table)
        return optax.apply_updates(table, updates), state, vocab

    return jax.jit(step, donate_argnums=0)


def new_run(name, is_on_mesh, rows=ROWS):
    table = jax.device_put(normal(0, rows, 4), P("x") if is_on_mesh else None)
    return table, SETUPS[name][1].init(table), jaxops.vocabulary(rows, min_count=2, num_shared=5)


def train(name, is_on_mesh, run, steps):
    step = make_step(name, is_on_mesh)
    for i in steps:
        run = step(run, jax.device_put(keys_at(i), P("x") if is_on_mesh else None))
    return run


@pytest.mark.parametrize("name", sweep(["auto", "exact", "window"], always=[]))
def test_a_sharded_run_resumes_on_fewer_devices_and_equals_that_on_one(name, tmp_path):
    round_trip = through_flax if name == "auto" else through_orbax
    expected = jax.device_get(train(name, False, new_run(name, False), range(12)))
    with jax.set_mesh(make_mesh((4,), ("x",), SETUPS[name][:1])):
        run = train(name, True, new_run(name, True), range(8))
    with jax.set_mesh(make_mesh((2,), ("x",), SETUPS[name][:1])):
        run = round_trip(run, new_run(name, True), tmp_path)
        table, _, vocab = train(name, True, run, range(8, 12))
    assert vocab.num_evicted > 0
    assert (table.sharding.spec[0], len(table.sharding.device_set)) == ("x", 2)
    assert_identical(vocab, expected[2])
    assert_close(table, expected[0], atol=1e-5)


@pytest.mark.memory
@pytest.mark.parametrize("name", sweep(SETUPS, always=[]))
def test_on_a_mesh_no_table_is_gathered_and_no_state_is_copied(name):
    with jax.set_mesh(make_mesh((4,), ("x",), SETUPS[name][:1])):
        run, keys = new_run(name, True, 2**22), jax.device_put(keys_at(0), P("x"))
        memory = compiled(make_step(name, True).lower(run, keys)).memory_analysis()
    assert memory.temp_size_in_bytes < 2**21


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_split_keys_need_no_mesh_context_and_no_placed_vocabulary(kind):
    keys, where = keys_at(0).reshape(4, 24, 2), np.arange(96).reshape(4, 24) % 5 != 0
    expected = jaxops.vocabulary_admit(start()[0], keys, where)
    sharding = jax.NamedSharding(make_mesh((4,), ("x",), (kind,)), P(None, "x"))
    keys, where = jax.device_put((keys, where), sharding)
    rows, vocab, _ = actual = jaxops.vocabulary_admit(start()[0], keys, where)
    assert_identical((actual, vocab.occupied), (expected, expected[1].occupied))
    assert_identical(jaxops.vocabulary_find(expected[1], keys), rows)
    assert kind == AxisType.Auto or rows.sharding == sharding
    both = keys, keys_at(1)
    for function in (jaxops.vocabulary_contains, jaxops.vocabulary_remove):
        assert_identical(function(vocab, both), function(expected[1], jax.device_get(both)))

    tx, table = SETUPS["exact"][1], jax.device_put(normal(0, ROWS, 4), sharding.update(spec=P("x")))
    new, _ = jaxops.reset_rows(tx, table, tx.init(table), True, actual[2], 7)
    assert_identical(new, np.where(np.asarray(vocab.occupied)[:, None], np.float32(7), table))
    assert new.sharding.is_equivalent_to(table.sharding, 2)


@pytest.mark.sweep
def test_each_device_of_a_shard_map_may_have_a_vocabulary_of_its_own():
    def admit(keys):
        rows, vocab, _ = jaxops.vocabulary_admit(start()[1], keys)
        return rows, jaxops.vocabulary_find(vocab, keys[::-1])

    mesh, keys = make_mesh((2,), ("x",), (AxisType.Auto,)), np.tile(keys_at(0), (4, 1))
    actual = jax.jit(jax.shard_map(admit, mesh=mesh, in_specs=P("x"), out_specs=P("x")))(keys)
    assert_identical(actual, tuple(np.tile(x, 2) for x in admit(keys[:192])))
