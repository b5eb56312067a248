"""Running one function in each way that its kernels can be lowered."""

import contextlib
import re
from unittest import mock

import jax
import numpy as np
import pytest

import jaxops
from jaxops.backends import kernel, native

needs_kernels = pytest.mark.skipif(not jaxops.has_kernels(), reason="needs the native kernels")


def without_kernels():
    return mock.patch.object(native, "provides", return_value=False)


def as_on_an_accelerator():
    return mock.patch.object(kernel, "_has_whole_arrays", return_value=False)


@contextlib.contextmanager
def on_a_cpu_with(*, vector_bytes, threads):
    library = native.library()
    library.jaxops_limit_vectors(vector_bytes)
    library.jaxops_set_num_threads(threads)
    try:
        yield
    finally:
        library.jaxops_limit_vectors(64)
        library.jaxops_set_num_threads(0)


def kernels_in(program):
    """The names of the kernels that a lowered or compiled program calls, with repeats."""
    pattern = r'(?:custom_call_target="|custom_call @)jaxops_(\w+)_v\d'
    return sorted(re.findall(pattern, program.as_text()))


def assert_same(actual, expected):
    """Equal dtypes and bits, except that all NaNs are alike."""

    def compare(a, b):
        a, b = (np.where(x != x, np.nan, x).astype(x.dtype) for x in map(np.asarray, (a, b)))
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))

    jax.tree.map(compare, actual, expected)


class BackEnds:
    """Calling it gives the results of the references, then that of the kernels if there are any.

    It also checks that the kernels' bits depend on neither the instruction set nor the threads.
    """

    def __init__(self, fun, static_argnums=()):
        # Each needs a function of its own, or they would share a cache.
        self.accelerator, self.cpu, self.native = (
            jax.jit(lambda *args: fun(*args), static_argnums=static_argnums) for _ in range(3)
        )

    def __call__(self, *args):
        with as_on_an_accelerator():
            results = [jax.device_get(self.accelerator(*args))]
        with without_kernels():
            results.append(jax.device_get(self.cpu(*args)))
        if jaxops.has_kernels():
            results.append(jax.device_get(self.native(*args)))
            for vector_bytes, threads in [(16, 1), (32, 3)]:
                with on_a_cpu_with(vector_bytes=vector_bytes, threads=threads):
                    assert_same(jax.device_get(self.native(*args)), results[-1])
        return results
