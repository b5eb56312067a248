"""A traced function as a flat graph, of which any part can be run."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import jax
from jax.extend.core import JaxprEqn, Literal
from jax.extend.core import primitives as p

from jaxops._types import Array, Atom, Aval, Jaxpr, PyTree
from jaxops.jaxpr import jaxprs


@dataclasses.dataclass(eq=False)
class Node:
    """An array in the graph. Without a step, it is an argument or a constant."""

    aval: Aval
    step: "Step | None" = None


@dataclasses.dataclass(eq=False)
class Step:
    position: int
    eqn: JaxprEqn
    operands: list[Node]
    results: list[Node]


class Graph:
    """`fun(argument)`, with `argument` and `result` as pytrees of nodes.

    With `open_calls`, the steps of a jitted function stand in place of the call.
    """

    def __init__(self, fun: Callable[[PyTree], PyTree], argument: PyTree, open_calls: bool):
        self._open_calls = open_calls
        self._steps: list[Step] = []
        self._given: dict[Node, Array] = {}
        closed, result = jax.make_jaxpr(fun, return_shape=True)(argument)
        leaves, treedef = jax.tree.flatten(argument)
        inputs = list(map(self._give, closed.in_avals, leaves))
        self.argument = jax.tree.unflatten(treedef, inputs)
        self.result = jax.tree.unflatten(jax.tree.structure(result), self._add(closed, inputs))

    def run(self, wanted: Iterable[Node]) -> dict[Node, Array]:
        """The values of the nodes, of all that they need, and of what has an effect."""
        needed, steps = set(wanted), []
        for step in reversed(self._steps):
            # A step with no result is there for an effect, whether or not it declares one.
            if step.eqn.effects or not step.results or not needed.isdisjoint(step.results):
                steps.append(step)
                needed.update(step.operands)
        values = {node: value for node, value in self._given.items() if node in needed}
        for step in reversed(steps):
            with jaxprs.context_of(step.eqn):
                results = jaxprs.bind(step.eqn, [values[node] for node in step.operands])
            values.update(zip(step.results, results, strict=True))
        return values

    def _give(self, aval: Aval, value: Array) -> Node:
        node = Node(aval)
        self._given[node] = value
        return node

    def _add(self, closed: Jaxpr, inputs: Sequence[Node]) -> list[Node]:
        jaxpr, consts = jaxprs.open_jaxpr(closed)
        nodes = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            nodes[var] = self._give(var.aval, const)

        def read(atom: Atom) -> Node:
            return self._give(atom.aval, atom.val) if isinstance(atom, Literal) else nodes[atom]

        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            if self._open_calls and eqn.primitive is p.jit_p and eqn.outvars:
                results = self._add(eqn.params["jaxpr"], operands)
            else:
                step = Step(len(self._steps), eqn, operands, [])
                results = step.results = [Node(var.aval, step) for var in eqn.outvars]
                self._steps.append(step)
            nodes.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))
