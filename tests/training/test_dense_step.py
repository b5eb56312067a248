"""A table takes the dense step if that is cheaper or it is read whole, and gives the same run."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxops
from jaxops.training import dense_step
from tests.autodiff.models import loss_of, models
from tests.back_ends import as_for_a_gpu
from tests.generated import SPECIAL_SHARES, assert_as_in_jax, floats, seeds
from tests.helpers import assert_close, assert_identical, count_compiles, normal, spec, sweep
from tests.training.dense import ADAMW, TRAINER, Dense, steps, train
from tests.transforms.exact.runs import ROWS, assert_near, loss, start

pytestmark = pytest.mark.usefixtures("standard_promotion", "chosen_step")
whole_table = functools.partial(pytest.warns, UserWarning, match="pass over")


def lookups(params, ids):
    return sum(jnp.sum((x[ids] - 1) ** 2) for x in params.values())


def dense_tables(trainer, params, *args):
    run, made = jax.eval_shape(trainer.init, params), []
    jax.eval_shape(lambda *x: made.append(trainer.step(*x)[0]._notes.dense), run, *args)
    return {sorted(params)[i] for i in made[0]}


def test_small_and_narrow_tables_and_large_batches_take_it_and_large_tables_do_not():
    params = {"small": spec(100, 64), "narrow": spec(100_000, 1), "large": spec(1_000_000, 64)}
    trainer = jaxops.Trainer(lookups, ADAMW, True)
    assert dense_tables(trainer, params, spec(4096, dtype=jnp.int32)) == {"small", "narrow"}
    assert dense_tables(trainer, params, spec(2**23, dtype=jnp.int32)) == set(params)


@pytest.mark.parametrize(
    ("shape", "ids", "is_dense"),
    [
        ((100_000, 64), (8192, 1), True),
        ((1_000_000, 64), (8192, 1), False),
        ((2**23, 2), (2**25, 1), True),
        ((100_000, 128), (65_536, 20), False),
        ((100_000, 1), (65_536, 20), True),
    ],
)
def test_a_gpu_takes_the_step_that_was_faster_on_an_h100(shape, ids, is_dense, monkeypatch):
    monkeypatch.setattr("jaxops.training.trainer._platform_of", lambda run: "gpu")
    trainer = jaxops.Trainer(lambda p, ids: jnp.sum(p["t"][ids].sum(1) ** 2), ADAMW, True)
    assert bool(dense_tables(trainer, {"t": spec(*shape)}, spec(*ids, dtype=jnp.int32))) == is_dense


def test_a_lazy_optimizer_never_takes_it_for_its_cost(monkeypatch):
    monkeypatch.setattr(dense_step, "FORCED", True)
    trainer = jaxops.Trainer(loss, jaxops.lazy(ADAMW), "table")
    table = trainer.params(train(trainer, trainer.init(start()), data := steps(3)))["table"]
    is_idle = ~np.isin(np.arange(ROWS), [ids for ids, _ in data])
    np.testing.assert_array_equal(table[is_idle], start()["table"][is_idle])


def by_size(view, sites, *_):
    """With 8 ids a table is sparse, and with more it is dense, or only the one of 4 columns is."""
    num_ids = sum(x.size for x in sites)
    return num_ids > 16 or (num_ids > 8 and view.shape[1] == 4)


PAIR = {"a": normal(0, 300, 4), "b": normal(1, 500, 2)}
PAIR_TRAINER = jaxops.Trainer(lookups, optax.chain(optax.clip_by_global_norm(9.0), ADAMW), True)
CALLS = {
    "step": lambda run, ids: PAIR_TRAINER.step(run, ids),
    "jit": jax.jit(PAIR_TRAINER.step),
    "restored": lambda run, ids: PAIR_TRAINER.step(pickle.loads(pickle.dumps(run)), ids),
    "evaluated": lambda run, ids: PAIR_TRAINER.step(
        PAIR_TRAINER.evaluate(run, lookups, ids)[0], ids
    ),
}


@pytest.mark.sweep
@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.sampled_from([8, 16, 24]), st.sampled_from(list(CALLS))), max_size=40),
    seeds,
)
def test_a_table_may_change_sides_at_any_step_however_that_is_called(calls, seed):
    rng, run = np.random.default_rng(seed), PAIR_TRAINER.init(PAIR)
    dense = Dense(optax.chain(optax.clip_by_global_norm(9.0), ADAMW), PAIR, lookups)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense_step, "is_cheaper", by_size)
        for size, call in [(8, "step"), *calls, (24, "step"), (8, "step"), (16, "jit")]:
            run, value = CALLS[call](run, ids := rng.integers(300, size=size, dtype=np.int32))
            assert_close(value, dense.step(ids), rtol=1e-4)
    dense.assert_is(PAIR_TRAINER, run)


def test_a_restored_run_goes_on_bit_for_bit_and_compiles_nothing():
    run = train(TRAINER, TRAINER.init(start()), steps(3))
    restored = jax.device_put(pickle.loads(pickle.dumps(run)))
    assert run._notes.dense
    with count_compiles() as compiles:
        runs = [train(TRAINER, x, steps(3, 1)) for x in (run, restored)]
    assert_identical(*runs)
    assert not compiles


def test_a_step_that_is_refused_after_a_change_of_sides_leaves_the_run_alive(monkeypatch):
    monkeypatch.setattr(dense_step, "is_cheaper", by_size)
    rate = optax.GradientTransformationExtraArgs(
        optax.init_empty_state, lambda x, state, *_, by=1.0, **__: (optax.tree.scale(by, x), state)
    )
    trainer = jaxops.Trainer(lookups, optax.chain(ADAMW, rate), True)
    run = train(trainer, trainer.init(PAIR), [np.arange(8)])
    with pytest.raises(TypeError):
        trainer.step(run, np.arange(24), update_args={"by": "half"})
    assert_near(trainer.params(run), Dense(ADAMW, PAIR, lookups).train([np.arange(8)]).params)


@pytest.mark.usefixtures("either_step")
def test_pad_and_16_bit_rows_mean_the_same_in_both_steps():
    def fun(table, ids):
        rows = table.astype(jnp.bfloat16)[ids[:2000]].astype(jnp.float32)
        return rows.sum() + jaxops.embedding_bag(table, ids[None, 2000:]).sum()

    trainer, ids = jaxops.Trainer(fun, optax.sgd(1.0), True), np.int32([0] * 2000 + [1, jaxops.PAD])
    for step in (trainer.step, as_for_a_gpu(trainer.step)):
        run, _ = step(trainer.init(jnp.zeros((3, 1))), ids)
        assert trainer.params(run)[:, 0].tolist() == [-2000, -1, 0]


def test_a_16_bit_table_is_rounded_at_random_as_any_other_param_is():
    params, tx = jax.tree.map(jnp.bfloat16, start()), jaxops.stochastic_rounding(ADAMW)
    data = [(np.arange(8) + 5 * i, targets) for i, (_, targets) in enumerate(steps(9))]
    table = TRAINER.params(train(TRAINER, TRAINER.init(params), data))["table"]
    expected = Dense(tx, params).train(data).params["table"]
    assert table.dtype == jnp.bfloat16
    assert np.mean(table == expected) > 0.99


def tied(params, batch):
    logits = (params["table"][batch[0]] * params["w"]) @ params["table"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[0][::-1]).mean()


def in_a_scan(params, batch):
    body = lambda total, ids: (total + tied(params, (ids,)), None)  # noqa: E731
    return lax.scan(body, 0.0, batch[0].reshape(2, 4))[0]


def padded_sums(table):
    for _ in range(12):
        table = jnp.pad(table[1:], ((0, 1), (0, 0))) + jnp.pad(table[:-1], ((1, 0), (0, 0)))
    return table / 1000


WHOLE = {
    "a tied softmax": tied,
    "in a scan": in_a_scan,
    "a penalty": lambda p, x: loss(p, x) + jnp.mean(p["table"] ** 2),
    "centred": lambda p, x: loss(p | {"table": p["table"] - p["table"].mean(0)}, x),
    "beside bags": lambda p, x: tied(p, x) + p["table"][x[0].reshape(2, 4)].sum(1).var(),
    "beside a slice": lambda p, x: loss(p, x) + jnp.mean(p["table"][:9].sum(0) * p["table"]),
    "a stencil": lambda p, x: loss(p | {"table": padded_sums(p["table"])}, x),
    "with no gradient": lambda p, x: loss(p, x) * lax.stop_gradient(p["table"]).std(),
}


@pytest.mark.parametrize("name", sweep(WHOLE, always=["a tied softmax", "beside bags"]))
def test_a_table_that_is_read_whole_gives_the_dense_run_and_a_warning_with_the_line(
    name, monkeypatch
):
    monkeypatch.setattr(dense_step, "FORCED", False)
    trainer = jaxops.Trainer(WHOLE[name], tx := optax.adamw(0.01, eps=1e-4), "table")
    with pytest.warns(
        UserWarning, match=r"params\['table'\].* at test_dense_step\.py:\d+"
    ) as found:
        run = train(trainer, trainer.init(start()), steps(20))
    Dense(tx, loss=WHOLE[name]).train(steps(20)).assert_is(trainer, run)
    assert len(found) == 1


MOMENTUM = optax.sgd(0.1, 0.9)
OTHERS = {
    "lazy": jaxops.lazy(MOMENTUM),
    "exact": jaxops.exact(MOMENTUM, "table"),
    "a window": jaxops.accumulate_gradients(MOMENTUM, 1, tables="table", capacity=ROWS),
}


@pytest.mark.parametrize("name", sweep(OTHERS, always=["lazy"]))
def test_so_does_it_under_our_own_transforms(name):
    trainer = jaxops.Trainer(tied, OTHERS[name], "table")
    with whole_table():
        run = train(trainer, trainer.init(start()), steps(20))
    assert_near(trainer.params(run), Dense(MOMENTUM, loss=tied).train(steps(20)).params)


@pytest.mark.sweep
def test_a_16_bit_table_that_is_read_whole_learns_from_small_steps():
    fun = lambda table: table[0].sum() + table.astype(jnp.float32).sum()  # noqa: E731
    trainer = jaxops.Trainer(fun, optax.sgd(0.001), True)
    with whole_table():
        run, _ = trainer.step(trainer.init(jnp.ones((2, 20_000), jnp.bfloat16)))
    assert_close(1 - trainer.params(run).astype(float).mean(1), [0.002, 0.001], rtol=0.1)


def test_tables_true_takes_a_whole_model_with_one_warning(monkeypatch):
    def fun(p, batch):
        hidden = jnp.tanh(p["table"][p["order"][batch[0]]] @ p["layer"] + p["w"])
        return jnp.mean((p["gain"] * hidden - batch[1]) ** 2)

    monkeypatch.setattr(dense_step, "FORCED", False)
    floats = start() | {"layer": normal(2, 4, 4), "gain": np.float32(2)}
    order = {"order": np.arange(ROWS, dtype=np.int32)[::-1]}
    trainer = jaxops.Trainer(fun, ADAMW, True)
    with pytest.warns(UserWarning, match=r"2 whole tables.*params\['layer'\] is used") as found:
        run = train(trainer, trainer.init(floats | order), steps(20))
    dense = Dense(params=floats, loss=lambda p, x: fun(p | jax.device_put(order), x))
    assert_near(trainer.params(run), dense.train(steps(20)).params | order)
    assert (len(found), len(run._notes.dense)) == (1, 2)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:.*pass over")
@given(models(), seeds, st.booleans())
def test_a_random_model_gets_jaxs_gradient_even_if_every_param_is_a_table(model, seed, is_dense):
    def keep(grads, state, params):
        return jax.tree.map(jnp.zeros_like, grads), grads

    def fun(params, *args):
        value, result = loss_of(model)(params, *args)
        return value + jnp.sum(params[model.tables[0]].astype("float32")) / 4, result

    def ours(params, *args):
        run, (value, result) = trainer.step(trainer.init(params), *args)
        grads = jax.tree.map(lambda x, y: x.astype(y.dtype), trainer.unwrap(run)[1], params)
        return {"result": result, "loss": value, **grads}

    def plain(*args):
        (value, result), grads = jax.value_and_grad(fun, has_aux=True)(*args)
        return {"result": result, "loss": value, **grads}

    tx = optax.GradientTransformation(optax.tree.zeros_like, keep)
    trainer, rng = jaxops.Trainer(fun, tx, True, has_aux=True), np.random.default_rng(seed)
    compiled_ours, compiled_plain = jax.jit(ours), jax.jit(plain)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense_step, "FORCED", is_dense)
        for share in SPECIAL_SHARES[:1]:
            args = jax.device_put((*model.values(rng, share), floats(rng, 23, share / 2)))
            assert_as_in_jax(
                compiled_ours(*args),
                compiled_plain(*args),
                functools.partial(plain, *args),
                tolerance=2**-4 if model.is_16_bit else 1e-5,
                signed_zeros=[],
            )
