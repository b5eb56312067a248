"""Running a rewritten graph in stages, so that its pooled lookups can be one operation.

A model pools its tables one after another, with other work in between. On a GPU each would be a
launch. So a stage first runs every other equation whose operands are ready, and then pools all the
bags whose ids are. Most models have one such stage, and the rest of the model follows it.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from jaxops._types import Eqn, Rows, Var
from jaxops.autodiff.pooling import pool_begun
from jaxops.autodiff.rewritten import Arrays, Operand, Outcome, Rewritten, split_by_site
from jaxops.jaxpr.equations import context_of
from jaxops.jaxpr.graph import Graph
from jaxops.rows.batch import Batch

_T = TypeVar("_T")


def in_stages(
    graph: Graph, parts: Mapping[Eqn, Rewritten]
) -> Callable[[Arrays, Sequence[Operand], Sequence[Rows]], Outcome]:
    """`Rewritten.run` for the graph, with these equations in place of its own."""
    steps = _steps(parts)

    def run(arrays: Arrays, args: Sequence[Operand], zeros: Sequence[Rows]) -> Outcome:
        own_zeros = dict(zip(parts, split_by_site(parts.values(), zeros), strict=True))
        values: dict[Var, Operand] = {
            **graph.constants,
            **dict(zip(graph.inputs, args, strict=True)),
        }
        listings: dict[Eqn, list[Batch]] = {}

        def call(function: Callable[..., _T], eqn: Eqn) -> _T:
            with context_of(eqn):
                return function(arrays, [values[var] for var in eqn.invars], own_zeros[eqn])

        def keep(eqn: Eqn, outcome: Outcome) -> None:
            results, listings[eqn] = outcome
            values.update(zip(eqn.outvars, results, strict=True))

        for step in steps:
            if len(step) == 1:
                keep(step[0], call(parts[step[0]].run, step[0]))
                continue
            begun = [call(begin, eqn) for eqn in step if (begin := parts[eqn].begin)]
            with context_of(step[0]):
                all_sums = pool_begun(begun)
            for eqn, own, sums in zip(step, begun, all_sums, strict=True):
                with context_of(eqn):
                    keep(eqn, own.finish(sums))
        return [values[var] for var in graph.outputs], [x for eqn in parts for x in listings[eqn]]

    return run


def _steps(parts: Mapping[Eqn, Rewritten]) -> list[list[Eqn]]:
    """The equations, in an order to run them. A step that has several pools them together."""
    pooled = [eqn for eqn, part in parts.items() if part.begin]
    if len(pooled) < 2 or any(eqn.ctx != pooled[0].ctx for eqn in pooled):
        return [[eqn] for eqn in parts]
    ready_in, last_effect = collections.defaultdict[Var, int](int), 0
    alone, together = (collections.defaultdict[int, list[Eqn]](list) for _ in range(2))
    for eqn, part in parts.items():
        stage = max((ready_in[var] for var in eqn.invars), default=0)
        if eqn.effects:  # These keep their order.
            stage = last_effect = max(stage, last_effect)
        (together if part.begin else alone)[stage].append(eqn)
        ready_in.update(dict.fromkeys(eqn.outvars, stage + bool(part.begin)))
    stages = range(len(together) + 1)
    return [step for i in stages for step in (*([x] for x in alone[i]), together[i]) if step]
