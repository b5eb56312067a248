"""Tables of 8 or 4 bits a value, in the fused row-wise layout of PyTorch's quantized bags.

Each row holds its codes, and then the scale and the minimum that give the codes their values:

    8 bits   | code 0 | code 1 | ...            | scale, float32 | minimum, float32 |
    4 bits   | code 0 + 16 * code 1 | ...       | scale, float16 | minimum, float16 |
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops import _checks, _dtypes
from jaxops.sharding import memory, mesh

_SCALE_DTYPES: dict[int, np.dtype] = {8: np.dtype("float32"), 4: np.dtype("float16")}
# A table in the host's memory comes to the device this many values at a time.
_CHUNK_VALUES = 2**24


def quantize_rows(table: ArrayLike, bits: int = 8) -> jax.Array:
    """A table as bytes, which PyTorch's quantized embedding bags also read.

    Each row has `2**bits` evenly spaced levels, from its minimum to its maximum, and each value
    becomes the code of the nearest level:

        scale = (maximum - minimum) / (2**bits - 1)
        code = round((value - minimum) / scale)

    Args:
        table: Real floats, of shape `[rows, width]`. It may have more leading axes. If it is in
            the host's memory, so is the result, and the device needs room for neither.
        bits: 8 or 4. With 4 the width must be even, and the scale and minimum are float16, so the
            minimum must be within ±65,504.

    Returns:
        `uint8[rows, width + 8]`, or with 4 bits, `uint8[rows, width // 2 + 4]`.

    Raises:
        TypeError: If the table does not hold real floats.
        ValueError: If the shape does not suit `bits`, or a concrete row has a value that is not
            finite or is too large for the layout. If such a row is traced, it is stored as NaN.

    Examples:
        >>> packed = jaxops.quantize_rows(jnp.array([[0.0, 0.9, 3.2, 15.0]]), bits=4)
        >>> print(packed.shape, jaxops.dequantize_rows(packed, bits=4))
        (1, 6) [[ 0.  1.  3. 15.]]
    """
    bits, table = _check_bits(bits), _checks.as_array("table", table)
    if not jnp.issubdtype(table.dtype, jnp.floating):
        raise TypeError(f"table must hold real floats, but has dtype {table.dtype}")
    if table.ndim < 2 or table.shape[-1] == 0:
        raise ValueError(
            f"table has shape {table.shape}, but needs rows of at least one value; a table with "
            "one number for each row is smaller as it is"
        )
    if bits == 4 and table.shape[-1] % 2:
        raise ValueError(
            f"table has the odd width {table.shape[-1]}, but 4-bit codes come in pairs; use 8 "
            "bits, or repeat the last column"
        )
    packed, fits = (_in_chunks if memory.is_offloaded(table) else _quantize)(table, bits)
    rule = f"must be finite, with a minimum and a scale that fit in {_SCALE_DTYPES[bits]}"
    if _checks.is_traced(fits):
        _checks.report(fits, f"each row of table {rule}")
    elif not np.all(fits := np.asarray(fits)):
        remedy = "mend the row" + (", or use 8 bits" if bits == 4 else "")
        raise ValueError(f"table{np.argwhere(~fits)[0].tolist()} {rule}; {remedy}")
    return packed


def dequantize_rows(packed: ArrayLike, bits: int) -> jax.Array:
    """The values of quantized rows: `code * scale + minimum`.

    Args:
        packed: From `quantize_rows`, or from PyTorch's `embedding_bag_byte_prepack` or
            `embedding_bag_4bit_prepack`. It may have any leading shape, as `packed[ids]` does.
        bits: What the rows were quantized to. The bytes do not record it, and read with the other
            number they would give other values, so it has no default.

    Returns:
        float32, of shape `[..., width]`.

    Raises:
        TypeError: If `packed` is not uint8.
        ValueError: If its rows are too short to hold a code.

    Examples:
        >>> packed = jaxops.quantize_rows(jnp.array([[0.0, 255.0], [-1.0, -1.0]]))
        >>> print(jaxops.dequantize_rows(packed[1], bits=8))
        [-1. -1.]
    """
    bits, packed = _check_bits(bits), _checks.as_array("packed", packed)
    if packed.dtype != jnp.uint8:
        raise TypeError(f"packed must be the uint8 of quantize_rows, but has dtype {packed.dtype}")
    if packed.ndim == 0 or packed.shape[-1] <= (least := 2 * _SCALE_DTYPES[bits].itemsize):
        raise ValueError(
            f"packed has shape {packed.shape}, but a row of {bits}-bit codes also holds a scale "
            "and a minimum; pass whole rows, and the bits that they were quantized to"
        )
    return _dequantize(packed, bits, least)


def _check_bits(bits: int) -> int:
    if (bits := _checks.static_int("bits", bits, 0)) not in _SCALE_DTYPES:
        raise ValueError(f"bits must be 8 or 4, but is {bits}")
    return bits


def _in_chunks(table: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    if _checks.is_traced(table):
        raise TypeError("table is in the host's memory, and traced; call quantize_rows outside jit")
    rows, size = (
        np.asarray(table).reshape(-1, table.shape[-1]),
        _CHUNK_VALUES // table.shape[-1] + 1,
    )
    types = jax.eval_shape(lambda: _quantize(jnp.zeros(rows.shape, rows.dtype), bits))
    packed, fits = (np.empty(x.shape, x.dtype) for x in types)
    for i in range(0, len(rows), size):
        packed[i : i + size], fits[i : i + size] = _quantize(rows[i : i + size].copy(), bits)
    packed = packed.reshape(*table.shape[:-1], packed.shape[-1])
    return memory.offloaded(packed, table.sharding), _checks.on_host(fits.reshape(table.shape[:-1]))


@jax.jit(static_argnums=1)
def _quantize(table: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    """The packed rows, and whether each fits the layout."""

    def as_stored(x: jax.Array) -> jax.Array:
        return _dtypes.cast(x, _SCALE_DTYPES[bits]).astype(jnp.float32)

    def extremes(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return lax.min(a[0], b[0]), lax.max(a[1], b[1])

    x, top = _with_whole_rows(lax.stop_gradient(table)).astype(jnp.float32), 2**bits - 1
    limits = np.float32(np.inf), np.float32(-np.inf)
    low, high = (y[..., None] for y in lax.reduce((x, x), limits, extremes, [x.ndim - 1]))
    low = as_stored(low)
    # XLA would multiply by a constant's reciprocal, which rounds differently from PyTorch.
    quotient = (high - low) / jnp.where(jnp.isnan(high), high, top)
    scale = as_stored(nearest_quotient(high - low, top, quotient))
    fits = jnp.isfinite(top * scale + low)
    levels = jnp.where(fits & (scale != 0), jnp.clip((x - low) / scale, 0, top), 0)
    # Adding 2**23 rounds to an integer and leaves it in the low bits, faster than a conversion.
    codes = (levels + 2.0**23).view(jnp.uint32).astype(jnp.uint8)
    if bits == 4:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    pair = jnp.where(fits, jnp.concatenate([scale, low], -1), jnp.nan).astype(_SCALE_DTYPES[bits])
    return jnp.concatenate([codes, _to_bytes(pair)], -1), fits[..., 0]


def nearest_quotient(x: jax.Array, top: int, guess: jax.Array) -> jax.Array:
    """`x / top`, rounded correctly, given a GPU's quotient, which may be off by two last bits."""
    remainder = x - (top + 1) * guess + guess  # This is exact, as `top + 1` is a power of two.
    return jnp.where(jnp.isfinite(remainder), guess + remainder / top, guess)


