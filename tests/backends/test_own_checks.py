"""Called directly with arrays that do not fit together, a kernel raises and touches nothing."""

import itertools

import jax
import numpy as np
import pytest

from jaxops.backends.cpu import library
from jaxops.backends.cpu.encode import encode
from jaxops.engine.vector_program import Extent, Instruction, Op, VectorProgram
from tests.back_ends import needs_kernels
from tests.reference import PAD

pytestmark = needs_kernels


def floats(*shape):
    return np.ones(shape, np.float32)


def ints(*values):
    return np.array(values, np.int32)


IDS, ONE, EMPTY, HELD = ints(2, 0, PAD), np.int32(1), ints(*[PAD] * 16), ints(*[PAD] * 4)
TABLE, ROWS = floats(5, 4), floats(3, 4)
BATCH = [IDS, IDS, floats(3), floats(2, 4)]
ADD_TO_TABLE = VectorProgram((Extent.FULL,) * 2, 1, (Instruction(Op.ADD, (0, 1)),), ((0, 2),), None)
CODE = encode(ADD_TO_TABLE._replace(update=(2, ROWS.dtype)), width=4)
KEYS, TAGS = np.ones((3, 2), np.uint32), np.zeros((1, 64), np.uint8)
OWN = [np.zeros((64, 2), np.uint32), TAGS, TAGS.astype(np.uint32)]
WAITING = [*OWN, TAGS.astype(np.int32)]
# A valid call of each kernel: its arguments, results, settings and aliases.
CALLS = {
    "add": ([TABLE, *BATCH], [TABLE], [0], {0: 0}),
    "admit": (
        [KEYS, IDS < PAD, np.uint32(1), *OWN, np.int32(60), *WAITING, ONE],
        [IDS, IDS, IDS, *OWN, *WAITING],
        [],
        {3: 3, 4: 4, 5: 5, 7: 6, 8: 7, 9: 8, 10: 9},
    ),
    "cut": ([TABLE], [floats(5), floats(5, 3)], [5, 4, 0, 1, 1, 3], {}),
    "dots": ([TABLE, IDS, IDS, ROWS], [floats(3)], [3, 4], {}),
    "drain": ([TABLE, floats(5), ONE], [TABLE, TABLE], [], {0: 0}),
    "fill": ([IDS, TABLE, floats(2, 4)], [TABLE], [], {1: 0}),
    "find": ([EMPTY, HELD, ONE, IDS], [IDS, ONE], [], {}),
    "group": ([IDS], [IDS, IDS, ONE], [5], {}),
    "insert": ([EMPTY, HELD, IDS, IDS], [EMPTY, HELD], [], {0: 0, 1: 1}),
    "look_up": ([KEYS, *OWN, np.int32(60)], [IDS], [], {}),
    "merge": (BATCH, [ROWS], [], {}),
    "pool": ([TABLE, IDS, IDS, floats(3)], [ROWS], [3, 4], {}),
    "read": ([TABLE, IDS], [ROWS], [], {}),
    "round": ([TABLE.astype(np.float16), IDS, ROWS, ONE], [ROWS], [], {2: 0}),
    "sum": ([ROWS, ROWS], [ROWS], [], {}),
    "update_rows": ([*BATCH, TABLE], [IDS, TABLE, ROWS], [5, 0, 1, *CODE], {4: 1}),
    "update_whole": ([TABLE, TABLE], [TABLE], encode(ADD_TO_TABLE, width=4), {1: 0}),
    "write": ([TABLE, IDS, ROWS], [TABLE], [], {0: 0}),
}


def call(name, args, results, settings, aliases):
    (target,) = (x for x in library._targets() if x.rpartition("_")[0] == f"jaxops_{name}")
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    kernel = jax.ffi.ffi_call(target, types, input_output_aliases=aliases)
    # Results come back through the host, so that an error has to surface here.
    row_axes = np.ones(len(args) + len(types), np.int64)
    return jax.device_get(kernel(*args, settings=np.array(settings, np.int64), row_axes=row_axes))


def assert_refused(*args, match=""):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jaxops: .*{match}"):
        call(*args)


def test_every_kernel_that_touches_memory_is_listed():
    names = {x.removeprefix("jaxops_").rpartition("_")[0] for x in library._targets()}
    assert names == {*CALLS, "after"}


