"""Trains word vectors by skip-gram with negative sampling, at the cost of the rows touched.

With no files, it reads the documentation and docstrings of Python's standard library.
"""

import argparse
import itertools
import os
import pathlib
import sys
import time
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np
import one_pass
import optax
from corpus import CorpusError, index_words, read_text, split_words, standard_library_texts
from dense import DenseTrainer
from skip_gram import (
    MIN_TOKENS,
    TABLES,
    TOKENS_PER_STEP,
    Batch,
    Params,
    batches,
    hold_out,
    init_params,
    look_up,
    loss_fn,
    mean_loss,
)
from subwords import NUM_BUCKETS, bags_of

import jaxops

QUERIES = ["file", "integer", "socket", "exception", "king", "water", "red", "three"]
MISSPELT = ["exeption", "dictionery", "asynchronus"]


def show_progress(done: int, total: int, loss: float) -> None:
    bar = "#" * (30 * done // total)
    end = "\r" if sys.stderr.isatty() and done < total else "\n"
    print(
        f"[{bar:<30}] {done}/{total} steps, loss {loss:.3f}", end=end, file=sys.stderr, flush=True
    )


def steps_per_second(
    trainer: jaxops.Trainer | DenseTrainer, params: Params, data: Sequence[Batch], seconds: float
) -> float:
    run, _ = jax.block_until_ready(trainer.step(trainer.init(params), data[0]))
    start, done = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        run, _ = jax.block_until_ready(trainer.step(run, data[done % len(data)]))
        done += 1
    return done / elapsed


def neighbours(vectors: np.ndarray, vocabulary: list[str], word: str, count: int = 6) -> list[str]:
    return [
        x
        for x in nearest(vectors, vocabulary, vectors[vocabulary.index(word)], count + 1)
        if x != word
    ][:count]


def nearest(
    vectors: np.ndarray, vocabulary: list[str], to: np.ndarray, count: int = 6
) -> list[str]:
    similarity = vectors @ to / np.linalg.norm(vectors, axis=1)
    return [vocabulary[i] for i in np.argsort(-similarity)[:count]]


def show_neighbours(
    words: list[str],
    vectors: np.ndarray,
    vocabulary: list[str],
    vector_of: Callable[[str], np.ndarray] | None,
) -> None:
    for word in split_words(" ".join(words)):
        if word in vocabulary:
            print(f"  {word}: {', '.join(neighbours(vectors, vocabulary, word))}")
        elif vector_of:
            near = nearest(vectors, vocabulary, vector_of(word))
            print(f"  {word} (not in the text): {', '.join(near)}")
        else:
            print(f"  {word}: (not in the text)")


def save_vectors(path: pathlib.Path, vocabulary: list[str], vectors: np.ndarray) -> None:
    """Writes word2vec's text format: the two sizes, then a word and its numbers on each line."""
    with path.open("w", encoding="utf-8", newline="\n") as file:
        print(*vectors.shape, file=file)
        for word, vector in zip(vocabulary, vectors, strict=True):
            print(word, *vector, file=file)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=pathlib.Path, help="text files, which may be gzipped (.gz)")
    add("--encoding", help="of the files, such as cp1251, if it is not UTF-8")
    add("--subwords", action="store_true", help="make each word of its character n-grams too")
    add("--one-pass", action="store_true", help="give words their rows as the text streams past")
    add("--rows", type=int, help=f"with --one-pass, in each table (default: {one_pass.ROWS})")
    add("--plain-hashing", action="store_true", help="with --one-pass, let words collide instead")
    add("--steps", type=int, help="default: one for every 40 tokens, and at least 1,000")
    add("--batch-size", type=int, default=512, help="word pairs in a step (default: %(default)s)")
    add("--width", type=int, default=100, help="numbers in a vector (default: %(default)s)")
    add("--learning-rate", type=float, help="default: 0.01, falling to 0; with --one-pass, 0.1")
    add("--min-count", type=int, default=2, help="drop rarer words (default: %(default)s)")
    add("--seed", type=int, default=0)
    add("--words", nargs="+", help="words to show the neighbours of")
    add("--save", type=pathlib.Path, help="write the vectors here, in word2vec's text format")
    add(
        "--time",
        type=float,
        default=2,
        help="seconds to time each optimizer; 0 or --one-pass skips",
    )
    args = parser.parse_args(argv)
    for name in ("steps", "batch_size", "width", "learning_rate", "min_count"):
        if getattr(args, name) is not None and not 0 < getattr(args, name) < np.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if args.one_pass and (args.subwords or args.steps):
        parser.error("--one-pass takes neither --subwords nor --steps")
    if not args.one_pass and (args.rows is not None or args.plain_hashing):
        parser.error("--rows and --plain-hashing need --one-pass")
    if args.rows is not None and not one_pass.NUM_SHARED < args.rows <= 2**30:
        parser.error(f"--rows must be over {one_pass.NUM_SHARED}, and at most 2^30")
    if args.seed < 0:
        parser.error("--seed must not be negative")
    args.learning_rate = args.learning_rate or (0.1 if args.one_pass else 0.01)
    return args


