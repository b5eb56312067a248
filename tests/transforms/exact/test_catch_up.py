"""`catch_up` finds every row that a function reads, and every `exact` in a state."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from jax import lax
from jax.experimental import io_callback

import jaxops
from jaxops import PAD, RowSparse
from tests.autodiff.models import models
from tests.autodiff.test_lookups import READS
from tests.generated import seeds
from tests.helpers import assert_close, assert_identical, count_compiles, normal, run, spec, sweep
from tests.transforms.exact import runs
from tests.transforms.exact.runs import ROWS, WIDTH, batches, start

pytestmark = pytest.mark.usefixtures("standard_promotion")

HALVE = optax.add_decayed_weights(-0.5)
ADAMW = optax.adamw(0.01, weight_decay=0.5)


def idle(params, tables=True, row_axes=1):
    """A run whose tables should have been halved twice. In the first 16 rows, only once is due."""

    def no_rows(x):
        return RowSparse(
            [PAD], jnp.zeros((1, *x.shape[row_axes:]), x.dtype), x.shape, row_axes=row_axes
        )

    if tables is True:
        grads = jax.tree.map(no_rows, params)
    else:
        grads = {k: no_rows(x) if k in tables else jnp.zeros_like(x) for k, x in params.items()}
    return run(jaxops.exact(HALVE, tables, row_axes=row_axes), params, [grads] * 2)


def changed(before, after):
    return np.flatnonzero((np.asarray(before) != np.asarray(after)).any(-1)).tolist()


@pytest.fixture(scope="module")
def ones():
    with jax.numpy_dtype_promotion("standard"):
        return idle(jnp.ones((ROWS, 2)))


def in_a_loop(t, ids):
    return lax.map(
        lambda i: lax.cond(i > 200, lambda: jax.checkpoint(lambda: t[i])(), lambda: t[50]), ids
    )


FUNCTIONS = {
    "index": (lambda t, ids: t[ids].sum(), [100, 300]),
    "stopped after": (lambda t, ids: lax.stop_gradient(t[ids]).sum(), [100, 300]),
    "stopped before": (lambda t, ids: jnp.tanh(lax.stop_gradient(t))[ids + 1], [101, 301]),
    "aux": (
        lambda t, ids: (t[ids[0], 0], {"best": t[ids[1]].argmax(), "note": "text"}),
        [100, 300],
    ),
    "integers": (lambda t, ids: t.astype(int)[ids], [100, 300]),
    "a cut": (lambda t, ids: t[70:73], [70, 71, 72]),
    "masked by a row": (
        lambda t, ids: jnp.where(t[40, :, None] > 0, t[ids], 0).sum(0),
        [40, 100, 300],
    ),
    "past the end": (lambda t, ids: t[ids * 2], [200, ROWS - 1]),
    "bags": (lambda t, ids: jaxops.embedding_bag(t, jnp.append(ids, PAD)[None]), [100, 300]),
    "control flow": (in_a_loop, [50, 300]),
    "no rows": (lambda t, ids: ids.sum(), []),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_just_the_rows_that_are_read_are_brought_up_to_date(name, ones):
    (fun, expected), ids = FUNCTIONS[name], jnp.array([100, 300])
    table, _ = jax.jit(lambda run: jaxops.catch_up(*run, fun, ids))(ones)
    assert changed(ones[0], table) == expected
    assert (np.asarray(table)[expected] == 0.25).all()


def assert_reads_as_if_whole(fun, run, *args):
    def both(run, args):
        return [fun(jaxops.catch_up(*run, *x)[0], *args) for x in ((fun, *args), ())]

    assert_close(*jax.jit(both)(run, args), equal_nan=True)


DENSE = {"stopped_dense_use", "dense_use_picks_ids", "stopped_while", "metric_in_the_carry"}


@pytest.mark.parametrize(
    "name", sweep([x for x in READS if x != "ids_from_rows"], always=["window", "fill"])
)
def test_each_way_of_reading_rows_gets_them_up_to_date(name):
    with pytest.warns(match="reads all of") if name in DENSE else contextlib.nullcontext():
        assert_reads_as_if_whole(READS[name], idle(normal(0, 9, 4)), jnp.array([3, 12, -2]))


@pytest.mark.sweep
@given(models(), seeds)
def test_a_random_model_reads_only_rows_that_are_up_to_date(model, seed):
    params, data = model.values(np.random.default_rng(seed), 0)
    if any(params[name].dtype != np.float32 for name in model.tables):
        params = jax.tree.map(np.float32, params)
    assert_reads_as_if_whole(model.function, idle(params, model.tables), data)


@pytest.mark.parametrize(
    "fun",
    [lambda t: t @ t[3], lambda t: (t[3].sum(), t), lambda t: t[lax.stop_gradient(t).argmax(0)]],
)
def test_a_table_that_is_read_densely_is_caught_up_whole_with_a_warning(fun, ones):
    with pytest.warns(
        UserWarning, match=r"fun reads all of params, in (\w+ at test_catch_up.py:|its result)"
    ):
        table, _ = jaxops.catch_up(*ones, fun)
    assert (table == 0.25).all()


def hard_negatives(table, ids):
    return table[ids[jnp.argmax(lax.stop_gradient(table[ids]).sum(1))] + 1]


@pytest.mark.parametrize(
    "fun",
    [hard_negatives, lambda t, ids: lax.cond(t[0, 0] > 0, lambda: t[ids], lambda: t[ids + 1])],
)
def test_a_table_whose_rows_choose_ids_is_caught_up_whole_with_a_warning(fun, ones):
    with pytest.warns(UserWarning, match="fun picks ids by the rows of params, so"):
        table, _ = jaxops.catch_up(*ones, fun, jnp.array([100, 300]))
    assert (table == 0.25).all()


def test_the_ids_of_one_table_come_from_the_present_rows_of_another():
    params, state = idle({"a": jnp.ones((ROWS, 2)), "b": jnp.ones((ROWS, 2))})
    with pytest.warns(UserWarning, match=r"picks ids by the rows of params\['a'\]"):
        new, _ = jaxops.catch_up(
            params, state, lambda p: p["b"][(400 * p["a"][300, 0]).astype(int)]
        )
    assert changed(params["b"], new["b"]) == [100]


@pytest.mark.parametrize("kind", ["ref", "callback"])
def test_a_side_effect_is_not_repeated_so_the_gradient_reads_the_ids_that_it_would(kind, ones):
    draws, calls = jax.new_ref(jnp.int32(100)), []

    def fun(table):
        if kind == "callback":
            return table[io_callback(lambda: calls.append(1) or np.int32(7), spec(dtype=jnp.int32))]
        draws[...] += 1
        return table[draws[...]]

    with pytest.warns(UserWarning, match="has a side effect"):
        table, _ = jaxops.catch_up(*ones, fun)
    assert (table == 0.25).all()
    assert (draws[...], calls) == (100, [])


def test_an_id_may_depend_on_other_params():
    params, state = idle({"table": jnp.ones((ROWS, 2)), "w": jnp.arange(100.0)}, "table")
    new, _ = jaxops.catch_up(params, state, lambda p: p["table"][p["w"].argmax()])
    assert changed(params["table"], new["table"]) == [99]
    assert new["w"] is params["w"]


def test_the_function_is_not_run_so_it_neither_prints_nor_multiplies(ones, capsys):
    @jax.jit
    def report(x):
        jax.debug.print("{}", x)
        return x

    def fun(table, ids):
        return lax.map(lambda i: report(table[i] @ table[i]), ids)

    compiled = jax.jit(lambda run, ids: jaxops.catch_up(*run, fun, ids))
    ids = jnp.array([100, 300])
    assert changed(ones[0], compiled(ones, ids)[0]) == [100, 300]
    jax.effects_barrier()
    assert not capsys.readouterr().out
    assert "dot_general" not in compiled.lower(ones, ids).as_text()


@pytest.fixture(scope="module")
def midway():
    with jax.numpy_dtype_promotion("standard"):
        tx = jaxops.exact(ADAMW, "table")
        return tx, runs.scan(runs.exact_step(tx), (start(), tx.init(start())), batches(21))


def test_it_is_idempotent_and_compiles_once(midway):
    first, second = zip(*batches(2, seed=1), strict=True)
    for args in [(runs.loss, first), ()]:
        once = jaxops.catch_up(*midway[1], *args)
        assert_identical(jaxops.catch_up(*once, *args), once)
    with count_compiles() as compiles:
        jaxops.catch_up(*midway[1], runs.loss, second)
    assert not compiles
    assert not any(x.is_deleted() for x in jax.tree.leaves(midway[1]))


def test_extra_calls_move_the_run_only_by_rounding(midway):
    tx, begun = midway
    ends = [
        jaxops.catch_up(*runs.scan(runs.exact_step(tx), x, batches(9, seed=1)))
        for x in (begun, jaxops.catch_up(*begun))
    ]
    runs.assert_near(*((params, state.inner_state) for params, state in ends), 2e-6)


def test_update_catches_up_the_rows_that_it_is_given_and_counts_them():
    """So a gradient that does not depend on the rows needs no `catch_up` until the end."""
    ids, values = batches(40)
    grads = [RowSparse(*x, (ROWS, WIDTH)) for x in zip(ids, values, strict=True)]
    params, state = jaxops.catch_up(*run(jaxops.exact(ADAMW, True), start()["table"], grads))
    dense = run(ADAMW, start()["table"], [x.to_dense() for x in grads])
    runs.assert_near((params, state.inner_state), dense, 1e-5)
    fresh = [
        {*ids[t].tolist(), *np.flatnonzero(np.arange(ROWS) // 16 % 16 == t % 16)} for t in range(39)
    ]
    assert (
        state.num_stale
        == sum(len({*now.tolist()} - before) for now, before in zip(ids[1:], fresh, strict=True))
        > 100
    )


def test_the_count_of_stale_rows_stops_at_the_largest_int32(ones):
    table, state = ones
    grads = RowSparse([100, 200, 300, 200], jnp.ones((4, 2)), table.shape)
    for first, expected in [(0, 3), (PAD - 2, PAD)]:
        own = state._replace(num_stale=jnp.int32(first))
        assert jaxops.exact(HALVE, True).update(grads, own, table)[1].num_stale == expected


def without_catch_up(tx):
    def step(run, batch):
        updates, state = tx.update(
            jaxops.sparse_grad(runs.loss, "table")(run[0], batch), run[1], run[0]
        )
        return optax.apply_updates(run[0], updates), state

    return step


def window(tx):
    return jaxops.accumulate_gradients(tx, 2, tables="table", capacity=16)


@pytest.mark.parametrize("wrap", [lambda tx: tx, jaxops.stochastic_rounding, window])
def test_a_step_without_catch_up_is_warned_of_whatever_was_traced_before(wrap):
    tx, batch = wrap(jaxops.exact(ADAMW, "table")), next(zip(*batches(1), strict=True))
    run = start(), tx.init(start())
    jax.eval_shape(lambda run: jaxops.catch_up(*run, runs.loss, batch), run)
    with pytest.warns(UserWarning, match=r"params\['table'\] at rows that may be out of date"):
        jax.eval_shape(without_catch_up(tx), run, batch)


def test_a_step_that_drops_the_results_of_catch_up_is_warned_of():
    def step(run, batch):
        jaxops.catch_up(*run, runs.loss, batch)
        return without_catch_up(EXACT)(run, batch)

    with pytest.warns(UserWarning, match="at rows that may be out of date"):
        jax.eval_shape(step, (start(), EXACT.init(start())), next(zip(*batches(1), strict=True)))


def test_catch_up_may_have_a_jit_of_its_own_inside_the_step():
    catch_up = jax.jit(lambda run, batch: jaxops.catch_up(*run, runs.loss, batch))

    def step(run, batch):
        return without_catch_up(EXACT)(catch_up(run, batch), batch)

    assert runs.scan(step, (start(), EXACT.init(start())), batches(5))[1].num_stale == 0


def test_the_function_may_take_keywords(ones):
    table, _ = jaxops.catch_up(*ones, lambda t, a, *, ids: t[a + ids], 1, ids=jnp.array([99, 299]))
    assert changed(ones[0], table) == [100, 300]
    with pytest.raises(TypeError, match="fun must be callable"):
        jaxops.catch_up(*ones, ids=3)


def test_an_optimizer_that_leaves_idle_params_alone_needs_no_catch_up_in_the_step():
    inner, data = optax.rmsprop(0.01), batches(40)
    tx = jaxops.exact(inner, "table")
    run = jaxops.catch_up(*runs.scan(without_catch_up(tx), (start(), tx.init(start())), data))
    runs.assert_is_dense_run(run, functools.partial(runs.train_dense, inner), start(), data)


def test_it_serves_every_exact_inside_chains_partitions_and_wrappers():
    def loss(params, batch):
        return sum(runs.loss({"table": params[x]["table"], "w": params["w"]}, batch) for x in "ab")

    def optimizer(exact, lazy):
        first = optax.inject_hyperparams(lambda lr: exact(optax.adamw(lr, weight_decay=0.5)))(0.01)
        second = optax.named_chain(("own", exact(optax.sgd(0.1, 0.9))), ("none", optax.identity()))
        rules = {"a": first, "b": second, "w": optax.sgd(optax.linear_schedule(0.1, 0, 50))}
        return optax.chain(
            lazy(optax.clip_by_global_norm(0.3)),
            optax.partition(rules, {x: x for x in rules}),
            optax.masked(optax.scale_by_schedule(lambda _: 0.5), {x: x == "w" for x in rules}),
        )

    params = {"a": {"table": start()["table"]}, "b": {"table": start()["table"]}, "w": start()["w"]}
    tx = optimizer(lambda x: jaxops.exact(x, "table"), jaxops.lazy)
    dense = runs.train_dense(optimizer(lambda x: x, lambda x: x), params, batches(50), loss)
    runs.assert_near(runs.train(tx, params, batches(50), loss)[0], dense[0])


EXACT = jaxops.exact(ADAMW, "table")


@pytest.mark.parametrize(
    "links",
    [
        [EXACT, optax.scale_by_schedule(lambda _: 0.5)],
        [EXACT, jaxops.lazy(optax.ema(0.9))],
        [EXACT, runs.weight_average(0.9)],
        [jaxops.lazy(optax.trace(0.9)), jaxops.stochastic_rounding(EXACT)],
        [EXACT, jaxops.exact(HALVE, "table")],
    ],
)
def test_a_chain_in_which_another_link_acts_on_the_tables_is_refused(links):
    with pytest.raises(ValueError, match=r"acts on the tables.*inside jaxops.exact"):
        jaxops.catch_up(start(), optax.chain(*links).init(start()))


def test_wrong_arguments_are_refused():
    params, state = start(), EXACT.init(start())
    with pytest.raises(ValueError, match=r"holds no state of jaxops.exact.*tx.init\(params\)"):
        jaxops.catch_up(params, ADAMW.init(params))
    with pytest.raises((TypeError, ValueError), match="fun must be callable"):
        jaxops.catch_up(params, state, None, batches(1))
    with pytest.raises(TypeError, match="fun must be callable"):
        jaxops.catch_up(params, state, batches(1))
    with pytest.raises(ValueError, match=r"a table at params\['table'\], but the paths"):
        jaxops.catch_up({"model": params}, state)
    with pytest.raises(ValueError, match=r"has shape \(601,\), but the state has \(600,\)"):
        jaxops.catch_up(start(ROWS + 1), state)
