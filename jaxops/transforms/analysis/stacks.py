"""Whether a function treats the row axes of a stacked table as one.

An optimizer gets a stack's touched rows as one list, which does not show where in the stack each
row is. So it must not work along just some row axes. To check that, it is traced with a different
growth on each row axis, and every array must have all of those axes or none.
"""

import math
from collections.abc import Callable, Mapping

from jax.extend.core import primitives as p

from jaxops import _compat
from jaxops._types import Jaxpr, Shape
from jaxops.jaxpr.graph import graph_of
from jaxops.transforms.analysis.row_axes import (
    MixesRows,
    RowAxes,
    is_row_wise,
    paired_equations,
    row_axes,
)


def check_stacks(
    trace: Callable[[Mapping[int, Shape]], Jaxpr], id_shapes: Mapping[int, Shape]
) -> None:
    """`trace` takes the sizes of each table's row axes, as `id_shapes` has them.

    Raises:
        MixesRows: If the function works along some of a table's row axes, and not along all.
    """
    for rank in {len(shape) for shape in id_shapes.values()} - {1}:
        growths = list(range(2, 2 + rank))
        # The first axis may be split over devices, so it keeps its size, which they can share.
        small = {k: (x[0], *[2] * (rank - 1)) for k, x in id_shapes.items() if len(x) == rank}
        large = {k: tuple(a * b for a, b in zip(x, growths, strict=True)) for k, x in small.items()}
        _check(trace({**id_shapes, **small}), trace({**id_shapes, **large}), growths)


def _check(closed: Jaxpr, grown: Jaxpr, growths: list[int]) -> None:
    def is_whole(axes: RowAxes) -> bool:
        is_in_order = list(axes.values()) in (growths, [math.prod(growths)])
        return not axes or (is_in_order and max(axes) - min(axes) < len(axes))

    for eqn, other in paired_equations(graph_of(closed), graph_of(grown)):
        inputs = list(map(row_axes, eqn.invars, other.invars))
        outputs = list(map(row_axes, eqn.outvars, other.outvars))
        if not any(inputs + outputs):
            continue
        is_apart = eqn.primitive is p.reshape_p or is_row_wise(eqn, inputs, outputs) is not False
        if not (is_apart and all(map(is_whole, outputs))):
            raise MixesRows(
                f"tells the row axes of a stacked table apart in {_compat.name_of(eqn)}"
            )
        for pair in zip(_compat.bodies(eqn), _compat.bodies(other), strict=True):
            _check(*pair, growths)
