"""A parameter that no rule was written for sends its operation down the plain route."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import sparse

import jaxops
from jaxops.jaxpr import primitives
from jaxops.jaxpr.graph import graph_of, open_jit

pytestmark = pytest.mark.usefixtures("standard_promotion")


def everyday_work(x):
    ids, matrix = jnp.arange(2), sparse.BCOO.fromdense(x, nse=2)
    return (
        *(x[ids], x[1:], x[ids[0]], x.at[ids].add(1), x.T @ x, x.sum(0) ** 2, x.ravel(), x * x),
        *(x.astype(int), jnp.pad(x, 1), jnp.concatenate([x, x]), jnp.split(x, 3), jnp.unstack(x)),
        jnp.stack([x, x]),
        sparse.BCSR.from_bcoo(matrix) @ x,
        sparse.grad(lambda matrix: (matrix @ x).sum())(matrix),
    )


def test_the_installed_jax_sets_no_parameter_that_is_not_known():
    closed = jax.make_jaxpr(everyday_work)(jnp.ones((3, 3)))
    eqns = graph_of(closed).expanded(open_jit).eqns
    eqns = [eqn for eqn in eqns if eqn.primitive.name in primitives.PARAMETERS]
    assert {eqn.primitive.name for eqn in eqns} == set(primitives.PARAMETERS)
    assert [eqn for eqn in eqns if not primitives.is_understood(eqn)] == []


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: lax.reshape(x, (9,), dimensions=(1, 0)),
        lambda x: lax.sqrt(x, accuracy=lax.AccuracyMode.HIGHEST),
        lambda x: lax.mul(x, x, out_dtype=jnp.bfloat16),
    ],
    ids=["dimensions", "accuracy", "out_dtype"],
)
def test_a_parameter_that_changes_the_result_is_not_understood(fun):
    assert not primitives.is_understood(jax.make_jaxpr(fun)(jnp.ones((3, 3))).eqns[-1])


def test_a_lookup_with_an_unknown_parameter_is_refused_and_not_guessed_at(monkeypatch):
    monkeypatch.setitem(primitives.PARAMETERS, "gather", primitives.PARAMETERS["gather"] - {"mode"})
    with pytest.raises(ValueError, match="used densely by gather"):
        jaxops.sparse_grad(lambda t: t[jnp.arange(2)].sum(), True)(jnp.ones((9, 2)))
