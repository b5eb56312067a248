"""The benchmarks run by hand, so this checks at least that each of their modules loads."""

import subprocess
import sys

import pytest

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
