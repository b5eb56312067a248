"""Writing a vector program as the integers that csrc/engine/program.h reads.

This is the back end of a tiny compiler. It first decides which values have one number a row, so
that those are computed once a row. It then joins each instruction to the one before where it can,
and gives registers to the values that are left.
"""

import collections
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxops._types import Aval
from jaxops.engine.vector_program import Instruction, Op, VectorProgram

_NO_REGISTER = -1
_PER_ROW_FLAG = 32
# These operations are the machine's alone. The first repeats one value a row along each row.
_SPREAD = 22
# The others do so with their last source, if a row's width is a multiple of _ROW_UNIT.
_BY_ROW = {Op.ADD: 24, Op.MUL: 25}
_MUL_THEN_ADD_BY_ROW = 26
_ROW_UNIT = 16
# This one takes an update, its 16-bit table and a key.
_ROUND_AT_RANDOM = 27
_STAND_ALONE = {Op.ROW_SUM, _SPREAD, Op.LOOK_UP, _ROUND_AT_RANDOM}
"""These run by themselves on a whole block, from a register to a register."""


class _Extent(enum.IntEnum):
    UNIFORM = 0
    PER_ROW = 1
    PER_VALUE = 2


class _MachineOp(NamedTuple):
    op: int
    sources: tuple[int, ...]
    is_per_row: bool
    result: int


def encode(program: VectorProgram, inputs: Sequence[Aval]) -> list[int]:
    """`inputs` are the types of the gradient, the tables and the operands.

    The machine holds each result for the next instruction to start from, so a value gets a register
    only if something else uses it. The register is used again once the value is dead.
    """
    first = program.num_inputs
    steps, outputs = _lay_out(program, inputs)
    steps = _chained(steps, [index for _, index in outputs])
    last_use = {i: at for at, step in enumerate(steps) for i in step.sources}
    last_use |= {index: len(steps) for _, index in outputs}
    # Each chunk reads a value by row from the start of its register, so none may overwrite that.
    by_row = {*_BY_ROW.values(), _MUL_THEN_ADD_BY_ROW}
    last_use |= {step.sources[-1]: len(steps) for step in steps if step.op in by_row}

    registers = {i: i for i in (_NO_REGISTER, *range(first))}
    num_registers = first
    free: list[int] = []
    code: list[int] = []
    for at, (op, sources, is_per_row, value) in enumerate(steps):
        result = _NO_REGISTER
        if value in last_use or op in _STAND_ALONE:
            if not free:
                free.append(num_registers)
                num_registers += 1
            result = registers[value] = free.pop()
        code += [op + _PER_ROW_FLAG * is_per_row, result]
        code += [registers[i] for i in (*sources, 0, 0)[:3]]
        free += [registers[i] for i in sorted({*sources}) if i >= first and last_use[i] == at]
    code += [x for table, index in outputs for x in (table, registers[index])]
    return [program.num_tables, num_registers, len(steps), *code]


def _chained(steps: list[_MachineOp], outputs: list[int]) -> list[_MachineOp]:
    """An instruction whose first source is the previous result takes it from the machine."""
    uses = collections.Counter([*outputs, *(i for step in steps for i in step.sources)])
    chained = steps[:1]
    for step in steps[1:]:
        before, sources = chained[-1], step.sources
        if step.op in (Op.ADD, Op.MUL) and sources[1] == before.result:
            sources = sources[::-1]
        is_alike = before.is_per_row == step.is_per_row and not {before.op, step.op} & _STAND_ALONE
        if not (is_alike and sources[0] == before.result):
            chained.append(step)
        elif (before.op, step.op, uses[before.result]) == (Op.MUL, _BY_ROW[Op.ADD], 1):
            # This pair is a step of Horner's rule, for a polynomial that differs from row to row.
            chained[-1] = step._replace(
                op=_MUL_THEN_ADD_BY_ROW, sources=(*before.sources, sources[1])
            )
        else:
            chained.append(step._replace(sources=(_NO_REGISTER, *sources[1:])))
    return chained


def _per_row_first(
    program: VectorProgram, extents: Sequence[_Extent]
) -> list[tuple[int, Instruction]]:
    """The numbered instructions, led by those that need only inputs with one value a row.

    The others can then run in one pass over each chunk.
    """
    is_late = [x == _Extent.PER_VALUE for x in extents]
    for op, sources in program.instructions:
        is_late.append(op is Op.ROW_SUM or any(is_late[i] for i in sources))
    return sorted(enumerate(program.instructions, program.num_inputs), key=lambda x: is_late[x[0]])


def _lay_out(
    program: VectorProgram, inputs: Sequence[Aval]
) -> tuple[list[_MachineOp], list[tuple[int, int]]]:
    """The steps and outputs, with arithmetic on one value a row done once for each row."""
    widths = [math.prod(x.shape[1:]) for x in inputs]
    extents = [_Extent.PER_ROW if x < widths[0] else _Extent.PER_VALUE for x in widths]
    for i in range(1 + program.num_tables, program.num_inputs):
        if math.prod(inputs[i].shape) == 1 or i >= program.num_inputs - program.num_lists:
            extents[i] = _Extent.UNIFORM
    steps: list[_MachineOp] = []
    numbers, spread = {i: i for i in range(program.num_inputs)}, dict[int, int]()

    def emit(op: int, sources: Sequence[int], extent: _Extent) -> int:
        is_per_row = extent == _Extent.PER_ROW and op is not Op.ROW_SUM
        steps.append(_MachineOp(op, tuple(sources), is_per_row, len(extents)))
        extents.append(extent)
        return len(extents) - 1

    def per_value(i: int) -> int:
        if extents[i] == _Extent.PER_ROW and i not in spread:
            spread[i] = emit(_SPREAD, [i], _Extent.PER_VALUE)
        return spread.get(i, i)

    def translate(op: Op, sources: list[int]) -> int:
        if op is Op.ROW_SUM:
            return emit(op, [per_value(sources[0])], _Extent.PER_ROW)
        own = [extents[i] for i in sources]
        if max(own) < _Extent.PER_VALUE:
            return emit(op, sources, max(own))
        if op in _BY_ROW and _Extent.PER_ROW in own and widths[0] % _ROW_UNIT == 0:
            return emit(_BY_ROW[op], sorted(sources, key=lambda i: -extents[i]), max(own))
        return emit(op, list(map(per_value, sources)), max(own))

    for index, (op, named) in _per_row_first(program, extents):
        numbers[index] = translate(op, [numbers[i] for i in named])
    outputs = [
        (table, numbers[i] if extents[1 + table] == _Extent.PER_ROW else per_value(numbers[i]))
        for table, i in program.stores
    ]
    if program.rounds_last_store:
        table, update = outputs[-1]
        sources = update, 1 + table, 1 + program.num_tables
        rounded = emit(_ROUND_AT_RANDOM, sources, _Extent.PER_VALUE)
        outputs[-1] = table, emit(Op.ADD, [rounded, 1 + table], _Extent.PER_VALUE)
    if program.update:
        outputs.append((-1, per_value(numbers[program.update[0]])))
    return steps, outputs