def check_destination(path: pathlib.Path, inputs: Sequence[pathlib.Path]) -> None:
    """Fails before training rather than after it."""
    if path.is_dir() or not path.parent.is_dir():
        raise CorpusError(f"{path}: not a file name in an existing folder")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise CorpusError(f"{path}: no permission to write")
    if path.resolve() in [file.resolve() for file in inputs]:
        raise CorpusError(f"{path}: saving would overwrite an input file")


def train_and_report(args: argparse.Namespace) -> None:
    if args.save:
        check_destination(args.save, args.files)
    texts = (
        (read_text(x, args.encoding) for x in args.files)
        if args.files
        else standard_library_texts()
    )
    if args.one_pass:
        vocabulary, vectors = one_pass.train(texts, args)
        report(args, vocabulary, vectors, [word for word in QUERIES if word in vocabulary])
    else:
        train_on_counted_words(texts, args)


def report(
    args: argparse.Namespace,
    vocabulary: list[str],
    vectors: np.ndarray,
    common: list[str],
    vector_of: Callable[[str], np.ndarray] | None = None,
) -> None:
    if args.save:
        save_vectors(args.save, vocabulary, vectors)
        print(f"Saved the vectors to {args.save}")
    words = args.words or (common or vocabulary[:4]) + (MISSPELT if args.subwords else [])
    show_neighbours(words, vectors, vocabulary, vector_of)


def train_on_counted_words(texts: Iterable[str], args: argparse.Namespace) -> None:
    vocabulary, tokens = index_words(texts, args.min_count)
    if len(tokens) < MIN_TOKENS or len(vocabulary) < 2:
        raise CorpusError(
            f"too little text: {len(tokens)} tokens of {len(vocabulary)} words that occur at least "
            f"{args.min_count} times; {MIN_TOKENS} tokens of 2 words are needed"
        )
    print(f"{len(tokens):,} tokens, {len(vocabulary):,} words")
    counts = np.bincount(tokens)
    pairs = [batches(t, counts, args.batch_size, args.seed) for t in hold_out(tokens)]
    bags = (
        bags_of(vocabulary, vocabulary) if args.subwords else np.arange(len(vocabulary), dtype="i4")
    )
    train, held_out = (((bags[x[0]], *x[1:]) for x in data) for data in pairs)
    test_data = list(itertools.islice(held_out, 100))

    steps = args.steps or max(len(tokens) // TOKENS_PER_STEP, 1000)
    optimizer = optax.adamw(optax.linear_schedule(args.learning_rate, 0, steps), weight_decay=0.1)
    trainer = jaxops.Trainer(loss_fn, optimizer, tables=TABLES)
    params = init_params(len(vocabulary), args.width, args.seed, NUM_BUCKETS * args.subwords)
    print(f"Held-out loss before: {mean_loss(params, test_data):.3f}", flush=True)
    every = max(steps // (100 if sys.stderr.isatty() else 10), 1)
    run = trainer.init(params)
    for done, batch in enumerate(itertools.islice(train, steps), 1):
        run, loss = trainer.step(run, batch)
        if (steps - done) % every == 0:
            show_progress(done, steps, float(loss))
    params = trainer.params(run)
    del run  # The timing below needs the memory.
    print(f"Held-out loss after:  {mean_loss(params, test_data):.3f}")

    def vector_of(word: str) -> np.ndarray:
        return np.asarray(look_up(params["word"], bags_of([word], vocabulary))[0])

    parts = np.array_split(bags, len(bags) // 4096 + 1)
    vectors = np.concatenate([jax.jit(look_up)(params["word"], part) for part in parts])
    common = [
        word for word in QUERIES if word in vocabulary and counts[vocabulary.index(word)] > 50
    ]
    report(args, vocabulary, vectors, common, vector_of if args.subwords else None)

    if args.time > 0:
        data = list(itertools.islice(train, 1000))
        ours, dense = (
            steps_per_second(x, params, data, args.time)
            for x in (trainer, DenseTrainer(loss_fn, optimizer))
        )
        print(
            f"Steps per second: jaxops {ours:,.0f}, jax.grad with optax.adamw {dense:,.0f} "
            f"({ours / dense:.1f}x)"
        )


def main(argv: Sequence[str] | None = None) -> None:
    try:
        train_and_report(parse_arguments(argv))
    except (CorpusError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
