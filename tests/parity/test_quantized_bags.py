"""PyTorch's quantized embedding bags read our bytes, and we read theirs."""

import warnings

import numpy as np
import pytest
import server
from hypothesis import given

import jaxops
from tests.storage.test_quantize import tables

pytestmark = pytest.mark.parametrize(("bits", "name"), [(8, "byte"), (4, "4bit")])


@pytest.fixture(scope="module")
def torch():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("torch")


def op(torch, name, suffix):
    return getattr(torch.ops.quantized, f"embedding_bag_{name}_{suffix}")


def assert_near(actual, expected, table):
    assert (np.abs(np.asarray(actual) - expected) <= 3e-7 * np.abs(table).max(1)[:, None]).all()


@given(table=tables())
def test_pytorch_reads_our_bytes(torch, bits, name, table):
    packed, ids = jaxops.quantize_rows(table, bits), torch.arange(len(table))
    bags = op(torch, name, "rowwise_offsets")(torch.tensor(np.array(packed)), ids, ids)
    assert_near(jaxops.dequantize_rows(packed, bits), bags.numpy(), table)


@given(table=tables())
def test_we_read_pytorchs_bytes(torch, bits, name, table):
    packed = op(torch, name, "prepack")(torch.tensor(table))
    expected = op(torch, name, "unpack")(packed).numpy()
    assert_near(jaxops.dequantize_rows(packed.numpy(), bits), expected, table)


@given(table=tables())
def test_no_value_has_a_larger_error_than_in_pytorch(torch, bits, name, table):
    both = jaxops.quantize_rows(table, bits), op(torch, name, "prepack")(torch.tensor(table))
    ours, theirs = (np.abs(server.dequantize(np.asarray(x), bits) - table) for x in both)
    assert_near(np.maximum(ours, theirs), theirs, table)
