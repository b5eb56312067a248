"""The benchmarks run by hand, so this checks at least that they load, and that one of them runs."""

import subprocess
import sys

import device_checks
import device_times
import harness
import kernel_checks
import on_device
import pytest

from tests.back_ends import needs_cuda, with_cuda_kernels
from tests.helpers import ROOT

# The peers are large, and need not be installed.
LOAD = """
import importlib, pathlib, sys
from unittest import mock
fbgemm = "fbgemm_gpu.split_table_batched_embeddings_ops_training"
for name in "tensorflow", "torch", "fbgemm_gpu", fbgemm:
    sys.modules[name] = mock.MagicMock()
for path in pathlib.Path().rglob("*.py"):
    print(importlib.import_module(".".join(path.with_suffix("").parts)).__name__)
"""


@pytest.mark.sweep
@pytest.mark.usefixtures("subprocesses_on_cpus")
def test_every_module_of_the_benchmarks_loads():
    command = [sys.executable, "-c", LOAD]
    names = subprocess.check_output(command, cwd=ROOT / "benchmarks", text=True, timeout=120)
    assert {"contenders.with_torch", "parts.peers", "on_device"} <= set(names.split())


@pytest.mark.sweep
@pytest.mark.usefixtures("subprocesses_on_cpus")
def test_the_command_for_gpu_owners_runs_on_a_cpu():
    command = [sys.executable, ROOT / "benchmarks/on_device.py", "--scale", "0.002"]
    output = subprocess.check_output([*command, "--only", "A "], text=True, timeout=600)
    assert output.count("| ok |") == 7
    assert output.count("| the same | passed |") == 3
    assert "Dense optax" in output


@needs_cuda
@pytest.mark.sweep
@pytest.mark.usefixtures("standard_promotion")
def test_it_checks_times_and_tunes_the_cuda_kernels(capsys, monkeypatch):
    def run(*options):
        monkeypatch.setattr(sys, "argv", ["", "--scale", "0.001", *options])
        on_device.main()
        return capsys.readouterr().out

    for module in (device_checks, device_times):
        monkeypatch.setattr(module, "forms", lambda: [device_checks.KERNELS, device_checks.PLAIN])
    monkeypatch.setattr(harness, "ROUNDS", 1)
    monkeypatch.setattr(device_times, "DEPTH", 1)
    with with_cuda_kernels():
        output = run("--only", "Bags, `rowwise_adagrad`")
        assert output.count("| the emulator's | passed |") == len(kernel_checks.all_checks())
        assert output.count("| Bags, `rowwise_adagrad` | {") == 7
        assert "| 0.32 ms |" in output
        assert "Not timed" in run("--parts", "small", "--minutes", "0")
        wrong = dict.fromkeys(kernel_checks.emulated_digests(), "")
        monkeypatch.setattr(kernel_checks, "emulated_digests", lambda: wrong)
        with pytest.raises(SystemExit, match="A check failed"):
            run("--only", "nothing")
