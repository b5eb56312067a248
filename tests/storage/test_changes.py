"""Fingerprints of rows, and the changes between two trees."""

import hashlib
import pickle
import tracemalloc

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxops import RowSparse, apply_changes, changes_since, fingerprints, has_kernels
from jaxops.sharding.memory import address
from jaxops.storage import hashing, leaves
from tests.back_ends import as_for_a_gpu
from tests.helpers import (
    IS_ON_CPU,
    MB,
    ROOT,
    assert_identical,
    count_compiles,
    make_mesh,
    normal,
    spec,
    sweep,
    temporary_bytes,
)
from tests.scaling.test_checkpoints import through_orbax
from tests.vocabulary.model import mix

# The changes from `mixed(0)` to `mixed(1)`. Never write them again.
PINNED = ROOT / "tests/data/changes_format_1.msgpack"
DTYPES = ["float32", "bfloat16", "bool", "complex64", "int8", "float16", "float8_e4m3fn", "int4"]
WIDE_DTYPES = ["float64", "int64", "complex128"]


def any_bits(rng, dtype, *shape):
    """Among the floats are NaNs with payloads, subnormals and -0.0."""
    size = jnp.dtype(dtype).itemsize
    bytes_ = rng.choice(np.uint8([0, 0, 0, 1, 0x80, 0x81, 0x7F, 0xFF]), (*shape, size))
    return (bytes_ & {"bool": 1, "int4": 15}.get(dtype, 255)).view(dtype)[..., 0]


def edited(rng, old, share):
    new, ids = old.copy(), np.flatnonzero(rng.random(len(old)) < share)
    new[ids] = any_bits(rng, old.dtype.name, len(ids), *old.shape[1:])
    return new


def mixed(step):
    table = np.arange(24, dtype=np.float32).reshape(6, 4)
    table[2, 1] = step
    return {
        "table": jnp.asarray(table),
        "more": (jnp.asarray(table, jnp.bfloat16), None, np.array([2**40, 2**40 + step])),
        "rng": jax.random.wrap_key_data(np.uint32([[1, 2], [3, step]])),
        "scalars": [step, 0.1 * step, bool(step), np.float16(step), jnp.float32(step)],
        "same": (jnp.ones(3), np.ones((0, 2)), jnp.ones((2, 0))),
        "grows": jnp.ones((2 + step, 2)),
    }


def assert_same_tree(actual, expected):
    assert jax.tree.map(type, actual) == jax.tree.map(type, expected)
    assert_identical(*(x | {"rng": jax.random.key_data(x["rng"])} for x in (actual, expected)))


def check_round_trip(old, new, place):
    changes, marks = changes_since(place(new), fingerprints(place(old)))
    assert_identical(marks, fingerprints(new))
    for start in (place(old), old):
        assert_identical(apply_changes(start, changes), new)
    assert_identical(apply_changes(place(old.copy()), changes, donate=True), new)
    ids = [i for i in range(len(old)) if old[i : i + 1].tobytes() != new[i : i + 1].tobytes()]
    expected = {"ids": np.int32(ids), "rows": new[ids]} if len(ids) < len(old) else {"whole": new}
    assert_identical(changes.get("leaf_0"), expected if ids else None)


@pytest.mark.parametrize("dtype", sweep(DTYPES + WIDE_DTYPES, always=["bfloat16", "float64"]))
@given(st.integers(0, 2**32), st.sampled_from([(9,), (9, 3, 2)]), st.sampled_from([0, 0.4, 1]))
def test_changes_hold_just_the_changed_rows_and_restore_every_bit(dtype, seed, shape, share):
    rng = np.random.default_rng(seed)
    old = any_bits(rng, dtype, *shape)
    check_round_trip(
        old, edited(rng, old, share), np.array if dtype in WIDE_DTYPES else jnp.asarray
    )


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", WIDE_DTYPES)
def test_so_they_do_with_64_bits_on_a_device(dtype, x64):
    old = any_bits(rng := np.random.default_rng(0), dtype, 40, 3)
    check_round_trip(old, edited(rng, old, 0.5), jnp.asarray)


