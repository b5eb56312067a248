"""Views: tables after work that waits for their lookup, and is then done on those rows alone."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxops._types import Eqn, Ids, Rows, Shape
from jaxops.autodiff import liveness
from jaxops.kernels.split import Split
from jaxops.tracing.primitives import Trait, has, has_tangent


class Source(NamedTuple):
    """Which rows of an operand go into some rows of a result."""

    row_axes: int
    """With 0, the operand is needed whole."""
    move: Callable[..., tuple[Ids, jax.Array | bool]] | None = None
    """Takes the result's ids and the whole operands. Gives the operand's ids, all in range, and
    whether each gets a gradient. None stands for the same ids."""


class Step(NamedTuple):
    """How to get some rows of an operation's result."""

    sources: Sequence[Source]
    """For its first operands. Any others do not matter."""
    combine: Callable[..., Rows]
    """Takes the result's ids, and the rows or the whole of each operand."""
    keeps_rows: bool = False
    """Whether each row is one of the first operand's, with its values, gradient and memory."""
    is_cut: bool = False
    """Whether it picks a range of rows, so that using all of its result is still a lookup."""


Route: TypeAlias = tuple[tuple["View", int], ...]
"""The steps that moved the ids on the way to an array, each with the operand that it went to."""


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """An array that is never made whole. Without a step, it is a table, or an array beside one."""

    shape: Shape
    row_axes: int
    table: int | None = None
    step: Step | None = None
    operands: tuple["View", ...] = ()
    eqns: tuple[Eqn, ...] = ()
    """The calls around the operation, and last, the operation."""
    output: int = 0
    split: Split | None = None
    """For a table, how the rows that are read of it are to stay split over devices."""

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[: self.row_axes])

    @property
    def row_shape(self) -> Shape:
        return self.shape[self.row_axes :]

    @functools.cached_property
    def depth(self) -> int:
        return 1 + max((x.depth for x in self.operands), default=0)

    @functools.cached_property
    def trained(self) -> dict[int, "View"]:
        """The operands, by position, through which a gradient reaches a table."""
        if not self.step or not has_tangent(self.eqns[-1].outvars[self.output].aval):
            return {}
        outputs = [i == self.output for i in range(len(self.eqns[-1].outvars))]
        live = liveness.live_operands(self.eqns[-1], outputs)
        return {i: x for i, x in enumerate(self.operands) if live[i] and not x.is_frozen}

    @property
    def is_frozen(self) -> bool:
        return self.table is None and not self.trained

    @property
    def is_plain(self) -> bool:
        """Whether its rows are those of one table."""
        if self.step is None:
            return self.table is not None
        return self.step.keeps_rows and self.operands[0].is_plain

    @functools.cached_property
    def cuts(self) -> frozenset[Hashable]:
        """Names for the last cut on each way that a gradient takes to a table."""
        if self.step and self.step.is_cut and self.trained:
            eqn = self.eqns[-1]
            name = self.history()[0].table, eqn.primitive, repr(eqn.params), self.output
            return frozenset([name])
        return frozenset().union(*(x.cuts for x in self.trained.values()))

    def history(self) -> list["View"]:
        """A table that it is trained through, and then each step from that to this."""
        return [*next(iter(self.trained.values())).history(), self] if self.trained else [self]

    def leaves(self, *, only_trained: bool) -> list[tuple["View", Route]]:
        """The tables and arrays that it reads, once for each way in which it moves their ids."""
        seen: set[tuple[View, Route]] = set()

        def visit(view: View, route: Route) -> Iterator[tuple[View, Route]]:
            if (view, route) in seen:
                return
            seen.add((view, route))
            if view.step is None:
                yield view, route
            for i in view.trained if only_trained else range(len(view.operands)):
                yield from visit(view.operands[i], _onward(route, view, i))

        return list(visit(self, ()))


def _onward(route: Route, view: View, operand: int) -> Route:
    assert view.step is not None
    return (*route, (view, operand)) if view.step.sources[operand].move else route


class Place(NamedTuple):
    """The rows to read of a view."""

    ids: Ids
    """All in range."""
    is_listed: jax.Array
    route: Route = ()
    transfers: tuple[Eqn, ...] = ()
    """The `device_put`s that bring the table to the memory in which the model reads it."""


def rows_of(view: View, place: Place, read: Callable[[View, Place], Rows]) -> Rows:
    """Does the view's work on some rows. `read` gives those of a view that has no step."""
    known: dict[tuple[View, Route], Rows] = {}
    count = place.ids.shape[0]

    def rows(view: View, place: Place) -> Rows:
        if (view, place.route) in known:
            return known[view, place.route]
        if view.step is None:
            result = read(view, place)
        else:
            wholes = {i: read(x, place) for i, x in enumerate(view.operands) if not x.row_axes}
            operands = [
                wholes[i]
                if i in wholes
                else jnp.reshape(
                    rows(x, move(view, i, place, list(wholes.values()))),
                    (count, *x.shape[source.row_axes :]),
                )
                for i, (x, source) in enumerate(zip(view.operands, view.step.sources, strict=True))
            ]
            result = view.step.combine(place.ids, *operands)
        known[view, place.route] = result
        return result

    return rows(view, place)


def move(view: View, operand: int, place: Place, wholes: Sequence[jax.Array]) -> Place:
    """The rows of an operand that go into those of the view at `place`."""
    assert view.step is not None
    if changes_memory(view.eqns[-1]):
        place = place._replace(transfers=(view.eqns[-1], *place.transfers))
    if not (to_operand := view.step.sources[operand].move):
        return place
    ids, is_used = to_operand(place.ids, *wholes)
    route = _onward(place.route, view, operand)
    return Place(ids, place.is_listed & is_used, route, place.transfers)


def changes_memory(eqn: Eqn) -> bool:
    types = eqn.invars[:1] + eqn.outvars[:1]
    spaces = {x.aval.memory_space for x in types if isinstance(x.aval, jax.core.ShapedArray)}
    return has(eqn, Trait.KEEPS_VALUES) and len(spaces) > 1
