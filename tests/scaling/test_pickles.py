"""Pickles name modules, so every class that a user may have pickled stays where it is."""

import pickle

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.helpers import ROOT, assert_close
from tests.scaling.test_checkpoints import AFTER, BEFORE, advance, start

pytestmark = pytest.mark.usefixtures("standard_promotion")

# `everything()`, as pickled by the first release. Never write it again.
FORMAT_1 = ROOT / "tests/data/state_format_1.pickle"


def everything():
    rows = jaxops.RowSparse([3, jaxops.PAD, 1, 3], jnp.arange(8.0).reshape(4, 2), (5, 2))
    held = jaxops.sparse_conditional_accumulator((5, 2), capacity=3, max_staleness=2)
    held = jaxops.accumulator_apply_gradient(held, 0, rows)
    ones, hyper = jnp.ones((5, 2)), (0.1, 0.9, 0.5, 1e-3)
    arrays = {
        "rows": rows,
        "accumulator": held,
        "take": jaxops.accumulator_take_gradient(held, 1),
        "plain": jaxops.apply_rms_prop(ones, ones, ones, *hyper, rows),
        "centered": jaxops.apply_centered_rms_prop(ones, ones / 2, ones, ones, *hyper, rows),
        "runs": advance(start(), BEFORE),
    }
    return jax.device_get(arrays), jaxops.AccumulatorStatus.OVERFLOW


def test_a_pickle_of_format_1_opens_whole_and_resumes():
    (stored, status), (fresh, _) = pickle.loads(FORMAT_1.read_bytes()), everything()
    assert status is jaxops.AccumulatorStatus.OVERFLOW
    assert jax.tree.structure(stored) == jax.tree.structure(fresh)
    types = [list(map(jax.typeof, jax.tree.leaves(tree))) for tree in (stored, fresh)]
    assert types[0] == types[1]
    assert stored["rows"].indices.tolist() == [3, jaxops.PAD, 1, 3]
    assert_close(stored, fresh)
    assert_close(advance(stored["runs"], AFTER), advance(fresh["runs"], AFTER))
