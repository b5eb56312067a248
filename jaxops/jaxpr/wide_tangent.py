"""A marker that has a loop sum the gradient of a half-precision array in float32.

The gradient of an array that a `scan` closes over is summed in that array's dtype, and a 16-bit sum
of many terms stalls. So the loop closes over a float32 copy too. The marker takes its value from
the array and its derivative from the copy, and the sum then runs in float32.
"""

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

wide_tangent_p = Primitive("jaxops_wide_tangent")


def wide_tangent(x: jax.Array, wide: jax.Array) -> jax.Array:
    """`x`, with the tangent of its float32 copy `wide`."""
    return wide_tangent_p.bind(x, wide)


def _batch(args: list[jax.Array], axes: list[int | None]) -> tuple[jax.Array, int]:
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    return wide_tangent(*map(batching.bdim_at_front, args, axes, [size] * 2)), 0


wide_tangent_p.def_impl(lambda x, wide: x)
wide_tangent_p.def_abstract_eval(lambda x, wide: x)
mlir.register_lowering(wide_tangent_p, lambda ctx, x, wide: [x])
batching.primitive_batchers[wide_tangent_p] = _batch
ad.defjvp(wide_tangent_p, None, lambda tangent, x, wide: tangent.astype(x.dtype))
ad.primitive_transposes[wide_tangent_p] = lambda cotangent, x, wide: [cotangent, None]
