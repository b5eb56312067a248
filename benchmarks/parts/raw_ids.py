"""The vocabulary: alone, inside a step on bags, and on keys that are picked to hurt it."""

import functools
import itertools
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import models
import numpy as np
from contenders import with_jax
from harness import Bags, Contender, Work, compare_pairs, donating, header, normal, on_device, row

import jaxops
from jaxops.rows.indexing import GOLDEN
from jaxops.rows.vocabulary.directory import hash_keys

ROWS, BAGS = 2**20, Bags()
WORK = Work(10_000_000, ids=BAGS.count * BAGS.length)
NUM_EARLIER = 200
"""So many batches come before the timed ones. They fill the vocabulary, so each new key evicts."""


def raw_ids() -> Iterator[np.ndarray]:
    """Zipf ids, spread over 63 bits."""
    for ids in WORK.batches():
        yield (ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> 1).astype(np.int64)


def keys() -> Iterator[np.ndarray]:
    return (jaxops.as_keys(ids.reshape(BAGS.count, BAGS.length)) for ids in raw_ids())


def warmed(contender: Contender) -> Contender:
    for item in itertools.islice(contender.inputs, NUM_EARLIER):
        contender.call(item)
    return contender


def admission(num_rows: int, batches: Iterator[np.ndarray], min_count: int = 1) -> Contender:
    def step(state: Any, keys: jax.Array) -> Any:
        rows, vocab, fresh = jaxops.vocabulary_admit(state[0], keys.reshape(-1, 2))
        return vocab, rows, fresh

    results = (jnp.zeros(WORK.ids, jnp.int32) for _ in range(2))
    vocab = jaxops.vocabulary(num_rows, min_count=min_count)
    return warmed(donating(step, (vocab, *results), batches))


def tensorflow() -> Contender:
    from contenders import with_tensorflow

    return warmed(with_tensorflow.hash_table(ROWS, raw_ids()))


def bags(admits: bool) -> Contender:
    """Without `admits`, the step is given the very rows that it would have found."""
    tx, targets = with_jax.adagrad(rowwise=True), on_device(BAGS.targets())
    values = on_device(0.1 * normal(256, BAGS.width))

    def loss_fn(params: Any, rows: jax.Array) -> jax.Array:
        return jnp.sum((params["table"][rows].sum(1) - targets) ** 2)

    train = models.make_step(tx, True, loss_fn)

    def step(state: Any, keys: jax.Array) -> Any:
        rows, vocab, fresh = jaxops.vocabulary_admit(state[1], keys)
        return train(jaxops.reset_rows(tx, *state[0], "table", fresh, values), rows), vocab

    def ready_rows(vocab: Any) -> Iterator[jax.Array]:
        admit = jax.jit(jaxops.vocabulary_admit, donate_argnums=0)
        for batch in keys():
            rows, vocab, _ = admit(vocab, batch)
            yield rows

    params, vocab = on_device({"table": Work(ROWS).table()}), jaxops.vocabulary(ROWS)
    run = params, tx.init(params)
    if admits:
        return warmed(donating(step, (run, vocab), keys()))
    return warmed(donating(train, run, ready_rows(vocab)))


def new_keys(pick: Callable[[np.ndarray], np.ndarray]) -> Contender:
    """Batches in which no key repeats. `pick` makes the keys of consecutive numbers."""
    numbers = (np.arange(WORK.ids, dtype=np.uint32) + i * WORK.ids for i in itertools.count())
    return admission(ROWS, map(pick, numbers))


def _unmix(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> 16) * np.uint32(pow(0x846CA68B, -1, 2**32))
    x = (x ^ x >> 15 ^ x >> 30) * np.uint32(pow(0x7FEB352D, -1, 2**32))
    return x ^ x >> 16


