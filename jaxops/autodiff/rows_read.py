"""Finding the rows that a function reads, without running it.

The function is rewritten as for a gradient, but with every lookup as a site, whether a gradient
reaches it or not. Only the ids that the sites list are kept, so all that is computed is the work
that leads up to a lookup.

Where that is not possible, the table counts as read whole: if the function uses it densely, if its
rows choose ids, as in hard-negative mining, or if finding the ids would repeat a side effect.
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
        self,
        fun: Callable[..., PyTree],
        tables: Sequence[Table],
        row_axes: Sequence[int],
        names: Sequence[str],
    ):
        self.whole: dict[int, str] = {}
        """For each table that counts as read whole, by its position, what the function does."""
        self._names = names
        self._views: list[View | None] = [
            View(x.shape, k, i, split=split_of(x, k), lists_every_read=True)
            for i, (x, k) in enumerate(zip(tables, row_axes, strict=True))
        ]

        def using_results(*tables: Table) -> list[jax.Array]:
            results = [x for x in jax.tree.leaves(fun(*tables)) if _checks.is_traced(x)]
            for i, table in enumerate(tables):
                if any(x is table for x in results):
                    self._give_up(i, f"reads all of {names[i]}, in its result")
            # A result that is work on a whole table must show as a dense use.
            return [jnp.any(x) for x in results if not jnp.issubdtype(x.dtype, jax.dtypes.extended)]

        self._closed = jax.make_jaxpr(using_results)(*tables)
        while any(self._views) and not self._follow(tables):
            pass

    def ids(self, tables: Sequence[Table]) -> dict[int, Ids]:
        """For each table that has a lookup, by its position, the ids that are read, with repeats.

        The ids may depend on the values in the `whole` tables, and on no others.
        """
        return self._pruned.run(*tables) if any(self._views) else {}

    @property
    def choosers(self) -> list[int]:
        """The `whole` tables that the ids of the others depend on."""
        return [i for i in self.whole if any(self._views) and self._pruned.is_used[i]]

    def _follow(self, tables: Sequence[Table]) -> bool:
        """Whether the ids of all remaining tables can be found. If not, it gives up on some."""
        try:
            is_live = [False] * len(self._closed.out_avals)
            self._rewritten = rewrite(self._closed, self._views, is_live)
        except DenseUse as use:
            i, (operation, eqns) = use.view.history()[0].table, use.blamed
            assert i is not None
            self._give_up(i, f"reads all of {self._names[i]}, in {operation} at {user_line(eqns)}")
            return False
        self._pruned, num_whole = without_dead_code(self._listed, *tables), len(self.whole)
        for i, (view, name) in enumerate(zip(self._views, self._names, strict=True)):
            if view and self._pruned.has_side_effects:
                self._give_up(i, f"has a side effect that finding the ids of {name} would repeat")
            elif view and self._pruned.is_used[i]:
                self._give_up(i, f"picks ids by the rows of {name}")
        return len(self.whole) == num_whole

    def _give_up(self, position: int, reason: str) -> None:
        self._views[position], self.whole[position] = None, reason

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
