"""Unmodified flax and equinox models."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState

import jaxops
from tests.helpers import MB, assert_close, import_nnx, is_sparse, listed, temporary_bytes

pytestmark = pytest.mark.usefixtures("standard_promotion")

IDS = jnp.array([[3, 5], [3, 0]])


class Linen(nn.Module):
    rows: int = 50
    dtype: object = None

    @nn.compact
    def __call__(self, ids):
        return nn.Dense(1)(nn.Embed(self.rows, 8, dtype=self.dtype)(ids))[..., 0]


def nnx_model(rows=50):
    nnx = import_nnx()

    class Model(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(rows, 8, rngs=nnx.Rngs(0))
            self.out = nnx.Linear(8, 1, rngs=nnx.Rngs(1))

        def __call__(self, ids):
            return self.out(self.embed(ids))[..., 0]

    return Model()


class Equinox(eqx.Module):
    embedding: eqx.nn.Embedding
    out: eqx.nn.MLP

    def __init__(self, rows=50):
        self.embedding = eqx.nn.Embedding(rows, 8, key=jax.random.key(0))
        self.out = eqx.nn.MLP(8, "scalar", 8, 1, key=jax.random.key(1))

    def __call__(self, ids):
        return jnp.vectorize(lambda i: self.out(self.embedding(i)))(ids)


def linen(**settings):
    model = Linen(**settings)
    return model.init(jax.random.key(0), IDS), model.apply


def from_nnx():
    nnx = import_nnx()
    graph, state = nnx.split(nnx_model())
    return state, lambda state, ids: nnx.merge(graph, state)(ids)


def from_equinox():
    params, static = eqx.partition(Equinox(), eqx.is_array)
    return params, lambda params, ids: eqx.combine(params, static)(ids)


@pytest.mark.parametrize(
    ("build", "ids", "rows"),
    [
        (linen, IDS, {0, 3, 5}),
        (lambda: linen(dtype=jnp.bfloat16), IDS[0], {3, 5}),
        (lambda: linen(rows=1), 0 * IDS, {0}),
        (from_nnx, IDS, {0, 3, 5}),
        (from_equinox, IDS, {0, 3, 5}),
        (from_equinox, jnp.array([99, -2]), {48, 49}),
    ],
)
def test_embedding_layers_get_the_gradient_of_jax_grad(build, ids, rows):
    params, apply = build()

    def loss(params):
        return jnp.sum((apply(params, ids) - 1) ** 2)

    # On a GPU, XLA would skip the roundings to bfloat16 in one of the two programs.
    jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    ours = jit(jaxops.value_and_sparse_grad(loss, "embedding"))(params)
    assert_close(ours, jit(jax.value_and_grad(loss))(params))
    assert [listed(x) for x in jax.tree.leaves(ours, is_sparse) if is_sparse(x)] == [rows]


def test_a_tied_softmax_is_refused_at_the_line_in_the_model():
    class Tied(nn.Module):
        @nn.compact
        def __call__(self, ids):
            embed = nn.Embed(50, 8)
            return embed.attend(embed(ids)).sum()

    params = Tied().init(jax.random.key(0), IDS)
    with pytest.raises(ValueError, match=r"\['embedding'\] is used densely .* test_frameworks.py"):
        jaxops.sparse_grad(Tied().apply, "embedding")(params, IDS)


# A table of 3.2 MB, so that a copy of it shows.
ROWS = 100_000
TX = jaxops.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.02)))


def error(predictions, ids):
    return jnp.mean((predictions - ids) ** 2)


def assert_learns_and_stays_sparse(losses, before, after, temporaries):
    assert losses[-1] < 0.02 * losses[0]
    assert jnp.flatnonzero((before != after).any(axis=1)).tolist() == [0, 3, 5]
    assert temporaries < MB


@pytest.mark.memory
def test_flax_train_state():
    params, apply = linen(rows=ROWS)
    state = TrainState.create(apply_fn=apply, params=params, tx=TX)

    @jax.jit
    def step(state, ids):
        grad_fn = jaxops.value_and_sparse_grad(
            lambda p: error(state.apply_fn(p, ids), ids), "embedding"
        )
        loss, grads = grad_fn(state.params)
        return state.apply_gradients(grads=grads), loss

    losses = []
    for _ in range(100):
        state, loss = step(state, IDS)
        losses.append(loss)
    tables = (p["params"]["Embed_0"]["embedding"] for p in (params, state.params))
    assert_learns_and_stays_sparse(losses, *tables, temporary_bytes(step, state, IDS, donate=0))


@pytest.mark.memory
def test_nnx_optimizer():
    nnx = import_nnx()
    model = nnx_model(ROWS)
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    before = jnp.copy(model.embed.embedding[...])

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, ids):
        graph, params, rest = nnx.split(model, nnx.Param, ...)
        loss, grads = jaxops.value_and_sparse_grad(
            lambda params: error(nnx.merge(graph, params, rest)(ids), ids), "embedding"
        )(params)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer, IDS) for _ in range(100)]
    memory = step.lower(model, optimizer, IDS).compile().memory_analysis()
    after = model.embed.embedding[...]
    assert_learns_and_stays_sparse(losses, before, after, memory.temp_size_in_bytes)


@pytest.mark.memory
def test_equinox_filter_jit():
    model = Equinox(ROWS)
    state, before = TX.init(eqx.filter(model, eqx.is_array)), jnp.copy(model.embedding.weight)

    @eqx.filter_jit(donate="all-except-first")
    def step(ids, model, state):
        loss, grads = jaxops.value_and_sparse_grad(lambda m: error(m(ids), ids), "embedding")(model)
        params, static = eqx.partition(model, eqx.is_array)
        updates, state = TX.update(grads, state, params)
        return eqx.combine(optax.apply_updates(params, updates), static), state, loss

    losses = []
    for _ in range(100):
        model, state, loss = step(IDS, model, state)
        losses.append(loss)
    memory = step.lower(IDS, model, state).compile().compiled.memory_analysis()
    assert_learns_and_stays_sparse(
        losses, before, model.embedding.weight, memory.temp_size_in_bytes
    )
