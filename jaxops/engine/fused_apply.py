"""Adding an update to its table in the same visit to each row that computes the update.

optax leaves that addition to `apply_updates`, which comes later, and which the user may give
another table, or a scaled update, or never call. So the engine only *offers* the sum, as one more
result. `sparse/hints/` takes the offer to `table + update`.

As it is traced, the operation is an update followed by an addition, for each of an optimizer's
tables. JAX's dead-code elimination then shows which results are used. If a sum is, its addition
joins the vector program, except on an accelerator with no kernel. If not, the addition is dropped,
as is an update that nothing reads. Where that pass does not reach, as in the body of a
`while_loop`, the two steps stay apart, and XLA drops an unused one.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxops._static import STATIC
from jaxops._types import PyTree, Table, Var
from jaxops.engine.run_rows import Rowwise, Written, run_on_rows
from jaxops.lowering.operation import (
    ACCELERATORS,
    ALL_PLATFORMS,
    Bound,
    Idle,
    Implementation,
    Needs,
    operation,
)
from jaxops.rows.add import add_rows
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD
from jaxops.rows.round import round_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Target:
    """A table to add an update to. The program must not store it."""

    table: Table
    key: jax.Array | None
    """With a key, the sum is rounded stochastically."""
    position: int = dataclasses.field(metadata=STATIC)
    """The table's position among the program's tables; one past the last if it is not there."""
    is_used: bool = dataclasses.field(default=False, metadata=STATIC)
    """Whether dead-code elimination has found that the sum is used."""
    has_update: bool = dataclasses.field(default=True, metadata=STATIC)
    """Whether the update is still a result."""


Part: TypeAlias = tuple[Rowwise, Target | None]
"""One table's share of the operation. A GPU gives all the parts one sort and one launch."""


def _result_types(parts: PyTree) -> list[Written]:
    return [
        _with_sum(
            run_on_rows.result_types(work), target, target and target.table.update(weak_type=False)
        )
        for work, target in parts
    ]


def _prune(call: Bound, used: set[Var]) -> Bound:
    parts, results = [], []
    for (work, target), written in zip(*call.args, call.results, strict=True):
        if used.isdisjoint(jax.tree.leaves(written)):
            continue
        if target and target.has_update and written.applied not in used:
            target, written = None, written._replace(applied=None)
        if (target or written.stores) and written.update not in used:
            written = written._replace(update=None)
        has_update = written.update is not None
        if target:
            target = dataclasses.replace(target, is_used=True, has_update=has_update)
        elif not has_update:
            work = work.replace(program=work.program._replace(update=None))
        parts.append((work.replace(shows_ids=written.ids in used), target))
        results.append(written)
    return Bound((parts,), results, {})


def _idle(results: PyTree, parts: PyTree) -> Idle:
    """With no ids, merged or not, each store is the table that it was."""
    fills, kept = dict[Var, int](), dict[Var, Var]()
    for (work, _), written in zip(parts, results, strict=True):
        fills |= {work.batch.ids: PAD, work.merged.ids: PAD}
        kept |= zip(written.stores, work.stores, strict=True)
    return Idle(fills, kept)


@operation("update_and_apply", _result_types, prune=_prune, idle=_idle)
def run_and_apply(parts: Sequence[Part]) -> list[Written]:
    """`run_on_rows` of each work, and for each that has a target, that table plus the update."""
    return [_then_add(run_on_rows(work), target) for work, target in parts]


def in_one_visit(
    run_all: Callable[[list[Rowwise]], list[Written]], parts: Sequence[Part]
) -> list[Written]:
    """`run_and_apply`, in which each addition that is known to be used joins its program."""
    works = [_with_addition(work, x) if x and x.is_used else work for work, x in parts]
    return [
        written._replace(stores=written.stores[:-1], applied=written.stores[-1])
        if target and target.is_used
        else _then_add(written, target)
        for written, (_, target) in zip(run_all(works), parts, strict=True)
    ]


def _with_addition(work: Rowwise, target: Target) -> Rowwise:
    """The work, with the table plus the update as its last store."""
    program, tables, key = work.program, work.tables, target.key
    if target.position == len(tables):
        program, tables = program.with_spare_table(), [*tables, target.table]
    program = program.adding_update_to(target.position, at_random=key is not None)
    return work.replace(
        program=program if target.has_update else program._replace(update=None),
        tables=tables,
        operands=work.operands if key is None else [key, *[jnp.int32(0)] * 2, *work.operands],
    )


def _then_add(written: Written, target: Target | None) -> Written:
    if not target or (update := written.update) is None:
        return written
    if target.key is not None:
        update = round_rows(target.table, written.ids, update.astype(jnp.float32), target.key)
    applied = add_rows(target.table, Batch(written.ids, update, is_merged=True))
    return _with_sum(written, target, applied)


def _with_sum(written: Written, target: Target | None, applied: Table) -> Written:
    is_dropped = target and not target.has_update
    return written._replace(update=None if is_dropped else written.update, applied=applied)


def _adds_plainly(parts: PyTree) -> bool:
    return all(x.key is None and x.table.dtype == jnp.float32 for _, x in parts if x)


_one_by_one = functools.partial(in_one_visit, lambda works: list(map(run_on_rows, works)))
run_and_apply.add(Implementation(ALL_PLATFORMS, _one_by_one, needs=Needs.WHOLE_ARRAYS))
# With no kernel, a scatter-add is quicker than a read and a write, as measured on an H100.
run_and_apply.add(Implementation(ACCELERATORS, run_and_apply.reference, _adds_plainly))
