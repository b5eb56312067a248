"""Loops with a traced trip count that `grad` and `vmap` can still pass through.

XLA updates a table in place inside a `while` loop, but often copies it around a `cond`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._closures import trace_open
from jaxops._tree import PyTree


def differentiable_as(
    plain: Callable[..., PyTree], fast: Callable[..., PyTree], *args: Any
) -> PyTree:
    """`fast(*args)`, with the derivative of `plain`, which must compute the same."""
    # custom_jvp cannot differentiate with respect to what a function closes over.
    plain_body, plain_consts, treedef = trace_open(plain, *args)
    fast_body, fast_consts, _ = trace_open(fast, *args)

    @jax.custom_jvp
    def run(leaves: list[Any], plain_consts: list[Any], fast_consts: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(fast_body, (), *fast_consts, *leaves)

    @run.defjvp
    def run_jvp(primals: Any, tangents: Any) -> Any:
        def run_plain(leaves: list[Any], consts: list[Any]) -> list[Any]:
            return jax.core.eval_jaxpr(plain_body, (), *consts, *leaves)

        return jax.jvp(run_plain, primals[:2], tangents[:2])

    return jax.tree.unflatten(treedef, run(jax.tree.leaves(args), plain_consts, fast_consts))


@jax.custom_batching.custom_vmap
def largest(count: jax.Array) -> jax.Array:
    """`count`, or under `vmap` its maximum: a batched loop would select between whole tables."""
    return count


@largest.def_vmap
def _(axis_size: int, is_batched: Any, count: jax.Array) -> tuple[jax.Array, bool]:
    return largest(jnp.max(count, initial=0)), False


def run_if(condition: jax.Array, fun: Callable[[PyTree], PyTree], value: PyTree) -> PyTree:
    """`fun(value)` if the condition holds, else `value`, as a loop of at most one turn."""

    def branch(condition: jax.Array, value: PyTree) -> PyTree:
        return lax.cond(condition, fun, lambda value: value, value)

    def loop(condition: jax.Array, value: PyTree) -> PyTree:
        return lax.fori_loop(0, condition.astype(jnp.int32), lambda _, value: fun(value), value)

    return differentiable_as(branch, loop, condition, value)
