"""The engine behind every optimizer: merge the ids, read their rows, run a rule, write the rows.

The rule is traced, and its row-wise end becomes a vector program that does all four in one step.
XLA computes the rest, and rows are merged and read on their own only if that needs them.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops import _checks, _compat
from jaxops._types import Ids, Leaf, PartialShape, PyTree, Rows, Table, Var
from jaxops.engine.fused_apply import Applied, run_and_offer
from jaxops.engine.fusion import Fusion, fuse
from jaxops.engine.run_rows import Rowwise, run_on_rows
from jaxops.engine.run_whole import run_on_whole
from jaxops.jaxpr.graph import Graph, graph_of, open_jit
from jaxops.lowering.after import after
from jaxops.lowering.operation import holds_floats
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD
from jaxops.rows.merge import coalesce_all
from jaxops.rows.read import read_rows
from jaxops.rows.stacks import count_rows
from jaxops.rows.write import write_rows
from jaxops.sharding import mesh
from jaxops.sharding.split import Split, shared_split

# A shorter batch is padded to this. JAX broadcasts an axis of size 1 without an operation, so a
# rule would trace differently for one row than for many.
_MIN_LENGTH = 2


class Job(NamedTuple):
    """One table's gradient, and the arrays that have a row for each row of that table."""

    grad: Batch
    id_shape: PartialShape
    """The sizes of the axes that make up a row's id."""
    tables: dict[str, Table]
    param: Leaf = None
    """What the update will most likely be added to. It may be anything, and is only a hint."""

    @property
    def num_rows(self) -> int | None:
        return count_rows(self.id_shape, len(self.id_shape))

    def with_rank(self, rows: Rows) -> Rows:
        """The rows with an axis of size 1 for each row axis but the first."""
        return lax.expand_dims(rows, range(1, len(self.id_shape)))

    def without_rank(self, rows: Rows) -> Rows:
        return lax.squeeze(rows, range(1, len(self.id_shape))) if self.id_shape[1:] else rows


class Touched(NamedTuple):
    """What a rule sees of a job. Some rows are only padding.

    Rows have the rank of their table, so that a rule that goes by rank treats both alike.
    """

    grad: Rows
    """The sum for each distinct id, at least float32."""
    rows: dict[str, Rows]
    is_real: jax.Array


class Change(NamedTuple):
    """What a rule makes of a job: new rows for some of its arrays, and perhaps an update."""

    rows: dict[str, Rows]
    update: Rows | None = None


class Updated(NamedTuple):
    """The job's arrays, and its update, which is merged and has the gradient's length."""

    tables: dict[str, Table]
    update: Batch | None
    applied: Applied | None = None


Rule = Callable[[list[Touched]], tuple[list[Change], PyTree]]
"""Also returns anything else that it computes. Padding must not reach that, or the real rows."""
ByRow = Callable[[Rows, dict[str, Rows]], Change]
"""A rule for one job's gradient and arrays, which treats each row on its own."""


def update_rows(rule: Rule, jobs: Sequence[Job]) -> tuple[list[Updated], PyTree]:
    """Runs the rule on the listed rows, each listed once. Passes the rule's second result on."""
    for table in (x for job in jobs for x in job.tables.values()):
        _checks.on_device("a table, or a slot of its optimizer,", table)
    lengths, jobs = [job.grad.ids.shape[0] for job in jobs], list(map(_lengthened, jobs))
    splits = [shared_split(x.grad.ids, x.tables.values(), len(x.id_shape)) for x in jobs]
    try:
        merged, traced = _merge_and_trace(rule, jobs, splits)
    except Exception as error:
        # An optimizer may be written so that JAX cannot type it for split rows, as with a vdot.
        if not (any(splits) and _compat.is_typing_error(error)):
            raise
        merged, traced = _merge_and_trace(rule, jobs, [None] * len(jobs))
        warnings.warn(
            f"this optimizer cannot run on sharded rows, so every device gets them all: {error}",
            stacklevel=1,
        )
    changes, rest = traced.result
    plans = [_plan(traced, *pair) for pair in zip(traced.argument, changes, strict=True)]
    values = traced.compute([*jax.tree.leaves(rest), *(x for plan in plans for x in plan.needs)])

    def finish(job: Job, merged: Batch, plan: _Plan, length: int) -> Updated:
        ids, tables, update, applied = _write(job, merged, plan, values)
        if update is None:
            return Updated(job.tables | tables, None)
        batch = Batch(_cut(ids, length), _cut(update, length), is_merged=job.num_rows is not None)
        return Updated(job.tables | tables, batch, applied)

    return list(map(finish, jobs, merged, plans, lengths)), jax.tree.map(values.get, rest)


