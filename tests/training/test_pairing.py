"""A feature's rows reach only the tables that are reset for new keys, and padding gives zeros."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.experimental import sparse
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import PAD, RawIds, Trainer, as_keys
from tests.helpers import MB, assert_close, make_mesh, normal, spec, sweep, temporary_bytes
from tests.training.dense import ADAMW
from tests.training.test_raw_ids import small, zeros

pytestmark = pytest.mark.usefixtures("standard_promotion")


def carried(table, rows):
    """The rows reach the lookup only in the loop's second turn."""

    def turn(held, _):
        return rows, table[held]

    return lax.scan(turn, jnp.zeros_like(rows), length=2)[1][1]


def in_while(table, rows):
    table = lax.stop_gradient(table)
    start = 0, jnp.zeros((len(rows), table.shape[1]))
    return lax.while_loop(lambda x: x[0] < 1, lambda x: (1, table[rows]), start)[1]


@jax.custom_jvp
def in_custom_jvp(table, rows):
    return table[rows]


in_custom_jvp.defjvp(lambda x, tangents: (x[0][x[1]], tangents[0][x[1]]))

LOOKUPS = {
    "indexing": lambda table, rows: table[rows],
    "masked and cast": lambda table, rows: table.astype("float16")[jnp.where(rows == PAD, 0, rows)],
    "take": lambda table, rows: jnp.take(table, jnp.concatenate([rows[1:], rows[:1]]), axis=0),
    "clamped": lambda table, rows: table[jnp.clip(rows, 0, len(table) - 1).astype(jnp.uint32)],
    "stacked": lambda table, rows: table[jnp.stack([rows, rows]).T],
    "split": lambda table, rows: table[jnp.split(rows, 2)[1]],
    "reduced": lambda table, rows: table[rows.max(keepdims=True)],
    "one row": lambda table, rows: table[rows[0]],
    "vmap": lambda table, rows: jax.vmap(lambda row: table[row])(rows),
    "a bag": lambda table, rows: jaxops.embedding_bag(table, rows[None]),
    "a view": lambda table, rows: (table * 2)[rows],
    "a projection": lambda table, rows: (table @ jnp.ones((8, 3)))[rows],
    "more rows": lambda table, rows: jnp.concatenate([table, jnp.zeros((1, 8))])[rows],
    "flattened": lambda table, rows: table[:, :1].ravel()[rows],
    "also used densely": lambda table, rows: table[rows] / table.sum(),
    "a full softmax": lambda table, rows: optax.softmax_cross_entropy_with_integer_labels(
        jnp.ones((2, 8)) @ table.T, rows
    ),
    "mapped over its rows": lambda table, rows: lax.map(jnp.tanh, table)[rows],
    "its columns": lambda table, rows: table.T[jnp.arange(2), rows],
    "masked by a product": lambda table, rows: table[rows * (rows != PAD)],
    "one-hot": lambda table, rows: jax.nn.one_hot(rows, len(table)) @ table,
    "one-hot labels": lambda table, rows: optax.softmax_cross_entropy(
        jnp.ones((2, 8)) @ table.T, rows[:, None] == jnp.arange(len(table))
    ),
    "a sparse matrix": lambda table, rows: (
        sparse.BCOO((jnp.ones(2), jnp.stack([jnp.arange(2), rows], 1)), shape=(2, len(table)))
        @ table
    ),
    "shuffled": lambda table, rows: table[jax.random.permutation(jax.random.key(0), rows)],
    "in a loop": lambda table, rows: lax.map(lambda row: table[row], rows),
    "in a branch": lambda table, rows: lax.cond(
        rows[0] > 0, lambda: table[rows], lambda: table[:2]
    ),
    "carried": carried,
    "in a while loop": in_while,
    "in a custom_jvp": in_custom_jvp,
}


