"""What can be known, while tracing, of an operand that weighs or masks looked-up rows.

In `rows * weights[..., None]`, the operand has one number for each id, though it may have been
broadcast along the rows by then. We go back through such broadcasts and casts to find the numbers,
and to learn whether they are certain to be finite, which `chains.py` needs to know.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import primitives as p

from jaxops._types import Eqn, Shape, Var
from jaxops.jaxpr.graph import Graph
from jaxops.jaxpr.primitives import broadcast_axes, is_copy, is_understood
from jaxops.jaxpr.variables import is_of

# A constant beyond these could push a product out of float32's range.
_SMALLEST, _LARGEST = 2.0**-32, 2.0**32


class IdOperand(NamedTuple):
    """An operand that has one number for each id."""

    source: Var
    shape: Shape
    """The source's shape, with an axis for each axis of the ids."""
    is_learned: bool
    """Whether it may get a gradient."""
    constant: float | None
    """The number that all of its entries are, if that is known."""
    is_whole: bool
    """Whether it was cast from bools or integers, and so is finite."""
    order: tuple[int, ...] | None = None
    """The permutation that puts the source's axes in the ids' order, if they need one."""

    @property
    def is_moderate(self) -> bool:
        """Whether it is a constant that is far from both zero and infinity."""
        return self.constant is not None and _SMALLEST <= abs(self.constant) <= _LARGEST

    @property
    def is_finite(self) -> bool:
        return self.is_whole or self.is_moderate or self.constant == 0

    def spread(self, value: jax.Array, batch: Shape) -> jax.Array:
        """The number for each id, given the value of the source."""
        value = value if self.order is None else jnp.transpose(value, self.order)
        return jnp.broadcast_to(jnp.reshape(value, self.shape), batch)


class Origins(NamedTuple):
    """Where the values of a graph come from."""

    graph: Graph
    learned: set[Var]
    """The variables that may get a gradient."""
    is_in_loop: bool

    def id_operand(self, var: Var, batch: Shape) -> IdOperand | None:
        """Describes what meets the rows of ids of shape `batch`; None if it varies in a row."""
        shape, rank = var.aval.shape, len(batch)
        if set(shape[rank:]) <= {1}:
            return self.describe(var, shape[:rank])
        maker = self.graph.makers.get(var)
        if maker is None or (axes := broadcast_axes(maker)) is None:
            return None
        source = maker.invars[0]
        sizes = dict(zip(axes, source.aval.shape, strict=True))
        if any(size != 1 for axis, size in sizes.items() if axis >= rank):
            return None
        return self.describe(source, tuple(sizes.get(axis, 1) for axis in range(rank)))

    def describe(self, var: Var, shape: Shape) -> IdOperand:
        first = self.graph.origin(var, _is_copy_of_floats)
        is_whole = not jnp.issubdtype(first.aval.dtype, jnp.inexact)
        return IdOperand(var, shape, var in self.learned, self.graph.number(first), is_whole)

    def is_cast_of_bools(self, var: Var) -> bool:
        maker = self.graph.makers.get(var)
        is_cast = maker is not None and maker.primitive is p.convert_element_type_p
        return is_cast and self.graph.makers[var].invars[0].aval.dtype == bool

    def is_positive_zero(self, var: Var) -> bool:
        constant = self.describe(var, ()).constant
        return constant == 0 and math.copysign(1, constant) > 0


def _is_copy_of_floats(eqn: Eqn) -> bool:
    """Going back through such broadcasts and casts stops at the first value that is no float."""
    return is_copy(eqn) and is_understood(eqn) and is_of(eqn.outvars[0], jnp.floating)
