"""Finding the lookups that a model pools, such as `(table[ids] * weights[..., None]).sum(1)`.

A bag is a gather of whole rows, then links that each treat a row as one number, then a sum over
ids. Where nothing else uses the values in between, one equation takes the place of them all.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Primitive
from jax.extend.core import primitives as p

from jaxops._types import Array, Atom, Eqn, Ids, Jaxpr, Rows
from jaxops.autodiff import chains
from jaxops.autodiff.chains import Chain, PerId
from jaxops.autodiff.factors import Origins
from jaxops.autodiff.pooling import Pooling
from jaxops.autodiff.rewritten import Listing, Views
from jaxops.autodiff.views import View
from jaxops.backends.kernel import FLOATS
from jaxops.jaxpr.flat import Flat, flatten
from jaxops.jaxpr.jaxprs import open_jaxpr
from jaxops.jaxpr.parameters import is_understood
from jaxops.rows.indexing import PAD, is_row

bag_p = Primitive("jaxops_bag")
"""Never bound. Its operands are the table and what the plan among its parameters takes."""

_Follow = Callable[[Eqn, View], Views]
"""Gives the plain views that an equation makes of its first operand."""


def with_bags(closed: Jaxpr, views: Views, follow: _Follow, may_weigh: bool) -> Flat | None:
    """The jaxpr with a `bag_p` for each bag; None if it has none."""
    jaxpr, _ = open_jaxpr(closed)
    pairs = zip(jaxpr.invars, views, strict=True)
    tables = {var: view for var, view in pairs if view and view.is_plain}
    if not tables:
        return None
    finder = _Finder(tables, follow, Origins(jaxpr))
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
    def __init__(self, tables: dict[Atom, View], follow: _Follow, origins: Origins):
        self.tables, self.follow, self.origins = tables, follow, origins
        self.chains: dict[Atom, Chain] = {}
        self.found: list[tuple[Chain, Eqn, Eqn]] = []

    def should_open(self, eqn: Eqn) -> bool:
        variables = (atom for atom in eqn.invars if not isinstance(atom, Literal))
        return any(x in self.tables or x in self.chains for x in variables)

    def visit(self, eqn: Eqn) -> None:
        self.origins.visit(eqn)
        first = eqn.invars[0] if eqn.invars else None
        if view := None if isinstance(first, Literal) else self.tables.get(first):
            pairs = zip(eqn.outvars, self.follow(eqn, view), strict=False)
            self.tables.update((var, new) for var, new in pairs if new)
            if chain := chains.start(eqn, view):
                self.chains[eqn.outvars[0]] = chain
        for at, atom in enumerate(eqn.invars):
            chain = None if isinstance(atom, Literal) else self.chains.get(atom)
            if not (chain and is_understood(eqn)):
                continue
            link, end = chains.LINKS.get(eqn.primitive), _ENDS.get(eqn.primitive)
            if link and (longer := link(self.origins, chain, eqn, at)):
                self.chains[eqn.outvars[0]] = dataclasses.replace(longer, eqns=(*chain.eqns, eqn))
            elif end and (bag := end(self.origins, chain, eqn, at)):
                self.found.append((chain, eqn, bag))


def _bag(
    chain: Chain, eqn: Eqn, others: Sequence[Atom], num_bags: int, plan: Callable[..., Pooling]
) -> Eqn:
    """`plan` takes what the chain gives, and the values of `others`."""
    operands = (*chain.operands, *others)

    def run(*values: Array) -> Pooling:
        known = {id(atom): value for atom, value in zip(operands, values, strict=True)}
        return plan(chain.run(lambda atom: known[id(atom)]), *values[len(chain.operands) :])

    sizes = {"num_ids": math.prod(chain.batch), "num_bags": num_bags}
    params = {"plan": run, "has_weights": chain.has_weights, **sizes}
    return eqn.replace(primitive=bag_p, invars=[chain.table, *operands], params=params)


def _listing(chain: Chain, x: PerId, bags: Ids) -> Listing:
    """A row that is not read has no bag, and so a gradient of zero.

    If it met a weight that is not finite before it was dropped, JAX multiplies that zero to NaN.
    """
    if x.weights is None or not chain.drops_weighted_rows:
        return Listing(x.listed, jnp.where(x.is_read, bags, PAD), x.weights)
    is_nan = ~(x.is_read | jnp.isfinite(x.weights))
    bags = jnp.where(x.is_read, bags, jnp.where(is_nan, 0, PAD))
    return Listing(x.listed, bags, jnp.where(is_nan, np.nan, x.weights))


def _dropped(chain: Chain, x: PerId) -> Ids | None:
    is_needed = chain.drops_weighted_rows and chain.is_learned
    return jnp.where(x.is_read, PAD, x.ids) if is_needed else None


def _adding(numbers: jax.Array) -> Callable[[Rows], Rows]:
    return lambda sums: sums + lax.expand_dims(numbers, range(1, sums.ndim))


def _along_axes(chain: Chain, eqn: Eqn, kept: Sequence[int], summed: Sequence[int]) -> Eqn | None:
    """The bag that sums over some axes of the ids, and has the others in the order of `kept`."""
    shape, order = chain.batch, (*kept, *summed)
    num_bags = math.prod(shape[axis] for axis in kept)
    # With one id in each bag there is nothing to gain, and a sum from 0 would turn -0 into +0.
    if num_bags == math.prod(shape):
        return None

    def by_bag(y: jax.Array) -> jax.Array:
        return y.transpose(order).reshape(num_bags, -1)

    def plan(x: PerId) -> Pooling:
        bags = jnp.arange(num_bags, dtype=jnp.int32).reshape([shape[axis] for axis in kept])
        bags = jnp.expand_dims(bags, range(len(kept), len(shape)))
        bags = jnp.broadcast_to(bags.transpose(np.argsort(order).tolist()), shape)
        ids, weights, dropped = jax.tree.map(
            by_bag, (jnp.where(x.is_read, x.ids, PAD), x.weights, _dropped(chain, x))
        )
        finish = _adding(by_bag(x.instead).sum(1))
        return Pooling(ids, weights, None, finish, _listing(chain, x, bags), dropped)

    return _bag(chain, eqn, [], num_bags, plan)


def _sum(origins: Origins, chain: Chain, eqn: Eqn, at: int) -> Eqn | None:
    summed, rank = eqn.params["axes"], len(chain.batch)
    if any(axis >= rank for axis in summed):
        return None
    return _along_axes(chain, eqn, [axis for axis in range(rank) if axis not in summed], summed)


def _dot(origins: Origins, chain: Chain, eqn: Eqn, at: int) -> Eqn | None:
    contracted, paired = eqn.params["dimension_numbers"]
    summed, own, other = contracted[at], (*paired[at], *contracted[at]), eqn.invars[1 - at]
    theirs = (*paired[1 - at], *contracted[1 - at])
    spare = [axis for axis in range(other.aval.ndim) if axis not in theirs]
    if any(axis >= len(chain.batch) for axis in own) or any(
        other.aval.shape[i] != 1 for i in spare
    ):
        return None
    # A precision is only a least one. An algorithm prescribes how the operands are rounded.
    has_algorithm = not isinstance(eqn.params["precision"], tuple | None)
    if has_algorithm or not {other.aval.dtype, eqn.outvars[0].aval.dtype} <= FLOATS:
        return None
    sizes = tuple(size if axis in own else 1 for axis, size in enumerate(chain.batch))
    order = (*(axis for _, axis in sorted(zip(own, theirs, strict=True))), *spare)
    weighted = chain.scaled(origins.describe(other, sizes)._replace(order=order), jnp.multiply)
    kept = [*paired[at], *(axis for axis in range(len(chain.batch)) if axis not in own)]
    return _along_axes(weighted, eqn, kept, summed) if weighted else None


def _segments(origins: Origins, chain: Chain, eqn: Eqn, at: int) -> Eqn | None:
    (start, segments), mode = eqn.invars[:2], eqn.params["mode"]
    rank, row = len(chain.batch), chain.row
    whole_rows = lax.ScatterDimensionNumbers(tuple(range(rank, rank + len(row))), (0,), (0,))
    if at != 2 or eqn.params["dimension_numbers"] != whole_rows or start.aval.shape[1:] != row:
        return None
    num_bags = start.aval.shape[0]
    if not (type(num_bags) is int and num_bags and segments.aval.dtype == jnp.int32):
        return None
    clips = mode == lax.GatherScatterMode.CLIP
    # An empty bag sums to +0, which would change a -0 that it was added to.
    if not (
        origins.is_positive_zero(start) and (clips or mode == lax.GatherScatterMode.FILL_OR_DROP)
    ):
        return None
    if not clips:
        chain = dataclasses.replace(chain, drops_weighted_rows=chain.has_weights)

    def plan(x: PerId, segments: jax.Array) -> Pooling:
        x, bags = jax.tree.map(jnp.ravel, (x, segments))
        bags = jnp.clip(bags, 0, num_bags - 1) if clips else bags
        x = x.masked(is_row(bags, num_bags), 0)
        finish = _adding(jax.ops.segment_sum(x.instead, bags, num_bags))
        pooled_bags, listing = jnp.where(x.is_read, bags, PAD), _listing(chain, x, bags)
        return Pooling(x.ids, x.weights, pooled_bags, finish, listing, _dropped(chain, x))

    return _bag(chain, eqn, [segments], num_bags, plan)


_ENDS = {p.reduce_sum_p: _sum, p.dot_general_p: _dot, p.scatter_add_p: _segments}
