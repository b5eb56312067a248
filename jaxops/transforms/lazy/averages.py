"""Finding the state in which an optimizer keeps an average of the weights.

Such an average moves in every step, also for a row that rests. So it goes wrong without a sign when
only the touched rows are updated. A momentum that includes weight decay sums the params too, but a
momentum both reads the gradient and affects the update, and an average does not do both.
"""

import collections
from collections.abc import Collection, Mapping

from jax.extend.core import primitives as p

from jaxops._types import Var
from jaxops.jaxpr.dataflow import Dataflow
from jaxops.jaxpr.variables import is_scalar


def find_averages(
    flow: Dataflow,
    slots: Mapping[int, int],
    grads: Collection[int],
    params: Collection[int],
    updates: Collection[int],
) -> list[int]:
    """The slots whose new value is a sum of the old one and the params.

    Args:
        flow: The optimizer's update.
        slots: For each argument that is state with rows, the result that takes its place.
        grads: The positions of the gradients among the arguments.
        params: The positions of the params among the arguments.
        updates: The positions of the updates among the results.
    """
    graph = flow.graph
    # For each variable, the arguments that reach it, and the slots that were summed with params.
    sources = collections.defaultdict(set, {var: {i} for i, var in enumerate(graph.inputs)})
    summed = collections.defaultdict[Var, set[int]](set)
    for eqn in graph.eqns:
        # A scalar, such as a norm, carries no row.
        operands = [x for x in eqn.invars if not is_scalar(x)]
        for var in eqn.outvars:
            sources[var].update(*(sources[x] for x in operands))
            summed[var].update(*(summed[x] for x in operands))
        if eqn.primitive in (p.add_p, p.sub_p) and len(operands) == 2:
            for one, other in (operands, operands[::-1]):
                if any(i in params for i in sources[other]):
                    summed[eqn.outvars[0]] |= sources[one]

    def is_momentum(old: int, new: int) -> bool:
        is_fed = any(i in grads for i in sources[graph.outputs[new]])
        return is_fed and any(old in sources[graph.outputs[j]] for j in updates)

    return [i for i, j in slots.items() if i in summed[graph.outputs[j]] and not is_momentum(i, j)]
