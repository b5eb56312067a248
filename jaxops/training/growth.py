"""Moving the keys of a vocabulary to other rows, and finding where each row has come from.

A key's buckets depend on how many there are, so in a longer table nearly every key moves. The keys
are admitted to an empty vocabulary, and then get their old times of use back.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._types import Ids, Keys
from jaxops.keys.vocabulary import vocabulary, vocabulary_admit, vocabulary_find
from jaxops.ops.vocabulary import VocabularyState, Waiting, own_directory
from jaxops.rows.indexing import PAD, gather
from jaxops.rows.vocabulary.directory import NUM_WAYS

# Keys are taken in batches, which bounds the memory. Small batches also fill the buckets evenly.
_MIN_BATCHES, _MAX_BATCH = 64, 2**16


def rebuilt(vocab: VocabularyState, num_rows: int, num_shared: int) -> VocabularyState | None:
    """The vocabulary for another number of rows, or of shared ones; None if a key finds no room."""
    old, owned = jax.device_get(vocab), np.flatnonzero(vocab.occupied)
    new, rows = jax.device_get(
        _admitted(vocabulary(num_rows, num_shared=num_shared), old.keys[owned])
    )
    if new.num_admitted - new.num_evicted < len(owned):
        return None
    stamps = np.zeros_like(new.stamps)
    stamps.flat[_entries(new)[rows]] = np.ravel(old.stamps)[_entries(old)[owned]]
    layout = {"keys": new.keys, "tags": new.tags, "stamps": stamps, "num_shared": new.num_shared}
    return old._replace(**layout, waiting=old.waiting and _waiting(old, new))


def size_that_fits(vocab: VocabularyState, num_rows: int, num_shared: int) -> int:
    """A number of rows over `num_rows`, for which `rebuilt` finds room."""
    num_rows = max(num_rows, int(vocab.occupied.sum()) + num_shared)
    while rebuilt(vocab, num_rows := num_rows + num_rows // 8 + 1, num_shared) is None:
        pass
    return num_rows


@jax.jit
def origins(new: VocabularyState, old: VocabularyState) -> Ids:
    """For each row of `new`, the row that stands for the same in `old`; `PAD` if there is none.

    An own row goes by its key, and a shared row by the hashes that it serves. A row that no key
    owns in either stays where it is.
    """
    rows = lax.iota(jnp.int32, len(new.keys))
    first_new, first_old = (own_directory(x).capacity for x in (new, old))
    found = lax.map(lambda x: vocabulary_find(old, x), _batches(new.keys)).ravel()[: len(rows)]
    found = jnp.where(new.occupied, found, jnp.where(gather(old.occupied, rows), PAD, rows))
    shared = first_old + (rows - first_new) % old.num_shared
    return jnp.where(rows < first_new, jnp.where(found < first_old, found, PAD), shared)


def _batches(x: jax.Array) -> jax.Array:
    size = min(len(x) // _MIN_BATCHES + 1, _MAX_BATCH)
    padded = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(len(padded) // size, size, *x.shape[1:])


@jax.jit
def _admitted(empty: VocabularyState, keys: Keys) -> tuple[VocabularyState, Ids]:
    def admit(vocab: VocabularyState, batch: tuple[Keys, jax.Array]) -> tuple[VocabularyState, Ids]:
        rows, vocab, _ = vocabulary_admit(vocab, *batch)
        return vocab, rows

    vocab, rows = lax.scan(admit, empty, (_batches(keys), _batches(jnp.ones(len(keys), bool))))
    return vocab, rows.ravel()[: len(keys)]


def _entries(vocab: VocabularyState) -> np.ndarray:
    """The entry of each own row."""
    rows = own_directory(vocab).row_of(jnp.arange(vocab.tags.size, dtype=jnp.int32))
    return np.flatnonzero(rows != PAD)


def _waiting(old: VocabularyState, new: VocabularyState) -> Waiting:
    """The old waiting list, in the new buckets. A full bucket keeps those that were seen last."""
    assert old.waiting is not None
    keys, tags, stamps, counts, min_count = old.waiting
    held = np.flatnonzero(tags)
    buckets = np.asarray(own_directory(new).first_bucket(jnp.asarray(keys[held])))
    order = np.lexsort((old.clock - np.ravel(stamps)[held], buckets))
    held, buckets = held[order], buckets[order]
    ways = np.arange(len(held)) - np.searchsorted(buckets, buckets)
    held, entries = held[ways < NUM_WAYS], (buckets * NUM_WAYS + ways)[ways < NUM_WAYS]

    def moved(x: np.ndarray) -> np.ndarray:
        result = np.zeros((new.tags.size, *x.shape[1:]), x.dtype)
        result[entries] = x[held]
        return result

    by_way = (moved(np.ravel(x)).reshape(new.tags.shape) for x in (tags, stamps, counts))
    return Waiting._make([moved(np.asarray(keys)), *by_way, min_count])
