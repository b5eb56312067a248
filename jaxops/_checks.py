"""Argument checks.

A wrong shape or dtype raises at trace time. A wrong value raises when it is concrete. When it is
traced, `checkify` reports it, and the caller must see to it that nothing is corrupted.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.typing import DTypeLike

from jaxops import _boxes, _compat, _dtypes
from jaxops._types import Flag, Leaf, PartialShape, Scalar


def known(x: jax.Array) -> Any:
    """A small array in NumPy, where comparing it compiles nothing, unless it is traced."""
    return x if is_traced(x) else np.asarray(x)


def is_traced(x: object) -> bool:
    """Whether the value is out of Python's reach: a tracer, or spread over other processes."""
    if isinstance(x, jax.core.Tracer):
        return True
    return isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated)


def is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def is_key(x: object) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def on_host(x: np.ndarray) -> jax.Array:
    """The NumPy array itself, typed as a JAX array. The `jit` that it is passed to converts it.

    Checks leave NumPy input as it is, since converting it would be a computation of its own.
    """
    return cast(jax.Array, x)


def report(ok: Flag, message: str) -> None:
    """Fails under `checkify` unless all of `ok` holds, and costs nothing otherwise."""
    # debug_check compiles to nothing, but declares an effect, and a function with an effect loses
    # jit's fast dispatch. checkify finds the check without the declaration.
    _compat.call_without_effects(_debug_check(message), jnp.all(ok))


@functools.lru_cache(maxsize=1024)
def _debug_check(message: str) -> Callable[[jax.Array], None]:
    template = message.replace("{", "{{").replace("}", "}}")
    return jax.jit(lambda ok: checkify.debug_check(ok, template))


def _numeric(name: str, x: Leaf) -> jax.Array:
    """`x` as a JAX or NumPy array, with no value narrowed yet."""
    if not is_array(x):
        x = _boxes.unboxed(x)
    if not is_array(x):
        leaves = jax.tree.leaves(x) if isinstance(x, list | tuple | range) else [x]
        if not all(is_array(v) or isinstance(v, int | float | complex | range) for v in leaves):
            raise TypeError(f"{name} must be a numeric array, but is a {type(x).__name__}")
        try:
            x = jnp.asarray(x) if any(map(is_traced, leaves)) else np.asarray(x)
        except ValueError as error:
            raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if x.dtype == object and all(isinstance(v, int) for v in x.flat):
        raise ValueError(f"{name} holds an integer that does not fit in 64 bits")
    if not (jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool):
        raise TypeError(f"{name} must be a numeric array, but has dtype {x.dtype}")
    return x


def as_array(name: str, x: Leaf, like: DTypeLike | None = None) -> jax.Array:
    """`x` as an array of a dtype that JAX keeps. Python numbers take the dtype `like` if they can.

    NumPy input stays NumPy, as `on_host` explains.
    """
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.number):
        return x
    array = _numeric(name, x)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if like is not None and not is_array(x):
        kinds = "if" if _dtypes.is_inexact(like) else "i"
        if dtype.kind in kinds or (_dtypes.is_complex(like) and dtype.kind == "c"):
            dtype = jnp.dtype(like)
    if dtype == array.dtype:
        return array
    narrowed = array.astype(dtype)
    if dtype.kind in "iu" and not is_traced(array) and not np.array_equal(narrowed, array):
        raise ValueError(f"{name} holds integers that do not fit in {dtype}")
    return narrowed


def _scalar(name: str, x: Leaf, kinds: tuple[type, ...], expected: str) -> jax.Array:
    x = _numeric(name, x)
    if x.shape != ():
        raise ValueError(f"{name} must be a scalar, but has shape {x.shape}")
    if not any(jnp.issubdtype(x.dtype, kind) for kind in kinds):
        raise TypeError(f"{name} must be {expected}, but has dtype {x.dtype}")
    return x


def real_scalar(
    name: str, x: Leaf, low: float = -np.inf, high: float = np.inf
) -> tuple[Scalar, jax.Array | None]:
    """`x`, and whether it is finite and in [low, high]. A concrete `x` raises, or gives None."""
    x = _scalar(name, x, (jnp.floating, jnp.integer), "a real number")
    rule = f"{name} must be finite" + (f" and in [{low:g}, {high:g}]" if low > -np.inf else "")
    if is_traced(x):
        x = x.astype(_dtypes.wide(x.dtype) if _dtypes.is_inexact(x.dtype) else float)
        ok = jnp.isfinite(x) & (x >= low) & (x <= high)
        report(ok, rule)
        return x, ok
    value = float(x)
    if not (np.isfinite(value) and low <= value <= high):
        raise ValueError(f"{rule}, but is {value}")
    return value, None


