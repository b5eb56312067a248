"""Turning text files, or the standard library's documentation, into word ids."""

import ast
import collections
import gzip
import pathlib
import re
import sysconfig
import unicodedata
import warnings
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

_NOT_DOCUMENTATION = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings"}


class CorpusError(Exception):
    """A problem with the user's text, worded for one line."""


def read_text(path: pathlib.Path, encoding: str | None = None) -> str:
    """The text of a file, which is gzipped if its name ends in .gz or, as a dictionary's, .dz."""
    opener = gzip.open if path.suffix.lower() in (".gz", ".dz") else open
    try:
        with opener(path, "rt", encoding=encoding or "utf-8-sig") as file:
            text = file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise CorpusError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    except (LookupError, UnicodeError) as error:
        raise CorpusError(f"{path}: {error}; name the file's encoding with --encoding") from None
    if "\0" in text.rstrip("\0"):
        raise CorpusError(f"{path}: holds NULs, so it is not text, or needs another --encoding")
    if not text.strip():
        raise CorpusError(f"{path}: the file is empty")
    return text


def standard_library_texts() -> Iterator[str]:
    """The language reference that `help()` shows, then the docstrings of each module."""
    from pydoc_data.topics import topics

    yield from (topics[name] for name in sorted(topics))
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    documented = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
    for path in sorted(root.rglob("*.py")):
        if _NOT_DOCUMENTATION.isdisjoint(path.relative_to(root).parts):
            try:
                with warnings.catch_warnings(action="ignore"):
                    nodes = ast.walk(ast.parse(path.read_bytes()))
            except (OSError, SyntaxError):
                continue
            yield "\n".join(ast.get_docstring(n) or "" for n in nodes if isinstance(n, documented))


def split_words(text: str) -> list[str]:
    """Runs of letters with their accents, in lower case."""
    text = unicodedata.normalize("NFC", text.lower()).replace("\xad", "")
    letters = "".join(c for c in sorted(set(text)) if unicodedata.category(c)[0] in "LM")
    return re.findall(f"[{letters}]+", text) if letters else []


def index_words(texts: Iterable[str], min_count: int) -> tuple[list[str], np.ndarray]:
    """The vocabulary, most frequent first, and the texts as ids. Rarer words are left out."""
    words = [word for text in texts for word in split_words(text)]
    counts = collections.Counter(words)
    vocabulary = [word for word, count in counts.most_common() if count >= min_count]
    position = {word: i for i, word in enumerate(vocabulary)}
    return vocabulary, np.array([position[w] for w in words if w in position], np.int32)
