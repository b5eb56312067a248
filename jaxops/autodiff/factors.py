"""What can be known, while tracing, of an operand that weighs or masks looked-up rows."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jax.extend.core import primitives as p

from jaxops._types import Array, Atom, Eqn, Jaxpr, Shape
from jaxops.jaxpr.parameters import is_understood, reorders_axes
from jaxops.jaxpr.primitives import has_tangent

_COPIES = (p.broadcast_in_dim_p, p.reshape_p, p.convert_element_type_p)
# A constant beyond these could push a product out of float32's range.
_SMALLEST, _LARGEST = 2.0**-32, 2.0**32


class Factor(NamedTuple):
    """An operand that has one number for each id."""

    source: Atom
    shape: Shape
    """The source's shape, with an axis for each axis of the ids."""
    is_learned: bool
    """Whether it may get a gradient."""
    constant: float | None
    """The number that all of its entries are, if that is known."""
    is_whole: bool
    """Whether it was made of bools or integers."""
    order: tuple[int, ...] | None = None
    """The source's axes in the order of those of the ids, if they are not in it already."""

    @property
    def is_moderate(self) -> bool:
        """Whether it is a constant that is far from both zero and infinity."""
        return self.constant is not None and _SMALLEST <= abs(self.constant) <= _LARGEST

    @property
    def is_finite(self) -> bool:
        return self.is_whole or self.is_moderate or self.constant == 0

    def spread(self, value: Array, batch: Shape) -> jax.Array:
        """The number for each id, given the value of the source."""
        value = value if self.order is None else jnp.transpose(value, self.order)
        return jnp.broadcast_to(jnp.reshape(value, self.shape), batch)


class Origins:
    """Where the values of a jaxpr come from. It is shown the equations in order."""

    def __init__(self, jaxpr: Jaxpr):
        self._makers: dict[Atom, Eqn] = {}
        self._learned = {var for var in jaxpr.invars if has_tangent(var.aval)}

    def visit(self, eqn: Eqn) -> None:
        self._makers.update(dict.fromkeys(eqn.outvars, eqn))
        if any(map(self._is_learned, eqn.invars)):
            self._learned.update(var for var in eqn.outvars if has_tangent(var.aval))

    def factor(self, atom: Atom, batch: Shape) -> Factor | None:
        """For an operand of the rows of ids of shape `batch`; None if it varies along a row."""
        shape, rank = atom.aval.shape, len(batch)
        if set(shape[rank:]) <= {1}:
            return self.describe(atom, shape[:rank])
        maker = self._maker(atom)
        if maker is None or maker.primitive is not p.broadcast_in_dim_p or reorders_axes(maker):
            return None
        source = maker.invars[0]
        sizes = dict(zip(maker.params["broadcast_dimensions"], source.aval.shape, strict=True))
        if any(size != 1 for axis, size in sizes.items() if axis >= rank):
            return None
        return self.describe(source, tuple(sizes.get(axis, 1) for axis in range(rank)))

    def describe(self, atom: Atom, shape: Shape) -> Factor:
        first = self._before_copies(atom)
        is_whole = not jnp.issubdtype(first.aval.dtype, jnp.inexact)
        is_number = (
            isinstance(first, Literal) and jnp.isscalar(first.val) and jnp.isrealobj(first.val)
        )
        constant = float(first.val) if is_number else None
        return Factor(atom, shape, self._is_learned(atom), constant, is_whole)

    def is_cast_of_bools(self, atom: Atom) -> bool:
        maker = self._maker(atom)
        is_cast = maker is not None and maker.primitive is p.convert_element_type_p
        return is_cast and maker.invars[0].aval.dtype == bool

    def is_positive_zero(self, atom: Atom) -> bool:
        constant = self.describe(atom, ()).constant
        return constant == 0 and math.copysign(1, constant) > 0

    def _maker(self, atom: Atom) -> Eqn:
        maker = None if isinstance(atom, Literal) else self._makers.get(atom)
        return maker if maker is not None and is_understood(maker) else None

    def _is_learned(self, atom: Atom) -> bool:
        return not isinstance(atom, Literal) and atom in self._learned

    def _before_copies(self, atom: Atom) -> Atom:
        """Goes back through broadcasts and casts, to a value that is no float at the furthest."""
        while jnp.issubdtype(atom.aval.dtype, jnp.floating):
            maker = self._maker(atom)
            if maker is None or maker.primitive not in _COPIES:
                break
            atom = maker.invars[0]
        return atom
