"""A trainer gives dense optax's run, whatever the model, the optimizer and the way it is called."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import assume, given, settings
from jax import lax

import jaxops
from tests.autodiff.models import loss_of, models
from tests.generated import SPECIAL_SHARES, floats, seeds
from tests.helpers import assert_close, assert_identical, sweep, train_step
from tests.training.dense import ADAMW, TRAINER, Dense, steps, train
from tests.transforms.exact.runs import ROWS, assert_near, batches, errors, loss, start

pytestmark = pytest.mark.usefixtures("standard_promotion")

PLATEAU = optax.contrib.reduce_on_plateau(0.5, patience=2)
STOCK = {
    "adamw": ADAMW,
    "clipped, on a schedule": optax.chain(
        optax.clip_by_global_norm(0.1), optax.adamw(optax.cosine_decay_schedule(0.02, 60))
    ),
    "momentum": optax.sgd(0.1, 0.9, nesterov=True),
    "adagrad": optax.adagrad(0.1),
    "rmsprop": optax.rmsprop(0.01, centered=True, momentum=0.5, initial_scale=1.0),
    "injected": optax.inject_hyperparams(optax.adamw)(0.01, weight_decay=0.5),
    "by the loss": optax.chain(ADAMW, PLATEAU),
    "partitioned": optax.partition({"a": ADAMW, "b": optax.lion(0.01)}, {"table": "a", "w": "b"}),
    "if finite": optax.apply_if_finite(ADAMW, 3),
}


@pytest.mark.parametrize("name", sweep(STOCK, always=["adamw", "by the loss"]))
def test_every_loss_and_the_last_params_and_slots_are_those_of_dense_optax(name):
    trainer, dense = jaxops.Trainer(loss, STOCK[name], "table"), Dense(STOCK[name])
    run = trainer.init(start())
    for batch in steps(60):  # The ring turns more than three times.
        run, value = trainer.step(run, batch)
        assert_close(value, dense.step(batch))
    dense.assert_is(trainer, run)
    assert (run.count, run.vocabularies) == (60, ())
    assert run.fit_error < 1e-3


def scored(rows, params, batch):
    return jnp.mean((rows * params["w"] - batch[1]) ** 2)


def neighbours(batch):
    return (batch[0][:, None] + 37 * jnp.arange(3)) % ROWS


MODELS = {
    "bags": (lambda p, x: scored(p["table"][neighbours(x)].sum(1), p, x), {}),
    "embedding_bag": (
        lambda p, x: scored(jaxops.embedding_bag(p["table"], neighbours(x)), p, x),
        {},
    ),
    "a stack": (lambda p, x: scored(p["table"][x[0] % 3, x[0] // 3], p, x), {"row_axes": 2}),
    "rows with no gradient": (
        lambda p, x: scored(p["table"][x[0]] * lax.stop_gradient(p["table"][x[0] // 2]), p, x),
        {},
    ),
    "skip_zeros": (
        lambda p, x: scored(p["table"][x[0]] * (x[0] % 2)[:, None], p, x),
        {"skip_zeros": True},
    ),
    "no lookup": (lambda p, x: scored(1.0, p, x), {}),
}


@pytest.mark.parametrize("name", sweep(MODELS, always=["bags", "a stack"]))
def test_each_way_of_reading_a_table(name):
    (fun, options), params = MODELS[name], start()
    if "row_axes" in options:
        params["table"] = params["table"].reshape(3, ROWS // 3, -1)
    trainer = jaxops.Trainer(fun, ADAMW, "table", **options)
    run = train(trainer, trainer.init(params), steps(40))
    Dense(ADAMW, params, fun).train(steps(40)).assert_is(trainer, run)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:.*(every step makes a pass|pass row_axes)")
@settings(max_examples=settings().max_examples // 2)
@given(models(), seeds)
def test_a_random_model_trains_as_in_plain_jax(model, seed):
    # Half of a row decays in each step, so one that is read too early is far off.
    tx = optax.chain(optax.sgd(0.003, 0.5), optax.add_decayed_weights(-0.5))
    rng, with_aux = np.random.default_rng(seed), loss_of(model)

    def fun(params, batch):
        return with_aux(params, *batch)[0]

    assume(not model.is_16_bit)
    params = model.values(rng, 0)[0]
    trainer, dense = jaxops.Trainer(fun, tx, model.tables), Dense(tx, params, fun)
    run = trainer.init(params)
    for _ in range(4):
        batch = model.values(rng, 0)[1], floats(rng, 23, 0)
        run, value = trainer.step(run, batch)
        expected = dense.step(batch)
        assume(all(np.isfinite(x).all() for x in jax.tree.leaves((expected, dense.params))))
        assert_close(value, expected, 1e-4, 1e-4)
    run, result = trainer.evaluate(run, model.function, batch[0])
    assert_close(
        result, jax.jit(model.function)(dense.params, batch[0]), 1e-4, 1e-4, equal_nan=True
    )
    assert_close(trainer.unwrap(run), (dense.params, dense.state), 1e-4, 1e-4)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:.*(has to make a pass|pass row_axes)")
@given(models(), seeds)
def test_a_random_model_lists_no_row_that_was_not_caught_up(model, seed):
    """A trainer's update relies on this, also for padding, masks and ids out of range."""
    assume(not model.is_16_bit)
    rng, fun = np.random.default_rng(seed), loss_of(model)
    tx = jaxops.exact(optax.add_decayed_weights(-0.5), model.tables)

    @jax.jit
    def num_stale(params, *batch):
        state = tx.init(params)
        state = state._replace(rings=tuple(x._replace(stamps=x.stamps + 1) for x in state.rings))
        params, state = jaxops.catch_up(params, state, fun, *batch)
        grads, _ = jaxops.sparse_grad(fun, model.tables, has_aux=True)(params, *batch)
        return tx.update(grads, state, params)[1].num_stale

    for share in SPECIAL_SHARES:
        assert num_stale(*model.values(rng, share), floats(rng, 23, 0)) == 0


