import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops import PAD, reset_rows
from jaxops.rows.fill import fill_rows
from tests.back_ends import BackEnds, assert_same
from tests.batches import DTYPES, ids_for, values_for
from tests.helpers import (
    MB,
    assert_close,
    assert_identical,
    import_nnx,
    normal,
    spec,
    sweep,
    temporary_bytes,
)
from tests.transforms.exact import runs

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROWS, WIDTH = 37, 3
IDS, VALUES = np.array([5, PAD, 9, 5, 0]), normal(7, 2, WIDTH)
NEW = {5: VALUES[0], 9: VALUES[1], 0: VALUES[1]}
ADAMW = optax.adamw(0.1, weight_decay=0.5)
AVERAGED = optax.chain(ADAMW, runs.weight_average(0.9))
LABELS = {"table": "table", "other": "rest", "w": "rest"}
TABLES = ["table", "other"]


def window(tx):
    return jaxops.accumulate_gradients(tx, 3, tables=TABLES, capacity=ROWS)


STOCK = "adabelief adadelta adagrad adam adamax adan amsgrad lion nadamw radam rmsprop rprop yogi"
OPTIMIZERS = {name: jaxops.lazy(getattr(optax, name)(0.1)) for name in STOCK.split()} | {
    "momentum": jaxops.lazy(optax.sgd(0.1, 0.9)),
    "clipped": jaxops.lazy(optax.chain(optax.clip_by_global_norm(1.0), ADAMW)),
    "injected": jaxops.lazy(optax.inject_hyperparams(optax.adam)(0.1)),
    "if finite": optax.apply_if_finite(jaxops.lazy(optax.adam(0.1, mu_dtype="bfloat16")), 3),
    "ours": jaxops.rmsprop(0.1, centered=True, momentum=0.9),
    "row-wise": jaxops.rowwise_adagrad(0.1, 0.25),
    "exact": jaxops.exact(AVERAGED, TABLES),
    "rounded": jaxops.stochastic_rounding(jaxops.exact(AVERAGED, TABLES)),
    "partition": optax.partition(
        {"table": jaxops.rowwise_adagrad(0.1, 0.25), "rest": jaxops.lazy(ADAMW)}, LABELS
    ),
}


def start(dtype="float32"):
    table = normal(0, ROWS, WIDTH).astype(dtype)
    return {"table": table, "other": normal(1, ROWS, WIDTH), "w": normal(2, ROWS)}


def update(tx, params, state, ids):
    rows = jnp.sin(ids[:, None] + jnp.arange(1.0, WIDTH + 1))
    grads = {k: jaxops.RowSparse(ids, rows.astype(params[k].dtype), (ROWS, WIDTH)) for k in TABLES}
    updates, state = tx.update(grads | {"w": params["w"]}, state, params)
    return optax.apply_updates(params, updates), state


def train(tx, run, batches):
    return runs.scan(lambda run, ids: update(tx, *run, ids), run, np.array(batches, np.int32))


def trained(tx, *batches, dtype="float32"):
    return train(tx, (start(dtype), tx.init(start(dtype))), batches)


def with_new_rows(table):
    return table.at[np.array(list(NEW))].set(jnp.stack(list(NEW.values())).astype(table.dtype))


@pytest.mark.parametrize("name", sweep(OPTIMIZERS, always=["adagrad", "rounded", "partition"]))
def test_the_rows_are_as_init_makes_them_and_nothing_else_changes(name):
    tx, dtype = OPTIMIZERS[name], "bfloat16" if name == "rounded" else "float32"
    params, state = old = trained(tx, [5, 9, 1], [0, 5, 2], dtype=dtype)
    params = params | {"table": with_new_rows(params["table"])}
    is_reset = np.isin(np.arange(ROWS), list(NEW))

    def expected(path, old, new):
        path = jax.tree_util.keystr(path)
        if path.endswith("rings[1].stamps"):
            return np.where(is_reset, np.int32(2), old)
        return np.where(is_reset, new.T, old.T).T if path.endswith("['table']") else old

    reset = jax.jit(lambda run, ids: reset_rows(tx, *run, "table", ids, VALUES))
    wanted = jax.tree.map_with_path(expected, old, (params, tx.init(params)))
    assert_identical(reset(old, IDS), wanted)
    assert_identical(reset(old, np.array([PAD, -1, ROWS, 2**30, PAD])), old)
    assert not jax.tree.all(jax.tree.map(np.array_equal, wanted[1], state))


