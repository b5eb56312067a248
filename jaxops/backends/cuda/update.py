"""Running vector programs on the rows of several tables, with as few launches as one takes."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _dtypes
from jaxops.backends.cuda.generate import generate, packed_inputs
from jaxops.backends.cuda.launch import Argument, Kernel, Offset, Output, Task, launch
from jaxops.backends.cuda.runs import Runs, to_runs
from jaxops.backends.cuda.tuning import TUNING, row_layout
from jaxops.engine.run_rows import Rowwise, Written
from jaxops.engine.vector_program import Extent, Op


def update_tables(works: Sequence[Rowwise]) -> list[Written]:
    """If the order of the rows shows, only the merged batch has that order, so it is used."""
    works = [
        x.replace(batch=x.merged) if x.keeps_order and not x.batch.is_merged else x for x in works
    ]
    all_runs = to_runs([x.batch for x in works], [x.num_rows for x in works])
    return run_programs(works, all_runs)


def run_programs(works: Sequence[Rowwise], all_runs: Sequence[Runs]) -> list[Written]:
    """An update lists its rows at the starts of the runs, and has zeros everywhere else."""
    outputs = list(map(_outputs, works))
    threads = sum(len(x.batch.ids) * _layout(x)["kLanes"] for x in works)
    task = functools.partial(_task, 1 if threads <= TUNING.few_threads else TUNING.chunk)
    launch(list(map(task, works, all_runs, _packed_operands(works), outputs)))

    def written(work: Rowwise, own: dict[str, Output]) -> Written:
        update = own.pop("update").value if "update" in own else None
        if update is not None and work.program.total is not None:
            update = update.sum()
        return Written(work.batch.ids, [x.value for x in own.values()], update)

    return list(map(written, works, outputs))


def _outputs(work: Rowwise) -> dict[str, Output]:
    program, (count,), row = work.program, work.batch.ids.shape, work.batch.values.shape[1:]
    outputs = {f"array{1 + table}": Output(work.tables[table]) for table, _ in program.stores}
    if program.update:
        outputs["update"] = Output.new((count, *row), program.update[1])
    if program.total is not None:
        outputs["update"] = Output.new((count,), jnp.float32)
    return outputs


def _layout(work: Rowwise) -> dict[str, int]:
    # A sum along a row that fits one tile needs no second loop, so it is worth more registers.
    has_row_sum = any(op is Op.ROW_SUM for op, _ in work.program.instructions)
    return row_layout(math.prod(work.batch.values.shape[1:]), stretch=2 if has_row_sum else 1)


def _task(
    chunk: int, work: Rowwise, runs: Runs, packed: dict[str, Argument], outputs: dict[str, Output]
) -> Task:
    program, layout = work.program, _layout(work)
    body = generate(work, is_one_tile=layout["kWidth"] <= layout["kLanes"] * layout["kOwn"])
    constants = layout | runs.constants | {"kChunk": chunk}
    kernel = Kernel("update", "instructions.cuh", body, constants)

    inputs = enumerate(list[Argument]([*(Offset(x, 0) for x in work.tables), *work.operands]), 1)
    in_packs = {i for x in (Extent.SCALAR, Extent.LIST) for i in packed_inputs(work, x)}
    arrays: dict[str, Argument] = {f"array{i}": x for i, x in inputs if i not in in_packs}
    # A catch-up has no gradient, and XLA need not make the zeros that stand for one.
    terms = runs.terms if program.reads_gradient else {}
    args = {**runs.id_args, "rows": runs.rows, **terms, **packed, **arrays, **outputs}
    return Task(kernel, math.ceil(runs.length / chunk), args)


def _packed_operands(works: Sequence[Rowwise]) -> list[dict[str, Argument]]:
    """Each program's scalars and lists, as parts of one array of bits.

    XLA computes that array in one launch, where it would take one for each operand of a kernel.
    """
    parts, starts, lengths = list[jax.Array](), [0], []
    for scalars, lists in map(_operand_bits, works):
        parts += *scalars, lists.ravel()
        starts += starts[-1] + len(scalars), starts[-1] + len(scalars) + lists.size
        lengths.append(len(lists))
    if starts[-1] == 0:
        return [{} for _ in works]
    bits = jnp.concatenate(parts)
    return [
        {"scalars": Offset(bits, first), "lists": Offset(bits, second), "list_length": length}
        for first, second, length in zip(starts[:-1:2], starts[1::2], lengths, strict=True)
    ]


def _operand_bits(work: Rowwise) -> tuple[list[jax.Array], jax.Array]:
    """The scalars, and a matrix with a column for each list."""

    def bits(extent: Extent) -> list[jax.Array]:
        arrays = (work.operands[i - 1 - len(work.tables)] for i in packed_inputs(work, extent))
        return [lax.bitcast_convert_type(_dtypes.widen(x).ravel(), jnp.int32) for x in arrays]

    lists = bits(Extent.LIST)
    # An index is clipped to its list, so repeating a short list's last entry changes nothing.
    length = max(map(len, lists), default=0)
    columns = [jnp.pad(x, (0, length - len(x)), "edge") for x in lists]
    return bits(Extent.SCALAR), jnp.stack(columns, 1) if lists else jnp.zeros(0, jnp.int32)
