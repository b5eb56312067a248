"""Running one function in each way that its kernels can be lowered."""

import contextlib
import re
from unittest import mock

import jax
import numpy as np
import pytest

import jaxops
from jaxops.backends.cpu import library
from jaxops.backends.cuda import readiness
from tests.cuda import emulator
from tests.helpers import IS_ON_CPU, KERNELS_RUN

needs_kernels = pytest.mark.skipif(not KERNELS_RUN, reason="needs the native kernels, on a CPU")
needs_cuda = pytest.mark.skipif(not emulator.IS_AVAILABLE, reason="needs a C++ compiler")


def without_kernels():
    return mock.patch.object(library, "provides", return_value=False)


def as_for_a_gpu(fun, static_argnums=()):
    """`fun` as it is lowered for CUDA, which is plain StableHLO, so that the CPU can run it."""

    def run(*args):
        traced = [x for i, x in enumerate(args) if i not in np.atleast_1d(static_argnums)]
        export = jax.export.export(
            jax.jit(lambda *args: fun(*args), static_argnums=static_argnums),
            platforms=["cuda"],
            disabled_checks=[jax.export.DisabledSafetyCheck.platform()],
        )
        return export(*args).call(*traced)

    return jax.jit(run, static_argnums=static_argnums)


@contextlib.contextmanager
def with_cuda_kernels():
    """For a jitted function of its own. The kernels are emulated, unless there is a GPU."""
    with (
        emulator.emulating() if IS_ON_CPU else contextlib.nullcontext(),
        emulator.with_low_thresholds(),
        mock.patch.object(readiness, "IS_WANTED", True),
    ):
        yield


def in_every_order(fun, *args):
    """What `fun` gives with the CUDA kernels. It must not depend on the order of their threads."""
    results = []
    for order in emulator.ORDERS:
        with with_cuda_kernels(), emulator.in_order(order):
            results.append(jax.device_get(fun(*args)))
        assert_same(results[-1], results[0])
    return results[0]


def on_cuda(fun, *args):
    return in_every_order(jax.jit(lambda *args: fun(*args)), *args)


@contextlib.contextmanager
def on_a_cpu_with(*, vector_bytes, threads):
    loaded = library.library()
    loaded.jaxops_limit_vectors(vector_bytes)
    loaded.jaxops_set_num_threads(threads)
    try:
        yield
    finally:
        loaded.jaxops_limit_vectors(64)
        loaded.jaxops_set_num_threads(0)


def kernels_in(program):
    """The names of the kernels that a lowered or compiled program calls, with repeats."""
    pattern = r'(?:custom_call_target="|custom_call @)jaxops_(\w+)_v\d'
    return sorted(re.findall(pattern, program.as_text()))


def launches_of(fun, *args):
    """The names of the CUDA kernels that `fun` launches, with repeats."""
    with with_cuda_kernels():
        text = jax.jit(lambda *args: fun(*args)).lower(*args).compile().as_text()
    return sorted(re.findall(r'\bname = \\?"jaxops_(\w+)_[0-9a-f]{16}', text))


def assert_same(actual, expected):
    """Equal dtypes and bits, except that all NaNs are alike."""

    def compare(a, b):
        a, b = (np.where(x != x, np.nan, x).astype(x.dtype) for x in map(np.asarray, (a, b)))
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))

    jax.tree.map(compare, actual, expected)


class BackEnds:
    """Calling it gives the results of each back end, a GPU's before the CPU's.

    For each, the plain form comes first, and then any kernels. A GPU's are from a real one if that
    is the default device. It also checks that the kernels' bits depend on neither the instruction
    set nor the threads.
    """

    def __init__(self, fun, static_argnums=()):
        # Each needs a function of its own, or they would share a cache.
        self.cuda, self.cpu, self.native = (
            jax.jit(lambda *args: fun(*args), static_argnums=static_argnums) for _ in range(3)
        )
        self.accelerator = as_for_a_gpu(fun, static_argnums)

    def __call__(self, *args):
        results = [jax.device_get(self.accelerator(*args))]
        if emulator.IS_AVAILABLE:
            results.append(in_every_order(self.cuda, *args))
        with jax.default_device(None if IS_ON_CPU else jax.devices("cpu")[0]):
            return [*results, *self._on_cpu(*args)]

    def _on_cpu(self, *args):
        with without_kernels():
            results = [jax.device_get(self.cpu(*args))]
        if jaxops.has_kernels():
            results.append(jax.device_get(self.native(*args)))
            for vector_bytes, threads in [(16, 1), (32, 3)]:
                with on_a_cpu_with(vector_bytes=vector_bytes, threads=threads):
                    assert_same(jax.device_get(self.native(*args)), results[-1])
        return results
