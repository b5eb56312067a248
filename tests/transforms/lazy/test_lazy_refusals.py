"""`lazy` is right, or says why it cannot be and what to do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from optax.experimental import aggregating

from jaxops import PAD, RowSparse, lazy
from tests.helpers import assert_close, normal, run, sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")

IDS = [5, 0, PAD, 5, PAD, PAD]
SGD, CLIP = optax.sgd(1.0), optax.clip_by_global_norm(0.1)


def each(fun):
    return optax.stateless_with_tree_map(lambda g, _: fun(g))


def step(tx, shape=(2000, 4), ids=IDS, **extra_args):
    grads = RowSparse(ids, normal(0, len(ids), *shape[1:]), shape)
    return run(tx, {"table": normal(1, *shape)}, [{"table": grads}], **extra_args)


def assert_refused(inner, reason, *args, **extra_args):
    with pytest.raises(ValueError, match=f"lazy cannot .*{reason}.*use optax.partition"):
        step(lazy(inner), *args, **extra_args)


def assert_equals_dense(inner, shape=(2000, 4), ids=IDS):
    """For a rule that leaves a row with no gradient alone."""
    params, grads = normal(1, *shape), RowSparse(ids, normal(0, len(ids), *shape[1:]), shape)
    assert_close(
        *(
            run(*pair)[0]
            for pair in [(lazy(inner), params, [grads]), (inner, params, [grads.to_dense()])]
        )
    )


def by_size(big, small, limit):
    return lambda tree: jax.tree.map(lambda x: big if x.size > limit else small, tree)


BY_SIZE = {
    "label": lambda limit: optax.partition(
        {"a": optax.set_to_zero(), "b": SGD}, by_size("a", "b", limit)
    ),
    "rate": lambda limit: optax.partition(
        {"a": optax.sgd(0.5), "b": SGD}, by_size("a", "b", limit)
    ),
    "mask": lambda limit: optax.add_decayed_weights(0.1, by_size(True, False, limit)),
    "state": lambda limit: optax.masked(optax.adam(0.1), by_size(True, False, limit)),
    "parameter": lambda limit: each(lambda g: g ** (3 if g.size > limit else 5)),
    "operand": lambda limit: optax.stateless_with_tree_map(
        lambda g, p: 2 * (g if g.size > limit else p)
    ),
    "constant": lambda limit: each(lambda g: g * np.array([g.size > limit, 1, 1, 1], bool)),
    "block": lambda limit: each(
        lambda g: jnp.cumsum(g.reshape(len(g), *((1, 4) if g.size > limit else (2, 2))), 2).reshape(
            g.shape
        )
    ),
}


@pytest.mark.parametrize("name", BY_SIZE)
@pytest.mark.parametrize(("shape", "limit"), [((2000, 4), 1000), ((2000, 4), 30), ((1, 4), 4)])
def test_a_choice_by_size_never_follows_the_batch(name, shape, limit):
    assert_refused(BY_SIZE[name](limit), "number of rows", shape, [0, PAD] * 3)


@pytest.mark.parametrize("shape", [(2000, 4), (1, 4)])
def test_a_choice_by_size_runs_if_the_batch_agrees_or_it_is_passed_as_a_tree(shape):
    assert_equals_dense(BY_SIZE["rate"](3), shape, [0, PAD, 0])
    labels = by_size("a", "b", 1000)(jnp.ones(shape))
    assert_equals_dense(optax.partition({"a": optax.sgd(0.5), "b": SGD}, labels), shape, [0, PAD])


def test_a_factored_state_is_refused_though_the_batch_is_too_small_to_factor():
    assert_refused(
        optax.scale_by_factored_rms(min_dim_size_to_factor=32), "not row-shaped", (99, 40)
    )


@jax.custom_jvp
def custom_norm(g):
    return jnp.sqrt(jnp.sum(g * g))


custom_norm.defjvp(lambda g, dg: (custom_norm(*g), jnp.vdot(*g, *dg) / custom_norm(*g)))


def total_on_the_host(g):
    return jax.pure_callback(np.sum, jax.ShapeDtypeStruct((), g.dtype), g)


REFUSED = {
    "iota": (lambda g: jnp.where(jnp.arange(len(g))[:, None] == 0, 0, g), "position"),
    "linspace": (lambda g: g * jnp.linspace(0, 1, len(g))[:, None], "rows"),
    "tril": (jnp.tril, "position"),
    "flat iota": (lambda g: g * jnp.arange(g.size).reshape(g.shape), "position"),
    "numpy positions": (lambda g: g * np.arange(len(g))[:, None], "number of rows"),
    "fixed random mask": (
        lambda g: g * jax.random.bernoulli(jax.random.key(0), shape=g.shape),
        "position",
    ),
    "row mask": (lambda g: g * np.ones((2000, 1)), "another number of rows"),
    "set a row": (lambda g: g.at[0].set(0), "scatter"),
    "argmax": (lambda g: g * jnp.argmax(g, 0), "argmax"),
    "flip": (lambda g: g[::-1], "rev"),
    "roll": (lambda g: jnp.roll(g, 1, 0), "slice"),
    "shift": (lambda g: lax.pad(g, 0.0, [(1, -1, 0), (0, 0, 0)]), "pad"),
    "fft": (lambda g: jnp.fft.fft2(g).real, "fft"),
    "qr": (lambda g: jnp.linalg.qr(g)[0], "qr"),
    "svd": (lambda g: g / jnp.linalg.norm(g, 2), "svd"),
    "cholesky": (
        lambda g: jnp.linalg.cholesky(g @ g.T + 1, symmetrize_input=False) @ g,
        "cholesky",
    ),
    "blocks": (
        lambda g: (lambda b: b / jnp.abs(b).max(1, keepdims=True))(g.reshape(-1, 8)).reshape(
            g.shape
        ),
        "reshape",
    ),
    "top_k": (lambda g: g * lax.top_k(g.T, 2)[0].sum(), "top_k"),
    "generic reduction": (
        lambda g: g / lax.reduce(g, 0.0, lambda a, b: a + b * b, (0, 1)),
        "reduce",
    ),
    "custom rule": (lambda g: g / custom_norm(g), "inside"),
    "loop": (lambda g: lax.fori_loop(0, 2, lambda _, x: x / jnp.abs(x).sum(), g), "inside scan"),
    "while": (
        lambda g: lax.while_loop(lambda x: jnp.abs(x).sum() > 1, lambda x: x / 2, g),
        "inside while",
    ),
    "callback": (lambda g: g / total_on_the_host(g), "pure_callback"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_depends_on_positions_or_on_padding_is_refused(name):
    fun, reason = REFUSED[name]
    assert_refused(each(fun), reason)


ACCEPTED = {
    "columns": lambda g: jnp.cumsum(jnp.sort(g, axis=1)[:, ::-1], 1) * jnp.arange(4),
    "blocks within a row": lambda g: (lambda b: b * jnp.abs(b).max(1, keepdims=True))(
        g.reshape(-1, 2)
    ).reshape(g.shape),
    "a matrix for each row": lambda g: (
        g * jnp.linalg.cholesky(g[:, :, None] * g[:, None] + jnp.eye(4))[:, 3]
    ),
    "whitening": lambda g: g @ jnp.linalg.cholesky(g.T @ g + jnp.eye(4)),
    "remat": jax.checkpoint(lambda g: g / jnp.linalg.norm(g)),
    "a negative maximum": lambda g: g * jnp.max(-1 - jnp.sum(g * g, 1) ** -0.5),
    "bitwise": lambda g: g * (1 + jnp.bitwise_xor.reduce((g > 0).ravel())),
    "relu": jax.nn.relu,
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_what_keeps_rows_apart_or_reduces_them_is_right(name):
    assert_equals_dense(each(ACCEPTED[name]))


def test_an_opaque_call_runs_and_warns():
    inner = each(lambda g: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(g.shape, g.dtype), g))
    with pytest.warns(
        UserWarning, match=r"pure_callback does at test_lazy_refusals.py.*on its own"
    ):
        assert_equals_dense(inner)


def test_printing_rows_needs_no_warning():
    seen = []
    step(lazy(each(lambda g: (jax.debug.callback(seen.append, g), g)[1])))
    jax.effects_barrier()
    assert len(seen) == 1


def windows(is_last, start=0, advance=lambda count: count + 1):
    """Home-made accumulation, which no list of classes would know."""

    def update(grads, state, params=None, **extra_args):
        count, held = state
        held = jax.tree.map(jnp.add, held, grads)
        emit = is_last(count, **extra_args)
        updates = jax.tree.map(lambda x: jnp.where(emit, x, 0), held)
        return updates, (advance(count), jax.tree.map(lambda x: jnp.where(emit, 0, x), held))

    return optax.GradientTransformationExtraArgs(
        lambda params: (jnp.asarray(start), optax.tree.zeros_like(params)), update
    )


def running_mean():
    def update(grads, state, params=None):
        count, mean = state
        mean = jax.tree.map(lambda m, g: (m * count + g) / (count + 1), mean, grads)
        return mean, ((count + 1) % 4, mean)

    return optax.GradientTransformation(windows(None).init, update)


CARRY = {
    "sam": optax.contrib.sam(SGD, optax.chain(optax.contrib.normalize(), SGD)),
    "MultiSteps with a skip": optax.MultiSteps(SGD, 3, should_skip_update_fn=optax.skip_not_finite),
    "MultiSteps with a schedule": optax.MultiSteps(SGD, lambda step: step + 1),
    "experimental": aggregating.accumulate_avg_updates(1000),
    "experimental process": aggregating.process(CLIP, aggregating.accumulate_avg_updates(2), SGD),
    "nested": optax.apply_if_finite(optax.chain(CLIP, optax.apply_every(2), optax.adam(0.1)), 2),
    "modulo": windows(lambda count: count % 4 == 3),
    "division": windows(lambda count: count // 4 * 4 == count),
    "bits": windows(lambda count: count & 3 == 3),
    "toggle": windows(lambda flag: flag, False, jnp.logical_not),
    "countdown": windows(lambda left: left == 0, 3, lambda left: jnp.where(left == 0, 3, left - 1)),
    "running mean": running_mean(),
}


@pytest.mark.parametrize("name", CARRY)
def test_what_resets_rows_every_few_steps_is_found_by_what_it_does(name):
    assert_refused(CARRY[name], "resets state.*use jaxops.accumulate_gradients")


def test_a_reset_may_be_ordered_from_outside():
    assert_refused(windows(lambda _, emit: emit), "resets state", emit=jnp.bool_(False))
    assert_refused(windows(lambda _, at: at % 2 == 0), "resets state", at=7)


def test_rows_cannot_be_smuggled_out_in_a_shared_slot():
    def update(grads, last, params=None):
        return jax.tree.map(jnp.add, grads, last), grads

    inner = optax.GradientTransformation(lambda p: jax.tree.map(lambda _: jnp.zeros(()), p), update)
    assert_refused(inner, r"puts rows into state\['table'\]")


NO_CARRY = {
    "adopt": optax.contrib.adopt(0.1),
    "mechanize": optax.contrib.mechanize(SGD),
    "optimistic": optax.optimistic_gradient_descent(0.1),
}


@pytest.mark.parametrize("name", sweep(NO_CARRY, ["optimistic"]))
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.conditionally_mask(tx, lambda step: step % 2 == 0),
        lambda tx: optax.conditionally_transform(tx, lambda step: step % 2 == 0),
        lambda tx: optax.apply_if_finite(tx, 2),
    ],
    ids=["mask", "transform", "if_finite"],
)
def test_skipping_whole_steps_is_no_reset(wrap, name):
    inner = NO_CARRY[name]
    assert_close(step(lazy(wrap(inner)))[0], step(lazy(inner))[0])
