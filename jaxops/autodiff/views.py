"""Views: tables after work that waits for their lookup, and is then done on those rows alone.

A view is a small graph. Its leaves are tables and the arrays that they meet, and each other node
has a `Recipe`, which says which rows of its operands make a row of its own, and how. A lookup takes
its ids down that graph, and brings the rows back up:

    jnp.tanh(table[1:])[ids]    is read as    jnp.tanh(table[ids + 1])

A view is *frozen* if no gradient reaches a table through it, and *plain* if its rows are a table's
own. A *row slice*, such as `table[:n]`, counts as a lookup if it is used whole.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxops._types import Eqn, Ids, Rows, Shape
from jaxops.autodiff import liveness
from jaxops.jaxpr.primitives import Trait, has
from jaxops.jaxpr.variables import has_tangent, holds_array
from jaxops.sharding.split import Split


class Source(NamedTuple):
    """Which rows of an operand go into some rows of a result."""

    row_axes: int
    """With 0, the operand is needed whole."""
    move: Callable[..., tuple[Ids, jax.Array | bool]] | None = None
    """Maps the result's ids to the operand's; None if they are the same.

    It also takes the operands that are needed whole. It gives ids that are all in range, and
    whether each gets a gradient.
    """
    shift: int | None = None
    """The number that `move` adds to each id, if that is all that it does."""


class Recipe(NamedTuple):
    """How to get some rows of an operation's result."""

    sources: Sequence[Source]
    """One for each of the operation's leading operands. The rows need no later operand."""
    combine: Callable[..., Rows]
    """Takes the result's ids, and the rows or the whole of each operand."""
    keeps_rows: bool = False
    """Whether each row is one of the first operand's, with its values, gradient and memory."""
    is_row_slice: bool = False
    """Whether it picks a range of rows, so that using all of its result is still a lookup."""


IndexMap: TypeAlias = tuple[tuple["View", int] | int, ...]
"""How a view's ids become those of an array that it reads, as a list of steps.

A step is a view and the position of one of its operands, or else an offset that is added to each
id. Consecutive offsets are summed, so `(x[1:])[1:]` and `x[2:]` have the same index map.
"""
_Leaves: TypeAlias = tuple[tuple["View", IndexMap], ...]

# An array is read once for each index map. A view may have more index maps than this only if it has
# as many operations, so that its cost stays linear in the size of the model.
_MAX_INDEX_MAPS = 256


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """An array that is never made whole. With no recipe, it is a table or an array beside one."""

    shape: Shape
    row_axes: int
    table: int | None = None
    recipe: Recipe | None = None
    operands: tuple["View", ...] = ()
    eqns: tuple[Eqn, ...] = ()
    """The calls around the operation, and last, the operation."""
    output: int = 0
    split: Split | None = None
    """For a table, how the rows that are read of it are to stay split over devices."""
    lists_every_read: bool = False
    """For a table, whether all that is read of it is listed too, with or without a gradient."""

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[: self.row_axes])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_shape(self) -> Shape:
        return self.shape[self.row_axes :]

    @functools.cached_property
    def depth(self) -> int:
        return 1 + max((x.depth for x in self.operands), default=0)

    @functools.cached_property
    def tables(self) -> tuple["View", ...]:
        """The tables that it draws on. A plain view has one."""
        own = (self,) if self.table is not None else ()
        return tuple(dict.fromkeys((*own, *(table for x in self.operands for table in x.tables))))

    @property
    def is_watched(self) -> bool:
        return any(x.lists_every_read for x in self.tables)

    @functools.cached_property
    def whole(self) -> "View":
        """A table with a dense gradient has a second array under this key, for its dense uses."""
        return dataclasses.replace(self)

    @functools.cached_property
    def trained(self) -> dict[int, "View"]:
        """The operands, by position, through which a gradient reaches a table."""
        if not self.recipe or not has_tangent(self.eqns[-1].outvars[self.output].aval):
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
        if self.recipe is None:
            return self.table is not None
        return self.recipe.keeps_rows and self.operands[0].is_plain

    @functools.cached_property
    def row_slices(self) -> frozenset[Hashable]:
        """The first row slice on each path from this view to a table that is trained or watched.

        Each is named by its table and its equation's parameters, since the next pass of the rewrite
        makes new views, and has to know the slice again.
        """
        if self.recipe and self.recipe.is_row_slice and (self.trained or self.is_watched):
            eqn = self.eqns[-1]
            name = self.tables[0].table, eqn.primitive, repr(eqn.params), self.output
            return frozenset([name])
        followed = (x for i, x in enumerate(self.operands) if i in self.trained or x.is_watched)
        return frozenset().union(*(x.row_slices for x in followed))

    def history(self, table: "View") -> list["View"]:
        """The table, each view between, and last this view. A gradient's path is preferred."""
        paths = (x for x in (*self.trained.values(), *self.operands) if table in x.tables)
        return [self] if self is table else [*next(paths).history(table), self]

    def leaves(self, *, only_trained: bool) -> _Leaves:
        """The tables and arrays that it reads, each once for every index map into it."""
        return self._trained_leaves if only_trained else self._all_leaves

    @property
    def has_too_many_index_maps(self) -> bool:
        """Whether the index maps into an array have multiplied, as over the layers of a stencil."""
        most = max(collections.Counter(leaf for leaf, _ in self._all_leaves).values(), default=0)
        return most > _MAX_INDEX_MAPS and most > len(self._parts)

    @functools.cached_property
    def _all_leaves(self) -> _Leaves:
        return self._leaves_through(range(len(self.operands)), only_trained=False)

    @functools.cached_property
    def _trained_leaves(self) -> _Leaves:
        return self._leaves_through(self.trained, only_trained=True)

    @functools.cached_property
    def _parts(self) -> frozenset["View"]:
        return frozenset([self]).union(*(x._parts for x in self.operands))

    def _leaves_through(self, operands: Iterable[int], only_trained: bool) -> _Leaves:
        if self.recipe is None:
            return ((self, ()),)
        found = (
            (leaf, _composed(_step_to(self, i), index_map))
            for i in operands
            for leaf, index_map in self.operands[i].leaves(only_trained=only_trained)
        )
        return tuple(dict.fromkeys(found))


