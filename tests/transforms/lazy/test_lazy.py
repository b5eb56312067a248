import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops import PAD, RowSparse, lazy
from tests.helpers import (
    IS_EMULATING,
    IS_ON_CPU,
    MB,
    assert_close,
    assert_identical,
    densify,
    normal,
    run,
    spec,
    step_temporary_bytes,
    sweep,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")

# Every optimizer alias of the oldest supported optax that needs nothing but a learning rate.
ALIASES = """adabelief adadelta adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb lars
    lion nadam nadamw novograd optimistic_adam_v2 optimistic_gradient_descent radam rmsprop rprop
    sgd sign_sgd signum sm3 yogi""".split()  # noqa: SIM905
CONTRIBUTED = """acprop ademamix adopt cocob dadapt_adamw dog dowg madgrad
    schedule_free_adamw schedule_free_sgd simplified_ademamix""".split()  # noqa: SIM905
SCHEDULE = optax.linear_schedule(0.1, 0.01, 3)
clip = optax.clip_by_global_norm(0.1)
WORKS = {name: getattr(optax, name)(0.1) for name in ALIASES}
WORKS |= {name: getattr(optax.contrib, name)(0.1) for name in CONTRIBUTED}
WORKS |= {
    "sgd_momentum_schedule": optax.sgd(SCHEDULE, 0.9, nesterov=True),
    "clip_then_adam": optax.chain(clip, optax.adam(SCHEDULE)),
    "nan_padding_then_clip": optax.chain(optax.adam(0.1, eps=0), clip),
    "noise_then_clip": optax.chain(optax.add_noise(1.0, 0.5, key=0), clip),
    "noisy_sgd": optax.noisy_sgd(0.1, key=0),
    "add_decayed_weights": optax.chain(optax.add_decayed_weights(0.1), clip),
    "apply_if_finite": optax.apply_if_finite(optax.chain(optax.adam(0.1), clip), 2),
    "adaptive_grad_clip": optax.adaptive_grad_clip(0.1),
    "centralize": optax.centralize(),
    "clip": optax.clip(0.5),
    "ema": optax.ema(0.9),
    "identity": optax.identity(),
    "inject_hyperparams": optax.inject_hyperparams(optax.adamw)(SCHEDULE),
    "keep_params_nonnegative": optax.keep_params_nonnegative(),
    "masked": optax.masked(optax.adam(0.1), {"table": True, "w": False}),
    "normalize_by_update_norm": optax.normalize_by_update_norm(),
    "scale_by_distance_over_gradients": optax.scale_by_distance_over_gradients(),
    "scale_by_param_block_norm": optax.scale_by_param_block_norm(),
    "scale_by_schedule": optax.scale_by_schedule(SCHEDULE),
    "set_to_zero": optax.set_to_zero(),
    "zero_nans": optax.zero_nans(),
    "conditionally_mask": optax.conditionally_mask(optax.adam(0.1), lambda step: step != 1),
    "conditionally_transform": optax.conditionally_transform(clip, lambda step: step != 1),
    "freeze": optax.freeze({"table": True, "w": False}),
    "snapshot": optax.snapshot("norm", optax.tree.norm),
    "prodigy": optax.contrib.prodigy(),
    "mechanize": optax.contrib.mechanize(optax.adam(0.1)),
    "jaxops_rmsprop": jaxops.rmsprop(0.1, centered=True, catch_up=True),
}
REFUSED = {
    "adafactor": (optax.adafactor(0.1), "number of rows"),
    "adafactor_factored": (optax.adafactor(0.1, min_dim_size_to_factor=2), "number of rows"),
    "clip_by_block_rms": (optax.clip_by_block_rms(0.1), "number of rows"),
    "scale_by_param_block_rms": (optax.scale_by_param_block_rms(), "number of rows"),
    "lbfgs": (optax.lbfgs(0.1, linesearch=None), "not row-shaped"),
    "flatten": (optax.flatten(optax.adam(0.1)), "not row-shaped"),
    "flatten_stateless": (optax.flatten(clip), "combines rows"),
    "muon": (optax.contrib.muon(0.1), "rows"),
    "galore": (optax.contrib.galore(0.1), "rows"),
    "backtracking_linesearch": (optax.scale_by_backtracking_linesearch(3), "whole params"),
    "zoom_linesearch": (optax.scale_by_zoom_linesearch(3), "whole params"),
    "sort": (optax.stateless_with_tree_map(lambda g, _: jnp.sort(g, axis=0)), "with sort"),
    "cumsum": (optax.stateless_with_tree_map(lambda g, _: g.cumsum(0)), "with cumsum"),
    "first_row": (optax.stateless_with_tree_map(lambda g, _: g - g[0]), "with slice"),
    "column_order": (optax.stateless_with_tree_map(lambda g, _: g * g.T.ravel().sum()), "reshape"),
    "apply_every": (optax.apply_every(2), "use jaxops.accumulate_gradients"),
    "MultiSteps": (optax.MultiSteps(optax.sgd(0.1), 2), "use jaxops.accumulate_gradients"),
    "accumulate": (jaxops.accumulate_gradients(optax.sgd(0.1), 2), "use jaxops.accumulate_grad"),
}
COMMON = [
    "sgd",
    "adam",
    "adamw",
    "adagrad",
    "rmsprop",
    "clip_then_adam",
    "apply_if_finite",
    "masked",
]
ROWS = 11
PARAMS = {"table": normal(0, ROWS, 3), "w": normal(1, 2)}


def on_touched_rows(update, grads, state, params, ids):
    """The dense optimizer on copies of just the rows `ids`."""

    def is_table(x):
        return np.shape(x)[:1] == (ROWS,)

    small = jax.tree.map(lambda x: np.asarray(x)[ids] if is_table(x) else x, (grads, state, params))
    updates, new_state = update(*small)

    def write(old, new):
        return old.at[ids].set(new) if is_table(old) else new

    new = optax.apply_updates(small[2], updates), new_state
    return updates, jax.tree.map(write, (params, state), new)


def assert_relatively_close(actual, expected):
    """Some optimizers start with updates far too small to show in the params."""
    assert_close(actual, expected, rtol=0, atol=1e-3 * np.abs(expected).max())


def without_keys(tree):
    return [x for x in jax.tree.leaves(tree) if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]


@pytest.mark.parametrize("name", sweep(WORKS, always=COMMON))
def test_it_equals_the_optimizer_on_the_touched_rows(name):
    if "nois" in name and (IS_EMULATING or not IS_ON_CPU):
        pytest.skip("noise is drawn by position, and a GPU lists the rows in another order")
    inner = WORKS[name]
    tx, dense_update = lazy(inner), jax.jit(inner.update)
    # Both lists are six long: the first has no padding, and the second has repeats and PAD too.
    batches = [[7, 2, 0, 10, 4, 5], [2, PAD, 9, 2, 0, 9], [9, 1, 7, 1, PAD, PAD]]
    ours = expected = PARAMS, inner.init(PARAMS)
    for step, ids in enumerate(batches):
        grads = {"table": RowSparse(ids, normal(step, 6, 3), (ROWS, 3)), "w": normal(step, 2)}
        updates, state = tx.update(grads, ours[1], ours[0])
        before, ours = ours, (optax.apply_updates(ours[0], updates), state)
        touched = np.array([i for i in dict.fromkeys(ids) if i != PAD])
        # From the same state, so that only one step's rounding lies between the two updates.
        wanted, _ = on_touched_rows(dense_update, densify(grads), before[1], before[0], touched)
        assert_relatively_close(updates["table"].to_dense()[touched], wanted["table"])
        _, expected = on_touched_rows(
            dense_update, densify(grads), expected[1], expected[0], touched
        )
        assert_close(without_keys(ours), without_keys(expected))
    assert_identical(ours[0]["table"][3], PARAMS["table"][3])


GRADS = {"table": RowSparse([4, 1, 4], normal(2, 3, 3), (ROWS, 3)), "w": normal(3, 2)}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_run_on_some_rows_is_refused_with_the_reason(name):
    inner, reason = REFUSED[name]
    with pytest.raises(ValueError, match=f"lazy cannot .*{reason}"):
        run(lazy(inner), PARAMS, [GRADS])


OTHER_REMEDIES = {
    "accumulate": "name it in tables",
    "backtracking_linesearch": "missing 3 required",  # As for a dense gradient.
    "zoom_linesearch": "missing 3 required",
}


@pytest.mark.parametrize("name", [*WORKS, *REFUSED])
def test_outside_lazy_each_is_right_or_raises(name):
    tx = WORKS.get(name) or REFUSED[name][0]
    try:
        updates, _ = tx.update(GRADS, tx.init(PARAMS), PARAMS)
    except (TypeError, ValueError, NotImplementedError) as error:
        message = str(error)
    else:
        assert_close(updates, tx.update(densify(GRADS), tx.init(PARAMS), PARAMS)[0])
        return
    assert name not in ("identity", "jaxops_rmsprop")
    assert OTHER_REMEDIES.get(name, "inside jaxops.lazy") in message


def test_the_sweep_covers_every_alias():
    aliases = {
        name
        for name, f in vars(optax).items()
        if inspect.isfunction(f) and f.__module__ == optax.adam.__module__
    }
    # The first is deprecated. The second needs the loss, and has the next test.
    assert aliases - {*WORKS, *REFUSED} <= {"optimistic_adam", "polyak_sgd"}


@pytest.mark.parametrize("tx", [optax.polyak_sgd(), optax.contrib.reduce_on_plateau()])
def test_extra_arguments_reach_the_optimizer(tx):
    assert_close(
        run(lazy(tx), PARAMS, [GRADS], value=0.5)[0],
        run(tx, PARAMS, [densify(GRADS)], value=0.5)[0],
    )


def test_lookahead_is_refused_with_the_reason():
    tx = lazy(optax.lookahead(optax.adam(0.1), 2, 0.5))
    with pytest.raises(ValueError, match=r"whole params \(LookaheadState\)"):
        run(tx, optax.LookaheadParams.init_synced(PARAMS), [GRADS])


@pytest.mark.parametrize("rows", [np.array([4, 1]), slice(1, 3), 4])
def test_an_optimizer_cannot_take_the_touched_rows_for_the_table_in_its_own_loss(rows):
    def loss(params):
        return jnp.sum(params["table"][rows] ** 2)

    with pytest.raises(ValueError, match="lazy cannot run"):
        run(lazy(optax.contrib.sophia(0.1)), PARAMS, [GRADS], obj_fn=loss)


def test_tables_of_one_shape_keep_their_own_state():
    params = {"a": jnp.ones(3), "b": jnp.ones(3), "dense": jnp.ones(3)}
    grads = params | {"a": RowSparse([0], [1.0], (3,)), "b": RowSparse([2], [2.0], (None,))}
    _, state = lazy(optax.trace(0.9)).update(grads, optax.trace(0.9).init(params))
    assert {k: v.tolist() for k, v in state.trace.items()} == {
        "a": [1, 0, 0],
        "b": [0, 0, 2],
        "dense": [1, 1, 1],
    }


@pytest.mark.parametrize("ids", [[], [PAD, PAD, PAD]])
@pytest.mark.parametrize("name", ["clip_then_adam", "sm3", "lamb"])
def test_a_gradient_with_no_rows_leaves_the_table_alone(name, ids):
    grads = GRADS | {"table": RowSparse(ids, np.full((len(ids), 3), np.nan), (ROWS, 3))}
    params, state = run(lazy(WORKS[name]), PARAMS, [grads])
    assert_identical(params["table"], PARAMS["table"])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((params, state)))


