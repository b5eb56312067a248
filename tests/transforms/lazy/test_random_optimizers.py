"""Under `lazy`, a random rule gives the listed rows what plain JAX gives them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given

import jaxops
from tests.generated import SPECIAL_SHARES, assert_as_in_jax, floats, seeds
from tests.helpers import assert_identical
from tests.transforms.lazy.rules import rules

pytestmark = [
    pytest.mark.usefixtures("standard_promotion"),
    pytest.mark.filterwarnings("ignore:.*average of the weights"),
]

NUM_ROWS = 16
IDS = np.array([9, 2, 9, jaxops.PAD, 0, 15, 4, 5, 2, 11, 12, 7], np.int32)
LISTED = np.array([9, 2, 0, 15, 4, 5, 11, 12, 7])
NAMES = "update", "m", "r"


def optimizer(rule):
    function = rule.function

    def init(table):
        return jnp.zeros_like(table), jnp.zeros((len(table), *[1] * len(rule.row)))

    def update(grad, state, table, *, c, k):
        step, *state = function(grad, table, *state, c, k)
        return step, tuple(state)

    return optax.GradientTransformationExtraArgs(init, update)


@given(rules(), seeds)
def test_a_random_rule_gives_what_jax_gives(rule, seed):
    inner, rng, shape = optimizer(rule), np.random.default_rng(seed), (NUM_ROWS, *rule.row)

    @jax.jit
    def ours(values, state, table, extra):
        grad = jaxops.RowSparse(IDS, values, shape)
        update, state = jaxops.lazy(inner).update(grad, state, table, **extra)
        return update.indices, update.values, state

    def plain(grad, state, table, extra):
        update, state = inner.update(grad, state, table, **extra)
        return dict(zip(NAMES, (update, *state), strict=True))

    def on_listed_rows(fun, *args):
        return {name: np.asarray(x)[LISTED] for name, x in fun(*args).items()}

    compiled = jax.jit(plain)
    for share in SPECIAL_SHARES:
        draw = functools.partial(floats, rng, special_share=share)
        values, table = draw((len(IDS), *rule.row)), draw(shape)
        state = draw(shape), draw((NUM_ROWS, *[1] * len(rule.row)))
        extra = {"c": draw((1, *rule.row)), "k": draw(())}
        ids, update, new = jax.device_get(ours(values, state, table, extra))

        assert sorted(ids[ids != jaxops.PAD]) == sorted(LISTED)
        update = update[[ids.tolist().index(row) for row in LISTED]]
        assert_identical(*([np.delete(x, LISTED, 0) for x in slots] for slots in (new, state)))
        grad = jnp.zeros(shape).at[IDS].add(values, mode="drop")
        args = jax.device_put((grad, state, table, extra))
        assert_as_in_jax(
            dict(zip(NAMES, (update, *(x[LISTED] for x in new)), strict=True)),
            on_listed_rows(compiled, *args),
            functools.partial(on_listed_rows, plain, *args),
            tolerance=2**-5 if "float16" in rule.source else 1e-5,
            signed_zeros=[
                name for name, is_exact in zip(NAMES, rule.exact, strict=True) if is_exact
            ],
        )
