"""Which values of a jaxpr a gradient can reach.

The analysis errs only towards "live". A value that it calls dead has a gradient of exactly zero,
so a table may be used densely there, and rows that are read there are not listed.
"""

from collections.abc import Sequence

from jax.extend.core import primitives as p

from jaxops import _compat
from jaxops._types import Eqn, Jaxpr, Var
from jaxops.jaxpr.graph import Graph, graph_of
from jaxops.jaxpr.primitives import Trait, has, stops_gradient
from jaxops.jaxpr.variables import has_tangent, holds_array


def live_variables(graph: Graph, live_outputs: Sequence[bool]) -> set[Var]:
    live: set[Var] = set()

    def mark(variables: Sequence[Var], flags: Sequence[bool]) -> None:
        pairs = zip(variables, flags, strict=True)
        live.update(var for var, flag in pairs if flag and has_tangent(var.aval))

    mark(graph.outputs, live_outputs)
    for eqn in reversed(graph.eqns):
        mark(eqn.invars, live_operands(eqn, [var in live for var in eqn.outvars]))
    return live


def live_operands(eqn: Eqn, live_outputs: Sequence[bool]) -> list[bool]:
    primitive, params = eqn.primitive, eqn.params
    # A value written to a mutable reference may be read anywhere later, so it counts as live.
    if not all(map(holds_array, eqn.invars + eqn.outvars)):
        return [True] * len(eqn.invars)
    if not any(live_outputs) or stops_gradient(eqn):
        return [False] * len(eqn.invars)
    if has(eqn, Trait.CALL) or primitive.name == "shard_map":
        return _live_inputs(_compat.bodies(eqn)[0], live_outputs)
    if primitive is p.cond_p:
        branches = [_live_inputs(branch, live_outputs) for branch in params["branches"]]
        return [False, *map(any, zip(*branches, strict=True))]
    if primitive is p.scan_p:
        return loop_liveness(params["jaxpr"], *_compat.scan_split(eqn), live_outputs)[0]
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
    graph = graph_of(closed)
    live = live_variables(graph, live_outputs)
    return [var in live for var in graph.inputs]
