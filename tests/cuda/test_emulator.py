"""The emulator shows the faults that a GPU would."""

import jax
import numpy as np
import pytest

from jaxops.backends.cuda.launch import Kernel, Output, Task, launch
from tests.back_ends import needs_cuda, on_cuda, with_cuda_kernels
from tests.cuda import emulator
from tests.helpers import IS_ON_CPU

pytestmark = [needs_cuda, pytest.mark.skipif(not IS_ON_CPU, reason="a GPU is not emulated")]


def launched(body, x, lanes=4):
    output = Output(x)
    source = f"const int i = group * kLanes + Lane(); int* const x = task.x; {body}"
    launch(
        [Task(Kernel("test", "groups.cuh", source, {"kLanes": lanes}), 256 // lanes, {"x": output})]
    )
    return output.value


def run(body, start=(0,) * 256, lanes=4):
    return on_cuda(lambda x: launched(body, x, lanes), np.int32(start))


@pytest.mark.sweep
def test_lanes_that_do_not_wait_for_each_other_race():
    swap = "const int other = x[i ^ 1]; {} x[i] = other;"
    assert (run(swap.format("__syncwarp(GroupMask());"), range(256)) == np.arange(256) ^ 1).all()
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        run(swap.format(""), range(256))


def test_so_do_blocks():
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        run("if (i % kBlock == 0) x[0] = i;")


def test_a_lane_that_waits_in_vain_is_reported_and_the_next_kernel_runs():
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="never comes"):
        run("if (Lane() > 0) x[i] = SumOverLanes(1);")
    assert (run("x[i] = SumOverLanes(1);") == 4).all()


def test_a_nan_may_have_all_its_bits_set():
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        run("x[i] = __float_as_int(0 / __int_as_float(x[i])) == 0x7FFFFFFF;")


def test_subnormal_values_are_kept():
    assert (run("x[i] = __float_as_int(3 * __int_as_float(x[i]));", [1] * 256) == 3).all()


def test_the_warps_of_a_block_race_unless_all_wait_for_each_other():
    swap, numbers = "const int other = x[i ^ 32]; {} x[i] = other;", np.arange(256)
    assert (run(swap.format("SyncGroup();"), numbers, lanes=128) == numbers ^ 32).all()
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        run(swap.format("__syncwarp(GroupMask());"), numbers, lanes=128)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="never comes"):
        run("if (Lane() >= 32) x[i] = SumOverLanes(1);", lanes=128)
    assert (run("x[i] = SumOverLanes(SumOverLanes(1));", lanes=128) == 128**2).all()


@pytest.mark.parametrize(("length", "expected"), [(256, (4 * 100, 4 * 50)), (300, (0, 0))])
def test_the_bytes_that_move_in_arrays_of_one_size_are_counted(length, expected):
    step = jax.jit(lambda x: launched("if (i < 50) x[i] = x[i + 100] + x[i + 200];", x))
    with with_cuda_kernels(), emulator.counting(4 * 256) as take:
        step(np.zeros(length, np.int32)).block_until_ready()
        assert take() == expected
