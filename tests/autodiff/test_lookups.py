"""Each way of reading rows equals jax.grad, lists the same rows, and copies no table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxops
from tests.helpers import MB, assert_close, listed, normal, spec, step_temporary_bytes, sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")


@jax.custom_vjp
def reverse_gradient(x):
    return x


reverse_gradient.defvjp(lambda x: (x, None), lambda _, g: (-3 * g,))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda x, dx: (straight_through(*x), dx[0]))


def scan_sum(f, xs, **options):
    return lax.scan(lambda total, x: (0.5 * total + f(x).sum(), None), 0.0, xs, **options)[0]


def walk(t, ids):
    def step(at, _):
        row = t[at]
        return jnp.argmax(row).astype(at.dtype), row

    return lax.scan(step, ids[0], length=3)[1]


def carried(t, ids):
    def step(carry, i):
        return (jax.jit(lambda t: t)(carry[0]), carry[1] + carry[0][i].sum()), None

    t, total = lax.scan(step, (t, 0.0), ids)[0]
    return total + t[0]


def gather_windows(t, ids, mode):
    numbers = lax.GatherDimensionNumbers((0, 2), (), (1, 0))
    return lax.gather(t, jnp.stack([ids % 4, ids], 1), numbers, (2, 2), mode=mode, fill_value=2)


READS = {
    "index": lambda t, ids: t[ids],
    "index_matrix": lambda t, ids: t[jnp.stack([ids, ids[::-1]])],
    "take": lambda t, ids: jnp.nan_to_num(jnp.take(t, ids, axis=0)),
    "take_wrap": lambda t, ids: jnp.take(t, ids, axis=0, mode="wrap"),
    "take_clip": lambda t, ids: jnp.take(t, ids, axis=0, mode="clip"),
    "fill": lambda t, ids: t.at[ids].get(mode="fill", fill_value=2, wrap_negative_indices=False),
    "narrow_ids": lambda t, ids: t[ids.astype(jnp.uint8)],
    "no_ids": lambda t, ids: t[ids[:0]].sum() + t[ids[:0], :2].sum() + t[1],
    "scalar_id": lambda t, ids: t[ids[0]],
    "static_id": lambda t, ids: t[2] * t[-1],
    "positions": lambda t, ids: t[:3] + t[1:8:3],
    "window": lambda t, ids: lax.dynamic_slice_in_dim(t, ids[0], 3),
    "vmapped_window": lambda t, ids: jax.vmap(lambda i: lax.dynamic_slice_in_dim(t, i, 2))(ids),
    "windows_clip": lambda t, ids: gather_windows(t, ids, "clip"),
    "windows_fill": lambda t, ids: gather_windows(t, ids, "fill"),
    "windows_promised": lambda t, ids: gather_windows(t, ids, "promise_in_bounds"),
    "part_of_rows": lambda t, ids: t[ids, 1:3],
    "elements": lambda t, ids: t[ids, ids % 5],
    "along_axis": lambda t, ids: jnp.take_along_axis(
        t, jnp.stack([ids[:8]] * t.shape[1], 1), 0, "clip"
    ),
    "bfloat16_compute": lambda t, ids: t.astype(jnp.bfloat16)[jnp.arange(3) + ids[0] % 5],
    "copied": lambda t, ids: jax.device_put(jnp.array(t))[ids],
    "scaled": lambda t, ids: (t * 2.0)[ids],
    "normalized": lambda t, ids: (t / jnp.linalg.norm(t, axis=1, keepdims=True))[ids],
    "some_columns": lambda t, ids: t[:, 1:3][ids],
    "some_rows": lambda t, ids: t[1:8][ids],
    "rows_in_parts": lambda t, ids: t.reshape(len(t), 2, -1)[ids],
    "as_a_stack": lambda t, ids: t[1:9].reshape(2, 4, -1)[ids % 2, ids],
    "after_frozen_rows": lambda t, ids: jnp.concatenate([lax.stop_gradient(t[:4]), t[4:]])[ids],
    "softplus": lambda t, ids: jax.nn.softplus(t)[ids],
    "vmap": lambda t, ids: jax.vmap(lambda i: t[i])(ids),
    "nested_jit": lambda t, ids: jax.jit(lambda t: jax.jit(lambda i: t[i])(ids))(
        jax.jit(jnp.copy)(t)
    ),
    "scan": lambda t, ids: scan_sum(lambda i: t[i], ids, reverse=True, unroll=2),
    "nested_scan": lambda t, ids: scan_sum(
        lambda i: scan_sum(lambda j: t[i] * t[j], ids[:2]), ids[:2]
    ),
    "carried_table": carried,
    "fori_loop": lambda t, ids: lax.fori_loop(0, 3, lambda k, c: c + t[ids[k]].sum(), 0.0),
    "cond": lambda t, ids: lax.cond(ids[0] > 3, lambda: t[ids].sum(), lambda: t[0].sum()),
    "switch": lambda t, ids: lax.switch(
        ids[1] % 3, [lambda: t[1], lambda: t[ids[0]], lambda: 2 * t[4]]
    ),
    "cond_returns_table": lambda t, ids: lax.cond(ids[0] > 3, *[jax.jit(lambda t: t)] * 2, t)[ids],
    "remat": lambda t, ids: jax.checkpoint(lambda t: jnp.sin(t[ids]))(t),
    "remat_returns_table": lambda t, ids: jax.checkpoint(lambda t: (t, t[1]))(t)[0][ids],
    "ids_from_rows": walk,
    "custom_vjp": lambda t, ids: reverse_gradient(t[ids]),
    "custom_jvp": lambda t, ids: straight_through(t[ids]),
    "stopped_rows": lambda t, ids: t[0] * lax.stop_gradient(t[ids]) + lax.stop_gradient(t)[5],
    "stopped_dense_use": lambda t, ids: t[ids] / lax.stop_gradient(jnp.max(t)),
    "rounded_rows": lambda t, ids: t[0] * jnp.sign(t[ids]),
    "dense_use_picks_ids": lambda t, ids: t[jnp.argmax(t @ t[ids[0]])],
    "stopped_while": lambda t, ids: (
        t[1]
        * lax.while_loop(
            lambda c: c < 3, lambda c: c + 1 + lax.stop_gradient(t)[ids[0], 0] ** 2, 0.0
        )
    ),
    "metric_in_the_carry": lambda t, ids: lax.scan(
        lambda c, i: ((c[0] + t[i].sum(), c[1] + t.max()), None), (0.0, 0.0), ids
    )[0][0],
}
TABLE = normal(0, 9, 4)
IDS = [[3, 5, 3], [8, 0, 7], [-1, 9, 2], [40, -10, 4]]


def loss_of(read):
    def loss(table, ids):
        rows = read(table, ids).astype(float)
        return jnp.sum(jnp.sin(rows + 0.1 * jnp.arange(rows.size).reshape(rows.shape) + 0.2))

    return loss


def assert_equals_jax_grad(loss, table, id_lists):
    ours, theirs = (
        jax.jit(jaxops.value_and_sparse_grad(loss, True)),
        jax.jit(jax.value_and_grad(loss)),
    )
    for ids in map(np.array, id_lists):
        (value, rows), (expected_value, expected) = ours(table, ids), theirs(table, ids)
        assert_close((value, rows), (expected_value, expected), atol=1e-5)
        assert listed(rows) == set(np.nonzero(expected)[0].tolist())


@pytest.mark.parametrize(
    "name",
    sweep(
        READS,
        always=[
            "index",
            "take",
            "take_clip",
            "fill",
            "window",
            "part_of_rows",
            "normalized",
            "vmap",
            "scan",
        ],
    ),
)
def test_values_and_rows_equal_jax_grad(name):
    assert_equals_jax_grad(loss_of(READS[name]), TABLE, IDS)


@pytest.mark.parametrize("shape", [(9,), (9, 2, 3), (1, 4)])
@pytest.mark.parametrize("name", sweep(["index", "take", "scan"], always=["index"]))
def test_tables_of_other_shapes(name, shape):
    assert_equals_jax_grad(loss_of(READS[name]), normal(1, *shape), IDS)


def test_complex_tables():
    loss = loss_of(lambda t, ids: jnp.abs(t[ids] * (1 + 2j)))
    assert_equals_jax_grad(loss, TABLE + 1j * normal(1, 9, 4), IDS[:1])


@pytest.mark.usefixtures("x64")
@pytest.mark.sweep
def test_float64_tables_with_int64_ids():
    for name in ("index", "take", "scan", "elements"):
        assert_equals_jax_grad(loss_of(READS[name]), TABLE.astype(float), IDS)


def test_lookups_in_a_scan_are_summed():
    def loss(t):
        return lax.scan(lambda c, i: (c + t[i], None), 0.0, jnp.array([3, 5, 3]))[0]

    assert jaxops.sparse_grad(loss, True)(jnp.ones(6)).to_dense().tolist() == [0, 0, 0, 2, 0, 1]


WRAPPERS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda t, ids: scan_sum(lambda k: f(t, ids + k), jnp.arange(2)),
    "cond": lambda f: lambda t, ids: lax.cond(ids[2] > 3, lambda: f(t, ids).sum(), lambda: t[6, 0]),
    "vmap": lambda f: lambda t, ids: jax.vmap(f, (None, 0))(t, jnp.stack([ids, ids[::-1]])),
    "stopped": lambda f: lambda t, ids: lax.stop_gradient(f(t, ids).sum()) + t[ids],
    "twice": lambda f: lambda t, ids: f(t, ids).sum() + jnp.sin(f(t, ids - 2)).sum(),
    "squashed": lambda f: lambda t, ids: f(jnp.tanh(t), ids),
    "row_weights": lambda f: lambda t, ids: f(t * jnp.arange(1.0, 10)[:, None] / 5, ids),
    "dense_too": lambda f: lambda t, ids: f(t, ids).sum() + t.mean(),
    "custom_around": lambda f: lambda t, ids: f(reverse_gradient(t), ids),
}


BRANCHES = {"cond", "switch", "cond_returns_table"}


def has_dense_use(name, wrappers):
    """Whether a use that must be refused is live. The wrappers go from the inside out."""
    has_branch, is_dense = name in BRANCHES, False
    for wrapper in wrappers:
        # vmap turns a branch on a mapped value into a select between whole tables.
        is_dense |= wrapper in ("dense_too", "custom_around") or (wrapper == "vmap" and has_branch)
        has_branch |= wrapper == "cond"
        if wrapper == "stopped":
            has_branch = is_dense = False
    return is_dense


@settings(max_examples=settings().max_examples * 2 // 3)
@given(
    st.sampled_from([name for name in READS if name != "bfloat16_compute"]),
    st.lists(st.sampled_from(list(WRAPPERS)), min_size=1, max_size=3),
    st.lists(st.integers(-11, 11), min_size=3, max_size=3),
)
def test_random_compositions_are_equal_or_refused(name, wrappers, ids):
    read = READS[name]
    for wrapper in wrappers:
        read = WRAPPERS[wrapper](read)
    refusal = None
    try:
        assert_equals_jax_grad(loss_of(read), TABLE, [ids])
    except ValueError as error:
        refusal = str(error)
    if refusal:
        assert "is used densely" in refusal
        assert has_dense_use(name, wrappers)


BIG = spec(10**6, 64)
TX = jaxops.rmsprop(0.1, momentum=0.9)
# The model itself computes a float32 score for every row.
OWN_BYTES = {"dense_use_picks_ids": 4 * 10**6}


@pytest.mark.memory
@pytest.mark.parametrize("name", sweep(READS, always=["index", "take", "scan", "bfloat16_compute"]))
def test_the_donated_step_copies_no_table(name):
    used = step_temporary_bytes(loss_of(READS[name]), TX, BIG, spec(256, dtype="int32"))
    assert used < OWN_BYTES.get(name, 0) + 2 * MB


@pytest.mark.memory
@pytest.mark.parametrize("tx", [TX, jaxops.lazy(jaxops.rmsprop(0.1))], ids=["rmsprop", "lazy"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda p, i: (jnp.sum(p[0][i] * p[1][i + 1]), None),
        lambda p, i: (jnp.sum(p[0][i[0]] * p[1][i[1]]), None),
        lambda p, i: (p[0][i].sum(), (p[0][i + 1], p[1][i])),
        lambda p, i: (p[0][i].sum(), (p[0][i[0] + 1], p[0][:4], p[0][7, 0] > 0)),
        lambda p, i: (p[0][i].sum(), p[0].max()),
    ],
    ids=["two_tables", "two_rows", "aux_rows", "aux_slices", "aux_metric"],
)
def test_reads_that_do_not_feed_the_write_copy_no_table(loss, tx):
    assert step_temporary_bytes(loss, tx, [BIG, BIG], spec(256, dtype="i4"), has_aux=True) < 2 * MB
