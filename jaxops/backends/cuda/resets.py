"""Starting rows afresh, at the cost of the ids that name a row."""

import math
from collections.abc import Sequence

import jax
from jax import lax

from jaxops import _compat
from jaxops._types import Aval, Ids, Jaxpr, Rows, Table
from jaxops.backends.cuda.call import MAX_LENGTH, implements
from jaxops.backends.cuda.launch import TYPES, Argument, Kernel, Offset, Output, Task, launch
from jaxops.backends.cuda.offloaded import is_offloaded
from jaxops.backends.cuda.tuning import TUNING, row_layout
from jaxops.jaxpr.graph import graph_of
from jaxops.jaxpr.primitives import Trait, has
from jaxops.rows.draw import fill_by, rows_for
from jaxops.rows.fill import fill_rows, in_turns
from jaxops.rows.indexing import gather
from jaxops.rows.stacks import count_rows, row_axes_of
from jaxops.rows.write import write_rows

# The ids that a group looks at, in a batch that is long enough to fill the GPU all the same.
_CHUNK = 32
_FUSIBLE = Trait.ELEMENTWISE | Trait.MOVES_AXES | Trait.RESHAPES | Trait.RANDOM | Trait.WINDOW


def can_fill(ids: Aval, *arrays: list[Aval]) -> bool:
    are_known = all(x.dtype.name in TYPES and x.size > 0 for x in jax.tree.leaves(arrays))
    return are_known and 0 < ids.size <= MAX_LENGTH


def _can_draw(ids: Aval, seeds: Aval, consts: list[Aval], tables: list[Aval], jaxpr: Jaxpr) -> bool:
    return _is_fusible(jaxpr) and can_fill(ids, tables) and not any(map(is_offloaded, tables))


def _is_fusible(jaxpr: Jaxpr) -> bool:
    """Whether XLA can compute each value of the results on its own."""
    return all(
        all(map(_is_fusible, _compat.bodies(eqn)))
        if has(eqn, Trait.CALL | Trait.CUSTOM_CALL)
        else has(eqn, _FUSIBLE) or eqn.primitive is lax.iota_p
        for eqn in graph_of(jaxpr).eqns
    )


@implements(fill_rows, can_fill)
def _fill(ids: Ids, tables: list[Table], values: list[Rows]) -> list[Table]:
    pairs = list(zip(tables, values, strict=True))
    if all(len(x) == 1 for x in values):  # Repeats of an id then write the same row.
        return filled(pairs, ids, None)
    return filled(pairs, *in_turns(ids, *pairs[0]))


def filled(pairs: Sequence[tuple[Table, Rows]], ids: Ids, turns: Ids | None) -> list[Table]:
    """Each table gets the row `turns[i]` of its values at `ids[i]`. By default, that is row `i`."""

    def task(table: Output, values: Rows) -> Task:
        layout = row_layout(math.prod(values.shape[1:]))
        chunk = 1 if len(ids) * layout["kLanes"] <= TUNING.few_threads else _CHUNK
        num_rows = count_rows(table.value.shape, row_axes_of(table.value, values))
        args: dict[str, Argument] = {"table": table, "num_rows": num_rows, "length": len(ids)}
        args |= {"ids": Offset(ids, 0), "turns": None if turns is None else Offset(turns, 0)}
        args |= {"values": values, "num_values": len(values)}
        kernel = Kernel("fill", "fill.cuh", "Fill(task, group);", layout | {"kChunk": chunk})
        return Task(kernel, math.ceil(len(ids) / chunk), args)

    tables = [Output(table) for table, _ in pairs]
    launch([task(table, values) for table, (_, values) in zip(tables, pairs, strict=True)])
    return [x.value for x in tables]


@implements(fill_by, _can_draw)
def _draw(
    ids: Ids, seeds: jax.Array, consts: list[jax.Array], tables: list[Table], jaxpr: Jaxpr
) -> list[Table]:
    """XLA fuses a draw into the scatter that writes it, and there skips the ids that are `PAD`.

    Even so it starts threads for every value. So an array whose new rows are all alike, as most
    slots' are, goes to a kernel instead.
    """
    graph, results, alike = graph_of(jaxpr), dict[int, Table](), dict[int, tuple[Table, Rows]]()
    for i, (table, row) in enumerate(zip(tables, graph.outputs, strict=True)):
        if graph.inputs[-1] in (row, *(x for eqn in graph.ancestors([row]) for x in eqn.invars)):
            # The barrier and `i` give each array a draw of its own. XLA cannot fuse a shared one.
            own, _ = lax.optimization_barrier((gather(seeds, ids), i))
            results[i] = write_rows(table, ids, rows_for(jaxpr, consts, own)[i])
        else:
            alike[i] = table, rows_for(jaxpr, consts, seeds[:1])[i]
    results |= zip(alike, filled(list(alike.values()), ids, None), strict=True)
    return [results[i] for i in range(len(tables))]
