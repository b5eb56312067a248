"""Each error about a run leaves it alive, and whoever follows its advice loses nothing.

A case makes one mistake with a trained run of raw ids. It then does what the message says, and
returns the trainer and the run to go on with. Errors that come before there is a run can lose none.
"""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops import RawIds, Trainer
from tests.helpers import assert_close, sweep
from tests.training.keyed import (
    ADAM,
    TRAINER,
    batch,
    grown,
    learned,
    loss,
    raw_ids,
    restored,
    start,
    train,
    trained,
    trainer_with,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")

CASES = {}


def case(fun):
    return CASES.setdefault(fun.__name__.replace("_", " "), fun)


@contextlib.contextmanager
def advised(*advice):
    with pytest.raises((TypeError, ValueError), match=".*".join(map(re.escape, advice))):
        yield


def follow(code, mistake, **names):
    """Runs the very code that the error of `mistake()` gives."""
    with advised(code):
        mistake()
    return eval(code, names)


def step(trainer, run, **changes):
    return lambda: trainer.step(run, **batch(0) | changes)


MOVE_OVER = "trainer.init(old.params(run), vocabularies=old.vocabularies(run))"
REPLACE = "trainer.replace(run, trainer.params(run), vocabularies=trainer.vocabularies(run))"
NEW_RUN = "trainer.init(params, opt_state, vocabularies=trainer.vocabularies(run))"


def in_16_bits(tree):
    return jax.tree.map(lambda x: x.astype("bfloat16") if x.dtype == "float32" else x, tree)


@case
def another_optimizer(run):
    trainer = trainer_with(optax.sgd(0.01))
    return trainer, follow(MOVE_OVER, step(trainer, run), trainer=trainer, old=TRAINER, run=run)


@case
def an_optimizer_that_does_less_to_idle_rows(run):
    trainer = trainer_with(optax.adamw(0.05, b1=0.0), 0.9)
    mistake = step(trainer, restored(run, trainer.init(start())))
    code = "trainer.replace(run, old.params(run), vocabularies=old.vocabularies(run))"
    return trainer, follow(code, mistake, trainer=trainer, old=TRAINER, run=run)


@case
def a_run_that_was_cast(run):
    params, opt_state = TRAINER.unwrap(run)
    names = {"trainer": TRAINER, "run": run, "params": in_16_bits(params), "opt_state": opt_state}
    with advised("as happens if a run is cast"):
        TRAINER.params(in_16_bits(new := follow(NEW_RUN, step(TRAINER, in_16_bits(run)), **names)))
    return TRAINER, new


@case
def another_dtype(run):
    params, opt_state = TRAINER.unwrap(run)
    names = {"trainer": TRAINER, "run": run, "params": in_16_bits(params), "opt_state": opt_state}
    mistake = lambda: TRAINER.replace(run, names["params"], vocabularies=run.vocabularies)  # noqa: E731
    return TRAINER, follow(NEW_RUN, mistake, **names)


@case
def raw_ids_in_another_order(run):
    def make(raw_ids):
        return Trainer(loss, ADAM, True, average=0.9, raw_ids=raw_ids)

    swapped = make(given := raw_ids()[::-1])
    opened = restored(run, swapped.init(start()))
    for method in (swapped.params, swapped.vocabularies):
        with advised("another order"):
            method(opened)
    code = "[raw_ids[i] for i in [1, 0]]"
    return make(follow(code, step(swapped, opened), raw_ids=given)), opened


@case
def vocabularies_in_another_order(run):
    params, keys = TRAINER.params(run), run.vocabularies[::-1]
    code, mistake = (
        "[vocabularies[i] for i in [1, 0]]",
        lambda: TRAINER.init(params, vocabularies=keys),
    )
    return TRAINER, TRAINER.init(params, vocabularies=follow(code, mistake, vocabularies=keys))


@case
def other_tables_of_the_same_shape(_):
    old, trainer = (Trainer(loss, ADAM, name, raw_ids=raw_ids()) for name in ("users", "items"))
    saved = trained(old)
    code = "trainer.init(*old.unwrap(run), vocabularies=old.vocabularies(run))"
    mistake = lambda: trainer.params(restored(saved, trainer.init(start())))  # noqa: E731
    return trainer, follow(
        code, mistake, trainer=trainer, old=old, run=restored(saved, old.init(start()))
    )


@case
def tables_that_were_renamed_in_the_run(run):
    sealed = run._opt_state._replace(num_stale=run._opt_state.num_stale ^ 2**20)
    run, code = run._replace(_opt_state=sealed), "optax.tree.set(run, num_stale=jnp.int32(0))"
    return TRAINER, follow(code, step(TRAINER, run), optax=optax, jnp=jnp, run=run)


@case
def another_num_shared(run):
    trainer = trainer_with(average=0.9, num_shared=14)
    return trainer, follow(REPLACE, step(trainer, run), trainer=trainer, run=run)


@case
def a_table_that_was_left_out(run):
    def biased(params, **batch):
        return loss(params, **batch) + params["bias"][batch["item"]].sum()

    params, user = TRAINER.params(run) | {"bias": jnp.zeros(60)}, raw_ids()[0]
    mistaken = Trainer(biased, ADAM, True, raw_ids=raw_ids())
    run = mistaken.init(params, vocabularies=run.vocabularies)
    with advised("params['bias']", "add it to those tables"):
        step(mistaken, run)()
    trainer = Trainer(biased, ADAM, True, raw_ids=[user, RawIds("item", ["items", "bias"])])
    return trainer, follow(REPLACE, step(trainer, run), trainer=trainer, run=run)


@case
def a_run_for_params(run):
    with advised("pass trainer.params(run) instead, with vocabularies=trainer.vocabularies(run)"):
        TRAINER.init(run)
    return TRAINER, TRAINER.init(TRAINER.params(run), vocabularies=TRAINER.vocabularies(run))


@case
def params_for_a_run(run):
    with advised("trainer.init(params)", "also needs vocabularies="):
        step(TRAINER, params := TRAINER.params(run))()
    return TRAINER, TRAINER.init(params, vocabularies=TRAINER.vocabularies(run))


@case
def a_state_without_its_keys(run):
    mistake = lambda: TRAINER.init(*TRAINER.unwrap(run))  # noqa: E731
    keys = follow("trainer.vocabularies(run)", mistake, trainer=TRAINER, run=run)
    return TRAINER, TRAINER.init(*TRAINER.unwrap(run), vocabularies=keys)


@case
def growth_without_the_keys_and_with_a_short_state(run):
    params, opt_state = grown(TRAINER.params(run), 300), TRAINER.unwrap(run)[1]
    keys = follow(
        "trainer.vocabularies(run)", lambda: TRAINER.replace(run, params), trainer=TRAINER, run=run
    )
    with advised("leave it out of replace"):
        TRAINER.replace(run, params, opt_state, vocabularies=keys)
    return TRAINER, TRAINER.replace(run, params, vocabularies=keys)


@case
def wider_rows_in_an_open_window(run):
    tx = jaxops.accumulate_gradients(jaxops.lazy(optax.sgd(0.0)), 3, tables=True, capacity=64)
    trainer = trainer_with(tx)
    run = train(trainer, trainer.init(TRAINER.params(run), vocabularies=run.vocabularies), [0])
    wider = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, 1))), trainer.params(run))
    with advised('update_args={"flush": True}'):
        trainer.replace(run, wider, vocabularies=run.vocabularies)
    run, _ = step(trainer, run, update_args={"flush": True})()
    return trainer, trainer.replace(run, wider, vocabularies=run.vocabularies)


