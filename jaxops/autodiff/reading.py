"""Reading a view: some of its rows, with a site for each table behind them, or all of it.

A view may draw on several tables, or on one table through several index maps. `table[1:] -
table[:-1]` has two, `i + 1` and `i`. Each index map into a table that gets a gradient is a site of
its own.
"""

import contextlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops import _compat
from jaxops._types import Axes, Ids, Rows
from jaxops.autodiff.rewritten import Arrays, Operand, Site, listing
from jaxops.autodiff.views import IndexMap, RowRequest, View, rows_of
from jaxops.jaxpr import equations
from jaxops.jaxpr.wide_tangent import wide_tangent_p
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD
from jaxops.rows.read import read_for_dense_step, read_rows
from jaxops.sharding import mesh


class Reader:
    """Reads `num_ids` rows of a view, for a result that varies along `axes`."""

    def __init__(self, view: View, num_ids: int, axes: Axes, is_live: bool):
        self.view, self.axes = view, axes
        has_sites = is_live and not view.is_frozen
        self._trained = view.leaves(only_trained=True) if has_sites else []
        self._watched = [x for x in view.leaves(only_trained=False) if x[0].lists_every_read]
        self.sites = [Site(table, num_ids, axes) for table, _ in self._trained]
        self.sites += [Site(table, num_ids, axes, has_gradient=False) for table, _ in self._watched]

    def read(
        self, arrays: Arrays, ids: Ids, is_listed: jax.Array, zeros: Sequence[Rows]
    ) -> tuple[Rows, list[Batch]]:
        """The rows at `ids`, which are in range, and what each site lists."""
        own_zeros = dict(zip(self._trained, zeros, strict=False))
        listed, watched = (dict[tuple[View, IndexMap], Batch]() for _ in range(2))

        def read(leaf: View, request: RowRequest) -> Rows:
            if not leaf.row_axes:
                return mesh.retype(arrays[leaf])
            table, key = jnp.asarray(arrays[leaf]), (leaf, request.index_map)
            for eqn in request.transfers:
                with equations.context_of(eqn):
                    (table,) = equations.bind(eqn, [table])
            ids = request.ids, jnp.where(request.is_listed, request.ids, PAD)
            on_mesh = leaf.split.placed if leaf.split else mesh.retype
            if leaf.split:
                ids = leaf.split.padded(ids[0], PAD), leaf.split.padded(ids[1], PAD)
            with mesh.context_of(table):
                reader = read_for_dense_step if leaf.whole in arrays else read_rows
                rows = mesh.vary(reader(table, on_mesh(ids[0]), leaf.row_axes), self.axes)
                if key in own_zeros:
                    rows = rows + own_zeros[key]
                    listed[key] = listing(mesh.vary(on_mesh(ids[1]), self.axes))
                if leaf.lists_every_read:
                    watched[key] = listing(mesh.vary(on_mesh(ids[0]), self.axes))
            rows = mesh.retype(rows)
            return rows[: len(request.ids)] if leaf.split else rows

        rows = rows_of(self.view, RowRequest(ids, is_listed), read)
        return rows, [*(listed[x] for x in self._trained), *(watched[x] for x in self._watched)]

    def context(self) -> contextlib.AbstractContextManager[object]:
        """The mesh context to read in. If rows stay split, the compiler decides their sharding.

        JAX hands a sharded lookup's ids over in such a context, with no sharding in their type.
        """
        splits = (leaf.split for leaf, _ in self.view.leaves(only_trained=False) if leaf.split)
        split = next(splits, None)
        return mesh.automatic(split.mesh) if split else contextlib.nullcontext()

    def read_all(self, arrays: Arrays, zeros: Sequence[Rows]) -> tuple[jax.Array, list[Batch]]:
        ids = jnp.arange(self.view.num_rows, dtype=jnp.int32)
        rows, listed = self.read(arrays, ids, jnp.ones_like(ids, bool), zeros)
        return rows.reshape(self.view.shape), listed


def materialize(arrays: Arrays, values: Sequence[Operand]) -> list[jax.Array]:
    """`values`, with each view replaced by the whole array that it stands for."""
    known = dict(arrays) if any(isinstance(x, View) for x in values) else {}

    def whole(view: View) -> jax.Array:
        if view in known:
            return known.get(view.whole, known[view])
        eqn = view.eqns[-1]
        with equations.context_of(eqn):
            # XLA may copy a table that it has to slice. But a lookup would not be differentiated.
            is_row_slice = view.recipe and view.recipe.is_row_slice
            if is_row_slice and not any(x.whole in known for x in view.tables):
                result = eqn.outvars[view.output].aval
                reader = Reader(view, view.num_rows, _compat.varying_axes(result), is_live=False)
                known[view] = mesh.retype(reader.read_all(arrays, [])[0], result)
            elif eqn.primitive is wide_tangent_p:  # It is there only for a derivative.
                known[view] = whole(view.operands[0])
            else:
                known[view] = equations.bind(eqn, list(map(whole, view.operands)))[view.output]
        return known[view]

    return [whole(value) if isinstance(value, View) else value for value in values]
