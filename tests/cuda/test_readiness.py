"""The CUDA kernels run unless they are turned off or do not work. Then the plain forms do."""

import ctypes
import os
import re
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops.backends.cpu import library
from jaxops.backends.cuda import custom_call, nvrtc, readiness, trial, update
from tests.back_ends import needs_cuda, with_cuda_kernels
from tests.helpers import ROOT, make_mesh

FIND_NVRTC = nvrtc.library.__wrapped__


def add(table):
    return table + jaxops.RowSparse([1, 1], [2.0, 3.0], table.shape)


def with_an_inexact_division():
    """The quotient is off by no more than its last bit."""
    generate = update.generate

    def by_reciprocal(*args, **kwargs):
        inexact = r"Map<Mul>(\1, 1 / \2)"
        return re.sub(r"Map<Div>\((\w+), (\w+)\)", inexact, generate(*args, **kwargs))

    return mock.patch.object(update, "generate", by_reciprocal)


FAULTS = {
    "none": lambda: mock.patch.dict({}),
    "no such file": lambda: mock.patch.object(
        nvrtc, "library", side_effect=OSError("no such file")
    ),
    # A driver that refuses the PTX also fails only when the kernel is to run.
    "refused": lambda: mock.patch.object(nvrtc, "to_ptx", return_value="/refused"),
    "__gpu.gone": lambda: mock.patch.object(custom_call, "_TARGET", "__gpu.gone"),
    "addition gave a wrong result": lambda: mock.patch.object(trial, "addition", lambda *x: x[1:]),
    "update gave a wrong result": with_an_inexact_division,
}


@needs_cuda
@pytest.mark.parametrize("fault", FAULTS)
def test_whatever_is_wrong_gives_the_plain_forms_and_one_warning(fault, caplog, request):
    for clear in (readiness._passes_trial.cache_clear, jax.clear_caches):
        clear()
        request.addfinalizer(clear)
    one_gpu = mock.patch.object(readiness, "gpus", return_value=jax.devices()[:1])
    with with_cuda_kernels(), one_gpu as gpus, FAULTS[fault]():
        for rows in (3, 4):
            # The first step is lowered inside a mesh, which the trial must stay out of.
            with jax.set_mesh(make_mesh((1,), ("x",))):
                step = jax.jit(lambda x: add(x)).lower(jnp.zeros(rows))
                assert step.compile()(jnp.zeros(rows))[1] == 5
            assert ("xla.gpu" in step.as_text()) == (fault == "none")
        assert gpus.call_count == (fault != "no such file")
        assert jaxops.has_kernels() == (fault == "none")
    warnings = [x.getMessage() for x in caplog.records if x.name == "jaxops"]
    assert len(warnings) == (fault != "none")
    assert fault == "none" or "refused" in fault or fault in warnings[0]


def test_has_kernels_answers_for_the_default_device():
    cpu, stand_in = jax.devices("cpu")[:2]
    with (
        mock.patch.object(readiness, "gpus", return_value=[stand_in]),
        mock.patch.object(readiness, "is_ready", return_value="the GPU's"),
        mock.patch.object(library, "is_loaded", return_value="the CPU's"),
    ):
        for device, whose in (cpu, "the CPU's"), ("cpu", "the CPU's"), (stand_in, "the GPU's"):
            with jax.default_device(device):
                assert jaxops.has_kernels() == whose


WHEEL_12 = [f"nvidia/cuda_nvrtc/lib/libnvrtc{x}" for x in ("-builtins.so.12.9", ".so.12")]
WHEEL_13 = [f"nvidia/cu13/lib/libnvrtc{x}" for x in ("-builtins.so.13.0", ".so.13")]


@pytest.mark.parametrize(
    ("in_wheels", "in_system", "expected"),
    [
        (WHEEL_13, [], WHEEL_13),
        (WHEEL_13 + WHEEL_12, [], WHEEL_12),
        (WHEEL_12, ["libnvrtc.so.12"], WHEEL_12),
        (WHEEL_13, ["libnvrtc.so.12"], ["libnvrtc.so.12"]),
        (["nvidia/cuda_nvrtc/lib/libnvrtc.so.11.2"], ["libnvrtc.so.13"], ["libnvrtc.so.13"]),
        ([], ["libnvrtc.so"], ["libnvrtc.so"]),
    ],
)
def test_nvrtc_is_found_as_users_have_it(in_wheels, in_system, expected, tmp_path):
    for path in (tmp_path / x for x in in_wheels):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    loaded = []

    def load(name):
        if (name := name.removeprefix(f"{tmp_path}/")) not in (*in_wheels, *in_system):
            raise OSError(f"{name}: no such file")
        loaded.append(name)

    with mock.patch.object(sys, "path", [str(tmp_path)]), mock.patch.object(ctypes, "CDLL", load):
        FIND_NVRTC()
    assert loaded == expected


ASK = """
import jax, jax.numpy as jnp, jaxops
from unittest import mock
from jaxops.backends.cuda import nvrtc
with mock.patch.object(nvrtc, "library"), mock.patch.object(nvrtc, "to_ptx", return_value=""):
    step = jax.jit(lambda x: x + jaxops.RowSparse([1], [2.0], (3,))).trace(jnp.zeros(3))
    print("xla.gpu" in step.lower(lowering_platforms=("cuda",)).as_text())
"""


@pytest.mark.sweep
@pytest.mark.usefixtures("subprocesses_on_cpus")
@pytest.mark.parametrize("switch", [None, "0", "cuda"])
def test_only_the_switch_turns_them_off(switch):
    env = {x: y for x, y in (os.environ | {"JAXOPS_KERNELS": switch}).items() if y is not None}
    said = subprocess.check_output([sys.executable, "-c", ASK], env=env, cwd=ROOT, timeout=120)
    assert said.decode().strip() == str(switch != "0")
