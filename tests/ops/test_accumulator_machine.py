"""Random call sequences against the plain-dict model."""

import jax
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import jaxops
from jaxops import PAD, AccumulatorStatus, RowSparse
from tests import reference
from tests.helpers import as_dict, assert_close, assert_identical, spec

ROWS, CAPACITY = 8, 5
SETTINGS = [("mean", 0, False), ("batch_mean", 2, True), ("sum", 1, True)]
numbers = st.sampled_from([*np.arange(-4, 4, 0.25).tolist(), np.nan])


def apply(state, local_step, dense, ids, values, weight):
    gradient = {"dense": dense, "table": RowSparse(ids, values, (ROWS,))}
    return jaxops.accumulator_apply_gradient(state, local_step, gradient, weight=weight)


class Machine(RuleBasedStateMachine):
    @initialize(choice=st.sampled_from(SETTINGS))
    def start(self, choice):
        self.model = reference.Accumulator(ROWS, CAPACITY, *choice)
        self.state = jaxops.conditional_accumulator(
            {"dense": spec(2), "table": spec(ROWS)},
            tables="table",
            capacity=CAPACITY,
            **dict(zip(["reduction", "max_staleness", "skip_nonfinite"], choice, strict=True)),
        )

    @rule(
        data=st.data(),
        lag=st.sampled_from([0, 0, 0, -2, 1, 2, 3]),
        length=st.sampled_from([0, 3, 7]),
        odd_ids=st.sampled_from([(), (), (PAD,), (-1, ROWS)]),
        weight=st.sampled_from([1.0, 1.0, 0.0, 2.5]),
        jit=st.booleans(),
    )
    def apply(self, data, lag, length, odd_ids, weight, jit):
        ids = data.draw(arrays("i4", length, elements=st.sampled_from([*range(ROWS), *odd_ids])))
        dense, values = (data.draw(arrays("f4", n, elements=numbers)) for n in (2, length))
        args = self.model.step - lag, dense, ids, values, weight
        verdict = self.model.verdict(*args)
        if not jit and (verdict == "overflow" or {-1, ROWS} & set(ids)):
            with pytest.raises(ValueError, match=r"raise capacity|indices must be in"):
                apply(self.state, *args)
            return
        before, self.state = self.state, (jax.jit(apply) if jit else apply)(self.state, *args)
        self.model.apply(*args)
        assert AccumulatorStatus(int(self.state.status)).name == verdict.upper()
        if verdict != "accepted":
            assert_identical((self.state.sums, self.state.weight), (before.sums, before.weight))

    @rule(num_required=st.integers(1, 4), jit=st.booleans())
    def take(self, num_required, jit):
        take = jaxops.accumulator_take_gradient
        gradient, state, ready = (jax.jit(take) if jit else take)(self.state, num_required)
        assert ready == (self.model.count >= num_required)
        dense, rows = self.model.take() if ready else (np.zeros(2), {})
        assert_close((gradient["dense"], as_dict(gradient["table"])), (dense, rows), equal_nan=True)
        if not ready:
            assert_identical(state, self.state)
        self.state = state

    @rule(step=st.integers(-3, 9), jit=st.booleans())
    def set_step(self, step, jit):
        set_step = jaxops.accumulator_set_global_step
        self.state = (jax.jit(set_step) if jit else set_step)(self.state, step)
        self.model.step = step

    @invariant()
    def counters_agree(self):
        assert jaxops.accumulator_num_accumulated(self.state) == self.model.count
        assert self.state.global_step == self.model.step
        assert self.state.refused._asdict() == self.model.refused
        assert self.state.sums["table"].size == len(self.model.rows)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=2 * settings().max_examples, stateful_step_count=30)
