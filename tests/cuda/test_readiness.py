"""The CUDA kernels run only if they are asked for and work. Otherwise the plain forms do."""

import os
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops.backends.cuda import launch, nvrtc, readiness
from tests.back_ends import needs_cuda, with_cuda_kernels
from tests.helpers import ROOT, make_mesh


def add(table):
    return table + jaxops.RowSparse([1, 1], [2.0, 3.0], table.shape)


FAULTS = {
    "none": lambda: mock.patch.dict({}),
    "no such file": lambda: mock.patch.object(
        nvrtc, "library", side_effect=OSError("no such file")
    ),
    # A driver that refuses the PTX also fails only when the kernel is to run.
    "refused": lambda: mock.patch.object(nvrtc, "to_ptx", return_value="/refused"),
    "__gpu.gone": lambda: mock.patch.object(launch, "_TARGET", "__gpu.gone"),
    "wrong result": lambda: mock.patch.object(readiness, "_trial", lambda *x: x),
}


@needs_cuda
@pytest.mark.parametrize("fault", FAULTS)
def test_whatever_is_wrong_gives_the_plain_forms_and_one_warning(fault, caplog, request):
    for clear in (readiness._passes_trial.cache_clear, jax.clear_caches):
        clear()
        request.addfinalizer(clear)
    one_gpu = mock.patch.object(readiness, "_gpus", return_value=jax.devices()[:1])
    with with_cuda_kernels(), one_gpu as gpus, FAULTS[fault]():
        for rows in (3, 4):
            # The first step is lowered inside a mesh, which the trial must stay out of.
            with jax.set_mesh(make_mesh((1,), ("x",))):
                step = jax.jit(lambda x: add(x)).lower(jnp.zeros(rows))
                assert step.compile()(jnp.zeros(rows))[1] == 5
            assert ("xla.gpu" in step.as_text()) == (fault == "none")
    warnings = [x.getMessage() for x in caplog.records if x.name == "jaxops"]
    assert gpus.call_count == (fault != "no such file")
    assert len(warnings) == (fault != "none")
    assert fault == "none" or "refused" in fault or fault in warnings[0]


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
def test_only_the_switch_turns_them_on(switch):
    env = {x: y for x, y in (os.environ | {"JAXOPS_KERNELS": switch}).items() if y is not None}
    said = subprocess.check_output([sys.executable, "-c", ASK], env=env, cwd=ROOT, timeout=120)
    assert said.decode().strip() == str(switch == "cuda")