@pytest.mark.usefixtures("fast_machine_code")
@pytest.mark.parametrize("dtype", sweep(["bfloat16", "float32"], always=[]))
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("axes", [P("x", "y"), P(("x", "y")), P()], ids=str)
def test_so_they_do_on_a_mesh_and_keep_the_sharding(dtype, kind, axes):
    sharding = jax.NamedSharding(make_mesh((2, 2), ("x", "y"), (kind,) * 2), axes)
    old = any_bits(rng := np.random.default_rng(0), dtype, 40, 6)
    for new in (edited(rng, old, 0.5), any_bits(rng, dtype, 40, 6)):
        check_round_trip(old, new, lambda x: jax.device_put(x, sharding))
        with jax.set_mesh(sharding.mesh):
            tree, marks = (jax.device_put(new, sharding), 1), fingerprints((old, 0))
            changes, _ = changes_since(tree, jax.device_get(marks))
            actual = apply_changes((jax.device_put(old, sharding), 0), changes)
        assert_identical(actual, (new, 1))
        assert actual[0].sharding == sharding


def test_a_fingerprint_is_the_formula_on_every_back_end():
    words = np.random.default_rng(0).integers(2**32, size=(3, 5, 2), dtype=np.uint32)
    first, second = np.frombuffer(hashlib.sha256(b"float32[5, 2]").digest(), "<u4")[:2].tolist()
    expected = [
        [
            (first + sum(mix(x ^ i * 0x9E3779B9) for i, x in enumerate(row, 1))) % 2**32,
            (second + sum(mix(x + i * 0x85EBCA6B) for i, x in enumerate(row, 1))) % 2**32,
        ]
        for row in words.reshape(3, 10).tolist()
    ]
    x, any_length = words.view(np.float32), spec(*jax.export.symbolic_shape("n, 5, 2"))
    exported = jax.export.export(jax.jit(fingerprints))(any_length).call
    for function in (fingerprints, as_for_a_gpu(fingerprints), exported):
        assert function(x).tolist() == expected
    assert jax.vmap(fingerprints)(x[None]).tolist() == [expected]


def test_rows_that_weak_hashes_confuse_have_distinct_fingerprints():
    """Every flip of one or two bits, every swap of two values, and a value moved to another."""
    bits = np.eye(512, dtype=bool)
    flips = np.packbits((bits[:, None] ^ bits[None]).reshape(-1, 512), 1).view(np.uint32)
    row, moves = np.arange(16, dtype=np.uint32), np.eye(16, dtype=np.uint32)
    moves = (moves[:, None] - moves[None]).reshape(-1, 16)
    swaps = row - moves * (moves @ row)[:, None]
    rows = np.unique(
        np.vstack([flips, np.packbits(bits, 1).view("u4"), row + moves, swaps]), axis=0
    )
    marks = np.asarray(fingerprints(rows))
    assert len(np.unique(marks.view(np.uint64))) == len(rows) > 130_000
    assert all(len(rows) - len(np.unique(half)) < 12 for half in marks.T)  # Chance gives 2.


def as_msgpack(tree, target, folder):
    return flax.serialization.msgpack_restore(flax.serialization.msgpack_serialize(tree))


@pytest.mark.parametrize("round_trip", [through_orbax, as_msgpack])
def test_changes_of_any_pytree_open_with_no_target(round_trip, tmp_path):
    changes, marks = changes_since(mixed(1), fingerprints(mixed(0)))
    assert all(type(x) is np.ndarray and x.size for x in jax.tree.leaves(changes))
    old = mixed(0)
    assert_same_tree(apply_changes(old, round_trip(changes, None, tmp_path / "a")), mixed(1))
    assert_same_tree(old, mixed(0))
    nothing, _ = changes_since(mixed(1), pickle.loads(pickle.dumps(marks)))
    assert_same_tree(apply_changes(mixed(1), round_trip(nothing, None, tmp_path / "b")), mixed(1))


def test_changes_of_format_1_still_apply():
    stored = flax.serialization.msgpack_restore(PINNED.read_bytes())
    assert_same_tree(apply_changes(mixed(0), stored), mixed(1))


def through_changes(old, new):
    return apply_changes(old, changes_since(new, fingerprints(old))[0])


KINDS = [0, 2**40, 0.1, np.float32(0), np.ones(2), jnp.int32(3), jnp.zeros(4), jnp.zeros(4, int)]


@pytest.mark.parametrize("old", [*KINDS, jnp.zeros((4, 1)), jnp.zeros(5), jnp.zeros(0)], ids=repr)
def test_a_leaf_may_become_one_of_another_kind_dtype_or_shape(old):
    for new in KINDS:
        assert_identical(through_changes(old, new), new)


