"""Finding the larger array that a table's gradient is a part of.

A model with many tables joins their rows, so the backward pass cuts one array into a gradient for
each table. XLA would copy each part for a kernel, in a launch of its own. But a part's rows are
also rows of the whole array, and a kernel can read them there:

    the whole is [2, 3 * width], which is 6 rows; the second table's part is rows [1, 4] of those
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives as p

from jaxops import _compat, _dtypes
from jaxops._types import Eqn, Rows
from jaxops.jaxpr.graph import graph_of
from jaxops.jaxpr.primitives import Trait, broadcast_axes, has, is_understood
from jaxops.rows.batch import Source
from jaxops.sharding import mesh


def source_of(values: Rows) -> Source | None:
    """None unless the trace shows that the rows were cut out of a larger array."""
    if mesh.is_on_several(values) or not _is_countable(values):
        return None
    width, cuts = math.prod(values.shape[1:]), []
    for whole, sizes in _cuts(values):
        if any(x % width for x in sizes):
            break
        cuts.append((whole, [x // width for x in sizes]))
    if not cuts:
        return None
    rows = lax.iota(jnp.int32, len(values))
    for _, (start, length, stride) in cuts:
        rows = lax.div(rows, jnp.int32(length)) * stride + start + lax.rem(rows, jnp.int32(length))
    return Source(mesh.retype(cuts[-1][0]).reshape(-1, *values.shape[1:]), rows)


def _cuts(x: jax.Array) -> Iterator[tuple[jax.Array, tuple[int, int, int]]]:
    """Each array that `x` was cut from, nearest first, and where the part lies among its values.

    A part is stretches of one length. The three numbers are its start, that length, and a stride.
    """
    while True:
        eqn, operands = _compat.maker_of(x)
        if eqn is None or len(operands) != 1 or not _is_countable(whole := operands[0]):
            return
        if eqn.primitive.name in ("split", "unstack") and is_understood(eqn):
            axis, part = eqn.params["axis"], _compat.result_number(x)
            after = math.prod(whole.shape[axis + 1 :])
            sizes = eqn.params.get("sizes", [1] * whole.shape[axis])
            start, length = int(sum(sizes[:part])), int(sizes[part])
            yield whole, (start * after, length * after, whole.shape[axis] * after)
        elif not _keeps_values_in_order(eqn, whole, x):
            return
        x = whole


def _is_countable(x: jax.Array) -> bool:
    is_array = isinstance(jax.typeof(x), jax.core.ShapedArray)
    return is_array and not jax.export.is_symbolic_dim(x.size) and 0 < x.size <= _dtypes.INT32_MAX


def _keeps_values_in_order(eqn: Eqn, operand: jax.Array, result: jax.Array) -> bool:
    if eqn.primitive is p.jit_p:  # `jnp.hstack` makes such calls, which do nothing.
        body = graph_of(eqn.params["jaxpr"])
        return body.outputs == body.inputs
    if not is_understood(eqn):
        return False
    if eqn.primitive is p.convert_element_type_p:
        return _dtypes.is_16_bit(operand.dtype) and result.dtype == jnp.float32
    if eqn.primitive is p.broadcast_in_dim_p and broadcast_axes(eqn) is None:
        return False
    # A sum along axes of size 1 is the transpose of adding them.
    is_reshape = has(eqn, Trait.RESHAPES) or eqn.primitive is p.reduce_sum_p
    return is_reshape and operand.size == result.size
