"""A recipe that writes a vocabulary's keys and its table's quantized rows, for `server.py`."""

import pathlib
from typing import Any

import jax
import numpy as np
import safetensors.numpy

import jaxops


def export(
    path: pathlib.Path, vocab: Any, table: jax.Array, bits: int = 8, pad: Any = None
) -> None:
    """The file has `keys`, in ascending order, and `rows`: theirs, and then the shared ones.

    `pad` is that of the table's `RawIds`. The server gives zeros for it, as training does.
    """
    if len(table) != len(vocab.keys):
        raise ValueError(f"the table has {len(table)} rows, but the vocabulary {len(vocab.keys)}")
    owned = np.flatnonzero(vocab.occupied)
    keys = np.asarray(vocab.keys)[owned].view("<u8")[:, 0]
    order, shared = np.argsort(keys), np.arange(-int(vocab.num_shared), 0)
    packed = np.asarray(jaxops.quantize_rows(table, bits))
    tensors = {"keys": keys[order], "rows": packed[np.concatenate([owned[order], shared])]}
    metadata = {"bits": str(bits)}
    if pad is not None:
        metadata["pad"] = str(jaxops.as_keys(pad).view("<u8").item())
    safetensors.numpy.save_file(tensors, path, metadata=metadata)