def int32_scalar(name: str, x: Leaf, low: int = _dtypes.INT32_MIN) -> tuple[Scalar, Flag]:
    """`x` as an int32, and whether it fits and is at least `low`. A concrete `x` raises if not."""
    x = _scalar(name, x, (jnp.integer,), "an integer")
    rule = f"{name} must be in [{low}, {_dtypes.INT32_MAX}]"
    if is_traced(x):
        if x.dtype == jnp.int32 and low == _dtypes.INT32_MIN:
            return x, True
        x, fits = _dtypes.to_int32(x)
        ok = fits & (x >= low)
        report(ok, rule)
        return x, ok
    if not low <= int(x) <= _dtypes.INT32_MAX:
        raise ValueError(f"{rule}, but is {int(x)}")
    return np.int32(x), True


def static_int(name: str, value: Leaf, low: int, high: int = _dtypes.INT32_MAX) -> int:
    """An integer that shapes the computation, and so cannot be traced."""
    if is_traced(value):
        raise TypeError(f"{name} must be a static integer, but is traced; mark it as static")
    int32_scalar(name, value, low)
    if value > high:
        raise ValueError(f"{name} must be at most {high}, but is {value}")
    return operator.index(value)


def bool_scalar(name: str, x: Leaf) -> jax.Array:
    return _scalar(name, x, (jnp.bool_,), "a bool")


def flag(name: str, x: Leaf) -> bool:
    """A bool that shapes the computation, and so cannot be traced."""
    if not isinstance(x, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but is {x!r}")
    return bool(x)


def function(name: str, x: Leaf) -> Callable[..., Any]:
    if not callable(x):
        raise TypeError(f"{name} must be callable, but is a {type(x).__name__}")
    return x


def integers(name: str, x: Leaf) -> jax.Array:
    """An array of integers, of whatever width it came in."""
    array = _numeric(name, x)
    if array.size == 0 and not is_array(x):
        return on_host(np.zeros(array.shape, np.int32))
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, but has dtype {array.dtype}")
    return array


def integer_vector(name: str, x: Leaf) -> jax.Array:
    if len(shape := _numeric(name, x).shape) != 1:
        raise ValueError(f"{name} must be a vector, but has shape {shape}")
    return integers(name, x)


def partial_shape(name: str, shape: Leaf) -> PartialShape:
    """A static shape, in which None stands for an unknown size."""
    try:
        return tuple(None if size is None else operator.index(size) for size in shape)
    except TypeError:
        raise TypeError(f"{name} must be a sequence of static integers, but is {shape}") from None


def shapes_agree(a: Sequence[int | None], b: Sequence[int | None]) -> bool:
    return len(a) == len(b) and all(
        x is None or y is None or x == y for x, y in zip(a, b, strict=True)
    )


def same_shape(name: str, shape: PartialShape, other: str, expected: PartialShape) -> None:
    if not shapes_agree(shape, expected):
        raise ValueError(f"{name} has shape {shape}, but {other} has {expected}")


def inexact(name: str, dtype: DTypeLike) -> None:
    if not _dtypes.is_inexact(dtype):
        raise TypeError(f"{name} must have a floating or complex dtype, but has {dtype}")


def summable(name: str, dtype: DTypeLike) -> None:
    if not jnp.issubdtype(dtype, jnp.number):
        raise TypeError(f"{name} must hold numbers, but has dtype {dtype}")


def same_kind(name: str, dtype: DTypeLike, other: str, expected: DTypeLike) -> None:
    """Checks that both dtypes are real floats, or both are complex. Their widths may differ."""
    if not _dtypes.is_inexact(dtype) or _dtypes.is_complex(dtype) != _dtypes.is_complex(expected):
        raise TypeError(f"{name} has dtype {dtype}, but {other} has {expected}")


def on_device(name: str, x: jax.Array) -> None:
    if isinstance(x, jax.Array) and jax.typeof(x).memory_space == jax.memory.Space.Host:
        raise ValueError(
            f"{name} is in host memory, where JAX cannot index it with ids on a device; move it "
            "with jax.device_put(x, jax.memory.Space.Device) for the step, and back afterwards"
        )


def param_like(name: str, x: Leaf) -> jax.Array | jax.ShapeDtypeStruct:
    """A floating or complex param, of which only the shape, dtype and sharding will be used."""
    if not isinstance(x, jax.ShapeDtypeStruct):
        x = as_array(name, x)
    inexact(name, x.dtype)
    return x
