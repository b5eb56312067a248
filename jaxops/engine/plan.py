"""Sharing a traced rule between a vector program and XLA, and writing the results of both."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._dtypes import KERNEL_FLOATS
from jaxops._types import Ids, PyTree, Rows, Table, Var
from jaxops.engine.fused_apply import run_and_apply
from jaxops.engine.fusion import Fusion, fuse
from jaxops.engine.rule import Change, Job, Touched
from jaxops.engine.run_rows import Rowwise, run_on_rows
from jaxops.engine.tracing import Traced
from jaxops.jaxpr.variables import is_of
from jaxops.lowering.after import after, computed_from
from jaxops.rows.batch import Batch
from jaxops.rows.write import write_rows
from jaxops.sharding import mesh
from jaxops.sharding.split import split_of


class Plan(NamedTuple):
    """How a job's change is shared between a vector program and XLA."""

    seen: Touched
    fusion: Fusion | None
    unfused: Change
    overwritten: Mapping[str, Var] = {}
    """On a mesh, the old rows of each array whose new rows ignore them, as `exact`'s stamps do."""

    @property
    def needs(self) -> list[Var]:
        return [*(self.fusion.operands if self.fusion else ()), *jax.tree.leaves(self.unfused)]


def make_plan(traced: Traced, seen: PyTree, change: PyTree) -> Plan:
    """`seen` is a job's `Touched` and `change` its `Change`, with variables in place of arrays."""
    rows = {name: var for name, var in change.rows.items() if var is not seen.rows[name]}
    if not traced.can_fuse:
        old = {
            x: seen.rows[x] for x, new in rows.items() if not _is_read(traced, seen.rows[x], new)
        }
        return Plan(seen, None, Change(rows, change.update), old)
    fusion = fuse(traced.graph, seen.grad, seen.rows, rows, change.update, has_rows=True)
    if fusion is None:
        return Plan(seen, None, Change(rows, change.update))
    rows = {name: var for name, var in rows.items() if name not in fusion.stored}
    return Plan(seen, fusion, Change(rows, None if fusion.program.update else change.update))


def _is_read(traced: Traced, old: Var, new: Var) -> bool:
    return any(old in eqn.invars for eqn in traced.graph.ancestors([new]))


def carry_out(
    job: Job, merged: Batch, plan: Plan, values: dict[Var, jax.Array]
) -> tuple[Ids, dict[str, Table], Rows | None, Table | None]:
    """The ids, the arrays that changed, the update, and its sum with the job's target.

    `values` has what XLA computed, which is all that the plan `needs`.
    """
    reads = [values[x] for x in jax.tree.leaves(plan.seen.rows) if x in values]
    ids = after(merged.ids, reads)
    tables, update, applied = {}, None, None
    if fusion := plan.fusion:
        # A kernel can merge the ids itself. So unless XLA's part of the rule reads the sums, the
        # kernel gets the gradient as it came, and XLA deletes the earlier merge.
        merged, row = merged.replace(ids=ids), job.with_rank(merged.values).shape[1:]
        is_read = plan.seen.grad in values
        work = Rowwise(
            fusion.program,
            merged if is_read else job.grad.replace(ids=after(job.grad.ids, reads)),
            merged,
            [job.tables[name] for name in fusion.tables],
            [job.without_rank(x) if x.shape[1:] == row else x for x in operands_of(fusion, values)],
            job.num_rows,
            len(job.id_shape),
        )
        if fusion.program.update and _may_be_applied(job, fusion.stored):
            written, applied = run_and_apply(work, job.target, job.rounding_key)
        else:
            written = run_on_rows(work)
        ids, update = written.ids, written.update
        tables = dict(zip(fusion.stored, written.stores, strict=True))
    unfused = jax.tree.map(lambda var: job.without_rank(values[var]), plan.unfused)
    for name, old in plan.overwritten.items():
        if split_of(ids) and old in values and is_of(old, jnp.number, jnp.bool_):
            unfused.rows[name] = computed_from(job.without_rank(values[old]), unfused.rows[name])
    tables |= {name: write_rows(job.tables[name], ids, x) for name, x in unfused.rows.items()}
    return ids, tables, update if unfused.update is None else unfused.update, applied


def _may_be_applied(job: Job, stored: list[str]) -> bool:
    """Whether the job's target is a table that a vector program could add the update to."""
    if not isinstance(job.target, jax.core.Tracer):
        return False
    own = jax.typeof(job.target)
    shape = (*job.id_shape, *job.grad.values.shape[1:])
    return (
        isinstance(own, jax.core.ShapedArray)
        and (own.shape, own.memory_space) == (shape, jax.memory.Space.Device)
        and own.dtype in KERNEL_FLOATS
        and own.size > 0
        and not mesh.is_on_mesh(job.target)
        and all(job.tables[name] is not job.target for name in stored)
    )


def operands_of(fusion: Fusion, values: dict[Var, jax.Array]) -> list[jax.Array]:
    arrays = (jnp.asarray(values[var], var.aval.dtype) for var in fusion.operands)
    return [x.astype(jnp.float32) if x.dtype == bool else x for x in arrays]
