"""Translating a vector program into the integers that csrc/engine/program.h reads.

The machine that runs them has registers that hold either a number for each row of a block, or one
for each value. So a value with one number a row is broadcast where it meets a full one. Then each
instruction is joined to the one before where it can be, and the values that are left get registers.
"""

import collections
import enum
from collections.abc import Sequence
from typing import NamedTuple

from jaxops.engine.vector_program import Extent, Instruction, Op, VectorProgram

_Code = enum.IntEnum(
    "_Code",
    """
    COPY ADD SUB MUL DIV MAX MIN NEG ABS SIGN SQRT RSQRT EQ NE LT LE NOT IS_FINITE SELECT
    ROUND_BFLOAT16 ROUND_FLOAT16 ROW_SUM BROADCAST LOOK_UP ADD_BY_ROW MUL_BY_ROW MUL_THEN_ADD_BY_ROW
    ROUND_AT_RANDOM
    """,
    start=0,
)
"""The machine's operations, in the order of program.h. It has each `Op`, and four of its own."""

_NO_REGISTER = -1
# These stand in for the number of a table, in an output that goes to none.
_UPDATE, _TOTAL = -1, -2
_PER_ROW_FLAG = 32
# These broadcast their last source as they go, if a row's width is a multiple of _ROW_UNIT.
_BY_ROW = {Op.ADD: _Code.ADD_BY_ROW, Op.MUL: _Code.MUL_BY_ROW}
_ROW_UNIT = 16
_STAND_ALONE = {_Code.ROW_SUM, _Code.BROADCAST, _Code.LOOK_UP, _Code.ROUND_AT_RANDOM}
"""These run by themselves on a whole block, from a register to a register."""


class _MachineOp(NamedTuple):
    op: _Code
    sources: tuple[int, ...]
    is_per_row: bool
    result: int


def encode(program: VectorProgram, width: int) -> list[int]:
    """`width` is the number of values in a row.

    The machine holds each result for the next instruction to start from, so a value gets a register
    only if something else uses it. The register is used again once the value is dead.
    """
    first = program.num_inputs
    steps, outputs = _translated(program, width)
    steps = _chained(steps, [index for _, index in outputs])
    last_use = {i: at for at, step in enumerate(steps) for i in step.sources}
    last_use |= {index: len(steps) for _, index in outputs}
    # Every chunk reads a by-row source from the start of its register, so that is never reused.
    by_row = {*_BY_ROW.values(), _Code.MUL_THEN_ADD_BY_ROW}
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
        if step.op in (_Code.ADD, _Code.MUL) and sources[1] == before.result:
            sources = sources[::-1]
        is_alike = before.is_per_row == step.is_per_row and not {before.op, step.op} & _STAND_ALONE
        if not (is_alike and sources[0] == before.result):
            chained.append(step)
        elif (before.op, step.op, uses[before.result]) == (_Code.MUL, _Code.ADD_BY_ROW, 1):
            # This pair is a step of Horner's rule, for a polynomial that differs from row to row.
            chained[-1] = step._replace(
                op=_Code.MUL_THEN_ADD_BY_ROW, sources=(*before.sources, sources[1])
            )
        else:
            chained.append(step._replace(sources=(_NO_REGISTER, *sources[1:])))
    return chained


def _per_row_first(program: VectorProgram) -> list[tuple[int, Instruction]]:
    """The numbered instructions, led by those that need no input with columns.

    The others can then run in one pass over each chunk.
    """
    is_late = [Extent.PER_COLUMN in x for x in program.inputs]
    for op, sources in program.instructions:
        is_late.append(op is Op.ROW_SUM or any(is_late[i] for i in sources))
    return sorted(enumerate(program.instructions, program.num_inputs), key=lambda x: is_late[x[0]])


def _translated(
    program: VectorProgram, width: int
) -> tuple[list[_MachineOp], list[tuple[int, int]]]:
    """The steps, and for each output its table and its value."""
    extents, steps = program.extents, list[_MachineOp]()
    broadcasts: dict[int, int] = {}

    def with_columns(i: int) -> int:
        """The value, or for one with a number for each row, a new value that is its broadcast."""
        if extents[i] == Extent.PER_ROW and i not in broadcasts:
            broadcasts[i] = len(extents) + len(broadcasts)
            steps.append(_MachineOp(_Code.BROADCAST, (i,), False, broadcasts[i]))
        return broadcasts.get(i, i)

    def translate(op: Op, sources: Sequence[int], result: int) -> _MachineOp:
        code, is_per_row = _Code[op.name], extents[result] == Extent.PER_ROW
        if op is not Op.ROW_SUM and Extent.PER_COLUMN not in extents[result]:
            return _MachineOp(code, tuple(sources), is_per_row, result)
        by_row = [i for i in sources if extents[i] == Extent.PER_ROW]
        if op in _BY_ROW and by_row and width % _ROW_UNIT == 0:
            others = (i for i in sources if i not in by_row)
            return _MachineOp(_BY_ROW[op], (*others, *by_row), False, result)
        return _MachineOp(code, tuple(map(with_columns, sources)), False, result)

    for result, (op, sources) in _per_row_first(program):
        steps.append(translate(op, sources, result))
    outputs = [
        (table, i if extents[1 + table] == Extent.PER_ROW else with_columns(i))
        for table, i in program.stores
    ]
    if program.update:
        outputs.append((_UPDATE, with_columns(program.update[0])))
    if program.total is not None:
        outputs.append((_TOTAL, program.total))
    return steps, outputs
