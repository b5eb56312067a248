"""What a trainer traces and compiles before its first result."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops.lowering.cut import cut
from tests.helpers import assert_identical, count_compiles, normal, spec
from tests.training.dense import ADAMW, Dense, steps, train
from tests.transforms.exact.runs import loss, start

pytestmark = pytest.mark.usefixtures("standard_promotion")


def lookups(tables, ids):
    return sum(jnp.sum((x[ids] - 1) ** 2) for x in tables)


@pytest.mark.usefixtures("either_step")
def test_the_loss_is_traced_once_and_the_update_at_most_eight_times():
    calls = collections.Counter()

    def counted(name, fun):
        return lambda *args: calls.update([name]) or fun(*args)

    tx = optax.GradientTransformation(ADAMW.init, counted("update", ADAMW.update))
    trainer = jaxops.Trainer(counted("loss", loss), tx, "table")
    run = train(trainer, trainer.init(start()), steps(3))
    trainer.evaluate(run, counted("fun", loss), steps(1)[0])
    assert (calls["loss"], calls["fun"]) == (1, 1)
    assert calls["update"] <= 8


def test_init_compiles_one_program_however_many_shapes_the_tables_have():
    tables = jax.device_put([normal(0, 601 + i, 3) for i in range(4)])
    jaxops.Trainer(lookups, ADAMW, True).init(tables[:1])
    with count_compiles() as compiles:
        jaxops.Trainer(lookups, ADAMW, True).init(tables)
    assert len(compiles) == 1


@pytest.mark.usefixtures("sparse_step")
def test_more_tables_add_no_arithmetic_on_rings():
    def num_products(count):
        trainer = jaxops.Trainer(lookups, ADAMW, True)
        run = jax.eval_shape(trainer.init, [spec(10_000 * (i + 1), 4) for i in range(count)])
        return jax.jit(trainer.step).lower(run, np.int32([1, 2])).as_text().count("dot_general")

    assert num_products(4) == num_products(1) > 0


@pytest.mark.sweep
def test_tables_with_rings_of_other_lengths_rates_and_forms_each_give_the_dense_run():
    parts = {
        "a": optax.adamw(0.01, weight_decay=0.5),
        "b": optax.adamw(optax.linear_schedule(0.03, 0.01, 30), 0.8, 0.99, 1e-3),
        "c": optax.sgd(0.01, 0.9),
    }
    tx = optax.partition(parts, ["a", "b", "a", "c", "c"])
    tables = [normal(i, rows, 4) for i, rows in enumerate([40, 9000, 3000, 50, 5000])]
    data = np.random.default_rng(0).integers(40, size=(50, 3), dtype=np.int32)
    trainer = jaxops.Trainer(lookups, tx, True)
    run = train(trainer, trainer.init(tables), data)
    Dense(tx, tables, lookups).train(data).assert_is(trainer, run)

    def fit_error(i):
        alone = jaxops.Trainer(lookups, parts["aba"[i]], True)
        return float(train(alone, alone.init([tables[i]]), data).fit_error)

    assert float(run.fit_error) == pytest.approx(max(map(fit_error, range(3))), rel=0.05)


@pytest.mark.parametrize("wrap", [lambda x: x, jax.jit], ids=["plain", "jitted"])
def test_one_of_our_transforms_is_found_by_every_trainer_even_inside_a_jit(wrap):
    lazy = jaxops.lazy(ADAMW)
    tx = optax.GradientTransformation(ADAMW.init, wrap(lazy.update))
    for _ in range(2):
        state = jaxops.Trainer(loss, tx, "table").init(start())._opt_state
        assert jax.tree.structure(state) == jax.tree.structure(ADAMW.init(start()))


@given(st.sampled_from([[1, 1], [2, 0, 5], [3, 1, 1, 2]]), st.sampled_from([0, 1]), st.booleans())
def test_cut_gives_what_split_gives(sizes, axis, skips_first):
    x = normal(0, *[3] * axis, sum(sizes), 2)
    parts = np.split(x, np.cumsum(sizes[:-1]), axis)
    pieces = jax.jit(lambda x: cut(x, [y.shape for y in parts], axis)[skips_first:])(x)
    assert_identical(pieces, parts[skips_first:])
