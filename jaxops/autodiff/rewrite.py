"""Rewriting a jaxpr, equation by equation, so that its tables are only ever read by row."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from jaxops import _dtypes
from jaxops._types import Atom, Aval, Eqn, Jaxpr, Rows, Table
from jaxops.autodiff import control_flow, liveness
from jaxops.autodiff.bags import bag_p, with_bags
from jaxops.autodiff.lookups import lookup
from jaxops.autodiff.pooling import pool_call, pooled_lookup
from jaxops.autodiff.program import (
    DenseUse,
    Operand,
    Outcome,
    Program,
    View,
    materialize,
    refuse_dense_use,
    split_by_site,
)
from jaxops.kernels.pool import KERNEL as POOL
from jaxops.tracing import jaxprs
from jaxops.tracing.primitives import Trait, has


def rewrite(closed: Jaxpr, views: Sequence[View | None], live_outputs: Sequence[bool]) -> Program:
    """The program for a jaxpr whose inputs include the tables `views`.

    Raises:
        DenseUse: If a gradient from a live output reaches a table other than through a lookup.
    """
    if pooled := with_bags(closed, views):
        # The jaxpr as it was traced knows better which line of the user's is to blame.
        with contextlib.suppress(DenseUse):
            return _rewrite(pooled, views, live_outputs)
    return _rewrite(closed, views, live_outputs)


def _rewrite(closed: Jaxpr, views: Sequence[View | None], live_outputs: Sequence[bool]) -> Program:
    jaxpr, _ = jaxprs.open_jaxpr(closed)
    live = liveness.live_variables(jaxpr, live_outputs)
    known = dict(zip(jaxpr.invars, views, strict=True))

    def views_of(atoms: Sequence[Atom]) -> list[View | None]:
        return [None if isinstance(atom, Literal) else known.get(atom) for atom in atoms]

    steps = []
    for eqn in jaxpr.eqns:
        try:
            step = _rewrite_equation(eqn, views_of(eqn.invars), [v in live for v in eqn.outvars])
        except DenseUse as use:
            use.line = use.line or jaxprs.user_line(eqn)
            raise
        known.update(zip(eqn.outvars, step.views, strict=True))
        steps.append(step)

    def run(tables: Sequence[Table], args: Sequence[Operand], zeros: Sequence[Rows]) -> Outcome:
        own_zeros, ids = split_by_site(steps, zeros), []

        def apply(position: int, operands: list[Operand]) -> Sequence[Operand]:
            results, own_ids = steps[position].run(tables, operands, own_zeros[position])
            ids.extend(own_ids)
            return results

        return jaxprs.evaluate(closed, args, apply), ids

    return Program(run, views_of(jaxpr.outvars), [site for step in steps for site in step.sites])


def _rewrite_equation(eqn: Eqn, views: Sequence[View | None], live: Sequence[bool]) -> Program:
    if any(views):
        if rule := control_flow.rule_for(eqn):
            return rule(rewrite, eqn, views, live)
        if views[0] and eqn.primitive in (bag_p, POOL.primitive):
            return _pooled(eqn, views, live)
        if views[0] and _can_wait(eqn):
            view = dataclasses.replace(views[0], deferred=(*views[0].deferred, eqn))
            return Program(lambda tables, args, zeros: ([view], []), [view])
        if views[0] and (program := lookup(eqn, views[0], any(live))):
            return program
        # A custom derivative is never looked into: its rule, not its body, gives the gradient.
        refuse_dense_use(views, liveness.live_operands(eqn, live), jaxprs.name_of(eqn))
    return Program(
        lambda tables, args, zeros: (jaxprs.bind(eqn, materialize(tables, args)), []),
        [None] * len(eqn.outvars),
    )


def _pooled(eqn: Eqn, views: Sequence[View | None], live: Sequence[bool]) -> Program:
    view = views[0]
    assert view is not None
    refuse_dense_use(views[1:], liveness.live_operands(eqn, live)[1:], "embedding_bag")
    if eqn.primitive is bag_p:
        return pooled_lookup(eqn, view, any(live), **eqn.params)
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if view.is_plain and avals[-1].dtype == jnp.float32 and avals[0].size and avals[1].size:
        return pool_call(eqn, view, any(live))
    with jaxprs.context_of(eqn):
        reference = jax.make_jaxpr(functools.partial(POOL.reference, **eqn.params))(*avals[:-1])
    return _rewrite(reference, views, live)


def _can_wait(eqn: Eqn) -> bool:
    """Whether the operation can be applied to the rows that are looked up, not to the table."""
    if not has(eqn, Trait.KEEPS_VALUES) or len(eqn.outvars) != 1:
        return False
    result: Aval = eqn.outvars[0].aval
    if not isinstance(result, jax.core.ShapedArray):  # A box, which must hold just the table.
        return len(eqn.invars) == 1
    return _dtypes.is_inexact(result.dtype)
