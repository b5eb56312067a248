"""What a sharded step costs each device, as benchmarks/meshes.py measures it."""

import json
import subprocess
import sys

import pytest

from tests.helpers import MB, ROOT

# The number of devices is fixed when JAX starts.
SCRIPT = """
import json, sys, jax, meshes
jax.config.update("jax_num_cpu_devices", 64)
jax.config.update("jax_disable_most_optimizations", True)  # The steps are never run.
print(json.dumps([meshes.cost(*args) for args in json.loads(sys.argv[1])]))
"""

pytestmark = pytest.mark.usefixtures("subprocesses_on_cpus")


def costs(*cases):
    command = [sys.executable, "-c", SCRIPT, json.dumps(cases)]
    output = subprocess.check_output(command, cwd=ROOT / "benchmarks", timeout=600)
    return json.loads(output)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["clipped", "rowwise", "accumulated"])
def test_a_devices_cost_does_not_grow_with_the_mesh(name):
    bag = 16 if name == "rowwise" else 1
    (few, before), (many, after) = costs((name, 8, True, bag), (name, 64, True, bag))
    assert many <= 1.5 * few
    if name == "accumulated":  # It also gathers an int32 from each device, for each window.
        for _ in ("the open window", "the next one"):
            before.remove(["all-gather", 4 * 8])
            after.remove(["all-gather", 4 * 64])
    else:
        assert many < 64 * MB
    assert sorted(after) == sorted(before)


@pytest.mark.sweep
def test_the_default_path_reduces_only_the_rows_that_the_loss_reads():
    ((_, collectives),) = costs(("rmsprop", 8))
    assert sum(size for kind, size in collectives if kind == "all-reduce") == 8 * 8192 * 64 * 4
