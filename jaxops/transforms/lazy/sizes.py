"""Whether two traces of a function, for different numbers of rows, compute the same thing."""

import enum
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.extend.core import primitives as p

from jaxops import _checks
from jaxops._types import Array, Atom, Jaxpr
from jaxops.jaxpr import jaxprs
from jaxops.jaxpr.row_axes import shape_of

Lengths = Collection[tuple[int, int]]
"""For each table, its number of rows in the one trace and in the other."""

# JAX leaves these out where an array happens to have the right shape already.
_RESHAPES = (p.broadcast_in_dim_p, p.reshape_p, p.squeeze_p)
# These show in the shapes of the results.
_SIZE_PARAMS = {"shape", "limit_indices", "slice_sizes", "sizes", "length"}
_PLAIN = (int, float, str, np.dtype, np.generic, enum.Enum)


def compute_alike(closed: Jaxpr, other: Jaxpr, lengths: Lengths) -> bool:
    """Whether they apply the same operations, with the same constants, to the same values."""
    if closed is other:
        return True
    (steps, results), (other_steps, other_results) = _outline(closed), _outline(other)
    return (
        len(steps) == len(other_steps)
        and results == other_results
        and all(
            a.operands == b.operands and _are_alike(a.eqn, b.eqn, lengths)
            for a, b in zip(steps, other_steps, strict=True)
        )
    )


class _Constant:
    def __init__(self, value: Array):
        self.value = value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Constant):
            return False
        return self.value is other.value or self._bytes() == other._bytes()

    def _bytes(self) -> bytes | int:
        x = self.value
        if _checks.is_traced(x) or not isinstance(jax.typeof(x), jax.core.ShapedArray):
            return id(x)
        if jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                x = jax.random.key_data(x)
        return np.asarray(x).tobytes()


class _Step(NamedTuple):
    eqn: JaxprEqn
    operands: list[object]


def _outline(closed: Jaxpr) -> tuple[list[_Step], list[object]]:
    """The steps and the results, with each value named by where it comes from."""
    jaxpr, consts = jaxprs.open_jaxpr(closed)
    names: dict[Atom, object] = {var: i for i, var in enumerate(jaxpr.invars)}
    names.update(zip(jaxpr.constvars, map(_Constant, consts), strict=True))

    def read(atoms: Sequence[Atom]) -> list[object]:
        return [_Constant(x.val) if isinstance(x, Literal) else names[x] for x in atoms]

    steps: list[_Step] = []
    for eqn in jaxpr.eqns:
        if eqn.primitive in _RESHAPES:
            names[eqn.outvars[0]] = read(eqn.invars)[0]
        else:
            names.update((var, (len(steps), i)) for i, var in enumerate(eqn.outvars))
            steps.append(_Step(eqn, read(eqn.invars)))
    return steps, read(jaxpr.outvars)


def _are_alike(eqn: JaxprEqn, other: JaxprEqn, lengths: Lengths) -> bool:
    def has_size(a: int, b: int) -> bool:
        return a == b or any(a * y == b * x for x, y in lengths)

    def has_shape(a: Atom, b: Atom) -> bool:
        shapes = shape_of(a), shape_of(b)
        return len(shapes[0]) == len(shapes[1]) and all(map(has_size, *shapes))

    if jaxprs.name_of(eqn) != jaxprs.name_of(other) or _settings(eqn) != _settings(other):
        return False
    bodies, other_bodies = jaxprs.bodies(eqn), jaxprs.bodies(other)
    return (
        len(eqn.outvars) == len(other.outvars)
        and all(map(has_shape, eqn.outvars, other.outvars))
        and len(bodies) == len(other_bodies)
        and all(compute_alike(a, b, lengths) for a, b in zip(bodies, other_bodies, strict=True))
    )


def _settings(eqn: JaxprEqn) -> dict[str, object]:
    """The parameters that are made of numbers and names."""

    def is_plain(value: object) -> bool:
        return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)

    return {key: x for key, x in eqn.params.items() if key not in _SIZE_PARAMS and is_plain(x)}
