"""Rebuilding a `cond` around new branches."""

from collections.abc import Callable, Sequence

import jax
from jax import lax

from jaxops._types import Eqn, PyTree
from jaxops.jaxpr import equations
from jaxops.jaxpr.graph import graph_of


def switch_like(eqn: Eqn, index: jax.Array, branches: Sequence[Callable], *args: PyTree) -> PyTree:
    """`lax.switch`, with the other parameters of `eqn`, such as the platform of each branch."""
    kept = {key: value for key, value in eqn.params.items() if key != "branches"}
    if not kept:
        return lax.switch(index, branches, *args)
    closed, result = jax.make_jaxpr(lambda: lax.switch(index, branches, *args), return_shape=True)()

    def apply(new: Eqn, operands: list[jax.Array]) -> list[jax.Array]:
        return equations.bind(new, operands, **kept if new.primitive is eqn.primitive else {})

    return jax.tree.unflatten(jax.tree.structure(result), graph_of(closed).evaluate([], apply))
