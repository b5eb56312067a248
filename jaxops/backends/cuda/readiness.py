"""Whether the kernels may run. If they were asked for and cannot, jaxops says why, once.

They rest on three things that an installation may lack: NVRTC, a driver that takes their PTX, and a
custom call that is internal to XLA. So before the first of them, a small one is tried.
"""

import concurrent.futures
import functools
import logging
import os

import jax
import numpy as np

from jaxops.backends.cuda import nvrtc
from jaxops.backends.cuda.launch import Kernel, Output, Task, launch

IS_WANTED = os.environ.get("JAXOPS_KERNELS") == "cuda"

# Its arrays are all of one size, so it stays in bounds even if XLA passes them in another order.
_TRIAL = Kernel(
    "trial",
    "groups.cuh",
    """const int i = group * kLanes + Lane();
    task.sums[i] = SumOverLanes(task.terms[i]);
    task.changed[i] += task.terms[i];""",
    {"kLanes": 4},
)


def is_ready() -> bool:
    return IS_WANTED and _passes_trial()


@functools.cache
def _passes_trial() -> bool:
    # A step is being lowered. Another thread is outside its trace, and outside any mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        error = thread.submit(_try_a_kernel).exception()
    if error:
        logging.getLogger("jaxops").warning(
            "jaxops is running in plain JAX on the GPU, because its CUDA kernels do not work here "
            "(%s). They need NVRTC, which jax[cuda12] and jax[cuda13] install, a driver for CUDA "
            "12 or later, a GPU of compute capability 7.0 or more, and an XLA that launches PTX. "
            "Unset JAXOPS_KERNELS to silence this.",
            error,
        )
    return error is None


def _try_a_kernel() -> None:
    nvrtc.library()
    for gpu in _gpus()[:1]:
        terms = np.arange(512, dtype=np.int32)
        sums, changed = jax.device_get(jax.jit(_trial)(*jax.device_put((terms, 3 * terms), gpu)))
        if (sums != terms.reshape(-1, 4).sum(1).repeat(4)).any() or (changed != 4 * terms).any():
            raise RuntimeError("a small kernel gave a wrong result")


def _trial(terms: jax.Array, old: jax.Array) -> tuple[jax.Array, jax.Array]:
    sums, changed = Output.new(terms.shape, terms.dtype), Output(old)
    launch([Task(_TRIAL, len(terms) // 4, {"terms": terms, "sums": sums, "changed": changed})])
    return sums.value, changed.value


def _gpus() -> list[jax.Device]:
    """A process that has none may still compile for one."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []
