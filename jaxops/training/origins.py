"""Which features and params each value of a loss comes from, as far as a lookup must know.

Two things are followed forwards through a jaxpr, and each is a `Mark` on a value:

    a feature's rows    for as long as they are only moved, masked, clamped, cast or joined
    an axis of a param  through any work, for as long as the result still has that axis

So in `softmax(h @ table.T)[:, item]`, the ids are marked as `item`, and the axis that they index as
the rows of `table`. The rewriter could not tell: it follows only tables, and only row-wise work.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend.core import primitives as p

from jaxops import _compat
from jaxops._tree import split_list
from jaxops._types import Eqn, Jaxpr, Leaf, Shape, Var
from jaxops.jaxpr import equations
from jaxops.jaxpr.axes import Move, follow_axis
from jaxops.jaxpr.dataflow import Number, fold
from jaxops.jaxpr.graph import graph_of
from jaxops.jaxpr.primitives import Trait, has, is_copy, passes_on
from jaxops.jaxpr.shard_maps import inside
from jaxops.jaxpr.variables import is_of, shape_of


class Span(NamedTuple):
    axis: int
    start: int
    stop: int


class Mark(NamedTuple):
    is_ids: bool
    kind: object
    """Marks of one kind and place count as one, which keeps their number small."""
    spans: tuple[Span, ...] = ()
    """The part of the value that is marked. An axis of a param has one span, which is that axis."""


class OneHot(NamedTuple):
    """The kind of an axis that holds a one-hot code of some ids."""

    ids: object


POSITIONS = object()
"""The kind of ids that count along an axis, as those of `arange` do."""
Marks: TypeAlias = dict[Mark, str]
"""Each with the name of its feature or param."""


class Origin(NamedTuple):
    marks: Marks
    number: Number = None
    is_mask: bool = False
    """Whether it is bools, or a copy of bools."""

    def params_on(self, axis: int) -> Marks:
        return {
            x: name for x, name in self.marks.items() if not x.is_ids and x.spans[0].axis == axis
        }

    def ids_at(self, axis: int | None = None, position: int = 0) -> Marks:
        """The ids that may be at this position of this axis, or anywhere."""

        def is_there(mark: Mark) -> bool:
            return all(x.start <= position < x.stop for x in mark.spans if x.axis == axis)

        return {x: name for x, name in self.marks.items() if x.is_ids and is_there(x)}


Visit: TypeAlias = Callable[[Eqn, list[Origin], bool], Eqn | None]
"""Sees each equation with no body, the origins of its operands, and whether it can be replaced."""


def of_param(shape: Shape, name: str, kind_of_axis: Callable[[int], object]) -> Origin:
    spans = (Span(axis, 0, size) for axis, size in enumerate(shape))
    return Origin({Mark(False, kind_of_axis(x.axis), (x,)): name for x in spans})


class Follower(NamedTuple):
    of_constant: Callable[[Var, Leaf, Number], Origin]
    visit: Visit
    may_replace: bool = True

    def follow(self, closed: Jaxpr, inputs: Sequence[Origin]) -> tuple[Jaxpr, list[Origin]]:
        """The jaxpr, with the equations that `visit` gave, and the origins of its results."""
        graph, eqns = graph_of(closed), list(_compat.open_jaxpr(closed)[0].eqns)
        known = {
            var: self.of_constant(var, x, graph.number(var)) for var, x in graph.constants.items()
        }
        known.update(zip(graph.inputs, inputs, strict=True))
        is_changed = False
        for i, eqn in enumerate(graph.eqns):
            new, results = self._equation(eqn, [known[var] for var in eqn.invars])
            known.update(zip(eqn.outvars, results, strict=True))
            if new is not None:
                eqns[i], is_changed = new.replace(invars=eqns[i].invars, outvars=eqn.outvars), True
        new = _compat.with_eqns(closed, eqns) if is_changed else closed
        return new, [known[var] for var in graph.outputs]

    def _equation(self, eqn: Eqn, operands: list[Origin]) -> tuple[Eqn | None, list[Origin]]:
        if eqn.primitive is p.cond_p:
            bodies = eqn.params["branches"]
            new, options = zip(*(self.follow(x, operands[1:]) for x in bodies), strict=True)
            return _with_bodies(eqn, bodies, new), [*map(_either, *options)]
        if eqn.primitive is p.scan_p:
            return self._scan(eqn, operands)
        if eqn.primitive is p.while_p:
            return self._while(eqn, operands)
        if eqn.primitive.name == "shard_map":
            return self._shard_map(eqn, operands)
        if has(eqn, Trait.CALL | Trait.CUSTOM_CALL):
            graph = graph_of(body := _compat.bodies(eqn)[0])
            if (len(graph.inputs), len(graph.outputs)) == (len(eqn.invars), len(eqn.outvars)):
                # The rules of a custom call would not change along with its body.
                may_replace = self.may_replace and not has(eqn, Trait.CUSTOM_CALL)
                own, results = self._replace(may_replace=may_replace).follow(body, operands)
                return _with_bodies(eqn, [body], [own]), results
        results = [_result(eqn, operands, i) for i in range(len(eqn.outvars))]
        return self.visit(eqn, operands, self.may_replace), results

    def _shard_map(self, eqn: Eqn, operands: list[Origin]) -> tuple[Eqn | None, list[Origin]]:
        body = eqn.params["jaxpr"]
        new, results = inside(eqn, lambda: self.follow(body, operands))
        return _with_bodies(eqn, [body], [new]), results

    def _scan(self, eqn: Eqn, operands: list[Origin]) -> tuple[Eqn | None, list[Origin]]:
        body, (num_consts, num_carry) = eqn.params["jaxpr"], _compat.scan_split(eqn)
        consts, carry, xs = split_list(operands, [num_consts, num_carry, len(operands)])
        new, results = self._loop(body, consts, carry, [_restacked(x, -1) for x in xs])
        scanned = {mark: name for x in xs for mark, name in x.params_on(0).items()}
        ys = [Origin(scanned | _restacked(y, 1).marks) for y in results[num_carry:]]
        return _with_bodies(eqn, [body], [new]), [*results[:num_carry], *ys]

    def _while(self, eqn: Eqn, operands: list[Origin]) -> tuple[Eqn | None, list[Origin]]:
        bodies = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        first = eqn.params["cond_nconsts"]
        last = first + eqn.params["body_nconsts"]
        body, carry = self._loop(bodies[1], operands[first:last], operands[last:], [])
        test, _ = self.follow(bodies[0], [*operands[:first], *carry])
        return _with_bodies(eqn, bodies, [test, body]), carry

    def _loop(
        self, body: Jaxpr, consts: list[Origin], carry: list[Origin], xs: list[Origin]
    ) -> tuple[Jaxpr, list[Origin]]:
        """Follows the body until its carry gains no more marks."""
        carry = [Origin(x.marks) for x in carry]
        while True:
            new, results = self.follow(body, [*consts, *carry, *xs])
            wider = list(map(_widened, carry, results, graph_of(body).outputs))
            if all(a.marks.keys() == b.marks.keys() for a, b in zip(carry, wider, strict=True)):
                return new, [*carry, *results[len(carry) :]]
            carry = wider


def _with_bodies(eqn: Eqn, old: Sequence[Jaxpr], new: Sequence[Jaxpr]) -> Eqn | None:
    if all(a is b for a, b in zip(old, new, strict=True)):
        return None
    own = _compat.with_bodies(eqn, old, new)
    return own or equations.call_of(eqn, lambda *x: graph_of(new[0]).evaluate(x))


def _either(*options: Origin) -> Origin:
    return Origin(functools.reduce(lambda a, b: b | a, (x.marks for x in options)))


def _widened(old: Origin, new: Origin, var: Var) -> Origin:
    """A mark that a turn of a loop has brought or moved may end up anywhere along its axes."""

    def anywhere(mark: Mark) -> Mark:
        spans = (Span(x.axis, 0, shape_of(var)[x.axis]) for x in mark.spans)
        return mark._replace(spans=tuple(spans))

    added = {anywhere(mark): name for mark, name in new.marks.items() if mark not in old.marks}
    return Origin(added | old.marks)


def _restacked(origin: Origin, change: int) -> Origin:
    """The origin after the value has gained or lost a first axis."""
    marks = {}
    for mark, name in origin.marks.items():
        spans = tuple(x._replace(axis=x.axis + change) for x in mark.spans if x.axis + change >= 0)
        if spans or mark.is_ids:
            marks[mark._replace(spans=spans)] = name
    return Origin(marks)


def _result(eqn: Eqn, operands: list[Origin], output: int) -> Origin:
    numbers, marks = [x.number for x in operands], _new_marks(eqn, operands)
    for k, operand in enumerate(operands):
        for mark, name in operand.marks.items():
            is_masked = eqn.primitive is p.mul_p and operands[1 - k].is_mask
            if mark.is_ids and not (passes_on(eqn, k, output) or is_masked):
                continue
            if has(eqn, Trait.KEEPS_VALUES):
                marks.setdefault(mark, name)
                continue
            spans = [*mark.spans, *(_own_part(eqn, k, mark) if mark.is_ids else ())]
            moved = [_moved(x, follow_axis(eqn, k, x.axis, output, numbers)) for x in spans]
            if any(jax.core.max_dim(x.stop - x.start, 0) == 0 for x in moved):
                continue
            kept = [x for x in moved if x.axis is not None]
            if mark.is_ids and eqn.primitive.name == "stack":
                kept.append(Span(eqn.params["axis"], k, k + 1))
            if kept or mark.is_ids:
                kept.sort(key=lambda x: x.axis)
                marks.setdefault(mark._replace(spans=tuple(kept)), name)
    is_mask = is_of(eqn.outvars[output], np.bool_) or (is_copy(eqn) and operands[0].is_mask)
    return Origin(marks, fold(eqn, numbers), is_mask)


def _new_marks(eqn: Eqn, operands: list[Origin]) -> Marks:
    """Comparing ids with the positions along an axis makes that axis a one-hot code of the ids."""
    if eqn.primitive is p.iota_p:
        axis = eqn.params["dimension"]
        return {Mark(True, POSITIONS, (Span(axis, 0, eqn.params["shape"][axis]),)): ""}
    pairs = itertools.permutations(operands) if eqn.primitive is p.eq_p else ()
    return {
        Mark(False, OneHot(mark.kind), positions.spans): name
        for a, b in pairs
        for positions in a.ids_at()
        if positions.kind is POSITIONS and len(positions.spans) == 1
        for mark, name in b.ids_at().items()
    }


def _own_part(eqn: Eqn, operand: int, mark: Mark) -> list[Span]:
    """A model may join its features, and then look each part up in a table of its own."""
    if eqn.primitive is not p.concatenate_p:
        return []
    axis = eqn.params["dimension"]
    has_span = any(x.axis == axis for x in mark.spans)
    return [] if has_span else [Span(axis, 0, shape_of(eqn.invars[operand])[axis])]


def _moved(span: Span, move: Move) -> Span:
    axis: Leaf = move.axis
    if move.shift is None:
        return Span(axis, 0, move.length)
    start, stop = span.start + move.shift, span.stop + move.shift
    return Span(axis, jax.core.max_dim(start, 0), jax.core.min_dim(stop, move.length))
