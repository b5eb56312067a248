"""On a GPU, XLA drops a cast to 16 bits and back. Each rounding that jaxops relies on survives."""

import re
from unittest import mock

import cases
import h100
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops import _dtypes
from jaxops.backends.cuda import readiness
from tests.back_ends import assert_same

NARROW = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
pytestmark = pytest.mark.usefixtures("standard_promotion")


@NARROW
@pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")
def test_a_value_is_rounded_even_without_the_cast_itself(dtype):
    exact = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    ordered = np.sort(exact[np.isfinite(exact)].astype(float))
    ordered = np.append(ordered, 2 * ordered[-1] - ordered[-2])
    ties = ((ordered[1:] + ordered[:-1]) / 2).astype(np.float32)
    values = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    rounded = jax.jit(_dtypes._rounded, static_argnums=1)(values, jnp.dtype(dtype))
    assert_same(rounded, values.astype(dtype).astype(np.float32))


def in_an_optimizer(dtype, table, ids):
    """This is the plain form of a vector program."""
    tx = jaxops.lazy(optax.stateless_with_tree_map(lambda g, _: g.astype(dtype).astype(g.dtype)))
    return (
        table + tx.update(jaxops.RowSparse(ids, table[:64], table.shape), tx.init(table), table)[0]
    )


def in_a_take(dtype, table, ids, is_sparse):
    """A sum that overflows 16 bits must be seen to."""
    options = {"tables": True, "capacity": 100} if is_sparse else {}
    state = jaxops.conditional_accumulator(table.astype(dtype), skip_nonfinite=True, **options)
    sums = state.sums._replace(values=table, size=ids[0]) if is_sparse else table
    state = state._replace(sums=sums, num_accumulated=ids[1])
    return jaxops.accumulator_take_gradient(state, 1).state.refused


def in_a_reset(dtype, table, ids):
    """A float32 slot that copies the params must start from the rounded values."""
    tx = jaxops.stochastic_rounding(optax.GradientTransformation(lambda x: x, lambda *x: x[:2]))
    narrow = jnp.zeros_like(table, dtype)
    return jaxops.reset_rows(tx, narrow, tx.init(narrow), True, ids, table[:3])[1]


PLACES = {
    "an optimizer": in_an_optimizer,
    "a dense take": lambda *args: in_a_take(*args, is_sparse=False),
    "a sparse take": lambda *args: in_a_take(*args, is_sparse=True),
    "a reset": in_a_reset,
}


def roundings(fun, dtype):
    """How many roundings to the dtype XLA's output for an H100 has, as casts or otherwise."""
    case = cases.Case(lambda: jnp.zeros((100, 8)), fun, (64,), 100)
    with mock.patch.object(readiness, "IS_WANTED", False):
        text = h100.compile_case(case).text
    info, name = jnp.finfo(dtype), {jnp.bfloat16: "bf16", jnp.float16: "f16"}[dtype]
    kept = rf"reduce-precision\(.*exponent_bits={info.nexp}, mantissa_bits={info.nmant}"
    return len(re.findall(kept, text)), len(re.findall(rf"= {name}\S* convert\(", text))


@NARROW
@pytest.mark.h100
@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
class TestOnAnH100:
    def test_a_plain_cast_and_back_is_dropped(self, dtype):
        assert roundings(lambda x, _: x.astype(dtype).astype(x.dtype) + 1, dtype) == (0, 0)

    @pytest.mark.parametrize("place", PLACES)
    def test_ours_are_kept(self, dtype, place):
        assert roundings(lambda *args: PLACES[place](dtype, *args), dtype)[0] > 0


@pytest.mark.h100
@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
def test_4_bit_codes_are_chosen_for_the_minimum_and_the_scale_that_are_stored():
    def codes(table, _):
        return jaxops.quantize_rows(table, 4)[:, :4]

    assert roundings(codes, jnp.float16)[0] >= 2