@pytest.mark.parametrize("tables", sweep([True, "a"], always=[True]))
@pytest.mark.parametrize("name", sweep(LOOKUPS, always=["indexing", "one-hot", "in a loop"]))
def test_a_table_that_the_rows_index_cannot_be_left_out(name, tables):
    def loss(params, user):
        return params["a"][user].sum() + LOOKUPS[name](params["b"], user).sum()

    trainer = Trainer(loss, ADAMW, tables, raw_ids=RawIds("user", "a"))
    run, keys = jax.eval_shape(trainer.init, zeros()), as_keys([1, 2])
    for method in (trainer.step, lambda run, user: trainer.evaluate(run, loss, user=user)):
        with pytest.raises(ValueError, match=r"kwargs\['user'\] are looked up in params\['b'\]"):
            jax.eval_shape(method, run, user=keys)


def test_keys_cannot_be_left_out_of_the_features_but_a_random_key_can():
    def loss(params, user, friend, rng):
        return params["a"][user].sum() + params["b"][friend].sum() + jax.random.normal(rng)

    trainer, keys = small(loss=loss), as_keys([1, 2])
    run, others = jax.eval_shape(trainer.init, zeros()), {"user": keys, "rng": keys[0]}
    jax.eval_shape(trainer.step, run, friend=np.int32(keys), **others)
    with pytest.raises(ValueError, match=r"kwargs\['friend'\] seems to hold keys"):
        jax.eval_shape(trainer.step, run, friend=keys, **others)


JOINS = {
    "stacked": lambda *x: [jnp.stack(x)[i] for i in (0, 1)],
    "columns": lambda *x: [jnp.stack(x, 1)[:, None].reshape(-1, 2)[..., i] for i in (0, -1)],
    "transposed": lambda *x: list(jnp.stack(x, 1).T),
    "taken": lambda *x: [jnp.take(jnp.stack(x, 1), i, axis=1) for i in (0, 1)],
    "split": lambda *x: jnp.split(jnp.concatenate(x), 2),
    "sliced": lambda *x: [jnp.concatenate(x)[1:][part] for part in (slice(1), slice(1, 3))],
    "in a loop": lambda *x: lax.map(lambda pair: (pair[0], pair[1]), jnp.stack(x, 1)),
}


@pytest.mark.parametrize("name", JOINS)
def test_features_may_be_joined_and_then_taken_apart_but_not_mixed_up(name):
    def loss(params, user, item, order):
        parts = zip(order, JOINS[name](user, item), strict=True)
        return sum(params[table][rows].sum() for table, rows in parts)

    trainer = Trainer(
        loss, optax.sgd(1.0), True, raw_ids=[RawIds("user", "a"), RawIds("item", "b")]
    )
    run, keys = jax.eval_shape(trainer.init, zeros()), as_keys([1, 2])
    assert jax.eval_shape(lambda x: trainer.step(x, user=keys, item=keys, order="ab"), run)
    with pytest.raises(ValueError, match=r"\['item'\] are looked up in params\['a'\]"):
        jax.eval_shape(lambda x: trainer.step(x, user=keys, item=keys, order="aa"), run)


OTHER_PARAMS = {
    "a square projection": lambda a, b, rows: (a @ b.T @ b @ b.T).sum(1)[rows],
    "a column by another index": lambda a, b, rows: a[rows, jnp.argmax(b[:2], 1)],
    "a one-hot product": lambda a, b, rows: jax.nn.one_hot(rows, len(a)) @ a @ b.T,
    "in-batch labels": lambda a, b, rows: (
        (a[rows] @ b[:2].T) * (rows[:, None] == rows) * jnp.eye(2)
    ),
    "a sparse matrix": lambda a, b, rows: (
        sparse.BCOO((b[0, :2], jnp.stack([jnp.arange(2), rows], 1)), shape=(2, len(a))) @ a
    ),
    "a scale for each column": lambda a, b, rows: (a * b[:1])[rows],
    "rows after the table's": lambda a, b, rows: jnp.concatenate([a, b])[rows],
    "the batch's own positions": lambda a, b, rows: (a[rows] + b[:2])[jnp.arange(2)],
}


