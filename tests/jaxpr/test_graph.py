"""The graph under every analysis computes what its jaxpr does, whatever is opened in it."""

import gc
import weakref

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxops.jaxpr.compare import are_identical
from jaxops.jaxpr.dataflow import dataflow_of
from jaxops.jaxpr.graph import graph_of, open_jit
from tests.helpers import assert_close

X, SCALES = jnp.array([1.0, -2.0]), jnp.array([2.0, 3.0])
scaled = jax.jit(lambda x: jnp.where(x > 0, x * SCALES, 0.5))


def trace(fun, *args):
    return jax.make_jaxpr(fun)(*args or [X])


def names(graph):
    return [eqn.primitive.name for eqn in graph.eqns]


def test_one_body_can_be_opened_twice():
    def fun(x):
        return scaled(scaled(x)), x, 7.0

    graph = graph_of(trace(fun)).expanded(open_jit)
    assert "jit" not in names(graph)
    assert len(graph.makers) == len(graph.eqns)
    assert_close(tuple(graph.evaluate([X])), fun(X))


def test_only_what_is_wanted_is_computed():
    graph = graph_of(trace(lambda x, y: (jnp.sin(x), jnp.cos(y)), X, X))
    values = graph.compute(graph.outputs[:1], [X, X])
    assert set(values) == {graph.inputs[0], graph.outputs[0]}
    assert_close(values[graph.outputs[0]], jnp.sin(X))


def test_a_jaxpr_has_one_graph_which_goes_when_it_does():
    closed = jax.make_jaxpr(lambda x: lax.sin(x))(X)
    graph = weakref.ref(graph_of(closed))
    assert graph() is graph_of(closed)
    del closed
    jax.clear_caches()
    gc.collect()
    assert graph() is None


VARIANTS = {
    "base": lambda x: scaled(x) - lax.cumsum(x) * 0.0,
    "literal": lambda x: scaled(x) - lax.cumsum(x) * -0.0,
    "parameter": lambda x: scaled(x) - lax.cumsum(x, reverse=True) * 0.0,
    "operation": lambda x: scaled(x) + lax.cumsum(x) * 0.0,
    "wiring": lambda x: lax.cumsum(scaled(x)) * 0.0 - x,
    "body": lambda x: (
        jax.jit(lambda x: jnp.where(x > 0, x * SCALES, 0.25))(x) - lax.cumsum(x) * 0.0
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_trace_is_identical_only_to_another_of_the_same_function(name):
    own = trace(lambda x: VARIANTS[name](x))
    assert [key for key, fun in VARIANTS.items() if are_identical(own, trace(fun))] == [name]


def test_a_constant_that_was_deleted_equals_no_other():
    arrays = [jnp.ones(()), jnp.ones(())]
    first, second = (trace(lambda x, other=other: x + other) for other in arrays)
    assert are_identical(first, second)
    arrays[0].delete()
    assert not are_identical(first, second)


def test_an_array_is_identical_only_to_itself():
    first, second = (trace(lambda x, other=other: x + other) for other in (X, jnp.copy(X)))
    assert not are_identical(first, second)


def test_dataflow_sees_through_branches_and_works_out_constants():
    def fun(x, flag):
        return lax.cond(flag, scaled, jnp.sin, x), 0 * x + 2

    flow = dataflow_of(trace(fun, X, True))
    assert not {"cond", "jit"} & set(names(flow.graph))
    assert [flow.numbers[var] for var in flow.graph.outputs] == [None, 2]


def test_dataflow_has_a_scalar_once_however_many_leaves_compute_it():
    flow = dataflow_of(trace(lambda count: [X * (count == 0).astype(float) for _ in range(9)], 3))
    assert names(flow.graph).count("eq") == 1
