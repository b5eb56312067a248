"""Kernels for particular platforms. Everything works without them, more slowly.

A back end is a folder here. When it is imported, it adds its implementations to the operations of
`rows/` and `engine/`, which know nothing of it. So a new one needs only to be named below.
"""

import jax

from jaxops.backends import mesh  # noqa: F401
from jaxops.backends.cpu import library
from jaxops.backends.cuda import readiness


def has_kernels() -> bool:
    """Whether row operations on JAX's default device run on native kernels, and not in plain JAX.

    Results are the same either way, up to rounding. There are kernels for CPUs and for NVIDIA's
    GPUs. It is False if the environment variable `JAXOPS_KERNELS` was 0 when jaxops was imported.
    It is also False if the kernels do not work here, as on a CPU if jaxops was installed without
    a C++ compiler, and jaxops then logs a warning that says why.
    """
    device = jax.default_device.value
    if not isinstance(device, jax.Device):  # It is None, or the name of a platform.
        device = jax.local_devices(backend=device)[0]
    if device in readiness.gpus():
        return readiness.is_ready()
    return device.platform == "cpu" and library.is_loaded()
