"""A run that meets other settings goes on rightly, or is refused at once while it is alive."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops import Trainer
from jaxops.training import resuming
from tests.helpers import MB, assert_identical, spec, sweep, temporary_bytes
from tests.training import keyed
from tests.training.dense import ADAMW, TRAINER, Dense, steps, train
from tests.training.keyed import restored
from tests.training.test_windows import joined, windowed
from tests.transforms.exact.runs import assert_near, loss, start

pytestmark = pytest.mark.usefixtures("standard_promotion")


def faint(params, batch):
    """Its gradients are near `eps`, where a fit that is off shows."""
    return 1e-5 * loss(params, batch)


RATES = {
    "a larger eps": ({}, {"eps": 1e-5}),
    "a smaller eps": ({"eps": 1e-5}, {}),
    "an eps in the root": ({}, {"eps_root": 1e-10}),
    "a smaller b2": ({}, {"b2": 0.95}),
    "a larger b2": ({"b2": 0.95}, {}),
}


@pytest.mark.parametrize("name", sweep(RATES, always=["a larger eps"]))
def test_a_resume_with_other_rates_gives_the_dense_run(name):
    first, second = (optax.adamw(0.01, **rates) for rates in RATES[name])
    old, new = (Trainer(faint, tx, "table") for tx in (first, second))
    run = restored(train(old, old.init(start()), steps(3)), new.init(start()))
    dense = Dense(first, loss=faint).train(steps(3))
    dense.tx = second
    dense.train(steps(20, 1)).assert_is(new, train(new, run, steps(20, 1)))


@pytest.mark.sweep
def test_so_does_one_in_the_middle_of_a_window():
    first, second = (optax.adamw(0.01, eps=eps) for eps in (1e-8, 1e-5))
    old, new = (
        Trainer(faint, windowed(jaxops.exact(x, "table")), "table") for x in (first, second)
    )
    run = restored(train(old, old.init(start()), steps(30)[:10]), new.init(start()))
    dense = Dense(first, loss=faint).train(joined(steps(30), 3)[:3])
    dense.tx = second
    dense.train(joined(steps(30), 3)[3:])
    assert_near(new.params(train(new, run, steps(30)[10:])), dense.params)


INJECTED = optax.inject_hyperparams(optax.adamw)(0.01)


@pytest.mark.sweep
def test_rates_in_the_state_resume_bit_for_bit_and_may_be_edited():
    trainer = Trainer(faint, INJECTED, "table")
    run, dense = train(trainer, trainer.init(start()), steps(3)), Dense(INJECTED, loss=faint)
    same = train(trainer, restored(run, trainer.init(start())), steps(5, 1))
    assert_identical(same, run := train(trainer, run, steps(5, 1)))
    with pytest.raises(ValueError, match=r"lower b1 or raise b2.*optax\.tree\.set\(run"):
        train(
            trainer,
            run := optax.tree.set(run, b1=jnp.float32(0.999), b2=jnp.float32(0.5)),
            steps(1),
        )
    rates = {"b1": jnp.float32(0.9), "b2": jnp.float32(0.999), "eps": jnp.float32(1e-5)}
    run = train(trainer, optax.tree.set(run, **jax.tree.map(jnp.copy, rates)), steps(20, 2))
    dense.state = optax.tree.set(dense.train(steps(3) + steps(5, 1)).state, **rates)
    dense.train(steps(20, 2)).assert_is(trainer, run)


SCHEDULED = optax.inject_hyperparams(optax.adamw)(0.01, b2=lambda t: jnp.where(t < 3, 0.999, 0.95))


def test_a_schedule_that_makes_b2_jump_gives_the_dense_run():
    trainer = Trainer(faint, SCHEDULED, "table")
    run = train(trainer, trainer.init(start()), steps(30))
    Dense(SCHEDULED, loss=faint).train(steps(30)).assert_is(trainer, run)


@pytest.mark.memory
@pytest.mark.sweep
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: windowed(jaxops.exact(x, "table"))])
def test_looking_ahead_copies_no_table_or_slot(wrap):
    trainer = Trainer(loss, wrap(SCHEDULED), "table")
    run = jax.eval_shape(trainer.init, {"table": spec(10**6, 64), "w": spec(64)})
    batch = spec(8, dtype=jnp.int32), spec(8, 64)
    assert temporary_bytes(trainer.step, run, batch, donate=0) < 40 * MB


@pytest.mark.sweep
@pytest.mark.usefixtures("sparse_step")
def test_fit_error_is_the_error_that_rows_with_faint_gradients_get_and_the_params_can_be_had():
    """Inside the user's own jit, no trainer can look at the run before it is too late."""
    second = optax.adamw(0.01, b2=0.95)
    old, new = (Trainer(faint, tx, "table") for tx in (optax.adamw(0.01), second))
    run, dense = train(old, old.init(start()), steps(3)), Dense(optax.adamw(0.01), loss=faint)
    dense.train(steps(3)).tx, step = second, jax.jit(new.step)
    for batch in steps(30, 1):
        run, _ = step(run, batch)
    with pytest.raises(ValueError, match=r"b2 or eps changed.*run = optax\.tree\.set\(run, fit_"):
        new.params(run)
    params = new.params(optax.tree.set(run, fit_error=jnp.float32(0)))
    error = abs(params["table"] - dense.train(steps(30, 1)).params["table"]).max()
    # The idle steps after one gradient move a value by about 10 times the learning rate.
    assert 0.1 < error / (10 * 0.01) / run.fit_error < 10


