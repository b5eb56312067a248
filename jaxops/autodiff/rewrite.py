"""Rewriting a jaxpr, equation by equation, so that its tables are only ever read by row.

An equation that has a view among its operands is tried on each of these in turn:

    control_flow   a call, loop or branch is rebuilt around its rewritten body
    shards         so is a `shard_map`, in which the table is one device's shard
    pooling        a bag, which `bags.py` has found beforehand, becomes a pooled lookup
    expansions     a primitive that hides a lookup is written out, and rewritten
    lookups        a lookup reads its rows, and becomes a site
    deferral       work that treats each row on its own waits, as a new view

If none takes it, the equation gets the whole array. That is noted as a `DenseUse` if a gradient
flows through it, or if the table lists every read.
"""

from collections.abc import Hashable, Mapping, Sequence

import jax.numpy as jnp

from jaxops import _compat
from jaxops._types import Eqn, Jaxpr, Rows, Var
from jaxops.autodiff import control_flow, custom_jvp, liveness, row_wise, shards
from jaxops.autodiff.bags import bag_p, may_weigh, with_bags
from jaxops.autodiff.deferral import Capture, defer
from jaxops.autodiff.expansions import expand
from jaxops.autodiff.lookups import lookup
from jaxops.autodiff.pooling import pool_call, pooled_lookup
from jaxops.autodiff.reading import Reader, materialize
from jaxops.autodiff.rewritten import (
    Arrays,
    DenseUse,
    Operand,
    Outcome,
    Rewritten,
    Views,
)
from jaxops.autodiff.stages import in_stages
from jaxops.autodiff.views import View
from jaxops.jaxpr import equations
from jaxops.jaxpr.graph import Graph, graph_of
from jaxops.lowering.operation import Bound
from jaxops.rows.pool import pool_one
from jaxops.sharding import mesh


def rewrite(
    closed: Jaxpr, views: Views, live_outputs: Sequence[bool]
) -> tuple[Rewritten, dict[View, DenseUse]]:
    """Rewrites a jaxpr whose inputs include the tables `views`, and finds their first dense uses.

    Any inputs beyond `views` are known to need no gradient.
    """
    inputs = graph_of(closed).inputs
    fixed, views = set(inputs[len(views) :]), [*views, *[None] * (len(inputs) - len(views))]
    used_whole: frozenset[Hashable] = frozenset()
    while True:
        rewriter = _Rewriter(used_whole, fixed)
        rewritten = rewriter(closed, views, live_outputs)
        rewriter.note_whole(rewritten.views, live_outputs, "its result")
        if rewriter.found_whole <= used_whole:
            return rewritten, rewriter.dense_uses
        used_whole |= rewriter.found_whole


