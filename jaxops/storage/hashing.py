"""A 64-bit hash of each row of an array.

A row is a list of 32-bit words: one for each value of up to 32 bits, and several, the lowest first,
for a wider one. With `i` counting from 1, and all arithmetic modulo 2^32, its hash is

    sum(mix(word[i] ^ (i * GOLDEN))), sum(mix(word[i] + i * STRIDE))

plus a hash of the row's dtype and shape. `mix` is a bijection, so a change to one word always
shows. Integer sums do not depend on their order, so every back end and sharding gives these bits.

A stack of tables has a few huge rows, so each of those is hashed in *pieces*: the rows of its own
table. The pieces' hashes add up to the row's.

Saved changes hold digests of the rows' hashes, so the formulas can never change. The pieces can.
"""

import hashlib
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._types import Shape
from jaxops.rows.indexing import GOLDEN, mix, per_row
from jaxops.sharding import mesh
from jaxops.storage.leaves import Array, as_integers, padded, to_host

_STRIDE = np.uint32(0x85EBCA6B)
# A NumPy array is copied to the device this much at a time.
_CHUNK_BYTES = 2**24
# A row of more values than this is hashed in pieces.
_LONGEST_ROW = 1024
# A matrix is taken for a stack of tables of single numbers only if it has at most this many rows.
# A hash for each value is dear, and one with 64 is more likely the kernel of an output layer.
_MOST_FIELDS = 48


def hash_rows(x: Array) -> jax.Array:
    """`uint32[rows, 2]`, or with pieces, `uint32[rows, *pieces, 2]`. A scalar has one row."""
    seed = digest(f"{x.dtype.name}{[*x.shape[1:]] if x.ndim else ''}".encode())[:2]
    row_axes = _row_axes(x.shape)
    if isinstance(x, jax.Array):
        return _hash_rows(x, seed, row_axes)
    x = np.atleast_1d(x)
    size = max(_CHUNK_BYTES // max(x[:1].nbytes, 1), 1)
    chunks = (x[i : i + size] for i in range(0, len(x) or 1, size))
    return jnp.concat([_hash_from_host(chunk, seed, row_axes) for chunk in chunks])


def after_writing(
    hashes: jax.Array, shape: Shape, ids: np.ndarray, old: np.ndarray, new: np.ndarray
) -> np.ndarray:
    """The hashes of an array of this shape, if its `old` rows became the `new`, without pieces.

    The ids may count over several leading axes. A hash is a sum, so each such row changes it by the
    difference of its own terms.
    """
    result = np.array(to_host(hashes.sum(range(1, hashes.ndim - 1), jnp.uint32)))
    rows, parts = np.divmod(ids, math.prod(shape[1:]) // math.prod(new.shape[1:]))
    size = min(1 << (len(ids) - 1).bit_length(), max(_CHUNK_BYTES // new[:1].nbytes, 1))
    for i in range(0, len(ids), size):
        own, before, after = (padded(x[i : i + size], size, 0) for x in (parts, old, new))
        change = _terms(_as_words(after), own) - _terms(_as_words(before), own)
        np.add.at(result, rows[i : i + size], np.asarray(change)[: len(ids) - i])
    return result


@jax.jit
def hash_whole(hashes: jax.Array) -> jax.Array:
    """`uint32[2]`, for a result of `hash_rows`."""
    return _sums(hashes.sum(range(1, hashes.ndim - 1), jnp.uint32), 0, 0)


def digest(data: bytes) -> np.ndarray:
    """`uint32[4]`, for a short text."""
    return np.frombuffer(hashlib.sha256(data).digest(), "<u4")[:4].astype(np.uint32)


def _row_axes(shape: Shape) -> int:
    """How many leading axes pick a piece."""
    k = 1
    while math.prod(shape[k:]) > _LONGEST_ROW and (
        k + 1 < len(shape) or math.prod(shape[:k]) <= _MOST_FIELDS
    ):
        k += 1
    return k


def _hash_from_host(x: np.ndarray, seed: np.ndarray, row_axes: int) -> jax.Array:
    x = x if x.flags.writeable else x.copy()  # It may be a view; see `sharding/memory.py`.
    # The hash may be reading the caller's own memory, which the caller is free to change next.
    return jax.block_until_ready(_hash_rows(_as_words(x), seed, row_axes))


def _as_words(x: np.ndarray) -> np.ndarray:
    """JAX would narrow an array of wider values."""
    return np.ascontiguousarray(x)[..., None].view(np.uint32) if x.itemsize > 4 else x


@jax.jit
def _terms(x: jax.Array, parts: jax.Array) -> jax.Array:
    """What each of these adds to the hash of a row, of whose equal parts it is one."""
    words = as_integers(x).astype(jnp.uint32)
    skipped = parts.astype(jnp.uint32) * np.uint32(math.prod(words.shape[1:]) % 2**32)
    return _sums(words, 1, 1, per_row(skipped, words))


@jax.jit(static_argnums=2)
def _hash_rows(x: jax.Array, seed: jax.Array, row_axes: int) -> jax.Array:
    x = as_integers(jnp.atleast_1d(lax.stop_gradient(x)))
    words = (jnp.stack([x, x >> 32], -1) if x.itemsize > 4 else x).astype(jnp.uint32)
    # The pieces share the seed out. Each gets a multiple of it, so a new dtype changes them all.
    shares = np.full((1, *x.shape[1:row_axes], 1), 2, np.uint32)
    shares.flat[:1] = (3 - 2 * shares.size) % 2**32
    return _sums(words, 1, row_axes) + shares * jnp.expand_dims(seed, range(row_axes))


def _sums(
    words: jax.Array, first_counted: int, first_summed: int, skipped: jax.Array | int = 0
) -> jax.Array:
    """A word's position counts over the axes from `first_counted` on, after `skipped` others."""
    axes, positions = range(first_summed, words.ndim), jnp.ones_like(words) + skipped
    for axis in range(first_counted, words.ndim):
        index = lax.broadcasted_iota(jnp.uint32, words.shape, axis)
        stride = jnp.asarray(math.prod(words.shape[axis + 1 :]), jnp.uint32)
        positions += mesh.retype(index, jax.typeof(words)) * stride
    terms = mix(words ^ (positions * GOLDEN)), mix(words + positions * _STRIDE)
    # XLA's CPU compiler fuses one reduction of a pair. For two sums, it would store all the terms.
    sums = lax.reduce(terms, (np.uint32(0),) * 2, lambda a, b: (a[0] + b[0], a[1] + b[1]), axes)
    return jnp.stack(sums, -1)
