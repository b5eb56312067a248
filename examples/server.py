"""A recipe that serves the file of `export.py` from NumPy alone, with neither JAX nor jaxops.

It follows the manual's page on serving, as a server in any other language would.
"""

import pathlib
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors

RawId = int | str | bytes | uuid.UUID
GOLDEN = 0x9E3779B97F4A7C15


def mix64(x: int) -> int:
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def mix32(x: int) -> int:
    x %= 2**32
    x = (x ^ x >> 16) * 0x7FEB352D % 2**32
    x = (x ^ x >> 15) * 0x846CA68B % 2**32
    return x ^ x >> 16


def key_of(raw_id: RawId) -> int:
    """What `jaxops.as_keys` gives, as one number."""
    if isinstance(raw_id, bool) or not isinstance(raw_id, RawId):
        raise TypeError(
            f"an id must be an integer, a string, bytes or a UUID, but is a "
            f"{type(raw_id).__name__}; pass ids in lists, an array or one column"
        )
    if isinstance(raw_id, int):
        if -(2**63) <= raw_id < 2**64:
            return raw_id % 2**64
        return mix64(key_of(raw_id.to_bytes(raw_id.bit_length() // 8 + 1, "little", signed=True)))
    data = raw_id.bytes if isinstance(raw_id, uuid.UUID) else raw_id
    data = data.encode("utf-8", "surrogatepass") if isinstance(data, str) else data
    words = (int.from_bytes(data[i : i + 8], "little") for i in range(0, len(data), 8))
    total = sum(mix64(word ^ mix64(GOLDEN * i)) for i, word in enumerate(words, 1))
    return mix64(GOLDEN * (len(data) + 1) + total)


def keys_of(raw_ids: Any) -> Any:
    """The key of each id, in lists that are nested as the ids are."""
    if isinstance(raw_ids, np.ndarray | np.generic):
        is_ids = raw_ids.dtype.kind not in "mM" and not raw_ids.dtype.names
        raw_ids = raw_ids.tolist() if is_ids and not isinstance(raw_ids, RawId) else raw_ids
    elif hasattr(raw_ids, "to_list"):  # A column of pandas or polars.
        raw_ids = raw_ids.to_list()
    if isinstance(raw_ids, list | tuple | range | Iterator):
        return list(map(keys_of, raw_ids))
    return key_of(raw_ids)


def shared_hash(key: int) -> int:
    """Modulo their number, this picks the shared row of a key that owns none."""
    high = mix32((key >> 32) + 0x9E3779B9)
    return mix32(mix32(key ^ high) + high)


def dequantize(packed: np.ndarray, bits: int) -> np.ndarray:
    pair_dtype = np.dtype({8: "<f4", 4: "<f2"}[bits])
    codes, pair = np.split(packed, [-2 * pair_dtype.itemsize], axis=1)
    pair = pair.copy().view(pair_dtype).astype(np.float32)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], 2).reshape(len(codes), 2 * codes.shape[1])
    return codes * pair[:, :1] + pair[:, 1:]


class Table:
    def __init__(self, path: pathlib.Path):
        with safetensors.safe_open(path, "numpy") as file:
            self.keys, self.rows = file.get_tensor("keys"), file.get_tensor("rows")
            self.bits, pad = int(file.metadata()["bits"]), file.metadata().get("pad")
        self.pad = np.array([] if pad is None else [int(pad)], np.uint64)

    def look_up(self, raw_ids: Any) -> np.ndarray:
        """A float32 row for each raw id, of shape `[*ids, width]`.

        An id that owns no row gets its shared one, and padding gets zeros.
        """
        if isinstance(raw_ids, str | bytes):
            raise TypeError(f"raw_ids must be a list of ids, but is the one id {raw_ids!r}")
        nested = np.array(keys_of(raw_ids), np.uint64)  # This refuses lists of unequal length.
        keys = nested.ravel()
        first, last = (np.searchsorted(self.keys, keys, side) for side in ("left", "right"))
        hashes = np.fromiter(map(shared_hash, keys.tolist()), np.int64)
        shared = len(self.keys) + hashes % (len(self.rows) - len(self.keys))
        rows = dequantize(self.rows[np.where(first < last, first, shared)], self.bits)
        rows[np.isin(keys, self.pad)] = 0
        return rows.reshape(*nested.shape, rows.shape[1])
