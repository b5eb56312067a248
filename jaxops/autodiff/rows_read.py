"""Finding the rows that a function reads, without running it.

The function is rewritten as for a gradient, but with every lookup as a site, whether a gradient
reaches it or not. Only the ids that the sites list are kept, so all that is computed is the work
that leads up to a lookup.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxops import _checks
from jaxops._types import Ids, PyTree, Table
from jaxops.autodiff.differentiate import site_gradient
from jaxops.autodiff.rewrite import rewrite
from jaxops.autodiff.rewritten import DenseUse
from jaxops.autodiff.views import View
from jaxops.jaxpr.dead_code import without_dead_code
from jaxops.jaxpr.equations import user_line
from jaxops.rows.batch import Batch, join
from jaxops.sharding.split import split_of


class Reads:
    """How `fun(*tables)` reads each table."""

    def __init__(
        self, fun: Callable[..., PyTree], tables: Sequence[Table], row_axes: Sequence[int]
    ):
        self.dense: dict[int, str] = {}
        """For each table that is read whole, the operation and the line that read it."""

        def using_results(*tables: Table) -> list[jax.Array]:
            results = [x for x in jax.tree.leaves(fun(*tables)) if _checks.is_traced(x)]
            returned = (i for i, table in enumerate(tables) if any(x is table for x in results))
            self.dense = dict.fromkeys(returned, "its result")
            # A result that is work on a whole table must show as a dense use.
            return [jnp.any(x) for x in results if not jnp.issubdtype(x.dtype, jax.dtypes.extended)]

        closed = jax.make_jaxpr(using_results)(*tables)
        self._views: list[View | None] = [
            View(x.shape, k, i, split=split_of(x, k), lists_every_read=True)
            for i, (x, k) in enumerate(zip(tables, row_axes, strict=True))
        ]
        while True:
            try:
                self._rewritten = rewrite(closed, self._views, [False] * len(closed.out_avals))
                return
            except DenseUse as use:
                position = use.view.history()[0].table
                assert position is not None
                operation, eqns = use.blamed
                self.dense.setdefault(position, f"{operation} at {user_line(eqns)}")
                self._views[position] = None

    def ids(self, tables: Sequence[Table]) -> dict[int, Ids]:
        """For each table that has a lookup, by its position, the ids that are read, with repeats.

        Raises:
            DependentIds: If an id comes from rows that are looked up.
        """
        run, is_used = without_dead_code(self._listed, *tables)
        for position, view in enumerate(self._views):
            if view and is_used[position]:
                raise DependentIds(position)
        return run()

    def _listed(self, *tables: Table) -> dict[int, Ids]:
        arrays = {view: x for view, x in zip(self._views, tables, strict=True) if view}
        operands = [view or x for view, x in zip(self._views, tables, strict=True)]
        sites = self._rewritten.sites
        zeros = [site.zeros(arrays[site.table]) for site in sites]
        _, listings = self._rewritten.run(dict(arrays), operands, zeros)
        parts: dict[int, list[Batch]] = {}
        for site, listed in zip(sites, listings, strict=True):
            assert site.table.table is not None
            batch = site_gradient(site, Batch.of_ids(listed.ids), arrays[site.table])
            parts.setdefault(site.table.table, []).append(batch)
        return {position: join(batches).ids for position, batches in parts.items()}


class DependentIds(Exception):
    """Which rows are read depends on the values in rows of the table at `position`."""

    def __init__(self, position: int):
        self.position = position