class _Rewriter:
    """One pass over the jaxpr.

    A row slice such as `table[:n]` is deferred at first. If something then uses all of it, the pass
    notes that in `found_whole`, and the next pass reads the slice as a lookup.
    """

    def __init__(self, used_whole: frozenset[Hashable], fixed: set[Var]):
        self.used_whole, self.found_whole = used_whole, set[Hashable]()
        self.dense_uses: dict[View, DenseUse] = {}
        self._fixed, self._callers = fixed, list[Eqn]()
        self._made: dict[Hashable, list[View]] = {}

    def __call__(self, closed: Jaxpr, views: Views, live_outputs: Sequence[bool]) -> Rewritten:
        graph, earlier = graph_of(closed), dict(self.dense_uses)
        pooled = with_bags(graph, views, self._plain_results, self._callers, self._fixed)
        rewritten = self._graph(pooled or graph, views, live_outputs)
        if pooled is None or self.dense_uses == earlier:
            return rewritten
        # The graph as it was traced shows better which line is to blame.
        kinds, self.dense_uses = self._kinds_of_use(), earlier
        unpooled = self._graph(graph, views, live_outputs)
        return rewritten if self._kinds_of_use() == kinds else unpooled

    def _kinds_of_use(self) -> dict[View, bool]:
        return {table: use.has_gradient for table, use in self.dense_uses.items()}

    def note_whole(self, views: Views, live: Sequence[bool], operation: str) -> None:
        """Notes the dense use of these views, which are about to be made whole.

        If the use goes through a row slice, this only notes the slice for the next pass.
        """
        for view, is_live in zip(views, live, strict=True):
            if not (view and (view.is_watched or (is_live and not view.is_frozen))):
                continue
            self.found_whole |= view.row_slices
            trained = {leaf for leaf, _ in view.leaves(only_trained=True) if is_live}
            for table in view.tables:
                use = DenseUse(table, view, operation, tuple(self._callers), table in trained)
                known = self.dense_uses.get(table)
                if use.has_gradient > known.has_gradient if known else _matters(use):
                    self.dense_uses[table] = use

    def _graph(self, graph: Graph, views: Views, live_outputs: Sequence[bool]) -> Rewritten:
        live = liveness.live_variables(graph, live_outputs)
        known = dict(zip(graph.inputs, views, strict=True))
        # These are the equations that no table reaches. A view may defer some, such as a mask's.
        makers: dict[Var, Eqn] = {}
        parts: dict[Eqn, Rewritten] = {}
        for eqn in graph.eqns:
            part, operands = _as_it_is(eqn), eqn.invars
            if any(own_views := [known.get(var) for var in eqn.invars]):
                self._callers.append(eqn)
                try:
                    flags = [var in live for var in eqn.outvars]
                    part, operands = self._equation(eqn, own_views, flags, makers)
                finally:
                    self._callers.pop()
            else:
                makers.update(dict.fromkeys(eqn.outvars, eqn))
            known.update(zip(eqn.outvars, part.views, strict=True))
            parts[eqn if operands is eqn.invars else eqn.replace(invars=operands)] = part
        sites = [site for part in parts.values() for site in part.sites]
        return Rewritten(in_stages(graph, parts), [known.get(var) for var in graph.outputs], sites)

    def _equation(
        self, eqn: Eqn, views: Views, live: Sequence[bool], makers: Mapping[Var, Eqn]
    ) -> tuple[Rewritten, list[Var]]:
        """The rewritten equation, and the variables that it takes in place of its operands."""
        if eqn.primitive.name == "shard_map":
            return shards.shard_map(self, eqn, views, live), eqn.invars
        if rule := control_flow.rule_for(eqn):
            return rule(self, eqn, views, live), eqn.invars
        if views[0] and (rewritten := self._pooled(eqn, views[0], views, live)):
            return rewritten, eqn.invars
        if expanded := expand(eqn, views):
            return self(expanded, views, live), eqn.invars
        if views[0] and (rewritten := lookup(eqn, views[0], any(live))):
            self.note_whole(views[1:], [False] * len(views[1:]), _compat.name_of(eqn))
            return rewritten, eqn.invars
        capture = Capture(custom_jvp.recipe_for, makers)
        results = defer(eqn, views, capture, self._callers[:-1])
        if results and any(x.has_too_many_index_maps for x in results):
            found_whole = set(self.found_whole)  # Reading its slices would list every row.
            self.note_whole(results, live, _compat.name_of(eqn))
            self.note_whole(views, liveness.live_operands(eqn, live), _compat.name_of(eqn))
            self.found_whole = found_whole
            return _as_it_is(eqn), eqn.invars
        if results:
            pairs = zip(views, eqn.invars, strict=True)
            captured = [view for view, var in pairs if var in capture.variables.values()]
            self.note_whole(captured, [False] * len(captured), _compat.name_of(eqn))
            if not capture.variables:
                # Equal work gives one view, so that the branches of a cond can agree on a result.
                results = self._made.setdefault((eqn, *views), results)
            return self._waiting(eqn, results, list(capture.variables), live), [
                *capture.variables.values()
            ]
        self.note_whole(views, liveness.live_operands(eqn, live), _compat.name_of(eqn))
        return _as_it_is(eqn), eqn.invars

    def _pooled(self, eqn: Eqn, view: View, views: Views, live: Sequence[bool]) -> Rewritten | None:
        if eqn.primitive not in (bag_p, pool_one.primitive):
            return None
        self.note_whole(views[1:], liveness.live_operands(eqn, live)[1:], "embedding_bag")
        if eqn.primitive is bag_p:
            return pooled_lookup(eqn, view, any(live), **eqn.params)
        avals = [var.aval for var in (*eqn.invars, *eqn.outvars)]
        is_plain = view.is_plain and view.row_axes == 1 and avals[-1].dtype == jnp.float32
        is_plain = is_plain and not view.tables[0].split
        is_unweighted = Bound.of(eqn).args[0].weights is None
        if (
            is_plain
            and (is_unweighted or may_weigh(self._callers))
            and avals[0].size
            and avals[1].size
        ):
            return pool_call(eqn, view, any(live))
        return None

    def _is_read_at_once(self, view: View) -> bool:
        is_row_slice = view.recipe is not None and view.recipe.is_row_slice
        return is_row_slice and (view.num_rows <= 1 or bool(view.row_slices & self.used_whole))

    def _plain_results(self, eqn: Eqn, view: View) -> list[View | None]:
        """What the equation makes of its first operand, where that is a plain view again."""
        views = [view, *[None] * (len(eqn.invars) - 1)]
        if lookup(eqn, view, is_live=False):
            return []
        results = defer(eqn, views, Capture(row_wise.recipe_for, {})) or []
        return [x if x.is_plain and not self._is_read_at_once(x) else None for x in results]

    def _waiting(
        self, eqn: Eqn, results: list[View], beside: list[View], live: Sequence[bool]
    ) -> Rewritten:
        """An equation whose work is deferred.

        It only stores the arrays `beside` the table for a later lookup. But if a result is a row
        slice that is used whole, it reads that slice now.
        """
        types = [var.aval for var in eqn.outvars]
        readers = {
            i: Reader(view, view.num_rows, _compat.varying_axes(types[i]), live[i])
            for i, view in enumerate(results)
            if self._is_read_at_once(view)
        }

        def run(arrays: Arrays, args: Sequence[Operand], zeros: Sequence[Rows]) -> Outcome:
            arrays.update(zip(beside, materialize(arrays, args), strict=True))
            values: list[Operand] = list(results)
            remaining, ids = iter(zeros), []
            for i, reader in readers.items():
                value, own_ids = reader.read_all(arrays, [next(remaining) for _ in reader.sites])
                values[i] = mesh.retype(value, types[i])
                ids += own_ids
            return values, ids

        views = [None if i in readers else view for i, view in enumerate(results)]
        return Rewritten(run, views, [site for reader in readers.values() for site in reader.sites])


def _matters(use: DenseUse) -> bool:
    return use.has_gradient or use.table.lists_every_read


def _as_it_is(eqn: Eqn) -> Rewritten:
    return Rewritten(
        lambda arrays, args, zeros: (equations.bind(eqn, materialize(arrays, args)), []),
        [None] * len(eqn.outvars),
    )
