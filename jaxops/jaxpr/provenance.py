"""Asking a trace, by its name scopes, what a value has been through or what a function calls."""

import re

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxops import _compat
from jaxops._types import Eqn, Jaxpr, Leaf

CATCH_UP = "jaxops.catch_up"
"""The name scope of the operations with which `catch_up` writes a table."""
TRANSFORM = "jaxops.transform"
"""The name scope that shows one of our transformations in a trace of an optimizer."""
RATES = "jaxops.rates="
"""The start of the name scopes in which a trace of `exact` shows Adam's rates."""


def leave_mark(scope: str) -> None:
    """Adds an equation that does nothing to any open trace, for `has_scope` to find."""
    with jax.named_scope(scope):
        checkpoint_name(0, scope)


def has_scope(jaxpr: Jaxpr, scope: str) -> bool:
    """Whether any equation, at any depth, was made inside that `jax.named_scope`."""
    return any(_is_in_scope(eqn, scope) for eqn in _compat.open_jaxpr(jaxpr)[0].eqns)


def scopes_after(jaxpr: Jaxpr, start: str) -> set[str]:
    """The rest of the name of each scope, at any depth, whose name has this start."""
    found = set()
    for eqn in _compat.open_jaxpr(jaxpr)[0].eqns:
        found |= set(re.findall(f"{re.escape(start)}([^/)]*)", str(eqn.source_info.name_stack)))
        found.update(*(scopes_after(body, start) for body in _compat.bodies(eqn)))
    return found


def is_outside_scope(x: Leaf, scope: str) -> bool:
    """Whether `x` is known not to come from any operation in that `jax.named_scope`.

    Only the traces that are still open can be asked, so nothing is known of a concrete array, and
    the history of a jitted function's argument begins with the call.
    """
    if not _compat.is_staged(x):
        return False
    seen, pending = set[int](), [x]
    while pending:
        eqn, operands = _compat.maker_of(pending.pop())
        if eqn is not None and id(eqn) not in seen:
            if _is_in_scope(eqn, scope):
                return False
            seen.add(id(eqn))
            pending += operands
    return True


def _is_in_scope(eqn: Eqn, scope: str) -> bool:
    is_named = scope in str(eqn.source_info.name_stack)
    return is_named or any(has_scope(body, scope) for body in _compat.bodies(eqn))
