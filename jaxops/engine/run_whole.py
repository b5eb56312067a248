"""Running a vector program over whole arrays, in one pass over memory."""

from collections.abc import Sequence

import jax

from jaxops._types import Aval
from jaxops.engine.vector_program import VectorProgram, run
from jaxops.lowering.operation import Operation


def run_on_whole(
    program: VectorProgram,
    grad: jax.Array,
    arrays: Sequence[jax.Array],
    operands: Sequence[jax.Array],
) -> list[jax.Array]:
    """The array for each store of an elementwise program that has no update."""
    return UPDATE_WHOLE(grad, *arrays, *operands, program=program)


def _reference(grad: jax.Array, *arrays: jax.Array, program: VectorProgram) -> list[jax.Array]:
    return run(program, grad, arrays[: program.num_tables], arrays[program.num_tables :])[0]


def _result_types(grad: Aval, *arrays: Aval, program: VectorProgram) -> list[Aval]:
    return [arrays[table].update(weak_type=False) for table, _ in program.stores]


UPDATE_WHOLE = Operation(
    "update_whole",
    reference=_reference,
    result_types=_result_types,
)
