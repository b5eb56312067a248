"""The surprises that the manual warns of are as it describes them."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType

import jaxops
from tests.helpers import (
    IS_ON_CPU,
    MB,
    assert_identical,
    make_mesh,
    run,
    spec,
    temporary_bytes,
    train_step,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_a_trust_ratio_uses_the_touched_rows():
    table, grads = jnp.ones(2000), jaxops.RowSparse(jnp.arange(4), jnp.ones(4), (2000,))
    lazy = run(jaxops.lazy(optax.lamb(0.1)), table, [grads])[0]
    dense = run(optax.lamb(0.1), table, [grads.to_dense()])[0]
    assert (1 - lazy[0], 1 - dense[0]) == pytest.approx((0.1, 2.24), abs=0.005)


# On a GPU, and from JAX 0.12.2 on, XLA orders this read before the write by itself.
@pytest.mark.memory
@pytest.mark.parametrize(
    ("place", "copies"),
    [("outside", IS_ON_CPU and jax.__version_info__ < (0, 12, 2)), ("aux", False), ("new", False)],
)
def test_a_metric_copies_the_table_only_if_it_reads_the_old_one_outside_the_loss(place, copies):
    def loss(table, ids):
        return table[ids].sum(), table[ids + 1].sum() if place == "aux" else None

    tx = jaxops.rmsprop(0.1)

    def step(old, state, ids):
        new, state, value = train_step(loss, tx, True, has_aux=True)(old, state, ids)
        metric = {"outside": old, "new": new}[place][ids + 1].sum() if place != "aux" else None
        return new, state, value, metric

    table = spec(10**6, 64)
    args = table, jax.eval_shape(tx.init, table), spec(256, dtype=jnp.int32)
    assert (temporary_bytes(step, *args, donate=(0, 1)) > MB) == copies


def test_a_skipped_step_advances_only_the_count():
    state = jaxops.rmsprop(0.1).init(1.0)
    update, new = jax.jit(lambda rate: jaxops.rmsprop(rate).update(1.0, state))(jnp.nan)
    assert (update, new.count) == (0, 1)
    assert_identical(new.ms, state.ms)


def test_index_checks_blame_padding_on_a_mesh():
    def add(ids):
        return jnp.zeros(4) + jaxops.RowSparse(ids, jnp.ones(2), (4,))

    with jax.set_mesh(make_mesh((4,), ("x",), (AxisType.Auto,))):
        error, _ = jax.jit(checkify.checkify(add, checkify.index_checks))(
            jnp.array([1, jaxops.PAD])
        )
    assert "out-of-bounds" in error.get()


def test_only_our_own_functions_skip_pad():
    table, ids = jnp.array([1.0, 2.0, 3.0]), jnp.array([jaxops.PAD])

    def read(lookup):
        return jaxops.value_and_sparse_grad(lambda t: lookup(t, ids).sum(), True)(table)[0]

    assert read(lambda t, ids: t[ids]) == 3
    assert jnp.isnan(read(jnp.take))
    assert read(jaxops.embedding_bag) == 0


def test_a_jit_between_gradient_and_update_rounds_a_16_bit_gradient_once_more():
    def loss(table):
        return (
            (table[jnp.zeros((1, 2), int)].astype(float) * jnp.full((1, 2, 1), 1 + 2**-9))
            .sum(1)
            .sum()
        )

    def gradient(boundary):
        rows = boundary(jaxops.sparse_grad(loss, True)(jnp.ones((2, 1), jnp.bfloat16)))
        return rows.astype(jnp.float32).to_dense()[0, 0]

    assert jax.jit(lambda: gradient(lambda x: x))() == 2 + 2**-8
    assert jax.jit(lambda: gradient(jax.jit(lambda x: x)))() == 2


def test_rows_that_tie_for_a_bags_max_share_its_gradient():
    grad_fn = jaxops.sparse_grad(lambda t: jaxops.embedding_bag(t, [0, 1, 2], combiner="max"), True)
    assert grad_fn(jnp.array([5.0, 5.0, 1.0])).to_dense().tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize(
    ("dtype", "expected"), [("float32", [256, 260, 512, 768]), ("bfloat16", [128, 132, 384, 640])]
)
def test_the_bytes_for_each_row(dtype, expected):
    def bytes_per_row(tx):
        run = jax.eval_shape(jaxops.Trainer(jnp.sum, tx, True).init, spec(1000, 64, dtype=dtype))
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(run)) // 1000

    sgd, *others = (jaxops.lazy(make(0.1)) for make in (optax.sgd, optax.adagrad, optax.adam))
    assert list(map(bytes_per_row, [sgd, jaxops.rowwise_adagrad(0.1), *others])) == expected


@pytest.mark.sweep
@pytest.mark.parametrize(
    "tx",
    [jaxops.exact(optax.adamw(0.1), True), jaxops.rmsprop(0.1, catch_up=True)],
    ids=["exact", "rmsprop"],
)
def test_growing_a_table_by_hand_gives_what_replace_gives(tx):
    def loss(table, ids):
        return jnp.sum((table[ids] - 2) ** 2)

    def with_old_rows(new, old):
        return new.at[: len(old)].set(old) if new.shape[:1] == (3000,) else old

    trainer = jaxops.Trainer(loss, tx, True)
    old, _ = trainer.step(trainer.init(jnp.ones((2000, 8))), jnp.array([3]))
    table, state = trainer.unwrap(old)
    grown = jnp.concatenate([table, jnp.zeros((1000, 8))])
    state = jax.tree.map(with_old_rows, fresh := tx.init(grown), state)
    state = state._replace(rings=fresh.rings) if hasattr(state, "rings") else state
    by_hand = jaxops.reset_rows(tx, grown, state, True, jnp.arange(2000, 3000), grown[2000:])
    assert_identical(by_hand, trainer.unwrap(trainer.replace(old, grown)))


def test_the_gradient_of_rows_that_are_cast_to_16_bits_is_summed_in_float32():
    def loss(table):
        return table.astype(jnp.bfloat16)[jnp.zeros(2000, int)].astype(jnp.float32).sum()

    assert jaxops.sparse_grad(loss, True)(jnp.ones(4)).to_dense()[0] == 2000
    assert not IS_ON_CPU or jax.grad(loss)(jnp.ones(4))[0] == 256
