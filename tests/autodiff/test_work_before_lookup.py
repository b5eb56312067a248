"""Row-wise work on a table is done on the rows that are looked up, and on no others."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxops
from tests.helpers import (
    MB,
    assert_close,
    listed,
    make_mesh,
    normal,
    spec,
    step_temporary_bytes,
    sweep,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")


@jax.custom_jvp
def doubled_slope(x):
    return jnp.sin(x)


doubled_slope.defjvp(lambda x, dx: (doubled_slope(*x), 2 * dx[0] * jnp.cos(x[0])))


def is_new(t):
    return (jnp.arange(len(t)) >= 3)[:, None]


def in_a_scan(t, w):
    scaled = t * w[0]
    return lambda ids: lax.scan(lambda c, i: (c, jnp.sin(scaled)[i]), None, ids)[1]


# Each gives the array to index, from the table and a square matrix of other params.
WORK = {
    "scaled": lambda t, w: t * jnp.sqrt(t.shape[1]),
    "learned_scale": lambda t, w: t * w[0] + w[1, 0],
    "broadcast_by_hand": lambda t, w: t * jnp.broadcast_to(w[0], t.shape),
    "complex_modulus": lambda t, w: jnp.abs(t.astype(jnp.complex64) + 1j),
    "unit_norm": lambda t, w: t / jnp.linalg.norm(t, axis=-1, keepdims=True),
    "stopped_norm": lambda t, w: t / lax.stop_gradient(jnp.linalg.norm(t, axis=-1))[:, None],
    "einsum_norm": lambda t, w: t * lax.rsqrt(jnp.einsum("nd,nd->n", t, t))[:, None],
    "layer_norm": lambda t, w: jax.nn.standardize(t) * w[0] + w[1],
    "softmax": lambda t, w: jax.nn.softmax(t * w[0]),
    "log_softmax": lambda t, w: jax.nn.log_softmax(t),
    "relu": lambda t, w: jax.nn.relu(t) + 0.1 * t,
    "softplus": lambda t, w: jax.nn.softplus(t * w[0]),
    "gelu": lambda t, w: jax.nn.gelu(t),
    "own_derivative": lambda t, w: doubled_slope(t),
    "straight_through": lambda t, w: t + lax.stop_gradient(jnp.round(t) - t),
    "row_mask": lambda t, w: jnp.where(is_new(t), t, lax.stop_gradient(t)),
    "columns": lambda t, w: t[:, 1:3],
    "every_other_column": lambda t, w: t[:, ::2] * t[:, 1::2],
    "one_column": lambda t, w: t[:, 2],
    "picked_columns": lambda t, w: t[:, np.array([3, 0, 3])],
    "moving_columns": lambda t, w: lax.dynamic_slice_in_dim(t, jnp.argmax(w[0]), 2, 1),
    "halves": lambda t, w: jnp.subtract(*jnp.split(t, 2, axis=1)),
    "more_columns": lambda t, w: jnp.concatenate([t, t**2, jnp.ones((len(t), 1))], 1),
    "stacked_columns": lambda t, w: jnp.stack([t, 2 * t], -1),
    "heads": lambda t, w: t.reshape(len(t), 2, -1).swapaxes(1, 2),
    "cumulative": lambda t, w: jnp.cumsum(jnp.sort(t)[:, ::-1], 1),
    "projected": lambda t, w: t @ w,
    "first_rows": lambda t, w: t[:-2],
    "padded": lambda t, w: jnp.pad(t, ((0, 2), (1, 0)), constant_values=w[0, 0]),
    "jitted": lambda t, w: jax.jit(lambda t, w: t * w[0])(t, w),
    "rematerialized": lambda t, w: jax.checkpoint(lambda t, w: t * jnp.sin(w[0]))(t, w),
    "mapped_over_rows": lambda t, w: jax.vmap(lambda row: row / jnp.linalg.norm(row))(t),
}
COMMON = ["learned_scale", "unit_norm", "softplus", "row_mask", "first_rows", "rematerialized"]
PARAMS = normal(0, 9, 4), normal(1, 4, 4)
TABLES = True, False


def loss_of(work):
    def loss(params, ids):
        rows = work(*params)[ids]
        return jnp.sum(jnp.sin(rows + 0.1 * jnp.arange(rows.size).reshape(rows.shape)))

    return loss


def gradient(loss, params, *args, tables=TABLES, **options):
    """The sparse gradient, after a check against jax.grad."""
    ours = jax.jit(jaxops.value_and_sparse_grad(loss, tables, **options))(params, *args)
    assert_close(ours, jax.jit(jax.value_and_grad(loss))(params, *args), atol=1e-5)
    return ours[1]


@pytest.mark.parametrize("name", sweep(WORK, always=COMMON))
def test_it_equals_jax_grad_and_lists_the_rows_looked_up(name):
    rows, _ = gradient(loss_of(WORK[name]), PARAMS, np.array([5, 1, 40, 5]))
    assert rows.indices.tolist() == [5, 1, jaxops.PAD, 5]


@pytest.mark.memory
@pytest.mark.parametrize("name", sweep(WORK, always=COMMON[:4]))
def test_it_makes_nothing_of_the_tables_size(name):
    params, ids = (spec(10**6, 32), spec(32, 32)), spec(256, dtype="i4")
    tx = jaxops.lazy(optax.adam(0.1))
    assert step_temporary_bytes(loss_of(WORK[name]), tx, params, ids, TABLES) < 2 * MB


def test_a_table_that_has_been_worked_on_goes_into_a_scan():
    gradient(lambda p, ids: in_a_scan(*p)(ids).sum(), PARAMS, np.array([5, 1]))


@pytest.mark.parametrize(
    ("cut", "rows"),
    [
        (lambda t: t[2:], [3, 6]),
        (lambda t: t[::2], [2, 8]),
        (lambda t: t[2:][1:], [4, 7]),
        (lambda t: lax.dynamic_slice_in_dim(t, jnp.int32(7), 6), [4, 7]),
        (lambda t: jnp.split(t, [3])[1], [4, 7]),
        (lambda t: jnp.pad(t, ((2, 0), (0, 0))), [2]),
    ],
)
def test_a_slice_of_rows_moves_the_ids(cut, rows):
    assert listed(gradient(loss_of(lambda t, w: cut(t)), PARAMS, np.array([1, 4]))[0]) == set(rows)


def test_a_slice_that_is_used_whole_is_read_once():
    def loss(params, ids):
        positions = params[0][:3]
        outer = lax.scan(lambda c, _: (c + jnp.sum(positions * params[1][0]), None), 0.0, length=5)
        return outer[0] + jnp.sin(positions).sum() + params[0][4:][ids].sum()

    assert gradient(loss, PARAMS, np.array([3]))[0].indices.tolist() == [0, 1, 2, 7]


def test_a_metric_over_a_slice_lists_no_rows():
    def loss(table):
        return table[:8][np.array([3, 5])].sum(), table[:8].max()

    rows, metric = jaxops.sparse_grad(loss, True, has_aux=True)(PARAMS[0])
    assert (rows.indices.tolist(), metric) == ([3, 5], PARAMS[0][:8].max())


def new_tokens(params, frozen, ids):
    return jnp.sin(jnp.concatenate([frozen.astype(jnp.float32), *params])[ids]).sum()


def test_joined_tables_each_list_their_own_rows():
    params = normal(0, 3, 4), normal(1, 2, 4)
    args = normal(2, 5, 4), np.array([0, 6, 4, 9, 5, -1])
    assert list(map(listed, gradient(new_tokens, params, *args, tables=True))) == [{0, 1}, {1}]
    assert listed(gradient(new_tokens, params, *args)[0]) == {0, 1}


@pytest.mark.memory
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_frozen_rows_beside_a_table_are_not_copied(dtype):
    batch = spec(10**6, 64, dtype=dtype), spec(256, dtype="i4")
    loss, tx = (lambda p, batch: new_tokens(p, *batch)), jaxops.rmsprop(0.1)
    assert step_temporary_bytes(loss, tx, [spec(100, 64)], batch) < MB


def test_two_tables_that_are_combined_before_the_lookup_are_both_sparse():
    loss = loss_of(lambda mean, scale: mean + jnp.exp(scale)[:, None] * normal(5, 9, 4))
    grads = gradient(loss, (PARAMS[0], normal(2, 9)), np.array([5, 1]), tables=True)
    assert list(map(listed, grads)) == [{1, 5}] * 2


@jax.custom_jvp
def mixing_rule(x):
    return x


mixing_rule.defjvp(lambda x, dx: (x[0], dx[0] - dx[0].mean(0)))


@jax.custom_jvp
def shifting_rule(x):
    return x


shifting_rule.defjvp(lambda x, dx: (x[0], jnp.roll(dx[0], 1, 0)))


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda t, w: t - t.mean(0), "reduce_sum"),
        (lambda t, w: jnp.cumsum(t, 0), "cumsum"),
        (lambda t, w: jnp.sort(t, 0), "sort"),
        (lambda t, w: jax.nn.softmax(t, 0), ""),
        (lambda t, w: t.reshape(-1, 3), "reshape"),
        (lambda t, w: t @ (t.T @ t), "transpose"),
        (lambda t, w: jnp.ones((9, 9)) @ t, "dot_general"),
        (lambda t, w: 2 * t / jnp.abs(2 * t).max(), r"mul at test_work.*goes into reduce_max"),
        (lambda t, w: mixing_rule(t), ".*outside the custom_jvp function"),
        (lambda t, w: shifting_rule(t), ".*outside the custom_jvp function"),
    ],
)
def test_work_that_mixes_rows_is_refused(work, message):
    with pytest.raises(ValueError, match=rf"params\[0\] is used densely by {message}"):
        jaxops.sparse_grad(loss_of(work), TABLES)(PARAMS, np.array([1]))


def test_it_has_a_second_derivative():
    loss, ids = loss_of(lambda t, w: jax.nn.softplus(t * w[0])), np.array([5, 1])

    def ours(params):
        return jnp.sum(jaxops.sparse_grad(loss, TABLES)(params, ids)[0].to_dense() ** 2)

    expected = jax.jit(jax.grad(lambda p: jnp.sum(jax.grad(loss)(p, ids)[0] ** 2)))(PARAMS)
    assert_close(jax.jit(jax.grad(ours))(PARAMS), expected, atol=1e-5)


@pytest.mark.parametrize("name", sweep(COMMON, always=["learned_scale"]))
@pytest.mark.parametrize("kind", ["explicit", "manual"])
def test_it_works_on_a_mesh(name, kind):
    def loss(params, ids):
        split = {"out_sharding": P("x")} if jax.typeof(ids).sharding.mesh.explicit_axes else {}
        return jnp.sin(WORK[name](*params).at[ids].get(**split)).sum()

    params, ids = (normal(0, 8, 4), PARAMS[1]), jnp.array([5, 1, 2, 5])
    grad_fn, expected = jaxops.sparse_grad(loss, TABLES), jax.grad(loss)(params, ids)
    with jax.set_mesh(make_mesh((2,), ("x",))):
        args = jax.device_put(
            (params, ids), ((P("x" if kind == "explicit" else None), P()), P("x"))
        )
        if kind == "manual":
            grad_fn = jax.shard_map(grad_fn, out_specs=P())
        assert_close(jax.jit(grad_fn)(*args), expected, atol=1e-5)


def test_branches_that_do_the_same_work_may_return_it():
    squash = jax.jit(lambda table: jnp.tanh(table))

    def loss(table, ids):
        whole, scale = lax.cond(
            ids[0] > 0, lambda: (squash(table), 1.0), lambda: (squash(table), 2.0)
        )
        return scale * whole[ids].sum()

    args = normal(0, 9, 2), jnp.array([0, 4])
    assert_close(jaxops.sparse_grad(loss, True)(*args), jax.grad(loss)(*args))
