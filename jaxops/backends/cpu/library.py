"""Loading the native library. Whatever goes wrong, jaxops runs on the reference, and says so once.

Two things could go wrong in silence. A jaxlib may refuse the library's handlers, and that must not
stop JAX. And a clone borrows the installed library, which may have been built from older C++, so
the library carries a digest of its sources.
"""

import ctypes
import functools
import hashlib
import itertools
import logging
import os
import pathlib
from importlib.metadata import distribution

import jax

from jaxops import _compat

_ROOT = pathlib.Path(__file__).parents[3]
_LIBRARY = "jaxops/backends/cpu/libjaxops.so"


def is_loaded() -> bool:
    return bool(_targets())


def provides(target: str) -> bool:
    """Whether XLA can call the kernel of this name and version."""
    return target in _targets()


@functools.cache
def library() -> ctypes.CDLL:
    """The library that was built from this very package's C++.

    Raises:
        OSError: If it is missing or damaged, or was built from other sources.
    """
    sources = _ROOT / "csrc"
    is_clone = (sources / "handlers.cc").is_file()
    # A clone has no library of its own, and borrows the installed one, which may be older.
    path = distribution("jaxops").locate_file(_LIBRARY) if is_clone else _ROOT / _LIBRARY
    loaded = ctypes.CDLL(str(path))
    loaded.jaxops_name.restype = loaded.jaxops_digest.restype = ctypes.c_char_p
    loaded.jaxops_handler.restype = ctypes.CFUNCTYPE(None)
    if is_clone and loaded.jaxops_digest().decode() != _digest(sources):
        raise OSError(f"{path} was built from other C++ than that in {sources}")
    return loaded


def _digest(sources: pathlib.Path) -> str:
    """The digest that CMakeLists.txt builds into the library."""
    files = (*sources.rglob("*.cc"), *sources.rglob("*.h"))
    digests = sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
    return hashlib.sha256(";".join(digests).encode()).hexdigest()


def _register() -> frozenset[str] | str:
    """The names of the kernels, which XLA can then call, or else the reason why there are none.

    `jax.ffi` would queue each one until JAX's CPU client starts, and a refusal would then stop that
    client for good. XLA's own function starts nothing, and its refusal is an ordinary exception.
    """
    names = []
    try:
        for index in itertools.takewhile(library().jaxops_name, itertools.count()):
            names.append(library().jaxops_name(index).decode())
            _compat.register_with_xla(names[-1], jax.ffi.pycapsule(library().jaxops_handler(index)))
    except (ImportError, OSError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        return str(error)
    return frozenset(names)


@functools.cache
def _targets() -> frozenset[str]:
    """The warning waits for this first use, since a program on a GPU never needs the kernels."""
    if not isinstance(_REGISTERED, str):
        return _REGISTERED
    logging.getLogger("jaxops").warning(
        "jaxops is running in plain JAX, which is slower on a CPU, because its native kernels "
        "did not load (%s). Install it again with a C++17 compiler at hand, or set "
        "JAXOPS_KERNELS=0 to silence this.",
        _REGISTERED,
    )
    return frozenset()


# The first lowering would be too late for an executable that is deserialized, and never lowered.
_REGISTERED = _register() if os.environ.get("JAXOPS_KERNELS") != "0" else frozenset[str]()
