"""Vector programs: an optimizer's row-wise arithmetic, as a list of float32 instructions.

No optimizer is written in C++. Its arithmetic is handed to the kernel as data, and a small machine
there runs it on a few rows at a time. With the gradient as value 0, a table as 1 and a rate as 2:

    3 = MUL 0 2
    4 = SUB 1 3    and table 0 stores value 4

`run` below defines what a program means.
"""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxops._types import Ids, Rows, Shape
from jaxops.rows.indexing import gather
from jaxops.rows.round import round_for


class Op(enum.IntEnum):
    """The numbers are those of csrc/engine/program.h. Truth values are 0 and 1."""

    COPY = 0
    ADD = 1
    SUB = 2
    MUL = 3
    DIV = 4
    MAX = 5
    MIN = 6
    NEG = 7
    ABS = 8
    SIGN = 9
    SQRT = 10
    RSQRT = 11
    EQ = 12
    NE = 13
    LT = 14
    LE = 15
    NOT = 16
    IS_FINITE = 17
    SELECT = 18
    """Its second source where the first is 0, and else its third."""
    ROUND_BFLOAT16 = 19
    ROUND_FLOAT16 = 20
    ROW_SUM = 21
    """Its source must be the result of an instruction."""
    LOOK_UP = 23
    """The entry of its second source, a list, at its first. An index out of range is clipped."""


class Instruction(NamedTuple):
    op: Op
    sources: tuple[int, ...]


class VectorProgram(NamedTuple):
    """Values are numbered: the gradient, the tables, the operands, then each instruction's result.

    A table or an operand may have one value a row. An operand may be a scalar, or one row for all.
    One that is int32 can only be copied, or used to look up.
    """

    num_tables: int
    num_operands: int
    instructions: tuple[Instruction, ...]
    stores: tuple[tuple[int, int], ...]
    """Each table that changes, and the result of an instruction that it gets."""
    update: tuple[int, np.dtype] | None
    """The result to return for each row, and its dtype."""
    num_lists: int = 0
    """How many of the last operands are float32 lists for `LOOK_UP`, and have no rows."""
    rounds_last_store: bool = False
    """Whether that store's value is an update, to be added to its 16-bit table with stochastic
    rounding. The first operand is then the key."""

    @property
    def num_inputs(self) -> int:
        return 1 + self.num_tables + self.num_operands

    def with_spare_table(self) -> "VectorProgram":
        """The same program, with one more table after its own, which it does not use."""
        return self._with_room()._replace(num_tables=self.num_tables + 1)

    def adding_update_to(self, table: int) -> "VectorProgram":
        """The same program, with a last store that adds the update to this table."""
        assert self.update is not None
        return self._replace(
            instructions=(*self.instructions, Instruction(Op.ADD, (self.update[0], 1 + table))),
            stores=(*self.stores, (table, self.num_inputs + len(self.instructions))),
        )

    def rounding_update_into(self, table: int) -> "VectorProgram":
        """`adding_update_to`, with stochastic rounding, and with its key for a first operand."""
        moved = self._with_room()
        assert moved.update is not None
        return moved._replace(
            num_operands=self.num_operands + 1,
            stores=(*moved.stores, (table, moved.update[0])),
            rounds_last_store=True,
        )

    def _with_room(self) -> "VectorProgram":
        """With the values numbered as if there were one more input, right after the tables."""

        def moved(index: int) -> int:
            return index + (index > self.num_tables)

        return self._replace(
            instructions=tuple(
                Instruction(op, tuple(map(moved, x))) for op, x in self.instructions
            ),
            stores=tuple((table, moved(index)) for table, index in self.stores),
            update=self.update and (moved(self.update[0]), self.update[1]),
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
    Op.ROUND_BFLOAT16: lambda x: x.astype(jnp.bfloat16),
    Op.ROUND_FLOAT16: lambda x: x.astype(jnp.float16),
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
    """In plain JAX, the new rows for each of the program's stores, and its update.

    Each instruction's result goes through `passing`, with its number. Rounding needs the `ids`.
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
        if op is Op.ROW_SUM:
            args = [jnp.broadcast_to(args[0], grad.shape)]
        values.append(passing(len(values), wide(_MEANINGS[op](*args))))
    new = [result(index, rows[table].shape, rows[table].dtype) for table, index in program.stores]
    if program.rounds_last_store:
        assert ids is not None
        table, index = program.stores[-1]
        step = round_for(rows[table], ids, result(index, grad.shape, jnp.float32), operands[0])
        new[-1] = (wide(rows[table]) + step).astype(rows[table].dtype)
    return new, program.update and result(program.update[0], grad.shape, program.update[1])
