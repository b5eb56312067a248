"""What the engine is given, and what it gives back.

A *job* is one table's gradient, with the table and its slots. A *rule* is an optimizer's
arithmetic, written for just the rows that the gradient touches:

    def sgd(grad, rows):
        return Change({"table": rows["table"] - 0.1 * grad})

    update_table(sgd, Job(batch, table.shape[:1], {"table": table})).tables["table"]
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import lax

from jaxops._types import Leaf, PartialShape, PyTree, Rows, Table
from jaxops.rows.batch import Batch
from jaxops.rows.stacks import count_rows


class Job(NamedTuple):
    """One table's gradient, and the arrays that have a row for each row of that table."""

    grad: Batch
    id_shape: PartialShape
    """The sizes of the axes that make up a row's id."""
    tables: dict[str, Table]
    target: Leaf = None
    """What the update will most likely be added to. A wrong guess costs nothing."""
    rounding_key: jax.Array | None = None
    """The key with which that sum will be rounded stochastically, if it will be."""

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
    applied: Table | None = None
    """The job's target plus the update, if the two can be had in one visit to each row."""


Rule = Callable[[list[Touched]], tuple[list[Change], PyTree]]
"""Takes the touched rows of all jobs. Gives a change for each, and anything else that it computes.

The rule must see to it that padding affects neither the real rows nor that second result.
"""
ByRow = Callable[[Rows, dict[str, Rows]], Change]
"""A rule for one job's gradient and arrays, which treats each row on its own."""