def test_the_average_starts_at_the_params_and_follows_idle_rows():
    trainer, dense = jaxops.Trainer(loss, ADAMW, "table", average=0.9), Dense(decay=0.9)
    run = trainer.init(start())
    assert_identical(trainer.params(run, averaged=True), start())
    run = train(trainer, run, steps(40))
    dense.train(steps(40)).assert_is(trainer, run)
    assert_near(trainer.params(run, averaged=True), dense.average)


@pytest.mark.parametrize("width", [4, 32], ids=["in chunks", "at once"])
def test_params_and_unwrap_give_what_the_next_step_would_read(width, monkeypatch):
    monkeypatch.setattr("jaxops.transforms.exact.rows._CHUNK_VALUES", 500)  # The last overlaps.
    params, data = start(width=width), steps(20, width=width)
    trainer = jaxops.Trainer(loss, ADAMW, "table")
    run = train(trainer, trainer.init(params), data)
    Dense(ADAMW, params).train(data).assert_is(trainer, run)
    now = trainer.params(run)
    assert_close(now, trainer.unwrap(run)[0])
    assert_close(now, trainer.evaluate(run, lambda params: params)[1])


OURS = {
    "lazy": jaxops.lazy(ADAMW),
    "lazy in a chain": optax.chain(optax.identity(), jaxops.lazy(optax.add_decayed_weights(-0.1))),
    "lazy in a jitted init": optax.GradientTransformation(
        jax.jit(jaxops.lazy(ADAMW).init), jaxops.lazy(ADAMW).update
    ),
    "only lazy's update": optax.GradientTransformation(ADAMW.init, jaxops.lazy(ADAMW).update),
    "lazy, injected": optax.inject_hyperparams(lambda lr: jaxops.lazy(optax.adamw(lr)))(0.01),
    "lazy in a partition": optax.partition(
        {"a": jaxops.lazy(ADAMW), "b": optax.lion(0.01)}, {"table": "a", "w": "b"}
    ),
    "rmsprop": jaxops.rmsprop(0.01, momentum=0.9),
    "rowwise_adagrad": jaxops.rowwise_adagrad(0.1, weight_decay=0.5),
}


@pytest.mark.parametrize("name", sweep(OURS, always=["lazy", "lazy in a chain"]))
def test_an_optimizer_of_ours_is_used_as_it_is_so_idle_rows_stay(name):
    tx, data = OURS[name], steps(5)
    trainer, step = jaxops.Trainer(loss, tx, "table"), jax.jit(train_step(loss, tx, "table"))
    params, state = start(), tx.init(start())
    for batch in data:
        params, state, _ = step(params, state, batch)
    own = trainer.unwrap(train(trainer, trainer.init(start()), data))
    assert_close(own, (params, state))
    is_idle = ~np.isin(np.arange(ROWS), [ids for ids, _ in data])
    assert_identical(own[0]["table"][is_idle], start()["table"][is_idle])


@pytest.mark.sweep
def test_an_exact_of_the_users_own_gives_the_dense_run_too():
    trainer = jaxops.Trainer(loss, jaxops.exact(ADAMW, "table"), "table")
    params, state = trainer.unwrap(train(trainer, trainer.init(start()), steps(40)))
    dense = Dense().train(steps(40))
    assert_near((params, state.inner_state), (dense.params, dense.state))
    assert state.num_stale == 0


