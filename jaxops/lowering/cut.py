"""Cutting an array into many small ones, in one operation.

On a CPU, XLA compiles a function for each slice, which takes about 6 ms. A step over many tables
would have hundreds, since their rings are advanced as one array and read as twenty lists each.
"""

import itertools
import math
from collections.abc import Sequence

import jax
from jax import lax

from jaxops._types import Aval, Shape, Var
from jaxops.lowering.operation import Bound, operation


def cut(x: jax.Array, shapes: Sequence[Shape], axis: int = 0) -> list[jax.Array]:
    """Consecutive parts of `x`, along its axes from `axis` on. The `shapes` have all the others."""
    if len(shapes) == 1:
        return [x.reshape(shapes[0])]
    starts = itertools.accumulate((math.prod(shape[axis:]) for shape in shapes), initial=0)
    return cut_pieces(x, axis=axis, pieces=tuple(zip(starts, shapes, strict=False)))


def _types(x: Aval, *, axis: int, pieces: Sequence[tuple[int, Shape]]) -> list[Aval]:
    return [jax.core.ShapedArray(shape, x.dtype) for _, shape in pieces]


def _prune(call: Bound, used: set[Var]) -> Bound:
    pieces = {x: y for x, y in zip(call.results, call.keywords["pieces"], strict=True) if x in used}
    return Bound(call.args, list(pieces), call.keywords | {"pieces": tuple(pieces.values())})


@operation("cut", _types, prune=_prune)
def cut_pieces(x: jax.Array, *, axis: int, pieces: Sequence[tuple[int, Shape]]) -> list[jax.Array]:
    flat = lax.collapse(x, axis)
    return [
        lax.slice_in_dim(flat, start, start + math.prod(shape[axis:]), axis=axis).reshape(shape)
        for start, shape in pieces
    ]
