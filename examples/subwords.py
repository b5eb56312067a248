"""fastText's view of a word: a bag of its character n-grams, each hashed to a row."""

import zlib
from collections.abc import Sequence

import numpy as np

NUM_BUCKETS = 2**19
BAG_LENGTH = 48
NO_ROW = np.iinfo(np.int32).max


def n_grams(word: str) -> list[str]:
    """Those of 3 to 6 characters, shortest first, with marks at both ends of the word."""
    marked = f"<{word}>"
    return [marked[i : i + n] for n in range(3, 7) for i in range(len(marked) - n + 1)]


def bags_of(words: Sequence[str], vocabulary: Sequence[str]) -> np.ndarray:
    """For each word, its own row if it has one, its n-grams' rows, and then `NO_ROW`.

    The table has a row for each word of the vocabulary, and then the buckets. A word of more than
    13 letters loses its longest n-grams.
    """
    position = {word: i for i, word in enumerate(vocabulary)}
    bags = np.full((len(words), BAG_LENGTH), NO_ROW, np.int32)
    for bag, word in zip(bags, words, strict=True):
        rows = [position[word]] if word in position else []
        rows += [len(vocabulary) + zlib.crc32(x.encode()) % NUM_BUCKETS for x in n_grams(word)]
        bag[: len(rows)] = rows[:BAG_LENGTH]
    return bags
