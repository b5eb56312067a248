"""The example of a language model, on a mesh."""

import jax
import language_model
import numpy as np
import pytest
from jax.sharding import AxisType

from tests.helpers import ROOT, make_mesh

pytestmark = pytest.mark.usefixtures("standard_promotion", "fast_machine_code")


@pytest.mark.sweep
def test_the_trainer_learns_what_dense_optax_learns():
    text = np.frombuffer((ROOT / "docs/tutorial.md").read_bytes(), np.uint8).astype(np.int32)
    with jax.set_mesh(make_mesh((2,), ("devices",), (AxisType.Auto,))):
        dense, ours = (language_model.train(text, 12, 50_000, x)[0] for x in (False, True))
    assert ours < 6  # An untrained model needs 8 bits.
    assert ours == pytest.approx(dense, abs=0.01)  # It computes in bfloat16.
