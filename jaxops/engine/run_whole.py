"""Running a vector program over whole arrays, in one pass over memory."""

import math
from collections.abc import Sequence

import jax

from jaxops._types import Aval
from jaxops.backends.cpu.encode import encode
from jaxops.engine.vector_program import VectorProgram, run
from jaxops.lowering.operation import Kernel, holds_floats

# Smaller arrays stay in the cache between XLA's passes, and XLA can fuse their neighbours in.
_MIN_VALUES = 2**15


def run_on_whole(
    program: VectorProgram,
    grad: jax.Array,
    arrays: Sequence[jax.Array],
    operands: Sequence[jax.Array],
) -> list[jax.Array]:
    """The array for each store of an elementwise program that has no update."""
    return _KERNEL(grad, *arrays, *operands, program=program)


def _reference(grad: jax.Array, *arrays: jax.Array, program: VectorProgram) -> list[jax.Array]:
    return run(program, grad, arrays[: program.num_tables], arrays[program.num_tables :])[0]


def _result_types(grad: Aval, *arrays: Aval, program: VectorProgram) -> list[Aval]:
    return [arrays[table].update(weak_type=False) for table, _ in program.stores]


_KERNEL = Kernel(
    "update_whole",
    reference=_reference,
    result_types=_result_types,
    accepts=lambda grad, *arrays, program: (
        holds_floats(grad, *arrays) and math.prod(grad.shape) >= _MIN_VALUES
    ),
    in_place=lambda *_, program: {1 + table: i for i, (table, _) in enumerate(program.stores)},
    settings=lambda *avals, program: encode(program, avals),
)
