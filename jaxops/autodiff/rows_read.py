"""Finding the rows that a rewritten loss reads, without running it.

For a table that lists every read, each lookup has a site for that, whether a gradient reaches it or
not. Only the ids of those sites are kept, so all that is computed is the work that leads up to one.

Where that is not possible, the table counts as read whole: if the loss uses it densely, if its rows
choose ids, as in hard-negative mining, or if finding the ids would repeat a side effect.
"""

from collections.abc import Sequence

from jaxops._types import Ids, Leaf, Params
from jaxops.autodiff.differentiate import RewrittenLoss, site_gradient
from jaxops.jaxpr.dead_code import without_dead_code
from jaxops.jaxpr.equations import user_line
from jaxops.rows.batch import Batch, join


class Reads:
    """How a loss reads each of the tables that list every read. They go by their positions."""

    def __init__(self, loss: RewrittenLoss, params: Params, batch: Sequence[Leaf]):
        self._loss, views = loss, loss.traced.views
        self.whole: dict[int, str] = {}
        """For each table that counts as read whole, what the loss does."""
        self.choosers: list[int] = []
        """The `whole` tables that the ids of the others depend on."""
        names = {i: loss.traced.name_of(x) for i, x in views.items() if x.lists_every_read}
        for i, name in names.items():
            if use := loss.dense_uses.get(views[i]):
                operation, eqns = use.blamed
                self.whole[i] = f"reads all of {name}, in {operation} at {user_line(eqns)}"
        while listed := [i for i in names if i not in self.whole]:
            self._listed = listed
            self._pruned = without_dead_code(self._ids, *self._inputs(params, batch))
            used = [i for i, is_used in zip(views, self._pruned.is_used, strict=False) if is_used]
            for i in listed:
                if self._pruned.has_side_effects:
                    self.whole[i] = (
                        f"has a side effect that finding the ids of {names[i]} would repeat"
                    )
                elif i in used:
                    self.whole[i] = f"picks ids by the rows of {names[i]}"
            if self.whole.keys().isdisjoint(listed):
                self.choosers = [i for i in used if i in self.whole]
                return
        self._listed = []

    def ids(self, params: Params, batch: Sequence[Leaf]) -> dict[int, Ids]:
        """For each other table that has a lookup, the ids that are read, with repeats.

        They are right only if the `choosers` are up to date.
        """
        return self._pruned.run(*self._inputs(params, batch)) if self._listed else {}

    def _inputs(self, params: Params, batch: Sequence[Leaf]) -> list[Leaf]:
        tables, dense = self._loss.traced.inputs(params)
        return [*tables.values(), *dense, *batch]

    def _ids(self, *inputs: Leaf) -> dict[int, Ids]:
        loss, parts = self._loss, dict[int, list[Batch]]()
        tables = dict(zip(loss.traced.views.values(), inputs, strict=False))
        _, listings = loss.run(tables, inputs[len(tables) :], loss.zeros(tables))
        for site, listed in zip(loss.rewritten.sites, listings, strict=True):
            if not site.has_gradient and (i := site.table.table) in self._listed:
                batch = site_gradient(site, Batch.of_ids(listed.ids), tables[site.table])
                parts.setdefault(i, []).append(batch)
        return {i: join(batches).ids for i, batches in parts.items()}
