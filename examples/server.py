"""A recipe that serves the file of `export.py` from NumPy alone, with neither JAX nor jaxops.

It follows the manual's page on serving, as a server in any other language would.
"""

import pathlib
from collections.abc import Iterable

import numpy as np
import safetensors

RawId = int | np.integer | str | bytes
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
    if isinstance(raw_id, int | np.integer):
        raw_id = int(raw_id)
        if -(2**63) <= raw_id < 2**64:
            return raw_id % 2**64
        return mix64(key_of(raw_id.to_bytes(raw_id.bit_length() // 8 + 1, "little", signed=True)))
    data = raw_id.encode() if isinstance(raw_id, str) else raw_id
    words = (int.from_bytes(data[i : i + 8], "little") for i in range(0, len(data), 8))
    total = sum(mix64(word ^ mix64(GOLDEN * i)) for i, word in enumerate(words, 1))
    return mix64(GOLDEN * (len(data) + 1) + total)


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
            self.bits = int(file.metadata()["bits"])

    def look_up(self, raw_ids: Iterable[RawId]) -> np.ndarray:
        """A float32 row for each raw id. An id that owns no row gets its shared one."""
        if isinstance(raw_ids, str | bytes):
            raise TypeError(f"raw_ids must be a list of ids, but is the one id {raw_ids!r}")
        keys = np.fromiter(map(key_of, raw_ids), np.uint64)
        first, last = (np.searchsorted(self.keys, keys, side) for side in ("left", "right"))
        hashes = np.fromiter(map(shared_hash, keys.tolist()), np.int64)
        shared = len(self.keys) + hashes % (len(self.rows) - len(self.keys))
        return dequantize(self.rows[np.where(first < last, first, shared)], self.bits)
