"""Turning raw ids into 64-bit keys, on the host.

Bytes are cut into little-endian words of 8, the last filled up with zeros. With `mix` the finalizer
of SplitMix64, and all arithmetic modulo 2^64, their key is

    mix(GOLDEN * (length + 1) + sum(mix(word[i] ^ mix(GOLDEN * (i + 1))) for i in range(len(word))))

No term depends on another, so NumPy hashes many strings at once, whatever their lengths.

An integer that 64 bits cannot hold is written as `bit_length // 8 + 1` little-endian bytes, in
two's complement. Its key is `mix` of the key of those bytes, which keeps it apart from an id that
consists of the same bytes.

Saved vocabularies hold these keys, so the formulas can never change.
"""

import numbers
import re
import uuid
from typing import Any, NoReturn

import jax
import numpy as np
from numpy.typing import NDArray

from jaxops._types import Leaf, Shape
from jaxops.keys import containers

_Words = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOW_BYTES = np.array([256**count - 1 for count in range(8)], np.uint64)
_LEAST, _MOST = -(2**63), 2**64 - 1
# So many ids are converted at a time, which keeps NumPy's temporaries in the cache.
_CHUNK = 8192
_INTEGER = re.compile(r"\s*[+-]?[0-9]+\s*")


def as_keys(x: Leaf) -> NDArray[np.uint32]:
    """Raw ids as the keys that a `vocabulary` takes. Call it on the host, outside `jit`.

    An integer in [-2^63, 2^64) is its own 64 bits, whatever its dtype, so an id has one key as an
    int64 and as a uint64. Bytes and wider integers are hashed to 64 bits, alike in every process
    and release. A string equals its UTF-8 bytes, and a `uuid.UUID` its `.bytes`. So `7` and `"7"`
    differ. The hash is not cryptographic: two of a billion strings share a key with a chance of 3%,
    and someone who sets out to can find such a pair.

    Args:
        x: Integers, strings, bytes and UUIDs: one, nested lists, a NumPy array, or a pandas, polars
            or Arrow column or table. NumPy's `S` and `U` dtypes drop trailing NULs when an array is
            made, so hold binary ids in a list, or in its `V` or object dtype.

    Returns:
        A uint32 array with one more axis, of size 2, that has the low word first.

    Raises:
        TypeError: If there is anything else, such as a float, a bool, None or NaN. The message
            gives its position. Also if integers are mixed with strings that spell integers, since
            one id would then get two keys. Each column of a table counts on its own.

    Examples:
        >>> jaxops.as_keys([1, 2**32 + 1, -1]).tolist()
        [[1, 0], [1, 1], [4294967295, 4294967295]]
        >>> jaxops.as_keys("café").tolist() == jaxops.as_keys("café".encode()).tolist()
        True
    """
    if isinstance(x, jax.core.Tracer):
        raise TypeError("x is traced, but as_keys runs on the host; call it outside jit")
    if (words := containers.integers_of(x)) is None:
        ids, shape = containers.flatten(x)
        words, all_kinds = np.empty(shape, np.uint64), set[type]()
        for first in range(0, len(ids), _CHUNK):
            chunk = ids[first : first + _CHUNK]
            all_kinds |= (kinds := set(map(type, chunk)))
            words.reshape(-1)[first : first + _CHUNK] = _keys(chunk, kinds, first, shape)
        if all(any(issubclass(x, kind) for x in all_kinds) for kind in (str, numbers.Integral)):
            _check_spelling(ids, shape, len(containers.columns_of(x)) or 1)
    return words.ravel().astype("<u8", copy=False).view("<u4").reshape(*words.shape, 2)


def _keys(ids: list[Any], kinds: set[type], first: int, shape: Shape) -> _Words:
    """The keys of consecutive ids of these types. `first` and `shape` locate them for an error."""
    if kinds == {int} and min(ids) >= _LEAST and max(ids) <= _MOST:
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

    texts, integers, wide = [b""] * len(ids), {}, []
    for i, x in enumerate(ids):
        if isinstance(x, str):
            texts[i] = _encoded(x)
        elif isinstance(x, bytes) or (isinstance(x, np.void) and not x.dtype.names):
            texts[i] = bytes(x.data if isinstance(x, np.void) else memoryview(x))
        elif isinstance(x, uuid.UUID):
            texts[i] = x.bytes
        elif not isinstance(x, numbers.Integral) or isinstance(x, bool | np.timedelta64):
            # pandas makes floats of integers if one is missing, and that is the one to name.
            i = next((j for j, y in enumerate(ids) if isinstance(y, float) and y != y), i)
            _refuse(ids[i], first + i, shape)
        elif _LEAST <= (x := int(x)) <= _MOST:
            integers[i] = x % 2**64
        else:
            texts[i] = x.to_bytes(x.bit_length() // 8 + 1, "little", signed=True)
            wide.append(i)
    keys = _keys(texts, {bytes}, first, shape)
    keys[wide] = _mix(keys[wide])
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


def _check_spelling(ids: list[Any], shape: Shape, num_columns: int) -> None:
    for column in (range(first, len(ids), num_columns) for first in range(num_columns)):
        texts = (i for i in column if isinstance(ids[i], str) and _INTEGER.fullmatch(ids[i]))
        integers = (i for i in column if isinstance(ids[i], numbers.Integral))
        if (text := next(texts, None)) is not None and (number := next(integers, None)) is not None:
            raise TypeError(
                f"{_name(number, shape)} is the integer {ids[number]}, but {_name(text, shape)} is "
                f"the string {ids[text]!r}, so an id that comes in both forms would get two keys. "
                "pandas.read_csv does that if it guesses a column's type chunk by chunk; give all "
                "the ids one type, as with dtype=str"
            )


def _name(position: int, shape: Shape) -> str:
    return "x" + "".join(f"[{i}]" for i in np.unravel_index(position, shape))


def _refuse(value: object, position: int, shape: Shape) -> NoReturn:
    name = _name(position, shape)
    if isinstance(value, bytearray | memoryview):
        raise TypeError(f"{name} is a {type(value).__name__}; convert each with bytes()")
    raise TypeError(
        f"{name} is {value!r:.60}, but an id must be an integer, a string, bytes or a UUID, in a "
        "rectangular list or array; fill in missing ids, and do not let large ones become floats"
    )
