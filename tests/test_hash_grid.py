import sys

import hash_grid
import pytest
from matplotlib import image

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.sweep
def test_each_optimizer_fits_the_photograph(tmp_path, monkeypatch, capsys):
    path = tmp_path / "fits.png"
    arguments = ["--rows", "16384", "--steps", "100", "--save", str(path)]
    monkeypatch.setattr(sys, "argv", ["hash_grid.py", *arguments])
    hash_grid.main()
    dense, exact, lazy = (
        float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[1:]
    )
    assert min(dense, lazy) > 24  # The photograph's mean colour scores 11 dB.
    assert abs(exact - dense) < 0.3
    assert image.imread(path).shape[:2] == (600, 3 * 512)
