"""Vector programs: an optimizer's row-wise arithmetic, as a list of float32 instructions.

No optimizer is written in C++. Its arithmetic is handed to a back end as data. With the gradient as
value 0, a table as 1 and a learning rate as 2, SGD is:

    3 = MUL 0 2
    4 = SUB 1 3    and table 0 stores value 4

Each value also has an *extent*, which says along which axes it varies. Value 2 is a scalar here,
and the rest are full. A back end needs that to compute a row's own numbers only once for the row.

`run` below defines what a program means.
"""

import enum
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxops import _dtypes
from jaxops._types import Ids, Rows, Shape
from jaxops.rows.indexing import gather, zero_padding
from jaxops.rows.round import round_for


class Op(enum.Enum):
    """Truth values are 0 and 1."""

    COPY = enum.auto()
    ADD = enum.auto()
    SUB = enum.auto()
    MUL = enum.auto()
    DIV = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    NEG = enum.auto()
    ABS = enum.auto()
    SIGN = enum.auto()
    SQRT = enum.auto()
    RSQRT = enum.auto()
    EQ = enum.auto()
    NE = enum.auto()
    LT = enum.auto()
    LE = enum.auto()
    NOT = enum.auto()
    IS_FINITE = enum.auto()
    SELECT = enum.auto()
    """Its second source where the first is 0, and else its third."""
    ROUND_BFLOAT16 = enum.auto()
    ROUND_FLOAT16 = enum.auto()
    ROW_SUM = enum.auto()
    """Its source must be the result of an instruction."""
    LOOK_UP = enum.auto()
    """The entry of its second source, a list, at its first. An index out of range is clipped."""
    ROUND_AT_RANDOM = enum.auto()
    """Takes an update that an instruction gave, a 16-bit table, and three int32 inputs in a row: a
    key, and the row and the column at which the table begins, if it is a shard of a larger one. It
    changes the update so that its sum with the table is a 16-bit value, as `rows/round.py` says."""


class Extent(enum.Flag):
    """The axes along which a value varies. If rows have one value each, a table is `FULL`."""

    SCALAR = 0
    PER_ROW = 1
    """One number for each row."""
    PER_COLUMN = 2
    """One row, which all the rows share."""
    FULL = PER_ROW | PER_COLUMN
    LIST = 4
    """A float32 vector of any length, for `LOOK_UP`."""


def extent_of(shape: Shape, grad: Shape) -> Extent:
    """The extent of an input of this shape, given the gradient's shape. It is never `LIST`."""
    if math.prod(shape) == 1:
        return Extent.SCALAR
    rows = Extent.PER_ROW if shape[0] == grad[0] else Extent.SCALAR
    return rows | Extent.PER_COLUMN if math.prod(shape[1:]) == math.prod(grad[1:]) else rows


class Instruction(NamedTuple):
    op: Op
    sources: tuple[int, ...]


class VectorProgram(NamedTuple):
    """Values are numbered: the gradient, the tables, the operands, then each instruction's result.

    An input that is int32 can only be copied, looked up with, or used as a key.
    """

    inputs: tuple[Extent, ...]
    """The extents of the gradient, the tables and the operands."""
    num_tables: int
    instructions: tuple[Instruction, ...]
    stores: tuple[tuple[int, int], ...]
    """Each table that changes, and the result of an instruction that it gets."""
    update: tuple[int, np.dtype] | None
    """The result to return for each row, and its dtype."""
    total: int | None = None
    """A `ROW_SUM` to add up over the listed rows. A program that has one returns nothing else."""

    @property
    def num_inputs(self) -> int:
        return len(self.inputs)

    @property
    def operands(self) -> tuple[Extent, ...]:
        return self.inputs[1 + self.num_tables :]

    @property
    def reads_gradient(self) -> bool:
        return any(0 in sources for _, sources in self.instructions)

    @property
    def extents(self) -> list[Extent]:
        """The extent of every value, by its number."""
        extents = list(self.inputs)
        for op, sources in self.instructions:
            joined = functools.reduce(operator.or_, (extents[i] for i in sources)) & Extent.FULL
            extents.append(Extent.PER_ROW if op is Op.ROW_SUM else joined)
        return extents

    def summing_update(self) -> "VectorProgram":
        """The program that returns the sum of this one's update. This one must store nothing."""
        assert self.update is not None
        program, total = self._then(Op.ROW_SUM, self.update[0])
        return program._replace(update=None, total=total)

    def with_spare_table(self) -> "VectorProgram":
        """The same program, with one more table after its own, which it does not use."""
        return self._with_input(Extent.FULL)._replace(num_tables=self.num_tables + 1)

    def adding_update_to(self, table: int, *, at_random: bool) -> "VectorProgram":
        """The same program, with a last store that adds the update to this table.

        With `at_random` the sum is rounded stochastically, by three new first operands.
        """
        program, first = self, 1 + self.num_tables
        for _ in range(3 * at_random):
            program = program._with_input(Extent.SCALAR)
        assert program.update is not None
        step = program.update[0]
        if at_random:
            program, step = program._then(
                Op.ROUND_AT_RANDOM, step, 1 + table, *range(first, first + 3)
            )
        program, total = program._then(Op.ADD, step, 1 + table)
        return program._replace(stores=(*program.stores, (table, total)))

    def with_given(self, index: int) -> "VectorProgram":
        """The same program, but this value, which has one number a row, is a new first operand."""
        program = self._with_input(Extent.PER_ROW)
        instructions = list(program.instructions)
        instructions[index - self.num_inputs] = Instruction(Op.COPY, (1 + self.num_tables,))
        return program._replace(instructions=tuple(instructions))

    def _then(self, op: Op, *sources: int) -> tuple["VectorProgram", int]:
        """The program with one more instruction, and the number of its result."""
        longer = self._replace(instructions=(*self.instructions, Instruction(op, sources)))
        return longer, self.num_inputs + len(self.instructions)

    def _with_input(self, extent: Extent) -> "VectorProgram":
        """The program with one more input, right after the tables."""

        def moved(index: int) -> int:
            return index + (index > self.num_tables)

        return self._replace(
            inputs=(*self.inputs[: 1 + self.num_tables], extent, *self.operands),
            instructions=tuple(
                Instruction(op, tuple(map(moved, x))) for op, x in self.instructions
            ),
            stores=tuple((table, moved(index)) for table, index in self.stores),
            update=self.update and (moved(self.update[0]), self.update[1]),
            total=self.total and moved(self.total),
        )

    def is_replaced_by(self, table: int, source: int) -> bool:
        """Whether the table's old rows reach the other results only through the value `source`."""
        reached = {1 + table}
        for index, (_, sources) in enumerate(self.instructions, self.num_inputs):
            if index != source and not reached.isdisjoint(sources):
                reached.add(index)
        results = [index for _, index in self.stores] + [*(self.update or ())][:1]
        return reached.isdisjoint(results)


