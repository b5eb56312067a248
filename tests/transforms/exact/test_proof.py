"""What `exact` cannot follow, it refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import event, given
from hypothesis import strategies as st
from jax.experimental import io_callback

import jaxops
from jaxops import RowSparse
from tests.generated import define, one_of
from tests.helpers import run, sweep
from tests.transforms.exact import runs
from tests.transforms.exact.runs import ROWS, WIDTH, batches, start

pytestmark = pytest.mark.usefixtures("standard_promotion")

GRADS = {"table": RowSparse([1, 4], jnp.ones((2, WIDTH)), (ROWS, WIDTH)), "w": jnp.ones(WIDTH)}
each_leaf = optax.stateless_with_tree_map


def trace(tx, params=None, grads=GRADS, **extra_args):
    params = start() if params is None else params
    return jax.eval_shape(lambda: tx.update(grads, tx.init(params), params, **extra_args))


def outside_rate(u, p):
    return u - p * io_callback(lambda: np.float32(0.1), jax.ShapeDtypeStruct((), "float32"))


REFUSED = {
    "lion": (optax.lion(0.1), r"through sign \(.*in scale_by_lion\)"),
    "amsgrad": (optax.amsgrad(0.1), r"through max \(.*in scale_by_amsgrad\)"),
    "adamax": (optax.adamax(0.1), "through max"),
    "adabelief": (optax.adabelief(0.1), "through integer_pow"),
    "L2 into adam": (
        optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.1)),
        r"through integer_pow \(.*in scale_by_adam\)",
    ),
    "L1": (each_leaf(lambda g, p: g + jnp.sign(p)), r"through sign \(test_proof.py:\d+\)"),
    "noise": (optax.noisy_sgd(0.1, key=0), "draws random numbers"),
    "dropped gradients": (
        each_leaf(lambda g, _: g * jax.random.bernoulli(jax.random.key(0), shape=g.shape)),
        "draws random numbers",
    ),
    "16-bit slot": (optax.adam(0.1, mu_dtype="bfloat16"), "in bfloat16.*mu_dtype"),
    "16-bit work": (each_leaf(lambda g, p: p - p.astype("bfloat16")), "convert_element_type"),
    "trust ratio": (optax.lamb(0.1), r"reduce_sum \(.*in scale_by_trust_ratio\)"),
    "a norm of the params times the gradient": (
        each_leaf(lambda g, p: g * (p * p).sum()),
        "reduce_sum",
    ),
    "the largest gradient": (each_leaf(lambda g, _: g * g.max()), "reduce_max"),
    "a count of zeros": (each_leaf(lambda g, _: g / (g == 0).sum()), "reduce_sum"),
    "clip by norm after adam": (
        optax.chain(optax.adam(0.1), optax.clip_by_global_norm(1.0)),
        "idle rows would feed",
    ),
    "clip after adam": (optax.chain(optax.adam(0.1), optax.clip(1.0)), "through max"),
    "a mean": (each_leaf(lambda g, _: g / jnp.mean(g * g)), "uses the number of rows"),
    "two quotients": (optax.contrib.ademamix(0.1), "more than one"),
    "decay over the root": (
        optax.chain(optax.scale_by_adam(), optax.scale_by_adam()),
        "not linear",
    ),
    "columns mixed": (each_leaf(lambda g, p: g + p[..., ::-1]), "through rev"),
    "max_norm": (jaxops.rowwise_adagrad(0.1, max_norm=1.0), "not linear"),
    "a callback on rows": (
        each_leaf(
            lambda g, _: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(g.shape, g.dtype), g)
        ),
        "pure_callback",
    ),
    "a rate from outside": (each_leaf(outside_rate), "io_callback"),
    "adafactor": (optax.adafactor(0.1, min_dim_size_to_factor=2), "rows"),
    "by position": (
        each_leaf(lambda g, p: g + p * jnp.arange(len(p)).reshape(-1, *[1] * (p.ndim - 1))),
        "iota",
    ),
}


@pytest.mark.parametrize("name", sweep(REFUSED, ["lion", "noise", "16-bit slot", "trust ratio"]))
def test_a_refusal_names_the_operation_and_lazy_only_if_lazy_takes_it(name):
    inner, pattern = REFUSED[name]
    with pytest.raises(ValueError, match=f"exact cannot.*({pattern}).*optax.partition") as refusal:
        trace(jaxops.exact(inner, "table"))
    if "jaxops.lazy" in str(refusal.value):
        assert jaxops.is_sparse(trace(jaxops.lazy(inner))[0]["table"])
    else:
        with pytest.raises((ValueError, UserWarning), match="lazy"):
            trace(jaxops.lazy(inner))


def test_a_required_extra_argument_need_not_be_keyword_only():
    inner = optax.conditionally_mask(optax.sgd(0.1, 0.9), lambda _, value: value < 3, True)
    runs.check(inner, data=batches(20))


def test_an_extra_argument_that_init_could_not_foresee_is_refused():
    def update(updates, state, params, decay=None):
        if decay is not None:
            updates = jax.tree.map(lambda u, p: u - decay * p, updates, params)
        return updates, state

    tx = jaxops.exact(optax.GradientTransformationExtraArgs(lambda _: (), update), "table")
    assert jaxops.is_sparse(trace(tx)[0]["table"])
    with pytest.raises(ValueError, match="give it a default"):
        trace(tx, decay=0.1)


def test_a_print_in_the_optimizer_happens_once(capsys):
    def update(updates, state, params):
        jax.debug.print("step")
        return updates, state

    inner = optax.chain(optax.adamw(0.1), optax.GradientTransformation(lambda _: (), update))
    jax.block_until_ready(run(jaxops.exact(inner, "table"), start(), [GRADS]))
    jax.effects_barrier()
    assert capsys.readouterr().out == "step\n"


def test_no_probe_is_a_state_that_the_optimizer_cannot_reach():
    """With a mean of 1 and a mean square of 0, centered RMSProp takes the root of -1."""
    _, state = runs.check(optax.rmsprop(0.01, centered=True, momentum=0.5), data=batches(20))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))


# In a random rule, g is the gradient, p the param, m and v slots, r a slot with one value a row, c
# one row for all, and k a scalar that changes with the step.
_LINEAR = [
    *["0.5 * ({x} + {y})", "0.5 * ({x} - {y})", "-{x}", "k * {x}", "{x} * c", "{x} / (1 + k)"],
    *["0.9 * {x} + 0.1", "jnp.where(k > 0.5, {x}, {y})", "jnp.where(c > 0.5, {x}, {y})"],
    *["lax.cond(k > 0.3, lambda: full({x}), lambda: full({y}))", "jnp.full_like(g, k) * {x}"],
    *["{x} * jnp.tanh(g)", "jnp.where(g == 0, {x}, {y})", "g * jnp.sin({x})", "{x} * 0.0"],
    *["{x} / (1 + jnp.sum(g * g))", "{x} / (1 + jnp.abs(g).sum(0, keepdims=True))"],
    *["{x} + row_sum(g)", "jnp.clip(g, -k, k) + {x}", "{x} / (1 + row_sum(g * g))"],
    *["{x} * jnp.isfinite(g).all()", "{x} * (g == 0)", "{x} + g[:, ::-1]", "{x} ** 1"],
]
_OTHER = [
    *["{x} * {y}", "jnp.abs({x})", "jnp.maximum({x}, {y})", "jnp.where({x} > 0, {x}, {y})"],
    *[
        "0.2 * row_sum(full({x}))",
        "full({x})[:, ::-1]",
        "jnp.sqrt(1 + {x} * {x})",
        "jnp.cos(g) * {x}",
    ],
    *["{x} / (1 + jnp.sum(jnp.abs({y})))", "{x} + jnp.minimum(g, -k)", "{x} * jnp.tanh(g.min())"],
    *["{x} + jnp.clip(g, k, 1)", "{x} + (g + 0.5).astype('int32')", "{x} * (g < k)"],
]
_PROLOGUE = """
def rule(g, p, m, v, r, c, k):
    full = lambda x: jnp.broadcast_to(x, g.shape)
    row_sum = lambda x: x.sum(1, keepdims=True)
