"""What the manual promises about the edges of jaxops, against plain JAX or optax."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxops
from tests.helpers import (
    MB,
    assert_close,
    assert_identical,
    run,
    spec,
    temporary_bytes,
    train_step,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_a_trust_ratio_uses_the_touched_rows():
    table, grads = jnp.ones(2000), jaxops.RowSparse(jnp.arange(4), jnp.ones(4), (2000,))
    lazy = run(jaxops.lazy(optax.lamb(0.1)), table, [grads])[0]
    assert_close(lazy[:4], run(optax.lamb(0.1), table[:4], [grads.values])[0])


@pytest.mark.memory
@pytest.mark.parametrize("place", ["aux", "new"])
def test_a_metric_in_aux_or_of_the_new_table_copies_nothing(place):
    def loss(table, ids):
        return table[ids].sum(), table[ids + 1].sum() if place == "aux" else None

    tx = jaxops.rmsprop(0.1)

    def step(old, state, ids):
        new, state, value = train_step(loss, tx, True, has_aux=True)(old, state, ids)
        return new, state, value, new[ids + 1].sum() if place == "new" else None

    table = spec(10**6, 64)
    args = table, jax.eval_shape(tx.init, table), spec(256, dtype=jnp.int32)
    assert temporary_bytes(step, *args, donate=(0, 1)) < MB


def test_a_skipped_step_advances_only_the_count():
    state = jaxops.rmsprop(0.1).init(1.0)
    update, new = jax.jit(lambda rate: jaxops.rmsprop(rate).update(1.0, state))(jnp.nan)
    assert (update, new.count) == (0, 1)
    assert_identical(new.ms, state.ms)


def test_our_own_functions_skip_pad_and_plain_indexing_gives_what_jax_gives():
    table, ids = jnp.array([1.0, 2.0, 3.0]), jnp.array([jaxops.PAD])

    def read(lookup):
        return jaxops.value_and_sparse_grad(lambda t: lookup(t, ids).sum(), True)(table)[0]

    for lookup in (lambda t, ids: t[ids], jnp.take):
        assert_close(read(lookup), lookup(table, ids).sum(), equal_nan=True)
    assert read(jaxops.embedding_bag) == 0


def test_a_16_bit_tables_gradient_stays_float32_within_one_jit():
    def loss(table):
        return (
            (table[jnp.zeros((1, 2), int)].astype(float) * jnp.full((1, 2, 1), 1 + 2**-9))
            .sum(1)
            .sum()
        )

    @jax.jit
    def gradient(table):
        return jaxops.sparse_grad(loss, True)(table).astype(jnp.float32).to_dense()

    assert gradient(jnp.ones((2, 1), jnp.bfloat16))[0, 0] == 2 + 2**-8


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
