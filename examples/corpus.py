"""Turning text files, or the standard library's documentation, into word ids."""

import ast
import codecs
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

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_NOT_DOCUMENTATION = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings"}


class CorpusError(Exception):
    """A problem with the user's text, worded for one line."""


def _as_latin_1(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    # Windows puts letters such as "œ" where Latin-1 has control codes.
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "replace"), error.start + 1


codecs.register_error("as_latin_1", _as_latin_1)


def read_text(path: pathlib.Path) -> str:
    """The text of a file, gzipped or not. Bytes that are not UTF-8 are taken for Latin-1."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        encoding = next((name for name, marks in _MARKS.items() if data.startswith(marks)), None)
        text = data.decode(encoding) if encoding else data.decode("utf-8-sig", "as_latin_1")
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise CorpusError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if "\0" in text.rstrip("\0"):
        raise CorpusError(f"{path}: not text, or UTF-16 without a byte order mark; save as UTF-8")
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
