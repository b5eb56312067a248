"""Rules that rebuild calls, loops and branches around their rewritten bodies.

A table cannot be an operand of the rebuilt operation, or JAX would differentiate it, so the body
closes over it. What does pass through is each site's zeros, going in, and its ids, coming out. A
`scan` gives both one more axis, of its length. A `cond` has the sites of all its branches, and
those of a branch that is not taken list only `PAD`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives as p
from jax.sharding import NamedSharding

from jaxops import _compat
from jaxops._types import Eqn, Jaxpr, PyTree, Rows
from jaxops.autodiff import liveness
from jaxops.autodiff.reading import materialize
from jaxops.autodiff.rewritten import (
    Arrays,
    Operand,
    Outcome,
    Rewrite,
    Rewritten,
    Site,
    Views,
    split_by_site,
)
from jaxops.autodiff.views import View
from jaxops.jaxpr import equations
from jaxops.jaxpr.branches import switch_like
from jaxops.jaxpr.graph import graph_of
from jaxops.rows.batch import Batch


def _jit(rewrite: Rewrite, eqn: Eqn, views: Views, live: Sequence[bool]) -> Rewritten:
    body = rewrite(eqn.params["jaxpr"], views, live)

    def placed(values: Sequence[Operand], shardings: Sequence[object]) -> list[Operand]:
        return [
            lax.with_sharding_constraint(x, sharding)
            if _is_a_constraint(sharding) and not isinstance(x, View)
            else x
            for x, sharding in zip(values, shardings, strict=True)
        ]

    def run(arrays: Arrays, args: Sequence[Operand], zeros: Sequence[Rows]) -> Outcome:
        results, ids = body.run(arrays, placed(args, eqn.params["in_shardings"]), zeros)
        return placed(results, eqn.params["out_shardings"]), ids

    return body._replace(run=run)


def _remat(rewrite: Rewrite, eqn: Eqn, views: Views, live: Sequence[bool]) -> Rewritten:
    params = _compat.params_of(eqn)
    body = rewrite(params["jaxpr"], views, live)
    prevent_cse = bool(np.any(params.get("prevent_cse", True)))
    returned = (leaf for x in body.views if x for leaf, _ in x.leaves(only_trained=False))
    beside = dict.fromkeys(returned)

    def run(arrays: Arrays, args: Sequence[Operand], zeros: Sequence[Rows]) -> Outcome:
        @functools.partial(jax.checkpoint, prevent_cse=prevent_cse, policy=params["policy"])
        def call(values: list, zeros: list) -> tuple[list, list, list]:
            own = dict(arrays)
            results, ids = body.run(own, _with_views(values, views), zeros)
            new[:] = [leaf for leaf in beside if leaf not in arrays]
            return _without_views(own, results, body.views), ids, [own[leaf] for leaf in new]

        new: list[View] = []
        results, ids, values = call(_without_views(arrays, args, views), list(zeros))
        arrays.update(zip(new, values, strict=True))
        return _with_views(results, body.views), ids

    return body._replace(run=run)


def _cond(rewrite: Rewrite, eqn: Eqn, views: Views, live: Sequence[bool]) -> Rewritten:
    branches = [rewrite(branch, views[1:], live) for branch in eqn.params["branches"]]
    choices = zip(*(branch.views for branch in branches), strict=True)
    outputs = [options[0] if len(set(options)) == 1 else None for options in choices]
    for branch in branches:
        rewrite.note_whole(_dropped(branch.views, outputs), live, "cond, which returns it")

    def run(arrays: Arrays, args: Sequence[Operand], zeros: Sequence[Rows]) -> Outcome:
        def call(taken: int) -> tuple[list, list]:
            own, own_zeros = dict(arrays), split_by_site(branches, zeros)[taken]
            results, own_ids = branches[taken].run(own, args[1:], own_zeros)
            ids: list[Batch] = []
            for branch in branches:
                ids += own_ids if branch is branches[taken] else map(Site.nothing, branch.sites)
            return _without_views(own, results, outputs), ids

        calls = [functools.partial(call, taken) for taken in range(len(branches))]
        results, ids = switch_like(eqn, materialize(arrays, args[:1])[0], calls)
        return _with_views(results, outputs), ids

    return Rewritten(run, outputs, [site for branch in branches for site in branch.sites])


def _scan(rewrite: Rewrite, eqn: Eqn, views: Views, live: Sequence[bool]) -> Rewritten:
    closed, length = eqn.params["jaxpr"], eqn.params["length"]
    num_consts, num_carry = _compat.scan_split(eqn)
    first_x = num_consts + num_carry
    if any(view and view.row_axes > 1 for view in views[first_x:]):
        return rewrite(_indexing_stacks(eqn, views), views, live)
    live_inputs, live = liveness.loop_liveness(closed, num_consts, num_carry, live)

    # A table stays a view if it is a constant of the loop, or a carry that the body returns
    # unchanged.
    carry = list(views[num_consts:first_x])
    while True:
        inputs = [*views[:num_consts], *carry, *[None] * (len(views) - first_x)]
        rewrite.note_whole(
            _dropped(views, inputs), live_inputs, "scan, as its xs or changing carry"
        )
        body = rewrite(closed, inputs, live)
        unchanged = [a if a == b else None for a, b in zip(carry, body.views, strict=False)]
        if unchanged == carry:
            break
        changed = [b if a else None for a, b in zip(carry, body.views, strict=False)]
        rewrite.note_whole(
            _dropped(changed, unchanged), live[:num_carry], "scan, as a changing carry"
        )
        carry = unchanged
    outputs = [*carry, *[None] * (len(live) - num_carry)]
    rewrite.note_whole(_dropped(body.views, outputs), live, "scan, which returns it")

    def run(arrays: Arrays, args: Sequence[Operand], zeros: Sequence[Rows]) -> Outcome:
        args = _without_views(arrays, args, inputs)

        def step(state: list, item: tuple[list, list]) -> tuple[list, PyTree]:
            own = dict(arrays)
            operands = _with_views([*args[:num_consts], *state, *item[0]], inputs)
            results, ids = body.run(own, operands, item[1])
            results = _without_views(own, results, outputs)
            return results[:num_carry], (results[num_carry:], ids)

        state, (ys, ids) = lax.scan(
            step,
            args[num_consts:first_x],
            (args[first_x:], list(zeros)),
            length,
            reverse=eqn.params["reverse"],
            unroll=eqn.params["unroll"],
        )
        return _with_views([*state, *ys], outputs), ids

    sites = [site._replace(lengths=(length, *site.lengths)) for site in body.sites]
    return Rewritten(run, outputs, sites)


def _indexing_stacks(eqn: Eqn, views: Views) -> Jaxpr:
    """The scan, with a body that picks each level of a stacked table itself."""
    body = graph_of(eqn.params["jaxpr"])
    num_consts, num_carry = _compat.scan_split(eqn)
    xs_at = range(num_consts + num_carry, len(views))
    stacks = {i for i, view in enumerate(views) if i in xs_at and view and view.row_axes > 1}

    def scan(*args: jax.Array) -> list[jax.Array]:
        def step(carry: list, item: tuple[jax.Array, dict[int, jax.Array]]) -> tuple[list, list]:
            level, xs = item
            xs = xs | {i: lax.dynamic_index_in_dim(args[i], level, keepdims=False) for i in stacks}
            operands = *args[:num_consts], *carry, *(xs[i] for i in xs_at)
            results = body.evaluate(operands)
            return results[:num_carry], results[num_carry:]

        levels = jnp.arange(eqn.params["length"], dtype=jnp.int32)
        carry, ys = lax.scan(
            step,
            list(args[num_consts : xs_at.start]),
            (levels, {i: args[i] for i in xs_at if i not in stacks}),
            reverse=eqn.params["reverse"],
            unroll=eqn.params["unroll"],
        )
        return [*carry, *ys]

    with equations.context_of(eqn):
        return jax.make_jaxpr(scan)(*(var.aval for var in eqn.invars))


_RULES = {p.jit_p: _jit, p.remat_p: _remat, p.cond_p: _cond, p.scan_p: _scan}


def rule_for(eqn: Eqn) -> Callable[..., Rewritten] | None:
    return _RULES.get(_compat.primitive_of(eqn))


def _is_a_constraint(sharding: object) -> bool:
    """Whether the sharding tells the compiler something that the arrays' types do not."""
    return isinstance(sharding, NamedSharding) and not sharding.mesh.explicit_axes


def _dropped(views: Views, kept: Views) -> list[View | None]:
    """The views that have to become arrays."""
    return [view if keep is None else None for view, keep in zip(views, kept, strict=True)]


def _without_views(arrays: Arrays, values: Sequence[Operand], kept: Views) -> list[Any]:
    """Values that JAX can carry: None for the views in `kept`, and arrays for the rest."""
    pairs = zip(values, kept, strict=True)
    carried: list[Any] = [value if view is None else None for value, view in pairs]
    return materialize(arrays, carried)


def _with_views(values: Sequence[Operand], kept: Views) -> list[Operand]:
    return [value if view is None else view for value, view in zip(values, kept, strict=True)]