def update_tables(rules: Sequence[ByRow], jobs: Sequence[Job]) -> list[Updated]:
    """`update_rows`, with a rule for each job."""

    def rule(touched: list[Touched]) -> tuple[list[Change], None]:
        return [own(x.grad, x.rows) for own, x in zip(rules, touched, strict=True)], None

    return update_rows(rule, jobs)[0] if jobs else []


def update_table(rule: ByRow, job: Job) -> Updated:
    return update_tables([rule], [job])[0]


def update_whole(
    rule: ByRow, grad: jax.Array, arrays: dict[str, jax.Array]
) -> dict[str, jax.Array]:
    """The arrays that an elementwise rule changes, given a dense gradient."""
    if any(map(mesh.is_sharded, (grad, *arrays.values()))):
        return rule(grad, arrays).rows
    traced = _trace(lambda args: rule(*args).rows, (grad, arrays))
    grad_var, old = traced.argument
    fusion = fuse(traced.graph, grad_var, old, traced.result, None, has_rows=False)
    if fusion is None or len(fusion.stored) < len(traced.result):
        return rule(grad, arrays).rows
    operands = _operands(fusion, traced.compute(fusion.operands))
    results = run_on_whole(fusion.program, grad, [arrays[name] for name in fusion.tables], operands)
    return dict(zip(fusion.stored, results, strict=True))


class _Traced(NamedTuple):
    """A rule's graph, with its argument and its result as pytrees of variables."""

    graph: Graph
    argument: PyTree
    result: PyTree
    inputs: list[jax.Array]
    can_fuse: bool

    def compute(self, wanted: Sequence[Var]) -> dict[Var, jax.Array]:
        return self.graph.compute(wanted, self.inputs)


def _trace(rule: Callable[[PyTree], PyTree], argument: PyTree) -> _Traced:
    closed, result = jax.make_jaxpr(rule, return_shape=True)(argument)
    inputs, treedef = jax.tree.flatten(argument)
    can_fuse = not any(map(mesh.is_sharded, inputs))
    graph = graph_of(closed).expanded(open_jit) if can_fuse else graph_of(closed)
    result = jax.tree.unflatten(jax.tree.structure(result), graph.outputs)
    return _Traced(graph, jax.tree.unflatten(treedef, graph.inputs), result, inputs, can_fuse)


def _merge_and_trace(
    rule: Rule, jobs: Sequence[Job], splits: Sequence[Split | None]
) -> tuple[list[Batch], _Traced]:
    merged = coalesce_all([x.grad for x in jobs], [x.num_rows for x in jobs], splits)
    return merged, _trace(rule, list(map(_touched, jobs, merged)))


def _touched(job: Job, merged: Batch) -> Touched:
    rows = {name: read_rows(x, merged.ids, len(job.id_shape)) for name, x in job.tables.items()}
    return Touched(
        job.with_rank(merged.values), jax.tree.map(job.with_rank, rows), merged.ids != PAD
    )


class _Plan(NamedTuple):
    """How a job's change is shared between a vector program and XLA."""

    seen: Touched
    fusion: Fusion | None
    unfused: Change

    @property
    def needs(self) -> list[Var]:
        return [*(self.fusion.operands if self.fusion else ()), *jax.tree.leaves(self.unfused)]


