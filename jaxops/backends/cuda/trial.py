"""The kernels that a process tries on its GPU, before it trusts any with a user's table."""

import jax
import numpy as np

from jaxops._types import Ids, Rows, Table
from jaxops.backends.cuda.launch import Kernel, Output, Task, launch
from jaxops.backends.cuda.update import update_tables
from jaxops.engine.run_rows import Rowwise
from jaxops.engine.vector_program import Extent, Instruction, Op, VectorProgram
from jaxops.rows.batch import Batch

_ADDING = Kernel("trial", "groups.cuh", "task.total[group] += task.terms[group];", {"kLanes": 1})
# Row-wise Adagrad, with the gradient as value 0, the table as 1, its slot as 2 and the rate as 3.
_ADAGRAD = VectorProgram(
    inputs=(Extent.FULL, Extent.FULL, Extent.PER_ROW, Extent.SCALAR),
    num_tables=2,
    instructions=(
        Instruction(Op.MUL, (0, 0)),
        Instruction(Op.ROW_SUM, (4,)),
        Instruction(Op.ADD, (2, 5)),
        Instruction(Op.SQRT, (6,)),
        Instruction(Op.DIV, (0, 7)),
        Instruction(Op.MUL, (8, 3)),
        Instruction(Op.SUB, (1, 9)),
    ),
    stores=((0, 10), (1, 6)),
    update=None,
)


def run(gpu: jax.Device) -> None:
    """Raises unless the GPU gives the bits that IEEE 754 asks for, which are the emulator's."""

    def check(name: str, fun: jax.stages.Wrapped, args: tuple, expected: tuple) -> None:
        actual = jax.device_get(fun(*jax.device_put(args, gpu)))
        if not all(map(np.array_equal, actual, expected)):
            raise RuntimeError(f"a small {name} gave a wrong result")

    # If XLA passed arrays in another order, the update would go out of bounds, and after that no
    # program could use the GPU. The addition cannot, since its arrays are of one size.
    terms = np.arange(512, dtype=np.int32)
    check("addition", jax.jit(addition), (terms, 3 * terms), (4 * terms,))

    # Row 0 is frequent enough to get block sums. The gradients are small integers, so their sums
    # are exact in any order.
    rng, rate = np.random.default_rng(0), np.float32(0.1)
    ids = np.maximum(rng.integers(-40, 40, 300, np.int32), 0)
    rows = rng.integers(-3, 4, (300, 16)).astype(np.float32)
    table, slot = rng.random((50, 16), np.float32), rng.random(50, np.float32)
    grad = np.zeros_like(table)
    np.add.at(grad, ids, rows)
    new_slot = slot + (grad * grad).sum(1)
    new_table = table - grad / np.sqrt(new_slot)[:, None] * rate
    check("update", jax.jit(update), (table, slot, ids, rows, rate), (new_table, new_slot))


def addition(terms: jax.Array, old: jax.Array) -> list[jax.Array]:
    total = Output(old)
    launch([Task(_ADDING, len(terms), {"terms": terms, "total": total})])
    return [total.value]


def update(table: Table, slot: Table, ids: Ids, rows: Rows, rate: jax.Array) -> list[Table]:
    batch = Batch(ids, rows)
    work = Rowwise(_ADAGRAD, batch, batch, [table, slot], [rate], len(table), shows_ids=False)
    return update_tables([work])[0].stores
