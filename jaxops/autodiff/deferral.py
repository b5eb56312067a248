"""Making views of an equation's results, if it can wait for a lookup.

In `(table * mask)[ids]`, the product need not be computed for the whole table. It is deferred: its
result is a view, and the lookup later multiplies just the rows that it reads. The other operand,
`mask`, is read by row too, so it becomes a view as well, which is said to be *beside* the table.
"""

import functools
import math
from collections.abc import Mapping, Sequence

from jax.extend.core import primitives as p

from jaxops._types import Eqn, Var
from jaxops.autodiff.row_wise import Rule
from jaxops.autodiff.views import Recipe, Source, View, changes_memory
from jaxops.jaxpr.variables import holds_array, shape_of
from jaxops.rows.indexing import PAD

MAX_DEPTH = 100
"""The longest chain of deferred work. Views are read by recursion, which Python limits."""
# Work on an array beside a table is deferred for at most this many operations, which is enough for
# a mask or a cast. Going further would compute again what the model needs whole anyway.
_DEPTH_BESIDE = 8


class Capture:
    """Makes views of the ordinary arrays that a table meets.

    The work that computes such an array is deferred too, where it can be. Otherwise a mask that is
    broadcast would be as large as the table.
    """

    def __init__(self, rule: Rule, makers: Mapping[Var, Eqn]):
        self.rule, self.makers = rule, makers
        self.variables: dict[View, Var] = {}
        """For each view that has no recipe, the variable that holds its array."""
        self._made: dict[tuple[Var, int], View] = {}

    def view(self, var: Var, row_axes: int, depth: int = _DEPTH_BESIDE) -> View:
        if (var, row_axes) not in self._made:
            made = self._deferred(var, row_axes, depth) if row_axes and depth else None
            if made is None:
                made = View(shape_of(var), row_axes)
                self.variables[made] = var
            self._made[var, row_axes] = made
        return self._made[var, row_axes]

    def _deferred(self, var: Var, row_axes: int, depth: int) -> View | None:
        eqn = self.makers.get(var)
        if eqn is None or changes_memory(eqn) or not _has_ids(var, row_axes):
            return None
        if not all(map(holds_array, eqn.invars)):
            return None
        output = eqn.outvars.index(var)
        if not (recipe := self.rule(eqn, output, row_axes)):
            return None
        pairs = zip(eqn.invars, recipe.sources, strict=False)
        operands = tuple(self.view(x, source.row_axes, depth - 1) for x, source in pairs)
        view = View(shape_of(var), row_axes, None, recipe, operands, (eqn,), output)
        return None if view.has_too_many_index_maps else view


def defer(
    eqn: Eqn, views: Sequence[View | None], capture: Capture, callers: Sequence[Eqn] = ()
) -> list[View] | None:
    """A view for each result; None unless all can wait."""
    if max(view.depth for view in views if view) >= MAX_DEPTH or not eqn.outvars:
        return None
    make = functools.partial(_defer_output, (*callers, eqn), views, capture)
    results = [view for output in range(len(eqn.outvars)) if (view := make(output))]
    return results if len(results) == len(eqn.outvars) else None


def _defer_output(
    eqns: tuple[Eqn, ...], views: Sequence[View | None], capture: Capture, output: int
) -> View | None:
    eqn, result = eqns[-1], eqns[-1].outvars[output]
    is_box = not holds_array(result)
    if is_box and len(views) != 1:
        return None
    shape = views[0].shape if is_box and views[0] else shape_of(result)
    for k in range(1, len(shape) + 1):
        recipe = capture.rule(eqn, output, k) if _has_ids(result, k) else None
        if recipe and (kept := _kept(eqn, recipe, views)):
            operands = tuple(
                view or capture.view(var, source.row_axes)
                for view, var, source in zip(kept, eqn.invars, recipe.sources, strict=False)
            )
            return View(shape, k, None, recipe, operands, eqns, output)
    return None


def _kept(eqn: Eqn, recipe: Recipe, views: Sequence[View | None]) -> list[View | None] | None:
    """The operands that can stay views, because the recipe reads them by their own rows.

    Any other is None, and will be made whole. That is allowed only if no gradient reaches a table
    through it, and otherwise the whole result is None.
    """

    def fits(view: View, source: Source) -> bool:
        # Under vmap, a cond repeats the table for each example and runs both branches. Deferring
        # that would list the rows of the branch that is not taken.
        if source.move and eqn.primitive is p.broadcast_in_dim_p:
            return False
        return source.row_axes > 0 and math.prod(view.shape[: source.row_axes]) == view.num_rows

    pairs = list(zip(views, recipe.sources, strict=False))
    kept = [view if view and fits(view, source) else None for view, source in pairs]
    is_lost = (
        view and not view.is_frozen and view not in kept[i : i + 1]
        for i, (view, _) in enumerate(pairs)
    )
    return kept if any(kept) and not any(is_lost) else None


def _has_ids(var: Var, row_axes: int) -> bool:
    shape = shape_of(var)
    return all(isinstance(size, int) for size in shape) and math.prod(shape[:row_axes]) <= PAD
