"""Telling the user why a table's gradient cannot be sparse, or is not worth it as it is.

The rewrite notes the first operation that needs a whole table. The line to blame is often an
earlier one, whose work was deferred, so the message names both. To suggest another `row_axes`, we
simply try the rewrite with each.
"""

import math
import warnings

from jaxops import _compat
from jaxops.autodiff.differentiate import RewrittenLoss, rewrite_loss
from jaxops.autodiff.rewritten import DenseUse
from jaxops.autodiff.views import View
from jaxops.jaxpr.equations import user_line

_OUTSIDE = "look rows up outside the {} function, or leave it out of tables"
_REMEDIES = {
    "custom_jvp_call": _OUTSIDE.format("custom_jvp"),
    "custom_vjp_call": _OUTSIDE.format("custom_vjp"),
    "while": "a while loop has no reverse derivative, so use scan, or fori_loop with fixed bounds",
    "shard_map": "pass the shard_map the table itself, and do any work on its rows inside",
}
_TIED_SOFTMAX = (
    "if that is a softmax tied to the table, score only rows that you look up, as in the manual's "
    "recipe for a sampled softmax"
)


def check_sparse(loss: RewrittenLoss) -> None:
    """Raises a `ValueError` if a gradient reaches a table other than through a lookup."""
    for use in loss.dense_uses.values():
        if use.has_gradient:
            raise ValueError(explain(loss, use))


def explain(loss: RewrittenLoss, use: DenseUse) -> str:
    """Where a table is used densely, and how to avoid that."""
    name = loss.traced.name_of(use.table)
    if use.view.has_too_many_index_maps:
        return (
            f"the work on {name} up to {use.operation} at {user_line(use.eqns)} moves its ids in "
            "hundreds of ways, each of which would be a lookup; look the rows up first and combine "
            "them afterwards, or leave it out of tables"
        )
    work, (first, eqns) = use.work, use.blamed
    remedy = _REMEDIES.get(use.operation) or _REMEDIES.get(first)
    parts = [
        f"{name} is used densely by {first} at {user_line(eqns)}",
        remedy or "leave it out of tables, or stop_gradient that use",
    ]
    if work:
        parts.append(f"all that comes of it goes into {use.operation} at {user_line(use.eqns)}")
    if {use.operation, *(_compat.name_of(x[-1]) for x in work)} & {"transpose", "dot_general"}:
        parts.append(_TIED_SOFTMAX)
    if better := _best_row_axes(loss, use.table):
        parts.append(
            f"or, if its lookups pick a row by {better[1]} leading "
            f"{'axis' if better[1] == 1 else 'axes'}, pass row_axes={better[1]} for it"
        )
    return "; ".join(parts)


def explain_offloaded(loss: RewrittenLoss, use: DenseUse) -> str:
    """As `explain`, for a table that must never be on the device whole, gradient or not."""
    operation, eqns = use.blamed
    return (
        f"{loss.traced.name_of(use.table)} is offloaded, but {operation} at {user_line(eqns)} "
        "needs all of it on the device; use only rows that you look up, as in the manual's recipe "
        "for a sampled softmax, or leave the table out of offload"
    )


def warn_of_stacks(loss: RewrittenLoss) -> None:
    for table in loss.traced.views.values():
        row, size = table.row_shape, _gradient_size(loss, table)
        # A stack looks like a table whose rows are matrices, or are vectors longer than the number
        # of rows.
        if not (len(row) > 1 or (row and row[0] > table.num_rows)):
            continue
        if size is None or 2 * size < table.size:
            continue
        if (better := _best_row_axes(loss, table)) and better[0] < size:
            warnings.warn(
                f"the gradient of {loss.traced.name_of(table)} has {size:,} values, against "
                f"{table.size:,} in the table, because each lookup lists a whole slice of "
                f"shape {row}; pass row_axes={better[1]} for it, to list only the rows that are "
                "read",
                stacklevel=3,
            )


def _gradient_size(loss: RewrittenLoss, table: View) -> int | None:
    """The number of values in the table's gradient; None if that is symbolic."""
    size = sum(x.size for x in loss.sites_of(table)) * math.prod(table.row_shape)
    return size if isinstance(size, int) else None


def _best_row_axes(loss: RewrittenLoss, table: View) -> tuple[int, int] | None:
    """The size of the smallest gradient that another `row_axes` gives, and that `row_axes`."""
    options = []
    for row_axes in set(range(1, len(table.shape) + 1)) - {table.row_axes}:
        other = View(table.shape, row_axes, table.table)
        views = {i: other if x is table else x for i, x in loss.traced.views.items()}
        tried = rewrite_loss(loss.traced._replace(views=views))
        if other not in tried.dense_uses:
            options.append((_gradient_size(tried, other) or 0, row_axes))
    return min(options, default=None)
