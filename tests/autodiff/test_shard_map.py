"""A lookup inside the model's own shard_map gets the gradient that jax.grad gives it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from tests.helpers import assert_close, is_sparse, listed, make_mesh, normal, sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROWS, WIDTH = 4000, 4
PARAMS = {"table": normal(0, ROWS, WIDTH), "w": normal(1, WIDTH)}
IDS = np.random.default_rng(0).choice([0, 7, 999, 1000, 2500, ROWS - 1], (3, 8, 3)).astype("i4")


def own_rows(shard, ids, axis="x"):
    own = ids - lax.axis_index(axis) * len(shard)
    return shard.at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def by_rows(shard, ids):
    rows = own_rows(shard, lax.all_gather(ids, "x", tiled=True))
    return lax.psum_scatter(rows.sum(1), "x", tiled=True)


def by_columns(shard, ids):
    rows = shard[lax.all_gather(ids, "x", tiled=True)].sum(1)
    return lax.all_to_all(rows, "x", 0, 1, tiled=True)


def by_both(shard, ids):
    rows = own_rows(shard, lax.all_gather(ids, "x", tiled=True), "y")[:, 0]
    return lax.all_to_all(lax.psum(rows, "y"), "x", 0, 1, tiled=True)


def in_a_loop(table, ids):
    return lax.map(lambda x: table[x], ids.T).sum(0)


# Each body, and how it takes the table. It takes the ids split over "x", and gives rows so.
BODIES = {
    "not split": (lambda table, ids: table[ids].sum(1), P()),
    "by rows": (by_rows, P("x")),
    "by columns": (by_columns, P(None, "x")),
    "by both": (by_both, P("y", "x")),
    "other ids in each column": (lambda x, ids: jnp.tile(x[ids[:, 0]], 2), P(None, "x")),
    "in a loop": (in_a_loop, P()),
}


def loss_for(name, before=lambda table: table, **options):
    body, spec = BODIES[name]

    def loss(params, ids):
        mapped = jax.shard_map(body, in_specs=(spec, P("x")), out_specs=P("x"), **options)
        return jnp.sum(jnp.sin(mapped(before(params["table"]), ids) * params["w"]))

    return loss


def on_a_mesh(kind):
    return jax.set_mesh(make_mesh((2, 2), ("x", "y"), (AxisType[kind],) * 2))


def placed(name):
    params = jax.device_put(PARAMS, {"table": BODIES[name][1], "w": P()})
    return params, jax.device_put(list(IDS), P("x"))


def assert_gives_what_jax_gives(name, kind, loss, tolerance=1e-5):
    with on_a_mesh(kind):
        params, (ids, *_) = placed(name)
        ours = jax.jit(jaxops.value_and_sparse_grad(loss, "table"))(params, ids)
        expected = jax.device_get(jax.jit(jax.value_and_grad(loss))(params, ids))
        assert is_sparse(ours[1]["table"])
        assert listed(ours[1]["table"]) <= set(IDS[0].ravel())
        assert_close(ours, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kind", sweep(["Auto", "Explicit"], always=["Explicit"]))
@pytest.mark.parametrize("name", sweep(BODIES, always=["by both"]))
def test_the_gradient_is_sparse_however_the_table_is_split(name, kind):
    assert_gives_what_jax_gives(name, kind, loss_for(name))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["not split", "by rows", "by columns"])
@pytest.mark.parametrize("options", [{"check_vma": False}, {"axis_names": {"x"}}], ids=str)
def test_types_may_be_unchecked_and_some_axes_left_to_the_compiler(name, options):
    assert_gives_what_jax_gives(name, "Auto", loss_for(name, **options))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "before",
    [
        lambda x: lax.with_sharding_constraint(x, P("x")).astype("float16").astype("float32"),
        lax.stop_gradient,
    ],
    ids=["placed and cast", "frozen"],
)
def test_the_table_may_first_be_cast_or_frozen(before):
    # JAX sums a repeated id's gradients in float16, and we in float32.
    assert_gives_what_jax_gives("by rows", "Auto", loss_for("by rows", before), 2**-8)


@pytest.mark.sweep
def test_the_shard_map_may_be_inside_loops_and_branches():
    def loss(params, ids):
        term = functools.partial(jax.checkpoint(loss_for("by columns")), params, ids)
        return lax.map(lambda k: lax.cond(k > 0, term, lambda: 0.0), jnp.arange(3)).sum()

    assert_gives_what_jax_gives("by columns", "Explicit", loss)


@pytest.mark.parametrize(
    "setup",
    sweep(
        ["by rows; Auto", "by rows; Explicit; kept", "by columns; Explicit", "not split; Auto"],
        always=[],
    ),
)
def test_a_trainer_gives_the_dense_run(setup):
    name, kind, *kept = setup.split("; ")
    loss, tx = loss_for(name), optax.adamw(0.1, weight_decay=0.5)

    @jax.jit
    def dense_step(params, state, ids):
        updates, state = tx.update(jax.grad(loss)(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    trainer = jaxops.Trainer(loss, tx, "table", keep_sharded=bool(kept))
    with on_a_mesh(kind):
        params, data = placed(name)
        run, state = trainer.init(params), tx.init(params)
        for ids in data:
            ids = ids // 2 + run.count
            (run, _), (params, state) = trainer.step(run, ids), dense_step(params, state, ids)
        assert_close(trainer.unwrap(run), (params, state), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("before", "inside", "match"),
    [
        (jnp.asarray, jnp.sum, "densely by reduce_sum, inside the shard_map at test_shard_map.py"),
        (jnp.tanh, lambda x: x[3].sum(), "do any work on its rows inside"),
    ],
)
def test_a_dense_use_is_refused_with_its_cause(before, inside, match):
    def loss(table):
        return jax.shard_map(inside, in_specs=P(), out_specs=P())(before(table))

    with on_a_mesh("Auto"), pytest.raises(ValueError, match=match):
        jaxops.sparse_grad(loss, True)(PARAMS["table"])
