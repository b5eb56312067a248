"""Skip-gram with negative sampling: the model, and the pairs of words that it learns from."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from subwords import NO_ROW

WINDOW = 5
NEGATIVES_PER_PAIR = 5
SHARED_NEGATIVES = 64
MIN_TOKENS = 200
TOKENS_PER_STEP = 40
TABLES = ["word", "context"]

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]
Params = dict[str, jax.Array]


def look_up(table: jax.Array, words: np.ndarray) -> jax.Array:
    """A word is an id, or a bag of ids whose rows are averaged."""
    if words.ndim == 1:
        return table[words]
    sums = table.at[words].get(mode="fill", fill_value=0).sum(1)
    return sums / (words != NO_ROW).sum(1, keepdims=True)


def loss_fn(params: Params, batch: Batch) -> jax.Array:
    """Plain JAX, with nothing that knows about sparse gradients."""
    centers, contexts, noise = batch
    words = look_up(params["word"], centers)
    true_scores = jnp.sum(words * params["context"][contexts], axis=1)
    noise_scores = words @ params["context"][noise].T
    return (
        jax.nn.softplus(-true_scores).mean()
        + NEGATIVES_PER_PAIR * jax.nn.softplus(noise_scores).mean()
    )


def init_params(num_words: int, width: int, seed: int, num_buckets: int = 0) -> Params:
    shape = num_words + num_buckets, width
    word = jax.random.uniform(jax.random.key(seed), shape, minval=-0.5, maxval=0.5)
    return {"word": word / width, "context": jnp.zeros((num_words, width))}


def is_held_out(num_tokens: int) -> np.ndarray:
    """For each token. One passage in 20 is held out."""
    return np.arange(num_tokens) // min(200, num_tokens // 20) % 20 == 10


def hold_out(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Training and held-out tokens."""
    mask = is_held_out(len(tokens))
    return tokens[~mask], tokens[mask]


def batches(tokens: np.ndarray, counts: np.ndarray, size: int, seed: int) -> Iterator[Batch]:
    """Random (word, nearby word) pairs without end, with noise words that a batch shares."""
    rng = np.random.default_rng(seed)
    keep = np.sqrt(1e-4 * counts.sum() / counts)  # Thins out the most frequent words.
    noise = counts**0.75 / np.sum(counts**0.75)
    while True:
        text = tokens[rng.random(len(tokens)) < keep[tokens]]
        text = text if len(text) > 2 * WINDOW else tokens
        shape = (max(len(text) // size, 16), size)
        at = rng.integers(len(text), size=shape)
        distance = rng.integers(1, rng.integers(1, WINDOW + 1, shape) + 1)
        near = (at + distance * rng.choice([-1, 1], shape)) % len(text)
        negatives = rng.choice(len(counts), (shape[0], SHARED_NEGATIVES), p=noise)
        yield from zip(text[at], text[near], negatives.astype(np.int32), strict=True)


def mean_loss(params: Params, data: Sequence[Batch]) -> float:
    return float(np.mean([jax.jit(loss_fn)(params, batch) for batch in data]))
