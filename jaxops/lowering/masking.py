"""Running a branch whether or not it is taken, in such a way that it then changes nothing.

A GPU waits for the host at each branch, which costs more than a little needless work does. A small
array can be computed all the same, and then chosen from its new value and its old one. For a table
that would be a whole pass. But an operation on rows changes no table if its ids are all `PAD`:

    if c: table = add(table, ids, rows); count += 1
    table = add(table, where(c, ids, PAD), rows); count = where(c, count + 1, count)
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import primitives as p

from jaxops import _compat
from jaxops._types import Eqn, Jaxpr, Var
from jaxops.jaxpr import equations
from jaxops.jaxpr.graph import graph_of, open_jit
from jaxops.jaxpr.variables import holds_array
from jaxops.lowering.operation import idle_form
from jaxops.sharding import mesh

Leaves = Sequence[jax.Array]
# To compute and choose more values than this in every call would take longer than a wait does.
_MOST_CHOSEN = 2**23


def masked(body: Jaxpr) -> Callable[[jax.Array, Leaves, Leaves], Leaves] | None:
    """A function of a condition, constants and leaves; None if the body is better left a branch.

    The body takes the constants and the leaves, and gives new leaves. So does the function, but
    only if the condition holds.
    """
    if body.effects or _has_loop(body) or not all(map(holds_array, body.invars)):
        return None
    if any(mesh.is_on_several(var.aval) for var in body.invars):
        return None  # The devices would exchange rows in every call.
    graph = graph_of(body).expanded(open_jit)
    # For each value, the input that it equals if the condition does not hold.
    origins: dict[Var, Var] = {var: var for var in graph.inputs}
    for eqn in graph.eqns:
        if idle := idle_form(eqn):
            origins |= {new: origins[old] for new, old in idle.kept.items() if old in origins}
    olds = graph.inputs[len(graph.inputs) - len(graph.outputs) :]
    is_kept = [origins.get(new) is old for new, old in zip(graph.outputs, olds, strict=True)]
    size = sum(old.aval.size for old, x in zip(olds, is_kept, strict=True) if not x)
    if jax.export.is_symbolic_dim(size) or size > _MOST_CHOSEN:
        return None

    def run(condition: jax.Array, consts: Leaves, leaves: Leaves) -> Leaves:
        def apply(eqn: Eqn, args: list[jax.Array]) -> Leaves:
            if idle := idle_form(eqn):
                for i, var in enumerate(eqn.invars):
                    if var in idle.fills:
                        args[i] = jnp.where(condition, args[i], idle.fills[var])
            return equations.bind(eqn, args)

        results = zip(graph.evaluate([*consts, *leaves], apply), leaves, is_kept, strict=True)
        return [new if x else jnp.where(condition, new, old) for new, old, x in results]

    return run


def _has_loop(jaxpr: Jaxpr) -> bool:
    """A loop may take any time, and on a GPU it waits for the host all the same."""
    eqns = _compat.open_jaxpr(jaxpr)[0].eqns
    return any(
        eqn.primitive in (p.while_p, p.scan_p) or any(map(_has_loop, _compat.bodies(eqn)))
        for eqn in eqns
    )
