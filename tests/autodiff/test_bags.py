"""Pooled lookups in plain JAX equal jax.grad, and make no row for each id."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from tests import strategies
from tests.back_ends import kernels_in, needs_kernels
from tests.helpers import (
    assert_close,
    compiled,
    listed,
    make_mesh,
    normal,
    run,
    spec,
    sweep,
    train_step,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")


def embed(t, ids, **options):
    return nn.Embed(*t.shape, **options).apply({"params": {"embedding": t}}, ids)


def fill(t, ids):
    return t.at[ids].get(mode="fill", fill_value=2)


def segments(ids):
    return jnp.arange(ids.size) % (len(ids) + 1) - 1


POOLED = {
    "sum": lambda t, i, w: t[i].sum(1),
    "mean": lambda t, i, w: t[i].mean(1),
    "first_axis": lambda t, i, w: t[i.T].sum(0),
    "two_axes": lambda t, i, w: t[i.reshape(2, -1, i.shape[1])].sum((0, 2)),
    "keepdims": lambda t, i, w: t[i].sum(1, keepdims=True),
    "weights": lambda t, i, w: (t[i] * w[..., None]).sum(1),
    "weights_first": lambda t, i, w: (w[..., None] * t[i] / 3).mean(1),
    "shared_weights": lambda t, i, w: (t[i] * w[0, :, None]).sum(1),
    "mask": lambda t, i, w: (t[i] * (i > 0)[..., None]).sum(1),
    "where": lambda t, i, w: jnp.where((i > 0)[..., None], t[i], 0).sum(1),
    "where_else": lambda t, i, w: jnp.where((i > 0)[..., None], w[..., None], t[i]).sum(1),
    "sum_where": lambda t, i, w: t[i].sum(1, where=(i > 0)[..., None]),
    "einsum": lambda t, i, w: jnp.einsum("bld,bl->bd", t[i], w),
    "einsum_swapped": lambda t, i, w: jnp.einsum("lb,bld->bd", w.T, t[i]),
    "matmul": lambda t, i, w: w[:, None] @ t[i],
    "segments": lambda t, i, w: jax.ops.segment_sum(t[i.ravel()], segments(i), len(i)),
    "weighted_segments": lambda t, i, w: jax.ops.segment_sum(
        t[i.ravel()] * w.reshape(-1, 1), segments(i), len(i), mode="clip"
    ),
    "reshaped": lambda t, i, w: t[i.ravel()].reshape(*i.shape, -1).sum(1),
    "fill": lambda t, i, w: (fill(t, i) * w[..., None]).sum(1),
    "clip": lambda t, i, w: jnp.take(t, i, 0, mode="clip").sum(1),
    "embed": lambda t, i, w: embed(t, i % len(t)).mean(1),
    "take_weights": lambda t, i, w: (jnp.take(t, i % len(t), 0) * w[..., None]).sum(1),
    "weights_then_mask": lambda t, i, w: (t[i] * w[..., None]).sum(1, where=(i > 0)[..., None]),
    "offsets": lambda t, i, w: jaxops.embedding_bag(
        t, i.ravel(), w.ravel(), offsets=[1, 4, i.size]
    ),
    "vmap": lambda t, i, w: jax.vmap(lambda i, w: w @ t[i])(i, w),
    "shared_table": lambda t, i, w: t[i].sum(1) * (t[i[::-1]] * w[..., None]).sum(1) + t[i[:, 0]],
    "scan": lambda t, i, w: lax.map(lambda i: t[i].sum(1), i.reshape(2, -1, i.shape[1])),
    "cond": lambda t, i, w: lax.cond(i[0, 0] > 3, lambda: t[i].sum(1), lambda: t[i // 2].mean(1)),
    "remat": lambda t, i, w: jax.checkpoint(lambda t: (t[i] * w[..., None]).sum(1))(t),
    "embedding_bag": lambda t, i, w: jaxops.embedding_bag(t, i, w),
}
EXPANDED = {
    "also_unpooled": lambda t, i, w: (lambda x: x.sum(1) + x[:, 0] ** 2)(t[i]),
    "over_columns": lambda t, i, w: t[i].sum(2),
    "weights_by_column": lambda t, i, w: (t[i] * jnp.arange(t.shape[1])).sum(1),
    "squared": lambda t, i, w: (lambda x: x * x)(t[i]).sum(1),
    "divides": lambda t, i, w: (w[..., None] / (t[i] + 9)).sum(1),
    "max": lambda t, i, w: t[i].max(1),
    "attention": lambda t, i, w: jnp.einsum("bld,hl->bhd", t[i], w),
    "stopped": lambda t, i, w: lax.stop_gradient(t)[i].sum(1) * t[0],
    "stopped_bag": lambda t, i, w: jaxops.embedding_bag(lax.stop_gradient(t), i, w) * t[0],
}
FORMS = POOLED | EXPANDED
TABLES = (True, False)


def loss_of(form):
    def loss(params, ids):
        pooled = form(params[0], ids, params[1]).astype(float)
        return jnp.sin(pooled + jnp.arange(pooled.size).reshape(pooled.shape)).sum()

    return loss


@functools.cache
def both_gradients(name):
    loss = loss_of(FORMS[name])
    makers = functools.partial(jaxops.value_and_sparse_grad, tables=TABLES), jax.value_and_grad
    return jax.jit(lambda *args: [make(loss)(*args) for make in makers])


@pytest.mark.parametrize(
    "name",
    sweep(
        FORMS,
        always=[
            "mean",
            "weights",
            "where",
            "einsum",
            "weighted_segments",
            "fill",
            "take_weights",
            "embedding_bag",
        ],
    ),
)
@settings(max_examples=settings().max_examples // 2)
@given(
    ids=arrays(np.int32, (4, 3), elements=st.sampled_from([*range(-2, 11), jaxops.PAD])),
    weights=strategies.exact_values((4, 3)),
)
def test_values_and_gradients_equal_jax_grad(name, ids, weights):
    ours, theirs = both_gradients(name)((normal(0, 9, 4), weights), ids)
    assert_close(ours, theirs, atol=2e-5)


@pytest.mark.parametrize("name", ["sum", "mask", "where", "segments", "fill"])
def test_pooling_does_not_change_which_rows_are_listed(name):
    def as_is(t, i, w):
        return FORMS[name](t.astype(jnp.float16).astype(float), i, w)  # No bag has such a cast.

    params, ids = (normal(0, 9, 4), normal(1, 2, 3)), jnp.array([[0, 5, -1], [9, 2, jaxops.PAD]])
    pooled, plain = (
        jax.jit(jaxops.sparse_grad(loss_of(x), TABLES))(params, ids)[0]
        for x in (FORMS[name], as_is)
    )
    assert pooled.indices.tolist() == plain.indices.tolist()


@pytest.mark.parametrize("name", ["where", "mask", "sum"])
def test_a_nan_row_reaches_the_loss_when_it_does_in_jax(name):
    params = normal(0, 9, 4).at[0].set(np.nan), jnp.ones((4, 3))
    ours, theirs = both_gradients(name)(params, np.arange(12, dtype=np.int32).reshape(4, 3) % 9)
    assert_close(ours, theirs, atol=2e-5, equal_nan=True)
    assert np.isnan(ours[0]) == (name != "where")


OPTIMIZERS = {
    "rowwise": jaxops.rowwise_adagrad(0.1),
    "lazy": jaxops.lazy(optax.adagrad(0.1)),
    "rmsprop": jaxops.rmsprop(0.1, momentum=0.9),
    "clipped": jaxops.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))),
    "chain": optax.chain(jaxops.lazy(optax.clip(1.0)), jaxops.rmsprop(0.1)),
    "partition": optax.partition(
        {"t": jaxops.rowwise_adagrad(0.1), "w": optax.adamw(0.1)}, ("t", "w")
    ),
    "rounding": jaxops.stochastic_rounding(jaxops.rowwise_adagrad(0.1)),
    "accumulated": jaxops.accumulate_gradients(
        jaxops.rmsprop(0.1), 1, tables=TABLES, capacity=8192
    ),
}


@pytest.mark.parametrize("name", sweep(OPTIMIZERS, always=["rowwise", "lazy"]))
def test_an_optimizer_gives_the_same_with_bags_as_with_their_expansion(name):
    tx, loss = OPTIMIZERS[name], loss_of(POOLED["shared_table"])
    params, ids = (normal(0, 9, 4), normal(1, 4, 3)), jnp.arange(12).reshape(4, 3) % 7
    expanded = jax.jit(jaxops.sparse_grad(loss, TABLES))(params, ids)
    result = jax.jit(train_step(loss, tx, TABLES))(params, tx.init(params), ids)
    assert_close(result[:2], run(tx, params, [expanded]), atol=1e-5)


def compiled_step(form, tx, dtype="float32"):
    params = spec(10**5, 64, dtype=dtype), spec(100, 50)
    step = jax.jit(train_step(loss_of(form), tx, TABLES), donate_argnums=(0, 1))
    return compiled(step.lower(params, jax.eval_shape(tx.init, params), spec(100, 50, dtype="i4")))


@pytest.mark.memory
@needs_kernels
@pytest.mark.parametrize("name", sweep(POOLED, always=["mean", "where", "einsum", "segments"]))
def test_no_row_is_made_for_each_id(name):
    # The update has room for one, of which only the distinct rows are written.
    num_ids = 5000 * {"shared_table": 2.02, "cond": 2}.get(name, 1)
    step = compiled_step(POOLED[name], OPTIMIZERS["rowwise"])
    assert "pool" in kernels_in(step)
    assert step.memory_analysis().temp_size_in_bytes < 1.25 * num_ids * 64 * 4
    assert not any(x in step.as_text() for x in ("f32[100,50,64]", "jaxops_merge"))


def num_merges(step):
    """The compiled calls that look for distinct ids: `group`, or an update of an unmerged batch."""
    second_setting = r'settings = dense<(?:\[\d+, |"0x\w{17})(\d)'  # A long list is in hex.
    is_merged = re.findall(f"jaxops_update_rows.*{second_setting}", step.as_text())
    assert len(is_merged) == kernels_in(step).count("update_rows") > 0
    return kernels_in(step).count("group") + is_merged.count("0")


@needs_kernels
@pytest.mark.parametrize("name", sweep(OPTIMIZERS, always=["rowwise", "clipped"]))
def test_a_step_merges_its_ids_once_and_again_for_a_global_norm(name):
    step = compiled_step(
        POOLED["sum"], OPTIMIZERS[name], "bfloat16" if name == "rounding" else "float32"
    )
    assert num_merges(step) == (2 if name == "clipped" else 1)


WEIGHTED = {
    "plain": lambda t, i, w: (t[i] * w[..., None]).sum(1),
    "embedding_bag": jaxops.embedding_bag,
}
LOOPS = {
    "cond": lambda f, i: lax.cond(i[0, 0] > 3, lambda: f(i), lambda: 2 * f(i // 2)),
    "scan": lambda f, i: lax.map(f, jnp.stack([i, i // 2])).sum(0),
}


@pytest.mark.memory
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("bag", sweep(WEIGHTED, always=["plain"]))
def test_learned_weights_in_control_flow_are_right_and_copy_no_table(bag, loop):
    def form(table, ids, weights):
        return LOOPS[loop](lambda ids: WEIGHTED[bag](table, ids, weights), ids)

    args = (normal(0, 9, 4), normal(1, 4, 3)), jnp.arange(12).reshape(4, 3) % 7
    expected = jax.jit(jax.grad(loss_of(form)))(*args)
    assert_close(jax.jit(jaxops.sparse_grad(loss_of(form), TABLES))(*args), expected, atol=1e-5)
    step = compiled_step(form, OPTIMIZERS["rowwise"])
    assert step.memory_analysis().temp_size_in_bytes < 10**5 * 64 * 4 / 2


def test_a_16_bit_table_is_pooled_in_float32():
    def loss(table):
        return embed(table, jnp.ones((1, 600), int), dtype=jnp.float32).sum(1).sum()

    value, rows = jaxops.value_and_sparse_grad(loss, True)(jnp.ones((3, 1), jnp.bfloat16))
    assert (value, rows.dtype, rows.to_dense()[1, 0]) == (600, jnp.bfloat16, 600)
    assert listed(rows) == {1}


@pytest.mark.parametrize("name", sweep(["weights", "embedding_bag"], always=["weights"]))
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Manual], ids=str)
def test_on_a_mesh(name, kind):
    def loss(table, ids, weights):
        return jnp.sin(POOLED[name](table, ids, weights)).sum()

    args = normal(0, 8, 4), jnp.arange(24).reshape(8, 3) % 7, normal(1, 8, 3)
    expected, fun = jax.grad(loss)(*args), jaxops.sparse_grad(loss, True)
    with jax.set_mesh(make_mesh((4,), ("x",), (AxisType.Auto,))):
        if kind == AxisType.Manual:
            fun = jax.shard_map(fun, in_specs=(P(), P("x"), P("x")), out_specs=P())
        assert_close(jax.jit(fun)(*jax.device_put(args, P("x"))), expected)
