"""A vocabulary, which gives raw keys the rows of a table.

`rows/vocabulary/admit.py` has the rules. The clock counts keys, in a unit that suits the table's
size, so that counts fade at the same pace whatever the size of a batch.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import _checks, _dtypes
from jaxops._tree import FlatTree
from jaxops._types import Ids, Keys, Leaf, PyTree
from jaxops.ops.vocabulary import VocabularyState, Waiting, own_directory
from jaxops.rows.group import without_repeats
from jaxops.rows.vocabulary import directory
from jaxops.rows.vocabulary.admit import HALF_LIFE, admit
from jaxops.rows.vocabulary.directory import NUM_WAYS, Directory
from jaxops.rows.vocabulary.look_up import look_up
from jaxops.sharding import mesh

# A waiting key's count halves after 8 keys for each row of the table, or after 16 calls if that is
# later.
_KEYS_PER_HALF_LIFE, _MIN_CALLS_PER_HALF_LIFE = 8, 16
_COUNTERS = "num_admitted", "num_evicted", "num_on_shared"


def vocabulary(num_rows: int, *, min_count: int = 1, num_shared: int = 64) -> VocabularyState:
    """An empty vocabulary, which maps the keys of `as_keys` to the rows of a table.

    Two keys never share an *own* row, and a key keeps its row until it is evicted. A key with no
    row of its own gets one of the last few, the *shared* rows, by its hash. Each key can own one of
    at most 128 rows. When all of those are taken, it evicts the key that was used longest ago. That
    hardly ever happens until the table is 95% full.

    Args:
        num_rows: That of the table. Any number will do that is larger than `num_shared`.
        min_count: A key earns its row in the call that brings its count to this. A count halves
            each time that about `8 * num_rows` keys pass without its own, and is forgotten once
            about `num_rows` other keys have begun to wait. An evicted key starts again from 0.
        num_shared: The number of shared rows, at least 1.

    Returns:
        A state record of fixed size. `keys[row]` is the key that owns a row, if `occupied[row]`.
            `num_admitted` and `num_evicted` count keys over its life, and `num_on_shared` adds up
            the distinct keys that each `vocabulary_admit` left on shared rows. All three stop at
            the largest int32.

    Raises:
        ValueError: If a setting is out of range.

    Examples:
        >>> vocab = jaxops.vocabulary(1000, min_count=2)
        >>> keys = jaxops.as_keys(["to", "be", "or", "not", "to", "be"])
        >>> rows, vocab, fresh = jaxops.vocabulary_admit(vocab, keys)
        >>> print(vocab.num_admitted, vocab.num_on_shared, rows < 1000 - 64)
        2 2 [ True  True False False  True  True]
    """
    num_rows = _checks.static_int("num_rows", num_rows, 1, 2**31 - NUM_WAYS)
    num_shared = _checks.static_int("num_shared", num_shared, 1)
    min_count = _checks.static_int("min_count", min_count, 1)
    if num_shared >= num_rows:
        raise ValueError(
            f"num_rows is {num_rows}, which leaves no row for a key to own beside the {num_shared} "
            "shared ones; raise it, or lower num_shared"
        )
    keys, tags, stamps = directory.empty(num_rows, num_rows - num_shared)
    # Each counter needs a buffer of its own, or the state could not be donated.
    counters = {name: jnp.zeros((), jnp.int32) for name in _COUNTERS}
    clock = jnp.zeros((), jnp.uint32)
    vocab = VocabularyState(
        keys, tags, stamps, clock, jnp.int32(num_shared), **counters, waiting=None
    )
    return with_min_count(vocab, min_count)


def with_min_count(vocab: VocabularyState, min_count: int) -> VocabularyState:
    """Every key keeps its row, and with a `min_count` over 1, its count."""
    if min_count == 1:
        return vocab._replace(waiting=None)
    if vocab.waiting:
        own = vocab.waiting.min_count
        if _checks.is_traced(own) or np.asarray(own) != min_count:
            own = jnp.full_like(own, min_count)
        return vocab._replace(waiting=vocab.waiting._replace(min_count=own))
    size, counts = vocab.tags.size, jnp.zeros(vocab.tags.shape, jnp.int32)
    waiting = Waiting(*directory.empty(size, size), counts, jnp.int32(min_count))
    return vocab._replace(waiting=waiting)


def vocabulary_find(vocab: VocabularyState, keys: PyTree) -> PyTree:
    """Each key's own row, or else its shared one. Use it to evaluate and to serve.

    Args:
        vocab: From `vocabulary`.
        keys: From `as_keys`, of shape `[..., 2]`, or a pytree of such arrays.

    Returns:
        For each array, valid int32 rows of shape `[...]`. On an Explicit mesh, they are split as
            the keys are.

    Raises:
        TypeError: If the keys are not those of `as_keys`.

    Examples:
        >>> rows, vocab, _ = jaxops.vocabulary_admit(jaxops.vocabulary(10, num_shared=1),
        ...                                          jaxops.as_keys([2**40]))
        >>> print(rows, jaxops.vocabulary_find(vocab, jaxops.as_keys([2**40, 0])))
        [0] [0 9]
    """
    flat = _check(vocab, keys)
    return flat.unflatten(_find(vocab, flat.leaves))


def vocabulary_contains(vocab: VocabularyState, keys: PyTree) -> PyTree:
    """Whether each key owns a row. One that waits for a row, or was evicted, does not.

    The arguments and errors are those of `vocabulary_find`.

    Examples:
        >>> _, vocab, _ = jaxops.vocabulary_admit(jaxops.vocabulary(100), jaxops.as_keys(["a"]))
        >>> print(jaxops.vocabulary_contains(vocab, jaxops.as_keys(["a", "b"])))
        [ True False]
    """
    flat = _check(vocab, keys)
    return flat.unflatten(_contains(vocab, flat.leaves))


def vocabulary_admit(
    vocab: VocabularyState, keys: PyTree, where: PyTree = None
) -> tuple[PyTree, VocabularyState, Ids]:
    """Finds and counts a batch's keys, and gives rows to those that have earned one.

    No row that this call returns is evicted by it, so new keys for which there is no room are left
    on shared rows. Pass `fresh` to `reset_rows` before you read the table, or a recycled row keeps
    its last owner's values. Donate the state, or each call copies it.

    Args:
        vocab: From `vocabulary`.
        keys: From `as_keys`, of shape `[..., 2]`, or a pytree of such arrays, which is one batch.
            Each repeat adds to a key's count.
        where: Bools that broadcast to `[...]`, in the structure of `keys`, with None for an array
            that needs no mask. A key with False, such as padding, changes nothing, and is only
            looked up in the new state.

    Returns:
        `(rows, vocab, fresh)`. `rows` is `vocabulary_find` of the new `vocab`. `fresh` is a vector
            with an entry for each key, in the order of `jax.tree.leaves(keys)`: a newly given row
            at the first position of its key that is not masked, and `PAD` elsewhere.

    Raises:
        TypeError: If the keys are not those of `as_keys`, or `where` does not hold bools.
        ValueError: If `where` has the wrong shape or structure.

    Examples:
        >>> vocab = jaxops.vocabulary(3, num_shared=1)
        >>> rows, vocab, fresh = jaxops.vocabulary_admit(vocab, jaxops.as_keys([7, 8, 7, 9]))
        >>> print(rows, fresh != jaxops.PAD)
        [0 1 0 2] [ True  True False False]
        >>> rows, vocab, fresh = jaxops.vocabulary_admit(vocab, jaxops.as_keys([9, 7]))
        >>> print(rows, vocab.num_evicted)
        [1 0] 1
    """
    flat = _check(vocab, keys)
    masks = [None] * len(flat.leaves) if where is None else flat.flatten("where", where)
    masks = list(map(_check_mask, flat.paths, masks, flat.leaves))
    rows, vocab, fresh = _admit(vocab, flat.leaves, masks)
    return flat.unflatten(rows), vocab, fresh


def vocabulary_remove(vocab: VocabularyState, keys: PyTree) -> tuple[VocabularyState, Ids]:
    """Forgets keys: each gives up its row, or if it waits for one, its count.

    A key that is not there changes nothing. The table keeps a key's values until its row is given
    out again; to erase them now, pass `freed` to `reset_rows`. The arguments and errors are those
    of `vocabulary_find`.

    Returns:
        `(vocab, freed)`. `freed` is a vector with an entry for each key, in the order of
            `jax.tree.leaves(keys)`: a freed row at its key's first position, and `PAD` elsewhere.

    Examples:
        >>> _, vocab, _ = jaxops.vocabulary_admit(jaxops.vocabulary(100), jaxops.as_keys([7, 8]))
        >>> vocab, freed = jaxops.vocabulary_remove(vocab, jaxops.as_keys([8, 8, 9]))
        >>> print(freed[0], freed[1:] == jaxops.PAD, vocab.occupied.sum())
        1 [ True  True] 1
    """
    return _remove(vocab, _check(vocab, keys).leaves)


def are_keys(x: Leaf) -> bool:
    return _checks.is_array(x) and x.dtype == jnp.uint32 and x.shape[-1:] == (2,)


def check_keys(name: str, x: Leaf) -> None:
    if not are_keys(x):
        found = f"{x.dtype}{list(x.shape)}" if _checks.is_array(x) else f"a {type(x).__name__}"
        raise TypeError(
            f"{name} must be uint32[..., 2], but is {found}; pass jaxops.as_keys(ids), which must "
            "be called outside jit"
        )


def check_vocabulary(name: str, x: Leaf) -> None:
    if not isinstance(x, VocabularyState):
        raise TypeError(f"{name} must come from jaxops.vocabulary, but is a {type(x).__name__}")
    if not isinstance(x.waiting, Waiting | None):
        raise TypeError(
            f"{name} was saved with a min_count over 1; restore it into one that has too"
        )


def _check(vocab: VocabularyState, keys: PyTree) -> FlatTree:
    check_vocabulary("vocab", vocab)
    flat = FlatTree("keys", keys)
    if not any(map(_checks.is_array, flat.leaves)):
        check_keys("keys", keys)
    for path, x in zip(flat.paths, flat.leaves, strict=True):
        check_keys(f"keys{path}", x)
    return flat


def _check_mask(path: str, where: Leaf, keys: Keys) -> jax.Array:
    name = f"where{path}"
    mask = _checks.as_array(name, True if where is None else where)
    if mask.dtype != bool:
        raise TypeError(f"{name} must hold bools, but has dtype {mask.dtype}")
    sizes = zip(mask.shape[::-1], keys.shape[-2::-1], strict=False)
    if mask.ndim >= keys.ndim or any(own not in (1, size) for own, size in sizes):
        raise ValueError(f"{name} has shape {mask.shape}, but there are {keys.shape[:-1]} keys")
    return mask


@jax.jit
def _find(vocab: VocabularyState, keys: list[Keys]) -> list[Ids]:
    if (listed := _listed(keys)).size == 0:
        return _for_each_key(jnp.zeros(0, jnp.int32), keys)
    return _for_each_key(look_up(listed, own_directory(vocab)), keys)


@jax.jit
def _contains(vocab: VocabularyState, keys: list[Keys]) -> list[jax.Array]:
    return [rows < own_directory(vocab).capacity for rows in _find(vocab, keys)]


@jax.jit
def _remove(vocab: VocabularyState, keys: list[Keys]) -> tuple[VocabularyState, Ids]:
    if (listed := _listed(keys)).size == 0:
        return vocab, jnp.zeros(0, jnp.int32)
    own, waiting = own_directory(vocab), vocab.waiting
    if waiting:
        held = Directory(*waiting[:3], jnp.int32(waiting.tags.size))
        entries = without_repeats(held.find_in(held.first_bucket(listed), listed))
        waiting = waiting._replace(tags=held.remove(entries).tags)
    entries = without_repeats(own.find(listed))
    return vocab._replace(tags=own.remove(entries).tags, waiting=waiting), own.row_of(entries)


@jax.jit
def _admit(
    vocab: VocabularyState, keys: list[Keys], masks: list[jax.Array]
) -> tuple[list[Ids], VocabularyState, Ids]:
    if (listed := _listed(keys)).size == 0:
        return _find(vocab, keys), vocab, jnp.zeros(0, jnp.int32)
    pairs = zip(masks, keys, strict=True)
    mask = jnp.concat([jnp.broadcast_to(mesh.replicate(x), y.shape[:-1]).ravel() for x, y in pairs])
    now = vocab.clock + _duration(mask.sum(dtype=jnp.uint32), len(vocab.tags))
    rows, fresh, totals, arrays = admit(
        listed, mask, now, own_directory(vocab), vocab.waiting or ()
    )
    counters = map(_dtypes.add_to_count, (getattr(vocab, name) for name in _COUNTERS), totals)
    waiting = Waiting._make([*arrays[3:], vocab.waiting.min_count]) if vocab.waiting else None
    vocab = VocabularyState._make([*arrays[:3], now, vocab.num_shared, *counters, waiting])
    return _for_each_key(rows, keys), vocab, fresh


def _duration(num_keys: jax.Array, num_buckets: int) -> jax.Array:
    """How far a call moves the clock. That is at least 1 unless it has no keys."""
    per_key = HALF_LIFE // (_KEYS_PER_HALF_LIFE * NUM_WAYS)
    total = per_key * jnp.minimum(num_keys, 2**31 // per_key)
    longest = HALF_LIFE // _MIN_CALLS_PER_HALF_LIFE
    return jnp.minimum((total + (num_buckets - 1)) // num_buckets, longest)


def _count(keys: Keys) -> int:
    return math.prod(keys.shape[:-1])


def _listed(keys: list[Keys]) -> Keys:
    """Every device has the whole vocabulary, and so needs all the keys."""
    return jnp.concat([mesh.replicate(x).reshape(_count(x), 2) for x in keys])


def _for_each_key(rows: Ids, keys: list[Keys]) -> list[Ids]:
    pairs = zip(lax.split(rows, list(map(_count, keys))), keys, strict=True)
    return [mesh.retype(x.reshape(y.shape[:-1]), jax.typeof(y[..., 0])) for x, y in pairs]
