"""Following one axis of an operand through an equation, to where it is in a result.

x.T            axis 0 of x becomes axis 1
x[3:]          it stays axis 0, and each position moves by -3
x.sum(0)       it is gone
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import primitives as p

from jaxops._types import Eqn
from jaxops.jaxpr.dataflow import Number
from jaxops.jaxpr.primitives import IDENTITIES, Trait, broadcast_axes, has
from jaxops.jaxpr.variables import shape_of


class Move(NamedTuple):
    """Position `i` on the operand's axis becomes `i + shift`, if that is in `range(length)`."""

    axis: int | None
    """None if the result has no such axis."""
    shift: int | None
    """None if any position may go anywhere."""
    length: int


def follow_axis(eqn: Eqn, operand: int, axis: int, output: int, numbers: Sequence[Number]) -> Move:
    """`numbers` has that of each operand. An unknown operation may keep any axis of equal size."""
    old, new = shape_of(eqn.invars[operand]), shape_of(eqn.outvars[output])
    name, params = eqn.primitive.name, eqn.params

    def to(place: int | None, shift: int | None = 0) -> Move:
        return Move(None, None, 1) if place is None else Move(place, shift, new[place])

    def among(kept: Sequence[int]) -> Move:
        return to(kept.index(axis) if axis in kept else None)

    def without(dropped: Sequence[int]) -> Move:
        return among([i for i in range(len(old)) if i not in dropped])

    if (axes := broadcast_axes(eqn, may_transpose=True)) is not None:
        return to(axes[axis] if new[axes[axis]] == old[axis] else None)
    if eqn.primitive is p.gather_p:
        return _through_gather(eqn, operand, axis, numbers[1])
    if eqn.primitive is p.dot_general_p:
        return to(_through_dot(eqn, operand, axis))
    if eqn.primitive in IDENTITIES or eqn.primitive in (p.argmax_p, p.argmin_p, p.squeeze_p):
        return without(params["dimensions" if eqn.primitive is p.squeeze_p else "axes"])
    if name == "transpose":
        return among(params["permutation"])
    if name == "stack":
        return to(axis + (axis >= params["axis"]))
    if name == "unstack":
        return Move(None, -output, 1) if axis == params["axis"] else without([params["axis"]])
    if name == "split" and axis == params["axis"]:
        return to(axis, -sum(params["sizes"][:output]))
    if name == "concatenate" and axis == params["dimension"]:
        return to(axis, sum(shape_of(x)[axis] for x in eqn.invars[:operand]))
    if name == "slice":
        is_strided = params["strides"] and params["strides"][axis] > 1
        return to(axis, None if is_strided else -params["start_indices"][axis])
    if name == "dynamic_slice":
        return to(axis, _window(old[axis], new[axis], numbers[1 + axis]))
    if name == "pad":
        low, _, interior = params["padding_config"][axis]
        return to(axis, None if interior else low)
    if name == "reshape":
        # An axis is kept if as many values come before it. Else it is split, or joined to others.
        for i, size in enumerate(new):
            if (size, math.prod(new[:i])) == (old[axis], math.prod(old[:axis])):
                return to(i, 0 if params.get("dimensions") is None else None)
    elif len(old) == len(new) and old[axis] == new[axis]:
        is_in_place = has(eqn, Trait.ELEMENTWISE) or name in ("split", "concatenate")
        return to(axis, 0 if is_in_place else None)
    elif len(old) == len(new) and has(eqn, Trait.ELEMENTWISE | Trait.WINDOW):
        return to(axis if has(eqn, Trait.WINDOW) else None, None)
    return to(next((i for i, size in enumerate(new) if size == old[axis] != 1), None), None)


def _window(size: int, length: int, start: Number) -> int | None:
    """The shift of a window on an axis."""
    if size == length:
        return 0
    return (
        -min(max(int(start), 0), size - length) if start is not None and type(size) is int else None
    )


def _through_gather(eqn: Eqn, operand: int, axis: int, start: Number) -> Move:
    numbers, new = eqn.params["dimension_numbers"], shape_of(eqn.outvars[0])
    batch = [i for i in range(len(new)) if i not in numbers.offset_dims]
    if operand == 0 and axis in numbers.operand_batching_dims:
        operand, pair = 1, numbers.operand_batching_dims.index(axis)
        axis = numbers.start_indices_batching_dims[pair]
    if operand == 1:
        return Move(batch[axis], 0, new[batch[axis]]) if axis < len(batch) else Move(None, None, 1)
    old, length = shape_of(eqn.invars[0]), eqn.params["slice_sizes"][axis]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = dict(
        zip((i for i in range(len(old)) if i not in dropped), numbers.offset_dims, strict=True)
    )
    shift = _window(old[axis], length, start if axis in numbers.start_index_map else 0)
    return Move(windows.get(axis), shift, length)


def _through_dot(eqn: Eqn, operand: int, axis: int) -> int | None:
    summed, paired = eqn.params["dimension_numbers"]
    if axis in paired[operand]:
        return list(paired[operand]).index(axis)
    free = [
        (k, i)
        for k, var in enumerate(eqn.invars)
        for i in range(len(shape_of(var)))
        if i not in (*summed[k], *paired[k])
    ]
    return len(paired[0]) + free.index((operand, axis)) if (operand, axis) in free else None
