"""Telling the user why a table's gradient cannot be sparse, or is not worth it as it is.

The rewrite stops at the first operation that needs a whole table. The line to blame is often an
earlier one, whose work was deferred, so the message names both. To suggest another `row_axes`, we
simply try the rewrite with each.
"""

import math
import warnings
from collections.abc import Sequence

from jaxops import _compat
from jaxops._types import Jaxpr
from jaxops.autodiff.rewrite import rewrite
from jaxops.autodiff.rewritten import DenseUse, Rewritten, TooManyIndexMaps
from jaxops.autodiff.views import View
from jaxops.jaxpr.equations import user_line

_OUTSIDE = "look rows up outside the {} function, or leave it out of tables"
_REMEDIES = {
    "custom_jvp_call": _OUTSIDE.format("custom_jvp"),
    "custom_vjp_call": _OUTSIDE.format("custom_vjp"),
    "while": "a while loop has no reverse derivative, so use scan, or fori_loop with fixed bounds",
    "shard_map": "take the gradient inside the shard_map, or leave it out of tables",
}
_TIED_SOFTMAX = (
    "if that is a softmax tied to the table, score only rows that you look up, as in the manual's "
    "recipe for a sampled softmax"
)


def rewrite_loss(closed: Jaxpr, tables: Sequence[View], names: Sequence[str]) -> Rewritten:
    """Rewrites a jaxpr from the tables and other arrays, to a loss and other arrays.

    Raises:
        ValueError: If the loss uses a table densely.
    """
    try:
        rewritten = _rewrite(closed, tables)
    except DenseUse as use:
        raise ValueError(_refusal(closed, use, names)) from None
    for name, table in zip(names, tables, strict=True):
        _warn_of_stack(closed, rewritten, table, name)
    return rewritten


def _rewrite(closed: Jaxpr, tables: Sequence[View]) -> Rewritten:
    by_position = {view.table: view for view in tables}
    live = [True] + [False] * (len(closed.out_avals) - 1)
    return rewrite(closed, [by_position.get(i) for i in range(len(closed.in_avals))], live)


def _refusal(closed: Jaxpr, use: DenseUse, names: Sequence[str]) -> str:
    table = use.view.history()[0]
    assert table.table is not None
    if isinstance(use, TooManyIndexMaps):
        return (
            f"the work on {names[table.table]} up to {use.operation} at {user_line(use.eqns)} "
            "moves its ids in hundreds of ways, each of which would be a lookup; look the "
            "rows up first and combine them afterwards, or leave it out of tables"
        )
    work, (first, eqns) = use.work, use.blamed
    remedy = _REMEDIES.get(use.operation) or _REMEDIES.get(first)
    parts = [
        f"{names[table.table]} is used densely by {first} at {user_line(eqns)}",
        remedy or "leave it out of tables, or stop_gradient that use",
    ]
    if work:
        parts.append(f"all that comes of it goes into {use.operation} at {user_line(use.eqns)}")
    if {use.operation, *(_compat.name_of(x[-1]) for x in work)} & {"transpose", "dot_general"}:
        parts.append(_TIED_SOFTMAX)
    if better := _best_row_axes(closed, table):
        parts.append(
            f"or, if its lookups pick a row by {better[1]} leading "
            f"{'axis' if better[1] == 1 else 'axes'}, pass row_axes={better[1]} for it"
        )
    return "; ".join(parts)


def _warn_of_stack(closed: Jaxpr, rewritten: Rewritten, table: View, name: str) -> None:
    row = table.row_shape
    # A stack looks like a table whose rows are matrices, or are vectors longer than the number of
    # rows.
    if not (len(row) > 1 or (row and row[0] > table.num_rows)):
        return
    size, whole = _gradient_size(rewritten, table), math.prod(table.shape)
    if size is None or 2 * size < whole:
        return
    better = _best_row_axes(closed, table)
    if better and better[0] < size:
        warnings.warn(
            f"the gradient of {name} has {size:,} values, against {whole:,} in the table, because "
            f"each lookup lists a whole slice of shape {row}; pass row_axes={better[1]} for it, "
            "to list only the rows that are read",
            stacklevel=5,
        )


def _gradient_size(rewritten: Rewritten, table: View) -> int | None:
    """The number of values in the table's gradient; None if that is symbolic."""
    counts = (x.num_ids * math.prod(x.lengths) for x in rewritten.sites if x.table is table)
    size = sum(counts) * math.prod(table.row_shape)
    return size if isinstance(size, int) else None


def _best_row_axes(closed: Jaxpr, table: View) -> tuple[int, int] | None:
    """The size of the smallest gradient that another `row_axes` gives, and that `row_axes`."""
    options = []
    for row_axes in set(range(1, len(table.shape) + 1)) - {table.row_axes}:
        other = View(table.shape, row_axes, table.table)
        try:
            options.append((_gradient_size(_rewrite(closed, [other]), other) or 0, row_axes))
        except DenseUse:
            continue
    return min(options, default=None)
