"""Checking the CUDA kernels, and whole steps, on JAX's default device."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import cases
import jax
import kernel_checks
import numpy as np
from harness import header, row

from jaxops.backends.cuda import readiness
from jaxops.training import dense_step
from jaxops.transforms.exact.quotient import MAX_FIT_ERROR

KERNELS, PLAIN = "CUDA kernels", "Without CUDA kernels"
ROWS = 20_000
"""Of the tables in whole steps. A CPU has to run each step too."""


def forms() -> list[str]:
    return [KERNELS, PLAIN] if jax.default_backend() == "gpu" else [PLAIN]


def lowered_as(form: str) -> Any:
    return mock.patch.object(readiness, "IS_WANTED", form == KERNELS)


def jit_as(form: str, fun: Callable[..., Any]) -> Callable[..., Any]:
    # Each form needs a function of its own, or it would get the other's compilation.
    return lowered_as(form)(jax.jit(lambda *args: fun(*args)))


def verdict(has_passed: bool) -> str:
    return "passed" if has_passed else "**FAILED**"


def _finite(results: Any) -> list[np.ndarray]:
    leaves = (np.asarray(x).astype(float) for x in jax.tree.leaves(results))
    return [np.nan_to_num(x, nan=-3, posinf=5, neginf=-5) for x in leaves]


def check_kernels() -> bool:
    """Each call must give the emulator's bits, twice, and about what the plain forms give."""
    if KERNELS not in forms():
        return True
    with lowered_as(KERNELS):
        if not readiness.is_ready():
            return False
    header("CUDA kernels", "Call", "Distance from plain JAX", "Bits", "Result")
    results, emulated = [], kernel_checks.emulated_digests()
    for name, (fun, args) in kernel_checks.all_checks().items():
        with_kernels = jit_as(KERNELS, fun)
        runs = with_kernels(*args), with_kernels(*args)
        distance = cases.distance(_finite(runs[0]), _finite(jit_as(PLAIN, fun)(*args)))
        digests = set(map(kernel_checks.digest, runs))
        results.append(digests == {emulated[name]} and distance < cases.TOLERANCE)
        bits = "the emulator's" if digests == {emulated[name]} else " then ".join(digests)
        row(name, f"{distance:.1e}", bits, verdict(results[-1]))
    return all(results)


@mock.patch.object(dense_step, "FORCED", False)
def check_steps(named: dict[str, cases.Case]) -> bool:
    """Each step must give the same bits twice, and what it gives on a CPU.

    These tables are so small that a trainer would take the dense step, which runs no kernel.
    """
    header(
        "Whole steps",
        "Step",
        "Form",
        "Distance from a CPU's run",
        "`fit_error`",
        "A second run",
        "Result",
    )
    results = []
    for name, case in named.items():
        with case.on(jax.devices("cpu")[:1]):
            expected, _ = case.run(jit_as(PLAIN, case.step))
        for form in forms():
            step = jit_as(form, case.step)
            with jax.default_matmul_precision("highest"), case.on(jax.devices()):
                (first, fit_error), (second, _) = case.run(step), case.run(step)
            distance, repeats = cases.distance(first, expected), cases.distance(second, first) == 0
            results.append(repeats and distance < cases.TOLERANCE and fit_error <= MAX_FIT_ERROR)
            again = "the same" if repeats else "differs"
            row(name, form, f"{distance:.1e}", f"{fit_error:.1e}", again, verdict(results[-1]))
    return all(results)