@pytest.mark.parametrize("name", OTHER_PARAMS)
def test_a_param_whose_rows_the_feature_does_not_pick_may_take_part(name):
    def loss(params, user):
        return OTHER_PARAMS[name](params["a"], params["b"], user).sum()

    trainer = Trainer(loss, optax.sgd(1.0), "other", raw_ids=RawIds("user", "a"))
    run = jax.eval_shape(trainer.init, zeros() | {"other": jnp.zeros(3)})
    assert jax.eval_shape(trainer.step, run, user=as_keys([1, 2]))[1].shape == ()


def test_ids_that_are_computed_from_the_rows_may_index_any_table():
    def loss(params, user):
        return params["a"][user].sum() + params["b"][(jnp.arange(200) % 3)[user]].sum()

    trainer = Trainer(loss, ADAMW, True, raw_ids=RawIds("user", "a"))
    run = jax.eval_shape(trainer.init, zeros())
    assert jax.eval_shape(trainer.step, run, user=as_keys([1, 2]))[1].shape == ()


# Each gives a row for each id, from a table of 12 x 2.
PADDED = {
    "indexing": lambda table, rows: table[rows],
    "take": lambda table, rows: jnp.take(table, rows, axis=0),
    "take, clipped": lambda table, rows: jnp.take(table, rows, axis=0, mode="clip"),
    "flax": lambda table, rows: nn.Embed(12, 2).apply({"params": {"embedding": table}}, rows),
    "along an axis": lambda table, rows: jnp.take_along_axis(table, rows[:, None], 0),
    "one by one": lambda table, rows: jnp.stack([table[row] for row in rows]),
    "vmap": lambda table, rows: jax.vmap(lambda row: table[row])(rows),
    "in a loop": lambda table, rows: lax.map(lambda row: table[row], rows),
    "in a branch": lambda table, rows: lax.cond(
        rows[0] >= 0, lambda: table[rows], lambda: jnp.ones((4, 2))
    ),
    "remat": jax.checkpoint(lambda table, rows: table[rows]),
    "carried": carried,
    "in a while loop": lambda table, rows: in_while(table, rows) * table[rows],
    "a view": lambda table, rows: (1 + table / jnp.linalg.norm(table, axis=1)[:, None])[rows],
    "pooled": lambda table, rows: table[jnp.stack([rows, rows], 1)].sum(1),
    "a maximum": lambda table, rows: jaxops.embedding_bag(table, rows[:, None], combiner="max"),
    "beside a constant": lambda table, rows: (
        table[rows] * jnp.take(jnp.arange(12.0), rows)[:, None]
    ),
}
# It moves each row that a gradient lists, even with zeros.
DECAY = jaxops.lazy(optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1.0)))


@pytest.mark.parametrize("is_sparse", sweep([True, False], always=[True]))
@pytest.mark.parametrize("name", sweep(PADDED, always=["flax"]))
def test_padding_gives_zeros_and_no_gradient_and_other_ids_give_what_jax_gives(name, is_sparse):
    def loss(params, word, weights, is_real=None):
        rows = PADDED[name](params["table"], word)
        rows = rows if is_real is None else jnp.where(is_real[:, None], rows, 0)
        return jnp.sum(jnp.sin(rows + 1) * weights) + params["other"][0], rows

    raw_ids = RawIds("word", "table", pad="", initializer=jax.nn.initializers.normal(1.0))
    trainer = Trainer(loss, DECAY, is_sparse or "other", has_aux=True, raw_ids=raw_ids)
    run = trainer.init({"table": normal(0, 12, 2), "other": jnp.zeros(3)})
    held = [trainer.step(run, word=as_keys(list("abcd")), weights=normal(0, 4, 2))[0]]
    plain = jax.jit(jax.value_and_grad(loss, has_aux=True))

    @given(st.lists(st.sampled_from(["", "", *"abcd"]), min_size=4, max_size=4), st.integers(0, 9))
    def check(words, seed):
        run, batch = jax.tree.map(jnp.copy, held[0]), {"word": as_keys(words)}
        before, is_real, weights = trainer.params(run), np.array(words) != "", normal(seed, 4, 2)
        rows = np.where(is_real, jaxops.vocabulary_find(run.vocabularies[0], batch["word"]), 0)
        expected, grads = plain(before, rows, weights, is_real)
        run, found = trainer.evaluate(run, loss, weights=weights, **batch)
        run, trained = trainer.step(run, weights=weights, **batch)
        assert_close((found, trained), (expected, expected), atol=1e-5)
        # The first turn of that one loop reads row 0.
        listed = [*rows[is_real], *[0] * (name == "carried")]
        decay = 0.5 * (np.isin(np.arange(12), listed) | (not is_sparse))[:, None]
        change = before["table"] - trainer.params(run)["table"]
        assert_close(change, grads["table"] + decay * before["table"], atol=1e-5)

    check()


