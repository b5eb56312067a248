"""The benchmarks run by hand, so this checks at least that they load, and that one of them runs."""

import dataclasses
import itertools
import subprocess
import sys

import cases
import device_checks
import device_offload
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
    assert subprocess.run([*command, "--only", "A "], timeout=600).returncode == 0


@pytest.fixture
def on_emulated_kernels(monkeypatch, standard_promotion):
    for module in (device_checks, device_times):
        monkeypatch.setattr(module, "forms", lambda: [device_checks.KERNELS, device_checks.PLAIN])
    monkeypatch.setattr(harness, "ROUNDS", 1)
    monkeypatch.setattr(device_times, "DEPTH", 1)
    with with_cuda_kernels():
        yield


def run_command(monkeypatch, *options):
    """The first two cells of each row that it reports."""
    rows = set()
    monkeypatch.setattr(device_times, "row", lambda *cells: rows.add(cells[:2]))
    monkeypatch.setattr(sys, "argv", ["", "--scale", "0.001", *options])
    on_device.main()
    return rows


@needs_cuda
@pytest.mark.sweep
def test_it_checks_the_kernels_and_times_each_tuning(on_emulated_kernels, monkeypatch):
    name = "Bags, `rowwise_adagrad`"
    changes = {str({key: x}) for key, values in device_times.TUNINGS[name].items() for x in values}
    parts = "--parts", "checks", "large", "tuning"
    assert run_command(monkeypatch, "--only", name, *parts) >= {(name, x) for x in changes}
    assert not run_command(monkeypatch, "--parts", "small", "--minutes", "0")


@needs_cuda
@pytest.mark.sweep
def test_it_checks_and_times_offloaded_tables(on_emulated_kernels, monkeypatch, capsys):
    monkeypatch.setattr(device_offload, "CHECKED_SCALE", 0.001)
    monkeypatch.setattr(
        device_offload, "check_in_a_process", lambda _: device_offload.check_larger_than(10**6)
    )
    run_command(monkeypatch, "--parts", "offload", "--only", "bags")
    output = capsys.readouterr().out
    assert output.count("| passed |") == 4
    assert "6.0 ms" in output


@needs_cuda
@pytest.mark.sweep
def test_it_times_nothing_if_a_kernel_gives_other_bits(on_emulated_kernels, monkeypatch):
    name, check = next(iter(kernel_checks.all_checks().items()))
    monkeypatch.setattr(kernel_checks, "all_checks", lambda: {name: check})
    monkeypatch.setattr(kernel_checks, "emulated_digests", lambda: {name: ""})
    with pytest.raises(SystemExit, match="A check failed"):
        run_command(monkeypatch, "--only", "nothing")


@pytest.mark.sweep
@pytest.mark.usefixtures("standard_promotion")
def test_a_step_that_differs_from_a_cpus_run_fails_its_check():
    case, factors = cases.all_cases(100, 1)["`accumulate_n`"], itertools.count(1)
    drifting = dataclasses.replace(case, step=lambda *args: next(factors) * case.step(*args))
    assert device_checks.check_steps({"right": case})
    assert not device_checks.check_steps({"wrong": drifting})
