"""The custom call with which XLA launches a kernel's PTX."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxops._types import PyTree
from jaxops.backends.cuda import nvrtc
from jaxops.sharding import memory

ENTRY = "JAXOPS_ENTRY"
"""What the source calls its entry point."""

# XLA passes the kernel a pointer for each operand and then each result.
_TARGET = "__gpu$xla.gpu.ptx"
# Before this version, XLA moves all of a call's results to the host if one of them is there.
_MIXES_MEMORIES = jax.__version_info__ >= (0, 12, 2)

_Arrays = Mapping[str, jax.Array]
_Source = Callable[[Sequence[str | None]], str]


class Grid(NamedTuple):
    blocks: int
    threads: int
    """In each block."""


def call_kernel(
    name: str, source: _Source, inputs: _Arrays, outputs: _Arrays, grid: Grid
) -> _Arrays:
    """The outputs, once the kernel has written them.

    Args:
        name: For profiles.
        source: It gets the array's key for each parameter, or None for one that is to be ignored.
        inputs: The arrays that the kernel only reads.
        outputs: The arrays that it overwrites in place, and the types of new ones.
        grid: The size of the launch.
    """
    on_host = {key: x for key, x in outputs.items() if memory.is_offloaded(x)}
    on_device = {key: x for key, x in outputs.items() if key not in on_host}
    if _MIXES_MEMORIES or not (on_host and on_device):
        return _call(*_compiled(name, source, inputs, outputs), inputs, outputs, grid)
    # So the kernel gets the host's arrays as if only to read them. Two empty kernels tell XLA that
    # they change: one before, which ends all other uses of them, and one after, which waits for it.
    name, ptx = _compiled(name, source, {**inputs, **on_host}, on_device)
    on_host = {**_claimed(f"{name}_before", {**inputs, **_given(on_device)}, on_host)}
    results = _call(name, ptx, {**inputs, **on_host}, on_device, grid)
    return {**results, **_claimed(f"{name}_after", results, on_host)}


def _claimed(name: str, inputs: _Arrays, outputs: _Arrays) -> _Arrays:
    """The name and the inputs keep XLA from merging the claims of two kernels."""

    def source(keys: Sequence[str | None]) -> str:
        return f'extern "C" __global__ void {ENTRY}({", ".join(["void*"] * len(keys))}) {{}}'

    return _call(*_compiled(name, source, inputs, outputs), inputs, outputs, Grid(1, 32))


def _given(outputs: _Arrays) -> _Arrays:
    return {key: x for key, x in outputs.items() if not isinstance(x, jax.ShapeDtypeStruct)}


def _compiled(name: str, source: _Source, inputs: _Arrays, outputs: _Arrays) -> tuple[str, str]:
    # An array that is overwritten comes twice, as an operand and as a result. We use the second.
    ptx = nvrtc.to_ptx(source([*inputs, *[None] * len(_given(outputs)), *outputs]))
    # XLA may keep a kernel by its name, so different code must have different names.
    name = f"{name}_{hashlib.sha256(ptx.encode()).hexdigest()[:16]}"
    return name, ptx.replace(ENTRY, name)


def _call(name: str, ptx: str, inputs: _Arrays, outputs: _Arrays, grid: Grid) -> _Arrays:
    given = _given(outputs)
    aliases = dict(enumerate(map(list(outputs).index, given), len(inputs)))
    types = [_result_type(x) for x in outputs.values()]
    sizes = {"grid_x": grid.blocks, "block_x": grid.threads, "shared_mem_bytes": 0}
    sizes |= dict.fromkeys(["grid_y", "grid_z", "block_y", "block_z"], 1)
    results = jax.ffi.ffi_call(_TARGET, types, input_output_aliases=aliases)(
        *inputs.values(),
        *given.values(),
        name=name,
        kernel_type="ptx",
        kernel_data=ptx,
        **{key: np.int32(size) for key, size in sizes.items()},
    )
    return dict(zip(outputs, results, strict=True))


def _result_type(x: jax.Array) -> PyTree:
    """A result stays in the host's memory only if its type says so."""
    return jax.typeof(x) if memory.is_offloaded(x) else jax.ShapeDtypeStruct(x.shape, x.dtype)