@jax.jit(static_argnums=(1, 2))
def _dequantize(packed: jax.Array, bits: int, pair_bytes: int) -> jax.Array:
    codes, pair = jnp.split(_with_whole_rows(packed), [packed.shape[-1] - pair_bytes], -1)
    pair = _from_bytes(pair, _SCALE_DTYPES[bits]).astype(jnp.float32)
    if bits == 4:
        codes = lax.collapse(jnp.stack([codes & 15, codes >> 4], -1), -2)
    return codes.astype(jnp.float32) * pair[..., :1] + pair[..., 1:]


def _to_bytes(x: jax.Array) -> jax.Array:
    """`x.view(uint8)`, which cannot be exported with a symbolic number of rows."""
    words = x.view(f"u{x.itemsize}")
    parts = [(words >> 8 * i).astype(jnp.uint8) for i in range(x.itemsize)]
    return lax.collapse(jnp.stack(parts, -1), -2)


def _from_bytes(x: jax.Array, dtype: np.dtype) -> jax.Array:
    size = dtype.itemsize
    parts = [x[..., i::size].astype(f"u{size}") << 8 * i for i in range(size)]
    return functools.reduce(jnp.bitwise_or, parts).view(dtype)


def _with_whole_rows(x: jax.Array) -> jax.Array:
    """`x`, with no row split over the devices of an Explicit mesh."""
    if (sharding := mesh.table_sharding(x)) is None:
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(*sharding.spec[: x.ndim - 1])))