NARROW = {
    "stock": ADAMW,
    "rounded already": jaxops.stochastic_rounding(jaxops.exact(ADAMW, "table"), seed=3),
}


@pytest.mark.parametrize("dtype", sweep(["bfloat16", "float16"], always=["bfloat16"]))
@pytest.mark.parametrize("name", sweep(NARROW, always=["stock"]))
@pytest.mark.usefixtures("sparse_step")
def test_a_16_bit_table_follows_the_float32_run_without_bias(name, dtype):
    params = start() | {"table": jnp.asarray(start()["table"], dtype)}
    trainer = jaxops.Trainer(loss, NARROW[name], "table")
    run = train(trainer, trainer.init(params), steps(60))
    dense = Dense(ADAMW, jax.tree.map(np.float32, params)).train(steps(60))
    table, expected = trainer.params(run)["table"], np.asarray(dense.params["table"])
    assert table.dtype == dtype
    assert errors(table, expected) < 8 * jnp.finfo(dtype).eps
    assert abs(np.sum(np.float32(table) * expected) / np.sum(expected**2) - 1) < 1e-3
    assert len(optax.tree.get_all_with_path(run, "StochasticRoundingState")) == 1


@pytest.mark.parametrize(
    "tx", sweep([jaxops.lazy(optax.sgd(1e-4)), optax.sgd(1e-4)], ["lazy"], ["lazy", "stock"])
)
def test_steps_far_under_the_rounding_still_add_up_in_tables_and_other_params(tx):
    trainer = jaxops.Trainer(lambda p: p["table"][0].sum() + p["w"].sum(), tx, "table")
    run = trainer.init({"table": jnp.ones((9, 4000), "bfloat16"), "w": jnp.ones(4000, "bfloat16")})
    for _ in range(20):
        run, _ = trainer.step(run)
    params = jax.tree.map(np.float32, trainer.params(run))
    assert_close([1 - params["table"][0].mean(), 1 - params["w"].mean()], [2e-3] * 2, rtol=0.1)


def test_integer_params_stay_as_they_are_also_in_the_average():
    def fun(params, batch):
        return loss(params, (params["order"][batch[0]], batch[1]))

    order = np.arange(ROWS, dtype=np.int32)[::-1]
    trainer = jaxops.Trainer(fun, optax.apply_if_finite(ADAMW, 3), "table", average=0.5)
    run = train(trainer, trainer.init(start() | {"order": order}), steps(5))
    dense = Dense(decay=0.5).train([(order[ids], targets) for ids, targets in steps(5)])
    assert_near(trainer.params(run), dense.params | {"order": order})
    assert_near(trainer.params(run, averaged=True), dense.average | {"order": order})


def test_a_loss_whose_rows_choose_ids_gets_the_dense_run_and_a_warning():
    def fun(params, batch):
        hardest = jnp.argsort(params["table"][batch[0]].sum(1))
        return loss(params, ((batch[0] + hardest) % ROWS, batch[1]))

    trainer = jaxops.Trainer(fun, ADAMW, "table")
    with pytest.warns(UserWarning, match=r"picks ids by the rows of params\['table'\], so every"):
        run = train(trainer, trainer.init(start()), steps(20))
    Dense(loss=fun).train(steps(20)).assert_is(trainer, run)


def test_ids_that_python_draws_while_tracing_are_the_same_for_the_catch_up_and_the_gradient():
    shifts = iter([5, 11])

    def shifted(shift):
        return lambda params, batch: loss(params, ((batch[0] + shift) % ROWS, batch[1]))

    trainer = jaxops.Trainer(lambda *args: shifted(next(shifts))(*args), ADAMW, "table")
    run = train(trainer, trainer.init(start()), steps(20))
    Dense(loss=shifted(5)).train(steps(20)).assert_is(trainer, run)


@pytest.mark.sweep
def test_a_ref_that_the_loss_draws_ids_from_advances_once_in_each_step():
    def fun(params, batch, draws):
        draws[...] += 1
        return loss(params, ((batch[0] + draws[...]) % ROWS, batch[1]))

    trainer, draws = jaxops.Trainer(fun, ADAMW, "table"), jax.new_ref(jnp.int32(0))
    with pytest.warns(UserWarning, match="has a side effect"):
        run = train(trainer, trainer.init(start()), steps(9), draws=draws)
    data = [((ids + i) % ROWS, targets) for i, (ids, targets) in enumerate(steps(9), 1)]
    Dense().train(data).assert_is(trainer, run)
    assert draws[...] == 9


