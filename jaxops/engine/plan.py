"""Sharing a traced rule between a vector program and XLA, and writing the results of both."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._dtypes import KERNEL_FLOATS
from jaxops._types import Ids, PyTree, Var
from jaxops.engine.fused_apply import Target, run_and_apply
from jaxops.engine.fusion import Fusion, fuse
from jaxops.engine.rule import Change, Job, Touched, Updated
from jaxops.engine.run_rows import Rowwise
from jaxops.engine.tracing import Traced, Values
from jaxops.engine.vector_program import Extent
from jaxops.lowering.after import after
from jaxops.rows.batch import Batch
from jaxops.rows.write import write_rows
from jaxops.sharding import mesh


class Plan(NamedTuple):
    """How a job's change is shared between a vector program and XLA."""

    seen: Touched
    fusion: Fusion | None
    unfused: Change
    totals: Sequence[Var] = ()
    """The results of first passes that read the job's arrays, and so must precede its writes."""

    @property
    def needs(self) -> list[Var]:
        return [*(self.fusion.operands if self.fusion else ()), *jax.tree.leaves(self.unfused)]


def make_plan(traced: Traced, seen: PyTree, change: PyTree) -> Plan:
    """`seen` is a job's `Touched` and `change` its `Change`, with variables in place of arrays."""
    rows = {name: var for name, var in change.rows.items() if var is not seen.rows[name]}
    fusion = fuse(traced.graph, seen.grad, seen.rows, rows, change.update, has_rows=True)
    if fusion is None:
        return Plan(seen, None, Change(rows, change.update))
    rows = {name: var for name, var in rows.items() if name not in fusion.stored}
    return Plan(seen, fusion, Change(rows, None if fusion.program.update else change.update))


def carry_out(
    jobs: Sequence[Job], merged: Sequence[Batch], plans: Sequence[Plan], values: Values
) -> list[Updated]:
    """`values` has what has been computed so far, which is all that each plan `needs`."""
    late_ids, parts = [], []
    for job, batch, plan in zip(jobs, merged, plans, strict=True):
        reads = [values[x] for x in (*plan.seen.rows.values(), *plan.totals) if x in values]
        late_ids.append(after(batch.ids, reads))
        if fusion := plan.fusion:
            # A kernel can merge the ids itself. So unless XLA's part of the rule reads the sums,
            # the kernel gets the gradient as it came, and XLA deletes the earlier merge.
            batch, is_read = batch.replace(ids=late_ids[-1]), plan.seen.grad in values
            grad = batch if is_read else job.grad.replace(ids=after(job.grad.ids, reads))
            work = work_for(job._replace(grad=grad), batch, fusion, values)
            parts.append((work, _target(job, fusion)))
    results = iter(run_and_apply(parts))

    def finish(job: Job, plan: Plan, ids: Ids) -> Updated:
        tables, update, applied = {}, None, None
        if plan.fusion:
            ids, stores, update, applied = next(results)
            tables = dict(zip(plan.fusion.stored, stores, strict=True))
        new = jax.tree.map(lambda var: job.without_rank(values[var]), plan.unfused)
        tables |= {name: write_rows(job.tables[name], ids, x) for name, x in new.rows.items()}
        update = update if new.update is None else new.update
        batch = None if update is None else Batch(ids, update, is_merged=job.num_rows is not None)
        return Updated(job.tables | tables, batch, applied)

    return list(map(finish, jobs, plans, late_ids))


def work_for(job: Job, merged: Batch, fusion: Fusion, values: Values) -> Rowwise:
    """The fusion's program with its arrays, given the `values` of its operands."""
    row = job.with_rank(merged.values).shape[1:]
    return Rowwise(
        fusion.program,
        job.grad.from_source(),
        merged,
        [job.tables[name] for name in fusion.tables],
        [job.without_rank(x) if x.shape[1:] == row else x for x in operands_of(fusion, values)],
        job.num_rows,
        len(job.id_shape),
    )


def _target(job: Job, fusion: Fusion) -> Target | None:
    """The job's target, if it is a table that the vector program could add its update to."""
    if not (fusion.program.update and isinstance(table := job.target, jax.core.Tracer)):
        return None
    own, shape = jax.typeof(table), (*job.id_shape, *job.grad.values.shape[1:])
    may_be_applied = (
        isinstance(own, jax.core.ShapedArray)
        and (own.shape, own.memory_space) == (shape, jax.memory.Space.Device)
        and own.dtype in KERNEL_FLOATS
        and own.size > 0
        and all(job.tables[name] is not table for name in fusion.stored)
    )
    position = [*(job.tables[name] is table for name in fusion.tables), True].index(True)
    return Target(table, job.rounding_key, position) if may_be_applied else None


def operands_of(fusion: Fusion, values: Values) -> list[jax.Array]:
    def operand(var: Var, extent: Extent) -> jax.Array:
        x = jnp.asarray(values[var], jnp.float32 if var.aval.dtype == bool else var.aval.dtype)
        # On an Explicit mesh, JAX types the operand of a gather as if the mesh were Auto.
        return mesh.retype(x) if extent is Extent.LIST else x

    return list(map(operand, fusion.operands, fusion.program.operands))
