"""Whatever befalls a run, it stays dense optax's run on a table with a row for each raw id.

It may be stepped, evaluated, read, edited and grown; be interrupted, or have a call fail; be moved
to another optimizer; be restored under other settings; and with the emulated CUDA kernels, have its
tables moved to the host's memory and back.
"""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import jaxops
from jaxops.sharding import memory
from tests.helpers import IS_EMULATING
from tests.training.dense import Dense, steps, with_more_rows
from tests.training.keyed import restored
from tests.training.test_recovering import failing, failure, interrupted_at
from tests.transforms.exact import runs
from tests.transforms.exact.runs import ROWS, assert_near, start

pytestmark = pytest.mark.usefixtures("standard_promotion")

NUM_IDS, NUM_SHARED, NEW_VALUE = 50, 3, 0.5
KEYS = jaxops.as_keys(np.arange(NUM_IDS))
# The model has a row for each raw id, and then the shared rows. The id 0 is padding.
MODEL_ROWS = NUM_IDS + NUM_SHARED


def loss(params, batch):
    words = params["words"][batch["word"]].sum(1)
    return runs.loss(params, batch["plain"]) + jnp.mean((words - batch["plain"][1]) ** 2)


def model_loss(params, batch):
    return loss(params | {"words": params["words"].at[0].set(0)}, batch)


def adam(eps, b2):
    def make(learning_rate, weight_decay):
        return optax.adamw(learning_rate, b2=b2, eps=eps, weight_decay=weight_decay)

    return optax.inject_hyperparams(make)(0.01, 0.5)


def momentum(learning_rate, weight_decay):
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(learning_rate, 0.9))


# An eps of these sizes keeps Adam from amplifying the rounding of a gradient that is nearly zero.
SETTINGS = {
    "adam": (adam(1e-4, 0.999), 2),
    "other adam": (adam(1e-1, 0.95), 3),
    "momentum": (optax.inject_hyperparams(momentum)(0.01, 0.5), 1),
}
TRAINERS = {
    (name, offloads): jaxops.Trainer(
        loss,
        tx,
        ["table", "words"],
        average=0.9,
        offload=offloads,
        raw_ids=jaxops.RawIds(
            "word",
            "words",
            min_count=min_count,
            num_shared=NUM_SHARED,
            pad=0,
            initializer=jax.nn.initializers.constant(NEW_VALUE),
        ),
    )
    for name, (tx, min_count) in SETTINGS.items()
    for offloads in (False, True)
}
seeds = st.integers(0, 2**16)


def some_rows(params, ids, word):
    return params["table"][ids], params["words"][word]


def all_rows(params, ids, word):
    return params["table"] @ params["words"][word].T


def broken(params, ids, word):
    return failing(params["table"][ids])


