"""linen, nnx and equinox models train as they do densely, with statistics and dropout too."""

import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxops
from tests.helpers import assert_identical, import_nnx
from tests.scaling.test_checkpoints import through_orbax
from tests.training.dense import Dense, steps, train
from tests.transforms.exact.runs import ROWS, WIDTH, assert_near

pytestmark = pytest.mark.usefixtures("standard_promotion")

# Batch normalization leaves gradients that are only rounding, which a smaller eps would amplify.
TX = optax.adamw(0.01, eps=1e-3, weight_decay=0.5)


def error(outputs, batch):
    return jnp.mean((outputs - batch[1]) ** 2)


def assert_trains_as_dense(loss_fn, params, rest, tables="embedding"):
    """`loss_fn(params, rest, batch, key)` gives the loss and the new `rest`."""

    @jax.jit
    def dense_step(params, state, *args):
        (value, rest), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, *args)
        updates, state = TX.update(grads, state, params)
        return optax.apply_updates(params, updates), state, (value, rest)

    trainer = jaxops.Trainer(loss_fn, TX, tables, has_aux=True)
    run, state, ours, theirs = trainer.init(params), TX.init(params), (0, rest), (0, rest)
    for batch, key in zip(steps(20), jax.random.split(jax.random.key(0), 20), strict=True):
        run, ours = trainer.step(run, ours[1], batch, key)
        params, state, theirs = dense_step(params, state, theirs[1], batch, key)
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
    results = [(trainer.unwrap(run), ours), ((params, state), theirs)]
    assert jax.tree.structure(results[0]) == jax.tree.structure(results[1])
    assert_near(*jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, results))
    return trainer, run


class Linen(nn.Module):
    @nn.compact
    def __call__(self, ids, is_training):
        # Dropping ids makes the rows that are read depend on the random stream.
        ids = ids * (nn.Dropout(0.3)(jnp.ones(ids.shape), not is_training) > 0)
        vectors = nn.BatchNorm(not is_training)(nn.Embed(ROWS, WIDTH)(ids))
        return nn.Dense(WIDTH)(nn.Dropout(0.2)(vectors, not is_training))


def test_linen_with_batch_statistics_and_dropout():
    def loss_fn(params, stats, batch, key):
        outputs, stats = Linen().apply(
            {"params": params, **stats},
            batch[0],
            True,
            rngs={"dropout": key},
            mutable="batch_stats",
        )
        return error(outputs, batch), stats

    variables = Linen().init(jax.random.key(0), steps(1)[0][0], False)
    assert_trains_as_dense(loss_fn, variables.pop("params"), variables)


def nnx_model(nnx):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Embed(ROWS, WIDTH, rngs=rngs),
        nnx.BatchNorm(WIDTH, rngs=rngs),
        nnx.Dropout(0.2, rngs=rngs),
    )


def test_nnx_with_batch_statistics_and_dropout(tmp_path):
    nnx = import_nnx()
    graph, params, rest = nnx.split(nnx_model(nnx), nnx.Param, ...)

    def loss_fn(params, rest, batch, key):
        model = nnx.merge(graph, params, rest, copy=True)
        return error(model(batch[0]), batch), nnx.state(model, nnx.Not(nnx.Param))

    trainer, run = assert_trains_as_dense(loss_fn, params, rest)
    assert_identical(through_orbax(run, trainer.init(params), tmp_path), run)
    assert_identical(pickle.loads(pickle.dumps(run)), run)


def test_an_nnx_model_of_params_alone_is_its_own_params_and_takes_its_optimizers_state():
    nnx = import_nnx()
    model = nnx.Embed(ROWS, WIDTH, rngs=nnx.Rngs(0))

    def loss_fn(model, batch):
        return error(model(batch[0]), batch)

    dense, optimizer = Dense(TX, model, loss_fn), nnx.Optimizer(model, TX, wrt=nnx.Param)
    for batch in steps(3):
        optimizer.update(model, nnx.grad(loss_fn)(model, batch))
    trainer = jaxops.Trainer(loss_fn, TX, "embedding")
    run = train(trainer, trainer.init(model, optimizer.opt_state), steps(9, 1))
    assert isinstance(trainer.params(run), nnx.Embed)
    dense.train(steps(3) + steps(9, 1)).assert_is(trainer, run)


def test_nnx_variables_that_are_not_trained_are_refused_among_the_params():
    nnx = import_nnx()
    for params in (nnx_model(nnx), nnx.state(nnx_model(nnx))):
        with pytest.raises(ValueError, match=r"mean.* is not trained.*nnx\.Param"):
            jaxops.Trainer(error, TX, "embedding").init(params)


@pytest.mark.parametrize("is_returned", [True, False])
def test_a_change_to_an_nnx_argument_must_be_returned(is_returned):
    nnx = import_nnx()

    def loss_fn(table, rngs):
        return table[rngs.randint((), 0, 9)], rngs if is_returned else None

    trainer = jaxops.Trainer(loss_fn, TX, True, has_aux=True)
    run = trainer.init(jnp.ones(9))
    if is_returned:
        assert trainer.step(run, rngs=nnx.Rngs(0))[1][1].default.count[...] == 1
        return
    with pytest.raises(ValueError, match=r"changes the nnx variable kwargs\['rngs'\].*has_aux"):
        trainer.step(run, rngs=nnx.Rngs(0))


def test_equinox(tmp_path):
    keys = jax.random.split(jax.random.key(0))
    model = eqx.nn.Embedding(ROWS, WIDTH, key=keys[0]), eqx.nn.MLP(WIDTH, WIDTH, 8, 1, key=keys[1])
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def loss_fn(params, _, batch, key):
        embed, mlp = eqx.combine(params, static)
        vectors = eqx.nn.Dropout(0.2)(jax.vmap(embed)(batch[0]), key=key)
        return error(jax.vmap(mlp)(vectors), batch), None

    trainer, run = assert_trains_as_dense(loss_fn, params, None, tables=(True, False))
    assert_identical(through_orbax(run, trainer.init(params), tmp_path), run)
    with pytest.raises(TypeError, match=r"eqx\.partition"):
        trainer.init(model)


class Pair(eqx.Module):
    table: jax.Array
    w: jax.Array

    def __call__(self, ids, targets):
        return error(self.table[ids] * self.w, (ids, targets))


def test_a_mask_may_be_a_module_that_is_called_with_two_arguments():
    model, loss_fn = Pair(jnp.ones((ROWS, WIDTH)), jnp.ones(WIDTH)), lambda model, x: model(*x)
    trainer = jaxops.Trainer(loss_fn, TX, Pair(True, False))
    run = train(trainer, trainer.init(model), steps(3))
    Dense(TX, model, loss_fn).train(steps(3)).assert_is(trainer, run)
