import sys

import pytest
import recommender

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.usefixtures("fast_machine_code")
@pytest.mark.sweep
def test_on_real_ratings_a_trainer_follows_the_dense_curve_and_lazy_does_not(
    tmp_path, monkeypatch, capsys
):
    path = tmp_path / "curves.png"
    monkeypatch.setattr(sys, "argv", ["recommender.py", "--steps", "1200", "--plot", str(path)])
    recommender.main()
    rows = (line.split() for line in capsys.readouterr().out.splitlines()[1:])
    errors, gaps = zip(*((float(error), float(gap)) for _, error, gap in rows), strict=True)
    assert errors[0] < 0.95 * recommender.load()["mark"].std()
    assert gaps[1] > 1e-2
    assert gaps[2] < 1e-5
    assert path.read_bytes().startswith(b"\x89PNG")


def test_steps_that_would_be_dropped_are_refused(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["recommender.py", "--steps", "50"])
    with pytest.raises(SystemExit):
        recommender.main()
    assert "multiple of 40" in capsys.readouterr().err
