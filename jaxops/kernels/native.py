"""Loading the native library. Whatever goes wrong, jaxops runs on the reference."""

import contextlib
import ctypes
import functools
import importlib.metadata
import itertools
import logging
import os

import jax
import jaxlib
import numpy as np

_IS_WANTED = os.environ.get("JAXOPS_KERNELS") != "0"
# XLA supports an FFI version for 12 months. Raise this with the newest JAX that the tests pass on.
_FIRST_UNTESTED_JAXLIB = "0.13.0"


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
    # The installed copy, also when the package itself is imported from a clone.
    path = importlib.metadata.distribution("jaxops").locate_file("jaxops/kernels/libjaxops.so")
    loaded = ctypes.CDLL(str(path))
    loaded.jaxops_jaxlib_version.restype = loaded.jaxops_name.restype = ctypes.c_char_p
    loaded.jaxops_handler.restype = ctypes.CFUNCTYPE(None)
    return loaded


def _is_sure_to_register() -> bool:
    built_with = library().jaxops_jaxlib_version().decode()
    version = np.lib.NumpyVersion(jaxlib.__version__)
    return version >= built_with and version < _FIRST_UNTESTED_JAXLIB


@functools.cache
def _register() -> frozenset[str]:
    if not _is_sure_to_register():
        # JAX queues a registration until its CPU back end starts, and a refusal then stops the back
        # end for good. Once it has started, a refusal is just an exception.
        jax.devices("cpu")
    names = []
    for index in itertools.takewhile(library().jaxops_name, itertools.count()):
        names.append(library().jaxops_name(index).decode())
        handler = jax.ffi.pycapsule(library().jaxops_handler(index))
        jax.ffi.register_ffi_target(names[-1], handler, platform="cpu")
    return frozenset(names)


_FAILURES = (ImportError, OSError, AttributeError, RuntimeError, ValueError)


@functools.cache
def _targets() -> frozenset[str]:
    try:
        return _register() if _IS_WANTED else frozenset()
    except _FAILURES as error:
        logging.getLogger("jaxops").warning(
            "jaxops is running in plain JAX, which is slower on a CPU, because its native kernels "
            "did not load (%s). Install it again with a C++17 compiler at hand, or set "
            "JAXOPS_KERNELS=0 to silence this.",
            error,
        )
        return frozenset()


# A deserialized executable is never lowered, so register now where that starts nothing.
with contextlib.suppress(*_FAILURES):
    if _IS_WANTED and _is_sure_to_register():
        _register()
