"""The optimizer's kernel writes the table too, and whatever else is done with the update holds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxops
from tests.back_ends import BackEnds, assert_same, kernels_in, needs_kernels
from tests.batches import ids_for
from tests.helpers import (
    KERNELS_RUN,
    MB,
    assert_close,
    compiled,
    normal,
    spec,
    sweep,
    temporary_bytes,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")

OPTIMIZERS = {
    "adamw": jaxops.lazy(optax.adamw(0.1, eps=1e-4)),
    "sgd": jaxops.lazy(optax.sgd(0.1)),
    "clipped": jaxops.lazy(
        optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.1, eps=1e-4))
    ),
    "rmsprop": jaxops.rmsprop(0.1, momentum=0.5),
    "rowwise": jaxops.rowwise_adagrad(0.1),
    "rowwise with decay": jaxops.rowwise_adagrad(0.1, weight_decay=0.1),
}

ROUNDED = {
    name: jaxops.stochastic_rounding(tx)
    for name, tx in {
        **{x: OPTIMIZERS[x] for x in ("rowwise", "rowwise with decay", "adamw", "clipped")},
        "exact": jaxops.exact(optax.adam(0.1, eps=1e-4), tables=True),
        "no arithmetic": jaxops.lazy(optax.identity()),
        "scaled": optax.chain(OPTIMIZERS["rowwise"], jaxops.lazy(optax.scale(0.5))),
    }.items()
}


USES = {
    "applied": lambda table, update: table + update,
    "read too": lambda table, update: (table + update, update.indices, update.values),
    "only its ids read too": lambda table, update: (table + update, update.indices),
    "scaled": lambda table, update: table + 0.5 * update,
    "subtracted": lambda table, update: table - update,
    "applied twice": lambda table, update: table + update + update,
    "dropped": lambda table, update: table,
    "given another table": lambda table, update: 2 * table + update,
    "with the old table kept": lambda table, update: (table + update, table[:3]),
    "given other values": lambda table, update: (
        table + jaxops.RowSparse(update.indices, -update.values, update.shape)
    ),
    "zeroed": lambda table, update: table + jax.tree.map(jnp.zeros_like, update),
    "rounded": lambda table, update: table + update.astype(jnp.bfloat16),
    "in a branch": lambda table, update: lax.cond(
        table[0, 0] > 0, lambda: table + update, lambda: table
    ),
}


def step(tx, use, table, state, ids, rows):
    update, state = tx.update(jaxops.RowSparse(ids, rows, table.shape), state, table)
    return use(table, update), state


@functools.cache
def with_and_without_the_hint(optimizer, use):
    """A jit between the update and its use drops every hint."""
    tx, use = OPTIMIZERS[optimizer], USES[use]
    hinted = BackEnds(functools.partial(step, tx, use))
    return hinted, BackEnds(functools.partial(step, tx, jax.jit(use)))


def check(optimizer, use, ids):
    table, rows = normal(0, 6000, 8), normal(1, len(ids), 8)
    args = table, OPTIMIZERS[optimizer].init(table), ids, rows
    actual, expected = (x(*args) for x in with_and_without_the_hint(optimizer, use))
    assert_close(actual, expected, atol=1e-6)
    if KERNELS_RUN:
        assert_same(actual[-1], expected[-1])


@pytest.mark.parametrize("use", sweep(USES, always=["read too", "given another table"]))
def test_every_use_of_the_update_gives_the_same_bits_as_without_the_hint(use):
    check("rowwise", use, np.random.default_rng(0).integers(6000, size=4200, dtype=np.int32))


@pytest.mark.parametrize("optimizer", sweep(OPTIMIZERS, always=["adamw"]))
@given(st.data())
@settings(max_examples=settings().max_examples // 6)
def test_so_does_every_optimizer(optimizer, data):
    check(optimizer, "applied", data.draw(ids_for(6000, 4200)))


ROUNDED_KINDS = [
    *(f"{x}, applied, bfloat16, 8" for x in ROUNDED),
    *(f"rowwise, {x}, bfloat16, 8" for x in ("read too", "scaled", "dropped", "applied twice")),
    *(f"{x}, applied, float16, {n}" for x, n in [("adamw", 1), ("rowwise", 3), ("adamw", 70)]),
]


@pytest.mark.parametrize("kind", sweep(ROUNDED_KINDS, always=["rowwise, applied, bfloat16, 8"]))
def test_rounding_in_the_optimizers_kernel_picks_the_neighbours_that_two_visits_do(kind):
    optimizer, use, dtype, width = kind.split(", ")
    tx, use, width = ROUNDED[optimizer], USES[use], int(width)
    hinted, plain = (BackEnds(functools.partial(step, tx, x)) for x in (use, jax.jit(use)))

    @given(ids_for(6000, 4200), st.integers(0, 1000))
    @settings(max_examples=settings().max_examples // 6)
    def check(ids, count):
        table, rows = normal(count, 6000, width), normal(1, len(ids), width)
        table, rows = table.astype(dtype), rows.astype(dtype)
        args = table, tx.init(table)._replace(count=jnp.int32(count)), ids, rows
        assert_same(hinted(*args), plain(*args))

    check()


def test_one_array_given_as_two_params_is_rounded_with_the_key_of_each():
    tx, table = ROUNDED["rowwise"], normal(0, 50, 8).astype(jnp.bfloat16)
    grad = jaxops.RowSparse(np.arange(30), normal(1, 30, 8).astype(jnp.bfloat16), table.shape)

    def whole(apply, table, grad):
        tables = [table, table]
        return apply(tables, tx.update([grad, grad], tx.init(tables), tables)[0])

    hinted, plain = (
        jax.jit(functools.partial(whole, x))(table, grad)
        for x in (optax.apply_updates, jax.jit(optax.apply_updates))
    )
    assert_same(hinted, plain)
    assert (hinted[0] != hinted[1]).any()


def types(tx, dtype="float32"):
    table = spec(10**6, 64, dtype=dtype)
    rows = spec(256, 64, dtype=dtype)
    return table, jax.eval_shape(tx.init, table), spec(256, dtype="int32"), rows


@pytest.mark.memory
@needs_kernels
@pytest.mark.parametrize("optimizer", [x for x in OPTIMIZERS if x != "clipped"])
def test_an_update_that_is_only_applied_is_never_made(optimizer):
    tx = OPTIMIZERS[optimizer]
    whole = jax.jit(functools.partial(step, tx, optax.apply_updates), donate_argnums=(0, 1))
    program = compiled(whole.lower(*types(tx)))
    assert kernels_in(program) == ["update_rows"]
    assert program.memory_analysis().temp_size_in_bytes < 256 * 64 * 4


@needs_kernels
@pytest.mark.parametrize("optimizer", ["rowwise", "adamw"])
def test_nor_is_one_that_is_rounded_first(optimizer):
    tx = ROUNDED[optimizer]
    whole = jax.jit(functools.partial(step, tx, optax.apply_updates), donate_argnums=(0, 1))
    assert kernels_in(whole.lower(*types(tx, "bfloat16")).compile()) == ["update_rows"]


@pytest.mark.memory
@pytest.mark.parametrize("loop", ["none", "scan", "while_loop"])
@pytest.mark.parametrize("use", ["applied", "scaled", "dropped"])
def test_a_sum_that_is_not_taken_costs_no_copy(use, loop):
    tx = OPTIMIZERS["adamw"]

    def steps(table, state, ids, rows):
        count = {"none": None, "scan": 3, "while_loop": ids[0]}[loop]

        def body(_, run):
            return step(tx, USES[use], *run, ids, rows)

        return (
            body(0, (table, state))
            if count is None
            else lax.fori_loop(0, count, body, (table, state))
        )

    assert temporary_bytes(steps, *types(tx), donate=(0, 1)) < MB


@pytest.mark.parametrize(
    "params",
    [None, {"a": 1, "b": 2}, "text", jnp.ones(3), jnp.ones((50, 2), int), np.ones((50, 2))],
)
def test_params_that_the_optimizer_does_not_need_may_be_anything(params):
    tx, table = OPTIMIZERS["rmsprop"], normal(0, 50, 2)
    grads = jaxops.RowSparse([1, 7], normal(1, 2, 2), table.shape)
    expected = table + tx.update(grads, tx.init(table))[0]

    @jax.jit
    def whole(table, grads):
        traced = params + 0 if isinstance(params, jax.Array) else params
        return table + tx.update(grads, tx.init(table), traced)[0]

    assert_close(whole(table, grads), expected)


def test_tables_of_one_type_do_not_take_each_others_sums():
    tx, tables = OPTIMIZERS["rmsprop"], [normal(0, 50, 2), normal(1, 50, 2)]
    grads = [jaxops.RowSparse([1, 7], normal(i, 2, 2), (50, 2)) for i in (2, 3)]

    def whole(tables, grads):
        return optax.apply_updates(tables, tx.update(grads, tx.init(tables), tables[::-1])[0])

    assert_close(jax.jit(whole)(tables, grads), whole(tables, grads))
