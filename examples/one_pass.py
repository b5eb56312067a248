"""Training word vectors in one pass over a text, with no list of its words made beforehand.

The text comes in chunks. One jitted call admits a chunk's words to a `jaxops.vocabulary`, resets
the rows that it recycled, and trains on pairs from that chunk. The tables never grow. A `Trainer`
has no place for those two calls, so this example writes its own step.
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from corpus import CorpusError, split_words
from skip_gram import (
    MIN_TOKENS,
    TABLES,
    TOKENS_PER_STEP,
    Batch,
    batches,
    hold_out,
    init_params,
    is_held_out,
    loss_fn,
    mean_loss,
)

import jaxops

ROWS, NUM_SHARED = 2**16, 64
CHUNK = 2**15


def chunks(texts: Iterable[str]) -> Iterator[list[str]]:
    """The words, `CHUNK` at a time. The last chunk also takes those that are left over."""
    words = (word for text in texts for word in split_words(text))
    chunk = list(itertools.islice(words, CHUNK))
    while len(following := list(itertools.islice(words, CHUNK))) == CHUNK:
        yield chunk
        chunk = following
    chunk += following
    if len(chunk) < MIN_TOKENS:
        raise CorpusError(f"too little text: {len(chunk)} tokens; {MIN_TOKENS} are needed")
    yield chunk


def pairs(keys: np.ndarray, size: int, seed: int) -> tuple[Batch, Batch]:
    """A stack of batches to train on, and one held-out batch, as positions in the chunk."""
    _, first, tokens, counts = np.unique(
        keys.view(np.uint64)[:, 0], return_index=True, return_inverse=True, return_counts=True
    )
    train, held_out = (batches(x, counts, size, seed) for x in hold_out(tokens))
    stack = zip(*itertools.islice(train, len(keys) // TOKENS_PER_STEP), strict=True)
    return jax.tree.map(first.__getitem__, (tuple(map(np.stack, stack)), next(held_out)))


def train(texts: Iterable[str], args: argparse.Namespace) -> tuple[list[str], np.ndarray]:
    """The words that have a row at the end, and their vectors."""
    num_rows = args.rows or ROWS
    # The text's length is not known, so no schedule fits. Adagrad's rate falls by itself, by row.
    tx, grad_fn = jaxops.rowwise_adagrad(args.learning_rate), jaxops.sparse_grad(loss_fn, TABLES)

    @functools.partial(jax.jit, donate_argnums=0)
    def learn(run: Any, keys: jax.Array, where: jax.Array, stack: Batch, seed: int) -> Any:
        params, state, vocab = run
        rows, vocab, fresh = jaxops.vocabulary_admit(vocab, keys, where)
        values = init_params(4096, args.width, seed)
        params, state = jaxops.reset_rows(tx, params, state, TABLES, fresh, values)

        def step(carry: Any, positions: Batch) -> Any:
            params, state = carry
            grads = grad_fn(params, tuple(rows[x] for x in positions))
            updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), None

        return (*jax.lax.scan(step, (params, state), stack)[0], vocab), rows

    # Plain hashing is a vocabulary whose rows are shared, and which is never told of a word.
    num_shared = num_rows - 1 if args.plain_hashing else NUM_SHARED
    vocab = jaxops.vocabulary(num_rows, min_count=args.min_count, num_shared=num_shared)
    params = init_params(num_rows, args.width, args.seed)
    run, num_tokens, held_out = (params, tx.init(params), vocab), 0, []
    # A key cannot be turned back into its string, so the host notes the last word on each row.
    names = np.full(num_rows, None)
    for seed, words in enumerate(chunks(texts), args.seed + 1):
        keys = jaxops.as_keys(words)
        stack, test_batch = pairs(keys, args.batch_size, seed)
        where = ~is_held_out(len(words)) & (not args.plain_hashing)
        run, rows = learn(run, keys, where, stack, seed)
        names[rows] = words
        held_out.append([keys[x] for x in test_batch])
        num_tokens += len(words)
        if sys.stderr.isatty():
            print(f"{num_tokens:,} tokens", end="\r", file=sys.stderr, flush=True)

    params, _, vocab = run
    counts = f"{vocab.num_admitted:,} words admitted, {vocab.num_evicted:,} evicted"
    print(f"{num_tokens:,} tokens; {counts}")
    test_data = [tuple(jaxops.vocabulary_find(vocab, x) for x in batch) for batch in held_out]
    print(f"Held-out loss after:  {mean_loss(params, test_data):.3f}")
    is_named = names.astype(bool) if args.plain_hashing else np.asarray(vocab.occupied)
    return names[is_named].tolist(), np.asarray(params["word"])[is_named]
