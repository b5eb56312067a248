"""Asking an open trace, by its name scopes, what a value has been through."""

from jaxops import _compat
from jaxops._types import Eqn, Leaf

CATCH_UP = "jaxops.catch_up"
"""The name scope of the operations with which `catch_up` writes a table."""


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
    inner = (x for body in _compat.bodies(eqn) for x in _compat.open_jaxpr(body)[0].eqns)
    return scope in str(eqn.source_info.name_stack) or any(_is_in_scope(x, scope) for x in inner)