_MEANINGS: dict[Op, Callable[..., jax.Array]] = {
    Op.COPY: lambda x: x,
    Op.ADD: jnp.add,
    Op.SUB: jnp.subtract,
    Op.MUL: jnp.multiply,
    Op.DIV: jnp.divide,
    Op.MAX: jnp.maximum,
    Op.MIN: jnp.minimum,
    Op.NEG: jnp.negative,
    Op.ABS: jnp.abs,
    Op.SIGN: jnp.sign,
    Op.SQRT: jnp.sqrt,
    Op.RSQRT: lax.rsqrt,
    Op.EQ: jnp.equal,
    Op.NE: jnp.not_equal,
    Op.LT: jnp.less,
    Op.LE: jnp.less_equal,
    Op.NOT: lambda x: 1 - x,
    Op.IS_FINITE: jnp.isfinite,
    Op.SELECT: lambda which, x, y: jnp.where(which == 0, x, y),
    Op.ROUND_BFLOAT16: lambda x: _dtypes.cast(x, jnp.bfloat16),
    Op.ROUND_FLOAT16: lambda x: _dtypes.cast(x, jnp.float16),
    Op.ROW_SUM: lambda x: jnp.sum(x, range(1, x.ndim), keepdims=True),
    Op.LOOK_UP: lambda index, entries: gather(entries.ravel(), index.ravel()).reshape(index.shape),
}


def run(
    program: VectorProgram,
    grad: Rows,
    rows: Sequence[Rows],
    operands: Sequence[jax.Array],
    passing: Callable[[int, jax.Array], jax.Array] = lambda index, value: value,
    ids: Ids | None = None,
) -> tuple[list[Rows], Rows | None]:
    """In plain JAX, the new rows for each of the program's stores, and its update or its total.

    Each instruction's result goes through `passing`, with its number. `ROUND_AT_RANDOM` and a total
    need the `ids`.
    """

    def with_rank(x: jax.Array, rank: int) -> jax.Array:
        return x if x.ndim in (0, rank) else x.reshape(x.shape[0], *[1] * (rank - 1))

    def result(index: int, shape: Shape, dtype: DTypeLike) -> Rows:
        return jnp.broadcast_to(with_rank(values[index], len(shape)), shape).astype(dtype)

    def wide(x: jax.Array) -> jax.Array:
        return x if x.dtype == jnp.int32 else x.astype(jnp.float32)

    values = [wide(with_rank(x, grad.ndim)) for x in (grad, *rows, *operands)]
    for op, sources in program.instructions:
        args = [values[i] for i in sources]
        if op in (Op.ROW_SUM, Op.ROUND_AT_RANDOM):
            args[0] = jnp.broadcast_to(args[0], grad.shape)
        if op is Op.ROUND_AT_RANDOM:
            assert ids is not None
            value = round_for(rows[sources[1] - 1], ids + args[3], args[0], args[2], args[4])
        else:
            value = _MEANINGS[op](*args)
        values.append(passing(len(values), wide(value)))
    if program.total is not None:
        assert ids is not None
        return [], zero_padding(ids, values[program.total]).sum()
    new = [result(index, rows[table].shape, rows[table].dtype) for table, index in program.stores]
    return new, program.update and result(program.update[0], grad.shape, program.update[1])
