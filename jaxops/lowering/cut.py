"""Cutting an array into many small ones, in one operation.

On a CPU, XLA compiles a function for each slice, which takes about 6 ms. A step over many tables
would have hundreds, since their rings are advanced as one array and read as twenty lists each.
"""

import itertools
import math
from collections.abc import Sequence

import jax
from jax import lax

from jaxops._types import Aval, Eqn, Shape
from jaxops.lowering.operation import Operation


def cut(x: jax.Array, shapes: Sequence[Shape], axis: int = 0) -> list[jax.Array]:
    """Consecutive parts of `x`, along its axes from `axis` on. The `shapes` have all the others."""
    if len(shapes) == 1:
        return [x.reshape(shapes[0])]
    starts = itertools.accumulate((math.prod(shape[axis:]) for shape in shapes), initial=0)
    return CUT(x, axis=axis, pieces=tuple(zip(starts, shapes, strict=False)))


def _reference(x: jax.Array, *, axis: int, pieces: Sequence[tuple[int, Shape]]) -> list[jax.Array]:
    flat = lax.collapse(x, axis)
    return [
        lax.slice_in_dim(flat, start, start + math.prod(shape[axis:]), axis=axis).reshape(shape)
        for start, shape in pieces
    ]


def _result_types(x: Aval, *, axis: int, pieces: Sequence[tuple[int, Shape]]) -> list[Aval]:
    return [jax.core.ShapedArray(shape, x.dtype) for _, shape in pieces]


def _prune(eqn: Eqn, is_used: list[bool]) -> Eqn:
    pieces = tuple(itertools.compress(eqn.params["pieces"], is_used))
    outvars = list(itertools.compress(eqn.outvars, is_used))
    return eqn.replace(outvars=outvars, params=eqn.params | {"pieces": pieces})


CUT = Operation("cut", reference=_reference, result_types=_result_types, prune=_prune)
