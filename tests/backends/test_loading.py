"""Whatever is wrong with the native library, jaxops and JAX both go on working."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.back_ends import needs_kernels
from tests.helpers import ROOT, sweep

pytestmark = pytest.mark.usefixtures("subprocesses_on_cpus")

PROGRAM = """
import ctypes, jax, numpy as np
{sabotage}
import jaxops
for rows in (3, 4):
    assert jaxops.RowSparse([1, 1], [2.0, 3.0], (rows,)).to_dense()[1] == 5
print(jaxops.has_kernels())
"""
OTHER_PATH = """
load = ctypes.CDLL
ctypes.CDLL = lambda path, *args: load({path!r} if "libjaxops" in path else path, *args)
"""
# XLA asks a handler for its FFI version when it is registered. This one never gives any.
REFUSING = """
silent = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda frame: None)
capsule = jax.ffi.pycapsule
jax.ffi.pycapsule = lambda handler: capsule(silent)
"""
NO_DIRECT_REGISTRATION = """
from unittest import mock
with mock.patch("jaxlib.xla_client._xla", None):
    import jaxops
"""
# An editable install has an import hook, which would find the original and not the copy.
FROM_THE_WORKING_DIRECTORY = """
import importlib.machinery, os, sys
sys.meta_path.insert(0, importlib.machinery.PathFinder)
import jaxops
assert os.path.samefile(jaxops.__file__, "jaxops/__init__.py")
"""
SAVE = """
import jaxops, pathlib, pickle
from jax.experimental.serialize_executable import serialize
add = jax.jit(lambda x: x + jaxops.RowSparse([1], [2.0], (3,)))
compiled = add.lower(np.ones(3, "f")).compile()
assert "jaxops_add" in compiled.as_text()
pathlib.Path({path!r}).write_bytes(pickle.dumps(serialize(compiled)))
"""
LOAD = """
import jaxops, pathlib, pickle
from jax.experimental.serialize_executable import deserialize_and_load
loaded = deserialize_and_load(*pickle.loads(pathlib.Path({path!r}).read_bytes()))
assert loaded(np.ones(3, "f")).tolist() == [1, 3, 1]
"""


def run(sabotage="", switch="1", folder=ROOT):
    """Whether the program had the kernels, and how often it said that it had not."""
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM.format(sabotage=sabotage)],
        env=os.environ | {"JAXOPS_KERNELS": switch},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip(), result.stderr.count("jaxops is running in plain JAX")


@needs_kernels
@pytest.mark.sweep
def test_importing_starts_no_back_end():
    assert run("import jaxops; jax.config.update('jax_num_cpu_devices', 2)") == ("True", 0)


@pytest.mark.sweep
def test_the_switch_turns_the_kernels_off_without_a_word():
    assert run(switch="0") == ("False", 0)


@pytest.mark.parametrize(
    "content", sweep([None, b"not a library"], always=[], ids=["missing", "damaged"])
)
def test_a_library_that_does_not_load_is_reported_once(content, tmp_path):
    path = tmp_path / "library.so"
    if content:
        path.write_bytes(content)
    assert run(OTHER_PATH.format(path=str(path))) == ("False", 1)


@needs_kernels
@pytest.mark.parametrize("edited", sweep([None, "common/call.h", "new.cc"], always=[]))
def test_a_library_built_from_other_sources_is_not_loaded(edited, tmp_path):
    for folder in ("jaxops", "csrc"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    if edited:
        with (tmp_path / "csrc" / edited).open("a") as file:
            file.write("int changed;\n")
    assert run(FROM_THE_WORKING_DIRECTORY, folder=tmp_path) == (
        ("False", 1) if edited else ("True", 0)
    )


@needs_kernels
@pytest.mark.sweep
def test_a_copy_of_the_package_alone_does_not_borrow_the_installed_library(tmp_path):
    shutil.copytree(ROOT / "jaxops", tmp_path / "jaxops")
    assert run(FROM_THE_WORKING_DIRECTORY, folder=tmp_path) == ("False", 1)


@needs_kernels
@pytest.mark.sweep
def test_a_jaxlib_that_refuses_the_library_is_unharmed():
    assert run(REFUSING) == ("False", 1)


@needs_kernels
@pytest.mark.sweep
def test_a_jaxlib_that_has_moved_its_own_registration_runs_in_plain_jax():
    assert run(NO_DIRECT_REGISTRATION) == ("False", 1)


@needs_kernels
@pytest.mark.sweep
def test_an_executable_from_another_process_finds_its_kernels(tmp_path):
    path = str(tmp_path / "executable")
    assert run(SAVE.format(path=path)) == run(LOAD.format(path=path)) == ("True", 0)
