import io
import uuid

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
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
    if isinstance(x, int) and -(2**63) <= x < 2**64:
        return x % 2**64
    if isinstance(x, int):
        return mix(key_of(x.to_bytes(x.bit_length() // 8 + 1, "little", signed=True)))
    data, golden = x.encode() if isinstance(x, str) else x, 0x9E3779B97F4A7C15
    words = (int.from_bytes(data[i : i + 8], "little") for i in range(0, len(data), 8))
    total = sum(mix(word ^ mix(golden * i)) for i, word in enumerate(words, 1))
    return mix(golden * (len(data) + 1) + total)


KINDS = [st.integers(-(2**65), 2**65), st.text(), st.text("a\0é", max_size=20), st.binary()]
MIXED = st.one_of(KINDS).filter(lambda x: not (type(x) is str and x.strip().lstrip("+-").isdigit()))


@pytest.mark.parametrize("kind", [*KINDS, MIXED], ids=range(5))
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


def test_integers_of_over_64_bits_are_hashed_whole_and_alike_in_every_release():
    from_one_host = [uuid.UUID(f"{i:08x}-1111-11ee-8c90-0a0b0c0d0e0f").int for i in range(100)]
    ids = [*from_one_host, 0, 2**64, -(2**64), 2**63 - 1, -(2**63) - 1, bytes(8) + b"\1"]
    assert len(set(values(as_keys(ids)))) == len(ids)
    assert values(as_keys([2**64, -(2**63) - 1])) == [0x6CD8CB9D1183BAB9, 0xA5C58D8BB61E7FD3]


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", ">i4", "u4", "i8", "u8", ">u8"])
def test_an_integer_maps_by_its_value_whatever_its_dtype(dtype):
    ids = [np.iinfo(dtype).min, 0, 7, np.iinfo(dtype).max]
    array = np.array(ids, dtype)
    for given_ids in (array, list(array), array.astype(object), pd.Series(ids)):
        assert values(as_keys(given_ids)) == list(map(key_of, ids))


WORDS, NUMBERS = ["user-7", "", "naïve", "user-7"], [2**62 + 1, -1, 0, 2**62 + 1]
NULS = ["a\0", "a", "\0"]
BINARY = [bytes(16), b"ab" + bytes(14), b"0123456789abcdef"]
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
    "NumPy's strings with NULs": (NULS, lambda x: list(map(np.str_, x))),
    "NumPy's bytes with NULs": (BINARY, lambda x: list(map(np.bytes_, x))),
    "void": (BINARY, lambda x: np.array(x, "V16")),
    "void scalars": (BINARY, lambda x: list(np.array(x, "V16"))),
    "UUIDs": (BINARY, lambda x: [uuid.UUID(bytes=y) for y in x]),
    "Arrow UUIDs": (BINARY, lambda x: pa.array(x, pa.uuid())),
    "Arrow string scalars": (NULS, lambda x: list(pa.array(x))),
    "Arrow integer scalars": (NUMBERS, lambda x: list(pa.array(x))),
    "pandas on Arrow": (NUMBERS, lambda x: pd.Series(x, dtype="int64[pyarrow]")),
    "polars strings": (NULS, pl.Series),
    "polars categories": (NULS, lambda x: pl.Series(x, dtype=pl.Categorical)),
    "polars binary": (BINARY, pl.Series),
    "polars integers": (NUMBERS, pl.Series),
    "polars Int128": ([2**100, 2**100 + 2**64, 7], lambda x: pl.Series(x, dtype=pl.Int128)),
    "nothing masked": (NUMBERS, np.ma.array),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_every_kind_of_column_gives_the_same_keys(name):
    ids, make = COLUMNS[name]
    assert values(as_keys(make(ids))) == list(map(key_of, ids))


@pytest.mark.parametrize("scalar", [np.str_, pa.scalar, lambda x: np.bytes_(x.encode())])
def test_a_librarys_scalar_is_one_id_with_all_its_bytes(scalar):
    assert as_keys(scalar("abc\0")).tolist() == as_keys("abc\0").tolist()


@pytest.mark.parametrize("second", [NULS, np.array([2**64 - 2, 2**63 + 1, 0], "u8")], ids=range(2))
@pytest.mark.parametrize("table", [pa.table, pa.record_batch, pd.DataFrame, pl.DataFrame])
def test_each_column_of_a_table_keeps_its_own_type(table, second):
    columns = {"items": np.array(NUMBERS[:3]), "columns": second}
    expected = [values(as_keys(x)) for x in columns.values()]
    assert values(as_keys(table(columns)).swapaxes(0, 1)) == expected
    assert values(as_keys([table(columns)[name] for name in columns])) == expected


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


WITH_NULL = pa.table({"user": pa.array(["ann", "bob", None]).dictionary_encode()})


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
        (pa.chunked_array([pa.array([5, None]).dictionary_encode()]), r"x\[1\] is None"),
        (WITH_NULL, r"x\[2\]\[0\] is None"),
        ([WITH_NULL["user"]], r"x\[0\]\[2\] is None"),
        (pd.DataFrame({"a": [1, None]}), r"x\[1\]\[0\] is nan"),
        (pl.Series([1, None]), r"x\[1\] is None"),
        (pl.DataFrame({"a": ["a", None]}), r"x\[1\]\[0\] is None"),
        ([np.ma.array([1, 2], mask=[0, 1])], r"x\[0\]\[1\] is None"),
        ([1, np.ma.masked], r"x\[1\] is None"),
        ([1, pa.scalar(None, pa.int64())], r"x\[1\] is None"),
        ([np.array(["2026-01-01"], "M8[ns]")], r"x\[0\]\[0\] is .*2026"),
        (np.zeros(1, "i4,i4"), r"x\[0\] is .*void"),
        ([[1, 2], bytearray(b"ab")], r"x\[0\] is \[1, 2\]"),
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


@pytest.mark.parametrize("ids", [[7, "7"], [["a", " -07"], [np.int64(3), "b"]], [7] * 9000 + ["8"]])
def test_integers_beside_strings_that_spell_integers_are_refused(ids):
    with pytest.raises(TypeError, match=r"is the integer \d, but x\[.* is the string.*dtype=str"):
        as_keys(ids)


def test_a_csv_column_that_pandas_read_in_two_ways_is_refused_and_the_remedy_works():
    text = "u,r\n" + "".join(f"{i % 100},1\n" for i in range(300_000)) + "guest,1\n"
    with pytest.warns(pd.errors.DtypeWarning):
        column = pd.read_csv(io.StringIO(text))["u"]
    with pytest.raises(TypeError, match="read_csv"):
        as_keys(column)
    keys = as_keys(pd.read_csv(io.StringIO(text), dtype=str)["u"])
    assert len(np.unique(keys.view(np.uint64))) == 101


def test_other_strings_and_other_columns_may_stand_beside_integers():
    assert values(as_keys([7, "guest", "7a"])) == [7, key_of("guest"), key_of("7a")]
    assert values(as_keys(pd.DataFrame({"user": [7], "item": ["7"]}))) == [[7, key_of("7")]]
