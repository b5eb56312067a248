"""On a GPU, a branch with little work runs in every call, and writes only if it is taken."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from jaxops.lowering.loops import run_if
from jaxops.rows.write import write_rows
from tests.back_ends import BackEnds, as_for_a_gpu, assert_same
from tests.batches import ids_for
from tests.cuda import emulator
from tests.helpers import assert_close, normal, spec, sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")

ADAMW = optax.adamw(0.1, eps=1e-3, weight_decay=0.5)
# The inner optimizer, and the window's other settings.
WINDOWS = {
    "exact": (jaxops.exact(ADAMW, "table"), {}),
    "clipped": (jaxops.lazy(optax.chain(optax.clip_by_global_norm(1.0), ADAMW)), {}),
    "refusing": (jaxops.rmsprop(0.1), {"on_overflow": "refuse", "reduction": "mean"}),
    "skipping": (jaxops.rowwise_adagrad(0.1, 0.1), {"skip_nonfinite": True}),
}


def window(name):
    inner, options = WINDOWS[name]
    return jaxops.accumulate_gradients(inner, 3, tables="table", capacity=40, **options)


def step(tx, carry, batch):
    (params, state), (ids, rows, weight, flush) = carry, batch
    grads = {"table": jaxops.RowSparse(ids, rows, params["table"].shape), "layer": rows[0]}
    updates, state = tx.update(grads, state, params, weight=weight, flush=flush)
    return (optax.apply_updates(params, updates), state), state.updated


def train(name, params, batches):
    with emulator.with_a_gpus_branches():
        tx = window(name)
        return jax.lax.scan(functools.partial(step, tx), (params, tx.init(params)), batches)


@pytest.mark.parametrize("name", sweep(WINDOWS, always=[]))
def test_a_window_has_the_state_that_it_has_with_a_branch(name):
    tx, back_ends = window(name), BackEnds(functools.partial(train, name))
    params = {"table": normal(0, 300, 4), "layer": normal(1, 4)}
    with_branch = jax.jit(functools.partial(jax.lax.scan, functools.partial(step, tx)))

    @given(st.integers(0, 2**32), st.sampled_from([300, 60, 20]), st.data())
    @settings(max_examples=settings().max_examples // 3)
    def check(seed, num_rows, data):
        rng = np.random.default_rng(seed)
        ids = np.stack([data.draw(ids_for(num_rows, 25)) for _ in range(12)])
        ids = np.where(rng.random((12, 1)) < 0.8, ids % num_rows, ids)
        rows = rng.integers(-8, 9, (12, 25, 4)).astype(np.float32)
        rows[rng.integers(12), 3] = np.inf if name == "skipping" else 0
        batches = ids, rows, rng.choice(np.float32([1, 1, 2, 0]), 12), rng.random(12) < 0.1
        expected = with_branch((params, tx.init(params)), batches)
        for actual in back_ends(params, batches):
            assert_close(actual, expected, rtol=1e-4, atol=1e-5)
            assert_same(
                actual[0][1].accumulator.sums["table"], expected[0][1].accumulator.sums["table"]
            )

    check()


def has_branch(fun, *args):
    return " conditional(" in as_for_a_gpu(fun).lower(spec(dtype=bool), *args).compile().as_text()


def writing(condition, table, count):
    def write(value):
        return write_rows(value[0], jnp.int32([1, 3]), jnp.ones((2, 2))), value[1] + 1

    return run_if(condition, write, (table, count))


@pytest.mark.parametrize("is_taken", [False, True])
def test_rows_are_written_and_counted_only_if_the_branch_is_taken(is_taken):
    table, count = as_for_a_gpu(writing)(is_taken, jnp.zeros((4, 2)), jnp.int32(5))
    assert (table[:, 0].tolist(), count) == ([0, is_taken, 0, is_taken], 5 + is_taken)
    assert not has_branch(writing, spec(10**8, 2), spec(dtype="int32"))


@pytest.mark.parametrize(
    ("work", "size"),
    [
        (lambda x: x + 1, 10**8),
        (lambda x: jax.lax.while_loop(lambda x: x[0] < 5, lambda x: x + 1, x), 4),
    ],
    ids=["a large array", "a loop"],
)
def test_work_that_may_take_long_stays_in_a_branch(work, size):
    assert has_branch(lambda condition, x: run_if(condition, work, x), spec(size))


def test_so_does_a_side_effect():
    seen = []

    def work(x):
        jax.debug.callback(seen.append, x)
        return x + 1

    with emulator.with_a_gpus_branches():
        run = jax.jit(lambda condition, x: run_if(condition, work, x))
        assert [run(x, jnp.int32(1)) for x in (False, True)] == [1, 2]
    jax.effects_barrier()
    assert seen == [1]
