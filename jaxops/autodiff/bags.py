"""Finding the lookups that a model pools, such as `(table[ids] * weights[..., None]).sum(1)`.

A bag is a gather of whole rows, then any number of *links*, which scale or mask each row as a
whole, and then a sum over ids. Where nothing else uses the values in between, one equation takes
the place of them all.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.core import primitives as p

from jaxops._dtypes import KERNEL_FLOATS
from jaxops._types import Eqn, Ids, Rows, Var
from jaxops.autodiff import chains
from jaxops.autodiff.chains import Chain, PerId
from jaxops.autodiff.id_operands import Origins
from jaxops.autodiff.pooling import Pooling
from jaxops.autodiff.rewritten import Views, listing
from jaxops.autodiff.views import View
from jaxops.jaxpr.graph import Graph, open_jit
from jaxops.jaxpr.primitives import Trait, has, is_understood
from jaxops.jaxpr.variables import has_tangent
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD, is_row
from jaxops.rows.pool import pool_one
from jaxops.rows.runs import sum_by

bag_p = Primitive("jaxops_bag")
"""Stands for a whole bag in a graph, and never runs.

Its operands are the table, and then the arguments of its parameter `plan`.
"""

_Follow = Callable[[Eqn, View], Views]
"""Gives the plain views that an equation makes of its first operand."""


def with_bags(
    graph: Graph, views: Views, follow: _Follow, callers: Sequence[Eqn], fixed: Collection[Var]
) -> Graph | None:
    """The graph with a `bag_p` for each bag, and with the calls around pooled lookups opened.

    It is None if there is no bag, and no pooled lookups that could run together. The `fixed`
    inputs are known to need no gradient.
    """
    pairs = zip(graph.inputs, views, strict=True)
    tables = {var: view for var, view in pairs if view and view.is_plain}
    if not tables:
        return None
    learned = {var for var in graph.inputs if has_tangent(var.aval) and var not in fixed}
    is_in_loop = any(eqn.primitive is p.scan_p for eqn in callers)
    finder = _Finder(tables, follow, Origins(graph, learned, is_in_loop))
    graph = graph.expanded(finder)
    uses = collections.Counter([*graph.outputs, *(var for eqn in graph.eqns for var in eqn.invars)])
    changes: dict[Eqn, Eqn | None] = {}
    for chain, end, bag in finder.found:
        if bag.params["has_weights"] and not may_weigh(callers):
            continue
        if all(uses[eqn.outvars[0]] == 1 for eqn in chain.eqns) and end not in changes:
            changes |= dict.fromkeys(chain.eqns) | {end: bag}
    eqns = [new for eqn in graph.eqns if (new := changes.get(eqn, eqn)) is not None]
    has_several = sum(eqn.primitive is pool_one.primitive for eqn in eqns) > 1
    return dataclasses.replace(graph, eqns=eqns) if changes or has_several else None


def may_weigh(callers: Sequence[Eqn]) -> bool:
    """Whether a weighted bag may be pooled inside these equations.

    The gradient of its weights reads the table again, and inside a cond that makes a copy.
    """
    return not any(eqn.primitive is p.cond_p for eqn in callers)


class _Finder:
    """The `Expansion` that opens the calls which a table or its rows go into, and notes bags."""

    def __init__(self, tables: dict[Var, View], follow: _Follow, origins: Origins):
        self.tables, self.follow, self.origins = tables, follow, origins
        self.chains: dict[Var, Chain] = {}
        self.found: list[tuple[Chain, Eqn, Eqn]] = []
        """For each bag, its chain, the equation that sums it, and the `bag_p` for them both."""

    def __call__(self, graph: Graph, eqn: Eqn) -> list[Var] | None:
        is_followed = any(var in self.tables or var in self.chains for var in eqn.invars)
        if is_followed and (results := open_jit(graph, eqn, self)):
            return results
        if not self.origins.learned.isdisjoint(eqn.invars):
            self.origins.learned.update(var for var in eqn.outvars if has_tangent(var.aval))
        if is_followed:
            self._visit(self.origins._replace(graph=graph), eqn)
        return None

    def _visit(self, origins: Origins, eqn: Eqn) -> None:
        if view := self.tables.get(eqn.invars[0]):
            pairs = zip(eqn.outvars, self.follow(eqn, view), strict=False)
            self.tables.update((var, new) for var, new in pairs if new)
            if chain := chains.start(eqn, view):
                self.chains[eqn.outvars[0]] = chain
        for at, var in enumerate(eqn.invars):
            if not ((chain := self.chains.get(var)) and is_understood(eqn)):
                continue
            link, end = chains.LINKS.get(eqn.primitive), _ENDS.get(eqn.primitive)
            if has(eqn, Trait.PLACES):  # The rows will never be made, so they need no place.
                self.chains[eqn.outvars[0]] = dataclasses.replace(chain, eqns=(*chain.eqns, eqn))
            elif link and (longer := link(origins, chain, eqn, at)):
                self.chains[eqn.outvars[0]] = dataclasses.replace(longer, eqns=(*chain.eqns, eqn))
            elif end and (bag := end(origins, chain, eqn, at)):
                self.found.append((chain, eqn, bag))


def _bag(
    chain: Chain, eqn: Eqn, others: Sequence[Var], num_bags: int, plan: Callable[..., Pooling]
) -> Eqn:
    """The `bag_p` for a chain and the sum `eqn` that ends it.

    `plan` takes the chain's `PerId`, and then the values of `others`.
    """
    operands = (*chain.operands, *others)

    def run(*values: jax.Array) -> Pooling:
        known = dict(zip(operands, values, strict=True))
        return plan(chain.run(known), *values[len(chain.operands) :])

    sizes = {"num_ids": math.prod(chain.batch), "num_bags": num_bags}
    params = {"plan": run, "has_weights": chain.has_weights, **sizes}
    return eqn.replace(primitive=bag_p, invars=[chain.table, *operands], params=params)


def _listed(chain: Chain, x: PerId, bags: Ids) -> Batch:
    """The ids, bags and weights that the table's gradient lists.

    A row that was masked out has no bag, and so a gradient of zero.

    But if a weight that is not finite multiplied the row before the mask did, JAX's gradient is
    zero times that weight, or NaN.
    """
    if x.weights is None or not chain.drops_weighted_rows:
        return listing(x.listed, jnp.where(x.is_read, bags, PAD), x.weights)
    is_nan = ~(x.is_read | jnp.isfinite(x.weights))
    bags = jnp.where(x.is_read, bags, jnp.where(is_nan, 0, PAD))
    return listing(x.listed, bags, jnp.where(is_nan, np.nan, x.weights))


def _dropped(chain: Chain, x: PerId) -> Ids | None:
    is_needed = chain.drops_weighted_rows and chain.is_learned
    return jnp.where(x.is_read, PAD, x.ids) if is_needed else None


def _adding(numbers: jax.Array) -> Callable[[Rows], Rows]:
    return lambda sums: sums + lax.expand_dims(numbers, range(1, sums.ndim))


def _along_axes(chain: Chain, eqn: Eqn, kept: Sequence[int], summed: Sequence[int]) -> Eqn | None:
    """The bag that sums over the `summed` axes of the ids. Its result has the axes `kept`."""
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
        return Pooling(ids, weights, None, finish, _listed(chain, x, bags), x.ids, dropped)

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
    # A `Precision` only sets a minimum, which a float32 sum meets. A `DotAlgorithm` prescribes how
    # the operands are rounded, so that product is left to JAX.
    has_algorithm = not isinstance(eqn.params["precision"], tuple | None)
    if has_algorithm or not {other.aval.dtype, eqn.outvars[0].aval.dtype} <= KERNEL_FLOATS:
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
        finish = _adding(sum_by(bags, x.instead, num_bags))
        pooled_bags, listed = jnp.where(x.is_read, bags, PAD), _listed(chain, x, bags)
        return Pooling(x.ids, x.weights, pooled_bags, finish, listed, x.ids, _dropped(chain, x))

    return _bag(chain, eqn, [segments], num_bags, plan)


_ENDS = {p.reduce_sum_p: _sum, p.dot_general_p: _dot, p.scatter_add_p: _segments}
