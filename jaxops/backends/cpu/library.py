"""Loading the native library. Whatever goes wrong, jaxops runs on the reference, and says so once.

Two things could go wrong in silence. A jaxlib may refuse the library's handlers, and that must not
stop JAX. And a clone borrows the installed library, which may have been built from older C++, so
the library carries a digest of its sources.
"""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import logging
import os
import pathlib
from collections.abc import Callable
from importlib.metadata import distribution

import jax

from jaxops import _compat

_IS_WANTED = os.environ.get("JAXOPS_KERNELS") != "0"
_ROOT = pathlib.Path(__file__).parents[3]
_LIBRARY = "jaxops/backends/cpu/libjaxops.so"


def has_kernels() -> bool:
    """Whether row operations on a CPU run on the native kernels, rather than in plain JAX.

    Results are the same either way, up to rounding. It is False if jaxops was installed without a
    C++ compiler, if jaxlib cannot load the kernels, or if the environment variable
    `JAXOPS_KERNELS` was 0 when jaxops was imported. Like `jax.devices`, it may start JAX's back
    ends, so call it after `jax.distributed.initialize`.

    Examples:
        >>> isinstance(jaxops.has_kernels(), bool)
        True
    """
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


def _register(register: Callable[..., None]) -> frozenset[str]:
    names = []
    for index in itertools.takewhile(library().jaxops_name, itertools.count()):
        names.append(library().jaxops_name(index).decode())
        handler = jax.ffi.pycapsule(library().jaxops_handler(index))
        register(names[-1], handler, platform="cpu", api_version=1)
    return frozenset(names)


_FAILURES = (ImportError, OSError, AttributeError, RuntimeError, TypeError, ValueError)


def _register_on_import() -> frozenset[str]:
    """Registers with XLA itself, which starts no back end, and where a refusal is an exception.

    `jax.ffi` queues a registration until the CPU back end starts, and a refusal then stops it for
    good. Registering at the first lowering is too late for an executable that is deserialized.
    """
    with contextlib.suppress(*_FAILURES):
        return _register(_compat.xla_registration())
    return frozenset()


@functools.cache
def _targets() -> frozenset[str]:
    if _REGISTERED or not _IS_WANTED:
        return _REGISTERED
    try:
        # Once the back end has started, the public way is safe too.
        jax.devices("cpu")
        return _register(jax.ffi.register_ffi_target)
    except _FAILURES as error:
        logging.getLogger("jaxops").warning(
            "jaxops is running in plain JAX, which is slower on a CPU, because its native kernels "
            "did not load (%s). Install it again with a C++17 compiler at hand, or set "
            "JAXOPS_KERNELS=0 to silence this.",
            error,
        )
        return frozenset()


_REGISTERED = _register_on_import() if _IS_WANTED else frozenset()