def _step_to(view: View, operand: int) -> IndexMap:
    """The index map from a view to one of its operands."""
    assert view.recipe is not None
    source = view.recipe.sources[operand]
    if source.move is None or source.shift == 0:
        return ()
    return ((view, operand),) if source.shift is None else (source.shift,)


def _composed(first: IndexMap, second: IndexMap) -> IndexMap:
    if first and second and isinstance(first[-1], int) and isinstance(second[0], int):
        return (*first[:-1], first[-1] + second[0], *second[1:])
    return (*first, *second)


class RowRequest(NamedTuple):
    """The rows to read of a view."""

    ids: Ids
    """All in range."""
    is_listed: jax.Array
    index_map: IndexMap = ()
    transfers: tuple[Eqn, ...] = ()
    """The `device_put`s that bring the table to the memory in which the model reads it."""


def rows_of(view: View, request: RowRequest, read: Callable[[View, RowRequest], Rows]) -> Rows:
    """Does the view's work on some rows. `read` gives those of a view that has no recipe."""
    known: dict[tuple[View, IndexMap], Rows] = {}
    count = request.ids.shape[0]

    def rows(view: View, request: RowRequest) -> Rows:
        if (view, request.index_map) in known:
            return known[view, request.index_map]
        if view.recipe is None:
            result = read(view, request)
        else:
            wholes = {i: read(x, request) for i, x in enumerate(view.operands) if not x.row_axes}
            operands = [
                wholes[i]
                if i in wholes
                else jnp.reshape(
                    rows(x, move(view, i, request, list(wholes.values()))),
                    (count, *x.shape[source.row_axes :]),
                )
                for i, (x, source) in enumerate(
                    zip(view.operands, view.recipe.sources, strict=True)
                )
            ]
            result = view.recipe.combine(request.ids, *operands)
        known[view, request.index_map] = result
        return result

    return rows(view, request)


def move(view: View, operand: int, request: RowRequest, wholes: Sequence[jax.Array]) -> RowRequest:
    """The rows of an operand that go into those of the view at `request`."""
    assert view.recipe is not None
    if changes_memory(view.eqns[-1]):
        request = request._replace(transfers=(view.eqns[-1], *request.transfers))
    if not (to_operand := view.recipe.sources[operand].move):
        return request
    ids, is_used = to_operand(request.ids, *wholes)
    index_map = _composed(request.index_map, _step_to(view, operand))
    return RowRequest(ids, request.is_listed & is_used, index_map, request.transfers)


def changes_memory(eqn: Eqn) -> bool:
    types = eqn.invars[:1] + eqn.outvars[:1]
    spaces = {x.aval.memory_space for x in types if holds_array(x)}
    return has(eqn, Trait.KEEPS_VALUES) and len(spaces) > 1
