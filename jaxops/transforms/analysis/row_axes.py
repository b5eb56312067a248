"""Whether an operation keeps a table's rows apart.

The arguments here come in pairs: a variable or an equation of one trace, and the same one in a
trace with longer tables.
"""

import math
from collections.abc import Sequence

from jax.extend.core import primitives as p

from jaxops import _compat
from jaxops._types import Eqn, Var
from jaxops.jaxpr.graph import Graph
from jaxops.jaxpr.primitives import Trait, has, named_axes
from jaxops.jaxpr.variables import shape_of

RowAxes = dict[int, int]
"""The axes of an array that count rows, each with its growth, or 0 if that is no whole number."""


class MixesRows(ValueError):
    """A function would treat some of a table's rows otherwise than it treats the table."""


def paired_equations(graph: Graph, longer: Graph) -> list[tuple[Eqn, Eqn]]:
    """Each equation of one trace, with the same equation in a trace for more rows."""
    if list(map(_compat.name_of, graph.eqns)) != list(map(_compat.name_of, longer.eqns)):
        raise MixesRows("chooses its operations by the number of rows")
    return list(zip(graph.eqns, longer.eqns, strict=True))


def row_axes(var: Var, longer: Var) -> RowAxes:
    shapes = shape_of(var), shape_of(longer)
    if len(shapes[0]) != len(shapes[1]):
        raise MixesRows("chooses its shapes by the number of rows")
    sizes = enumerate(zip(*shapes, strict=True))
    return {axis: b // a if a != 0 and b % a == 0 else 0 for axis, (a, b) in sizes if a != b}


def is_row_wise(eqn: Eqn, inputs: Sequence[RowAxes], outputs: Sequence[RowAxes]) -> bool | None:
    """Whether each row of the results comes from just that row of the operands; None if unknown.

    A row may take up several entries of its axis, as long as the rows stay in order.
    """
    if has(eqn, Trait.ELEMENTWISE | Trait.MOVES_AXES | Trait.RANDOM):
        return True
    if has(eqn, Trait.MIXES):
        return False
    rows = {axis for axes in inputs or outputs for axis in axes}
    shapes = list(map(shape_of, (*eqn.invars, *eqn.outvars)))
    if eqn.primitive is p.reshape_p:
        before, after = (
            [(math.prod(shape[:axis]), growth) for axis, growth in axes.items()]
            for shape, axes in ((shapes[0], inputs[0]), (shapes[-1], outputs[0]))
        )
        return not eqn.params["dimensions"] and before == after
    if has(eqn, Trait.ALONG_AXES):
        # An operation such as top_k can also make rows of its own, from a size in its parameters.
        is_new = inputs and any(len(axes) > max(map(len, inputs)) for axes in outputs)
        return not is_new and rows.isdisjoint(named_axes(eqn, len(shapes[0])))
    if has(eqn, Trait.WINDOW):
        padding = eqn.params.get("padding_config")
        return outputs[0] == inputs[0] and all(
            len({shape[axis] for shape in shapes if shape}) == 1
            and not (padding and any(padding[axis]))
            for axis in rows
        )
    if has(eqn, Trait.MATRICES):
        return all(axis < max(map(len, shapes)) - 2 for axis in rows)
    return None