def of_words(fun, *trees):
    """Maps over the table of raw ids and its slots, and keeps the first tree's other leaves."""

    def on_leaf(path, *leaves):
        is_own = getattr(path[-1], "key", None) == "words"
        return fun(*map(np.asarray, leaves)) if is_own else leaves[0]

    return jax.tree.map_with_path(on_leaf, *trees)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.name, self.count, self.donates, self.offloads = "adam", 0, False, IS_EMULATING
        self.run = self.trainer.init(start() | {"words": np.zeros((30, 4), np.float32)})
        params = start() | {"words": np.full((MODEL_ROWS, 4), NEW_VALUE, np.float32)}
        self.dense = Dense(SETTINGS["adam"][0], params, model_loss, decay=0.9)
        self.rows = self.found()

    @property
    def trainer(self):
        return TRAINERS[self.name, self.offloads]

    @property
    def num_rows(self):
        return len(self.dense.params["table"])

    def found(self):
        """The model's row for each raw id. Other tests hold the vocabulary to its own rules."""
        (vocab,) = self.trainer.vocabularies(self.run)
        shared = np.asarray(jaxops.vocabulary_find(vocab, KEYS)) - len(vocab.keys) + NUM_SHARED
        return np.where(shared < 0, np.arange(NUM_IDS), NUM_IDS + shared) * (KEYS[:, 0] != 0)

    def batch(self, seed):
        words = np.random.default_rng(seed).integers(NUM_IDS, size=(8, 3))
        return {"plain": steps(1, seed, rows=self.num_rows)[0], "word": KEYS[words]}

    def follow(self, batch):
        """Takes the step that the run has just taken, and returns its loss."""
        old, self.rows, dense = self.rows, self.found(), self.dense
        is_new = np.isin(np.arange(MODEL_ROWS), np.setdiff1d(self.rows, old))
        is_new[NUM_IDS:] = False
        params = of_words(lambda x: np.full_like(x, NEW_VALUE), dense.params)
        dense.params, dense.average, dense.state = of_words(
            lambda old, new: np.where(is_new[:, None], new, old),
            (dense.params, dense.average, dense.state),
            (params, params, dense.tx.init(params)),
        )
        self.count += 1
        return dense.step(batch | {"word": self.rows[batch["word"][..., 0]]})

    @rule(count=st.sampled_from([1, 3, 20]), seed=seeds)
    def step(self, count, seed):
        for batch in map(self.batch, range(seed, seed + count)):
            self.run, value = self.trainer.step(self.run, batch)
            assert_near(value, self.follow(batch))

    @rule(instruction=st.integers(0, 1500), seed=seeds)
    def interrupt(self, instruction, seed):
        self.step(2, seed)  # An interrupt during a trace is JAX's to handle.
        try:
            with interrupted_at(instruction):
                self.run, _ = self.trainer.step(self.run, self.batch(seed))
        except KeyboardInterrupt:
            self.run = self.trainer.recover(self.run)
        if self.run.count > self.count:
            self.follow(self.batch(seed))

    @rule(fun=st.sampled_from([some_rows, all_rows]), seed=seeds)
    def evaluate(self, fun, seed):
        fun = some_rows if self.offloads else fun
        ids = np.random.default_rng(seed).integers(self.num_rows, size=40)
        self.run, result = self.trainer.evaluate(self.run, fun, ids, word=KEYS[:20])
        params = of_words(lambda x: x * (np.arange(MODEL_ROWS) > 0)[:, None], self.dense.params)
        assert_near(result, fun(params, ids, self.rows[:20]))

    @rule(in_step=st.booleans())
    def fail(self, in_step):
        with failure(ValueError):
            if in_step:
                self.run, _ = self.trainer.step(self.run, {"plain": self.batch(0)["plain"]})
            self.run, result = self.trainer.evaluate(
                self.run, broken, np.arange(40), word=KEYS[:20]
            )
            jax.block_until_ready(result)
        self.run = self.trainer.recover(self.run)

    def replace(self, params, opt_state=None):
        options = {"vocabularies": self.trainer.vocabularies(self.run), "donate": self.donates}
        self.run = self.trainer.replace(self.run, params, opt_state, **options)

    @rule()
    def start_or_stop_donating(self):
        self.donates = not self.donates

    @precondition(lambda _: IS_EMULATING)
    @rule()
    def start_or_stop_offloading(self):
        self.offloads = not self.offloads

    @rule()
    def read_in_place(self):
        self.trainer.params(self.run, donate=True)
        self.run = self.trainer.recover(self.run)

    @rule(seed=seeds)
    def edit(self, seed):
        choices = np.float32([1, -1, 0.5, 2])
        factors = np.random.default_rng(seed).choice(choices, (self.num_rows, 1))

        def edited(params):
            table, words = (np.asarray(params[x]) for x in ("table", "words"))
            return params | {"table": table * factors, "words": -words}

        self.replace(edited(self.trainer.params(self.run)))
        self.dense.params = edited(self.dense.params)

    @rule(name=st.sampled_from(["learning_rate", "weight_decay"]), x=st.sampled_from([0, 0.02]))
    def change_a_rate(self, name, x):
        params, state = self.trainer.unwrap(self.run)
        self.replace(params, optax.tree.set(state, **{name: x}))
        self.dense.state = optax.tree.set(self.dense.state, **{name: np.float32(x)})

    @precondition(lambda self: self.num_rows == ROWS)
    @rule()
    def grow(self):
        params = with_more_rows(self.trainer.params(self.run), 300)
        self.replace(of_words(lambda x: np.pad(x, ((0, 110), (0, 0))), params))
        self.dense.grow(with_more_rows(self.dense.params, 300))

    @rule(name=st.sampled_from(list(SETTINGS)))
    def move_to_a_new_optimizer(self, name):
        keys = self.trainer.vocabularies(self.run)
        params = self.trainer.params(self.run, donate=self.donates)
        self.name, self.count = name, 0
        self.run = self.trainer.init(params, vocabularies=keys, donate=self.donates)
        self.dense = Dense(SETTINGS[name][0], self.dense.params, model_loss, decay=0.9)

    @rule(name=st.sampled_from(list(SETTINGS)), by_flax=st.booleans())
    def restore(self, name, by_flax):
        if by_flax:
            self.run = restored(self.run, jax.tree.map(np.zeros_like, self.run))
        else:
            self.run = pickle.loads(pickle.dumps(self.run))
        if (name == "momentum") == (self.name == "momentum"):
            self.name, self.dense.tx = name, SETTINGS[name][0]
        else:
            with pytest.raises(ValueError, match="another optimizer"):
                TRAINERS[name, self.offloads].step(self.run, self.batch(0))

    @invariant()
    def it_is_the_dense_run(self):
        np.testing.assert_array_equal(self.found(), self.rows)
        rows = jaxops.vocabulary_find(self.trainer.vocabularies(self.run)[0], KEYS[1:])
        ours = self.trainer.unwrap(self.run), self.trainer.params(self.run, averaged=True)
        dense = (self.dense.params, self.dense.state), self.dense.average
        assert_near(of_words(lambda x: x[rows], ours), of_words(lambda x: x[self.rows[1:]], dense))
        assert self.run.count == self.count
        assert memory.is_offloaded(ours[1]["words"]) == self.offloads


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=settings().max_examples // 2, stateful_step_count=25)
