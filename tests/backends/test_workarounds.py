"""Each way round XLA's CPU compiler, on a case that copies a table without it on JAX 0.10."""

import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jaxops
from tests.back_ends import without_kernels
from tests.helpers import MB, spec, step_temporary_bytes, temporary_bytes

pytestmark = pytest.mark.memory

TABLE, VECTOR = spec(10**6, 64), spec(10**7)


@pytest.fixture(autouse=True)
def _plain_jax(standard_promotion):
    with without_kernels():
        yield


def ids(*shape):
    return spec(*shape, dtype=jnp.int32)


def squares(table, ids):
    return jnp.sum(table[ids].astype(float) ** 2)


def test_a_batch_of_one_id():
    assert step_temporary_bytes(squares, jaxops.lazy(optax.adamw(0.1)), VECTOR, ids(1)) < MB


def test_bfloat16_rows_that_are_read_in_a_loop():
    grad_fn = jaxops.sparse_grad(lambda t, ids: lax.map(lambda x: squares(t, x), ids).sum(), True)
    assert temporary_bytes(grad_fn, spec(10**6, 64, dtype=jnp.bfloat16), ids(8, 16)) < MB


def test_an_optimizer_that_runs_in_some_steps_only():
    tx = jaxops.accumulate_gradients(jaxops.lazy(optax.adamw(0.1)), 2, tables=True, capacity=512)
    assert step_temporary_bytes(squares, tx, TABLE, ids(256)) < 2 * MB


def test_a_slice_of_the_table_as_a_metric():
    def loss(table, ids):
        return squares(table, ids), table[:8] + 1

    assert step_temporary_bytes(loss, jaxops.rmsprop(0.1), VECTOR, ids(8), has_aux=True) < MB


def test_a_weighted_bag_in_a_branch():
    def loss(table, ids):
        weights = table[ids][..., :1]
        return lax.cond(ids[0, 0] > 0, lambda: jnp.sum((table[ids] * weights).sum(1) ** 2), float)

    assert step_temporary_bytes(loss, jaxops.rmsprop(0.1), TABLE, ids(8, 4)) < MB