def test_changes_apply_to_a_counter_that_orbax_restored_as_a_python_number(tmp_path):
    old, new = ({"step": jnp.int32(x), "best": jnp.float32(x / 10)} for x in (1, 2))
    restored = through_orbax(old, {"step": 0, "best": 0.0}, tmp_path)
    assert type(restored["step"]) is int
    assert_identical(apply_changes(restored, changes_since(new, fingerprints(old))[0]), new)


def test_a_sparse_gradient_and_an_array_in_host_memory():
    def tree(last):
        on_host = jax.device_put(jnp.array([1, last]), jax.memory.Space.Host)
        return RowSparse([1, last], jnp.ones(2), (5,)), on_host

    rows, array = through_changes(tree(2), tree(3))
    assert (rows.to_dense().tolist(), array.tolist()) == ([0, 1, 0, 1, 0], [1, 3])
    assert array.sharding == tree(3)[1].sharding


def test_a_missing_repeated_misordered_or_damaged_delta_never_loads():
    trees = [{"a": np.arange(4) * (np.arange(4) <= i), "b": np.zeros(3)} for i in range(3)]
    first, second = (changes_since(trees[i + 1], fingerprints(trees[i]))[0] for i in range(2))
    other_leaf, other_name = trees[0] | {"b": np.float64([0, 0, -0.0])}, {"c": trees[0]}
    for tree, changes in [
        (trees[0], second),
        (trees[1], first),
        (trees[2], first),
        (other_leaf, first),
        (other_name, first),
    ]:
        with pytest.raises(ValueError, match="taken from another tree"):
            apply_changes(tree, changes)
    for entry in ({}, first["leaf_0"] | {"rows": np.array([7])}, second["leaf_0"]):
        with pytest.raises(ValueError, match="damaged"):
            apply_changes(trees[0], first | {"leaf_0": entry})


@pytest.mark.parametrize("place", [np.array, jnp.array])
def test_a_donated_tree_is_overwritten_unless_the_changes_are_refused(place):
    old, new = np.zeros((9, 2), "f4"), np.eye(9, 2, dtype="f4")
    changes, _ = changes_since([new, new], fingerprints([old, old]))
    tree = [place(old), place(old)]
    with pytest.raises(ValueError, match="damaged"):
        apply_changes(tree, changes | {"leaf_1": {}}, donate=True)
    assert_identical(tree, [old, old])
    addresses = [x.ctypes.data if place is np.array else address(x) for x in tree]
    result = apply_changes(tree, changes, donate=True)
    assert [x.ctypes.data if place is np.array else address(x) for x in result] == addresses
    assert_identical(result, [new, new])


@pytest.mark.parametrize("place", [np.array, jnp.array])
def test_a_donated_array_that_is_in_the_tree_twice_changes_only_where_it_should(place):
    old, new = np.zeros((9, 2), "f4"), np.eye(9, 2, dtype="f4")
    changes, _ = changes_since([new, old, -new], fingerprints([old] * 3))
    assert_identical(apply_changes([place(old)] * 3, changes, donate=True), [new, old, -new])


@pytest.mark.memory
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_overwriting_needs_no_second_table(dtype):
    if dtype == "bfloat16" and IS_ON_CPU and not has_kernels():
        pytest.skip("without its kernel, a CPU has to copy 16-bit floats to keep their bits")
    args = jnp.zeros((2**16, 64), dtype), np.zeros(8, "i4"), np.zeros((8, 64), dtype)
    writer = leaves._writer(*args)
    assert temporary_bytes(lambda *x: leaves._overwritten(*x, writer), *args, donate=0) < MB


def test_changes_share_no_memory_with_the_tree():
    old, new = [np.zeros(64, "f4"), jnp.zeros(64)], [np.ones(64, "f4"), jnp.ones(64)]
    changes, _ = changes_since(new, fingerprints(old))
    new[0][:] = 2
    jax.jit(lambda x: x + 1, donate_argnums=0)(new[1])
    restored = apply_changes(old, changes)
    for leaf in jax.tree.leaves(changes):
        leaf[:] = 0
    assert_identical(restored, [np.ones(64, "f4")] * 2)


