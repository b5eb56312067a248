"""AccumulateNV2 beside the real TensorFlow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import assert_identical


def raw_sum(tf, session, terms, shape):
    inputs = [tf.compat.v1.placeholder(x.dtype) for x in terms]
    total = tf.raw_ops.AccumulateNV2(inputs=inputs, shape=shape)
    return session.run(total, dict(zip(inputs, terms, strict=True)))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "dtype",
    ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16", "bfloat16"],
)
def test_accumulate_n_v2_agrees_in_every_dtype(tf, session, dtype):
    # Floats are small whole numbers, exact in any order. Integers are large, and wrap.
    high = np.iinfo(dtype).max if dtype[0] in "iu" else 20
    terms = list(np.random.default_rng(0).integers(high, size=(9, 3, 2), dtype="u8").astype(dtype))
    assert_identical(jaxops.accumulate_n_v2(terms, [3, 2]), raw_sum(tf, session, terms, [3, 2]))


def test_a_wrong_shape_argument_is_refused(tf, session):
    terms = [np.ones(2, np.float32)] * 2
    assert raw_sum(tf, session, terms, [3]).shape == (2,)
    with pytest.raises(ValueError, match="shape"):
        jaxops.accumulate_n_v2(terms, [3])


def test_the_sum_runs_eagerly_and_compiled(tf):
    def theirs(x):
        return tf.raw_ops.AccumulateNV2(inputs=[x, x], shape=[])

    def ours(x):
        return jaxops.accumulate_n_v2([x, x], [])

    for function in (theirs, tf.function(theirs, jit_compile=True)):
        with pytest.raises(tf.errors.OpError, match="AccumulateNV2"):
            function(tf.constant(1.0))
    assert ours(1.0) == jax.jit(ours)(1.0) == 2


@pytest.mark.parametrize(("dtype", "large"), [(np.float16, 2048), (jnp.bfloat16, 256)])
def test_half_precision_is_summed_in_float32(tf, session, dtype, large):
    # The terms are equal, so the order in which TensorFlow adds them cannot matter.
    terms = [np.ones(1, dtype)] * (large + 4)
    assert raw_sum(tf, session, terms, [1]) == large
    assert jaxops.accumulate_n_v2(terms, [1]) == large + 4


def test_quantized_values_are_summed_as_their_storage_integers(tf, session):
    terms = [tf.constant([(100,)], tf.qint8)] * 2
    with pytest.raises(tf.errors.OpError, match=r"[Kk]ernel"):
        session.run(tf.raw_ops.AccumulateNV2(inputs=terms, shape=[1]))
    assert_identical(jaxops.accumulate_n_v2([np.int8([100])] * 2, [1]), np.int8([-56]))
