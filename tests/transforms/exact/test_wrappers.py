"""Each of optax's wrappers, on either side of `exact`, gives the dense run or names a remedy."""

import inspect

import jax
import jax.numpy as jnp
import optax
import pytest
from optax import contrib

import jaxops
from tests.helpers import sweep
from tests.transforms.exact import runs
from tests.transforms.exact.runs import ROWS, WIDTH, batches, start

pytestmark = pytest.mark.usefixtures("standard_promotion")

ADAM = optax.adam(0.01)
EXACT = jaxops.exact(ADAM, "table")
TABLE, OTHER = {"table": True, "w": False}, {"table": False, "w": True}
LABELS = {"table": "table", "w": "w"}


def then(link):
    return lambda tx: optax.chain(tx, link)


def partition(tx, other=ADAM):
    return optax.partition({"table": tx, "w": other}, LABELS)


def at_odd_steps(step, **_):
    return step % 2 == 1


# What becomes of the wrapper around `exact`, and inside it: the dense run, or an error's remedy.
DENSE, INSIDE = "the dense run", r"inside (jaxops\.lazy\(\.\.\.\) or )?(jaxops\.)?exact"
LAZY, PARTITION, WINDOW = "Use jaxops.lazy", "Use optax.partition", "jaxops.accumulate_gradients"
WRAPPERS = {
    "MultiSteps": (lambda tx: optax.MultiSteps(tx, 3).gradient_transformation(), WINDOW, WINDOW),
    "apply_every": (lambda tx: optax.chain(optax.apply_every(3), tx), INSIDE, WINDOW),
    "apply_if_finite": (lambda tx: optax.apply_if_finite(tx, 3), INSIDE, DENSE),
    "chain": (then(optax.scale(0.5)), INSIDE, DENSE),
    "chain, with a schedule": (then(optax.scale_by_schedule(lambda n: 0.9**n)), INSIDE, DENSE),
    "conditionally_mask": (lambda tx: optax.conditionally_mask(tx, at_odd_steps), INSIDE, DENSE),
    "conditionally_transform": (
        lambda tx: optax.conditionally_transform(tx, at_odd_steps),
        INSIDE,
        DENSE,
    ),
    "ema": (then(optax.ema(0.9)), INSIDE, DENSE),
    "flatten": (optax.flatten, PARTITION, PARTITION),
    "freeze": (then(optax.freeze(TABLE)), INSIDE, DENSE),
    "freeze, of another leaf": (then(optax.freeze(OTHER)), DENSE, DENSE),
    "inject_hyperparams": (
        lambda tx: optax.inject_hyperparams(lambda unused: tx)(lambda n: 0.1 * n),
        DENSE,
        DENSE,
    ),
    "keep_params_nonnegative": (then(optax.keep_params_nonnegative()), INSIDE, LAZY),
    "masked": (lambda tx: optax.masked(tx, TABLE), DENSE, DENSE),
    "monitor": (then(optax.monitor({"norm": jaxops.global_norm})), INSIDE, LAZY),
    "multi_transform": (
        lambda tx: optax.multi_transform({"table": tx, "w": optax.sgd(0.1)}, LABELS),
        DENSE,
        DENSE,
    ),
    "named_chain": (
        lambda tx: optax.named_chain(("z", tx), ("a", optax.trace(0.5))),
        INSIDE,
        DENSE,
    ),
    "partition": (partition, DENSE, DENSE),
    "selective_transform": (
        lambda tx: optax.selective_transform(tx, freeze_mask=OTHER),
        DENSE,
        DENSE,
    ),
    "set_to_zero": (then(optax.set_to_zero()), INSIDE, DENSE),
    "snapshot": (then(optax.snapshot("norm", jaxops.global_norm)), INSIDE, LAZY),
    "with_extra_args_support": (optax.with_extra_args_support, DENSE, DENSE),
    "zero_nans": (then(optax.zero_nans()), INSIDE, LAZY),
    "mechanize": (contrib.mechanize, INSIDE, LAZY),
    "reduce_on_plateau": (then(contrib.reduce_on_plateau(patience=2)), INSIDE, DENSE),
    "sam": (lambda tx: contrib.sam(tx, optax.sgd(0.01)), INSIDE, DENSE),
    "schedule_free": (lambda tx: contrib.schedule_free(tx, 0.01), INSIDE, DENSE),
    "split_real_and_imaginary": (contrib.split_real_and_imaginary, DENSE, DENSE),
    "galore": (lambda tx: contrib.galore(0.01, rank=2, base_optimizer=tx), INSIDE, PARTITION),
}
SOME = ["freeze", "partition"]