def in_one_bucket(numbers: np.ndarray) -> np.ndarray:
    """Keys with the same two buckets and tag, made by running their hash backwards."""
    # A batch's keys share their second hash, and the top 14 bits of their first.
    second, first = divmod(numbers, np.uint32(3 * WORK.ids))
    high = _unmix(second) - first
    keys = np.stack([_unmix(first) ^ high, _unmix(high) - GOLDEN], 1)
    np.testing.assert_array_equal(hash_keys(keys), (first, second))
    return keys


def on_strings(make: Callable[[int], str]) -> tuple[Contender, Contender]:
    """Python keeps each string's hash, so the dict has those for nothing."""
    strings = list(map(make, range(1_000_000)))
    in_dict = Contender(lambda _: dict.fromkeys(strings))
    return Contender(lambda _: jaxops.as_keys(strings)), in_dict


def share_reset(load: float, batch_share: float, is_full: bool) -> float:
    """The share of a fixed set of keys that, in five epochs, do not get a row exactly once."""
    rng, size = np.random.default_rng(0), int(batch_share * ROWS)
    admit, vocab = jax.jit(jaxops.vocabulary_admit, donate_argnums=0), jaxops.vocabulary(ROWS + 64)
    for _ in range(2 * ROWS // size * is_full):
        _, vocab, _ = admit(vocab, jaxops.as_keys(-rng.integers(1, 2**62, size=size)))
    ids = rng.integers(2**62, size=int(load * ROWS))
    num_starts = np.zeros(len(ids), int)
    for _ in range(5):
        for batch in np.resize(rng.permutation(len(ids)), (-(-len(ids) // size), size)):
            _, vocab, fresh = admit(vocab, jaxops.as_keys(ids[batch]))
            num_starts[batch] += np.asarray(fresh) != jaxops.PAD
    return float(np.mean(num_starts != 1))


def resets() -> None:
    loads = 0.8, 0.9, 0.95, 0.98
    header(
        "Keys reset", "The table starts", "Batch", *(f"Keys for {x:.0%} of the rows" for x in loads)
    )
    for is_full, share in itertools.product((False, True), (0.02, 0.15)):
        shares = (f"{100 * share_reset(x, share, is_full):.2g}%" for x in loads)
        row("Full of idle keys" if is_full else "Empty", f"{share:.0%} of the rows", *shares)


def run() -> None:
    rng = np.random.default_rng(0)
    zipf = functools.partial(admission, ROWS)
    at_random = functools.partial(
        new_keys, lambda x: rng.integers(2**32, size=(len(x), 2), dtype="u4")
    )
    cases = [
        ("`vocabulary_admit`", "TensorFlow's `DenseHashTable`", 3, 10, lambda: (
            zipf(keys()), tensorflow()
        )),
        ("With `min_count=3`", "itself with 1", None, 10, lambda: (zipf(keys(), 3), zipf(keys()))),
        ("Ten times the rows", "itself", 1 / 1.5, 10, lambda: (
            admission(10 * ROWS, keys()), zipf(keys())
        )),
        ("A bags step with admission and `reset_rows`", "the step on ready rows", 1 / 1.5, 10,
         lambda: (bags(admits=True), bags(admits=False))),
        ("New keys with one high half", "random new keys", None, 5, lambda: (
            new_keys(lambda x: np.stack([x, 0 * x], 1)), at_random()
        )),
        ("New keys with one low half", "random new keys", None, 5, lambda: (
            new_keys(lambda x: np.stack([0 * x, x], 1)), at_random()
        )),
        ("New keys with the same buckets and tag", "random new keys", None, 5, lambda: (
            new_keys(in_one_bucket), at_random()
        )),
        ("`as_keys`, a million like `user-123456`", "a dict", 1 / 2, 1, lambda: (
            on_strings("user-{}".format)
        )),
        ("`as_keys`, a million UUID strings", "a dict", 1 / 2, 1, lambda: (
            on_strings(lambda _: str(uuid.UUID(bytes=rng.bytes(16))))
        )),
    ]  # fmt: skip
    compare_pairs("Raw ids", cases)