def test_under_exact_the_run_is_the_dense_one_with_the_same_resets():
    tx, (ids, targets) = jaxops.exact(AVERAGED, "table"), runs.batches(60)
    # Where a prediction meets its target, Adam magnifies the gradient's rounding.
    data = ids, 20 + targets
    fresh = np.random.default_rng(0).choice([*data[0].ravel(), *[PAD] * 300], (60, 2))

    def sparse(run, item):
        # Between catch_up and the update, it must not be taken for the start of another run.
        run = jaxops.catch_up(*run, runs.loss, item[0])
        params, state = reset_rows(tx, *run, "table", item[1], 0.5)
        updates, state = tx.update(
            jaxops.sparse_grad(runs.loss, "table")(params, item[0]), state, params
        )
        return optax.apply_updates(params, updates), state

    def dense(run, item):
        def as_new(path, old, new):
            is_slot = jax.tree_util.keystr(path).endswith("['table']")
            return old.at[item[1]].set(new[0], mode="drop") if is_slot else old

        params = run[0] | {"table": jnp.full_like(run[0]["table"], 0.5)}
        run = jax.tree.map_with_path(as_new, run, (params, AVERAGED.init(params)))
        return runs.dense_step(AVERAGED)(run, item[0])

    params, items = runs.start(), (data, fresh.astype(np.int32))
    ours, state = jaxops.catch_up(*runs.scan(sparse, (params, tx.init(params)), items))
    expected = runs.in_float64(
        lambda x, y: runs.scan(dense, (x, AVERAGED.init(x)), y), params, items
    )
    runs.assert_near((ours, state.inner_state), expected)
    assert state.num_stale == 0


def test_rmsprop_does_not_decay_a_new_row_for_the_steps_before_it():
    tx = jaxops.rmsprop(0.1, catch_up=True)
    run = reset_rows(tx, *trained(tx, *[[1]] * 9), "table", [5], start()["table"][5:6])
    assert run[1].last_step["table"][4:7].tolist() == [0, 9, 0]
    assert_close(train(tx, run, [[5]])[0]["table"][5], trained(tx, [5])[0]["table"][5])


@pytest.mark.parametrize("name", sweep(["clipped", "exact"], always=["clipped"]))
def test_a_held_gradient_is_dropped_as_if_it_had_not_been_listed(name):
    tx = window(OPTIMIZERS[name])
    reset = jax.jit(lambda run: reset_rows(tx, *run, TABLES, IDS, VALUES))
    with_them = reset(trained(tx, [5, 1, 9, 2], [3, 9, 1, 4]))
    without = reset(trained(tx, [PAD, 1, PAD, 2], [3, PAD, 1, 4]))
    assert_identical(with_them, without)
    assert with_them[1].accumulator.sums["table"].size == 4
    params, state = train(tx, with_them, [[4, 9, 1, 8]])
    assert state.updated
    assert (params["table"][9] != NEW[9]).all()
    if name == "clipped":  # Were the row still listed, it would get weight decay.
        assert_identical(params["table"][5], NEW[5])


def test_only_the_named_tables_lose_their_held_rows():
    tx = window(jaxops.lazy(ADAMW))
    old = trained(tx, [5, 1])
    sums = reset_rows(tx, *old, "table", [5], 0)[1].accumulator.sums
    assert sums["table"].indices[:2].tolist() == [1, PAD]
    assert_identical(sums["other"], old[1].accumulator.sums["other"])


