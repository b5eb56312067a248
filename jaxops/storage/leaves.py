"""Reading and writing rows of any leaf, bit for bit.

XLA may change a float that it only moves: it converts bfloat16 to gather it, and gathers from a
sharded table by adding zeros, which loses -0.0. So floats are moved as integers. A NumPy array
stays in NumPy, where it keeps its 64 bits.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import _checks, _dtypes
from jaxops._types import Ids, Leaf
from jaxops.backends.cuda.offload import in_place, why_not_available
from jaxops.rows.indexing import PAD, gather, scatter
from jaxops.rows.write import write, write_rows
from jaxops.sharding import memory, mesh

Array = jax.Array | np.ndarray
_Writer = Callable[[jax.Array, Ids, jax.Array], jax.Array]

# Rows are read in chunks of at most this size, so that one compilation serves any number of them.
_CHUNK_ROWS, _CHUNK_BYTES = 8192, 2**22


def is_number(leaf: Leaf) -> bool:
    return isinstance(leaf, int | float | complex) and not _checks.is_array(leaf)


def as_array(name: str, leaf: Leaf) -> Array:
    """The leaf in its own dtype, or for random keys, their data."""
    if _checks.is_key(leaf):
        return as_array(name, jax.random.key_data(leaf))
    if _checks.is_array(leaf) or is_number(leaf):
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        if jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool:
            if memory.is_offloaded(array) and not _checks.is_traced(array):
                return np.asarray(array)
            return _narrowed(np.asarray(array)) if is_number(leaf) else array
    found = f"has dtype {leaf.dtype}" if _checks.is_array(leaf) else f"is {leaf!r:.60}"
    raise TypeError(f"{name} must be a numeric array or a number, but {found}; save it separately")


def as_leaf(array: Array, like: Leaf) -> Leaf:
    """The array as the same kind of leaf as `like`, and on its devices, if that loses nothing."""
    if _checks.is_key(like):
        data = as_leaf(array, jax.random.key_data(like))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like))
    if memory.is_offloaded(like) and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return memory.offloaded(array, like.sharding)
    # On a CPU, even a JAX array may share the memory of the NumPy array that it is made from.
    array = array.copy() if isinstance(array, np.ndarray) else array
    if isinstance(like, jax.Array) and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return jax.device_put(array, like.sharding if like.committed else None)
    return array[()] if isinstance(like, np.generic) else array


def to_host(x: Array) -> np.ndarray:
    """It may share the memory of `x`. If `x` spans processes, all of them must call this."""
    if isinstance(x, jax.Array) and _checks.is_traced(x):
        x = jax.device_put(x, mesh.whole_copies(x.sharding))
    return np.asarray(x)


def read(x: Array, ids: np.ndarray, row_axes: int) -> np.ndarray:
    """Some rows, on the host. The ids count them in C order, over the first `row_axes` axes."""
    if isinstance(x, np.ndarray):
        return x[np.unravel_index(ids, x.shape[:row_axes])]
    rows = np.empty((len(ids), *x.shape[row_axes:]), x.dtype)
    size = int(
        np.clip(_CHUNK_BYTES // rows[:1].nbytes, 1, min(_CHUNK_ROWS, x.size // rows[0].size))
    )
    for first in range(0, len(ids), size):
        part = rows[first : first + size]
        bits = to_host(_read_bits(x, padded(ids[first : first + size], size, PAD), row_axes))
        part[:] = np.ascontiguousarray(bits[: len(part)]).view(x.dtype).reshape(part.shape)
    return rows


def written(leaf: Leaf, ids: np.ndarray, rows: np.ndarray, may_overwrite: bool) -> Leaf:
    """The leaf with these rows, of distinct ids. It may be the leaf's own memory, if allowed."""
    size = 1 << (len(ids) - 1).bit_length()  # Few sizes need few compilations.
    batch = padded(ids, size, PAD), padded(rows, size, 0)
    has_kernel = memory.is_offloaded(leaf) and leaf.dtype in _dtypes.KERNEL_FLOATS
    if may_overwrite and has_kernel and not (mesh.has_mesh(leaf) or why_not_available()):
        return _written_on_host(memory.with_host_type(leaf), *batch)
    x = as_array("leaf", leaf)
    if isinstance(x, jax.Array):
        compiled = _overwritten if may_overwrite else _written
        return as_leaf(compiled(x, *batch, _writer(x, *batch)), leaf)
    x = x if may_overwrite and x is leaf and x.flags.writeable else x.copy()
    x[np.unravel_index(ids, x.shape[: x.ndim - rows.ndim + 1])] = rows
    return x if isinstance(leaf, np.ndarray) else as_leaf(x, leaf)


def as_integers(x: jax.Array) -> jax.Array:
    """The bits of floats. Complex numbers gain an axis for their two parts."""
    if _dtypes.is_complex(x.dtype):
        x = jnp.stack([x.real, x.imag], -1)
    if not _dtypes.is_inexact(x.dtype):
        return x
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{jnp.finfo(x.dtype).bits}"))


@jax.jit(static_argnums=2)
def _read_bits(x: jax.Array, ids: Ids, row_axes: int) -> jax.Array:
    return gather(as_integers(x), ids, row_axes)


@jax.jit(donate_argnums=0)
def _written_on_host(x: jax.Array, ids: Ids, rows: jax.Array) -> jax.Array:
    return in_place(write_rows, x, ids, rows)


def _writer(x: jax.Array, ids: np.ndarray, rows: np.ndarray) -> _Writer:
    """A CPU copies a whole array to see it as integers, so that is the last resort."""
    if x.dtype in (jnp.float32, jnp.float64):
        return write.reference  # XLA scatters these as they are.
    is_on_one_cpu = not mesh.has_mesh(x) and {y.platform for y in x.devices()} == {"cpu"}
    return (is_on_one_cpu and write.kernel_for("cpu", x, ids, rows)) or _write_bits


@jax.jit(static_argnums=3, donate_argnums=0)
def _overwritten(x: jax.Array, ids: Ids, rows: jax.Array, writer: _Writer) -> jax.Array:
    return writer(x, ids, rows)


@jax.jit(static_argnums=3)
def _written(x: jax.Array, ids: Ids, rows: jax.Array, writer: _Writer) -> jax.Array:
    return writer(x, ids, rows)


def _write_bits(x: jax.Array, ids: Ids, rows: jax.Array) -> jax.Array:
    bits = scatter(as_integers(x), ids, "set", as_integers(rows))
    if not _dtypes.is_inexact(x.dtype):
        return bits
    parts = lax.bitcast_convert_type(bits, _dtypes.real(x.dtype))
    return lax.complex(parts[..., 0], parts[..., 1]) if _dtypes.is_complex(x.dtype) else parts


def _narrowed(number: np.ndarray) -> np.ndarray:
    """A Python number in 32 bits, if they hold it.

    orbax restores an int32 as a Python int if its target has one there, as a new `TrainState` does.
    The restored tree must still have the fingerprints of the one that was saved.
    """
    dtype = {"i": np.int32, "f": np.float32, "c": np.complex64}.get(number.dtype.kind, number.dtype)
    with np.errstate(all="ignore"):
        narrow = number.astype(dtype)
    return narrow if narrow.astype(number.dtype).tobytes() == number.tobytes() else number


def padded(x: np.ndarray, length: int, fill: int) -> np.ndarray:
    return np.concatenate([x, np.full((length - len(x), *x.shape[1:]), fill, x.dtype)])
