"""The recipes for checkpoints and for serving, and the example that uses both."""

import ast
import re
import signal
import subprocess
import sys
import uuid

import checkpoints as recipe
import jax.numpy as jnp
import movies
import numpy as np
import optax
import orbax.checkpoint as ocp
import pandas as pd
import pytest
import server
from checkpoints import Checkpoints
from export import export
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from tests.helpers import ROOT, assert_close, assert_identical, normal
from tests.training import keyed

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


def test_a_reader_changes_no_file_not_even_of_a_save_that_is_under_way(tmp_path):
    assert Checkpoints(tmp_path / "none").restore(1) == 1
    Checkpoints(tmp_path).save(0, tree_at(0))
    (tmp_path / "full/1.orbax-checkpoint-tmp").mkdir()
    files = sorted(tmp_path.rglob("*"))
    assert_identical(Checkpoints(tmp_path).restore(tree_at(5)), tree_at(0))
    assert sorted(tmp_path.rglob("*")) == files
    assert not (tmp_path / "none").exists()


@pytest.mark.sweep
def test_a_reader_follows_the_writer_even_if_its_files_are_deleted_under_it(tmp_path, monkeypatch):
    writer, reader = Checkpoints(tmp_path, max_deltas=1), Checkpoints(tmp_path)
    for step in range(2):
        writer.save(step, tree_at(step))
        assert_identical(reader.restore(tree_at(0)), tree_at(step))

    def overtaken(*args, read=recipe._restored):
        monkeypatch.undo()
        writer.save(2, tree_at(2))
        return read(*args)

    monkeypatch.setattr(recipe, "_restored", overtaken)
    assert_identical(reader.restore(tree_at(0)), tree_at(2))


@pytest.mark.sweep
@pytest.mark.parametrize("max_deltas", [20, 0])
def test_one_restart_script_opens_a_run_that_has_grown(max_deltas, tmp_path):
    tx = jaxops.accumulate_gradients(jaxops.exact(keyed.ADAM, True), 3, tables=True, capacity=64)
    trainer, checkpoints = keyed.trainer_with(tx, min_count=2), Checkpoints(tmp_path, max_deltas)
    checkpoints.save(1, run := keyed.train(trainer, trainer.init(keyed.start()), range(4)))
    params = keyed.grown(trainer.params(run), 600)
    checkpoints.save(2, run := trainer.replace(run, params, vocabularies=run.vocabularies))
    restored = Checkpoints(tmp_path).restore(trainer.init(keyed.start()))
    assert_identical(*(keyed.train(trainer, x, range(4, 7)) for x in (restored, run)))


@pytest.mark.sweep
def test_a_tree_with_other_leaves_is_saved_whole(tmp_path):
    checkpoints, other = Checkpoints(tmp_path), tree_at(1) | {"slot": jnp.ones(2)}
    checkpoints.save(0, tree_at(0))
    checkpoints.save(1, other)
    assert_identical(Checkpoints(tmp_path).restore(other), other)


def test_orbax_gets_a_url_as_it_is(monkeypatch):
    def manager(folder, **options):
        raise NotImplementedError(folder)

    monkeypatch.setattr(ocp, "CheckpointManager", manager)
    with pytest.raises(NotImplementedError, match=r"^gs://bucket/run/full$"):
        Checkpoints("gs://bucket/run").restore(tree_at(0))


@given(
    st.text(st.characters(codec=None))
    | st.uuids()
    | st.binary()
    | st.integers()
    | st.integers(-(2**200), 2**200)
)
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


SERVED = {
    "histories": [["hat", "", ""], ["cup", "hat", "new"]],
    "an array": np.array([[3, 14], [15, 92]]),
    "strings in an array": np.array(["hat", ""]),
    "binary ids": np.array([b"a\0"], "V2"),
    "scalars": [np.int8(3), np.str_("hat"), np.bytes_(b"a\0")],
    "a column": pd.Series(["hat", "cup"]),
    "UUIDs": [uuid.UUID(int=1), uuid.UUID(int=2)],
    "a word that was cut": [b"caf\xc3".decode("utf-8", "surrogateescape")],
}
NOT_SERVED = [
    pd.DataFrame({"user": [1, 2]}),
    {"user": [1]},
    [[1], [2, 3]],
    [True],
    [1.0],
    [None],
    np.array(["2027-01-01"], "M8[ns]"),
]


def test_the_server_gives_what_training_does_for_ids_in_any_form_or_refuses(tmp_path):
    raw_ids = jaxops.RawIds("ids", True, pad="")
    trainer = jaxops.Trainer(
        lambda table, ids: table[ids].sum(), optax.sgd(1.0), True, raw_ids=raw_ids
    )
    keys = [jaxops.as_keys(x) for x in SERVED.values()]
    listed = np.concatenate([x.reshape(-1, 2) for x in keys])
    run, _ = trainer.step(trainer.init(jnp.zeros((200, 4))), ids=listed[listed[:, 0] != 92])
    export(tmp_path / "table", *trainer.vocabularies(run), trainer.params(run), pad="")
    _, rows = trainer.evaluate(run, lambda table, ids: [table[x] for x in ids], ids=keys)
    served = server.Table(tmp_path / "table")
    assert_close([served.look_up(x) for x in SERVED.values()], rows, atol=2e-4)
    assert not served.look_up([""]).any()
    for ids in NOT_SERVED:
        with pytest.raises((TypeError, ValueError), match=r"an id must be|inhomogeneous"):
            served.look_up(ids)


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
