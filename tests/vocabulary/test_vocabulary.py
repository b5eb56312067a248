"""The vocabulary's promises, each on its own. test_machine.py has their interplay."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import PAD, as_keys, vocabulary, vocabulary_admit, vocabulary_find
from tests.back_ends import kernels_in, needs_kernels, without_kernels
from tests.helpers import assert_identical, compiled, count_compiles, spec, sweep


def owns(vocab, ids):
    return jaxops.vocabulary_contains(vocab, as_keys(ids)).tolist()


def after(vocab, *batches):
    for ids in batches:
        vocab = vocabulary_admit(vocab, as_keys(ids))[1]
    return vocab


def test_ids_that_int32_would_confuse_get_three_rows():
    keys = as_keys([2**32 + 1, 1, "user-7"])
    rows, vocab, fresh = vocabulary_admit(vocabulary(1000), keys)
    assert len(set(rows.tolist())) == vocab.occupied.sum() == vocab.num_admitted == 3
    assert_identical((fresh, vocab.keys[rows], vocabulary_find(vocab, keys)), (rows, keys, rows))


@pytest.mark.parametrize("size", sweep([1, 63, 64, 65, 200], always=[65]))
def test_more_new_keys_than_rows_fill_every_row_and_share_the_rest(size):
    rows, vocab, fresh = vocabulary_admit(vocabulary(size + 5, num_shared=5), as_keys(range(900)))
    assert (
        sorted(rows[rows < size].tolist()) == sorted(set(fresh.tolist()) - {PAD}) == [*range(size)]
    )
    assert set(rows[rows >= size].tolist()) == set(range(size, size + 5))
    assert vocab.occupied.tolist() == [True] * size + [False] * 5
    assert (vocab.num_admitted, vocab.num_evicted, vocab.num_on_shared) == (size, 0, 900 - size)


@pytest.mark.usefixtures("fast_machine_code")
@pytest.mark.parametrize("is_full_of_idle_keys", [False, True])
@pytest.mark.parametrize(("load", "most"), [(0.8, 0), (0.9, 0.0005), (0.95, 0.005)])
def test_a_fixed_set_of_keys_keeps_its_rows_while_there_is_room(load, most, is_full_of_idle_keys):
    size, rng = 32_000, np.random.default_rng(0)
    vocab = vocabulary(size + 64)
    if is_full_of_idle_keys:
        vocab = after(vocab, *-rng.integers(1, 2**62, size=(100, size // 50)))
    ids = rng.integers(2**62, size=int(load * size))
    num_starts = np.zeros(len(ids), int)
    for _ in range(5):
        for batch in np.resize(rng.permutation(len(ids)), (48, size // 50)):
            _, vocab, fresh = vocabulary_admit(vocab, as_keys(ids[batch]))
            num_starts[batch] += np.asarray(fresh) != PAD
    assert np.mean(num_starts != 1) <= most


@pytest.mark.usefixtures("fast_machine_code")
def test_one_batch_can_fill_most_of_the_table():
    vocab = after(vocabulary(32_064), range(25_600))
    assert (vocab.num_admitted, vocab.num_on_shared) == (25_600, 0)


def test_features_in_one_call_do_not_evict_each_other():
    keys = {"item": as_keys([1, 2]), "history": (as_keys([[2, 3, 4, 0]]), as_keys([]))}
    where = {"item": None, "history": ([True, True, True, False], None)}
    rows, vocab, fresh = vocabulary_admit(vocabulary(4, num_shared=1), keys, where)
    expected = {"item": [0, 1], "history": ([[1, 2, 3, 3]], [])}
    assert jax.tree.map(lambda x: x.tolist(), rows) == expected
    assert (fresh.tolist(), vocab.num_evicted) == ([1, 2, PAD, PAD, 0, PAD], 0)


def test_a_removed_key_gives_up_its_row_or_its_count():
    vocab = after(vocabulary(3, num_shared=1, min_count=2), [1, 1, 2, 2], [3])
    vocab, freed = jaxops.vocabulary_remove(vocab, (as_keys([9, 2]), as_keys([[3, 2]])))
    assert freed.tolist() == [PAD, 1, PAD, PAD]
    assert owns(after(vocab, [2, 3]), [1, 2, 3]) == [True, False, False]
    vocab = after(vocab, [4, 4])
    assert (owns(vocab, [1, 4]), vocab.num_evicted) == ([True, True], 0)
    assert_identical(jaxops.vocabulary_remove(vocab, as_keys([])), (vocab, np.int32([])))


@pytest.mark.parametrize("clock", [0, 2**31 - 100, 2**32 - 100])
def test_the_key_that_was_used_longest_ago_is_evicted_even_as_the_clock_wraps(clock):
    vocab = vocabulary(4, num_shared=1)._replace(clock=jnp.uint32(clock))
    vocab = after(vocab, [1], [2], [3], [1], [4])
    assert owns(vocab, [1, 2, 3, 4]) == [True, False, True, True]


def test_a_masked_key_is_found_and_changes_nothing():
    vocab = after(vocabulary(4, num_shared=1, min_count=2), [1, 1], [2, 2], [3, 3], [5, 6])
    rows, same, fresh = vocabulary_admit(vocab, as_keys([1, 5]), False)
    assert_identical((same, rows), (vocab, vocabulary_find(vocab, as_keys([1, 5]))))
    assert fresh.tolist() == [PAD, PAD]
    # The oldest key is evicted as if it were not in the batch, so it is not given its old row.
    rows, new, fresh = vocabulary_admit(vocab, as_keys([1, 5, 5, 6]), [False, False, True, False])
    assert_identical(new, after(vocab, [5]))
    assert (rows.tolist(), fresh.tolist()) == ([3, 0, 0, 3], [PAD, PAD, 0, PAD])


def test_an_evicted_key_and_its_heir_each_count_from_nothing():
    vocab = after(vocabulary(2, num_shared=1, min_count=3), [1, 1], [1, 2], [2, 2])
    assert owns(vocab, [1, 2]) == [False, True]
    assert owns(after(vocab, [1, 1]), [1, 2]) == [False, True]
    assert owns(after(vocab, [1, 1], [1, 1]), [1, 2]) == [True, False]


@pytest.mark.parametrize(("gap", "is_admitted"), [(70, True), (90, False)])
def test_a_rare_key_is_never_admitted_however_long_the_run(gap, is_admitted):
    # 640 rows make a half-life of 5,120 keys, which is 80 of these batches.
    ids = np.tile(np.arange(64), (50 * gap, 1))
    ids[::gap, 0] = 999

    def step(vocab, keys):
        return vocabulary_admit(vocab, keys)[1], None

    vocab, _ = jax.lax.scan(step, vocabulary(704, min_count=3), as_keys(ids))
    assert owns(vocab, [1, 999]) == [True, is_admitted]


def test_counters_stop_at_the_largest_int32():
    names = ["num_admitted", "num_evicted", "num_on_shared"]
    vocab = vocabulary(4, num_shared=1)._replace(**dict.fromkeys(names, jnp.int32(PAD - 1)))
    vocab = after(vocab, range(9), range(9, 18))
    assert [getattr(vocab, x) for x in names] == [PAD] * 3


@pytest.mark.parametrize(
    "shape", sweep([(), (0,), (1,), (2, 0), (3, 4)], always=[(0,), (3, 4)]), ids=str
)
def test_rows_have_the_shape_of_the_ids_and_fresh_is_flat(shape):
    keys = as_keys(np.arange(np.prod(shape, dtype=int)).reshape(shape))
    rows, vocab, fresh = vocabulary_admit(vocabulary(99), keys, np.ones(shape[-1:], bool))
    assert (rows.shape, rows.dtype) == (shape, np.int32)
    assert_identical((fresh, vocabulary_find(vocab, keys)), (rows.ravel(), rows))


def test_the_order_of_a_batch_does_not_matter():
    ids = np.random.default_rng(0).integers(300, size=(3, 900))
    assert_identical(*(after(vocabulary(70, num_shared=5), *x) for x in (ids, ids[:, ::-1])))


def test_other_settings_do_not_recompile():
    vocabs, keys = [vocabulary(99, min_count=x, num_shared=40 + x) for x in (2, 3)], as_keys([1, 1])
    first = vocabulary_admit(vocabs[0], keys)[1]
    with count_compiles() as compiles:
        second = vocabulary_admit(vocabs[1], keys)[1]
    assert (first.num_admitted, second.num_admitted, compiles) == (1, 0, [])


@pytest.mark.sweep
def test_under_jaxs_transformations(x64):
    vocab = after(vocabulary(9, min_count=2, num_shared=2), range(20), range(5))
    keys = as_keys(np.arange(24).reshape(2, 12) % 17)
    expected = [vocabulary_admit(vocab, x) for x in keys]
    mapped = jax.vmap(vocabulary_admit, (None, 0))(vocab, keys)
    assert_identical(mapped, jax.tree.map(lambda *x: np.stack(x), *expected))
    with jax.disable_jit():
        assert_identical(vocabulary_admit(vocab, keys[0]), expected[0])
    any_length = spec(*jax.export.symbolic_shape("n, 2"), dtype=jnp.uint32)
    export = jax.export.export(jax.jit(vocabulary_admit), platforms=["cpu", "cuda", "tpu"])
    assert_identical(export(vocab, any_length).call(vocab, keys[0]), expected[0])
    for function in (jaxops.vocabulary_contains, jaxops.vocabulary_remove):
        stacked = jax.tree.map(lambda *x: np.stack(x), *(function(vocab, x) for x in keys))
        assert_identical(jax.vmap(function, (None, 0))(vocab, keys), stacked)
        exported = jax.export.export(jax.jit(function))(vocab, any_length)
        assert_identical(exported.call(vocab, keys[0]), function(vocab, keys[0]))
    grad = jax.grad(lambda table: table[vocabulary_admit(vocab, keys[0])[0]].sum())(jnp.ones(9))
    assert grad.tolist() == np.bincount(expected[0][0], minlength=9).tolist()


@pytest.mark.memory
@pytest.mark.parametrize("min_count", sweep([1, 2], always=[2]))
@pytest.mark.parametrize("is_plain", [False, True])
def test_no_array_of_the_state_is_copied(min_count, is_plain):
    vocab = jax.eval_shape(lambda: vocabulary(2**24, min_count=min_count))
    step = jax.jit(lambda *args: vocabulary_admit(*args), donate_argnums=0)
    with without_kernels() if is_plain else jax.default_device(None):
        memory = compiled(step.lower(vocab, spec(999, 2, dtype=jnp.uint32))).memory_analysis()
    assert memory.temp_size_in_bytes < vocab.tags.size / 4
    assert memory.alias_size_in_bytes >= sum(x.size * x.dtype.itemsize for x in vocab[:3])


@needs_kernels
def test_on_a_cpu_each_is_one_kernel():
    args = vocabulary(99, min_count=2), as_keys([1, 2])
    assert kernels_in(jax.jit(vocabulary_admit).lower(*args)) == ["admit"]
    assert kernels_in(jax.jit(vocabulary_find).lower(*args)) == ["look_up"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda v: vocabulary(64), ValueError, "leaves no row"),
        (lambda v: vocabulary(99, num_shared=0), ValueError, "num_shared must be"),
        (lambda v: vocabulary(99, min_count=0), ValueError, "min_count must be"),
        (lambda v: vocabulary(2**31 - 1), ValueError, "num_rows must be at most"),
        (lambda v: vocabulary(1e6), TypeError, "num_rows must be an integer"),
        (lambda v: vocabulary_find(v, [[1, 0]]), TypeError, "is a list; pass jaxops.as_keys"),
        (lambda v: vocabulary_find(v, np.ones((3, 2), int)), TypeError, r"is int64\[3, 2\]"),
        (lambda v: vocabulary_admit(v, np.ones(3, "u4")), TypeError, r"is uint32\[3\]"),
        (lambda v: vocabulary_find(v, (as_keys(1), np.ones(3))), TypeError, r"keys\[1\] must be"),
        (lambda v: vocabulary_admit(v, (as_keys(1),), True), ValueError, "structure of keys"),
        (lambda v: jaxops.vocabulary_remove(v, ["a"]), TypeError, "pass jaxops.as_keys"),
        (lambda v: vocabulary_find(as_keys(1), v), TypeError, "vocab must come from"),
        (lambda v: vocabulary_admit(v, as_keys([1]), [1]), TypeError, "where must hold bools"),
        (lambda v: vocabulary_admit(v, as_keys([1]), [True] * 2), ValueError, "where has shape"),
        (lambda v: vocabulary_admit(v, as_keys([1]), [[True]]), ValueError, "where has shape"),
    ],
)
def test_bad_input_gets_a_clear_error(call, error, message):
    with pytest.raises(error, match=message):
        call(jaxops.vocabulary(99))