def train(tx, is_sparse):
    """Not in a scan, since the state of `monitor` changes its structure in the first step."""
    grad_fn = jaxops.sparse_grad(runs.loss, "table") if is_sparse else jax.grad(runs.loss)

    @jax.jit
    def step(run, batch):
        params, state = jaxops.catch_up(*run, runs.loss, batch) if is_sparse else run
        extra = {"value": 1.0} if "Plateau" in str(jax.tree.structure(state)) else {}
        updates, state = tx.update(grad_fn(params, batch), state, params, **extra)
        return optax.apply_updates(params, updates), state

    run = start(), tx.init(start())
    for batch in zip(*batches(24), strict=True):
        run = step(run, batch)
    return (jaxops.catch_up(*run) if is_sparse else run)[0]


def assert_outcome(tx, dense, outcome):
    if outcome == DENSE:
        runs.assert_near(train(tx, True), train(dense, False))
        return
    with pytest.raises((TypeError, ValueError), match=outcome):
        jax.eval_shape(lambda: train(tx, True))


@pytest.mark.parametrize("name", sweep(WRAPPERS, always=[*SOME, "set_to_zero", "schedule_free"]))
def test_around_exact(name):
    """The remedy `INSIDE` is applied by the next test, and so are the others."""
    wrap, outcome, _ = WRAPPERS[name]
    assert_outcome(wrap(EXACT), wrap(ADAM), outcome)


@pytest.mark.parametrize("name", sweep(WRAPPERS, always=["freeze"]))
def test_inside_exact(name):
    wrap, _, outcome = WRAPPERS[name]
    inner = wrap(ADAM)
    assert_outcome(jaxops.exact(inner, "table"), inner, outcome)
    if outcome == PARTITION:
        assert_outcome(partition(EXACT, inner), partition(ADAM, inner), DENSE)
    elif outcome == WINDOW:
        window = jaxops.accumulate_gradients(EXACT, 3, tables="table", capacity=24)
        assert_outcome(window, optax.MultiSteps(ADAM, 3), DENSE)
    elif outcome == LAZY:  # With every row listed, that is the dense optimizer.
        grads = jax.tree.map(jnp.cos, start())
        rows = jaxops.RowSparse(jnp.arange(ROWS), grads["table"], (ROWS, WIDTH))
        actual, expected = (
            optax.apply_updates(start(), jax.jit(tx.update)(x, tx.init(start()), start())[0])
            for tx, x in [(jaxops.lazy(inner), grads | {"table": rows}), (inner, grads)]
        )
        runs.assert_near(actual, expected)


def test_lookahead_which_has_params_of_its_own_is_refused_on_both_sides():
    params = optax.LookaheadParams.init_synced(start())
    with pytest.raises(ValueError, match=INSIDE):
        jaxops.catch_up(params, optax.lookahead(EXACT, 3, 0.5).init(params))
    tx = jaxops.exact(optax.lookahead(ADAM, 3, 0.5), "table")
    grads = jaxops.sparse_grad(runs.loss, "table")(start(), next(zip(*batches(1), strict=True)))
    with pytest.raises(ValueError, match=PARTITION):
        tx.update(grads, tx.init(params), params)


