"""Turning the arrays that a function closes over into arguments."""

from collections.abc import Callable

import jax

from jaxops._types import Jaxpr, PyTree, TreeDef


def trace_open(fun: Callable[..., PyTree], *args: PyTree) -> tuple[Jaxpr, list[jax.Array], TreeDef]:
    """A jaxpr from the constants and the leaves of `args`, the constants, and the result's treedef.

    The jaxpr holds no array, so it can be cached without keeping a tracer or a table alive.
    """
    # JAX would reuse an earlier trace of `fun` itself, with whatever it closed over then.
    closed, result = jax.make_jaxpr(lambda *args: fun(*args), return_shape=True)(*args)
    jaxpr = closed.jaxpr
    opened = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    return opened, list(closed.consts), jax.tree.structure(result)
