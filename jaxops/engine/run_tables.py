"""Running the vector programs of several tables as one operation.

On a GPU, a launch costs more than a small table's update does. A back end that sees all the tables
at once can give them one sort and one launch. Without such a back end, each goes on its own.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from jaxops._tree import split_list
from jaxops.engine.run_rows import UPDATE_ROWS, Rowwise, Settings, Written, run_on_rows
from jaxops.lowering.operation import Operation

_T = TypeVar("_T")


def run_on_tables(works: Sequence[Rowwise]) -> list[Written]:
    """`run_on_rows` of each."""
    if len(works) < 2:
        return list(map(run_on_rows, works))
    settings = tuple(work.settings for work in works)
    results = UPDATE_TABLES(*(x for work in works for x in work.args), settings=settings)
    parts = split_list(results, (x.num_results for x in settings))
    return [Written.of(own, work.program) for own, work in zip(parts, works, strict=True)]


def by_table(args: Sequence[_T], settings: Sequence[Settings]) -> list[tuple[list[_T], Settings]]:
    """The operation's arguments, as those of `UPDATE_ROWS` for each table."""
    return list(zip(split_list(args, (x.num_args for x in settings)), settings, strict=True))


def _for_each(function: Callable[..., Sequence[_T]]) -> Callable[..., list[_T]]:
    def run(*args: jax.Array, settings: Sequence[Settings]) -> list[_T]:
        return [x for own, one in by_table(args, settings) for x in function(*own, **one._asdict())]

    return run


UPDATE_TABLES = Operation(
    "update_tables",
    reference=_for_each(UPDATE_ROWS),
    result_types=_for_each(UPDATE_ROWS.result_types),
)