def test_new_keys_in_padded_histories_each_start_from_values_of_their_own():
    ids = np.pad(np.arange(1, 9)[:, None], [(0, 0), (0, 7)])
    rows, _, fresh = jaxops.vocabulary_admit(jaxops.vocabulary(99), jaxops.as_keys(ids), ids > 0)
    tx, table = jaxops.lazy(optax.sgd(0.1)), jnp.zeros(99)
    table, _ = reset_rows(tx, table, tx.init(table), True, fresh, np.arange(1.0, 9))
    assert table[rows[:, 0]].tolist() == list(range(1, 9))


def test_each_table_may_have_values_of_its_own():
    params = {"user": {"embedding": jnp.ones((4, 2))}, "bias": jnp.ones(4), "w": jnp.ones(4)}
    tx, values = optax.adafactor(0.1), {"user": [[2, 3], [4, 5]], "bias": -1}
    tx = optax.partition({0: jaxops.lazy(ADAMW), 1: tx}, {"user": 0, "bias": 0, "w": 1})
    new, _ = reset_rows(tx, params, tx.init(params), ["user", "bias"], [3, 0, 1], values)
    assert new["user"]["embedding"].tolist() == [[4, 5], [2, 3], [1, 1], [2, 3]]
    assert (new["bias"].tolist(), new["w"].tolist()) == ([-1, -1, 1, -1], [1] * 4)
    assert_identical(reset_rows(tx, params, tx.init(params), "bias", [], 0)[0], params)


@pytest.mark.parametrize("name", sweep(["rmsprop", "exact"], always=["rmsprop"]))
def test_a_stack_counts_its_rows_in_c_order(name):
    tx = jaxops.exact(AVERAGED, True, row_axes=2)
    tx = jaxops.rmsprop(0.1, catch_up=True, row_axes=2) if name == "rmsprop" else tx
    tx = jaxops.accumulate_gradients(tx, 2, tables=True, capacity=12, row_axes=2)
    table = jnp.ones((3, 4, 2))
    grad = jaxops.RowSparse([6, 7], jnp.ones((2, 2)), table.shape, row_axes=2)
    _, state = tx.update(grad, tx.init(table), table)
    new, state = reset_rows(tx, table, state, True, [6], 5, row_axes=2)
    assert_identical(new, table.at[1, 2].set(5))
    assert state.accumulator.sums.indices[:2].tolist() == [7, PAD]
    with pytest.raises(ValueError, match="same row_axes"):
        reset_rows(tx, table, state, True, [1], 5)


@pytest.mark.sweep
def test_the_state_of_an_nnx_model():
    nnx = import_nnx()
    params, tx = nnx.state(nnx.Embed(5, 2, rngs=nnx.Rngs(0))), jaxops.exact(AVERAGED, "embedding")
    params, state = reset_rows(tx, params, tx.init(params), "embedding", [3], 7)
    for tree in (params, state.inner_state[1]):
        assert (tree["embedding"][...] == 7).all(1).tolist() == [False, False, False, True, False]


@pytest.mark.sweep
def test_the_new_values_have_a_derivative():
    tx, params = jaxops.lazy(ADAMW), start()

    def total(values):
        return reset_rows(tx, params, tx.init(params), "table", IDS, values)[0]["table"].sum()

    assert jax.grad(total)(VALUES).tolist() == [[1] * WIDTH, [2] * WIDTH]
    assert_close(jax.vmap(total)(jnp.stack([VALUES, -VALUES]))[1], total(-VALUES))


FILL = BackEnds(lambda table, ids, values: fill_rows(ids, [table, table], [values, values[:1]]))
# The table's shape, and the numbers of ids and of values. The last is shared among threads.
SIZES = [((9, 3), 1, 1), ((5,), 12, 5), ((40, 2, 5), 30, 50), ((40_000, 64), 5000, 7)]