@pytest.mark.parametrize("name", CALLS)
def test_an_array_of_another_shape_or_dtype_is_refused(name):
    args, results, settings, aliases = CALLS[name]
    assert len(call(name, *CALLS[name])) == len(results)
    changes = [lambda x: x.astype(np.int8), lambda x: np.stack([x] * 7, axis=-1)]
    for change, (side, arrays) in itertools.product(changes, enumerate([args, results])):
        for i in range(len(arrays)):
            changed = [list(args), list(results)]
            changed[side][i] = change(arrays[i])
            for pair in aliases.items():
                if pair[side] == i:
                    changed[0][pair[0]] = changed[1][pair[1]] = changed[side][i]
            assert_refused(name, *changed, settings, aliases)


@pytest.mark.parametrize("name", CALLS)
def test_extra_arrays_or_settings_and_missing_aliases_are_refused(name):
    args, results, settings, aliases = CALLS[name]
    assert_refused(name, args, [*results, ROWS], settings, aliases)
    assert_refused(name, args, results, [*settings, 0], aliases)
    if aliases:
        assert_refused(name, args, results, settings, {}, match="alias")


@pytest.mark.parametrize("position", [0, *range(3, 3 + len(CODE))])
def test_a_damaged_program_is_refused(position):
    args, results, settings, aliases = CALLS["update_rows"]
    assert_refused("update_rows", args, results, settings[:position], aliases)
    for number in (-3, 2**40):
        damaged = [*settings[:position], number, *settings[position + 1 :]]
        assert_refused("update_rows", args, results, damaged, aliases)


def test_an_update_is_not_written_in_just_any_order():
    args, results, settings, aliases = CALLS["update_rows"]
    assert_refused("update_rows", args, results, [5, 0, 0, *settings[3:]], aliases, match="order")


def test_a_total_is_one_float32():
    program = ADD_TO_TABLE._replace(stores=(), update=(2, ROWS.dtype)).summing_update()
    settings = [5, 0, 0, *encode(program, width=4)]
    assert call("update_rows", [*BATCH, TABLE], [IDS, np.float32(0)], settings, {})[1] == 12
    for wrong in (ROWS, ONE, np.float16(0), floats(0)):
        assert_refused("update_rows", [*BATCH, TABLE], [IDS, wrong], settings, {})


def test_rounding_needs_a_16_bit_table_and_an_integer_key():
    program = ADD_TO_TABLE._replace(stores=(), update=(2, ROWS.dtype))
    program = program.adding_update_to(0, at_random=True)
    narrow = TABLE.astype(np.float16)
    settings = [5, 0, 1, *encode(program._replace(update=None), width=4)]

    def arguments(table, key):
        return "update_rows", [*BATCH, table, key, ONE, ONE], [IDS, table], settings, {4: 1}

    assert (call(*arguments(narrow, ONE))[1] != narrow).any()
    assert_refused(*arguments(TABLE, ONE), match="rounding needs")
    assert_refused(*arguments(narrow, np.float32(1)), match="rounding needs")
    name, arrays, *others = arguments(narrow, ONE)
    assert_refused(name, [*arrays[:-1], np.float32(1)], *others, match="rounding needs")


@pytest.mark.parametrize(
    ("name", "args", "match"),
    [
        ("find", [EMPTY * 0 + 1, HELD, ONE, IDS], "no bucket is empty"),
        ("find", [EMPTY * 0 + 4, HELD, ONE, IDS], "wrong bucket"),
        ("find", [EMPTY * 0 - 1, HELD, ONE, IDS], "wrong bucket"),
        ("find", [EMPTY, HELD, np.int32(5), IDS], "wrong size"),
        ("find", [EMPTY[:12], HELD, ONE, IDS], "power of two"),
        ("insert", [EMPTY, HELD, IDS, ints(0, 4, PAD)], "out of range"),
        ("insert", [EMPTY * 0, HELD, IDS, IDS], "no bucket is empty"),
    ],
)
def test_a_corrupt_accumulator_raises_instead_of_hanging_or_straying(name, args, match):
    assert_refused(name, args, *CALLS[name][1:], match=match)


@pytest.mark.parametrize("capacity", [-1, 0, 64, 65])
def test_a_corrupt_vocabulary_raises_instead_of_straying(capacity):
    args = [KEYS, *OWN, np.int32(capacity)]
    assert_refused("look_up", args, *CALLS["look_up"][1:], match="corrupt")
