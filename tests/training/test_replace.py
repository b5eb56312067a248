"""Moving a dense run in and out of a trainer, and editing one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from tests.helpers import assert_close, assert_identical, count_compiles, sweep
from tests.training.dense import ADAMW, TRAINER, Dense, steps, train, with_more_rows
from tests.transforms.exact.runs import ROWS, assert_near, batches, exact_step, loss, scan, start

pytestmark = pytest.mark.usefixtures("standard_promotion")

AVERAGED = jaxops.Trainer(loss, ADAMW, "table", average=0.9)


def test_a_dense_checkpoint_moves_in_through_init_and_out_through_unwrap():
    dense, moved = Dense().train(steps(10)), Dense()
    run = train(TRAINER, TRAINER.init(*jax.device_get((dense.params, dense.state))), steps(20, 1))
    moved.params, moved.state = TRAINER.unwrap(run)
    assert jax.tree.structure(moved.state) == jax.tree.structure(dense.state)
    dense.train(steps(20, 1) + steps(10, 2))
    assert_near((moved.train(steps(10, 2)).params, moved.state), (dense.params, dense.state))


@pytest.mark.sweep
def test_a_run_of_exact_by_hand_moves_in_with_the_steps_that_it_owes():
    tx = jaxops.exact(ADAMW, "table")
    trainer = jaxops.Trainer(loss, tx, "table")
    run = trainer.init(*scan(exact_step(tx), (start(), tx.init(start())), batches(10)))
    assert_near(trainer.params(run), Dense().train(steps(10)).params)


def test_16_bit_slots_are_widened():
    params = jax.tree.map(lambda x: jnp.asarray(x, "bfloat16"), start())
    state = optax.tree.set(ADAMW.init(params), mu=params, count=7)
    own = TRAINER.unwrap(TRAINER.init(params, state))
    assert_identical(own[0], params)
    assert_identical(own[1][0].mu, jax.tree.map(np.float32, params))
    assert_identical(own[1][0].count, np.int32(7))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "wrap", [lambda tx: tx, jaxops.stochastic_rounding], ids=["added", "given"]
)
def test_replace_keeps_the_state_of_the_rounding_so_its_noise_does_not_repeat(wrap):
    tx, table = wrap(jaxops.lazy(optax.sgd(1e-3))), jnp.ones((2, 999), "bfloat16")
    trainer = jaxops.Trainer(lambda table: table[0].sum(), tx, True)
    run, edited = trainer.init(table), trainer.init(table)
    for _ in range(5):
        run, _ = trainer.step(run)
        edited, _ = trainer.step(trainer.replace(edited, trainer.params(edited), tx.init(table)))
    assert_identical(edited, run)


@pytest.mark.parametrize("width", sweep([4, 32], always=[32]))
def test_editing_a_16_bit_table_in_every_step_does_not_round_its_decay_away(width):
    trainer = jaxops.Trainer(lambda table: table[0].sum(), optax.adamw(1e-4, weight_decay=1), True)
    run = trainer.init(jnp.ones((20_000 // width, width), "bfloat16"))
    for _ in range(10):
        run, _ = trainer.step(trainer.replace(run, trainer.params(run)))
    assert_close(1 - np.float32(trainer.params(run)[1:]).mean(), 1e-3, rtol=0.1)


GROWTH = {
    "rows": lambda params: with_more_rows(params, 500),
    "columns": lambda params: jax.tree.map(lambda x: np.concatenate([x, x], -1), params),
}


@pytest.mark.parametrize("with_state", sweep([False, True], always=[False]))
@pytest.mark.parametrize("name", sweep(GROWTH, always=["rows"]))
def test_grown_params_keep_their_slots_and_average_and_new_values_start_afresh(name, with_state):
    run, dense = train(AVERAGED, AVERAGED.init(start()), steps(10)), Dense(decay=0.9)
    params = GROWTH[name](AVERAGED.params(run))
    dense.train(steps(10)).grow(params)
    rows, width = params["table"].shape
    run = AVERAGED.replace(run, params, dense.state if with_state else None)
    run = train(AVERAGED, run, data := steps(25, rows=rows, width=width))
    dense.train(data).assert_is(AVERAGED, run)
    assert_near(AVERAGED.params(run, averaged=True), dense.average)
    assert run.count == 35


@pytest.mark.sweep
def test_new_rows_have_missed_no_step_of_an_rmsprop_that_catches_up():
    trainer = jaxops.Trainer(loss, jaxops.rmsprop(0.1, catch_up=True), "table")
    run = train(trainer, trainer.init(start()), steps(10))
    dense = Dense(optax.rmsprop(0.1, eps=1e-10, initial_scale=1.0)).train(steps(10))
    dense.grow(params := with_more_rows(trainer.params(run), 500))
    run = train(trainer, trainer.replace(run, params), data := steps(10, rows=ROWS + 500))
    assert_near(trainer.params(run), dense.train(data).params)


def test_a_new_rate_takes_effect_and_compiles_nothing():
    tx = optax.inject_hyperparams(optax.adamw)(0.01, weight_decay=0.0)
    trainer, dense = jaxops.Trainer(loss, tx, "table"), Dense(tx)

    def change(run, **rates):
        params, state = trainer.unwrap(run)
        return train(
            trainer, trainer.replace(run, params, optax.tree.set(state, **rates)), steps(5)
        )

    run = change(
        train(trainer, trainer.init(start()), steps(5)), learning_rate=0.02, weight_decay=0.0
    )
    with count_compiles() as compiles:
        run = change(run, learning_rate=0.03, weight_decay=0.5)
    assert not compiles
    for rate, decay in [(0.01, 0.0), (0.02, 0.0), (0.03, 0.5)]:
        dense.state.hyperparams.update(
            learning_rate=jnp.float32(rate), weight_decay=jnp.float32(decay)
        )
        dense.train(steps(5))
    dense.assert_is(trainer, run)


@pytest.mark.sweep
def test_replace_makes_room_for_a_trainer_that_does_more_to_idle_rows():
    first, second = optax.adamw(0.01, b1=0.0, weight_decay=0.0), ADAMW
    trainer, dense = jaxops.Trainer(loss, first, "table"), Dense(first).train(steps(5))
    run, dense.tx = train(trainer, trainer.init(start()), steps(5)), second
    with pytest.raises(ValueError, match=r"has room for.*trainer\.replace"):
        train(TRAINER, run, steps(1))
    run = train(TRAINER, TRAINER.replace(run, trainer.params(run)), steps(20))
    dense.train(steps(20)).assert_is(TRAINER, run)


@pytest.mark.sweep
def test_a_table_may_shrink_if_its_slots_are_given():
    run = train(TRAINER, TRAINER.init(start()), steps(5))
    params, state = jax.tree.map(lambda x: x[100:] if x.ndim == 2 else x, TRAINER.unwrap(run))
    dense = Dense(params=params)
    dense.state = state
    run = train(TRAINER, TRAINER.replace(run, dense.params, dense.state), steps(9, rows=500))
    dense.train(steps(9, rows=500)).assert_is(TRAINER, run)


FLAT = jaxops.Trainer(
    loss,
    optax.partition(
        {"a": jaxops.lazy(ADAMW), "b": optax.flatten(ADAMW)}, {"table": "a", "w": "b", "b": "b"}
    ),
    "table",
)
SMALL, HALF = start(rows=50), start() | {"w": np.ones(4, np.float16)}
REFUSED = {
    r"cannot tell.*mu\['table'\].*pass an opt_state": (TRAINER, SMALL, None),
    r"cannot tell.*average\['table'\].*new run": (AVERAGED, SMALL, ADAMW.init(SMALL)),
    r"params\['w'\] is float16\[4\], but the run has float32": (TRAINER, HALF, None),
    r"does not have the structure.*unexpected \['b'\]": (TRAINER, start() | {"b": 0.0}, None),
    r"opt_state\[0\].mu\['table'\] has shape \(50, 4\)": (TRAINER, start(), ADAMW.init(SMALL)),
    r"differ at 0/count": (TRAINER, start(), optax.sgd(0.1, 0.9).init(start())),
    r"opt_state\[0\].count": (TRAINER, start(), optax.tree.set(ADAMW.init(start()), count=0.5)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_kept_is_refused_and_the_run_is_left_alive(message):
    trainer, params, state = REFUSED[message]
    run = trainer.init(start())
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.replace(run, params, state)
    assert_close(trainer.params(run), start())


@pytest.mark.sweep
def test_state_that_does_not_follow_the_shape_of_a_param_is_not_grown():
    run = FLAT.init(start() | {"b": np.ones(2, np.float32)})
    with pytest.raises(ValueError, match=r"goes from \(6,\) to \(7,\)"):
        FLAT.replace(run, start() | {"b": np.ones(3, np.float32)})


@pytest.mark.sweep
def test_state_that_holds_a_random_key_moves_too():
    tx = jaxops.lazy(optax.noisy_sgd(0.1, key=jax.random.key(0)))
    trainer = jaxops.Trainer(loss, tx, "table")
    moved = trainer.init(*trainer.unwrap(run := train(trainer, trainer.init(start()), steps(2))))
    assert_identical(*(trainer.params(train(trainer, x, steps(2))) for x in (moved, run)))