def test_the_table_has_every_wrapper():
    def takes_a_transformation(fun):
        try:
            parameters = inspect.signature(fun).parameters.values()
        except (TypeError, ValueError):
            return False
        return any("GradientTransformation" in str(x.annotation) for x in parameters)

    found = {x for m in (optax, contrib) for x in dir(m) if takes_a_transformation(getattr(m, x))}
    optimizers_and_aliases = {"lbfgs", "sophia", "scale_by_galore", "inject_stateful_hyperparams"}
    assert len(found) > 15
    assert found <= WRAPPERS.keys() | {"lookahead"} | optimizers_and_aliases


def drop_if(condition):
    def drop(update, _):
        return jnp.where(condition, jnp.zeros_like(update), update)

    return optax.stateless_with_tree_map(drop)


@pytest.mark.parametrize("link", [optax.set_to_zero(), optax.freeze(TABLE), drop_if(True)])
@pytest.mark.parametrize("compile", [lambda fun: fun, jax.jit])
def test_an_update_cannot_be_dropped(link, compile):
    grads = {"table": jaxops.RowSparse([7], jnp.ones((1, WIDTH)), (ROWS, WIDTH)), "w": start()["w"]}
    tx = optax.chain(EXACT, link)
    with pytest.raises(ValueError, match="must be applied unchanged"):
        compile(tx.update)(grads, tx.init(start()), start())


PARAMS = {
    "user": jnp.ones((100, 4)),
    "item": jnp.ones((100, 4)),
    "head": {"user": jnp.ones((100, 4))},
}


@pytest.mark.parametrize(
    "tables",
    [["user", "item"], {"user": True, "item": True, "head": {"user": False}}, True],
    ids=["names", "a mask", "all"],
)
def test_a_valid_partition_is_taken(tables):
    """Each part sees only some of the tables, or none, and a dense param is named like a table."""
    exact = jaxops.exact(optax.add_decayed_weights(-0.5), tables)
    parts = {"a": exact, "b": exact, "unused": exact, "dense": ADAM}
    tx = optax.partition(parts, {"user": "a", "item": "b", "head": "dense"})
    rows = jaxops.RowSparse([3], jnp.zeros((1, 4)), (100, 4))
    grads = {"user": rows, "item": rows, "head": {"user": jnp.zeros((100, 4))}}
    updates, state = tx.update(grads, tx.init(PARAMS), PARAMS)
    params, _ = jaxops.catch_up(optax.apply_updates(PARAMS, updates), state)
    assert [jnp.unique(x).tolist() for x in jax.tree.leaves(params)] == [[1], [0.5], [0.5]]


def test_a_masked_link_may_have_slots_for_a_param_that_is_named_like_a_table():
    is_head = {"user": False, "item": False, "head": True}
    exact = jaxops.exact(ADAM, {"user": True, "item": True, "head": False})
    state = optax.chain(exact, optax.masked(optax.trace(0.9), is_head)).init(PARAMS)
    runs.assert_near(jaxops.catch_up(PARAMS, state)[0], PARAMS, 0)


@pytest.mark.parametrize(
    "wrap", [lambda tx: tx, then(optax.identity()), partition, jaxops.stochastic_rounding]
)
def test_tree_map_params_keeps_the_structure_of_the_state(wrap):
    tx = wrap(EXACT)
    state = tx.init(start())
    names = optax.tree_map_params(tx, lambda _: "param", state, transform_non_params=lambda _: "no")
    assert jax.tree.structure(names) == jax.tree.structure(state)
    for (path, _), name in zip(
        jax.tree.leaves_with_path(state), jax.tree.leaves(names), strict=True
    ):
        assert (name == "param") == any(getattr(key, "name", "") in ("mu", "nu") for key in path)
    assert jax.tree.structure(optax.tree_map_params(tx, abs, state)) == jax.tree.structure(state)
