"""`nnx.catch_up` and `nnx.reset_rows` change what the optimizer sees, in place."""

import jax.numpy as jnp
import optax
import pytest

import jaxops
from tests.helpers import import_nnx

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.fixture
def nnx():
    module = import_nnx()
    import jaxops.nnx  # noqa: F401

    return module


def halved_once(nnx, kind):
    """A table of ones, whose rows past the sweep's first 16 are owed one halving."""
    model = nnx.Embed(100, 2, rngs=nnx.Rngs(0))
    model.embedding = kind(jnp.ones((100, 2)))
    inner = optax.chain(optax.trace(0.0), optax.add_decayed_weights(-0.5))
    optimizer = nnx.Optimizer(model, jaxops.exact(inner, "embedding"), wrt=nnx.Param)
    rows = jaxops.RowSparse([3], jnp.zeros((1, 2)), (100, 2))
    optimizer.update(model, nnx.State({"embedding": nnx.Param(rows)}))
    return model, optimizer


def test_catch_up_works_on_the_stored_values_and_takes_keywords(nnx):
    class Scaled(nnx.Param):
        def get_value(self, **kwargs):
            return 8 * super().get_value(**kwargs)

    model, optimizer = halved_once(nnx, Scaled)
    jaxops.nnx.catch_up(model, optimizer, lambda model, *, ids: model(ids), ids=jnp.array([50]))
    assert model.embedding.get_raw_value()[50:52, 0].tolist() == [0.5, 1]
    jaxops.nnx.catch_up(model, optimizer)
    assert (model.embedding.get_raw_value() == 0.5).all()


@pytest.mark.parametrize("by_filter", [False, True])
def test_reset_rows_gives_rows_that_are_owed_nothing(nnx, by_filter):
    @nnx.jit
    def reset(model, optimizer, ids):
        jaxops.nnx.reset_rows(model, optimizer, nnx.Embed if by_filter else "embedding", ids, 7.0)

    model, optimizer = halved_once(nnx, nnx.Param)
    reset(model, optimizer, jnp.array([50, jaxops.PAD]))
    jaxops.nnx.catch_up(model, optimizer)
    assert model.embedding[49:52, 0].tolist() == [0.5, 7, 0.5]
    with pytest.raises(TypeError, match=r"must be an nnx\.Optimizer"):
        jaxops.nnx.reset_rows(model, optimizer.opt_state, "embedding", [1], 0.0)
