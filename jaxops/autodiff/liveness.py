"""Which values of a jaxpr a gradient can reach.

The analysis errs only towards "live". A value that it calls dead has a gradient of exactly zero,
so a table may be used densely there, and rows that are read there are not listed.
"""

from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn, Literal
from jax.extend.core import primitives as p

from jaxops._types import Atom, Jaxpr
from jaxops.jaxpr.jaxprs import bodies, open_jaxpr, scan_split
from jaxops.jaxpr.primitives import Trait, has, has_tangent, stops_gradient


def live_variables(jaxpr: Jaxpr, live_outputs: Sequence[bool]) -> set[Atom]:
    live: set[Atom] = set()

    def mark(atoms: Sequence[Atom], flags: Sequence[bool]) -> None:
        for atom, flag in zip(atoms, flags, strict=True):
            if flag and not isinstance(atom, Literal) and has_tangent(atom.aval):
                live.add(atom)

    mark(jaxpr.outvars, live_outputs)
    for eqn in reversed(jaxpr.eqns):
        mark(eqn.invars, live_operands(eqn, [var in live for var in eqn.outvars]))
    return live


def live_operands(eqn: JaxprEqn, live_outputs: Sequence[bool]) -> list[bool]:
    primitive, params = eqn.primitive, eqn.params
    # What is written to a mutable reference can come back anywhere.
    if not all(isinstance(x.aval, jax.core.ShapedArray) for x in (*eqn.invars, *eqn.outvars)):
        return [True] * len(eqn.invars)
    if not any(live_outputs) or stops_gradient(eqn):
        return [False] * len(eqn.invars)
    if has(eqn, Trait.CALL):
        return _live_inputs(bodies(eqn)[0], live_outputs)
    if primitive is p.cond_p:
        branches = [_live_inputs(branch, live_outputs) for branch in params["branches"]]
        return [False, *map(any, zip(*branches, strict=True))]
    if primitive is p.scan_p:
        return loop_liveness(params["jaxpr"], *scan_split(eqn), live_outputs)[0]
    if primitive is p.while_p:
        sizes = params["body_nconsts"], len(eqn.outvars)
        inputs, _ = loop_liveness(params["body_jaxpr"], *sizes, live_outputs)
        return [False] * params["cond_nconsts"] + inputs
    return [True] * len(eqn.invars)


def loop_liveness(
    body: Jaxpr, num_consts: int, num_carry: int, live_outputs: Sequence[bool]
) -> tuple[list[bool], list[bool]]:
    """The live inputs and outputs of a loop body, whose carry also feeds later iterations."""
    outputs = list(live_outputs)
    carried = slice(num_consts, num_consts + num_carry)
    while True:
        inputs = _live_inputs(body, outputs)
        carry = [a or b for a, b in zip(inputs[carried], outputs[:num_carry], strict=True)]
        if carry == outputs[:num_carry]:
            inputs[carried] = carry
            return inputs, outputs
        outputs[:num_carry] = carry


def _live_inputs(closed: Jaxpr, live_outputs: Sequence[bool]) -> list[bool]:
    jaxpr, _ = open_jaxpr(closed)
    live = live_variables(jaxpr, live_outputs)
    return [var in live for var in jaxpr.invars]
