"""A branch that XLA runs in place.

XLA updates a table in place inside a `while` loop, but often copies it around a `cond`. A GPU waits
for the host at each test of a loop, and once at a `cond`. So there, a branch with little work runs
in every call, as `masking.py` describes. Any other is the one kind of `cond` that copies nothing,
whose *false* branch does the writing.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._types import PyTree
from jaxops.jaxpr.closures import trace_open
from jaxops.lowering.masking import masked

GPUS = "cuda", "rocm"


def run_if(condition: jax.Array, fun: Callable[[PyTree], PyTree], value: PyTree) -> PyTree:
    """`fun(value)` if the condition holds, else `value`."""
    # custom_jvp cannot differentiate with respect to what a function closes over.
    body, consts, treedef = trace_open(fun, value)
    Leaves = list[jax.Array]

    def call(consts: Leaves, leaves: Leaves) -> Leaves:
        return jax.core.eval_jaxpr(body, (), *consts, *leaves)

    def loop(condition: jax.Array, consts: Leaves, leaves: Leaves) -> Leaves:
        return lax.fori_loop(0, condition.astype(jnp.int32), lambda _, x: call(consts, x), leaves)

    def branch(condition: jax.Array, consts: Leaves, leaves: Leaves) -> Leaves:
        return lax.cond(~condition, lambda _, leaves: leaves, call, consts, leaves)

    @jax.custom_jvp
    def run(condition: jax.Array, consts: Leaves, leaves: Leaves) -> Leaves:
        on_gpus = dict.fromkeys(GPUS, masked(body) or branch)
        return lax.platform_dependent(condition, consts, leaves, default=loop, **on_gpus)

    @run.defjvp
    def _(primals: PyTree, tangents: PyTree) -> PyTree:
        return jax.jvp(functools.partial(branch, primals[0]), primals[1:], tangents[1:])

    return jax.tree.unflatten(treedef, run(condition, consts, jax.tree.leaves(value)))
