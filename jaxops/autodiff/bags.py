"""Finding the lookups that a model pools, such as `(table[ids] * weights[..., None]).sum(1)`.

A bag is a gather of whole rows, then links that each treat a row as one number, then a sum over
ids. Where nothing else uses the values in between, one equation takes the place of them all.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, Primitive
from jax.extend.core import primitives as p

from jaxops._types import Array, Atom, Eqn, Jaxpr, Rows, Shape
from jaxops.autodiff.gathers import is_of_whole_rows, select_rows
from jaxops.autodiff.pooling import Pooling
from jaxops.autodiff.program import Views
from jaxops.autodiff.views import View
from jaxops.kernels import mesh
from jaxops.kernels.indexing import PAD, is_row
from jaxops.kernels.primitive import FLOATS
from jaxops.tracing.flat import Flat, flatten
from jaxops.tracing.jaxprs import open_jaxpr

bag_p = Primitive("jaxops_bag")
"""Never bound. Its operands are the table and what the plan among its parameters takes."""


class _PerId(NamedTuple):
    """The value at each id: its row times `weights` where `is_read`, and else `instead`."""

    ids: jax.Array
    listed: jax.Array
    is_read: jax.Array
    instead: jax.Array
    weights: jax.Array | None = None


_Read = Callable[[Atom], Array]


@dataclasses.dataclass(frozen=True)
class _Chain:
    """Rows that have been looked up, and have been through some links."""

    table: Atom
    row: Shape
    batch: Shape
    operands: tuple[Atom, ...]
    eqns: tuple[Eqn, ...]
    run: Callable[[_Read], _PerId]
    has_weights: bool = False


class _Numbers(NamedTuple):
    """An operand that has one number for each id, and how to get those from its source."""

    source: Atom
    spread: Callable[[Array], jax.Array]


_Follow = Callable[[Eqn, View], Views]
"""Gives the plain views that an equation makes of its first operand."""


def with_bags(closed: Jaxpr, views: Views, follow: _Follow, may_weigh: bool) -> Flat | None:
    """The jaxpr with a `bag_p` for each bag; None if it has none."""
    pairs = zip(open_jaxpr(closed)[0].invars, views, strict=True)
    finder = _Finder({var: view for var, view in pairs if view and view.is_plain}, follow)
    if not finder.tables:
        return None
    flat = flatten(closed, finder.should_open, finder.visit)
    atoms = (*flat.outvars, *(atom for eqn in flat.eqns for atom in eqn.invars))
    uses = collections.Counter(atom for atom in atoms if not isinstance(atom, Literal))
    changes: dict[int, Eqn | None] = {}
    for chain, end, bag in finder.found:
        if bag.params["has_weights"] and not may_weigh:
            continue
        if all(uses[eqn.outvars[0]] == 1 for eqn in chain.eqns) and id(end) not in changes:
            changes |= {id(eqn): None for eqn in chain.eqns} | {id(end): bag}
    eqns = [new for eqn in flat.eqns if (new := changes.get(id(eqn), eqn)) is not None]
    return flat._replace(eqns=eqns) if changes else None


class _Finder:
    def __init__(self, tables: dict[Atom, View], follow: _Follow):
        self.tables, self.follow = tables, follow
        self.chains: dict[Atom, _Chain] = {}
        self.makers: dict[Atom, Eqn] = {}
        self.found: list[tuple[_Chain, Eqn, Eqn]] = []

    def should_open(self, eqn: Eqn) -> bool:
        return any(x in self.tables or x in self.chains for x in _variables(eqn))

    def visit(self, eqn: Eqn) -> None:
        first = eqn.invars[0] if eqn.invars else None
        if view := None if isinstance(first, Literal) else self.tables.get(first):
            pairs = zip(eqn.outvars, self.follow(eqn, view), strict=False)
            self.tables.update((var, new) for var, new in pairs if new)
            if chain := _start(eqn, view):
                self.chains[eqn.outvars[0]] = chain
        if len(eqn.outvars) != 1:
            return
        (result,) = eqn.outvars
        self.makers[result] = eqn
        for at, atom in enumerate(eqn.invars):
            if isinstance(atom, Literal) or not (chain := self.chains.get(atom)):
                continue
            if (link := _LINKS.get(eqn.primitive)) and (longer := link(self, chain, eqn, at)):
                self.chains[result] = dataclasses.replace(longer, eqns=(*chain.eqns, eqn))
            elif (end := _ENDS.get(eqn.primitive)) and (bag := end(chain, eqn, at)):
                self.found.append((chain, eqn, bag))

    def numbers(self, atom: Atom, batch: Shape) -> _Numbers | None:
        """None unless the operand is the same all along each row."""
        shape, rank = atom.aval.shape, len(batch)
        if set(shape[rank:]) <= {1}:
            own = shape[:rank]
            return _Numbers(atom, lambda x: jnp.broadcast_to(jnp.reshape(x, own), batch))
        maker = None if isinstance(atom, Literal) else self.makers.get(atom)
        if maker is None or maker.primitive is not p.broadcast_in_dim_p:
            return None
        source = maker.invars[0]
        sizes = dict(zip(maker.params["broadcast_dimensions"], source.aval.shape, strict=True))
        if any(size != 1 for axis, size in sizes.items() if axis >= rank):
            return None
        own = tuple(sizes.get(axis, 1) for axis in range(rank))
        return _Numbers(source, lambda x: jnp.broadcast_to(jnp.reshape(x, own), batch))


def _variables(eqn: Eqn) -> list[Atom]:
    return [atom for atom in eqn.invars if not isinstance(atom, Literal)]


def _start(eqn: Eqn, view: View) -> _Chain | None:
    if eqn.primitive is not p.gather_p or not is_of_whole_rows(eqn, view.row_axes):
        return None
    (table, indices), result = eqn.invars, eqn.outvars[0]
    batch, heights = indices.aval.shape[:-1], eqn.params["slice_sizes"][: view.row_axes]
    if set(heights) != {1} or result.aval.shape != (*batch, *view.row_shape):
        return None
    if table.aval.dtype not in FLOATS or not all(type(n) is int and n for n in result.aval.shape):
        return None
    if mesh.is_sharded(result.aval) or view.num_rows < 2:
        return None

    def run(read: _Read) -> _PerId:
        ids, listed, is_read, fill = select_rows(eqn, read(indices), view.row_axes)
        return _PerId(ids, listed, is_read, jnp.full(ids.shape, fill, jnp.float32))

    return _Chain(table, view.row_shape, batch, (indices,), (eqn,), run)


def _then(
    chain: _Chain, operands: Sequence[_Numbers], step: Callable[..., _PerId], **changes: Array
) -> _Chain:
    def run(read: _Read) -> _PerId:
        return step(chain.run(read), *(x.spread(read(x.source)) for x in operands))

    sources = (*chain.operands, *(x.source for x in operands))
    return dataclasses.replace(chain, operands=sources, run=run, **changes)


def _cast(finder: _Finder, chain: _Chain, eqn: Eqn, at: int) -> _Chain | None:
    return chain if eqn.params["new_dtype"] in (jnp.float32, eqn.invars[0].aval.dtype) else None


def _reshape(finder: _Finder, chain: _Chain, eqn: Eqn, at: int) -> _Chain | None:
    shape, row = eqn.outvars[0].aval.shape, chain.row
    batch = shape[: len(shape) - len(row)]
    if (*batch, *row) != shape or eqn.params["dimensions"]:
        return None
    return _then(chain, [], lambda x: jax.tree.map(lambda y: y.reshape(batch), x), batch=batch)


def _scaled(x: _PerId, by: jax.Array, op: Callable[..., jax.Array] = jnp.multiply) -> _PerId:
    by = by.astype(jnp.float32)
    weights = op(1.0 if x.weights is None else x.weights, by)
    return x._replace(weights=weights, instead=op(x.instead, by))


def _scale(finder: _Finder, chain: _Chain, eqn: Eqn, at: int) -> _Chain | None:
    op = jnp.divide if eqn.primitive is p.div_p else jnp.multiply
    factor = finder.numbers(eqn.invars[1 - at], chain.batch)
    is_alike = eqn.invars[at].aval.shape == eqn.outvars[0].aval.shape
    if not (factor and is_alike) or (op is jnp.divide and at == 1):
        return None
    return _then(chain, [factor], lambda x, by: _scaled(x, by, op), has_weights=True)


def _select(finder: _Finder, chain: _Chain, eqn: Eqn, at: int) -> _Chain | None:
    if len(eqn.invars) != 3 or eqn.invars[0].aval.dtype != bool:
        return None
    which, other = (finder.numbers(eqn.invars[i], chain.batch) for i in (0, 3 - at))

    def step(x: _PerId, which: jax.Array, other: jax.Array) -> _PerId:
        keep = which if at == 2 else ~which
        instead = jnp.where(keep, x.instead, other.astype(jnp.float32))
        return x._replace(is_read=x.is_read & keep, instead=instead)

    return _then(chain, [which, other], step) if which and other else None


def _bag(
    chain: _Chain,
    eqn: Eqn,
    others: Sequence[Atom],
    num_bags: int,
    plan: Callable[..., Pooling],
) -> Eqn:
    """`plan` takes what the chain gives, and the values of `others`."""
    operands = (*chain.operands, *others)

    def run(*values: Array) -> Pooling:
        known = {id(atom): value for atom, value in zip(operands, values, strict=True)}
        return plan(chain.run(lambda atom: known[id(atom)]), *values[len(chain.operands) :])

    sizes = {"num_ids": math.prod(chain.batch), "num_bags": num_bags}
    params = {"plan": run, "has_weights": chain.has_weights, **sizes}
    return eqn.replace(primitive=bag_p, invars=[chain.table, *operands], params=params)


def _along_axes(x: _PerId, kept: Sequence[int], summed: Sequence[int]) -> Pooling:
    shape, order = x.ids.shape, (*kept, *summed)
    sizes = [size if axis in kept else 1 for axis, size in enumerate(shape)]
    bags = jnp.arange(math.prod(sizes), dtype=jnp.int32).reshape([shape[axis] for axis in kept])
    bags = jnp.expand_dims(bags, range(len(kept), len(shape)))
    bags = jnp.broadcast_to(bags.transpose(sorted(range(len(order)), key=order.__getitem__)), shape)

    def by_bag(y: jax.Array) -> jax.Array:
        return y.transpose(order).reshape(math.prod(sizes), -1)

    return Pooling(
        ids=by_bag(jnp.where(x.is_read, x.ids, PAD)),
        weights=None if x.weights is None else by_bag(x.weights),
        bags=None,
        finish=_adding(by_bag(jnp.where(x.is_read, 0, x.instead)).sum(1)),
        listed=x.listed,
        listed_weights=x.weights,
        listed_bags=jnp.where(x.is_read, bags, PAD),
    )


def _adding(numbers: jax.Array) -> Callable[[Rows], Rows]:
    return lambda sums: sums + lax.expand_dims(numbers, range(1, sums.ndim))


def _sum(chain: _Chain, eqn: Eqn, at: int) -> Eqn | None:
    summed = eqn.params["axes"]
    if not summed or max(summed) >= len(chain.batch):
        return None
    kept = [axis for axis in range(len(chain.batch)) if axis not in summed]
    num_bags = math.prod(chain.batch[axis] for axis in kept)
    return _bag(chain, eqn, [], num_bags, lambda x: _along_axes(x, kept, summed))


def _dot(chain: _Chain, eqn: Eqn, at: int) -> Eqn | None:
    contracted, paired = eqn.params["dimension_numbers"]
    summed, own, other = contracted[at], (*paired[at], *contracted[at]), eqn.invars[1 - at]
    theirs = (*paired[1 - at], *contracted[1 - at])
    if not summed or max(own) >= len(chain.batch) or other.aval.dtype not in FLOATS:
        return None
    spare = [axis for axis in range(other.aval.ndim) if axis not in theirs]
    if (
        any(other.aval.shape[axis] != 1 for axis in spare)
        or eqn.outvars[0].aval.dtype not in FLOATS
    ):
        return None
    kept = [*paired[at], *(axis for axis in range(len(chain.batch)) if axis not in own)]

    def plan(x: _PerId, weights: jax.Array) -> Pooling:
        order = [axis for _, axis in sorted(zip(own, theirs, strict=True))]
        sizes = [size if axis in own else 1 for axis, size in enumerate(chain.batch)]
        weights = jnp.transpose(weights, (*order, *spare)).reshape(sizes)
        return _along_axes(_scaled(x, jnp.broadcast_to(weights, chain.batch)), kept, summed)

    num_bags = math.prod(chain.batch[axis] for axis in kept)
    return _bag(dataclasses.replace(chain, has_weights=True), eqn, [other], num_bags, plan)


def _segments(chain: _Chain, eqn: Eqn, at: int) -> Eqn | None:
    start, segments = eqn.invars[:2]
    rank, row, num_bags = len(chain.batch), chain.row, start.aval.shape[:1]
    whole_rows = lax.ScatterDimensionNumbers(tuple(range(rank, rank + len(row))), (0,), (0,))
    if at != 2 or eqn.params["dimension_numbers"] != whole_rows or start.aval.shape[1:] != row:
        return None
    if not (type(num_bags[0]) is int and num_bags[0] and segments.aval.dtype == jnp.int32):
        return None

    def plan(x: _PerId, start: jax.Array, segments: jax.Array) -> Pooling:
        x, bags = jax.tree.map(jnp.ravel, (x, segments))
        if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
            bags = jnp.clip(bags, 0, num_bags[0] - 1)
        add = _adding(jax.ops.segment_sum(jnp.where(x.is_read, 0, x.instead), bags, num_bags[0]))
        bags = jnp.where(x.is_read & is_row(bags, num_bags[0]), bags, PAD)

        def finish(sums: Rows) -> Rows:
            return add(sums) + start.astype(sums.dtype)

        return Pooling(x.ids, x.weights, bags, finish, x.listed, x.weights, bags)

    return _bag(chain, eqn, [start, segments], num_bags[0], plan)


_LINKS = {
    p.convert_element_type_p: _cast,
    p.reshape_p: _reshape,
    p.mul_p: _scale,
    p.div_p: _scale,
    p.select_n_p: _select,
}
_ENDS = {p.reduce_sum_p: _sum, p.dot_general_p: _dot, p.scatter_add_p: _segments}
