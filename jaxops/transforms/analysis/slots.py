"""Finding the parts of an optimizer's state that have a row for each row of a table.

Equal shapes would not tell two tables apart. So `init` is run on types twice, and the second time
the first table has twice the rows, the next three times, and so on. The factor by which a leaf of
the state grows says whose slot it is.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import optax

from jaxops._tree import FlatTree
from jaxops._types import Leaf, Params, Shape
from jaxops.engine.update import padded_length
from jaxops.sparse.row_sparse import RowSparse
from jaxops.transforms.analysis.row_axes import MixesRows


class SparseLeaf(NamedTuple):
    position: int
    factor: int
    """How many times longer it is made in a second trace, which shows what depends on its rows."""
    grad: RowSparse

    @property
    def length(self) -> int:
        return padded_length(self.grad.indices)

    def with_rows(self, num_rows: int) -> Shape:
        """The sizes of its row axes, when the first holds all the rows."""
        return num_rows, *(1,) * (self.grad.row_axes - 1)


def find_owners(
    init: Callable[[Params], optax.OptState],
    flat: FlatTree,
    leaves: Sequence[Leaf],
    tables: Mapping[int, SparseLeaf],
) -> dict[str, SparseLeaf]:
    """For each state leaf that has a table's rows, by its path, that table.

    Raises:
        MixesRows: If the state depends on a table's size in any other way.
    """

    def state_for(id_shape: Callable[[SparseLeaf], Shape]) -> FlatTree:
        params = list(leaves)
        for i, table in tables.items():
            shape = (*id_shape(table), *table.grad.values.shape[1:])
            params[i] = jax.ShapeDtypeStruct(shape, leaves[i].dtype)
        return FlatTree("state", jax.eval_shape(init, flat.unflatten(params)))

    def real(table: SparseLeaf) -> Shape:
        own = leaves[table.position].shape[: table.grad.row_axes]
        return own if all(own) else table.with_rows(table.length)

    whole = state_for(real)
    try:
        short = state_for(lambda t: t.with_rows(t.length))
        long = state_for(lambda t: t.with_rows(t.length * t.factor))
    except Exception as error:
        raise MixesRows("fails with another number of rows") from error
    if not whole.paths == short.paths == long.paths:
        raise MixesRows("chooses its state by the number of rows")
    by_growth = {(t.length, t.length * t.factor): t for t in tables.values()}
    owners = {}
    for path, a, b, c in zip(short.paths, short.leaves, long.leaves, whole.leaves, strict=True):
        if not a.shape == b.shape == c.shape:
            table = by_growth.get((*a.shape[:1], *b.shape[:1]))
            row = a.shape[table.grad.row_axes :] if table else ()
            if not (table and a.shape[1:] == b.shape[1:] and c.shape == (*real(table), *row)):
                raise MixesRows(
                    f"has state{path}, which follows the number of rows but is not row-shaped"
                )
            owners[path] = table
    return owners