def test_a_whole_run_goes_inside_jit_and_scan():
    @jax.jit
    def whole(params, data):
        run, losses = lax.scan(TRAINER.step, TRAINER.init(params), data)
        run = TRAINER.replace(run, TRAINER.params(run))
        run, last = TRAINER.evaluate(run, loss, jax.tree.map(lambda x: x[0], data))
        return TRAINER.unwrap(run), losses, last

    dense = Dense()
    losses = np.array(list(map(dense.step, steps(30))))
    expected = (dense.params, dense.state), losses, loss(dense.params, steps(30)[0])
    assert_near(whole(start(), batches(30)), expected)


@pytest.mark.sweep
def test_vmap_trains_several_runs_each_with_its_own_data_and_rate():
    def whole(rate, data):
        trainer = jaxops.Trainer(loss, optax.adamw(rate, weight_decay=0.5), "table")
        return trainer.params(lax.scan(trainer.step, trainer.init(start()), data)[0])

    rates, data = [0.01, 0.02], [batches(20, seed=i) for i in range(2)]
    both = jax.vmap(whole)(jnp.array(rates), jax.tree.map(lambda *x: np.stack(x), *data))
    for i, rate in enumerate(rates):
        dense = Dense(optax.adamw(rate, weight_decay=0.5)).train(steps(20, i))
        assert_near(jax.tree.map(lambda x, i=i: x[i], both), dense.params)


@pytest.mark.sweep
def test_vmap_over_batches_alone_leaves_the_run_alive():
    run = TRAINER.init(start())
    runs, losses = jax.vmap(TRAINER.step, (None, 0))(run, batches(2))
    for i, batch in enumerate(steps(2)):
        assert_close(losses[i], (dense := Dense()).step(batch))
        dense.assert_is(TRAINER, jax.tree.map(lambda x, i=i: x[i], runs))
    assert_identical(TRAINER.params(run), start())


@pytest.mark.sweep
@pytest.mark.usefixtures("either_step")
def test_the_gradient_of_a_whole_run_is_that_of_the_dense_one():
    tx, data = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, 0.9)), steps(4)
    trainer = jaxops.Trainer(loss, tx, "table")

    def ours(params):
        return loss(trainer.params(train(trainer, trainer.init(params), data)), data[0])

    def dense(params):
        state = tx.init(params)
        for batch in data:
            updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
            params = optax.apply_updates(params, updates)
        return loss(params, data[0])

    assert_close(*(jax.jit(jax.grad(x))(start()) for x in (ours, dense)))


@pytest.mark.sweep
def test_it_runs_with_jit_disabled():
    with jax.disable_jit():
        ours = TRAINER.unwrap(train(TRAINER, TRAINER.init(start()), steps(3)))
    dense = Dense().train(steps(3))
    assert_near(ours, (dense.params, dense.state))


@pytest.mark.sweep
def test_an_exported_step_gives_the_same_run():
    tx = jaxops.accumulate_gradients(jaxops.rmsprop(0.1), 2, tables="table", capacity=16)
    trainer, data = jaxops.Trainer(loss, tx, "table"), steps(3)
    run = trainer.init(start())
    exported = jax.export.export(jax.jit(trainer.step))(run, data[0])
    for batch in data:
        run, _ = jax.export.deserialize(exported.serialize()).call(run, batch)
    assert_close(run, train(trainer, trainer.init(start()), data))


READERS = {
    "rows": lambda p, ids: p["table"][ids],
    "a softmax over all": lambda p, ids: jax.nn.softmax(p["table"] @ p["table"][ids].T, 0),
    "retrieval": lambda p, ids: p["table"][jnp.argmax(p["table"][ids] @ p["w"]) + ids],
    "a callback": lambda p, ids: jax.pure_callback(np.sin, p["w"], p["w"] * p["table"][ids[0]]),
}


@pytest.mark.parametrize("name", sweep(READERS, always=["rows", "retrieval"]))
def test_evaluate_sees_dense_params_with_no_warning_and_leaves_the_training_as_it_was(name):
    run, dense = TRAINER.init(start()), Dense()
    ids = np.random.default_rng(0).integers(ROWS - 50, size=50)
    for data in (steps(10), steps(10, 1)):
        run, result = TRAINER.evaluate(train(TRAINER, run, data), READERS[name], ids=ids)
        assert_near(result, READERS[name](dense.train(data).params, ids))
    dense.assert_is(TRAINER, run)
    assert run.count == 20
