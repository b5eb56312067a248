import re
import socket
import subprocess
import sys

import numpy as np

from tests.helpers import ROOT


def launch(processes):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, ROOT / "examples/multi_process.py", "--coordinator", address]
    running = [
        subprocess.Popen(
            [*command, f"--processes={processes}", f"--index={i}"],
            stdout=subprocess.PIPE,
            text=True,
        )
        for i in range(processes)
    ]
    try:
        output = "".join(process.communicate(timeout=180)[0] for process in running)
    finally:
        for process in running:
            process.kill()
    assert [process.returncode for process in running] == [0] * processes
    return output, np.array(re.findall(r"loss (\S+)", output), float)


def test_two_processes_get_the_result_of_one():
    (_, alone), (output, together) = launch(1), launch(2)
    assert "process 1 holds 60000 of 120000 rows" in output
    assert alone[-1] < alone[0] / 10
    np.testing.assert_allclose(together, alone, rtol=1e-3)
