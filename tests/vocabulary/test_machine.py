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

ADMIT, FIND = BackEnds(jaxops.vocabulary_admit), BackEnds(jaxops.vocabulary_find)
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
        rows, self.vocab, fresh = agreed(ADMIT(self.vocab, jaxops.as_keys(keys), np.array(where)))
        assert (rows.tolist(), fresh.tolist()) == self.model.admit(keys, where)

    def find(self, keys):
        rows = agreed(FIND(self.vocab, jaxops.as_keys(keys)))
        assert rows.tolist() == list(map(self.model.find, keys))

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

    @rule(half_lives=st.sampled_from([0.4, 1, 2, 32]))
    def wait(self, half_lives):
        self.pair.wait(int(half_lives * model.HALF_LIFE))

    @invariant()
    def the_owners_and_counters_agree(self):
        self.pair.check()


TestMachine = Machine.TestCase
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


@pytest.mark.parametrize("min_count", [1, 2])
def test_keys_that_are_picked_to_share_a_bucket_and_a_tag(min_count):
    hashed = ((key, *model.hashes(key)) for key in range(160_000))
    keys = [key for key, first, second in hashed if first * 3 >> 32 == 1 and second >> 24 == 77]
    pair, rng = Pair(133, min_count, 3), np.random.default_rng(0)
    for _ in range(6):
        pair.admit(rng.choice(keys, LENGTH).tolist(), [True] * LENGTH)
        pair.check()
    assert np.flatnonzero(pair.vocab.occupied).tolist() == list(range(44, 87))
    assert pair.vocab.num_evicted > 0
