"""The engine behind every optimizer: merge the ids, read their rows, run a rule, write the rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._types import Ids, PyTree, Rows, Table
from jaxops.kernels.after import after
from jaxops.kernels.indexing import PAD, zero_padding
from jaxops.kernels.merge import merge
from jaxops.kernels.read import read_rows
from jaxops.kernels.write import write_rows

# With fewer rows, broadcasting would change the operations that a rule is traced to.
MIN_LENGTH = 2


class Job(NamedTuple):
    """One table's gradient, and the arrays that have a row for each row of that table."""

    ids: Ids
    values: Rows
    num_rows: int | None
    tables: dict[str, Table]


class Touched(NamedTuple):
    """What a rule sees of a job. Only the first `size` rows are real, and the rest is padding."""

    grad: Rows
    """The sum for each distinct id, at least float32."""
    rows: dict[str, Rows]
    size: jax.Array


class Change(NamedTuple):
    """What a rule makes of a job: new rows for some of its arrays, and perhaps an update."""

    rows: dict[str, Rows]
    update: Rows | None = None


class Done(NamedTuple):
    """The arrays that changed, the distinct ids and then `PAD`, and the update, 0 for `PAD`."""

    tables: dict[str, Table]
    ids: Ids
    update: Rows | None


Rule = Callable[[list[Touched]], tuple[list[Change], PyTree]]
"""Also returns anything else that it computes. Padding must not reach that, or the real rows."""


def update_rows(rule: Rule, jobs: Sequence[Job]) -> tuple[list[Done], PyTree]:
    """Runs the rule on the listed rows, each listed once. Passes the rule's second result on."""
    merged = [merge(*_lengthened(job), job.num_rows) for job in jobs]
    touched = [
        Touched(m.values, {name: read_rows(x, m.ids) for name, x in job.tables.items()}, m.size)
        for job, m in zip(jobs, merged, strict=True)
    ]
    changes, rest = rule(touched)

    def finish(job: Job, ids: Ids, seen: Touched, change: Change) -> Done:
        ids, length = after(ids, seen.rows), len(job.ids)
        tables = {name: write_rows(job.tables[name], ids, x) for name, x in change.rows.items()}
        update = None if change.update is None else zero_padding(ids, change.update)[:length]
        return Done(tables, ids[:length], update)

    return list(map(finish, jobs, [m.ids for m in merged], touched, changes)), rest


def update_table(rule: Callable[[Rows, dict[str, Rows]], Change], job: Job) -> Done:
    """`update_rows` for one job, and a rule that treats each row on its own."""
    (done,), _ = update_rows(lambda seen: ([rule(seen[0].grad, seen[0].rows)], None), [job])
    return done


def _lengthened(job: Job) -> tuple[Ids, Rows]:
    if len(job.ids) >= MIN_LENGTH:
        return job.ids, job.values
    widths = [(0, MIN_LENGTH - len(job.ids))] + [(0, 0)] * (job.values.ndim - 1)
    return jnp.pad(job.ids, widths[:1], constant_values=PAD), jnp.pad(job.values, widths)
