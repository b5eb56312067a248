"""A run outlives an interrupt at any moment, and an evaluation that fails."""

import concurrent.futures
import contextlib
import copy
import gc
import inspect
import itertools
import pickle
import signal
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from tests.helpers import IS_ON_CPU, assert_identical, sweep
from tests.training.dense import ADAMW, TRAINER, Dense, steps, train
from tests.transforms.exact.runs import assert_near, loss, start

pytestmark = pytest.mark.usefixtures("standard_promotion")

BATCH = steps(1)[0]


@contextlib.contextmanager
def interrupted_at(count):
    """Raises `KeyboardInterrupt` before the `count`-th instruction, if there are so many.

    It counts only the package's own, and no generator's, whose errors Python may ignore. Nor does
    it count those that swap the handlers of signals, which would stay swapped for later tests.
    """
    counter, earlier = itertools.count(), sys.gettrace()

    def trace(frame, event, arg):
        frame.f_trace_opcodes = True
        name = frame.f_code.co_filename
        if (
            frame.f_code.co_flags & inspect.CO_GENERATOR
            or "jaxops" not in name
            or "signals" in name
        ):
            return None
        if event == "opcode" and next(counter) == count:
            raise KeyboardInterrupt
        return trace

    sys._getframe().f_trace_opcodes = True  # Python 3.12 needs this before the first event.
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


@jax.tree_util.register_pytree_node_class
class Slow:
    """A pytree that runs the package's Python when it is built, where an interrupt can land."""

    def __init__(self, value):
        self.value, _ = value, jaxops.is_sparse(value)

    def tree_flatten(self):
        return [self.value], None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def with_aux(params, batch):
    value = jnp.mean((params["table"][batch[0]] - params["w"][batch[0] % 4, None]) ** 2)
    return value, Slow(value)


def mined(params, batch):
    """The rows of one table choose those of another, so `evaluate` catches up twice."""
    return params["w"][jnp.argmax(params["table"][:, 0]) % 4]


@pytest.mark.parametrize("call", sweep(["step", "evaluate"], always=["step"]))
def test_an_interrupt_at_any_instruction_leaves_a_run_from_before_the_call_or_after_it(call):
    trainer = jaxops.Trainer(with_aux, ADAMW, True, has_aux=True)
    method = getattr(trainer, call)
    args = (BATCH,) if call == "step" else (mined, BATCH)
    run, _ = method(train(trainer, trainer.init(start()), steps(2)), *args)
    run, outcomes = method(run, *args)[0], set()
    for count in itertools.count(step=1 if call == "step" else 3):
        before = int(run.count + 0)
        try:
            with interrupted_at(count):
                new, _ = method(run, *args)
        except KeyboardInterrupt:
            new = trainer.recover(run)
            outcomes.add((new is run, int(new.count + 0) - before))
            # A recovered run is checked anew. jaxlib leaks a level of recursion for each interrupt
            # in a tree's `is_leaf` there, so this plain step takes that check.
            run = run if new is run else trainer.step(new, BATCH)[0]
        else:
            break
    assert outcomes == {(True, 0), (False, call == "step")}
    expected = train(trainer, trainer.init(start()), steps(2) + [BATCH] * (int(new.count) - 2))
    assert_near(trainer.unwrap(new), trainer.unwrap(expected))


@pytest.fixture
def alarm():
    """It interrupts as Ctrl-C does. JAX's callback in the collector would swallow that."""
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    gc.disable()
    yield
    gc.enable()
    assert signal.getsignal(signal.SIGINT) is on_ctrl_c
    signal.signal(signal.SIGALRM, earlier)


AUX = {
    "nothing": lambda value: None,
    "a random key": lambda value: jax.random.key(0),
    "a side effect": lambda value: jax.debug.callback(lambda x: None, value),
}


@pytest.mark.parametrize("name", sweep(AUX, always=["a random key"]))
def test_a_real_signal_loses_no_step(name, alarm):
    def loss_fn(params, batch):
        return (value := loss(params, batch)), AUX[name](value)

    trainer = jaxops.Trainer(loss_fn, jaxops.lazy(ADAMW), "table", has_aux=True)
    run, done = train(trainer, trainer.init(start()), [BATCH]), 1
    for turn in range(50):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.002 + turn / 99_991)
            for _ in range(100_000):
                run, _ = trainer.step(run, BATCH)
                done += 1
        except KeyboardInterrupt:
            run = trainer.recover(run)
        assert int(run.count) - done in (0, 1)
        done = int(run.count)
    assert_identical(run, train(trainer, trainer.init(start()), [BATCH] * done))


def test_a_signal_stops_a_trace_at_once_and_waits_for_a_first_call_that_has_begun(alarm):
    def loss_fn(params, batch, when):
        if when == "traced":
            signal.raise_signal(signal.SIGALRM)
            pytest.fail("the signal was held back")
        jax.debug.callback(lambda: signal.raise_signal(signal.SIGALRM))
        return loss(params, batch)

    trainer = jaxops.Trainer(loss_fn, jaxops.lazy(ADAMW), "table")
    run = trainer.init(start())
    for count, when in enumerate(["traced", "run"]):
        with pytest.raises(KeyboardInterrupt):
            jax.block_until_ready(trainer.step(run, BATCH, when))
        run = trainer.recover(run)
        assert run.count == count


