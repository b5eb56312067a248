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

from jaxops import _checks
from jaxops._types import Array, Ids, PartialShape, PyTree, Rows, Table
from jaxops.backends.after import after
from jaxops.engine.fusion import Fusion, fuse
from jaxops.engine.run_rows import run_on_rows
from jaxops.engine.run_whole import run_on_whole
from jaxops.jaxpr.graph import Graph, Node
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD
from jaxops.rows.merge import Merged, merge, merge_apart
from jaxops.rows.read import read_rows
from jaxops.rows.stacks import count_rows
from jaxops.rows.write import write_rows
from jaxops.sharding import mesh
from jaxops.sharding.split import Split, split_of

# With fewer rows, broadcasting would change the operations that a rule is traced to.
_MIN_LENGTH = 2


class Job(NamedTuple):
    """One table's gradient, and the arrays that have a row for each row of that table."""

    grad: Batch
    id_shape: PartialShape
    """The sizes of the axes that make up a row's id."""
    tables: dict[str, Table]

    @property
    def num_rows(self) -> int | None:
        return count_rows(self.id_shape, len(self.id_shape))

    @property
    def split(self) -> Split | None:
        """How the gradient is split over devices, if the rows of all the arrays are split alike."""
        split = split_of(self.grad.ids)
        is_alike = all(split_of(x, len(self.id_shape)) == split for x in self.tables.values())
        return split if is_alike else None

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
    """The job's arrays, and its update, which is merged. Its values are None if there is none."""

    tables: dict[str, Table]
    update: Batch


Rule = Callable[[list[Touched]], tuple[list[Change], PyTree]]
"""Also returns anything else that it computes. Padding must not reach that, or the real rows."""


def update_rows(rule: Rule, jobs: Sequence[Job]) -> tuple[list[Updated], PyTree]:
    """Runs the rule on the listed rows, each listed once. Passes the rule's second result on."""
    for table in (x for job in jobs for x in job.tables.values()):
        _checks.on_device("a table, or a slot of its optimizer,", table)
    if not any(splits := [job.split for job in jobs]):
        return _update_rows(rule, jobs, splits)
    try:
        return _update_rows(rule, jobs, splits)
    except Exception as error:
        # An optimizer may be written so that JAX cannot type it for split rows, as with a vdot.
        result = _update_rows(rule, jobs, [None] * len(jobs))
        warnings.warn(
            f"this optimizer cannot run on sharded rows, so every device gets them all: {error}",
            stacklevel=1,
        )
        return result


def _update_rows(
    rule: Rule, jobs: Sequence[Job], splits: Sequence[Split | None]
) -> tuple[list[Updated], PyTree]:
    lengths, jobs = [job.grad.ids.shape[0] for job in jobs], list(map(_lengthened, jobs))
    merged = [
        merge_apart(job.grad, job.num_rows, split) if split else merge(job.grad, job.num_rows)
        for job, split in zip(jobs, splits, strict=True)
    ]
    touched = list(map(_touched, jobs, merged))
    can_fuse = not any(map(mesh.is_sharded, jax.tree.leaves(touched)))
    graph = Graph(rule, touched, open_calls=can_fuse)
    changes, rest = graph.result
    plans = [_plan(*pair, can_fuse) for pair in zip(graph.argument, changes, strict=True)]
    values = graph.run([*jax.tree.leaves(rest), *(node for plan in plans for node in plan.needs)])

    def finish(job: Job, merged: Merged, plan: _Plan, length: int) -> Updated:
        ids, tables, update = _write(job, merged, plan, values)
        rows: Array = None if update is None else _cut(update, length)
        is_merged = job.num_rows is not None
        return Updated(job.tables | tables, Batch(_cut(ids, length), rows, is_merged=is_merged))

    return list(map(finish, jobs, merged, plans, lengths)), jax.tree.map(values.get, rest)


def update_table(rule: Callable[[Rows, dict[str, Rows]], Change], job: Job) -> Updated:
    """`update_rows` for one job, and a rule that treats each row on its own."""
    (updated,), _ = update_rows(lambda seen: ([rule(seen[0].grad, seen[0].rows)], None), [job])
    return updated


def update_whole(
    rule: Callable[[Rows, dict[str, Rows]], Change], grad: jax.Array, arrays: dict[str, jax.Array]
) -> dict[str, jax.Array]:
    """The arrays that an elementwise rule changes, given a dense gradient."""
    if any(map(mesh.is_sharded, (grad, *arrays.values()))):
        return rule(grad, arrays).rows
    graph = Graph(lambda args: rule(*args).rows, (grad, arrays), open_calls=True)
    grad_node, nodes = graph.argument
    fusion = fuse(grad_node, nodes, graph.result, None, has_rows=False)
    if fusion is None or len(fusion.stored) < len(graph.result):
        return rule(grad, arrays).rows
    operands = _operands(fusion, graph.run(fusion.operands))
    results = run_on_whole(fusion.program, grad, [arrays[name] for name in fusion.tables], operands)
    return dict(zip(fusion.stored, results, strict=True))


def _touched(job: Job, merged: Merged) -> Touched:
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
    def needs(self) -> list[Node]:
        return [*(self.fusion.operands if self.fusion else ()), *jax.tree.leaves(self.unfused)]


def _plan(seen: PyTree, change: PyTree, can_fuse: bool) -> _Plan:
    """Takes a `Touched` and a `Change` of nodes."""
    rows = {name: node for name, node in change.rows.items() if node is not seen.rows[name]}
    fusion = fuse(seen.grad, seen.rows, rows, change.update, has_rows=True) if can_fuse else None
    if fusion is None:
        return _Plan(seen, None, Change(rows, change.update))
    rows = {name: node for name, node in rows.items() if name not in fusion.stored}
    return _Plan(seen, fusion, Change(rows, None if fusion.program.update else change.update))


def _write(
    job: Job, merged: Merged, plan: _Plan, values: dict[Node, Array]
) -> tuple[Ids, dict[str, Table], Rows | None]:
    ids = after(merged.ids, [values[x] for x in jax.tree.leaves(plan.seen.rows) if x in values])
    tables, update = {}, None
    if fusion := plan.fusion:
        # If XLA needs none of it, the merge above is dead code.
        is_needed = any(node in values for node in jax.tree.leaves(plan.seen))
        row = job.with_rank(merged.values).shape[1:]
        ids, stored, update = run_on_rows(
            fusion.program,
            Batch(ids, merged.values, is_merged=True) if is_needed else job.grad,
            [job.tables[name] for name in fusion.tables],
            [job.without_rank(x) if x.shape[1:] == row else x for x in _operands(fusion, values)],
            job.num_rows,
            len(job.id_shape),
        )
        tables = dict(zip(fusion.stored, stored, strict=True))
    unfused = jax.tree.map(lambda node: job.without_rank(values[node]), plan.unfused)
    tables |= {name: write_rows(job.tables[name], ids, x) for name, x in unfused.rows.items()}
    return ids, tables, update if unfused.update is None else unfused.update


def _operands(fusion: Fusion, values: dict[Node, Array]) -> list[jax.Array]:
    arrays = (jnp.asarray(values[node], node.aval.dtype) for node in fusion.operands)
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
    return job._replace(grad=Batch(ids, jnp.pad(rows, widths)))
