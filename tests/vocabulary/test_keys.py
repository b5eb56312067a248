import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops import as_keys


def values(keys):
    assert keys.dtype == np.uint32
    return (keys[..., 0].astype(object) + keys[..., 1].astype(object) * 2**32).tolist()


def mix(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def key_of(x):
    if isinstance(x, int):
        return x % 2**64
    data, golden = x.encode() if isinstance(x, str) else x, 0x9E3779B97F4A7C15
    words = (int.from_bytes(data[i : i + 8], "little") for i in range(0, len(data), 8))
    total = sum(mix(word ^ mix(golden * i)) for i, word in enumerate(words, 1))
    return mix(golden * (len(data) + 1) + total)


KINDS = [st.integers(-(2**65), 2**65), st.text(), st.text("a\0é", max_size=20), st.binary()]


@pytest.mark.parametrize("kind", [*KINDS, st.one_of(KINDS)], ids=range(5))
@given(data=st.data())
def test_a_key_follows_the_formula_whatever_stands_beside_it(kind, data):
    ids = data.draw(st.lists(kind))
    assert values(as_keys(ids)) == list(map(key_of, ids))


def test_the_hash_of_bytes_never_changes():
    ids = ["", "a", "user-7", "exactly8", "café, and a longer text", b"\xff\0", "\udc80"]
    assert values(as_keys(ids)) == [
        0xE220A8397B1DCDAF,
        0x892B436F1F84840B,
        0x85EB0DC7F6DD1385,
        0xB985408F494DAA8C,
        0x74A06F33FF79F690,
        0xB7B97B0C5373AFC9,
        0x78637F9ACBB4B441,
    ]


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", ">i4", "u4", "i8", "u8", ">u8"])
def test_an_integer_maps_by_its_value_whatever_its_dtype(dtype):
    ids = [np.iinfo(dtype).min, 0, 7, np.iinfo(dtype).max]
    array = np.array(ids, dtype)
    for given_ids in (array, list(array), array.astype(object), pd.Series(ids)):
        assert values(as_keys(given_ids)) == list(map(key_of, ids))


WORDS, NUMBERS = ["user-7", "", "naïve", "user-7"], [2**62 + 1, -1, 0, 2**62 + 1]
COLUMNS = {
    "unicode": (WORDS, np.array),
    "bytes": (WORDS, lambda x: np.char.encode(x, "utf-8")),
    "StringDType": (WORDS, lambda x: np.array(x, np.dtypes.StringDType())),
    "NumPy's scalars": (WORDS, lambda x: list(np.array(x))),
    "tuple": (WORDS, tuple),
    "pandas": (WORDS, pd.Series),
    "pandas index": (WORDS, pd.Index),
    "pandas strings": (WORDS, lambda x: pd.array(x, "string[pyarrow]")),
    "categories": (WORDS, lambda x: pd.Series(x, dtype="category")),
    "nullable": (NUMBERS, lambda x: pd.Series(x, dtype="Int64")),
    "Arrow strings": (WORDS, pa.array),
    "Arrow binary": (WORDS, lambda x: pa.array(x).cast(pa.binary())),
    "Arrow dictionary": (WORDS, lambda x: pa.array(x).dictionary_encode()),
    "Arrow chunks": (NUMBERS, lambda x: pa.chunked_array([x[:1], x[1:]])),
    "JAX": ([3, -1], jnp.array),
    "range": ([0, 1, 2], lambda x: range(3)),
    "mixed signs": ([2**63, -1], list),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_every_kind_of_column_gives_the_same_keys(name):
    ids, make = COLUMNS[name]
    assert values(as_keys(make(ids))) == list(map(key_of, ids))


def test_the_shape_is_kept():
    assert as_keys("a").shape == as_keys(b"abc").shape == as_keys(np.int8(5)).shape == (2,)
    assert as_keys([]).shape == as_keys(np.array([], str)).shape == (0, 2)
    for ids in (np.arange(6).reshape(2, 3).T, np.array([["a", "b", "c"], ["d", "e", "f"]]).T):
        assert values(as_keys(ids)) == [list(map(key_of, row)) for row in ids.tolist()]
        assert values(as_keys(ids.tolist())) == values(as_keys(ids))


def test_many_similar_strings_get_distinct_keys():
    ids = [f"{i % 500:08}{i // 500:08}" for i in range(250_000)] + ["\0" * i for i in range(40)]
    keys = values(as_keys(ids))
    assert len(set(keys)) == len(ids)
    assert keys[::997] == list(map(key_of, ids[::997]))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 2.0], r"x\[1\] is 2.0"),
        ([["a", "b"], [None, "c"]], r"x\[1\]\[0\] is None"),
        (["a"] * 20_000 + [float("nan")], r"x\[20000\] is nan"),
        (np.array([1.0, 2.0]), r"x\[0\] is .*1.0"),
        ([1, True], r"x\[1\] is True"),
        (np.array([True]), r"x\[0\] is .*True"),
        (np.array(["2026-01-01"], "M8[ns]"), r"x\[0\] is .*2026"),
        (np.ma.array([1, 2, 3], mask=[0, 0, 1]), r"x\[2\] is None"),
        (np.array(["a", None], np.dtypes.StringDType(na_object=None)), r"x\[1\] is None"),
        (pd.Series([1, 2, None], dtype="Int64"), r"x\[2\] is .*(nan|NA)"),
        (pd.Series(["a", None], dtype="string"), r"x\[1\] is <NA>"),
        (pd.Series(["a", None], dtype="category"), r"x\[1\] is nan"),
        (pa.array([1, None]), r"x\[1\] is None"),
        (pa.array(["a", None]), r"x\[1\] is None"),
        (pa.chunked_array([pa.array(["a", None]).dictionary_encode()]), r"x\[1\] is None"),
        ([[1, 2], [3]], r"x\[0\] is \[1, 2\].*rectangular"),
        ([bytearray(b"ab"), bytearray(b"cd")], r"convert each with bytes\(\)"),
        ({"a"}, "x is {'a'}"),
        (None, "x is None"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_is_no_id_is_refused_by_its_position(ids, message):
    with pytest.raises(TypeError, match=message):
        as_keys(ids)


def test_it_says_that_it_cannot_be_traced():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(as_keys)(np.arange(3))
