"""Two empty pytree leaves that make leaf-by-leaf arithmetic on a `RowSparse` fail.

Without them `jax.tree.map(jnp.add, a, b)` would add the indices, and `optax.sgd` would scale them.

The first is a key array of a private PRNG type. JAX carries keys through every transformation but
allows no arithmetic on them, and its errors quote the type's tag, which holds the remedy. Methods
of a concrete key array, such as `.real`, fail without the tag, so the second leaf is a NumPy array
whose methods raise first.
"""

from typing import NoReturn

import jax
import numpy as np
from jax.extend.random import define_prng_impl

from jaxops._types import Array, Leaf, Shape

_REMEDY = "RowSparse gradient: put stock optax transforms inside jaxops.lazy(...)"


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError(f"leaf-by-leaf arithmetic would corrupt the indices of a {_REMEDY}")


_KEY_TYPE = define_prng_impl(
    key_shape=(0,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="jaxops_guard",
    tag=_REMEDY,
)


class _Tripwire(np.ndarray):
    real = imag = property(_refuse)
    conj = conjugate = sum = mean = max = min = clip = _refuse

    def astype(self, dtype: Leaf, *args: object, **kwargs: object) -> Array:
        # JAX itself casts a NumPy argument to the dtype that it already has.
        return self if np.dtype(dtype) == self.dtype else _refuse()


class Hinted(type):
    """Puts the remedy in the class's repr.

    A transform with state, such as `optax.adam`, fails before it reaches a guard: JAX finds a
    `RowSparse` where the state has an array, and its error quotes the class.
    """

    def __repr__(cls) -> str:
        return f"<class {_REMEDY}>"


def _tripwire(shape: Shape) -> np.ndarray:
    return np.empty(shape, np.uint8).view(_Tripwire)


def new_guards(shape: Shape) -> tuple[Leaf, Leaf]:
    """Guards for indices of this shape, which they share so as to be mapped and split alike."""
    no_bits: Array = np.empty((*shape, 0), np.uint32)
    key = jax.random.wrap_key_data(no_bits, impl=_KEY_TYPE)
    return _tripwire((*shape, 0)), key


def rearm(tripwire: Leaf, key: Leaf) -> tuple[Leaf, Leaf]:
    """The guards after a JAX transformation, which returns the tripwire as a plain array."""
    if isinstance(tripwire, jax.Array) and not isinstance(tripwire, jax.core.Tracer):
        tripwire = _tripwire(tripwire.shape)
    return tripwire, key
