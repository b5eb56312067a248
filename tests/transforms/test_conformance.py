"""What optax expects of a transformation, checked for each of ours."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxops
from jaxops import RowSparse
from jaxops.transforms.stochastic_rounding import rounds_stochastically
from tests.helpers import assert_close, count_compiles, is_sparse, normal, rounded_for, run

pytestmark = pytest.mark.usefixtures("standard_promotion")

PARAMS = {"table": normal(0, 7, 2), "w": normal(1, 3)}
GRADS = [
    {"table": RowSparse([i, 5, i], normal(i, 3, 2), (7, 2)), "w": normal(i, 3)} for i in range(4)
]


def accumulate(lr, num_required=2, max_staleness=0):
    inner = jaxops.lazy(optax.adam(lr))
    return jaxops.accumulate_gradients(
        inner,
        num_required,
        tables="table",
        capacity=6,
        max_staleness=max_staleness,
    )


FACTORIES = {
    "rmsprop": lambda lr, decay=0.9, eps=1e-9, scale=1.0, momentum=0.5: jaxops.rmsprop(
        lr, decay, eps, scale, True, momentum
    ),
    "catch_up": lambda lr, decay=0.9: jaxops.rmsprop(lr, decay, catch_up=True),
    "lazy": lambda lr: jaxops.lazy(optax.adamw(lr)),
    "exact": lambda lr, momentum=0.5: jaxops.exact(jaxops.rmsprop(lr, momentum=momentum), "table"),
    "exact adamw": lambda lr, b1=0.8: jaxops.stochastic_rounding(
        jaxops.exact(optax.adamw(lr, b1), "table")
    ),
    "accumulate": accumulate,
    "rowwise": lambda lr, first=0.1, eps=1e-8, decay=0.1: jaxops.rowwise_adagrad(
        lr, first, eps, weight_decay=decay
    ),
    "rounding": lambda lr: jaxops.stochastic_rounding(jaxops.lazy(optax.adamw(lr))),
}


@pytest.fixture(scope="module", params=FACTORIES)
def make(request):
    return FACTORIES[request.param]


@pytest.fixture(scope="module")
def tx(make):
    return make(0.1)


@pytest.fixture(scope="module")
def expected(tx):
    with jax.numpy_dtype_promotion("standard"):
        return run(tx, PARAMS, GRADS)[0]


def types(tree):
    return jax.tree.map(jax.typeof, tree)


def test_chain(tx, expected):
    chain = optax.chain(jaxops.lazy(optax.scale(1.0)), tx, optax.identity())
    assert_close(run(chain, PARAMS, GRADS)[0], expected)


@pytest.mark.parametrize(
    "mask",
    [
        {"table": True, "w": False},
        lambda t: jax.tree.map(lambda x: x.ndim > 1, t, is_leaf=is_sparse),
    ],
)
def test_masked(tx, expected, mask):
    params, _ = run(optax.masked(tx, mask), PARAMS, GRADS)
    assert_close(params, expected | {"w": PARAMS["w"] + sum(g["w"] for g in GRADS)})


def test_partition(tx, expected):
    parts = optax.partition({"a": tx, "b": optax.set_to_zero()}, {"table": "a", "w": "b"})
    assert_close(run(parts, PARAMS, GRADS)[0], expected | {"w": PARAMS["w"]})


def test_inject_hyperparams(make, expected):
    tx = optax.inject_hyperparams(make)(0.1)
    assert_close(run(tx._replace(update=jax.jit(tx.update)), PARAMS, GRADS)[0], expected)


def test_tree_map_params(tx):
    state = tx.init(PARAMS)
    marked = optax.tree_map_params(tx, lambda x: "param", state)
    assert jax.tree.structure(marked) == jax.tree.structure(state)
    optimizer_state = getattr(marked, "inner_state", marked)
    if hasattr(optimizer_state, "rings"):
        optimizer_state = optimizer_state.inner_state
    assert all(isinstance(x, str) or x.shape == () for x in jax.tree.leaves(optimizer_state))


def test_eval_shape(tx):
    abstract = jax.eval_shape(lambda: PARAMS)
    state = types(tx.init(PARAMS))
    assert types(tx.init(abstract)) == types(jax.eval_shape(tx.init, abstract)) == state
    assert types(jax.eval_shape(tx.update, GRADS[0], tx.init(PARAMS), abstract)[1]) == state


def test_none_leaves(tx, expected):
    params, _ = run(tx, PARAMS | {"x": None}, [g | {"x": None} for g in GRADS])
    assert_close(params, expected | {"x": None})


@pytest.mark.parametrize("empty", [{}, [None]])
def test_no_leaves(tx, empty):
    assert run(tx, empty, [empty])[0] == empty


def test_unknown_extra_args(tx, expected):
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    extra = {"value": 1.0, "value_fn": len, "note": "text", "tags": {1, 2}, "grads": 0}
    assert_close(run(tx, PARAMS, GRADS, **extra)[0], expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_state_is_stable_under_scan(tx, dtype):
    params = jax.tree.map(lambda x: x.astype(dtype), PARAMS)
    tx = tx if rounds_stochastically(tx.init(params)) else rounded_for(dtype, tx)

    def step(state, i):
        grads = {"table": RowSparse(i[None], jnp.ones((1, 2), dtype), (7, 2)), "w": params["w"]}
        updates, state = tx.update(grads, state, params=params)
        return state, (updates["table"].values, updates["w"])

    state, updates = jax.eval_shape(lambda: jax.lax.scan(step, tx.init(params), jnp.arange(3)))
    assert types(state) == types(tx.init(params))
    assert [x.dtype for x in updates] == ["float32"] * 2


def test_a_donated_step_compiles_once(tx, expected):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    carry = first = jax.tree.map(jnp.copy, PARAMS), tx.init(PARAMS)
    with count_compiles() as compiles:
        for grads in GRADS:
            carry = step(*carry, grads)
    assert len(compiles) == 1
    assert first[0]["table"].is_deleted()
    assert_close(carry[0], expected)


def test_an_eager_update_is_one_compile_and_donates_nothing(make):
    tx, state = make(0.1), make(0.1).init(PARAMS)
    with count_compiles() as compiles:
        for grads in GRADS:
            tx.update(grads, state, PARAMS)
    assert len(compiles) <= 1
    assert not any(x.is_deleted() for x in jax.tree.leaves((state, PARAMS)))


@pytest.mark.sweep
@pytest.mark.parametrize("mode", [jax.disable_jit, jax.checking_leaks])
def test_debugging_modes(make, expected, mode):
    with mode():
        assert_close(jax.jit(lambda params: run(make(0.1), params, GRADS)[0])(PARAMS), expected)


@pytest.mark.sweep
def test_vmap_and_grad_over_the_learning_rate(make):
    def outcome(lr):
        return run(make(lr), PARAMS, GRADS[:2])[0]["table"][5, 0]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(outcome)))(jnp.array([0.1, 0.2]))
    assert_close(slopes.mean(), (values[1] - values[0]) / 0.1, rtol=1e-4)
