"""A branch that XLA runs in place.

XLA updates a table in place inside a `while` loop, but often copies it around a `cond`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._types import PyTree
from jaxops.jaxpr.closures import trace_open


def run_if(condition: jax.Array, fun: Callable[[PyTree], PyTree], value: PyTree) -> PyTree:
    """`fun(value)` if the condition holds, else `value`, as a loop of at most one turn."""
    # custom_jvp cannot differentiate with respect to what a function closes over.
    body, consts, treedef = trace_open(fun, value)
    Leaves = list[jax.Array]

    def call(consts: Leaves, leaves: Leaves) -> Leaves:
        return jax.core.eval_jaxpr(body, (), *consts, *leaves)

    @jax.custom_jvp
    def loop(condition: jax.Array, consts: Leaves, leaves: Leaves) -> Leaves:
        return lax.fori_loop(0, condition.astype(jnp.int32), lambda _, x: call(consts, x), leaves)

    @loop.defjvp
    def _(primals: PyTree, tangents: PyTree) -> PyTree:
        def branch(consts: Leaves, leaves: Leaves) -> Leaves:
            return lax.cond(primals[0], call, lambda _, leaves: leaves, consts, leaves)

        return jax.jvp(branch, primals[1:], tangents[1:])

    return jax.tree.unflatten(treedef, loop(condition, consts, jax.tree.leaves(value)))
