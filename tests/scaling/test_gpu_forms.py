"""Whole steps as a GPU gets them, with or without its kernels, give what the CPU's forms give."""

import cases
import jax
import pytest

from tests.back_ends import as_for_a_gpu, in_every_order, needs_cuda
from tests.helpers import sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")

CASES = cases.all_cases(3000, 4)

# Each of these lowers no operation, and no mix of them, that another case does not.
REPEATS = {
    "`apply_rms_prop`",
    "`lazy(adamw)`, one lookup",
    "`rmsprop`",
    "`apply_if_finite(rmsprop)`",
    "`lazy(apply_if_finite(adamw))`",
    "`accumulate_gradients(lazy(adamw), 4)`",
    "bfloat16, rounded `rowwise_adagrad`",
    "Raw ids, `lazy(adamw)`",
    "`keep_sharded`, `lazy(adamw)`",
    "`keep_sharded`, `exact(adamw)`",
}


def assert_agree(name, *runs):
    actual, expected = ([*changes, fit_error] for changes, fit_error in runs)
    assert any(change.any() for change in runs[1][0])
    assert cases.distance(actual, expected) < (cases.TOLERANCE if "float16" in name else 1e-3)


@pytest.mark.parametrize("name", sweep([x for x in CASES if x not in REPEATS], ["`lazy(adamw)`"]))
def test_a_step_gives_the_same_run(name):
    case = CASES[name]
    with case.on(jax.devices()):
        actual, expected = case.run(as_for_a_gpu(case.step)), case.run(jax.jit(case.step))
    assert_agree(name, actual, expected)


@needs_cuda
@pytest.mark.parametrize(
    "name", sweep([x for x in CASES if x not in REPEATS], ["`Trainer`, AdamW"])
)
def test_so_does_a_step_with_the_cuda_kernels(name):
    case = CASES[name]
    with case.on(jax.devices()):
        actual = in_every_order(case.run, jax.jit(lambda *args: case.step(*args)))
        expected = case.run(jax.jit(case.step))
    assert_agree(name, actual, expected)
