"""A table of raw ids travels with its vocabulary, and all that is a key's own follows the key."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import RawIds, Trainer, as_keys
from jaxops.ops.vocabulary import own_directory
from tests.helpers import assert_close, assert_identical, make_mesh, sweep
from tests.training.keyed import (
    ADAM,
    IDS,
    TRAINER,
    batch,
    by_id,
    grown,
    learned,
    loss,
    raw_ids,
    start,
    train,
    trained,
    trainer_with,
)
from tests.transforms.exact.runs import assert_near

pytestmark = pytest.mark.usefixtures("standard_promotion")

WITH_UNSEEN = np.arange(70)


def everything(trainer, run, ids=WITH_UNSEEN):
    """The params, the optimizer's state and the average, for each raw id."""
    return by_id((trainer.unwrap(run), trainer.params(run, True)), run.vocabularies, ids)


@pytest.mark.sweep
def test_params_state_and_vocabularies_make_the_run_again():
    run = trained()
    keys, (params, state) = TRAINER.vocabularies(run), TRAINER.unwrap(run)
    again = TRAINER.init(params, state, vocabularies=keys)
    run, again = (train(TRAINER, x, range(20, 25)) for x in (run, again))
    assert_identical(again.vocabularies, run.vocabularies)
    assert_near(TRAINER.unwrap(again), TRAINER.unwrap(run))
    assert keys[0].clock < run.vocabularies[0].clock


def test_going_back_to_the_best_params_gives_each_key_its_own_values_and_slots():
    run = trained()
    best, keys, expected = TRAINER.params(run), TRAINER.vocabularies(run), learned(TRAINER, run)
    run = train(TRAINER, run, range(30), ids=np.arange(20, 70))
    stays = np.asarray(jaxops.vocabulary_contains(run.vocabularies[0], as_keys(IDS)))
    assert 0 < stays.sum() < len(IDS)
    (_, state), average = everything(TRAINER, run, IDS)
    with pytest.raises(ValueError, match=r"pass vocabularies=trainer\.vocabularies\(run\)"):
        TRAINER.replace(run, best)
    (params, new_state), new_average = everything(
        TRAINER, TRAINER.replace(run, best, vocabularies=keys), IDS
    )
    assert_identical(params, expected)
    assert_close(new_state[0].nu["users"], np.where(stays[:, None], state[0].nu["users"], 0))
    assert_close(new_average["users"], np.where(stays[:, None], average["users"], params["users"]))


@pytest.mark.parametrize("how", sweep(["replace", "with opt_state", "init"], always=["replace"]))
def test_a_vocabulary_grows_with_its_tables_and_the_run_goes_on_as_it_would_have(how):
    run = trained()
    params, state = TRAINER.unwrap(run)
    params, keys = grown(params, 300), run.vocabularies
    state = optax.tree.map_params(ADAM, lambda x: grown(x, 300), state)
    if how == "init":
        new = TRAINER.init(params, state, vocabularies=keys)
    else:
        new = TRAINER.replace(run, params, None if how == "replace" else state, vocabularies=keys)
    assert (np.asarray(TRAINER.params(new)["users"]) == 9).all(1).sum() == 240
    for name in ("clock", "num_shared", "num_admitted", "num_evicted", "num_on_shared"):
        assert getattr(new.vocabularies[0], name) == getattr(keys[0], name)
    directories = map(own_directory, (new.vocabularies[0], keys[0]))
    assert_identical(*(x.stamps.ravel()[x.find(as_keys(IDS))] for x in directories))
    results = [everything(TRAINER, train(TRAINER, x, range(20, 30))) for x in (new, run)]
    assert_near(*(x[0] if how == "init" else x for x in results))


@pytest.mark.sweep
def test_a_vocabulary_with_no_keys_grows_too():
    trainer = trainer_with(optax.sgd(0.1), min_count=2)
    run = trainer.init(
        start(100), vocabularies=[jaxops.vocabulary(9, min_count=2, num_shared=1)] * 2
    )
    assert train(trainer, run, range(20)).vocabularies[0].num_admitted == len(IDS)


@pytest.mark.sweep
def test_the_best_params_may_be_from_before_the_growth():
    run = trained()
    best, keys, expected = TRAINER.params(run), TRAINER.vocabularies(run), everything(TRAINER, run)
    run = TRAINER.replace(run, grown(best, 300), vocabularies=keys)
    assert_close(everything(TRAINER, TRAINER.replace(run, best, vocabularies=keys)), expected)


WINDOWS = {
    "by id": {"tables": True, "capacity": 64},
    "dense": {"tables": "items", "capacity": 64},
}


@pytest.mark.parametrize("name", sweep(WINDOWS, always=[]))
def test_held_gradients_and_waiting_counts_follow_their_keys(name):
    tables = WINDOWS[name]["tables"]
    tx = jaxops.accumulate_gradients(jaxops.exact(ADAM, tables), 3, **WINDOWS[name])
    trainer = Trainer(loss, tx, tables, raw_ids=raw_ids(min_count=3))
    run = train(trainer, trainer.init(start()), range(5))
    new = trainer.replace(run, grown(trainer.params(run), 200), vocabularies=run.vocabularies)
    run, new = (train(trainer, x, range(5, 12)) for x in (run, new))
    assert new.vocabularies[0].num_admitted == run.vocabularies[0].num_admitted
    assert_near(learned(trainer, new, WITH_UNSEEN), learned(trainer, run, WITH_UNSEEN))


