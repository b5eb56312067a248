"""Turning the arrays that a function closes over into arguments."""

from collections.abc import Callable

import jax
import numpy as np
from jax.extend.core import Literal

from jaxops import _checks
from jaxops._types import Array, Atom, Jaxpr, PyTree, TreeDef
from jaxops.jaxpr.jaxprs import open_jaxpr


def trace_open(fun: Callable[..., PyTree], *args: PyTree) -> tuple[Jaxpr, list[Array], TreeDef]:
    """A jaxpr from the constants and the leaves of `args`, the constants, and the result's treedef.

    The jaxpr holds no array, so it can be cached without keeping a tracer or a table alive.
    """
    # JAX would reuse an earlier trace of `fun` itself, with whatever it closed over then.
    closed, result = jax.make_jaxpr(lambda *args: fun(*args), return_shape=True)(*args)
    jaxpr = closed.jaxpr
    opened = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    return opened, list(closed.consts), jax.tree.structure(result)


def are_identical(a: object, b: object) -> bool:
    """Whether two jaxprs, or parameters of theirs, are certain to mean the same."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if hasattr(a, "eqns"):
        return are_identical(_parts(a), _parts(b))
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(are_identical, a, b))
    return not _checks.is_array(a) and (a == b) is True


def _parts(closed: Jaxpr) -> list[object]:
    jaxpr, consts = open_jaxpr(closed)
    made = (var for eqn in jaxpr.eqns for var in eqn.outvars)
    numbers = {var: i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars, *made))}

    def name(atom: Atom) -> object:
        return atom.aval, np.asarray(atom.val).tobytes() if isinstance(atom, Literal) else numbers[
            atom
        ]

    equations = [
        (eqn.primitive, eqn.ctx, [*eqn.params.items()], [*map(name, eqn.invars)])
        for eqn in jaxpr.eqns
    ]
    return [list(consts), [var.aval for var in numbers], equations, [*map(name, jaxpr.outvars)]]
