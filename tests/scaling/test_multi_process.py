import functools
import re
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("subprocesses_on_cpus")


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def run_together(commands):
    running = [subprocess.Popen(x, stdout=subprocess.PIPE, text=True, cwd=ROOT) for x in commands]
    try:
        output = "".join(process.communicate(timeout=180)[0] for process in running)
    finally:
        for process in running:
            process.kill()
    assert [process.returncode for process in running] == [0] * len(commands)
    return output


@functools.cache
def launch(processes, *flags):
    command = [sys.executable, "examples/multi_process.py", "--coordinator", free_address(), *flags]
    options = [[f"--processes={processes}", f"--index={i}"] for i in range(processes)]
    output = run_together([[*command, *own] for own in options])
    return output, np.array(re.findall(r"loss (\S+)", output), float)


@pytest.mark.parametrize("flags", [[], ["--keep-sharded"]])
@pytest.mark.sweep
def test_two_processes_get_the_result_of_one(flags):
    (_, alone), (output, together) = launch(1), launch(2, *flags)
    assert "process 1 holds 60000 of 120000 rows" in output
    assert alone[-1] < alone[0] / 10
    np.testing.assert_allclose(together, alone, rtol=1e-3)


# Each process checks its own rows against a run on one device.
SKEWED = """
import sys, jax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
import numpy as np
from tests.helpers import assert_close
from tests.scaling.test_keep_sharded import CLIPPED, P, PARAMS, plain, train

def place(x, spec=P("x")):
    x = np.asarray(x)
    return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)

expected, _, losses = train(plain, CLIPPED, PARAMS)
mesh = jax.make_mesh((2,), ("x",))
params = {"table": place(PARAMS["table"]), "w": place(PARAMS["w"], P())}
with jax.set_mesh(mesh):
    params, _, own_losses = train(plain, CLIPPED, params, place, keep_sharded=True)
(shard,) = params["table"].addressable_shards
wanted = np.asarray(expected["table"])[shard.index], losses
assert_close((np.asarray(shard.data), own_losses), wanted, rtol=1e-4, atol=1e-5)
print("equal")
"""


@pytest.mark.sweep
def test_skewed_ids_are_routed_between_two_processes():
    address = free_address()
    commands = [[sys.executable, "-c", SKEWED, address, str(i)] for i in range(2)]
    assert run_together(commands).count("equal") == 2


DELTA = """
import sys, jax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
import numpy as np
import jaxops

def tree(step):
    table = np.arange(24, dtype=np.float32).reshape(8, 3)
    table[[1, 6]] += step
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    return jax.device_put([table, np.full(2, step, np.int32)], sharding)

changes, _ = jaxops.changes_since(tree(1), jaxops.fingerprints(tree(0)))
assert changes["leaf_0"]["ids"].tolist() == [1, 6]
for actual, expected in zip(jaxops.apply_changes(tree(0), changes), tree(1)):
    np.testing.assert_array_equal(actual.addressable_data(0), expected.addressable_data(0))
print("equal")
"""


@pytest.mark.sweep
def test_each_process_gets_all_the_changes_and_applies_its_own():
    address = free_address()
    commands = [[sys.executable, "-c", DELTA, address, str(i)] for i in range(2)]
    assert run_together(commands).count("equal") == 2


# Each process has two devices, and checks its shards against a run on one device.
KERNELS = """
import sys, jax
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
import numpy as np
from tests.helpers import assert_close
from tests.scaling.test_kernels_on_meshes import on_a_mesh, on_one_device

for setup in [("weights, clipped", "both", "Auto"), ("raw ids", "rows", "Explicit")]:
    expected = on_one_device(setup[0])[0]["table"]
    with on_a_mesh(*setup) as (trainer, run, data):
        for ids in data:
            run, _ = trainer.step(run, ids=ids)
        for shard in trainer.params(run)["table"].addressable_shards:
            assert_close(np.asarray(shard.data), expected[shard.index], rtol=1e-4, atol=1e-5)
print("equal")
"""


@pytest.mark.sweep
def test_bags_on_the_shards_of_two_processes_get_the_result_of_one_device():
    address = free_address()
    commands = [[sys.executable, "-c", KERNELS, address, str(i)] for i in range(2)]
    assert run_together(commands).count("equal") == 2
