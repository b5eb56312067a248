"""Tracing a rule, so that its work can be shared between a vector program and XLA."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax

from jaxops._types import PyTree, Var
from jaxops.jaxpr.graph import Graph, graph_of, open_jit
from jaxops.sharding import mesh

Values: TypeAlias = dict[Var, jax.Array]


class Traced(NamedTuple):
    """A rule's graph, with its argument and its result as pytrees of variables."""

    graph: Graph
    argument: PyTree
    result: PyTree
    inputs: list[jax.Array]
    can_fuse: bool

    def compute(self, wanted: Sequence[Var], known: Values | None = None) -> Values:
        return self.graph.compute(wanted, self.inputs, known)


def trace(rule: Callable[[PyTree], PyTree], argument: PyTree) -> Traced:
    closed, result = jax.make_jaxpr(rule, return_shape=True)(argument)
    inputs, treedef = jax.tree.flatten(argument)
    can_fuse = not any(map(mesh.is_sharded, inputs))
    graph = graph_of(closed).expanded(open_jit) if can_fuse else graph_of(closed)
    result = jax.tree.unflatten(jax.tree.structure(result), graph.outputs)
    return Traced(graph, jax.tree.unflatten(treedef, graph.inputs), result, inputs, can_fuse)
