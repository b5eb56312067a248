"""The engine behind every optimizer: merge the ids, read their rows, run a rule, write the rows.

The rule is traced, and its row-wise end becomes a vector program that does all four in one step.
XLA computes the rest, and rows are merged and read on their own only if that needs them.
"""

import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops import _checks, _compat
from jaxops._types import Ids, PyTree
from jaxops.engine.plan import carry_out, make_plan
from jaxops.engine.rule import ByRow, Change, Job, Rule, Touched, Updated
from jaxops.engine.totals import compute_totals, find_totals
from jaxops.engine.tracing import Traced, trace
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD
from jaxops.rows.merge import merge_each
from jaxops.rows.read import read_rows
from jaxops.sharding import mesh
from jaxops.sharding.layout import to_spec, typed_names
from jaxops.sharding.split import Split, shared_split

# A shorter batch is padded to this. JAX broadcasts an axis of size 1 without an operation, so a
# rule would trace differently for one row than for many.
MIN_LENGTH = 2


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
    plans = [make_plan(traced, *pair) for pair in zip(traced.argument, changes, strict=True)]
    wanted = [*jax.tree.leaves(rest), *(x for plan in plans for x in plan.needs)]
    totals = find_totals(traced, wanted)
    for var, (i, fusion) in totals.items():
        if fusion.tables:
            plans[i] = plans[i]._replace(totals=(*plans[i].totals, var))
    values = traced.compute(wanted, compute_totals(traced, totals, jobs, merged))

    def shortened(done: Updated, length: int) -> Updated:
        update = jax.tree.map(lambda x: x if x.shape[0] == length else x[:length], done.update)
        return done._replace(update=update)

    done = carry_out(jobs, merged, plans, values)
    return list(map(shortened, done, lengths)), jax.tree.map(values.get, rest)


def update_tables(rules: Sequence[ByRow], jobs: Sequence[Job]) -> list[Updated]:
    """`update_rows`, with a rule for each job."""

    def rule(touched: list[Touched]) -> tuple[list[Change], None]:
        return [own(x.grad, x.rows) for own, x in zip(rules, touched, strict=True)], None

    return update_rows(rule, jobs)[0] if jobs else []


def update_table(rule: ByRow, job: Job) -> Updated:
    return update_tables([rule], [job])[0]


def _merge_and_trace(
    rule: Rule, jobs: Sequence[Job], splits: Sequence[Split | None]
) -> tuple[list[Batch], Traced]:
    merged = merge_each([x.grad for x in jobs], [x.num_rows for x in jobs], splits)
    merged = list(map(_with_columns_split, jobs, merged))
    return merged, trace(rule, list(map(_touched, jobs, merged)))


def _with_columns_split(job: Job, merged: Batch) -> Batch:
    """On an Explicit mesh, JAX cannot select between a gradient and rows that are split unalike."""
    k, values = len(job.id_shape), merged.values
    for table in job.tables.values():
        if table.shape[k:] == values.shape[1:] and any(typed_names(table)[k:]):
            spec = to_spec(typed_names(values)[0], *typed_names(table)[k:])
            return merged.replace(values=mesh.with_spec(values, spec))
    return merged


def _touched(job: Job, merged: Batch) -> Touched:
    rows = {name: read_rows(x, merged.ids, len(job.id_shape)) for name, x in job.tables.items()}
    return Touched(
        job.with_rank(merged.values), jax.tree.map(job.with_rank, rows), merged.ids != PAD
    )


def padded_length(ids: Ids) -> int:
    """How many rows a rule sees for these ids."""
    length, is_symbolic = ids.shape[0], bool(jax.export.is_symbolic_dim(ids.shape[0]))
    return length if is_symbolic else max(length, MIN_LENGTH)


def _lengthened(job: Job) -> Job:
    ids = job.grad.ids
    # A kernel needs a row of values, which a batch that is only a sweep lacks.
    if not ((missing := padded_length(ids) - ids.shape[0]) or job.grad.values.shape[0] == 0):
        return job
    rows = mesh.replicate(job.grad.rows())
    widths = [(0, missing)] + [(0, 0)] * (rows.ndim - 1)
    ids = jnp.pad(mesh.replicate(ids), widths[:1], constant_values=PAD)
    # With no ids of its own, nothing would hold a write to the target back until it is read.
    target = job.target if len(rows) else None
    return job._replace(grad=Batch(ids, jnp.pad(rows, widths)), target=target)
