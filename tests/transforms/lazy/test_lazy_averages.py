"""`lazy` warns of an average of the weights, which stalls for rows that rest."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxops
from tests.helpers import run

pytestmark = pytest.mark.usefixtures("standard_promotion")

PARAMS = {"table": jnp.ones((5, 2)), "bias": jnp.ones(2)}
GRADS = {"table": jaxops.RowSparse([1], jnp.ones((1, 2)), (5, 2)), "bias": jnp.ones(2)}


def tracking(rule, pull=0):
    """Keeps `rule(state, params, updates)`, and pulls the params towards it."""

    def update(updates, state, params):
        state = jax.tree.map(rule, state, params, updates)
        pulled = jax.tree.map(lambda u, e, w: u + pull * (e - w), updates, state, params)
        return pulled if pull else updates, state

    return optax.GradientTransformation(lambda params: params, update)


def after_adam(tx):
    return optax.chain(optax.adam(0.1), tx)


AVERAGES = {
    "of the old weights": tracking(lambda e, w, u: 0.9 * e + 0.1 * w),
    "of the new weights": tracking(lambda e, w, u: optax.incremental_update(w + u, e, 0.1)),
    "as a step towards them": tracking(lambda e, w, u: e - 0.1 * (e - w)),
    "as a sum": tracking(lambda e, w, u: e + w),
    "that pulls the weights": tracking(lambda e, w, u: 0.9 * e + 0.1 * w, pull=0.5),
}
OTHERS = {
    "momentum with weight decay": optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, 0.9)),
    "an average of the updates": optax.chain(optax.adamw(0.1), optax.ema(0.9)),
    "the last weights": after_adam(tracking(lambda e, w, u: w + u)),
    "the largest weights": after_adam(tracking(lambda e, w, u: jnp.maximum(e, w))),
    "of dense leaves": after_adam(
        optax.masked(AVERAGES["as a sum"], {"table": False, "bias": True})
    ),
}


@pytest.mark.parametrize("name", AVERAGES)
def test_an_average_of_a_tables_weights_is_warned_of(name):
    pattern = r"state\[1\]\['table'\] is an average of the weights.*jaxops\.exact"
    with pytest.warns(UserWarning, match=pattern):
        params, _ = run(jaxops.lazy(after_adam(AVERAGES[name])), PARAMS, [GRADS])
    assert params["table"][:, 0].tolist() == pytest.approx([1, 0.9, 1, 1, 1])


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.filterwarnings("error")
def test_other_state_that_reads_the_weights_is_not(name):
    params, _ = run(jaxops.lazy(OTHERS[name]), PARAMS, [GRADS])
    assert (params["table"][:, 0] < 1).tolist() == [False, True, False, False, False]
