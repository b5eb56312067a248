"""What goes wrong with `exact` by hand either gives the dense result here, or cannot be written."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from tests.helpers import assert_identical, sweep
from tests.training.dense import ADAMW, TRAINER, Dense, steps, train
from tests.transforms.exact.runs import ROWS, assert_near, loss, start

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_no_public_name_of_a_run_leads_to_a_table():
    run = train(TRAINER, TRAINER.init(start()), steps(3))
    public = {name: getattr(run, name, None) for name in dir(run) if not name.startswith("_")}
    assert set(public) == {"count", "fit_error", "index", "refused", "vocabularies"}
    assert all(np.size(x) == 1 for x in jax.tree.leaves(public))
    assert "table" not in repr(run)
    for name, remedy in [("params", "trainer.params"), ("opt_state", "trainer.unwrap")]:
        with pytest.raises(AttributeError, match=remedy):
            getattr(run, name)
    with pytest.raises(AttributeError, match="accumulate_gradients"):
        _ = run.refused
    with pytest.raises(AttributeError):
        run.params = start()
    for take in (lambda: run[2], lambda: run[-3:], lambda: [*run]):
        with pytest.raises(TypeError, match=r"cannot be indexed or unpacked.*trainer\.params"):
            take()


def test_an_average_that_the_user_keeps_is_right_and_reading_does_not_change_the_run():
    run, dense, average = TRAINER.init(start()), Dense(decay=0.9), start()
    for batch in steps(30):
        run, _ = TRAINER.step(run, batch)
        average = optax.incremental_update(TRAINER.params(run), average, 0.1)
    assert_near(average, dense.train(steps(30)).average)
    assert_identical(run, train(TRAINER, TRAINER.init(start()), steps(30)))


def test_what_goes_in_and_what_comes_out_outlives_later_steps():
    rate, params = jnp.float32(0.01), jax.tree.map(jnp.asarray, start())
    tx = optax.inject_hyperparams(optax.adamw)(rate)
    trainer, state = jaxops.Trainer(loss, tx, "table", average=0.5), tx.init(params)
    runs = [trainer.init(params), trainer.init(params, state)]
    held = [params, state, rate, trainer.params(runs[0]), trainer.params(runs[0], True)]
    held += [trainer.unwrap(runs[0]), runs[0].fit_error]
    runs += [trainer.replace(runs[0], params), trainer.replace(runs[0], params, state)]
    runs[0], result = trainer.evaluate(runs[0], lambda params: params)
    before = jax.tree.map(np.array, [*held, result])
    for run in runs:
        train(trainer, run, steps(2))
        assert all(x.is_deleted() for x in jax.tree.leaves(run))
    assert_identical([*held, result], before)


def test_numpy_arrays_are_neither_changed_by_a_step_nor_read_after_init():
    params = start()
    run, params["table"][:] = TRAINER.init(params), 9
    on_host = jax.tree.map(np.array, run)
    Dense().train(steps(3)).assert_is(TRAINER, train(TRAINER, on_host, steps(3)))
    assert_identical(on_host, run)


def renormalized(params):
    table = params["table"]
    return params | {"table": table / jnp.maximum(jnp.linalg.norm(table, axis=1), 0.5)[:, None]}


@pytest.mark.parametrize("with_state", sweep([False, True], always=[False]))
def test_rows_that_are_renormalized_after_every_step_give_the_dense_run(with_state):
    trainer, dense = jaxops.Trainer(loss, ADAMW, "table", average=0.9), Dense(decay=0.9)
    run = trainer.init(start())
    for batch in steps(25):
        run, _ = trainer.step(run, batch)
        params, state = trainer.unwrap(run)
        run = trainer.replace(run, renormalized(params), state if with_state else None)
        dense.step(batch)
        dense.params = renormalized(dense.params)
    dense.assert_is(trainer, run)
    assert_near(trainer.params(run, averaged=True), dense.average)
    assert run.count == 25


def test_two_optimizers_that_take_turns_on_one_table_give_the_dense_run():
    other = optax.sgd(0.1, 0.9)
    trainers, dense = [TRAINER, jaxops.Trainer(loss, other, "table")], [Dense(), Dense(other)]
    runs = [x.init(start()) for x in trainers]
    for turn in range(8):
        i, data = turn % 2, steps(4, turn)
        run = trainers[i].replace(runs[i], trainers[1 - i].params(runs[1 - i]))
        runs[i], dense[i].params = train(trainers[i], run, data), dense[1 - i].params
        dense[i].train(data).assert_is(trainers[i], runs[i])


@pytest.mark.sweep
def test_trainers_that_take_turns_on_one_run_share_its_slots_as_dense_optimizers_would():
    other = optax.adamw(0.03, b1=0.8, weight_decay=0.0)
    turns = [(TRAINER, ADAMW), (jaxops.Trainer(loss, other, "table"), other)] * 3
    run, dense = TRAINER.init(start()), Dense()
    for i, (trainer, dense.tx) in enumerate(turns):
        run = train(trainer, run, steps(5, i))
        dense.train(steps(5, i)).assert_is(trainer, run)


CALLS = {
    "step": lambda trainer, run: trainer.step(run, steps(1)[0]),
    "evaluate": lambda trainer, run: trainer.evaluate(run, loss, steps(1)[0]),
    "params": lambda trainer, run: trainer.params(run),
    "unwrap": lambda trainer, run: trainer.unwrap(run),
    "replace": lambda trainer, run: trainer.replace(run, start()),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_run_that_was_donated_is_refused_with_the_remedy(call):
    for donor in ("step", "evaluate"):
        CALLS[donor](TRAINER, run := TRAINER.init(start()))
        with pytest.raises(ValueError, match=r"was donated.*run, loss = trainer\.step"):
            CALLS[call](TRAINER, run)


@pytest.mark.parametrize("call", CALLS)
def test_what_is_not_a_run_is_refused_with_the_remedy(call):
    for wrong in (start(), (TRAINER.init(start()), 0.5), None):
        with pytest.raises(TypeError, match=r"must be a run.*trainer\.init\(params\)"):
            CALLS[call](TRAINER, wrong)


@pytest.mark.parametrize("call", CALLS)
def test_the_run_of_another_kind_of_optimizer_is_refused_and_not_lost(call):
    run = TRAINER.init(start())
    with pytest.raises(ValueError, match="made by a trainer with another optimizer"):
        CALLS[call](LAZY, run)
    assert_identical(TRAINER.params(run), start())


LAZY = jaxops.Trainer(loss, jaxops.lazy(ADAMW), "table")


def window(inner):
    return jaxops.accumulate_gradients(inner, 2, tables="table", capacity=16)


BOTH = {"table": "a", "w": "b"}
OPTIMIZERS = {
    "lion": (optax.lion(0.1), "exact cannot make up"),
    "close rates": (optax.adam(0.1, 0.99, 0.9), "would follow Adam's idle steps"),
    "16-bit slots": (optax.adam(0.1, mu_dtype="bfloat16"), "exact cannot make up"),
    "a line search": (optax.lbfgs(), "as a line search does, it cannot train tables"),
    "MultiSteps": (optax.MultiSteps(ADAMW, 2), "use jaxops.accumulate_gradients"),
    "a scheduled eps": (
        optax.inject_hyperparams(optax.adam)(0.1, eps=optax.linear_schedule(1e-8, 1e-3, 9)),
        "eps",
    ),
    "clipping before lazy": (
        optax.chain(optax.clip_by_global_norm(1.0), jaxops.lazy(ADAMW)),
        "uses it as it is",
    ),
    "clipping before a partition": (
        optax.chain(
            optax.clip_by_global_norm(1.0),
            optax.partition({"a": jaxops.rowwise_adagrad(0.1), "b": ADAMW}, BOTH),
        ),
        r"^optax\.clip_by_global_norm acts on a table's gradient",
    ),
    "lion in a window": (window(optax.lion(0.1)), "exact cannot make up"),
    "a stock optimizer in a window in a chain": (optax.chain(window(ADAMW)), "uses it as it is"),
    "scaling after exact": (
        optax.chain(jaxops.exact(ADAMW, "table"), optax.scale(0.5)),
        "uses it as it is",
    ),
    "momentum before exact": (
        optax.chain(jaxops.lazy(optax.trace(0.9)), jaxops.exact(ADAMW, "table")),
        "acts on the tables of the exact",
    ),
    "other tables": (jaxops.exact(ADAMW, "w"), "not among exact's tables"),
    "lazy L-BFGS": (jaxops.lazy(optax.lbfgs()), "lazy cannot"),
    "two windows": (window(window(jaxops.lazy(ADAMW))), "has 2 windows"),
}


@pytest.mark.parametrize("name", sweep(OPTIMIZERS, always=["lion", "clipping before lazy"]))
def test_an_optimizer_that_would_go_wrong_is_refused_by_init(name):
    tx, message = OPTIMIZERS[name]
    with pytest.raises((TypeError, ValueError), match=message):
        jaxops.Trainer(loss, tx, "table").init(start())


@pytest.mark.parametrize("wrap", [lambda tx: tx, jaxops.lazy], ids=["stock", "lazy"])
def test_an_extra_argument_that_the_optimizer_requires_reaches_it(wrap):
    def update(updates, state, params, *, rate, **extra_args):
        rate = rate if wrap is not jaxops.lazy else rate["all"]
        return jax.tree.map(lambda x: -rate * x, updates), state

    tx = wrap(optax.GradientTransformationExtraArgs(optax.init_empty_state, update))
    trainer = jaxops.Trainer(loss, tx, "table")
    extra = {"rate": {"all": 0.5} if wrap is jaxops.lazy else 0.5}
    run = train(trainer, trainer.init(start()), steps(3), update_args=extra)
    assert_near(trainer.params(run), Dense(optax.sgd(0.5)).train(steps(3)).params)


def make(*args, **options):
    return jaxops.Trainer(*args, **options).init(start())


def step(*args, **kwargs):
    return TRAINER.step(TRAINER.init(start()), *args, **kwargs)


ERRORS = {
    "loss_fn must be callable": lambda: make(None, ADAMW, "table"),
    "optimizer must be an optax transformation": lambda: make(loss, optax.adamw, "table"),
    "matches no key": lambda: make(loss, jaxops.lazy(ADAMW), "tabel"),
    r"average must be finite and in \[0, 1\]": lambda: make(loss, ADAMW, "table", average=9),
    "average needs a stock": lambda: make(loss, jaxops.lazy(ADAMW), "table", average=0.9),
    "takes no nnx filter": lambda: make(loss, ADAMW, lambda path, variable: True),
    "a stack of runs": lambda: TRAINER.params(
        jax.vmap(lambda _: TRAINER.init(start()))(np.ones(2))
    ),
    "keeps no average": lambda: TRAINER.params(TRAINER.init(start()), averaged=True),
    r"is a run; pass trainer\.params": lambda: TRAINER.init(TRAINER.init(start())),
    "is not trained": lambda: TRAINER.init({"params": start(), "batch_stats": {"mean": 0.0}}),
    r"params\['f'\] is a function": lambda: TRAINER.init(start() | {"f": jax.nn.relu}),
    r"params\['f'\] must be a numeric array": lambda: TRAINER.init(start() | {"f": "relu"}),
    "must have a floating": lambda: TRAINER.init({"table": np.ones((ROWS, 4), np.int32)}),
    "update_args must be a dict": lambda: step(steps(1)[0], update_args=[2]),
    "fun must be callable": lambda: TRAINER.evaluate(TRAINER.init(start()), steps(1)[0]),
}


@pytest.mark.parametrize("message", ERRORS)
def test_bad_input_gets_an_error_that_says_what_is_wrong(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()


def test_a_table_with_no_rows_can_be_read():
    trainer = jaxops.Trainer(lambda table, ids: jnp.sum(table[ids] ** 2), ADAMW, True)
    run, _ = trainer.step(trainer.init(jnp.ones((0, 4))), np.int32([]))
    run, total = trainer.evaluate(run, jnp.sum)
    assert (trainer.params(run).shape, total) == ((0, 4), 0)
