"""Tables share a sort and their launches, and each gets the bits that it would get alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import jaxops
from tests.back_ends import BackEnds, assert_same, launches_of, needs_cuda, on_cuda
from tests.batches import ids_for
from tests.helpers import assert_close, make_mesh, normal, sweep

pytestmark = [needs_cuda, pytest.mark.usefixtures("standard_promotion")]

ADAMW = optax.adamw(0.1, eps=1e-3, weight_decay=0.5)
OPTIMIZERS = {
    "rowwise": jaxops.rowwise_adagrad(0.1, 0.1),
    "exact": jaxops.exact(ADAMW, True),
    "clipped": jaxops.lazy(optax.chain(optax.clip_by_global_norm(0.1), ADAMW)),
}
# For each table, its rows, its width and its number of bags of 2.
MODELS = {
    "short": [(50, 8, 20), (7, 8, 33), (9000, 8, 5), (50, 3, 20)],
    "long": [(50, 8, 300), (3000, 8, 90), (700, 8, 400), (20, 8, 9), (50, 3, 300)],
}


def loss_fn(tables, ids):
    pooled = (jaxops.embedding_bag(x, own) for x, own in zip(tables, ids, strict=True))
    return sum(jnp.sum(x * x) for x in pooled)


def step(name, state, ids):
    tables, state = jaxops.catch_up(*state, loss_fn, ids) if name == "exact" else state
    grads = jaxops.sparse_grad(loss_fn, True)(tables, ids)
    updates, state = OPTIMIZERS[name].update(grads, state, tables)
    return optax.apply_updates(tables, updates), state


def train(name, tables, batches):
    start = tables, OPTIMIZERS[name].init(tables)
    return jax.lax.scan(lambda state, ids: (step(name, state, ids), None), start, batches)[0]


def tables_for(sizes):
    return [normal(i, rows, width) / 10 for i, (rows, width, _) in enumerate(sizes)]


def draw_batches(data, sizes):
    return [data.draw(ids_for(rows, 3 * bags * 2)).reshape(3, bags, 2) for rows, _, bags in sizes]


@pytest.mark.parametrize("model", sweep(MODELS, always=["long"]))
@pytest.mark.parametrize("name", sweep(OPTIMIZERS, always=["rowwise"]))
def test_tables_of_any_sizes_train_as_in_plain_jax(name, model):
    back_ends = BackEnds(functools.partial(train, name))

    @given(st.data())
    @settings(max_examples=settings().max_examples // 6)
    def check(data):
        expected, *others = back_ends(tables_for(MODELS[model]), draw_batches(data, MODELS[model]))
        for actual in others:
            assert_close(actual, expected, rtol=1e-4, atol=1e-5)

    check()


@pytest.mark.sweep
@pytest.mark.parametrize("model", MODELS)
def test_a_tables_bits_do_not_depend_on_its_neighbours(model):
    tables, rng = tables_for(MODELS[model]), np.random.default_rng(0)
    batches = [
        rng.zipf(1.5, (3, bags, 2)).clip(0, rows).astype("i4") for rows, _, bags in MODELS[model]
    ]
    run = functools.partial(on_cuda, functools.partial(train, "rowwise"))
    alone = [run([table], [ids])[0][0] for table, ids in zip(tables, batches, strict=True)]
    assert_same(run(tables, batches)[0], alone)


def launches(name, sizes):
    tables = tables_for(sizes)
    args = (tables, OPTIMIZERS[name].init(tables)), [np.zeros((x, 2), "i4") for *_, x in sizes]
    return launches_of(functools.partial(step, name), *args)


@pytest.mark.parametrize("name", sweep(OPTIMIZERS, always=["rowwise"]))
def test_four_tables_of_one_width_take_the_launches_of_one(name):
    sizes = [(50, 8, 9000), (7, 8, 3), (90_000, 8, 100), (600, 8, 70)]
    assert launches(name, sizes) == launches(name, sizes[:1])


@pytest.mark.sweep
def test_tables_with_more_arrays_than_a_kernel_can_take_are_split_between_launches():
    sizes = [(5 + i, 2, 3) for i in range(130)]
    assert launches("rowwise", sizes).count("update") in (2, 3)
    args = "rowwise", tables_for(sizes), [np.full((2, 3, 2), i, "i4") for i in range(len(sizes))]
    assert_close(
        on_cuda(functools.partial(train, args[0]), *args[1:]),
        jax.jit(train, static_argnums=0)(*args),
    )


@pytest.mark.parametrize("name", sweep(OPTIMIZERS, always=[]))
def test_the_kernels_serve_each_device_inside_shard_map(name):
    sizes, rng = MODELS["short"][:3], np.random.default_rng(0)
    batches = [rng.integers(rows, size=(3, 2 * bags, 2), dtype="i4") for rows, _, bags in sizes]

    def on_each_device(tables, batches):
        return train(name, tables, batches)[0]

    mesh = make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(on_each_device, mesh=mesh, in_specs=(P(), P(None, "x")), out_specs=P())
    assert {"pool", "update"} <= set(launches_of(mapped, tables_for(sizes), batches))
    expected = jax.jit(on_each_device)(tables_for(sizes), batches)
    assert_close(on_cuda(mapped, tables_for(sizes), batches), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_ragged", sweep([False, True], always=[]))
def test_weighted_bags_of_a_stack(is_ragged):
    tx, ids = jaxops.lazy(ADAMW), np.random.default_rng(0).integers(40, size=(3, 30, 4), dtype="i4")

    def loss(params):
        rows = params["stack"][jnp.arange(3)[:, None, None], ids] * params["weights"][..., None]
        if is_ragged:
            return jnp.sum(jax.ops.segment_sum(rows.reshape(-1, 8), ids.ravel() % 11, 11) ** 2)
        return jnp.sum(rows.sum(2) ** 2)

    def whole(params):
        grads = jaxops.sparse_grad(loss, "stack", row_axes=2)(params)
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])

    params = {"stack": normal(0, 3, 40, 8), "weights": normal(1, *ids.shape)}
    expected, actual, *_ = BackEnds(whole)(params)
    assert_close(actual, expected, atol=1e-5)
    launches = launches_of(whole, params)
    assert (launches.count("pool"), launches.count("update")) == ((0, 2) if is_ragged else (1, 1))
