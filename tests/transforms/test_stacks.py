"""Whatever takes a RowSparse treats a stacked table as it treats the same table flattened."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import PAD, RowSparse
from tests.helpers import assert_close, assert_identical, make_mesh, normal, run, sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")

STACK = normal(0, 4, 8, 3)
BATCHES = [[9, 31, 9, PAD], [0, 9, 17, 4], [31, 8, 7, 8]]


def gradients(shape, dtype=jnp.float32):
    row_axes = len(shape) - 1
    return [
        RowSparse(ids, normal(i, 4, 3).astype(dtype), shape, row_axes=row_axes)
        for i, ids in enumerate(BATCHES)
    ]


def accumulated(row_axes):
    options = {"tables": True, "capacity": 8, "reduction": "mean", "row_axes": row_axes}
    return jaxops.accumulate_gradients(jaxops.rmsprop(0.1), 2, **options)


OPTIMIZERS = {
    "rmsprop": lambda _: jaxops.rmsprop(0.1, momentum=0.9, centered=True),
    "catch_up": lambda row_axes: jaxops.rmsprop(0.1, catch_up=True, row_axes=row_axes),
    "rowwise": lambda _: jaxops.rowwise_adagrad(0.1, weight_decay=0.1, max_norm=1.0),
    "adamw": lambda _: jaxops.lazy(optax.adamw(0.1)),
    "clipped": lambda _: jaxops.lazy(
        optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1, 0.9))
    ),
    "lamb": lambda _: jaxops.lazy(optax.lamb(0.1)),
    "lazy_rowwise": lambda _: jaxops.lazy(jaxops.rowwise_adagrad(0.1)),
    "rounding": lambda _: jaxops.stochastic_rounding(jaxops.lazy(optax.adam(0.1))),
    "accumulated": accumulated,
}


@pytest.mark.parametrize("name", sweep(OPTIMIZERS, always=["rowwise", "adamw"]))
def test_an_optimizer_gives_what_it_gives_the_flat_table(name):
    table = STACK.astype(jnp.bfloat16 if name == "rounding" else jnp.float32)
    flat, _ = run(OPTIMIZERS[name](1), table.reshape(32, 3), gradients((32, 3), table.dtype))
    stacked, _ = run(OPTIMIZERS[name](2), table, gradients(table.shape, table.dtype))
    assert_close(stacked.reshape(32, 3), flat)
    assert jnp.any(stacked != table)


SPLITS = {"fields": P("x"), "rows": P(None, "x")}
ON_A_MESH = [f"{name} / {split}" for name, split in zip(OPTIMIZERS, itertools.cycle(SPLITS))]


@pytest.mark.parametrize("setup", sweep(ON_A_MESH, [x for x in ON_A_MESH if "clipped" in x]))
def test_a_sharded_stack_stays_where_it_is(setup):
    name, split = setup.split(" / ")
    tx, grads = OPTIMIZERS[name](2), gradients(STACK.shape)
    expected, _ = run(tx, STACK, grads)
    with jax.set_mesh(make_mesh((4,), ("x",))):
        table = jax.device_put(STACK, SPLITS[split])
        actual = jax.jit(lambda table: run(tx, table, grads)[0])(table)
    assert_close(actual, expected)
    assert actual.sharding.is_equivalent_to(table.sharding, 3)


def test_the_array_itself():
    rows, flat = gradients(STACK.shape)[0], gradients((32, 3))[0]
    dense = flat.to_dense().reshape(STACK.shape)
    for same in (
        rows,
        rows.coalesce(),
        pickle.loads(pickle.dumps(rows)),
        jax.jit(jax.tree.map, static_argnums=0)(lambda x: x, rows),
    ):
        assert same.row_axes == 2
        assert_close(same, dense)
    assert "row_axes=2" in repr(rows)
    assert_close(STACK.astype(jnp.float16) + rows, STACK + dense, atol=1e-2)
    assert_close(jaxops.global_norm(rows), jnp.linalg.norm(dense))
    assert_close(jaxops.accumulate_n([rows, STACK, rows]), STACK + 2 * dense)
    assert_close(jaxops.accumulate_map(lambda x: x * rows, jnp.arange(3.0)), 3 * dense)
    total = jax.vmap(lambda x: jaxops.psum(x * rows, "i").to_dense(), axis_name="i")(jnp.ones(2))
    assert_close(total[0], 2 * dense)


def test_the_ops():
    rows, flat = gradients(STACK.shape)[0], gradients((32, 3))[0]
    args = [STACK, jnp.ones_like(STACK), jnp.zeros_like(STACK)]
    expected = jaxops.apply_rms_prop(*(x.reshape(32, 3) for x in args), 0.1, 0.9, 0.5, 0.0, flat)
    actual = jaxops.apply_rms_prop(*args, 0.1, 0.9, 0.5, 0.0, rows)
    assert_identical([x.reshape(32, 3) for x in actual], list(expected))

    state = jaxops.sparse_conditional_accumulator(STACK.shape, capacity=4, row_axes=2)
    apply = jax.jit(jaxops.sparse_accumulator_apply_gradient)
    state = apply(state, 0, rows.indices, rows.values, np.array(STACK.shape))
    state = apply(state, 0, np.array([32]), np.ones((1, 3), np.float32))
    assert (state.num_accumulated, state.refused.bad_index) == (1, 1)
    assert_close(jaxops.accumulator_take_gradient(state, 1).gradient, rows)


def along(work):
    return jaxops.lazy(optax.stateless_with_tree_map(lambda g, _: work(g)))


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (jaxops.rmsprop(0.1, catch_up=True), "give rmsprop the same row_axes"),
        (accumulated(1), "give both the same row_axes"),
        (along(lambda g: g / jnp.abs(g).max((1, 2), keepdims=True)), "tells the row axes"),
        (along(lambda g: g - g.sum(0)), "tells the row axes"),
        (along(lambda g: jnp.cumsum(g, 1)), "lazy cannot run"),
        (along(lambda g: g * jnp.arange(g.shape[1])[:, None]), "lazy cannot run"),
        (along(lambda g: g / g.shape[1]), "uses the number of rows"),
        (along(lambda g: g * jnp.arange(8.0)[:, None]), "lazy cannot run"),
    ],
)
def test_what_would_treat_a_stack_otherwise_is_refused(tx, message):
    with pytest.raises(ValueError, match=message):
        run(tx, STACK, gradients(STACK.shape))


def test_a_rule_that_goes_by_rank_sees_the_tables():
    decay = optax.add_decayed_weights(1.0, lambda p: jax.tree.map(lambda x: x.ndim == 2, p))
    table, _ = run(
        jaxops.lazy(decay), jnp.ones((2, 2)), [RowSparse([3], [0.0], (2, 2), row_axes=2)]
    )
    assert table.tolist() == [[1, 1], [1, 2]]


def test_bad_stacks_are_named():
    with pytest.raises(ValueError, match=r"in \[0, 32\) or be PAD"):
        RowSparse([32], jnp.ones((1, 3)), STACK.shape, row_axes=2)
    with pytest.raises(ValueError, match="must be known when row_axes is 2"):
        RowSparse([0], [1.0], (None, 3), row_axes=2)
    with pytest.raises(ValueError, match="int32 ids reach only"):
        RowSparse([0], [1.0], (2**16, 2**15), row_axes=2)
    with pytest.raises(ValueError, match="differ in row_axes"):
        gradients(STACK.shape)[0] + RowSparse([0], STACK[:1], STACK.shape)
    with pytest.raises(ValueError, match="one more axis"):
        run(jaxops.rowwise_adagrad(0.1), STACK[0], [RowSparse([0], [1.0], (8, 3), row_axes=2)])
