"""Unmodified flax and equinox models."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxops
from tests.helpers import assert_close, is_sparse, listed

pytestmark = pytest.mark.usefixtures("standard_promotion")

IDS = jnp.array([[3, 5], [3, 0]])


class Linen(nn.Module):
    rows: int = 50
    dtype: object = None

    @nn.compact
    def __call__(self, ids):
        return nn.Dense(1)(nn.Embed(self.rows, 8, dtype=self.dtype)(ids))[..., 0]


class Nnx(nnx.Module):
    def __init__(self, rows=50):
        self.embed = nnx.Embed(rows, 8, rngs=nnx.Rngs(0))
        self.out = nnx.Linear(8, 1, rngs=nnx.Rngs(1))

    def __call__(self, ids):
        return self.out(self.embed(ids))[..., 0]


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
    graph, state = nnx.split(Nnx())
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

    ours = jax.jit(jaxops.value_and_sparse_grad(loss, "embedding"))(params)
    assert_close(ours, jax.jit(jax.value_and_grad(loss))(params))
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
