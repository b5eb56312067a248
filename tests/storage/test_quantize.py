"""Quantized rows, against a reference in NumPy. tests/parity has the comparison with PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import server
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import checkify
from jax.sharding import AxisType

from jaxops import dequantize_rows, quantize_rows
from jaxops.storage.quantize import nearest_quotient
from tests.back_ends import as_for_a_gpu
from tests.helpers import assert_identical, make_mesh, normal, spec, sweep

BOTH = pytest.mark.parametrize("bits", [8, 4])


def assert_is_quantized(packed, table, bits):
    """The scale and minimum are exact. Each code is the nearest, or in a tie, either of two."""
    packed, stored = np.asarray(packed), {8: "<f4", 4: "<f2"}[bits]
    low = table.min(-1, keepdims=True).astype(stored)
    scale = ((table.max(-1, keepdims=True) - low) / np.float32(2**bits - 1)).astype(stored)
    assert_identical(packed[..., -bits:], np.concatenate([scale, low], -1).view(np.uint8))
    codes = packed[..., :-bits]
    codes = codes if bits == 8 else np.stack([codes % 16, codes // 16], -1).reshape(table.shape)
    levels = (np.float64(table) - low) / np.where(scale == 0, np.inf, scale)
    assert (np.abs(codes - levels.clip(0, 2**bits - 1)) <= 0.5001).all()


@st.composite
def tables(draw):
    """Rows of many sizes and offsets, among them constant ones."""
    rng, width = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.sampled_from([2, 34]))
    spreads = rng.choice([0, 1e-9, 1e-6, 1e-4, 0.02, 1, 3000], (50, 1))
    offsets = rng.choice([0, 0, 0.1, -7, 1001.3], (50, 1))
    return (offsets + spreads * rng.standard_normal((50, width))).astype(np.float32)


@BOTH
@given(tables())
def test_the_bytes_and_their_values_are_the_references(bits, table):
    packed = np.asarray(quantize_rows(table, bits))
    assert_is_quantized(packed, table, bits)
    actual, size = dequantize_rows(packed, bits), np.abs(table).max(1, keepdims=True)
    assert (actual.dtype, actual.shape) == (np.float32, table.shape)
    assert (np.abs(actual - server.dequantize(packed, bits)) <= 3e-7 * size).all()
    half_step = np.ptp(table, axis=1, keepdims=True) / (2**bits - 1) / 2
    rounding = {8: 1e-6 * size, 4: 2e-3 * size + 1e-6}[bits]
    assert (np.abs(actual - table) <= half_step + rounding).all()


@BOTH
def test_the_scale_does_not_depend_on_the_last_bits_of_a_gpus_division(bits):
    rng, top = np.random.default_rng(0), 2**bits - 1
    spans = np.exp(rng.uniform(-60, 88, 100_000)).astype(np.float32)
    expected = spans / np.float32(top)
    guesses = (expected.view("i4") + rng.integers(-2, 3, len(spans), "i4")).view("f4")
    assert_identical(jax.jit(nearest_quotient, static_argnums=1)(spans, top, guesses), expected)


def test_a_row_whose_scale_is_subnormal_in_float16_keeps_it():
    table = np.float32([[0, 1e-4, 4.5e-4, 3e-4]])
    assert_is_quantized(packed := quantize_rows(table, 4), table, 4)
    np.testing.assert_allclose(dequantize_rows(packed, 4), table, atol=1.6e-5)


def test_the_layout():
    row = [[-1.0, 0.0, 6.5, 3.0]]
    assert np.asarray(quantize_rows(row, 4)).tobytes().hex(" ") == "20 8f 00 38 00 bc"
    row = [[-1.0, 0.0, 126.5]]
    assert np.asarray(quantize_rows(row)).tobytes().hex(" ") == "00 02 ff 00 00 00 3f 00 00 80 bf"


@BOTH
@pytest.mark.parametrize("shape", sweep([(0,), (2, 3), (2, 0)], always=[(2, 3)]), ids=str)
def test_any_leading_shape_and_any_float(bits, shape):
    table = normal(0, *shape, 6).astype(jnp.bfloat16)
    packed = quantize_rows(table, bits)
    assert_is_quantized(packed, np.asarray(table, np.float32), bits)
    flat = dequantize_rows(packed.reshape(-1, packed.shape[-1]), bits)
    assert_identical(dequantize_rows(packed, bits), flat.reshape(table.shape))


@pytest.mark.parametrize(
    ("bits", "row"),
    [
        (8, [0, np.nan]),
        (8, [np.inf, 0]),
        (8, [-3e38, 3e38]),
        (4, [np.nan, 0]),
        (4, [-np.inf, -np.inf]),
        (4, [-7e4, 0]),
        (4, [-1e5, 0]),
        (4, [0, 1e6]),
    ],
)
def test_a_row_that_does_not_fit_raises_or_when_traced_is_nan(bits, row):
    table = np.zeros((3, 40), np.float32)
    table[1, 20:22] = row
    with pytest.raises(ValueError, match=r"table\[1\] must be finite"):
        quantize_rows(table, bits)
    problem, packed = jax.jit(checkify.checkify(quantize_rows), static_argnums=1)(table, bits)
    assert "must be finite" in problem.get()
    np.testing.assert_array_equal(dequantize_rows(packed, bits).T, [[0, np.nan, 0]] * 40)


@pytest.mark.sweep
@BOTH
def test_under_jaxs_transformations_and_on_meshes(bits, x64):
    table = normal(0, 8, 12)
    packed = quantize_rows(table, bits)
    values = dequantize_rows(packed, bits)
    for function, x, expected in (quantize_rows, table, packed), (dequantize_rows, packed, values):
        own = jax.jit(lambda x, function=function: function(x, bits))
        assert_identical(jax.vmap(own)(x[None]), expected[None])
        assert_identical(as_for_a_gpu(own)(x), expected)
        rows = spec(*jax.export.symbolic_shape("n"), x.shape[1], dtype=x.dtype)
        assert_identical(jax.export.export(own)(rows).call(x), expected)
        for kind in (AxisType.Auto, AxisType.Explicit):
            sharding = jax.NamedSharding(
                make_mesh((2, 2), ("x", "y"), (kind,) * 2), jax.P("x", "y")
            )
            actual = function(jax.device_put(x, sharding), bits)
            assert_identical(actual, expected)
            assert actual.sharding.spec[0] == "x"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize_rows(np.ones((2, 3)), 4), ValueError, "odd width 3"),
        (lambda: quantize_rows(np.ones((2, 2)), 2), ValueError, "bits must be 8 or 4"),
        (lambda: quantize_rows(np.ones(4)), ValueError, "needs rows"),
        (lambda: quantize_rows(np.ones((4, 0))), ValueError, "needs rows"),
        (lambda: quantize_rows(np.ones((2, 2), int)), TypeError, "real floats"),
        (lambda: dequantize_rows(np.ones((2, 12)), 8), TypeError, "must be the uint8"),
        (lambda: dequantize_rows(np.ones((2, 8), "u1"), 8), ValueError, "pass whole rows"),
        (lambda: dequantize_rows(np.ones((2, 12), "u1")), TypeError, "argument: 'bits'"),
    ],
)
def test_bad_input_gets_a_clear_error(call, error, message):
    with pytest.raises(error, match=message):
        call()
