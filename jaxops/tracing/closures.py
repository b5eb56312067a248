"""Turning the arrays that a function closes over into arguments."""

import weakref
from collections.abc import Callable

import jax

from jaxops._types import Array, Jaxpr, PyTree, TreeDef

_WITHOUT_CONSTANTS: weakref.WeakKeyDictionary[Jaxpr, Jaxpr] = weakref.WeakKeyDictionary()


def trace_open(fun: Callable[..., PyTree], *args: PyTree) -> tuple[Jaxpr, list[Array], TreeDef]:
    """A jaxpr from the constants and the leaves of `args`, the constants, and the result's treedef.

    The jaxpr holds no array, so it can be cached without keeping a tracer or a table alive. It is
    the same object whenever JAX reuses its trace of `fun`.
    """
    closed, result = jax.make_jaxpr(fun, return_shape=True)(*args)
    jaxpr = closed.jaxpr
    if jaxpr not in _WITHOUT_CONSTANTS:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        _WITHOUT_CONSTANTS[jaxpr] = jaxpr.replace(constvars=[], invars=inputs)
    return _WITHOUT_CONSTANTS[jaxpr], list(closed.consts), jax.tree.structure(result)
