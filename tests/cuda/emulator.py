"""Running the CUDA kernels on a CPU, from the very source that NVRTC gets.

Inside `emulating`, operations are lowered as they are for a GPU. But the host's C++ compiler builds
each kernel, against builtins.h, and runtime.cc serves the custom call that launches it. `CXX` picks
the compiler, and may hold flags, such as a sanitizer's.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import pathlib
import shlex
import shutil
import subprocess
import tempfile
from unittest import mock

import jax

from jaxops.backends.cuda import nvrtc, offload
from jaxops.backends.cuda.tuning import TUNING
from jaxops.lowering import loops
from jaxops.lowering.operation import Implementation

HERE = pathlib.Path(__file__).parent
COMPILER = shlex.split(os.environ.get("CXX", "c++"))
IS_AVAILABLE = shutil.which(COMPILER[0]) is not None
ORDERS = ("forwards", "backwards", "shuffled")
"""Of the lanes in a warp, the warps in a block, and the blocks in a grid."""

FLAGS = "-std=c++17 -shared -fPIC -ffp-contract=off -fno-strict-aliasing -Wall -Wextra -Werror"
ENTRY = """
extern "C" bool Kernel(void* const* pointers, unsigned count) {
  return Call(JAXOPS_ENTRY, pointers, count);
}
"""

folder = None
"""Where builds are kept. conftest.py sets it to one that outlives the run."""


@functools.cache
def _temporary_folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def _headers():
    return [x.read_text() for x in (HERE / "builtins.h", *sorted(nvrtc.HEADERS.iterdir()))]


def _build(source, *flags):
    command = [*COMPILER, *FLAGS.split(), *map(str, flags)]
    digest = hashlib.sha256(repr((source, command, _headers())).encode()).hexdigest()
    path = pathlib.Path(folder or _temporary_folder().name, f"{digest[:24]}.so")
    if not path.exists():
        # Another worker may be building the same library, and must never load half of it.
        own = path.with_suffix(f".{os.getpid()}")
        result = subprocess.run(
            [*command, "-x", "c++", "-", "-o", own],
            input=source,
            text=True,
            capture_output=True,
            env=os.environ | {"LD_PRELOAD": ""},
        )
        assert result.returncode == 0, f"{result.stderr}\n{source}"
        own.replace(path)
    return str(path)


@functools.cache
def _runtime():
    path = _build((HERE / "runtime.cc").read_text(), "-O1", "-isystem", jax.ffi.include_dir())
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    library.SetOrder(ORDERS.index("shuffled"))
    jax.ffi.register_ffi_target("__gpu$xla.gpu.ptx", jax.ffi.pycapsule(library.LaunchPtx), "cpu")
    return library


def _to_library(source, extra=()):
    flags = "-O1", "-Wno-unknown-pragmas", "-Wno-pass-failed", "-I", nvrtc.HEADERS, *extra
    # The process has the few library functions that a kernel calls, and linking them takes time.
    return _build(source + ENTRY, *flags, "-nostdlib", "-include", HERE / "builtins.h")


def with_low_thresholds():
    """Lets the small batches of tests reach the paths that are meant for large ones."""
    low = {"few_threads": 2**14, "resident_threads": 2**9, "most_comparisons": 2**20}
    return mock.patch.multiple(TUNING, small_lookup=0, **low)


def with_a_gpus_branches():
    """It acts on what is traced inside it, so use it with an optimizer of its own."""
    return mock.patch.object(loops, "GPUS", (*loops.GPUS, "cpu"))


@contextlib.contextmanager
def emulating():
    """It acts on what is lowered inside it, so use it with a `jax.jit` of its own."""
    _runtime()
    serves = Implementation.serves
    with (
        mock.patch.object(Implementation, "serves", lambda self, _: serves(self, "cuda")),
        mock.patch.object(nvrtc, "library"),
        mock.patch.object(offload, "EMULATED", True),
        mock.patch.object(nvrtc, "to_ptx", _to_library),
    ):
        yield


@contextlib.contextmanager
def in_order(order):
    """Wait for any results inside it."""
    _runtime().SetOrder(ORDERS.index(order))
    try:
        yield
    finally:
        _runtime().SetOrder(ORDERS.index("shuffled"))


@contextlib.contextmanager
def counting(size):
    """Inside `emulating`, counts the bytes that kernels move in arrays of `size` bytes.

    It gives a function that returns the bytes read and the bytes written since its last call.
    """
    library = _runtime()

    def take():
        names = "bytes_read", "bytes_written"
        counts = tuple(ctypes.c_size_t.in_dll(library, x).value for x in names)
        library.CountArraysOf(ctypes.c_size_t(size))
        return counts

    take()
    # With this flag the compiler reports each access, and runtime.cc stands in for its library.
    build = functools.partial(_to_library, extra=["-fsanitize=thread"])
    with mock.patch.object(nvrtc, "to_ptx", build):
        yield take
