"""Finding a table's slots: the arrays in an optimizer's state that have a row for each of its rows.

Equal shapes would not tell two tables apart. So `init` is traced with each table at two lengths,
and a leaf of the state belongs to the table whose growth it shares.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import optax

from jaxops._tree import FlatTree, map_records
from jaxops._types import Leaf, Params, Shape
from jaxops.transforms.analysis.row_axes import MixesRows
from jaxops.transforms.exact_state import Ring


class TracedTable(NamedTuple):
    position: int
    """Its position among the leaves of the params."""
    row_axes: int
    length: int
    """How many rows it has in the first trace. That is at least 2."""
    growth: int
    """How many times as many rows it has in the second trace."""

    def with_rows(self, num_rows: int) -> Shape:
        """The sizes of its row axes, when the first axis holds all the rows."""
        return num_rows, *(1,) * (self.row_axes - 1)


def traced_tables(tables: Mapping[int, tuple[int, int]]) -> dict[int, TracedTable]:
    """Gives each table a growth of its own. It takes `{position: (row_axes, length)}`."""
    return {i: TracedTable(i, *x, growth) for growth, (i, x) in enumerate(tables.items(), 2)}


def find_slots(
    init: Callable[[Params], optax.OptState],
    flat: FlatTree,
    leaves: Sequence[Leaf],
    tables: Mapping[int, TracedTable],
) -> dict[str, TracedTable]:
    """For each slot, by its path in the state, its table. `leaves` are those of the params.

    Raises:
        MixesRows: If the state depends on a table's size in any other way.
    """

    def state_for(id_shape: Callable[[TracedTable], Shape]) -> FlatTree:
        params = list(leaves)
        for i, table in tables.items():
            shape = (*id_shape(table), *leaves[i].shape[table.row_axes :])
            params[i] = jax.ShapeDtypeStruct(shape, leaves[i].dtype)
        state = jax.eval_shape(init, flat.unflatten(params))
        # A ring's other arrays grow with its table too, but have no rows.
        state = map_records(lambda x: x._replace(probes=x.position, scales=x.position), Ring, state)
        return FlatTree("state", state)

    def real(table: TracedTable) -> Shape:
        own = leaves[table.position].shape[: table.row_axes]
        return own if all(own) else table.with_rows(table.length)

    whole = state_for(real)
    try:
        short = state_for(lambda t: t.with_rows(t.length))
        long = state_for(lambda t: t.with_rows(t.length * t.growth))
    except Exception as error:
        raise MixesRows("fails with another number of rows") from error
    if not whole.paths == short.paths == long.paths:
        raise MixesRows("chooses its state by the number of rows")
    by_growth = {(t.length, t.length * t.growth): t for t in tables.values()}
    owners = {}
    for path, a, b, c in zip(short.paths, short.leaves, long.leaves, whole.leaves, strict=True):
        if not a.shape == b.shape == c.shape:
            table = by_growth.get((*a.shape[:1], *b.shape[:1]))
            row = a.shape[table.row_axes :] if table else ()
            if not (table and a.shape[1:] == b.shape[1:] and c.shape == (*real(table), *row)):
                raise MixesRows(
                    f"has state{path}, which follows the number of rows but is not row-shaped"
                )
            owners[path] = table
    return owners
