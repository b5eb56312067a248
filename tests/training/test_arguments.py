"""The loss gets the arguments that the user meant, or the step is refused."""

import argparse
import dataclasses
import enum

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxops
from tests.helpers import assert_close, count_compiles

pytestmark = pytest.mark.usefixtures("standard_promotion")


def loss(table, ids, **others):
    return table[ids].sum()


TRAINER = jaxops.Trainer(loss, optax.sgd(1.0), True)
CALLS = TRAINER.step, lambda run, *args, **kwargs: TRAINER.evaluate(run, loss, *args, **kwargs)


def test_numbers_and_arrays_are_traced_and_all_else_is_static():
    seen = []

    def fun(params, ids, scale, *, mode, is_training):
        seen.append((mode, is_training))
        return scale * params["table"][ids].sum(), ids

    trainer = jaxops.Trainer(fun, optax.sgd(0.1), "table", has_aux=True)
    run = trainer.init({"table": jnp.full(9, 1.0), "w": 1.0})
    run, _ = trainer.step(run, np.array([1, 2]), 1.0, mode="a", is_training=True)
    with count_compiles() as compiles:
        run, (value, ids) = trainer.step(run, pd.Series([3, 4]), 2.0, mode="a", is_training=True)
    assert_close((value, ids), (4, np.array([3, 4])))
    assert not compiles
    run, _ = trainer.step(run, np.array([1, 2]), 1.0, mode="a", is_training=False)
    run, _ = trainer.step(run, np.array([1, 2]), 1.0, mode="b", is_training=False)
    assert seen == [("a", True), ("a", False), ("b", False)]


@pytest.mark.parametrize(
    "ids",
    [np.array([1, 2**32 + 5]), np.array([-(2**31) - 1]), np.uint64(2**32), pd.Series([2**31])],
    ids=["large", "negative", "a scalar", "a column"],
)
def test_ids_that_would_wrap_are_refused(ids):
    run = TRAINER.init(jnp.zeros(9))
    for call in CALLS:
        with pytest.raises(ValueError, match=r"args\[0\] holds -?\d{10}, which JAX would wrap"):
            call(run, ids)
    run, _ = TRAINER.step(run, np.array([1, 2**31 - 1]), low=np.int64(-(2**31)), none=np.int64([]))
    assert np.flatnonzero(TRAINER.params(run)).tolist() == [1]


def test_with_64_bits_nothing_wraps(x64):
    _, time = TRAINER.evaluate(TRAINER.init(jnp.zeros(9)), lambda _, x: x, np.array([2**40]))
    assert time == 2**40


class Batch:
    pass


@dataclasses.dataclass(frozen=True)
class Config:
    value: object


@pytest.mark.parametrize("x", [Batch(), argparse.Namespace(), Config((Batch(),)), Config([])])
def test_an_object_whose_change_would_go_unseen_is_refused(x):
    run = TRAINER.init(jnp.zeros(9))
    for call in CALLS:
        with pytest.raises(TypeError, match=r"kwargs\['x'\]\[0\] holds a .* hashable by its value"):
            call(run, 1, x=[x])
    with pytest.raises(TypeError, match=r"update_args\['x'\]"):
        TRAINER.step(run, 1, update_args={"x": x})


def test_what_is_compared_by_value_and_any_function_may_be_static():
    others = Config((None, "a", jnp.tanh)), enum.Enum("Mode", "A").A, np.dtype("f4"), jnp.float32
    run, _ = TRAINER.step(TRAINER.init(jnp.zeros(9)), 1, others=others)
    assert TRAINER.params(run)[1] == -1


def test_a_string_that_keeps_changing_gets_one_warning_with_its_name():
    trainer = jaxops.Trainer(loss, jaxops.lazy(optax.sgd(1.0)), True)
    run = trainer.init(jnp.zeros(9))
    with pytest.warns(UserWarning, match=r"kwargs\['doc'\]\['title'\] is a str") as seen:  # noqa: PT031
        for i in range(10):
            run, _ = trainer.step(run, 1, doc={"split": "train", "title": f"doc {i}"})
    assert len(seen) == 1


def test_a_field_of_the_run_may_be_an_argument():
    def fun(table, user, count, keys):
        return table[user].sum(), (count, keys[0])

    trainer = jaxops.Trainer(
        fun, optax.adam(0.1), True, has_aux=True, raw_ids=jaxops.RawIds("user", True)
    )
    run, user = trainer.init(jnp.zeros(9)), jaxops.as_keys([7])
    for call in (trainer.step, trainer.step, lambda run, **x: trainer.evaluate(run, fun, **x)):
        run, (_, aux) = call(run, user=user, count=run.count, keys=run.vocabularies[0].keys)
    assert (aux[0], aux[1].tolist()) == (2, [7, 0])
