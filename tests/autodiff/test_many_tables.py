"""Many tables are pooled together, and their gradients are read where the model leaves them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from jaxops.sparse.row_sparse import batch_of
from tests.back_ends import BackEnds, launches_of, needs_cuda
from tests.batches import ids_for
from tests.helpers import assert_close, densify, normal

pytestmark = pytest.mark.usefixtures("standard_promotion")

BAGS, WIDTH = 6, 4
# For each table, its rows and the length of its bags.
SIZES = [(30, 3), (5, 1), (70, 25), (9, 2)]
TABLES = [normal(i, rows, WIDTH) for i, (rows, _) in enumerate(SIZES)]


def beside(x, width):
    return jnp.concatenate([jnp.ones((BAGS, width)), *x], 1)


# How a model joins the tables' rows, and whether their gradients are then rows of one array.
JOINS = {
    "side by side": (lambda x: jnp.concatenate(x, 1), True),
    "in another order": (lambda x: beside([x[2], x[0], x[3], x[1]], 2 * WIDTH), True),
    "stacked": (lambda x: jnp.stack(x, 1), True),
    "end to end": (lambda x: jnp.concatenate([y[None] for y in x]), True),
    "in pairs": (lambda x: jnp.stack([jnp.hstack(x[:2]), jnp.hstack(x[2:])], 1), True),
    "in bfloat16": (lambda x: jnp.concatenate([y.astype(jnp.bfloat16) for y in x], 1), True),
    "beside an odd width": (lambda x: beside(x, 3), False),
    "interleaved": (lambda x: jnp.stack(x, 2), False),
    "transposed": (lambda x: jnp.concatenate([y.T for y in x]), False),
    "scaled": (lambda x: jnp.concatenate([2 * y for y in x], 1), False),
}


def loss_for(join):
    def loss_fn(tables, ids):
        pooled = [
            tables[0][ids[0]].sum(1),
            tables[1][ids[1][:, 0]],
            jaxops.embedding_bag(tables[2], ids[2]),
            jaxops.embedding_bag(
                tables[3], ids[3].ravel(), offsets=jnp.int32([0, 0, 1, 5, 6, 9, 12])
            ),
        ]
        joined = join(pooled).astype(jnp.float32)
        return jnp.sum(joined * (jnp.arange(joined.size).reshape(joined.shape) % 11 - 5))

    return loss_fn


@pytest.mark.sweep
@pytest.mark.parametrize("name", JOINS)
def test_a_step_is_jax_grads_however_the_rows_are_joined(name):
    loss_fn, tx = loss_for(JOINS[name][0]), jaxops.lazy(optax.sgd(0.5))

    def step(tables, ids):
        grads = jaxops.sparse_grad(loss_fn, True)(tables, ids)
        assert all((batch_of(x).source is not None) == JOINS[name][1] for x in grads)
        return optax.apply_updates(tables, tx.update(grads, tx.init(tables), tables)[0]), densify(
            grads
        )

    back_ends, dense = BackEnds(step), jax.jit(jax.grad(loss_fn))

    @given(st.data())
    @settings(max_examples=settings().max_examples // 6)
    def check(data):
        ids = [data.draw(ids_for(rows, BAGS * n)).reshape(BAGS, n) for rows, n in SIZES]
        grads = dense(TABLES, ids)
        for actual in back_ends(TABLES, ids):
            assert_close(actual, ([x - y / 2 for x, y in zip(TABLES, grads, strict=True)], grads))

    check()


@needs_cuda
def test_a_bag_whose_ids_come_from_others_is_pooled_after_them_and_prints_keep_their_order():
    seen, ids = [], np.arange(BAGS * 2, dtype=np.int32).reshape(BAGS, 2)

    def loss_fn(tables):
        first = tables[0][ids].sum(1)
        jax.debug.callback(lambda _: seen.append("first"), first, ordered=True)
        chosen = tables[2][jnp.argsort(first)].sum(1)
        jax.debug.callback(lambda: seen.append("second"), ordered=True)
        return jnp.sum(first * chosen * tables[1][ids % 5].sum(1) * tables[3][ids % 9].sum(1))

    ours = jaxops.value_and_sparse_grad(loss_fn, True)
    actual = jax.jit(ours)(TABLES)
    jax.effects_barrier()
    assert seen == ["first", "second"]
    assert_close(actual, jax.value_and_grad(loss_fn)(TABLES), atol=1e-5)
    assert launches_of(ours, TABLES) == ["pool", "pool"]


def test_a_penalty_on_a_slope_reaches_tables_that_were_pooled_together():
    ids = np.arange(BAGS * 2, dtype=np.int32).reshape(BAGS, 2) % 5

    def penalty(grad, tables):
        def inner(params):
            pooled = [x[ids].sum(1) for x in params["tables"]]
            return jnp.sum(jnp.tanh(jnp.concatenate(pooled, 1) @ params["layer"]))

        return jnp.sum(
            grad(inner)({"tables": tables, "layer": normal(0, 4 * WIDTH) / 9})["layer"] ** 2
        )

    ours = jaxops.sparse_grad(lambda x: penalty(lambda f: jaxops.sparse_grad(f, "tables"), x), True)
    assert_close(
        jax.jit(ours)(TABLES), jax.grad(lambda x: penalty(jax.grad, x))(TABLES), 1e-4, 1e-4
    )


def test_gradients_that_are_summed_over_a_mapped_axis_keep_each_ones_own_rows():
    ids, tx = np.arange(3 * BAGS, dtype=np.int32).reshape(3, BAGS) % 5, jaxops.lazy(optax.sgd(1.0))

    def loss_fn(tables, ids):
        return jnp.sum(jnp.concatenate([x[ids] for x in tables], 1) ** 2)

    def step(ids):
        grads = jaxops.psum(jaxops.sparse_grad(loss_fn, True)(TABLES, ids), "i")
        return optax.apply_updates(TABLES, tx.update(grads, tx.init(TABLES), TABLES)[0])

    # All the mapped copies get one sum, so the update is not mapped, and runs on a kernel.
    actual = jax.jit(jax.vmap(jax.jit(step), out_axes=None, axis_name="i"))(ids)
    grads = jax.grad(loss_fn)(TABLES, ids.ravel())
    assert_close(actual, [x - y for x, y in zip(TABLES, grads, strict=True)], atol=1e-5)
