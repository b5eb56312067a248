"""Tracing a rule, so that its work can be shared between a vector program and XLA."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax

from jaxops._types import PyTree, Var
from jaxops.jaxpr.graph import Graph, graph_of, open_jit

Values: TypeAlias = dict[Var, jax.Array]


class Traced(NamedTuple):
    """A rule's graph, with its argument and its result as pytrees of variables."""

    graph: Graph
    argument: PyTree
    result: PyTree
    inputs: list[jax.Array]

    def compute(self, wanted: Sequence[Var], known: Values | None = None) -> Values:
        return self.graph.compute(wanted, self.inputs, known)


def trace(rule: Callable[[PyTree], PyTree], argument: PyTree) -> Traced:
    closed, result = jax.make_jaxpr(rule, return_shape=True)(argument)
    inputs, treedef = jax.tree.flatten(argument)
    graph = graph_of(closed).expanded(open_jit)
    result = jax.tree.unflatten(jax.tree.structure(result), graph.outputs)
    return Traced(graph, jax.tree.unflatten(treedef, graph.inputs), result, inputs)
