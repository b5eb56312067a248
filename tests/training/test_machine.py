"""Any mix of steps, evaluations, reads, edits, growth and restores stays dense optax's run."""

import pickle

import flax.serialization
import jax
import numpy as np
import optax
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import jaxops
from tests.training.dense import Dense, steps, with_more_rows
from tests.transforms.exact.runs import ROWS, assert_near, loss, start

pytestmark = pytest.mark.usefixtures("standard_promotion")

# An eps of this size keeps Adam from amplifying the rounding of a gradient that is nearly zero.
TX = optax.inject_hyperparams(optax.adamw)(0.01, eps=1e-4, weight_decay=0.5)
TRAINER = jaxops.Trainer(loss, TX, "table", average=0.9)
seeds = st.integers(0, 2**16)


def some_rows(params, ids):
    return params["table"][ids]


def all_rows(params, ids):
    return params["table"] @ params["table"][ids].T


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.run, self.dense, self.count = TRAINER.init(start()), Dense(TX, decay=0.9), 0

    @property
    def rows(self):
        return len(self.dense.params["table"])

    @rule(count=st.sampled_from([1, 3, 20]), seed=seeds)
    def step(self, count, seed):
        for batch in steps(count, seed, rows=self.rows):
            self.run, value = TRAINER.step(self.run, batch)
            assert_near(value, self.dense.step(batch))
        self.count += count

    @rule(fun=st.sampled_from([some_rows, all_rows]), seed=seeds)
    def evaluate(self, fun, seed):
        ids = np.random.default_rng(seed).integers(self.rows, size=40)
        self.run, result = TRAINER.evaluate(self.run, fun, ids)
        assert_near(result, fun(self.dense.params, ids))

    @rule()
    def read(self):
        assert_near(TRAINER.params(self.run), self.dense.params)

    @rule(seed=seeds)
    def edit(self, seed):
        factors = np.random.default_rng(seed).choice(np.float32([1, -1, 0.5, 2]), (self.rows, 1))

        def edited(params):
            return params | {"table": params["table"] * factors}

        self.run = TRAINER.replace(self.run, edited(TRAINER.params(self.run)))
        self.dense.params = edited(self.dense.params)

    @rule(name=st.sampled_from(["learning_rate", "weight_decay"]), x=st.sampled_from([0, 0.02]))
    def change_a_rate(self, name, x):
        params, state = TRAINER.unwrap(self.run)
        self.run = TRAINER.replace(self.run, params, optax.tree.set(state, **{name: x}))
        self.dense.state = optax.tree.set(self.dense.state, **{name: np.float32(x)})

    @precondition(lambda self: self.rows == ROWS)
    @rule()
    def grow(self):
        self.run = TRAINER.replace(self.run, with_more_rows(TRAINER.params(self.run), 300))
        self.dense.grow(with_more_rows(self.dense.params, 300))

    @rule(by_flax=st.booleans())
    def restore(self, by_flax):
        if by_flax:
            target = jax.tree.map(np.zeros_like, self.run)
            self.run = flax.serialization.from_bytes(target, flax.serialization.to_bytes(self.run))
        else:
            self.run = pickle.loads(pickle.dumps(self.run))

    @invariant()
    def it_is_the_dense_run(self):
        self.dense.assert_is(TRAINER, self.run)
        assert_near(TRAINER.params(self.run, averaged=True), self.dense.average)
        assert self.run.count == self.count


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=settings().max_examples // 2, stateful_step_count=25)