@pytest.mark.sweep
def test_twice_as_many_shared_rows_serve_every_id_as_before_and_a_new_min_count_moves_no_row():
    run = trained()
    params, keys = TRAINER.params(run), run.vocabularies
    trainer = trainer_with(average=0.9, num_shared=14)
    new = trainer.replace(run, params, vocabularies=keys)
    assert new.vocabularies[0].num_shared == 14
    assert_close(everything(trainer, new), everything(TRAINER, run))
    trainer = trainer_with(average=0.9, min_count=5)
    new = trainer.replace(run, params, vocabularies=keys)
    assert_identical(new.vocabularies[0]._replace(waiting=None), keys[0])
    assert_identical(trainer.params(new), params)
    assert new.vocabularies[0].waiting.min_count == 5


@pytest.mark.sweep
def test_keys_that_would_be_lost_are_refused_with_a_size_that_fits():
    def make(**settings):
        return Trainer(
            lambda table, word: table[word].sum(),
            optax.sgd(0.1),
            True,
            raw_ids=RawIds("word", True, **settings),
        )

    _, vocab, _ = jaxops.vocabulary_admit(jaxops.vocabulary(1000), keys := as_keys(np.arange(2000)))
    table, owns = np.arange(1000, dtype=np.float32), jaxops.vocabulary_contains(vocab, keys)
    with pytest.raises(ValueError, match="give the table at least 1000 rows"):
        make().init(table[:900], vocabularies=vocab)
    with pytest.raises(ValueError, match="some would be lost") as error:
        make(num_shared=128).init(table, vocabularies=vocab)
    size, trainer = int(re.search(r"up to (\d+)", str(error.value))[1]), make(num_shared=128)
    run = trainer.init(np.resize(table, size), vocabularies=vocab)
    assert_identical(jaxops.vocabulary_contains(run.vocabularies[0], keys), owns)
    rows = jaxops.vocabulary_find(run.vocabularies[0], keys)
    assert_identical(trainer.params(run)[rows], table[jaxops.vocabulary_find(vocab, keys)])


@pytest.mark.sweep
def test_a_table_may_be_renamed_or_cast():
    run = trained()
    params = TRAINER.params(run)
    renamed = {"people": params["users"].astype("bfloat16"), "items": params["items"]}
    trainer = Trainer(
        lambda params, **x: loss(params | {"users": params["people"]}, **x),
        optax.sgd(0.0),
        True,
        raw_ids=[RawIds("user", "people"), RawIds("item", "items")],
    )
    new = jax.tree.map(jnp.copy, trainer.init(renamed, vocabularies=run.vocabularies))
    assert_close(trainer.step(new, **batch(0))[1], TRAINER.step(run, **batch(0))[1], rtol=0.02)


@pytest.mark.sweep
def test_under_jit_what_is_kept_follows_its_key_too():
    run = trained()
    best, keys = TRAINER.params(run), TRAINER.vocabularies(run)
    run = train(TRAINER, run, range(30), ids=np.arange(20, 70))
    replace = lambda run, params, keys: TRAINER.replace(run, params, vocabularies=keys)  # noqa: E731
    assert_close(jax.jit(replace)(run, best, keys), replace(run, best, keys))
    with pytest.raises(ValueError, match=r"cannot grow with .* under jit"):
        jax.eval_shape(lambda: TRAINER.init(start(300), vocabularies=keys))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_vocabulary_grows_on_a_mesh_in_the_middle_of_a_window(kind):
    tx = jaxops.accumulate_gradients(jaxops.lazy(ADAM), 5, tables=True, capacity=60)
    run = trained(trainer := trainer_with(tx))
    (params, state), keys = jax.device_get((trainer.unwrap(run), run.vocabularies))
    expected = trainer.replace(run, grown(params, 200), vocabularies=keys)
    with jax.set_mesh(make_mesh((4,), ("x",), (kind,))):
        new = trainer.init(jax.device_put(params, P("x")), state, vocabularies=keys)
        new = trainer.replace(new, grown(params, 200), vocabularies=new.vocabularies)
        result = trainer.unwrap(new)
    assert all(x.sharding.spec[0] == "x" for x in jax.tree.leaves(result) if x.shape == (200, 2))
    assert_identical(new.vocabularies, expected.vocabularies)
    # A hash table of held rows may be filled in another order.
    assert_close(*(optax.tree.set(x, buckets=0) for x in (result, trainer.unwrap(expected))))


ERRORS = {
    "there are 1 vocabularies, but the trainer has 2": lambda keys: keys[0],
    r"vocabularies\[1\] must come from jaxops.vocabulary": lambda keys: [keys[0], {}],
    r"pass \[vocabularies\[i\] for i in \[1, 0\]\]": lambda keys: keys[::-1],
}


@pytest.mark.parametrize("message", ERRORS)
def test_vocabularies_that_do_not_fit_are_refused(message):
    keys = ERRORS[message]((run := TRAINER.init(start())).vocabularies)
    with pytest.raises((TypeError, ValueError), match=message):
        TRAINER.init(start(), vocabularies=keys)
    with pytest.raises((TypeError, ValueError), match=message):
        TRAINER.replace(run, start(), vocabularies=keys)