def test_apply_if_finite_skips_a_bad_row():
    grads = GRADS | {"table": RowSparse([1], np.full((1, 3), np.nan), (ROWS, 3))}
    params, state = run(lazy(WORKS["apply_if_finite"]), PARAMS, [grads])
    assert_identical(params, PARAMS)
    assert state.total_notfinite == 1


def test_a_gradient_for_another_table_is_named():
    grads = GRADS | {"table": RowSparse([1], np.ones((1, 3)), (5, 3))}
    tx = lazy(optax.adam(0.1))
    with pytest.raises(ValueError, match=r"updates\['table'\] has shape \(5, 3\), but params"):
        tx.update(grads, tx.init(PARAMS), PARAMS)
    with pytest.raises(ValueError, match=r"state.*\['table'\] has shape \(11,\)"):
        tx.update(grads, tx.init(PARAMS))
    with pytest.raises(ValueError, match="stack of RowSparse"):
        tx.update(jax.vmap(lambda _: GRADS)(jnp.ones(2)), tx.init(PARAMS))


@pytest.mark.memory
@pytest.mark.parametrize(
    "name", ["adamw", "adagrad", "lion", "lamb", "optimistic_gradient_descent", "apply_if_finite"]
)
def test_the_donated_step_needs_no_table_sized_memory(name):
    def loss(params, ids):
        return jnp.sum(params[0][ids] * params[1][ids + 1])

    params, ids = [spec(10**6, 64)] * 2, spec(256, dtype="int32")
    assert step_temporary_bytes(loss, lazy(WORKS[name]), params, ids) < 2 * MB
