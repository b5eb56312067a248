"""Finding the state in which an optimizer keeps an average of the weights.

Such an average moves in every step, also for a row that rests. So it goes wrong without a sign when
only the touched rows are updated. A momentum that includes weight decay sums the params too, but it
is fed by the gradient and it steers the update, and an average does not do both.
"""

from collections.abc import Collection, Mapping

from jax.extend.core import primitives as p

from jaxops._types import Jaxpr
from jaxops.jaxpr.dataflow import Value, flatten


def find_averages(
    closed: Jaxpr,
    slots: Mapping[int, int],
    grads: Collection[int],
    params: Collection[int],
    updates: Collection[int],
) -> list[int]:
    """The slots whose new value is a sum of the old one and the params.

    Args:
        closed: The optimizer's update.
        slots: For each argument that is state with rows, the result that takes its place.
        grads: The positions of the gradients among the arguments.
        params: The positions of the params among the arguments.
        updates: The positions of the updates among the results.
    """
    flow = flatten(closed)
    # For each value, the arguments that reach it, and the slots that were summed with params.
    sources: dict[Value, set[int]] = {x: {i} for i, x in enumerate(flow.inputs)}
    summed: dict[Value, set[int]] = {}
    for value in flow.values:
        # A scalar, such as a norm, carries no row.
        operands = [x for x in value.operands if not x.is_scalar]
        sources.setdefault(value, set()).update(*(sources[x] for x in operands))
        summed[value] = set().union(*(summed[x] for x in operands))
        if value.primitive in (p.add_p, p.sub_p) and len(operands) == 2:
            for one, other in (operands, operands[::-1]):
                if any(i in params for i in sources[other]):
                    summed[value] |= sources[one]

    def is_momentum(old: int, new: int) -> bool:
        is_fed = any(i in grads for i in sources[flow.outputs[new]])
        return is_fed and any(old in sources[flow.outputs[j]] for j in updates)

    return [i for i, j in slots.items() if i in summed[flow.outputs[j]] and not is_momentum(i, j)]
