"""Which optimizers become one kernel, and that being one changes nothing but the cost."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from tests.back_ends import BackEnds, kernels_in, needs_kernels
from tests.helpers import (
    MB,
    assert_close,
    compiled,
    normal,
    rounded_for,
    spec,
    step_temporary_bytes,
    sweep,
    train_step,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")

SCHEDULE = optax.cosine_decay_schedule(0.1, 10)
EPS = 1e-4  # optax refuses a smaller one for float16.
FUSED = {
    "adam": optax.adam(0.1, eps=EPS),
    "adamw": optax.adamw(SCHEDULE, eps=EPS, weight_decay=0.1),
    "adam with a bfloat16 mean": optax.adam(0.1, eps=EPS, mu_dtype=jnp.bfloat16, nesterov=True),
    "adagrad": optax.adagrad(0.1, eps=EPS),
    "momentum": optax.sgd(0.1, momentum=0.9),
    "lion": optax.lion(0.1),
    "rmsprop": optax.rmsprop(0.1, eps=EPS, centered=True, momentum=0.9),
    "injected": optax.inject_hyperparams(optax.adamw)(SCHEDULE),
    "clipped by value": optax.chain(optax.clip(0.5), optax.adam(0.1, eps=EPS)),
}
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))


def loss_fn(table, ids):
    return jnp.sum(jnp.sin(table[ids].astype(jnp.float32)))


def compiled_step(tx, dtype=jnp.float32):
    table = spec(10_000, 64, dtype=dtype)
    step = jax.jit(train_step(loss_fn, tx, True), donate_argnums=(0, 1))
    return compiled(step.lower(table, jax.eval_shape(tx.init, table), spec(300, dtype=jnp.int32)))


@needs_kernels
@pytest.mark.parametrize("dtype", sweep(["float32", "bfloat16", "float16"], ["float32"]))
@pytest.mark.parametrize("name", [*FUSED, "jaxops.rmsprop"])
def test_a_stock_optimizer_is_one_kernel_with_no_arithmetic_left_to_xla(name, dtype):
    tx = jaxops.lazy(FUSED[name]) if name in FUSED else jaxops.rmsprop(0.1, centered=True)
    tx = rounded_for(dtype, tx)
    table, ids = spec(10_000, 64, dtype=dtype), spec(300, dtype=jnp.int32)

    def update(ids, values, state, table):
        updates, state = tx.update(jaxops.RowSparse(ids, values, table.shape), state, table)
        return optax.apply_updates(table, updates), state

    args = ids, spec(300, 64, dtype=dtype), jax.eval_shape(tx.init, table), table
    program = compiled(jax.jit(update, donate_argnums=(2, 3)).lower(*args))
    assert kernels_in(program) == ["update_rows"]
    results = (line.partition("(%")[0] for line in program.as_text().splitlines())
    assert not [x for x in results if "[300,64]" in x and x.endswith("fusion")]


@needs_kernels
def test_so_is_a_sum_along_the_rows_of_a_stack():
    tx, stack = jaxops.rowwise_adagrad(0.1), spec(4, 1000, 64)
    step = jax.jit(train_step(lambda x, ids: loss_fn(x[2], ids), tx, True, row_axes=2))
    lowered = step.lower(stack, jax.eval_shape(tx.init, stack), spec(300, dtype=jnp.int32))
    assert kernels_in(lowered.compile()) == ["after", "read", "update_rows"]


@needs_kernels
def test_a_step_reads_its_rows_and_then_updates_them():
    kernels = kernels_in(compiled_step(jaxops.lazy(FUSED["adam"])))
    assert kernels == ["after", "read", "update_rows"]


@needs_kernels
def test_a_global_norm_is_one_more_pass_of_the_kernel():
    program = compiled_step(jaxops.lazy(CLIPPED))
    assert kernels_in(program) == ["after", "read", "update_rows", "update_rows"]
    assert " scatter(" not in program.as_text()
    assert " gather(" not in program.as_text()


@needs_kernels
def test_a_rule_that_no_program_can_express_still_has_native_reads_and_writes():
    def update(grads, state, params):
        return jnp.tanh(grads), jnp.cumsum(state + grads, axis=1)

    program = compiled_step(jaxops.lazy(optax.GradientTransformation(jnp.zeros_like, update)))
    assert " scatter(" not in program.as_text()
    assert " gather(" not in program.as_text()


@pytest.mark.parametrize("name", sweep([*FUSED, "clipped"], ["clipped"]))
def test_fused_steps_equal_the_stock_optimizer_on_the_listed_rows(name):
    inner, table = FUSED.get(name, CLIPPED), normal(0, 3000, 33)
    listed = np.random.default_rng(0).permutation(3000)[:2100]
    ids = np.concatenate([listed, listed[:500], [jaxops.PAD] * 9])
    grads = [jaxops.RowSparse(ids, normal(i, len(ids), 33), table.shape) for i in (1, 2, 3)]

    def train(tx, params, grads):
        state = tx.init(params)
        for grad in grads:
            updates, state = tx.update(grad, state, params)
            params = optax.apply_updates(params, updates)
        return params

    rows = [grad.to_dense()[listed] for grad in grads]
    expected = table.at[listed].set(train(inner, table[listed], rows))
    # A last bit that differs can move a bfloat16 slot by a whole step.
    atol = 1e-3 if "bfloat16" in name else 1e-5
    for result in BackEnds(lambda *args: train(jaxops.lazy(inner), *args))(table, grads):
        assert_close(result, expected, atol=atol)


@pytest.mark.memory
@needs_kernels
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "tx",
    [
        optax.apply_if_finite(jaxops.rmsprop(0.1, momentum=0.9), 3),
        jaxops.lazy(optax.adamw(0.1)),
        jaxops.lazy(CLIPPED),
    ],
    ids=["apply_if_finite", "lazy", "clipped"],
)
def test_a_donated_step_copies_no_table(tx, dtype):
    table, ids = spec(1_000_000, 64, dtype=dtype), spec(256, dtype=jnp.int32)
    assert step_temporary_bytes(loss_fn, rounded_for(dtype, tx), table, ids) < MB


@pytest.mark.memory
@needs_kernels
def test_the_dense_op_is_one_pass():
    def step(var, ms, mom, grad):
        return jaxops.apply_rms_prop(var, ms, mom, 0.1, 0.9, 0.9, 1e-7, grad)

    program = compiled(jax.jit(step, donate_argnums=(0, 1, 2)).lower(*[spec(2**20)] * 4))
    assert kernels_in(program) == ["update_whole"]
    assert program.memory_analysis().temp_size_in_bytes < 1024


@pytest.mark.parametrize("width", sweep([12, 50, 300], always=[50]))
def test_rows_that_are_not_aligned_to_a_vector(width):
    table, ids = normal(0, 40, width), np.arange(1, 40, 3)
    grads = jaxops.RowSparse(ids, normal(1, len(ids), width), table.shape)

    def step(tx, table, grads):
        return optax.apply_updates(table, tx.update(grads, tx.init(table), table)[0])

    expected = jax.jit(lambda: step(CLIPPED, table, grads.to_dense()))()
    for result in BackEnds(lambda *args: step(jaxops.lazy(CLIPPED), *args))(table, grads):
        assert_close(result, expected)