def _plan(traced: _Traced, seen: PyTree, change: PyTree) -> _Plan:
    """Takes a `Touched` and a `Change` of variables."""
    rows = {name: var for name, var in change.rows.items() if var is not seen.rows[name]}
    fusion = None
    if traced.can_fuse:
        fusion = fuse(traced.graph, seen.grad, seen.rows, rows, change.update, has_rows=True)
    if fusion is None:
        return _Plan(seen, None, Change(rows, change.update))
    rows = {name: var for name, var in rows.items() if name not in fusion.stored}
    return _Plan(seen, fusion, Change(rows, None if fusion.program.update else change.update))


def _write(
    job: Job, merged: Batch, plan: _Plan, values: dict[Var, jax.Array]
) -> tuple[Ids, dict[str, Table], Rows | None, Applied | None]:
    reads = [values[x] for x in jax.tree.leaves(plan.seen.rows) if x in values]
    ids = after(merged.ids, reads)
    tables, update, applied = {}, None, None
    if fusion := plan.fusion:
        # The kernel can merge the ids itself. So unless XLA's part of the rule reads the sums, the
        # kernel gets the raw gradient, and XLA deletes the earlier merge.
        merged, row = merged.replace(ids=ids), job.with_rank(merged.values).shape[1:]
        is_read = plan.seen.grad in values
        work = Rowwise(
            fusion.program,
            merged if is_read else job.grad.replace(ids=after(job.grad.ids, reads)),
            merged,
            [job.tables[name] for name in fusion.tables],
            [job.without_rank(x) if x.shape[1:] == row else x for x in _operands(fusion, values)],
            job.num_rows,
            len(job.id_shape),
        )
        if fusion.program.update and _may_be_applied(job, fusion.stored):
            written, applied = run_and_offer(work, job.param)
        else:
            written = run_on_rows(work)
        ids, update = written.ids, written.update
        tables = dict(zip(fusion.stored, written.stores, strict=True))
    unfused = jax.tree.map(lambda var: job.without_rank(values[var]), plan.unfused)
    tables |= {name: write_rows(job.tables[name], ids, x) for name, x in unfused.rows.items()}
    return ids, tables, update if unfused.update is None else unfused.update, applied


def _may_be_applied(job: Job, stored: list[str]) -> bool:
    """Whether the job's param is a table that a kernel could add the update to."""
    if not isinstance(job.param, jax.core.Tracer):
        return False
    own = jax.typeof(job.param)
    shape = (*job.id_shape, *job.grad.values.shape[1:])
    return (
        isinstance(own, jax.core.ShapedArray)
        and (own.shape, own.memory_space) == (shape, jax.memory.Space.Device)
        and holds_floats(own)
        and not mesh.is_on_mesh(job.param)
        and all(job.tables[name] is not job.param for name in stored)
    )


def _operands(fusion: Fusion, values: dict[Var, jax.Array]) -> list[jax.Array]:
    arrays = (jnp.asarray(values[var], var.aval.dtype) for var in fusion.operands)
    return [x.astype(jnp.float32) if x.dtype == bool else x for x in arrays]


def padded_length(ids: Ids) -> int:
    """How many rows a rule sees for these ids."""
    length, is_symbolic = ids.shape[0], bool(jax.export.is_symbolic_dim(ids.shape[0]))
    return length if is_symbolic else max(length, _MIN_LENGTH)


def _cut(x: jax.Array, length: int) -> jax.Array:
    return x if x.shape[0] == length else x[:length]


def _lengthened(job: Job) -> Job:
    ids = job.grad.ids
    if not (missing := padded_length(ids) - ids.shape[0]):
        return job
    rows = mesh.replicate(job.grad.rows())
    widths = [(0, missing)] + [(0, 0)] * (rows.ndim - 1)
    ids = jnp.pad(mesh.replicate(ids), widths[:1], constant_values=PAD)
    # With no ids of its own, nothing would hold a write to the param back until it has been read.
    param = job.param if len(rows) else None
    return job._replace(grad=Batch(ids, jnp.pad(rows, widths)), param=param)
