"""Turning raw ids into 64-bit keys, on the host.

Bytes are cut into little-endian words of 8, the last filled up with zeros. With `mix` the finalizer
of SplitMix64, and all arithmetic modulo 2^64, their key is

    mix(GOLDEN * (length + 1) + sum(mix(word[i] ^ mix(GOLDEN * (i + 1))) for i in range(len(word))))

No term depends on another, so NumPy hashes many strings at once, whatever their lengths. Saved
vocabularies hold these keys, so the formula can never change.
"""

import numbers
from typing import Any, NoReturn

import jax
import numpy as np
from numpy.typing import NDArray

from jaxops._types import Leaf, Shape

_Words = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOW_BYTES = np.array([256**count - 1 for count in range(8)], np.uint64)
# So many ids are converted at a time, which keeps NumPy's temporaries in the cache.
_CHUNK = 8192


def as_keys(x: Leaf) -> NDArray[np.uint32]:
    """Raw ids as the keys that a `vocabulary` takes. Call it on the host, outside `jit`.

    An integer maps by its value modulo 2^64, whatever its dtype. Bytes are hashed to 64 bits, alike
    in every process and release, and a string equals its UTF-8 bytes. So `7` and `"7"` differ. The
    hash is not cryptographic: two of a billion strings share a key with a chance of 3%, and someone
    who sets out to can find such a pair.

    Args:
        x: Integers, strings and bytes: one, nested lists, a NumPy array, or a pandas or Arrow
            column.

    Returns:
        A uint32 array with one more axis, of size 2, that has the low word first.

    Raises:
        TypeError: If there is anything else, such as a float, a bool, None or NaN. The message
            gives its position.

    Examples:
        >>> jaxops.as_keys([1, 2**32 + 1, -1]).tolist()
        [[1, 0], [1, 1], [4294967295, 4294967295]]
        >>> jaxops.as_keys("café").tolist() == jaxops.as_keys("café".encode()).tolist()
        True
    """
    if isinstance(x, jax.core.Tracer):
        raise TypeError("x is traced, but as_keys runs on the host; call it outside jit")
    first = x
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, bytearray | memoryview):  # NumPy would take each byte for an id.
        raise TypeError(f"x holds a {type(first).__name__}; convert each with bytes()")
    # Left to itself, NumPy would make strings or floats of a list's mixed values.
    ids = np.asarray(x, None if hasattr(x, "__array__") else object)
    # That conversion puts ordinary values in place of masked ones, and of some of Arrow's nulls.
    is_missing = np.asarray(x.is_null() if hasattr(x, "is_null") else np.ma.getmask(x))
    if is_missing.any():
        _refuse(None, np.argmax(is_missing), ids.shape)
    if ids.dtype.kind in "iu" or ids.size == 0:
        words = ids.astype(np.uint64)
    elif ids.dtype.kind in "OSTU":
        flat, starts = ids.ravel(), range(0, ids.size, _CHUNK)
        words = np.concatenate([_keys(flat[i : i + _CHUNK].tolist(), i, ids.shape) for i in starts])
    else:
        # pandas makes floats of integers if one is missing, and that is the one to name.
        position = np.argmax(ids != ids)
        _refuse(ids.flat[position], position, ids.shape)
    return words.ravel().astype("<u8", copy=False).view("<u4").reshape(*ids.shape, 2)


def _keys(ids: list[Any], first: int, shape: Shape) -> _Words:
    """The keys of a stretch of the ids, which begins at position `first`."""
    kinds = set(map(type, ids))
    if kinds == {int}:
        return np.array([x % 2**64 for x in ids], np.uint64)
    if kinds <= {str, np.str_}:
        data = _encoded("\0".join(ids) + "\0")
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 0)
        if len(ends) == len(ids):  # Else a string has a NUL of its own.
            lengths = np.diff(ends, prepend=-1) - 1
            return _hash(data, ends - lengths, lengths)
    if kinds == {bytes}:
        lengths = np.fromiter(map(len, ids), np.int64, len(ids))
        return _hash(b"".join(ids), np.cumsum(lengths) - lengths, lengths)

    texts, integers = [b""] * len(ids), {}
    for i, x in enumerate(ids):
        if isinstance(x, str | bytes):
            texts[i] = _encoded(x) if isinstance(x, str) else bytes(x)
        elif isinstance(x, numbers.Integral) and not isinstance(x, bool | np.timedelta64):
            integers[i] = int(x) % 2**64
        else:
            _refuse(x, first + i, shape)
    keys = _keys(texts, first, shape)
    keys[list(integers)] = np.array(list(integers.values()), np.uint64)
    return keys


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _hash(data: bytes, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> _Words:
    counts = (lengths + 7) >> 3
    ends = np.cumsum(counts)
    index = np.arange(ends[-1]) - np.repeat(ends - counts, counts)
    # This view has the word that begins at each byte.
    at_byte = np.ndarray(len(data), "<u8", data + bytes(7), strides=(1,))
    words = at_byte[np.repeat(starts, counts) + 8 * index]
    is_cut = (lengths & 7) != 0
    words[ends[is_cut] - 1] &= _LOW_BYTES[lengths[is_cut] & 7]
    words ^= _mix(_GOLDEN * np.arange(1, counts.max() + 1, dtype=np.uint64))[index]
    sums = np.insert(np.cumsum(_mix(words)), 0, 0)
    return _mix(sums[ends] - sums[ends - counts] + _GOLDEN * (lengths + 1).astype(np.uint64))


def _mix(x: _Words) -> _Words:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _refuse(value: object, position: int | np.integer, shape: Shape) -> NoReturn:
    name = "x" + "".join(f"[{i}]" for i in np.unravel_index(position, shape))
    raise TypeError(
        f"{name} is {value!r:.60}, but an id must be an integer, a string or bytes, in a "
        "rectangular list or array; fill in missing ids, and do not let large ones become floats"
    )