@case
def a_donated_run(run):
    TRAINER.evaluate(run, loss, **batch(0))
    return TRAINER, follow("trainer.recover(run)", step(TRAINER, run), trainer=TRAINER, run=run)


@case
def a_fit_that_is_off(run):
    run = optax.tree.set(run, fit_error=jnp.float32(0.1))
    code, mistake = "optax.tree.set(run, fit_error=jnp.float32(0))", lambda: TRAINER.params(run)
    return TRAINER, follow(code, mistake, optax=optax, jnp=jnp, run=run)


@case
def bad_arguments(run):
    mistakes = {
        "pass jaxops.as_keys(ids)": {"user": np.arange(16)},
        "Pass keys under their feature's name": {"user": None},
        "Cast any other such numbers to floats": {"target": np.full(16, 2**40)},
        "pass its contents in a dict": {"target": object()},
        "update_args must be a dict": {"update_args": 3},
    }
    for advice, changes in mistakes.items():
        with advised(advice):
            step(TRAINER, run, **changes)()
    dense = lambda params, **batch: loss(params, **batch) + params["users"].sum()  # noqa: E731
    with pytest.warns(UserWarning, match="leave it out of tables"):
        step(
            Trainer(dense, ADAM, True, average=0.9, raw_ids=raw_ids()), jax.tree.map(jnp.copy, run)
        )()
    trainer = Trainer(dense, ADAM, "items", average=0.9, raw_ids=raw_ids())
    return trainer, follow(MOVE_OVER, step(trainer, run), trainer=trainer, old=TRAINER, run=run)


@pytest.mark.parametrize("name", sweep(CASES, always=["a donated run"]))
def test_following_the_advice_loses_nothing(name):
    expected = learned(TRAINER, run := trained())
    trainer, run = CASES[name](run)
    found = {table: np.float32(learned(trainer, run)[table][:, :2]) for table in expected}
    is_narrow = trainer.params(run)["users"].dtype == jnp.bfloat16
    assert_close(found, expected, rtol=2**-8 if is_narrow else 1e-5, atol=1e-5)
    num_admitted = int(run.vocabularies[0].num_admitted)
    run, value = step(trainer, run)()
    assert (run.vocabularies[0].num_admitted, np.isfinite(value)) == (num_admitted, True)
