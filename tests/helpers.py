import contextlib
import itertools
import math
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops import is_sparse
from tests.reference import f64

ROOT = pathlib.Path(__file__).parent.parent
MB = 2**20
IS_ON_CPU = jax.default_backend() == "cpu"
IS_EMULATING = IS_ON_CPU and os.environ.get("JAXOPS_KERNELS") == "cuda"
"""Whether every test runs on the emulated CUDA kernels."""
KERNELS_RUN = IS_ON_CPU and jaxops.has_kernels() and not IS_EMULATING
# XLA's CPU compiler in JAX 0.10 converts a whole bfloat16 table to float32 to write a row of it.
XLA_COPIES_BFLOAT16 = jax.__version_info__ < (0, 11) and IS_ON_CPU and not KERNELS_RUN
BFLOAT16_IN_PLACE = pytest.param(
    "bfloat16", marks=pytest.mark.xfail(XLA_COPIES_BFLOAT16, reason="XLA", strict=True)
)


def import_nnx():
    """flax.nnx imports JAX's private names, so it can lag a JAX release, as it does 0.12.2."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def make_mesh(shape, *args):
    """A CPU has four virtual devices, but a machine may have just one GPU."""
    if math.prod(shape) > jax.device_count():
        pytest.skip(f"needs {math.prod(shape)} devices")
    return jax.make_mesh(shape, *args)


def densify(tree):
    return jax.tree.map(lambda x: x.to_dense() if is_sparse(x) else x, tree, is_leaf=is_sparse)


def listed(rows):
    return set(np.asarray(rows.indices).tolist()) - {jaxops.PAD}


def as_dict(rows):
    """{row: value} for a rank-1 RowSparse, which must list each row once."""
    pairs = zip(rows.indices.tolist(), rows.values.tolist(), strict=True)
    pairs = [pair for pair in pairs if pair[0] != jaxops.PAD]
    assert len(pairs) == len(dict(pairs))
    return dict(pairs)


def assert_close(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=False):
    def compare(a, b):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(f64(a), f64(b), rtol=rtol, atol=atol, equal_nan=equal_nan)

    jax.tree.map(compare, densify(actual), densify(expected))


def assert_identical(actual, expected):
    def compare(a, b):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())

    jax.tree.map(compare, actual, expected)


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(np.float32))


def spec(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def compiled(lowered):
    """With the fusions that a user's program gets, on which its memory depends."""
    has_other_emitters = IS_ON_CPU and jax.__version_info__ < (0, 11)
    return lowered.compile({"xla_cpu_use_fusion_emitters": True} if has_other_emitters else None)


def temporary_bytes(fun, *args, donate=()):
    lowered = jax.jit(fun, donate_argnums=donate).lower(*args)
    return compiled(lowered).memory_analysis().temp_size_in_bytes


def rounded_for(dtype, tx):
    """The optimizer, inside `stochastic_rounding` if a table of this dtype needs that."""
    return jaxops.stochastic_rounding(tx) if jnp.dtype(dtype).itemsize == 2 else tx


def train_step(loss_fn, tx, tables, has_aux=False, **options):
    grad_fn = jaxops.value_and_sparse_grad(loss_fn, tables, has_aux=has_aux, **options)

    def step(params, state, batch):
        value, grads = grad_fn(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def step_temporary_bytes(loss_fn, tx, params, batch, tables=True, has_aux=False, **options):
    step = train_step(loss_fn, tx, tables, has_aux, **options)
    return temporary_bytes(step, params, jax.eval_shape(tx.init, params), batch, donate=(0, 1))


def run(tx, params, gradients, **extra_args):
    """The params and state after an update for each gradient."""
    state = tx.init(params)
    for grads in gradients:
        updates, state = tx.update(grads, state, params, **extra_args)
        params = optax.apply_updates(params, updates)
    return params, state


@contextlib.contextmanager
def count_compiles():
    events = []

    def listener(event, duration, **kwargs):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def dense_op(state, *args):
    """The plain or centered op on a dict of var and slots."""
    op = jaxops.apply_centered_rms_prop if "mg" in state else jaxops.apply_rms_prop
    return _call(op, state, args)


def sparse_op(state, *args):
    op = jaxops.sparse_apply_centered_rms_prop if "mg" in state else jaxops.sparse_apply_rms_prop
    return _call(op, state, args)


def _call(op, state, args):
    slots = [state[name] for name in ("var", "mg", "ms", "mom") if name in state]
    return op(*slots, *args)._asdict()


def sweep(cases, always, ids=None):
    """Test parameters, of which those not named in `always` run only with `-m sweep`.

    A case is its own name, unless `ids` gives the names.
    """
    named = list(zip(cases if ids is None else ids, cases, strict=True))
    assert all(any(name == x for name, _ in named) for x in always)
    return [
        pytest.param(x, id=ids and name, marks=[] if name in always else pytest.mark.sweep)
        for name, x in named
    ]


def all_pairs(*settings):
    """A few rows of the settings' product, in which any two values of two settings still meet."""
    rows = {
        row: set(itertools.combinations(enumerate(row), 2)) for row in itertools.product(*settings)
    }
    unmet, chosen = set().union(*rows.values()), []
    while unmet:
        chosen.append(max(rows, key=lambda row: len(rows[row] & unmet)))
        unmet -= rows[chosen[-1]]
    return chosen
