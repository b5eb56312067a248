"""Ids that were picked to collide do not make a merge quadratic."""

import subprocess
import sys

import pytest

from tests.helpers import ROOT

# A million ids that the unsalted hash sends to a sixteenth of the buckets. Probing past each other
# would take them 5e11 steps, so this is a test of finishing at all, and not of speed.
PROGRAM = """
import jax, numpy as np, jaxops
bits = np.arange(2**24, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
bits = (bits ^ bits >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
ids = np.flatnonzero(bits >> np.uint64(60) == 0).astype(np.int32)
rows = jaxops.RowSparse(ids, np.ones(len(ids), np.float32), (2**24,)).coalesce()
assert len(ids) > 10**6 and np.array_equal(rows.indices, ids)
"""


@pytest.mark.sweep
def test_a_million_colliding_ids_are_merged():
    assert subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, timeout=100).returncode == 0
