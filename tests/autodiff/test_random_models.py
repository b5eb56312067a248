"""A random model's result, its loss and every param's gradient are those of jax.value_and_grad."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given

import jaxops
from tests.autodiff.models import loss_of, models
from tests.generated import SPECIAL_SHARES, assert_as_in_jax, floats, seeds
from tests.helpers import densify

pytestmark = pytest.mark.usefixtures("standard_promotion")


def outputs(grad_fn, *args):
    (loss, result), grads = grad_fn(*args)
    return {"result": result, "loss": loss, **densify(grads)}


@given(models(), seeds)
def test_a_random_model_gives_what_jax_gives(model, seed):
    loss, rng = loss_of(model), np.random.default_rng(seed)
    ours = functools.partial(
        outputs, jaxops.value_and_sparse_grad(loss, model.tables, has_aux=True)
    )
    plain = functools.partial(outputs, jax.value_and_grad(loss, has_aux=True))
    compiled_ours, compiled_plain = jax.jit(ours), jax.jit(plain)
    for share in SPECIAL_SHARES:
        args = jax.device_put((*model.values(rng, share), floats(rng, 23, share / 2)))
        assert_as_in_jax(
            compiled_ours(*args),
            compiled_plain(*args),
            functools.partial(plain, *args),
            tolerance=2**-4 if model.is_16_bit else 1e-5,
            # XLA starts some dot products from 0 and others from their first term, which may be -0.
            signed_zeros=[] if "einsum" in model.source else ["result"],
        )
