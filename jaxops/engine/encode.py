"""Writing a vector program as the integers that csrc/program.h reads.

This is the back end of a tiny compiler. It first decides which values have one number a row, so
that those are computed once a row, and then gives the values registers.
"""

import enum
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxops._types import Aval
from jaxops.engine.vector_program import Op, VectorProgram

_NO_REGISTER = -1
_PER_ROW_FLAG = 32
_SPREAD = 22
"""An operation of the machine alone, which repeats one value a row along each row."""
_CHANGE_LAYOUT = (Op.ROW_SUM, _SPREAD)


class _Extent(enum.IntEnum):
    UNIFORM = 0
    PER_ROW = 1
    PER_VALUE = 2


class _MachineOp(NamedTuple):
    op: int
    sources: tuple[int, ...]
    is_per_row: bool


def encode(program: VectorProgram, inputs: Sequence[Aval]) -> list[int]:
    """`inputs` are the types of the gradient, the tables and the operands.

    The machine holds each result for the next instruction to start from, so a value gets a register
    only if something else uses it. The register is used again once the value is dead.
    """
    first = program.num_inputs
    steps, outputs = _lay_out(program, inputs)
    # An instruction whose first source is the previous result takes it straight from the machine.
    for at, (before, step) in enumerate(itertools.pairwise(steps)):
        sources = step.sources
        if step.op in (Op.ADD, Op.MUL) and sources[1] == first + at:
            sources = sources[::-1]
        is_alike = before.is_per_row == step.is_per_row
        if sources[0] == first + at and is_alike and not {before.op, step.op} & {*_CHANGE_LAYOUT}:
            steps[at + 1] = step._replace(sources=(_NO_REGISTER, *sources[1:]))
    last_use = {i: at for at, step in enumerate(steps) for i in step.sources}
    last_use |= {index: len(steps) for _, index in outputs}

    registers = {i: i for i in (_NO_REGISTER, *range(first))}
    num_registers = first
    free: list[int] = []
    code: list[int] = []
    for at, (op, sources, is_per_row) in enumerate(steps):
        result = _NO_REGISTER
        if first + at in last_use or op in _CHANGE_LAYOUT:
            if not free:
                free.append(num_registers)
                num_registers += 1
            result = registers[first + at] = free.pop()
        code += [op + _PER_ROW_FLAG * is_per_row, result]
        code += [registers[i] for i in (*sources, 0, 0)[:3]]
        free += [registers[i] for i in sorted({*sources}) if i >= first and last_use[i] == at]
    code += [x for table, index in outputs for x in (table, registers[index])]
    return [program.num_tables, num_registers, len(steps), *code]


def _lay_out(
    program: VectorProgram, inputs: Sequence[Aval]
) -> tuple[list[_MachineOp], list[tuple[int, int]]]:
    """The steps and outputs, with arithmetic on one value a row done once for each row."""
    widths = [math.prod(x.shape[1:]) for x in inputs]
    extents = [_Extent.PER_ROW if x < widths[0] else _Extent.PER_VALUE for x in widths]
    for i in range(1 + program.num_tables, program.num_inputs):
        if math.prod(inputs[i].shape) == 1:
            extents[i] = _Extent.UNIFORM
    steps: list[_MachineOp] = []
    numbers, spread = list(range(program.num_inputs)), dict[int, int]()

    def emit(step: _MachineOp, extent: _Extent) -> int:
        steps.append(step)
        extents.append(extent)
        return len(extents) - 1

    def per_value(i: int) -> int:
        if extents[i] == _Extent.PER_ROW and i not in spread:
            spread[i] = emit(_MachineOp(_SPREAD, (i,), False), _Extent.PER_VALUE)
        return spread.get(i, i)

    for op, named in program.instructions:
        sources = tuple(numbers[i] for i in named)
        extent = _Extent.PER_VALUE if op is Op.ROW_SUM else max(extents[i] for i in sources)
        if extent == _Extent.PER_VALUE:
            sources = tuple(map(per_value, sources))
        step = _MachineOp(op, sources, extent == _Extent.PER_ROW)
        numbers.append(emit(step, _Extent.PER_ROW if op is Op.ROW_SUM else extent))
    outputs = [
        (table, numbers[i] if extents[1 + table] == _Extent.PER_ROW else per_value(numbers[i]))
        for table, i in program.stores
    ]
    if program.update:
        outputs.append((-1, per_value(numbers[program.update[0]])))
    return steps, outputs
