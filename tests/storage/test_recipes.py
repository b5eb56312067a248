"""The recipes for checkpoints and for serving, and the example that uses both."""

import ast
import re
import signal
import subprocess
import sys

import jax.numpy as jnp
import movies
import numpy as np
import optax
import pytest
import server
from checkpoints import Checkpoints
from export import export
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from tests.helpers import ROOT, assert_close, assert_identical, normal

pytestmark = pytest.mark.usefixtures("standard_promotion", "subprocesses_on_cpus")

# It is killed just before the first such change to a file or folder under such a name.
KILLED = """
import os, pathlib, signal, sys
sys.path.append("examples")
from tests.storage.test_recipes import Checkpoints, tree_at

def kill(event, args):
    if event == sys.argv[2] and sys.argv[3] in str(args[0]):
        os.kill(os.getpid(), signal.SIGKILL)

checkpoints = Checkpoints(pathlib.Path(sys.argv[1]), max_deltas=2)
sys.addaudithook(kill)
for step in range(5):
    checkpoints.save(step, tree_at(step))
"""


def tree_at(step):
    return {"table": jnp.asarray(np.tri(9, 4, -5) + (np.arange(9) < step)[:, None]), "step": step}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("event", "name", "last"),
    [("os.rename", "delta/2", 1), ("os.rename", "full/3", 2), ("os.rmdir", "delta/1", 3)],
)
def test_checkpoints_survive_a_kill_in_the_middle_of_a_save(event, name, last, tmp_path):
    command = [sys.executable, "-c", KILLED, tmp_path, event, name]
    assert subprocess.run(command, cwd=ROOT, timeout=120).returncode == -signal.SIGKILL
    checkpoints = Checkpoints(tmp_path, max_deltas=2)
    assert_identical(checkpoints.restore(tree_at(0)), tree_at(last))
    for step in range(last + 1, 6):
        checkpoints.save(step, tree_at(step))
    assert_identical(Checkpoints(tmp_path).restore(tree_at(0)), tree_at(5))
    assert [x.name for x in (tmp_path / "full").iterdir()] == ["3"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("optimizer", "pays"),
    [(optax.adagrad(0.1), True), (jaxops.lazy(optax.adamw(0.1)), True), (optax.adamw(0.1), False)],
)
def test_deltas_pay_unless_exact_sweeps_the_table_in_a_turn_of_its_ring(optimizer, pays):
    trainer = jaxops.Trainer(lambda table, ids: table[ids].sum(), optimizer, True)
    run = trainer.init(jnp.ones((2048, 16)))
    marks = jaxops.fingerprints(run)
    for _ in range(32):  # This is sqrt(rows * width / 32).
        run, _ = trainer.step(run, np.int32([1, 2]))
    table = jaxops.changes_since(run, marks)[0]["leaf_1"]
    assert len(table["rows" if pays else "whole"]) == (2 if pays else 2048)


def test_checkpoints_refuse_to_mix_two_runs(tmp_path):
    Checkpoints(tmp_path).save(4, tree_at(4))
    with pytest.raises(ValueError, match="step 4 is saved already"):
        Checkpoints(tmp_path).save(1, tree_at(1))


@given(st.text() | st.binary() | st.integers() | st.integers(-(2**200), 2**200))
def test_the_server_computes_the_keys_of_as_keys(raw_id):
    assert server.key_of(raw_id) == jaxops.as_keys(raw_id).view(np.uint64).item()


def test_the_test_vectors_in_the_manual_are_right():
    page = (ROOT / "docs/serving.md").read_text("utf-8")
    vectors = re.findall(r"^\| `(.*)` \| `(0x\w{16})` \| `(0x\w{8})` \|$", page, re.M)
    assert len(vectors) >= 8
    vocab = jaxops.vocabulary(1010, num_shared=1009)
    for raw_id, key, shared in (map(ast.literal_eval, x) for x in vectors):
        keys = jaxops.as_keys(raw_id)
        assert (keys.view(np.uint64).item(), server.shared_hash(key)) == (key, shared)
        assert jaxops.vocabulary_find(vocab, keys) == 1 + shared % 1009


@pytest.mark.parametrize(("bits", "num_known"), [(8, 90), (4, 90), (8, 0)])
def test_a_served_row_is_the_one_that_the_vocabulary_finds(bits, num_known, tmp_path):
    raw_ids = [x for i in range(60) for x in (f"café-{i}", -i, 2**63 + i)]
    keys, table = jaxops.as_keys(raw_ids), normal(0, 200, 6)
    _, vocab, _ = jaxops.vocabulary_admit(jaxops.vocabulary(200, num_shared=7), keys[:num_known])
    export(tmp_path / "table", vocab, table, bits)
    packed = jaxops.quantize_rows(table, bits)[jaxops.vocabulary_find(vocab, keys)]
    served = server.Table(tmp_path / "table")
    assert_close(served.look_up(raw_ids), jaxops.dequantize_rows(packed, bits))
    assert_identical(served.look_up(np.array(raw_ids[1::3])), served.look_up(raw_ids[1::3]))
    assert served.look_up([]).shape == (0, 6)
    with pytest.raises(TypeError, match="must be a list of ids"):
        served.look_up("café-1")


def test_the_server_does_not_import_jax():
    check = "import server, sys; assert not {'jax', 'jaxops'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT / "examples").returncode == 0


@pytest.mark.sweep
@pytest.mark.usefixtures("fast_machine_code")
def test_the_example_trains_resumes_and_serves_real_ratings(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["movies.py", "--steps", "200", "--folder", str(tmp_path)])
    movies.main()
    output = capsys.readouterr().out
    errors = {name: float(x) for name, x in re.findall(r"^(\S+) +(\d\.\d{4})", output, re.M)}
    assert "from step 100 to 200" in output
    assert errors["float32"] < 0.92 * errors["none"]
    assert abs(errors["8-bit"] - errors["float32"]) < 3e-4
    assert abs(errors["4-bit"] - errors["float32"]) < 3e-3