def test_pad_gives_zeros_in_a_table_of_raw_ids_wherever_it_comes_from():
    def loss(params, user, rows):
        own = jnp.where(rows == 0, user, PAD)
        return params["a"][own].sum() + params["a"][rows].sum()

    trainer = small(optax.sgd(0.0), loss, initializer=jax.nn.initializers.ones)
    _, value = trainer.step(trainer.init(zeros()), user=as_keys([1, 2]), rows=np.int32([0, PAD]))
    assert value == 2 * 8


def test_padding_is_refused_where_it_cannot_be_made_zeros():
    loss = lambda params, user: in_custom_jvp(params["a"], user).sum()  # noqa: E731
    trainer = Trainer(loss, ADAMW, "b", raw_ids=RawIds("user", "a", pad=0))
    with pytest.raises(ValueError, match=r"test_pairing\.py.*outside the custom_vjp or custom_jvp"):
        trainer.step(trainer.init(zeros()), user=as_keys([0, 1]))


@pytest.mark.sweep
@pytest.mark.parametrize("where", ["auto", "explicit", "kept sharded", "shard_map"])
def test_padding_gives_zeros_on_a_mesh(where):
    def look_up(params, user):
        if where == "shard_map":
            specs = {"in_specs": (P(), P("x")), "out_specs": P("x")}
            return jax.shard_map(lambda table, rows: table[rows], **specs)(params["a"], user)
        return params["a"].at[user].get(out_sharding=None if where == "auto" else P("x"))

    raw_ids = RawIds("user", "a", pad=0, initializer=jax.nn.initializers.ones)
    options = {"raw_ids": raw_ids, "keep_sharded": where == "kept sharded"}
    tables = "b" if where == "shard_map" else True
    trainer = Trainer(lambda *x, **y: look_up(*x, **y).sum(), optax.sgd(0.5), tables, **options)
    kind = AxisType.Auto if where in ("auto", "shard_map") else AxisType.Explicit
    with jax.set_mesh(make_mesh((4,), ("x",), (kind,))):
        params, keys = jax.device_put((zeros(), as_keys([0, 1, 2, 0])), P("x"))
        run, value = trainer.step(trainer.init(params), user=keys)
        _, rows = trainer.evaluate(run, look_up, user=keys)
    assert (value, np.asarray(rows)[:, 0].tolist()) == (16, [0, 0.5, 0.5, 0])


@pytest.mark.memory
def test_a_padded_bag_is_still_pooled():
    def temporaries(**settings):
        trainer = small(
            jaxops.lazy(optax.sgd(0.1)),
            lambda p, user: jnp.sin(p["a"][user].sum(1)).sum(),
            **settings,
        )
        run = jax.eval_shape(trainer.init, dict.fromkeys("ab", spec(10_000, 512)))
        step = lambda run, keys: trainer.step(run, user=keys)  # noqa: E731
        return temporary_bytes(step, run, spec(64, 100, 2, dtype=jnp.uint32), donate=0)

    assert temporaries(pad=0) < temporaries() + MB
