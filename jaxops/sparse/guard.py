"""Two pytree leaves that make leaf-by-leaf arithmetic on a `RowSparse` fail.

Without them `jax.tree.map(jnp.add, a, b)` would add the indices, and `optax.sgd` would scale them.

The first is a key array of a private PRNG type. JAX carries keys through every transformation but
allows no arithmetic on them, and its errors quote the type's tag, which holds the remedy. Methods
of a concrete key array, such as `.real`, fail without the tag, so the second leaf is a NumPy array
whose methods raise first.

`zeros_like` does work on keys, and would turn every id into row 0. So each key holds a seal, and an
id whose seal is gone counts as `PAD`. An update from `exact` must not be dropped, so making one
from a zeroed key is an error.
"""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _checks, _compat
from jaxops._types import Leaf, Shape
from jaxops.rows.indexing import PAD

_WRAP = (
    "RowSparse gradient: put stock optax transforms inside jaxops.lazy(...) or jaxops.exact(...)"
)
_ARITHMETIC = (
    "to scale, negate or cast it, map with is_leaf=jaxops.is_sparse; for its norm, use "
    "jaxops.global_norm"
)
_ACCUMULATE = (
    "to sum over micro-batches, use jaxops.accumulate_map, or in place of MultiSteps, use "
    "jaxops.accumulate_gradients"
)
REMEDY = f"{_WRAP}; {_ACCUMULATE}; {_ARITHMETIC}"
FINAL = (
    "an update from jaxops.exact, which also carries the steps that rows missed, and so must be "
    "applied unchanged; put scaling, weight decay, freeze, apply_if_finite and all other links and "
    "wrappers inside exact, and in place of MultiSteps use jaxops.accumulate_gradients around it"
)
_SEAL = np.uint32(0x5EA1ED)


def refuse(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError(f"leaf-by-leaf arithmetic would corrupt the indices of a {REMEDY}")


def is_refusal(error: Exception) -> bool:
    """Whether a guard caused the error, whichever of JAX's words surround the remedy."""
    return _WRAP in str(error)


_KEY_TYPE = _compat.key_type("jaxops_guard", tag=REMEDY, operation=refuse)


class _Tripwire(np.ndarray):
    real = imag = property(refuse)
    conj = conjugate = sum = mean = max = min = clip = refuse

    def astype(self, dtype: Leaf, *args: object, **kwargs: object) -> Any:
        # JAX itself casts a NumPy argument to the dtype that it already has.
        return self if np.dtype(dtype) == self.dtype else refuse()


class WithRemedy(type):
    """Puts the remedy in the class's repr.

    A transform with state, such as `optax.adam`, fails before it reaches a guard: JAX finds a
    `RowSparse` where the state has an array, and its error quotes the class.
    """

    def __repr__(cls) -> str:
        if cls.__name__ == "FinalUpdate":
            return f"<class RowSparse: {FINAL}>"
        labels = "so too partition or masked, if a function makes the labels"
        return f"<class {_WRAP}; {labels}; {_ACCUMULATE}; {_ARITHMETIC}>"


def _tripwire(shape: Shape) -> np.ndarray:
    return np.empty(shape, np.uint8).view(_Tripwire)


def new_guards(shape: Shape) -> tuple[Leaf, Leaf]:
    """Guards for indices of this shape. They have it too, so `vmap` and meshes treat all alike."""
    if any(map(jax.export.is_symbolic_dim, shape)):
        tripwire, seals = jnp.zeros((*shape, 0), np.uint8), jnp.full((*shape, 1), _SEAL)
        return tripwire, jax.random.wrap_key_data(seals, impl=_KEY_TYPE)
    same = _checks.on_host(np.broadcast_to(_SEAL, (*shape, 1)))
    return rearm(_tripwire((*shape, 0)), jax.random.wrap_key_data(same, impl=_KEY_TYPE))


def sealed(ids: Leaf, key: Leaf) -> Leaf:
    """The ids, with `PAD` where a seal is gone. Leaves that only stand for arrays pass through."""
    if not (_checks.is_key(key) and isinstance(ids, jax.Array | np.ndarray)):
        return ids
    if isinstance(ids, jax.core.Tracer) or isinstance(key, jax.core.Tracer):
        return _sealed(ids, key)
    with jax.ensure_compile_time_eval():
        result = _sealed(ids, key)
    return np.asarray(result) if isinstance(ids, np.ndarray) else result


@jax.jit(inline=True)
def _sealed(ids: jax.Array, key: jax.Array) -> jax.Array:
    # This is arithmetic because a select refuses operands that are sharded differently.
    is_broken = (jax.random.key_data(key)[..., 0] != _SEAL).astype(ids.dtype)
    return ids * (1 - is_broken) + PAD * is_broken


def is_zeroed(key: Leaf) -> bool:
    """Whether `zeros_like` made the key, or any of the keys that it was selected from."""
    if not _checks.is_key(key):
        return False
    if isinstance(key, jax.core.Tracer):
        operands = _compat.maker_of(key)[1]
        if any(map(_checks.is_key, operands)):
            return any(map(is_zeroed, operands))
        return bool(operands) and _compat.is_zeros(operands[0])
    if key.is_deleted():
        return False
    with jax.ensure_compile_time_eval():
        return not np.asarray(jax.random.key_data(key).addressable_data(0)).all()


def rearm(tripwire: Leaf, key: Leaf) -> tuple[Leaf, Leaf]:
    """The guards after a JAX transformation, which returns the tripwire as a plain array."""
    if _checks.is_key(tripwire):  # A tree map has made a random key for each leaf, to add noise.
        refuse()
    if isinstance(tripwire, jax.Array) and not isinstance(tripwire, jax.core.Tracer):
        tripwire = _tripwire(tripwire.shape)
    if _checks.is_key(key) and not isinstance(key, jax.core.Tracer):
        _compat.on_numpy_conversion(key, _refuse_numpy)
    return tripwire, key


def _refuse_numpy(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError(
        "a RowSparse cannot go to NumPy leaf by leaf, as in process_allgather; pass "
        "(rows.indices, rows.values) instead, with tiled=True, and make a RowSparse of the result"
    )