def test_a_step_works_in_another_thread():
    trainer = jaxops.Trainer(lambda table: table[0], optax.sgd(0.1), True)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(trainer.step, trainer.init(jnp.zeros(3))).result()[0].count == 1


def fail(x):
    raise RuntimeError("it failed")


def failing(x):
    return jax.pure_callback(fail, x, x)


@contextlib.contextmanager
def failure(*kinds):
    """Expects an error, which may come from the device."""
    with pytest.raises((*kinds, jax.errors.JaxRuntimeError)):
        yield
    _succeed()  # JAX keeps the outcome of the last callback, and would raise it again at exit.


_succeed = jax.jit(lambda: jax.debug.callback(lambda: None))
FAILURES = {
    "while it is traced": lambda params, ids: params["nothing"],
    "in its result": lambda params, ids: failing(params["table"][ids[:3]]),
    "in its ids": lambda params, ids: params["table"][failing(ids[:3])],
    # These ask for terabytes at once, which the allocator refuses.
    "for memory": lambda params, ids: params["table"][ids] @ params["table"][ids].T,
    "for memory in its ids": lambda params, ids: params["table"][
        jnp.sort(ids[:, None] * ids[None])[:3, 0]
    ],
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failed_evaluation_leaves_a_whole_run(name):
    if "memory" in name and not IS_ON_CPU:
        pytest.skip("a GPU's compiler may refuse the program, or take minutes over it")
    run = train(TRAINER, TRAINER.init(start()), steps(5))
    with failure(KeyError, ValueError):
        run, result = TRAINER.evaluate(run, FAILURES[name], np.zeros(10**6, np.int32))
        jax.block_until_ready(result)
    run = train(TRAINER, TRAINER.recover(run), steps(5, 1))
    Dense().train(steps(5) + steps(5, 1)).assert_is(TRAINER, run)


def test_evaluate_traces_its_function_once_so_that_it_reads_the_rows_that_were_caught_up():
    drawn = []

    def fun(params):
        drawn.append(100 + len(drawn))
        return params["table"][drawn[-1]]

    _, row = TRAINER.evaluate(train(TRAINER, TRAINER.init(start()), steps(5)), fun)
    assert drawn == [100]
    assert_near(row, Dense().train(steps(5)).params["table"][100])


def test_evaluate_finds_ids_only_after_the_rows_that_choose_them_are_caught_up():
    tx = optax.add_decayed_weights(-0.5)
    trainer = jaxops.Trainer(lambda params: 0 * params["a"][999], tx, True)
    run = trainer.init({"a": jnp.ones(1000).at[999].set(1.5), "b": jnp.ones(1000)})
    run, _ = trainer.step(run)  # Row 999 has decayed, and so lies below the stale rows.
    assert trainer.evaluate(run, lambda params: params["b"][params["a"].argmax()])[1] == 0.5


def test_recover_gives_a_live_run_as_it_is_and_a_consumed_one_only_from_the_last_call():
    first, other = TRAINER.init(start()), TRAINER.init(start())
    assert TRAINER.recover(first) is first
    TRAINER.step(first, BATCH)
    with pytest.raises(ValueError, match=r"was donated.*run = trainer\.recover\(run\)"):
        TRAINER.step(first, BATCH)
    assert TRAINER.recover(first).count == 1
    other, _ = TRAINER.step(other, BATCH)
    jax.jit(TRAINER.step, donate_argnums=0)(other, BATCH)
    for run in (first, other):
        with pytest.raises(ValueError, match="recover does not have the run"):
            TRAINER.recover(run)
    with pytest.raises(TypeError, match="must be a run"):
        TRAINER.recover(start())


def test_a_run_is_recovered_although_a_view_kept_its_count_alive():
    run = TRAINER.init(start())
    view = np.asarray(run.count)
    TRAINER.step(run, BATCH)
    assert (view, TRAINER.recover(run).count) == (0, 1)


def test_a_run_that_the_user_has_dropped_is_freed():
    def table_after_step(run):
        return weakref.ref(TRAINER.step(run, BATCH)[0]._params["table"])

    held, on_host = TRAINER.init(start()), jax.tree.map(np.array, TRAINER.init(start()))
    tables = table_after_step(TRAINER.init(start()))(), table_after_step(on_host)()
    assert tables == (None, None)
    table = table_after_step(held)
    assert table() is not None
    table_after_step(TRAINER.init(start()))
    assert table() is None


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_a_run_is_checked_again(clone):
    trainer = jaxops.Trainer(lambda table: table[0], optax.sgd(0.1), True)
    run = trainer.init(jnp.zeros(3))
    assert vars(run)
    assert not vars(clone(run))
