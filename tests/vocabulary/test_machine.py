"""Every back end against the plain Python model, and bit for bit against the others."""

import jax
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import jaxops
from tests.back_ends import BackEnds, assert_same
from tests.helpers import sweep
from tests.vocabulary import model


def as_tree(x):
    """A batch as two features. The first has a third of it, and another rank."""
    return {"a": x[None, : len(x) // 3], "b": (x[len(x) // 3 :],)}


def as_list(tree):
    return np.concatenate([tree["a"][0], *tree["b"]]).tolist()


ADMIT, REMOVE = BackEnds(jaxops.vocabulary_admit), BackEnds(jaxops.vocabulary_remove)
FIND = BackEnds(lambda *args: (jaxops.vocabulary_find(*args), jaxops.vocabulary_contains(*args)))
LENGTH = 150
# Ways of making a key of a small number.
KINDS = {
    "small": lambda x: x,
    "one low half": lambda x: x << 32,
    "largest": lambda x: 2**64 - 1 - x,
}


def agreed(results):
    assert_same(results[1:], results[:1] * (len(results) - 1))
    return results[0]


class Pair:
    """A vocabulary and its model."""

    def __init__(self, num_rows, min_count, num_shared, clock=0):
        self.model = model.Vocabulary(num_rows, min_count, num_shared)
        vocab = jaxops.vocabulary(num_rows, min_count=min_count, num_shared=num_shared)
        self.vocab = jax.device_get(vocab)
        self.wait(clock)

    def wait(self, time):
        self.model.now += time
        self.vocab = self.vocab._replace(clock=np.uint32(self.model.now % 2**32))

    def admit(self, keys, where):
        batch = as_tree(jaxops.as_keys(keys)), as_tree(np.array(where))
        rows, self.vocab, fresh = agreed(ADMIT(self.vocab, *batch))
        assert (as_list(rows), fresh.tolist()) == self.model.admit(keys, where)

    def find(self, keys):
        rows, owns = agreed(FIND(self.vocab, as_tree(jaxops.as_keys(keys))))
        assert as_list(rows) == list(map(self.model.find, keys))
        assert as_list(owns) == [key in self.model.own.row_of for key in keys]

    def remove(self, keys):
        self.vocab, freed = agreed(REMOVE(self.vocab, as_tree(jaxops.as_keys(keys))))
        assert freed.tolist() == self.model.remove(keys)

    def check(self):
        rows = np.flatnonzero(self.vocab.occupied)
        keys = np.ascontiguousarray(self.vocab.keys).view(np.uint64)[rows, 0]
        assert dict(zip(rows.tolist(), keys.tolist(), strict=True)) == self.model.own.key_in
        for name in ("num_admitted", "num_evicted", "num_on_shared"):
            assert getattr(self.vocab, name) == getattr(self.model, name)


@st.composite
def batches(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    numbers = rng.integers(draw(st.sampled_from([3, 40, 150, 600])), size=LENGTH).tolist()
    return list(map(KINDS[draw(st.sampled_from(list(KINDS)))], numbers))


class Machine(RuleBasedStateMachine):
    @initialize(
        shape=st.sampled_from([(133, 1, 3), (133, 2, 3), (133, 5, 3), (133, 3, 1)]),
        clock=st.sampled_from([0, 2**31 - 3000, 2**32 - 3000]),
    )
    def start(self, shape, clock):
        self.pair = Pair(*shape, clock)

    @rule(keys=batches(), share=st.sampled_from([1, 1, 1, 0.5, 0.05, 0]))
    def admit(self, keys, share):
        self.pair.admit(keys, (np.random.default_rng(keys[0]).random(LENGTH) < share).tolist())

    @rule(keys=batches())
    def find(self, keys):
        self.pair.find(keys)

    @rule(keys=batches())
    def remove(self, keys):
        self.pair.remove(keys)

    @rule(half_lives=st.sampled_from([0.4, 1, 2, 32]))
    def wait(self, half_lives):
        self.pair.wait(int(half_lives * model.HALF_LIFE))

    @invariant()
    def the_owners_and_counters_agree(self):
        self.pair.check()


TestMachine = pytest.mark.sweep(Machine.TestCase)
TestMachine.settings = settings(stateful_step_count=30)

LARGE = {"1": (5001, 1, 7), "2": (5001, 2, 7), "3, with two rows": (3, 3, 1)}


@pytest.mark.usefixtures("fast_machine_code")
@pytest.mark.parametrize("name", sweep(LARGE, always=[]))
def test_batches_that_threads_share(name):
    pair, rng = Pair(*LARGE[name], clock=2**32 - 5000), np.random.default_rng(0)
    for share in (1, 0.7, 1, 0.2, 1, 1):
        keys = (rng.zipf(1.05, 17_000) % 30_000 * (2**32 + 1)).tolist()
        pair.admit(keys, (rng.random(len(keys)) < share).tolist())
        pair.check()
    assert pair.vocab.num_on_shared > 0
    assert pair.vocab.num_evicted > 0 or len(pair.vocab.keys) == 3


@pytest.mark.sweep
@pytest.mark.parametrize("min_count", [1, 2])
def test_keys_that_are_picked_to_share_both_buckets_and_a_tag(min_count):
    pair, rng = Pair(133, min_count, 3), np.random.default_rng(0)
    buckets = tuple(pair.model.own.buckets[1:])
    keys = [key for key in range(400_000) if model.hashes(key)[1] >> 24 == 77]
    keys = [key for key in keys if pair.model.own.buckets_of(key) == buckets]
    for _ in range(6):
        pair.admit(rng.choice(keys, LENGTH).tolist(), [True] * LENGTH)
        pair.check()
    assert np.flatnonzero(pair.vocab.occupied).tolist() == list(range(44, 130))
    assert pair.vocab.num_evicted > 0