@pytest.mark.memory
@pytest.mark.usefixtures("fast_machine_code")
def test_finding_changes_takes_their_memory_and_compiles_once():
    for table in (spec(2**20, 64), spec(2**20, 4, 16, dtype="bfloat16")):
        assert temporary_bytes(fingerprints, table) <= 8.1 * MB
        assert (
            temporary_bytes(lambda *x: leaves._read_bits(*x, 1), table, spec(8192, dtype="int32"))
            < 4 * MB
        )
    old = normal(0, 2**17, 64)
    marks, tables = fingerprints(old), [old.at[::step].add(1) for step in (1000, 12)]
    changes_since(tables[0], marks)
    tracemalloc.start()
    with count_compiles() as compiles:
        changes, _ = changes_since(tables[1], marks)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert compiles == []
    assert peak < 1.1 * changes["leaf_0"]["rows"].nbytes + MB
    assert_identical([apply_changes(x, changes) for x in (old, np.array(old))], [tables[1]] * 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fingerprints({"name": "a"}), TypeError, r"tree\['name'\] must be a numeric"),
        (lambda x: fingerprints(2**70), TypeError, "must be a numeric"),
        (lambda x: changes_since({"b": x}, fingerprints({"a": x})), ValueError, "structure"),
        (lambda x: changes_since(x, x), ValueError, "not from fingerprints"),
        (lambda x: changes_since(x[:0], fingerprints(x)), ValueError, "has become empty"),
        (lambda x: jax.jit(changes_since)(x, fingerprints(x)), TypeError, "outside jit"),
        (lambda x: apply_changes(x, changes_since(x, fingerprints(x))), TypeError, "first result"),
    ],
)
def test_bad_input_gets_a_clear_error(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones(3, np.float32))


STACKS = {
    "tables": ((3, 700, 4), 2),
    "stamps": ((3, 2000), 2),
    "three axes": ((2, 2, 600, 4), 3),
    "wide rows": ((200, 1100), 1),
}


@pytest.mark.parametrize("dtype", sweep(["float32", "complex64", "int64"], always=["float32"]))
@pytest.mark.parametrize("name", STACKS)
def test_a_delta_of_a_stack_holds_just_the_changed_rows_of_its_tables(name, dtype):
    (shape, row_axes), rng = STACKS[name], np.random.default_rng(0)
    old = rng.integers(99, size=shape).astype(dtype)
    new, ids = old.copy(), np.sort(rng.choice(np.prod(shape[:row_axes]), 9, replace=False))
    new[np.unravel_index(ids, shape[:row_axes])] += 1
    for place in (np.asarray, jnp.asarray)[: 1 + (dtype != "int64")]:
        changes, _ = changes_since(place(new), fingerprints(place(old)))
        assert changes["leaf_0"]["ids"].tolist() == ids.tolist()
        assert_identical(apply_changes(place(old), changes), new)


def test_a_stack_has_the_digest_that_its_whole_rows_gave_so_older_deltas_apply(monkeypatch):
    old = normal(0, 3, 700, 4)
    new = old.at[1, 5].set(0)
    with monkeypatch.context() as older:
        older.setattr(hashing, "_LONGEST_ROW", 10**9)
        changes, marks = changes_since(new, fingerprints(old))
    assert (marks.shape, changes["leaf_0"]["rows"].shape) == ((3, 2), (1, 700, 4))
    assert_identical(apply_changes(old, changes), new)


@pytest.mark.parametrize("shape", [(3, 2, 600), (3, 700, 4)])
def test_a_stack_whose_bits_stay_may_change_its_dtype(shape):
    old, new = jnp.zeros(shape), jnp.zeros(shape, jnp.int32)
    assert_identical(apply_changes(old, changes_since(new, fingerprints(old))[0]), new)


@pytest.mark.sweep
def test_a_delta_of_a_stack_on_a_mesh_keeps_the_sharding():
    old = normal(0, 3, 700, 4)
    with jax.set_mesh(make_mesh((4,), ("x",), (AxisType.Explicit,))):
        old, new = jax.device_put((old, np.where(old > 3, 0, old)), P(None, "x"))
        changes, _ = changes_since(new, fingerprints(old))
        result = apply_changes(old, changes)
    assert (result.sharding, changes["leaf_0"]["rows"].shape[1:]) == (old.sharding, (4,))
    assert_identical(result, new)


@pytest.mark.parametrize(
    "damage",
    [
        {"rows": None},
        {"ids": np.int32([0, 1])},
        {"ids": np.int32([0, 1, 9])},
        {"rows": np.ones((3, 2))},
    ],
)
def test_an_entry_that_is_cut_short_is_called_damaged(damage):
    changes, _ = changes_since(jnp.ones(9).at[:3].set(2), fingerprints(jnp.ones(9)))
    entry = {name: x for name, x in (changes["leaf_0"] | damage).items() if x is not None}
    with pytest.raises(ValueError, match="are damaged, as their entry for tree"):
        apply_changes(jnp.ones(9), changes | {"leaf_0": entry})
