"""Whether the kernels may run. If they cannot, jaxops says why, once.

They rest on three things that an installation may lack: NVRTC, a driver that takes their PTX, and a
custom call that is internal to XLA. So before the first of them, `trial.py` tries an update.
"""

import concurrent.futures
import functools
import logging
import os

import jax

from jaxops.backends.cuda import nvrtc, trial

IS_WANTED = os.environ.get("JAXOPS_KERNELS") != "0"


def is_ready() -> bool:
    return IS_WANTED and _passes_trial()


def gpus() -> list[jax.Device]:
    """This process's NVIDIA GPUs. A process that has none may still compile for one."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


@functools.cache
def _passes_trial() -> bool:
    # A step is being lowered. Another thread is outside its trace, and outside any mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        error = thread.submit(_try_the_kernels).exception()
    if error:
        logging.getLogger("jaxops").warning(
            "jaxops is running in plain JAX on the GPU, which is slower, because its CUDA kernels "
            "do not work here (%s). They need NVRTC, which jax[cuda12] and jax[cuda13] install, a "
            "driver for CUDA 12 or later, a GPU of compute capability 7.0 or more, and an XLA that "
            "launches PTX. Set JAXOPS_KERNELS=0 to silence this.",
            error,
        )
    return error is None


def _try_the_kernels() -> None:
    nvrtc.library()
    for gpu in gpus()[:1]:
        trial.run(gpu)
