"""A vocabulary's state. Its functions are in `keys/`, but pickles name this module."""

from typing import NamedTuple

import jax

from jaxops._static import exportable
from jaxops._types import Keys
from jaxops.rows.vocabulary.directory import Directory


@exportable
class Waiting(NamedTuple):
    """The keys that have been seen but own no row, in a directory of their own."""

    keys: Keys
    tags: jax.Array
    stamps: jax.Array
    counts: jax.Array
    min_count: jax.Array


@exportable
class VocabularyState(NamedTuple):
    """A vocabulary. Every setting is a leaf or a shape, so a checkpoint holds all of it."""

    keys: Keys
    tags: jax.Array
    stamps: jax.Array
    clock: jax.Array
    num_shared: jax.Array
    num_admitted: jax.Array
    num_evicted: jax.Array
    num_on_shared: jax.Array
    waiting: Waiting | None

    @property
    def occupied(self) -> jax.Array:
        """For each row, whether a key owns it."""
        return _occupied(self)


def own_directory(vocab: VocabularyState) -> Directory:
    return Directory(vocab.keys, vocab.tags, vocab.stamps, len(vocab.keys) - vocab.num_shared)


@jax.jit
def _occupied(vocab: VocabularyState) -> jax.Array:
    return own_directory(vocab).occupied()
