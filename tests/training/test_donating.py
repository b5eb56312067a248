"""With `donate=True`, a method gives the same result, in the memory of its arguments."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops.sharding.memory import address
from jaxops.training.programs import settle
from tests.helpers import MB, assert_close, assert_identical, make_mesh, sweep, temporary_bytes
from tests.training import keyed
from tests.training.dense import ADAMW, TRAINER, steps, train, with_more_rows
from tests.training.test_costs import TRAINERS, run_of
from tests.transforms.exact.runs import loss, start

pytestmark = pytest.mark.usefixtures("standard_promotion")

AVERAGED = jaxops.Trainer(loss, ADAMW, "table", average=0.9)
WINDOW = jaxops.accumulate_gradients(ADAMW, 3, tables="table", capacity=64)
KINDS = {
    "stock": (TRAINER, "float32"),
    "averaged": (AVERAGED, "float32"),
    "bfloat16": (AVERAGED, "bfloat16"),
    "open window": (jaxops.Trainer(loss, WINDOW, "table"), "float32"),
    "lazy": (jaxops.Trainer(loss, jaxops.lazy(ADAMW), "table"), "float32"),
}


def params_on_device(dtype="float32"):
    params = jax.tree.map(jnp.array, start())
    return params | {"table": params["table"].astype(dtype)}


def trained(trainer=TRAINER, dtype="float32"):
    return train(trainer, trainer.init(params_on_device(dtype)), steps(5))


def tables_in(tree):
    """Where the table and each of its slots lie."""
    return {address(x) for x in jax.tree.leaves(tree) if x.shape == start()["table"].shape}


def is_alive(tree):
    return not any(x.is_deleted() for x in jax.tree.leaves(tree))


@pytest.mark.parametrize("name", sweep(KINDS, always=["averaged"]))
def test_each_method_gives_the_same_in_place(name):
    trainer, dtype = KINDS[name]
    run = trained(trainer, dtype)
    expected, owned = trainer.unwrap(run), tables_in(run)
    assert_close(trainer.params(trained(trainer, dtype), donate=True), expected[0])
    unwrapped = trainer.unwrap(run, donate=True)
    assert_close(unwrapped, expected)
    assert tables_in(unwrapped) <= owned
    assert not is_alive(run)

    expected, given = trainer.init(*unwrapped), tables_in(unwrapped)
    run = trainer.init(*unwrapped, donate=True)
    assert_identical(run, expected)
    assert given <= tables_in(run)
    assert all(x.is_deleted() for x in jax.tree.leaves(unwrapped[0]))

    run, params = train(trainer, run, steps(4, 1)), params_on_device(dtype)
    expected, owned = trainer.replace(run, params), tables_in((run, params))
    new = trainer.replace(run, params, donate=True)
    assert tables_in(new) <= owned
    assert not is_alive(run)
    assert_close(*(trainer.unwrap(train(trainer, x, steps(3, 2))) for x in (new, expected)))


def test_the_average_may_be_donated_too():
    run = trained(AVERAGED)
    expected, owned = AVERAGED.params(run, True), tables_in(run)
    average = AVERAGED.params(run, True, donate=True)
    assert_close(average, expected)
    assert tables_in(average) <= owned


def test_only_the_params_outlive_the_run_that_gave_them():
    shape = (1234, start()["table"].shape[1])
    run = train(TRAINER, TRAINER.init(start(rows=1234)), steps(2))
    params = TRAINER.params(run, donate=True)
    del run
    gc.collect()
    assert {address(x) for x in jax.live_arrays() if x.shape == shape} == {address(params["table"])}


def test_recover_gives_back_a_run_that_was_donated_to_be_read():
    run = trained()
    TRAINER.params(run, donate=True)
    runs = TRAINER.recover(run), trained()
    assert_close(*(TRAINER.unwrap(train(TRAINER, x, steps(3, 1))) for x in runs))


def test_a_run_goes_on_from_its_own_unwrapped_arrays():
    run, expected = trained(AVERAGED), trained(AVERAGED)
    owned, zero = tables_in(run), jax.jit(lambda x: x.at[3].set(0), donate_argnums=0)
    params, state = AVERAGED.unwrap(run, donate=True)
    run = AVERAGED.replace(AVERAGED.recover(run), params, state, donate=True)
    assert_close(AVERAGED.params(run, True), AVERAGED.params(expected, True))
    assert len(tables_in(run)) == len(owned)
    params, state = AVERAGED.unwrap(run, donate=True)
    run = AVERAGED.init(params | {"table": zero(params["table"])}, state, donate=True)
    assert not AVERAGED.params(run)["table"][3].any()


@pytest.mark.parametrize("donate", [False, True])
def test_an_array_that_is_given_twice_is_copied_once(donate):
    table = jnp.ones((60, 2))
    trainer = jaxops.Trainer(keyed.loss, optax.sgd(0.5), True)
    run = trainer.init({"users": table, "items": table}, donate=donate)
    run, _ = trainer.step(run, np.array([1]), np.array([2]), np.array([0.0]))
    params = trainer.params(run)
    assert (params["users"][1:3, 0].tolist(), params["items"][1:3, 0].tolist()) == (
        [-1, 1],
        [1, -1],
    )
    assert table.is_deleted() == donate


def test_numpys_arrays_are_left_as_they_are():
    params = jax.tree.map(np.array, start())
    train(TRAINER, TRAINER.init(params, donate=True), steps(3))
    train(TRAINER, TRAINER.replace(trained(), params, donate=True), steps(3))
    assert_identical(params, start())


def test_a_call_that_is_refused_consumes_nothing():
    run, params = trained(), params_on_device()
    short, state = params | {"table": params["table"][:9]}, ADAMW.init(params)
    for call in (
        lambda: TRAINER.init(params, optax.sgd(0.1, 0.9).init(params), donate=True),
        lambda: TRAINER.init(short, state, donate=True),
        lambda: TRAINER.replace(run, short, donate=True),
        lambda: TRAINER.replace(run, short, state, donate=True),
        lambda: TRAINER.params(run, averaged=True, donate=True),
        lambda: TRAINER.unwrap(run, donate="yes"),
    ):
        with pytest.raises((TypeError, ValueError), match=r"opt_state|average|donate"):
            call()
        assert is_alive((run, params, short, state))


@pytest.mark.sweep
def test_a_table_grows_and_its_keys_move():
    trainer, results = keyed.TRAINER, []
    for donate in (False, True):
        run = keyed.trained()
        params, keys = keyed.grown(trainer.params(run), 150), trainer.vocabularies(run)
        run = trainer.replace(run, jax.device_put(params), vocabularies=keys, donate=donate)
        assert is_alive(keys)
        results.append(keyed.learned(trainer, keyed.train(trainer, run, range(3))))
    assert_close(*results)
    runs = (TRAINER.replace(trained(), with_more_rows(start(), 9), donate=x) for x in (False, True))
    assert_close(*map(TRAINER.unwrap, runs))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh_the_shards_stay_where_they_are(kind):
    sharding = jax.NamedSharding(make_mesh((2,), ("x",), (kind,)), jax.P(None, "x"))
    table = jax.device_put(start()["table"], sharding)
    place, run = address(table), TRAINER.init(start() | {"table": table}, donate=True)
    params, _ = TRAINER.unwrap(
        TRAINER.init(*TRAINER.unwrap(run, donate=True), donate=True), donate=True
    )
    assert (address(params["table"]), params["table"].sharding) == (place, sharding)
    assert_identical(params, start())


def test_under_jit_the_caller_decides():
    run = trained()
    assert_close(jax.jit(lambda x: TRAINER.params(x, donate=True))(run), TRAINER.params(run))


@pytest.mark.memory
@pytest.mark.parametrize("name", ["stock", "averaged and clipped"])
def test_bringing_every_row_up_to_date_in_place_takes_little_memory(name):
    run = run_of(TRAINERS[name])  # Its table takes 244 MiB.
    assert temporary_bytes(lambda x: settle(x, frozenset()), run, donate=0) < 16 * MB
