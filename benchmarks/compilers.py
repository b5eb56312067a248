"""Builds the kernels with two C++ compilers, and times one build against the other."""

import argparse
import ctypes
import itertools
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import models
import optax
from contenders import with_jax
from harness import (
    Bags,
    Contender,
    Work,
    against_target,
    describe_machine,
    donating,
    header,
    normal,
    on_device,
    race,
    row,
    show,
)

import jaxops

TARGET = 1 / 1.2


def updates(work: Work, tx: Any, dtype: str = "float32") -> Contender:
    """An optimizer's step with no model, so that the kernels are nearly all of it."""

    def step(state: Any, item: Any) -> Any:
        update, opt_state = tx.update(jaxops.RowSparse(*item, state[0].shape), state[1], state[0])
        return optax.apply_updates(state[0], update), opt_state

    table = on_device(jnp.asarray(work.table(), dtype))
    contender = donating(step, (table, tx.init(table)), work.batches())
    values = on_device(jnp.asarray(normal(work.ids, work.width), dtype))
    contender.inputs = zip(contender.inputs, itertools.repeat(values))
    return contender


def sums() -> Contender:
    terms = on_device([normal(2**22, seed=i) for i in range(8)])
    add = jax.jit(lambda terms: jaxops.accumulate_n(terms))
    return Contender(lambda _: add(terms).block_until_ready())


ADAMW, ROWWISE = optax.adamw(models.LR), with_jax.adagrad(rowwise=True)
CLIPPED = optax.chain(optax.clip(1.0), optax.clip_by_global_norm(1.0), ADAMW)
CASES: dict[str, Callable[[], Contender]] = {
    "Sparse op": lambda: with_jax.sparse_op(Work()),
    "`lazy(adamw)`, with no model": lambda: updates(Work(), jaxops.lazy(ADAMW)),
    "The same with clipping, width 50": lambda: updates(Work(width=50), jaxops.lazy(CLIPPED)),
    "Rounded `rmsprop` on float16, with no model": lambda: updates(
        Work(), jaxops.stochastic_rounding(jaxops.rmsprop(0.01)), "float16"
    ),
    "Step, `rmsprop`": lambda: with_jax.training(Work(), models.sparse_rmsprop()),
    "Bags, `rowwise_adagrad`": lambda: with_jax.recommender(Bags(), ROWWISE),
    "Bags in bfloat16, with `stochastic_rounding`": lambda: with_jax.recommender(
        Bags(), jaxops.stochastic_rounding(ROWWISE), "bfloat16"
    ),
    "8 sparse applies and a take": lambda: with_jax.accumulator(Work(), 8),
    "Dense op": with_jax.dense_op,
    "`accumulate_n`": sums,
}


def build(compiler: str, folder: pathlib.Path) -> pathlib.Path:
    options = {"CMAKE_CXX_COMPILER": compiler, "CMAKE_BUILD_TYPE": "Release"}
    flags = [f"-D{key}={x}" for key, x in (options | {"Python_EXECUTABLE": sys.executable}).items()]
    source = pathlib.Path(__file__).parent.parent
    for args in (["-S", source, "-B", folder, *flags], ["--build", folder, "--parallel", "2"]):
        subprocess.run(["cmake", *args], check=True, stdout=subprocess.DEVNULL)
    return folder / "libjaxops.so"


def register(prefix: str, path: pathlib.Path) -> None:
    """Makes a build's kernels available beside the installed ones, under longer names."""
    library = ctypes.CDLL(str(path))
    library.jaxops_name.restype = ctypes.c_char_p
    library.jaxops_handler.restype = ctypes.CFUNCTYPE(None)
    for index in itertools.takewhile(library.jaxops_name, itertools.count()):
        handler = jax.ffi.pycapsule(library.jaxops_handler(index))
        jax.ffi.register_ffi_target(prefix + library.jaxops_name(index).decode(), handler)


def on_build(prefix: str, contender: Contender) -> Contender:
    """The contender, after a first call that compiles it with that build's kernels."""
    call = jax.ffi.ffi_call
    with mock.patch.object(jax.ffi, "ffi_call", lambda x, *a, **kw: call(prefix + x, *a, **kw)):
        contender.call(next(contender.inputs))
    return contender


def compare(libraries: dict[str, pathlib.Path]) -> None:
    first, second = libraries
    for name, path in libraries.items():
        register(name, path)
    header("Compilers", "Work", f"{first}, ms", f"{second}, ms", f"Speed of {second}", "Target")
    for title, make in CASES.items():
        times = race({name: on_build(name, make()) for name in libraries})
        ratio = times[first][1] / times[second][1]
        row(title, *map(show, times.values()), *against_target(ratio, TARGET))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("compilers", nargs=2, help="such as g++ clang++")
    compilers = parser.parse_args().compilers
    if not jaxops.has_kernels():
        sys.exit("jaxops must be installed with its kernels, or it will call no build's")
    describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        compare({x: build(x, pathlib.Path(folder, str(i))) for i, x in enumerate(compilers)})


if __name__ == "__main__":
    main()
