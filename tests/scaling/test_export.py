"""Everything lowers for CUDA and TPU. Nothing here runs on them."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxops
from jaxops.jaxpr.equations import bind
from jaxops.jaxpr.graph import graph_of, open_jit
from jaxops.rows.indexing import scatter
from tests.helpers import (
    all_pairs,
    assert_identical,
    dense_op,
    rounded_for,
    sparse_op,
    spec,
    train_step,
)
from tests.transforms.exact import runs

pytestmark = pytest.mark.usefixtures("standard_promotion")

HYPER = (0.1, 0.9, 0.5, 1e-7)
IDS = spec(4096, dtype="int32")


def ops(table, ids):
    rows, plain = table[ids], dict.fromkeys(["var", "ms", "mom"], table)
    states = [plain, plain | {"mg": table}]
    return [(dense_op(s, *HYPER, table), sparse_op(s, *HYPER, rows, ids)) for s in states]


def sums(table, ids):
    rows = jaxops.RowSparse(ids, table[ids], table.shape)
    return jaxops.accumulate_n([table, rows.coalesce()]), jaxops.accumulate_map(jnp.sin, table)


def accumulators(table, ids):
    dense = jaxops.accumulator_set_global_step(jaxops.conditional_accumulator(table), ids[0])
    dense = jaxops.accumulator_apply_gradient(dense, ids[1], table)
    sparse = jaxops.sparse_conditional_accumulator(table.shape, table.dtype, capacity=5000)
    sparse = jaxops.sparse_accumulator_apply_gradient(sparse, ids[1], ids, table[ids])
    dense, sparse = (jaxops.accumulator_take_gradient(s, 1).gradient for s in (dense, sparse))
    return dense + sparse


def collectives(table, ids):
    def total(ids):
        return jaxops.psum(jaxops.RowSparse(ids, table[ids], table.shape), "x").to_dense()

    mesh = jax.sharding.AbstractMesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(total, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())(ids)


def step_of(tx):
    def program(table, ids):
        own = rounded_for(table.dtype, tx)
        step = train_step(lambda table, ids: jnp.sin(table[ids]).sum(), own, True)
        return step(table, own.init(table), ids)[0]

    return program


def exact_step(table, ids):
    tx = jaxops.stochastic_rounding(jaxops.exact(optax.adamw(0.1), True))
    step = runs.exact_step(tx, lambda table, ids: jnp.sin(table[ids]).sum(), True)
    return step((table, tx.init(table)), ids)[0]


LAZY = jaxops.lazy(optax.adamw(0.1))
PROGRAMS = {f.__name__: f for f in (ops, sums, accumulators, collectives, exact_step)} | {
    "rmsprop_step": step_of(jaxops.rmsprop(0.1, momentum=0.9)),
    "lazy_step": step_of(LAZY),
    "accumulate_step": step_of(jaxops.accumulate_gradients(LAZY, 2, tables=True, capacity=8192)),
}


@pytest.mark.parametrize(
    ("name", "dtype", "platform"), all_pairs(PROGRAMS, ["float32", "bfloat16"], ["cuda", "tpu"])
)
def test_it_lowers(name, dtype, platform):
    export = jax.export.export(jax.jit(PROGRAMS[name]), platforms=[platform])
    text = export(spec(10_000, 64, dtype=dtype), IDS).mlir_module()
    assert "stablehlo.scatter" in text
    assert "callback" not in text
    scatters = re.findall(r'"stablehlo.scatter"([^\n]*).*?-> tensor<(\w+)>', text, re.S)
    of_floats = [settings for settings, result in scatters if not result.endswith("i32")]
    assert {"unique_indices = true" in x for x in of_floats} == {True}, "a sum has no fixed order"
    if name in ("ops", "rmsprop_step", "lazy_step", "exact_step"):
        assert "stablehlo.while" not in text, "a loop meant for CPUs reached an accelerator"


@pytest.mark.parametrize("name", ["rmsprop_step", "lazy_step", "exact_step"])
def test_every_write_to_a_table_says_that_its_rows_are_distinct(name):
    export = jax.export.export(jax.jit(PROGRAMS[name]), platforms=["cuda"])
    text = export(spec(10_000, 64), IDS).mlir_module()
    scatters = re.findall(r'"stablehlo.scatter".*?-> tensor<(\w+)>', text, re.S)
    flags = [("unique_indices = true" in x) for x in re.findall(r'"stablehlo.scatter".*', text)]
    assert {flag for flag, x in zip(flags, scatters, strict=True) if x == "10000x64xf32"} == {True}


def test_the_promise_of_distinct_rows_holds_for_padding_too():
    ids, promised = jnp.array([2, jaxops.PAD, -1, jaxops.PAD, 0, -1, 3, 3]), []

    def noting_indices(eqn, operands):
        if eqn.params.get("unique_indices"):
            promised.extend(operands[1].ravel().tolist())
        return bind(eqn, operands)

    write = jax.make_jaxpr(lambda: scatter(jnp.zeros(3), ids, "set", jnp.arange(1.0, 9)))()
    assert graph_of(write).expanded(open_jit).evaluate([], noting_indices)[0].tolist() == [5, 0, 1]
    assert len(set(promised)) == len(ids)


def states():
    params, exact = runs.start(), jaxops.exact(optax.add_decayed_weights(0.1), "table")
    window = jaxops.accumulate_gradients(exact, 2, tables="table", capacity=8)
    return {
        "exact in a window, rounded": jaxops.stochastic_rounding(window).init(params),
        "rmsprop": jaxops.rmsprop(0.1, catch_up=True).init(params),
        "rowwise_adagrad": jaxops.rowwise_adagrad(0.1).init(params),
        "an accumulator": jaxops.conditional_accumulator(params, tables="table", capacity=8),
        "a sparse accumulator": jaxops.sparse_conditional_accumulator((9, 2), capacity=8),
        "vocabularies": [jaxops.vocabulary(1000), jaxops.vocabulary(1000, min_count=2)],
    }


def test_every_state_passes_through_a_serialized_program():
    # optax leaves it to its users to register its own states.
    jax.export.register_namedtuple_serialization(optax.EmptyState, serialized_name="optax.Empty")
    given = states()
    saved = jax.export.export(jax.jit(lambda x: x))(given).serialize()
    result = jax.export.deserialize(saved).call(given)
    assert jax.tree.structure(result) == jax.tree.structure(given)
    assert_identical(result, given)


def test_a_serialized_program_admits_keys():
    args = jaxops.vocabulary(1000), jaxops.as_keys(["a", "b"])
    saved = jax.export.export(jax.jit(jaxops.vocabulary_admit))(*args).serialize()
    assert_identical(jax.export.deserialize(saved).call(*args), jaxops.vocabulary_admit(*args))
