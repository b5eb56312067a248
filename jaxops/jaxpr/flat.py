"""A jaxpr with some of its `jit` calls opened, so that a pattern can span them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Literal, Var
from jax.extend.core import primitives as p
from jax.sharding import Sharding

from jaxops._types import Array, Atom, Jaxpr
from jaxops.jaxpr.jaxprs import open_jaxpr


class Flat(NamedTuple):
    """Has what `jaxprs.evaluate` and the analyses read of a jaxpr."""

    constvars: list[Atom]
    consts: list[Array]
    invars: list[Atom]
    outvars: list[Atom]
    eqns: list[JaxprEqn]


def flatten(
    closed: Jaxpr, should_open: Callable[[JaxprEqn], bool], visit: Callable[[JaxprEqn], None]
) -> Flat:
    """Opens the calls that `should_open` picks. `visit` sees each equation that stays, in order."""
    flat = Flat([], [], list(open_jaxpr(closed)[0].invars), [], [])

    def add(closed: Jaxpr, inputs: Sequence[Atom], caller: JaxprEqn | None) -> list[Atom]:
        jaxpr, consts = open_jaxpr(closed)
        names = dict(zip(jaxpr.invars, inputs, strict=True))

        def define(old: Sequence[Atom]) -> list[Atom]:
            # One jaxpr may be the body of several calls.
            new = [Var(var.aval) for var in old] if caller else list(old)
            names.update(zip(old, new, strict=True))
            return new

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

        flat.constvars.extend(define(jaxpr.constvars))
        flat.consts.extend(consts)
        for old in jaxpr.eqns:
            eqn = old.replace(invars=read(old.invars))
            if caller:
                scope = caller.source_info.name_stack + eqn.source_info.name_stack
                eqn = eqn.replace(source_info=eqn.source_info.replace(name_stack=scope))
            if _is_bare_call(eqn) and should_open(eqn):
                results = add(eqn.params["jaxpr"], eqn.invars, eqn)
                names.update(zip(old.outvars, results, strict=True))
            else:
                flat.eqns.append(eqn.replace(outvars=define(old.outvars)))
                visit(flat.eqns[-1])
        return read(jaxpr.outvars)

    flat.outvars.extend(add(closed, flat.invars, None))
    return flat


def _is_bare_call(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not p.jit_p:
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    return not any(isinstance(x, Sharding) for x in shardings)
