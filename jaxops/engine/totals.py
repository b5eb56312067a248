"""Sums over all of a batch's rows, such as a global norm, with no row for each id.

A vector program sees one row at a time, so it cannot clip by a norm of them all. XLA could compute
the norm, but only from the merged gradient, which has a row for each id. So such a sum gets a
program of its own. That *first pass* merges the batch too, and keeps only one number for each row:

    total = sum(where(is_real, grad * grad, 0))    The first pass.
    scale = minimum(1, 1 / sqrt(total))            XLA.
    update = -0.1 * scale * grad                   The second pass.

The gradient is then summed twice, which takes less time than writing it out and reading it back.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import primitives as p

from jaxops._types import Eqn, Var
from jaxops.engine.fused_apply import run_and_apply
from jaxops.engine.fusion import Fusion, fuse
from jaxops.engine.plan import work_for
from jaxops.engine.rule import Job
from jaxops.engine.tracing import Traced, Values
from jaxops.jaxpr.graph import Graph
from jaxops.jaxpr.primitives import broadcast_axes, is_copy, is_understood
from jaxops.rows.batch import Batch


class FirstPass(NamedTuple):
    job: int
    fusion: Fusion


def find_totals(traced: Traced, wanted: Sequence[Var]) -> dict[Var, FirstPass]:
    """Among what the `wanted` variables need, the sums that a first pass should compute."""
    graph, touched, found = traced.graph, traced.argument, dict[Var, FirstPass]()
    jobs = {seen.is_real: i for i, seen in enumerate(touched)}
    for eqn in graph.ancestors(wanted):
        mask, terms = _masked_sum(graph, eqn)
        if mask in jobs:
            seen = touched[jobs[mask]]
            if fusion := fuse(graph, seen.grad, seen.rows, {}, terms, has_rows=True):
                fusion = fusion._replace(program=fusion.program.summing_update())
                found[eqn.outvars[0]] = FirstPass(jobs[mask], fusion)
    needed = [*wanted, *(var for x in found.values() for var in x.fusion.operands)]
    left_to_xla = graph.ancestors(needed, known=found) if found else []
    # What a first pass needs is computed early, which must not change the order of effects.
    if any(eqn.effects for eqn in left_to_xla):
        return {}
    # If XLA needs a job's merged gradient for something else, it may as well take the sums.
    read = {*needed, *(var for eqn in left_to_xla for var in eqn.invars)}
    return {var: x for var, x in found.items() if touched[x.job].grad not in read}


def compute_totals(
    traced: Traced, totals: dict[Var, FirstPass], jobs: Sequence[Job], merged: Sequence[Batch]
) -> Values:
    """The totals, and all that XLA computed for them. Independent passes run as one operation."""
    graph, values, waiting = traced.graph, Values(), dict(totals)

    def is_ready(fusion: Fusion) -> bool:
        return not any(eqn.outvars[0] in waiting for eqn in graph.ancestors(fusion.operands))

    while ready := {var: x for var, x in waiting.items() if is_ready(x.fusion)}:
        operands = [var for x in ready.values() for var in x.fusion.operands]
        values = graph.compute(operands, traced.inputs, values, with_effects=False)
        works = [work_for(jobs[i], merged[i], fusion, values) for i, fusion in ready.values()]
        done = run_and_apply([(x.replace(shows_ids=False), None) for x in works])
        for var, written in zip(ready, done, strict=True):
            values[var] = jnp.asarray(written.update)
            del waiting[var]
    return values


def _masked_sum(graph: Graph, eqn: Eqn) -> tuple[Var, Var] | tuple[None, None]:
    """If the equation is the float32 `sum(where(mask, terms, 0))`, the mask and the terms."""
    is_sum = eqn.primitive is p.reduce_sum_p and is_understood(eqn)
    if is_sum and (eqn.outvars[0].aval.shape, eqn.outvars[0].aval.dtype) == ((), jnp.float32):
        select = graph.makers.get(eqn.invars[0])
        if select and select.primitive is p.select_n_p and len(select.invars) == 3:
            mask, otherwise, terms = select.invars
            if graph.number(graph.origin(otherwise, _keeps_rows)) == 0:
                return graph.origin(mask, _keeps_rows), terms
    return None, None


def _keeps_rows(eqn: Eqn) -> bool:
    """Whether it is a cast, reshape or broadcast that keeps rows in place."""
    if eqn.primitive is p.broadcast_in_dim_p:
        return (axes := broadcast_axes(eqn)) is not None and axes[:1] in ((), (0,))
    is_plain = is_copy(eqn) and (eqn.primitive is not p.reshape_p or is_understood(eqn))
    return is_plain and eqn.invars[0].aval.shape[:1] == eqn.outvars[0].aval.shape[:1]