@pytest.mark.parametrize("dtype", sweep(DTYPES, DTYPES[:1]), ids=str)
@given(data=st.data(), sizes=st.sampled_from(SIZES))
def test_every_back_end_fills_as_a_loop_does(dtype, data, sizes):
    shape, count, num_values = sizes
    table, ids = np.full(shape, 9, dtype), data.draw(ids_for(shape[0], count))
    values = data.draw(values_for((num_values, *shape[1:]), dtype))
    expected = [table.copy(), table.copy()]
    for j, row in enumerate(ids[(ids >= 0) & (ids < len(table))]):
        expected[0][row], expected[1][row] = values[j % num_values], values[0]
    for result in FILL(table, ids, values):
        assert_same(result, expected)


@pytest.mark.memory
@pytest.mark.parametrize("name", sweep(["row-wise", "exact", "window"], always=["window"]))
def test_a_step_on_raw_ids_copies_no_table(name):
    tx = jaxops.rowwise_adagrad(0.1) if name == "row-wise" else jaxops.exact(ADAMW, "table")
    if name == "window":
        tx = jaxops.accumulate_gradients(tx, 2, tables="table", capacity=512)
    grad_fn = jaxops.sparse_grad(runs.loss, "table")

    def step(params, state, vocab, keys):
        rows, vocab, fresh = jaxops.vocabulary_admit(vocab, keys)
        params, state = reset_rows(tx, params, state, "table", fresh, jnp.eye(8))
        if name != "row-wise":
            params, state = jaxops.catch_up(params, state, runs.loss, (rows, 1.0))
        updates, state = tx.update(grad_fn(params, (rows, 1.0)), state, params)
        return optax.apply_updates(params, updates), state, vocab

    params = {"table": spec(2**24, 8), "w": spec(8)}
    state, vocab = jax.eval_shape(lambda x: (tx.init(x), jaxops.vocabulary(2**24)), params)
    keys = spec(256, 2, dtype=jnp.uint32)
    assert temporary_bytes(step, params, state, vocab, keys, donate=(0, 1, 2)) < 8 * MB


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"ids": [ROWS]}, ValueError, r"ids must be in \[0, 37\)"),
        ({"ids": [[1]]}, ValueError, "ids must be a vector"),
        ({"values": np.ones(WIDTH)}, ValueError, r"values has shape \(3,\).*rows of shape \(3,\)"),
        ({"values": np.ones((0, WIDTH))}, ValueError, "one or more rows"),
        ({"values": 1j}, TypeError, "values has dtype complex"),
        ({"values": {"tabel": 0}}, ValueError, "values names 'tabel'"),
        ({"values": {"other": 0}}, ValueError, r"one entry for params\['table'\]"),
        ({"values": {"table": 0, "w": 0}}, ValueError, "'w', which is not among tables"),
        ({"tx": optax.masked(ADAMW, lambda p: {k: len(p[k]) > 9 for k in p})}, ValueError, "size"),
        ({"tables": "tabel"}, ValueError, "tables names 'tabel'"),
        ({"tables": ["table", "w"], "row_axes": {"table": 2}}, ValueError, "37 rows, but .* 111"),
        ({"tx": None}, TypeError, "tx must be an optax"),
        ({"tx": optax.sgd(0.1)}, ValueError, r"differ at \[0\].count"),
        ({"tx": optax.adafactor(0.1, 2)}, ValueError, "cannot find the rows' state"),
        ({"params": start() | {"table": jnp.ones((9, 3))}}, ValueError, r"has shape \(37, 3\)"),
    ],
)
def test_bad_input_gets_a_clear_error(change, error, message):
    call = functools.partial(reset_rows, tx=ADAMW, params=start(), opt_state=ADAMW.init(start()))
    with pytest.raises(error, match=message):
        call(**{"tables": "table", "ids": [1], "values": 0} | change)