def test_steps_on_a_trainers_own_results_check_nothing_also_when_two_runs_take_turns(monkeypatch):
    checked = []
    monkeypatch.setattr(resuming, "check_state", lambda run, _: checked.append(int(run.count + 0)))
    runs = [TRAINER.init(start()), restored(TRAINER.init(start()), TRAINER.init(start()))]
    for batch in steps(3):
        runs = [TRAINER.evaluate(TRAINER.step(x, batch)[0], loss, batch)[0] for x in runs]
        runs = [TRAINER.replace(x, TRAINER.params(x)) for x in runs]
    assert checked == [0]


def test_a_restore_takes_the_trainers_min_count():
    old, new = (keyed.trainer_with(optax.sgd(0.1), min_count=count) for count in (2, 50))
    run = keyed.train(new, restored(old.init(keyed.start()), new.init(keyed.start())), range(9))
    assert (run.vocabularies[0].num_admitted, run.vocabularies[0].waiting.min_count) == (0, 50)


@pytest.mark.sweep
def test_under_jit_a_vocabulary_in_the_wrong_place_makes_the_loss_nan_and_evicts_nothing():
    run = keyed.trained()
    swapped = Trainer(keyed.loss, keyed.ADAM, True, average=0.9, raw_ids=keyed.raw_ids()[::-1])
    new, value = jax.jit(swapped.step)(run, **keyed.batch(0))
    _, found = jax.jit(lambda run, **x: swapped.evaluate(run, keyed.loss, **x))(
        run, **keyed.batch(0)
    )
    assert np.isnan([value, found]).all()
    assert_identical(new.vocabularies, run.vocabularies)
    assert np.isfinite(jax.jit(keyed.TRAINER.step)(new, **keyed.batch(0))[1])


@pytest.mark.sweep
def test_under_jit_rings_of_other_tables_make_the_loss_nan():
    old, new = (Trainer(lambda p: p["a"][0] + p["b"][0], ADAMW, name) for name in "ab")
    params = dict.fromkeys("ab", jnp.ones(50))
    run = restored(jax.jit(old.step)(old.init(params))[0], new.init(params))
    for _ in range(2):
        run, value = jax.jit(new.step)(run)
        assert np.isnan(value)


@pytest.mark.sweep
def test_a_window_takes_the_trainers_settings_and_the_shapes_that_were_restored():
    def make(reduction):
        tx = jaxops.accumulate_gradients(
            jaxops.lazy(optax.sgd(1.0)), 2, tables=True, capacity=4, reduction=reduction
        )
        return Trainer(lambda table, ids: table[ids].sum(), tx, True)

    old = (summing := make("sum")).init(jnp.zeros(10))
    changes, _ = jaxops.changes_since(summing.replace(old, jnp.zeros(20)), jaxops.fingerprints(old))
    run = train(
        trainer := make("batch_mean"), jaxops.apply_changes(old, changes), np.int32([[15], [15]])
    )
    assert trainer.params(run).tolist() == [0] * 15 + [-1] + [0] * 4


def test_a_run_may_hold_one_array_in_two_places():
    zero = jnp.int32(0)
    run = optax.tree.set(TRAINER.init(start()), count=zero)
    Dense().train(steps(2)).assert_is(TRAINER, train(TRAINER, run, steps(2)))
