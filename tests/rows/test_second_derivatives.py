"""Every kernel that computes with floats can be differentiated twice, in both modes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.rows.accumulator.drain import drain
from jaxops.rows.add import add_rows
from jaxops.rows.batch import Batch
from jaxops.rows.merge import merge
from jaxops.rows.pool import pool
from jaxops.rows.read import read_rows
from jaxops.rows.round import round_rows
from jaxops.rows.sum import sum_terms
from jaxops.rows.write import write_rows
from tests.helpers import assert_close, normal, sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")

IDS, DISTINCT = jnp.array([3, 0, 3]), jnp.array([3, 0, 1])
HYPER = 0.1, 0.9, 0.5, 0.25


def weighted(t, x):
    return (t[IDS] * x[:, :1]).sum(0)


def rms_prop(t, g):
    return t - 0.5 * t - 0.1 * g / jnp.sqrt(0.9 * t**2 + 0.1 * g**2 + 0.25)


def slope(bag):
    return lambda t, x: jax.grad(lambda x: jnp.sin(bag(t, x)).sum())(x)


# For each kernel, a function of a table and three rows that calls it, and the same in plain JAX.
KERNELS = {
    "read": (lambda t, x: read_rows(t, IDS) * x, lambda t, x: t[IDS] * x),
    "write": (lambda t, x: write_rows(t, DISTINCT, x), lambda t, x: t.at[DISTINCT].set(x)),
    "add": (
        lambda t, x: add_rows(t, Batch(IDS, x, jnp.arange(3), x[:, 0])),
        lambda t, x: t.at[IDS].add(x * x[:, :1]),
    ),
    "merge": (
        lambda t, x: merge(Batch(IDS, x), 4).values,
        lambda t, x: jnp.zeros_like(x).at[jnp.array([0, 1, 0])].add(x),
    ),
    "pool": (lambda t, x: pool(t, IDS, x[:, 0]), weighted),
    "dots": (slope(lambda t, x: pool(t, IDS, x[:, 0])), slope(weighted)),
    "sum": (lambda t, x: sum_terms([t[:3], x], dtype=x.dtype), lambda t, x: t[:3] + x),
    "drain": (
        lambda t, x: drain(x, 1 + t[:3, 0] ** 2, jnp.int32(3), dtype=x.dtype)[1],
        lambda t, x: x / (1 + t[:3, :1] ** 2),
    ),
    # From a table of zeros, float16 rounds these rows by under 2^-10 of their size.
    "round": (
        lambda t, x: round_rows(jnp.zeros((4, 2), jnp.float16), DISTINCT, x / 256, jnp.int32(0)),
        lambda t, x: x / 256,
    ),
    "update_and_apply": (
        lambda t, x: jaxops.sparse_apply_rms_prop(t, t**2, t, *HYPER, x, DISTINCT).var[DISTINCT],
        lambda t, x: rms_prop(t[DISTINCT], x),
    ),
    "update_whole": (
        lambda t, x: jaxops.apply_rms_prop(t[:3], t[:3] ** 2, t[:3], *HYPER, x).var,
        lambda t, x: rms_prop(t[:3], x),
    ),
}


def curvatures(fun, outer):
    def loss(args):
        return jnp.sum(jnp.sin(fun(*args)))

    def along_itself(args):
        return sum(map(jnp.vdot, jax.grad(loss)(args), args))

    return jax.jit(outer(along_itself)).trace((normal(0, 4, 2), normal(1, 3, 2)))


@pytest.mark.parametrize("mode", sweep(["jacrev", "jacfwd"], always=["jacrev"]))
@pytest.mark.parametrize("name", sweep(KERNELS, always=["pool", "dots"]))
def test_second_derivatives_equal_those_of_plain_jax(name, mode):
    args = normal(0, 4, 2), normal(1, 3, 2)
    assert f"jaxops_{name}" in str(jax.make_jaxpr(KERNELS[name][0])(*args))
    ours, plain = (curvatures(f, getattr(jax, mode)).lower().compile()(args) for f in KERNELS[name])
    assert np.any(plain[1])
    assert_close(ours, plain, atol=1e-5)
