"""Dead-code elimination, by JAX's own pass, which also reaches into calls, loops and branches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.interpreters import partial_eval

from jaxops import _compat
from jaxops._types import Jaxpr, PyTree
from jaxops.jaxpr.closures import trace_open
from jaxops.jaxpr.variables import holds_array


class Pruned(NamedTuple):
    run: Callable[..., PyTree]
    """Takes arguments of the types that were traced."""
    is_used: list[bool]
    """For each argument, whether `run` needs it."""
    has_side_effects: bool
    """Whether `run` may change something, as a write to a `Ref` or an `io_callback` does."""


def without_dead_code(fun: Callable[..., PyTree], *args: jax.Array) -> Pruned:
    """`fun` with no dead code, prints or checks."""
    jaxpr, consts, treedef = trace_open(fun, *args)
    pruned, is_used = partial_eval.dce_jaxpr(_silenced(jaxpr), True)

    def run(*args: jax.Array) -> PyTree:
        used = [x for x, keep in zip([*consts, *args], is_used, strict=True) if keep]
        return jax.tree.unflatten(treedef, jax.core.eval_jaxpr(pruned, (), *used))

    return Pruned(run, is_used[len(consts) :], _compat.has_side_effects(pruned))


def _silenced(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr without its prints and checks: equations that take arrays and give nothing."""
    dropped: set[object] = set()

    def clean(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(clean, x))
        if not (hasattr(x, "eqns") and x.effects):
            return x
        if getattr(x, "jaxpr", x) is not x:
            return x.replace(jaxpr=clean(x.jaxpr))
        eqns = []
        for eqn in x.eqns:
            if not eqn.outvars and all(map(holds_array, eqn.invars)):
                dropped.update(eqn.effects)
            elif eqn.effects:
                params = {key: clean(value) for key, value in eqn.params.items()}
                eqns.append(eqn.replace(params=params, effects=eqn.effects - dropped))
            else:
                eqns.append(eqn)
        return x.replace(eqns=eqns, effects=x.effects - dropped)

    return clean(jaxpr)
