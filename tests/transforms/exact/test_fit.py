"""Where the polynomial cannot follow Adam's quotient, `exact` refuses."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental import checkify

import jaxops
from tests.helpers import sweep
from tests.transforms.exact import runs
from tests.transforms.exact.runs import batches, start

pytestmark = pytest.mark.usefixtures("standard_promotion")


# The error grows with the time that a row may rest, and so with the table.
LARGE = start(20_000)


def exact(inner):
    return jaxops.exact(inner, "table")


def adam(b1, b2):
    return optax.adam(0.01, b1, b2)


WAYS = {
    "numbers": lambda b1, b2: exact(adam(b1, b2)),
    "arrays": lambda b1, b2: exact(adam(jnp.float32(b1), jnp.float32(b2))),
    "injected inside": lambda b1, b2: exact(optax.inject_hyperparams(adam)(b1, b2)),
    "injected outside": optax.inject_hyperparams(lambda b1, b2: exact(adam(b1, b2))),
    "a schedule": lambda b1, b2: exact(
        optax.inject_hyperparams(adam)(optax.cosine_decay_schedule(b1, 100), b2)
    ),
    "if finite": lambda b1, b2: exact(optax.apply_if_finite(adam(b1, b2), 3)),
}


@pytest.mark.parametrize("way", WAYS)
def test_rates_that_do_not_fit_are_refused_however_they_are_given(way):
    with pytest.raises(ValueError, match=r"b1 = 0.9 and b2 = 0.8, .* lower b1 or raise b2"):
        WAYS[way](0.9, 0.8).init(LARGE)
    assert jax.tree.leaves(WAYS[way](0.9, 0.95).init(LARGE))


def test_they_are_refused_while_init_is_traced():
    with pytest.raises(ValueError, match="lower b1 or raise b2"):
        jax.eval_shape(exact(adam(0.9, 0.8)).init, LARGE)


@jax.jit
@checkify.checkify
def measured(b1, b2):
    """Traced rates are unknown to `init`."""
    return runs.train(exact(adam(b1, b2)), LARGE, batches(120))[1].fit_error


RATES = [
    (0.9, 0.999),
    (0.9, 0.95),
    (0.95, 0.999),
    (0.5, 0.9),
    (0.9, 0.8),
    (0.99, 0.999),
    (0.9, 0.88),
]


@pytest.mark.parametrize(("b1", "b2"), RATES)
def test_the_refusal_agrees_with_the_measured_error_and_with_checkify(b1, b2):
    problem, fit_error = measured(b1, b2)
    if fit_error < 1e-3:
        assert problem.get() is None
        assert exact(adam(b1, b2)).init(LARGE).fit_error == 0
    else:
        assert "fit_error" in problem.get()
        with pytest.raises(ValueError, match="lower b1"):
            exact(adam(b1, b2)).init(LARGE)


@pytest.mark.sweep
@pytest.mark.parametrize(("b1", "b2"), [(0.95, 0.999), (0.5, 0.9)])
def test_unusual_rates_that_are_taken_give_the_dense_run(b1, b2):
    runs.check(adam(b1, b2))


def falling(step):
    return jnp.where(step < 30, 1e-4, 1e-8)


def with_eps(name):
    return lambda value: optax.adam(0.01, **{name: value})


SCHEDULED = {
    "inside": lambda x: exact(optax.inject_hyperparams(with_eps("eps"))(x)),
    "in the root": lambda x: exact(optax.inject_hyperparams(with_eps("eps_root"))(x)),
    "outside": optax.inject_hyperparams(lambda eps: exact(optax.adam(0.01, eps=eps))),
}


@pytest.mark.parametrize("name", sweep(SCHEDULED, always=["inside"]))
def test_an_eps_that_follows_a_schedule_is_refused_and_a_number_is_taken(name):
    with pytest.raises(ValueError, match=r"eps.*make (it|eps) a number"):
        jax.eval_shape(lambda: runs.train(SCHEDULED[name](falling), start(), batches(2)))
    inner = with_eps("eps_root" if name == "in the root" else "eps")(1e-4)
    actual, _ = runs.train(SCHEDULED[name](1e-4), start(), batches(20))
    runs.assert_near(actual, runs.train_dense(inner, start(), batches(20))[0])


def test_a_run_that_resumes_with_another_eps_is_told_so_and_both_remedies_work():
    first, second = (optax.adam(0.01, eps=eps) for eps in (1e-2, 1e-8))
    begun = runs.scan(
        runs.exact_step(exact(first)), (start(), exact(first).init(start())), batches(20)
    )
    later = batches(20, seed=1)
    resume = jax.jit(lambda run: runs.scan(runs.exact_step(exact(second)), run, later))

    params, state = resume(begun)
    with pytest.raises(ValueError, match="eps changed while rows were owed steps"):
        jaxops.catch_up(params, state)
    assert jaxops.catch_up(params, optax.tree.set(state, fit_error=jnp.float32(0)))[1].count == 40

    dense = runs.scan(runs.dense_step(second), runs.train_dense(first, start(), batches(20)), later)
    runs.assert_near(jaxops.catch_up(*resume(jaxops.catch_up(*begun)))[0], dense[0])
