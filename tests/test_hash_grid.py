import subprocess
import sys

import pytest
from matplotlib import image

from tests.helpers import ROOT


@pytest.mark.sweep
@pytest.mark.usefixtures("subprocesses_on_cpus")
def test_each_optimizer_fits_the_photograph(tmp_path):
    path = tmp_path / "fits.png"
    command = [sys.executable, ROOT / "examples/hash_grid.py", "--rows", "16384", "--steps", "100"]
    output = subprocess.check_output([*command, "--save", path], text=True, timeout=600)
    dense, exact, lazy = (float(line.split()[1]) for line in output.splitlines()[1:])
    assert min(dense, lazy) > 24  # The photograph's mean colour scores 11 dB.
    assert abs(exact - dense) < 0.3
    assert image.imread(path).shape[:2] == (600, 3 * 512)