"""


@st.composite
def rules(draw):
    names, lines = list("grvmp"), []
    for i in range(draw(st.integers(1, 6))):
        form = one_of(draw, *one_of(draw, *[_LINEAR] * 7, _OTHER))
        x, y = (one_of(draw, *names[-1:] * 3, *names) for _ in range(2))
        lines.append(f"x{i} = {form.format(x=x, y=y)}")
        names.append(f"x{i}")
    m, v = one_of(draw, *names), one_of(draw, *names)
    r = one_of(draw, "r", "k * r", "0.9 * r + row_sum(g)", "0.5 * r + k")
    lines.append(f"return full(0.02 * {names[-1]} - g), full(0.7 * {m} + g), full(0.8 * {v}), {r}")
    return _PROLOGUE + "".join(f"    {line}\n" for line in lines)


@pytest.mark.sweep
@given(rules())
def test_a_random_rule_is_refused_or_gives_the_dense_run(source):
    rule = define(source, "rule")

    def init(table):
        return jnp.zeros((), table.dtype), table / 2, jnp.cos(table), jnp.ones_like(table[:, 0])

    def update(grad, state, table):
        t, m, v, r = state
        c = jnp.linspace(0.1, 1, WIDTH, dtype=t.dtype)[None]
        update, m, v, r = rule(grad, table, m, v, r[:, None], c, jnp.sin(t) ** 2)
        return update, (t + 1, m, v, r[:, 0])

    def loss(table, batch):
        return jnp.mean(table[batch[0]] * batch[1])

    inner, args = optax.GradientTransformation(init, update), (start()["table"], batches(40), loss)
    try:
        params, state = runs.train(jaxops.exact(inner, True), *args, tables=True)
    except ValueError as error:
        if "exact cannot" not in str(error):
            raise
        event("refused")
        return
    expected = runs.train_dense(inner, *args)
    for a, b in zip(*map(jax.tree.leaves, ((params, state.inner_state), expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4 * max(np.abs(b).max(), 0.1))


def test_init_does_not_hide_a_bug_in_the_optimizer():
    broken = optax.stateless(lambda updates, params: updates.misspelt)
    with pytest.raises(AttributeError, match="misspelt"):
        jaxops.exact(broken, "table").init(start())
