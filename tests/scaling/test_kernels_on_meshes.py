"""On any mesh, a trainer runs the kernels on every device, and gives the run of one device."""

import contextlib
import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from tests.back_ends import (
    kernels_in,
    launches_of,
    needs_cuda,
    needs_kernels,
    with_cuda_kernels,
)
from tests.helpers import assert_close, assert_identical, make_mesh, normal, sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROWS, BAGS, LENGTH = 96, 8, 5
ADAMW = optax.adamw(0.05, weight_decay=0.5)
# The mesh's shape, and how the table's rows and columns are split over it. The batch is over "x".
LAYOUTS = {
    "replicas": ((4, 1), None, None),
    "rows": ((4, 1), "x", None),
    "columns": ((4, 1), None, "x"),
    "both": ((2, 2), "y", "x"),
    "rows on two axes": ((2, 2), ("y", "x"), None),
    "rows on the other axis": ((2, 2), "y", None),
}


def look_up(table, *ids):
    spec = P("x") if jax.sharding.get_abstract_mesh().explicit_axes else None
    return table.at[ids].get(out_sharding=spec).astype("float32")


def bags(params, ids):
    return look_up(params["table"], ids).sum(1)


def weighted_bags(params, ids):
    return (look_up(params["table"], ids) * params["w"][:, None]).sum(1)


def stacked_bags(params, ids):
    return look_up(params["table"], ids % 4, ids // 4).sum(1)


def ragged_bags(params, ids):
    return jaxops.embedding_bag(params["table"], ids[:, 0], segment_ids=ids[:, 1] % 4, num_bags=4)


def two_lookups(params, ids):
    return look_up(params["table"], ids[:, 0]) * look_up(params["table"], ids[:, 1])


class Case(NamedTuple):
    model: object
    tx: object
    shape: tuple = (ROWS, 8)
    dtype: str = "float32"
    options: tuple = ()


CLIPPED = optax.chain(optax.clip_by_global_norm(0.5), ADAMW)
CASES = {
    "bags": Case(bags, ADAMW),
    "weights, clipped": Case(weighted_bags, CLIPPED),
    "sums along a row": Case(bags, jaxops.rowwise_adagrad(0.1, weight_decay=0.1, max_norm=2.0)),
    "one column each": Case(two_lookups, jaxops.rowwise_adagrad(0.1), (ROWS, 4)),
    "an operand by row": Case(ragged_bags, jaxops.lazy(optax.lamb(0.1))),
    "16 bits": Case(bags, optax.sgd(2.0**-9, momentum=0.5), dtype="bfloat16"),
    "a stack": Case(stacked_bags, ADAMW, (4, ROWS // 4, 8), options=(("row_axes", 2),)),
    "a 16-bit stack": Case(
        stacked_bags, optax.sgd(2.0**-9), (4, ROWS // 4, 8), "bfloat16", (("row_axes", 2),)
    ),
    "a window": Case(bags, jaxops.accumulate_gradients(ADAMW, 2, tables="table", capacity=80)),
    "raw ids": Case(bags, ADAMW, options=(("raw_ids", jaxops.RawIds("ids", "table")),)),
}


def batches(case):
    ids = np.random.default_rng(0).integers(-2, ROWS, (4, BAGS, LENGTH), np.int32)
    ids[1, :, 0], ids[2, :2] = 5, ROWS + 3
    return jaxops.as_keys(ids) if "raw_ids" in dict(case.options) else ids


def trainer_for(case, **options):
    def loss(params, ids):
        rows = case.model(params, ids)
        # With this, every sum is exact, so a 16-bit table must get the very same values.
        return jnp.sum(rows) if case.dtype == "bfloat16" else jnp.sum(jnp.sin(rows))

    return jaxops.Trainer(loss, case.tx, "table", **dict(case.options), **options)


def start(case):
    table = np.asarray(jnp.asarray(normal(0, *case.shape), case.dtype))
    return {"table": table, "w": normal(1, LENGTH)}


@functools.cache
def on_one_device(name):
    trainer = trainer_for(case := CASES[name])
    run = trainer.init(start(case))
    for ids in batches(case):
        run, loss = trainer.step(run, ids=ids)
    return jax.device_get((trainer.params(run), loss))


@contextlib.contextmanager
def on_a_mesh(name, layout, kind, **options):
    """Gives a trainer, its run and the batches."""
    case, (shape, rows, columns) = CASES[name], LAYOUTS[layout]
    spec = P(*[None] * (len(case.shape) - 2), rows, columns)
    with jax.set_mesh(make_mesh(shape, ("x", "y"), (AxisType[kind],) * 2)):
        trainer = trainer_for(case, **options)
        run = trainer.init(jax.device_put(start(case), {"table": spec, "w": P()}))
        yield trainer, run, jax.device_put(list(batches(case)), P("x"))


def assert_gives_the_run_of_one_device(setup, **options):
    expected = on_one_device(setup[0])
    with on_a_mesh(*setup, **options) as (trainer, run, data):
        sharding = run._params["table"].sharding
        for ids in data:
            run, loss = trainer.step(run, ids=ids)
        actual = trainer.params(run), loss
    assert run._params["table"].sharding.is_equivalent_to(sharding, actual[0]["table"].ndim)
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    if CASES[setup[0]].dtype == "bfloat16":
        assert_identical(actual[0]["table"], expected[0]["table"])
    for x in jax.tree.leaves(run):
        copies = {}
        for shard in x.addressable_shards:
            assert_identical(shard.data, copies.setdefault(str(shard.index), shard.data))


SETUPS = [
    "bags; rows; Auto",
    "bags; columns; Explicit",
    "bags; replicas; Explicit",
    "weights, clipped; both; Explicit",
    "weights, clipped; rows on the other axis; Auto",
    "sums along a row; both; Auto",
    "one column each; columns; Explicit",
    "an operand by row; rows on two axes; Explicit",
    "16 bits; both; Explicit",
    "a stack; both; Auto",
    "a 16-bit stack; rows; Explicit",
    "a window; both; Auto",
    "a window; rows; Explicit",
    "raw ids; rows; Auto",
    "raw ids; columns; Explicit",
]


@pytest.mark.parametrize("setup", sweep(SETUPS, always=SETUPS[:1]))
def test_a_mesh_gives_the_run_of_one_device_and_its_replicas_stay_equal(setup):
    assert_gives_the_run_of_one_device(setup.split("; "))


@needs_cuda
@pytest.mark.sweep
@pytest.mark.parametrize("setup", [SETUPS[i] for i in (0, 5, 6, 8)])
def test_so_it_does_with_the_cuda_kernels(setup):
    on_one_device(setup.split("; ")[0])
    with with_cuda_kernels():
        assert_gives_the_run_of_one_device(setup.split("; "))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["an operand by row", "16 bits", "a stack"])
def test_so_it_does_if_rows_stay_split(name):
    assert_gives_the_run_of_one_device((name, "rows", "Explicit"), keep_sharded=True)


def lowered_step(trainer, run, ids):
    return jax.jit(lambda run, ids: trainer.step(run, ids=ids), donate_argnums=0).lower(run, ids)


@needs_kernels
@pytest.mark.parametrize("setup", sweep([SETUPS[i] for i in (0, 1, 2, 9)], always=SETUPS[1:2]))
def test_bags_stay_pooled_and_the_catch_up_and_the_update_each_visit_a_row_once(setup):
    with on_a_mesh(*setup.split("; ")) as (trainer, run, data):
        program = lowered_step(trainer, run, data[0]).compile()
    kernels = [x for x in kernels_in(program) if x != "cut"]
    assert kernels == ["pool", "update_rows", "update_rows"]
    assert not re.findall(rf"f32\[{BAGS * LENGTH},\d+\]", program.as_text())


@needs_cuda
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("setup", "kernel"), [("raw ids; rows; Auto", "sift"), ("a window; both; Auto", "find")]
)
def test_raw_ids_and_windows_have_their_kernels(setup, kernel):
    with on_a_mesh(*setup.split("; ")) as (trainer, run, data):
        launches = launches_of(lambda run, ids: trainer.step(run, ids=ids), run, data[0])
    assert {kernel, "pool", "update"} <= set(launches)


@pytest.mark.sweep
def test_a_table_that_is_kept_sharded_is_routed_to_be_caught_up_to_be_read_and_to_be_updated():
    with on_a_mesh("bags", "rows", "Explicit", keep_sharded=True) as (trainer, run, data):
        text = lowered_step(trainer, run, data[0]).compile().as_text()
    assert len([x for x in text.split("\n\n") if " all-to-all(" in x]) == 3


@pytest.mark.sweep
def test_tables_of_one_shape_may_be_split_in_different_ways():
    def loss(params, ids):
        return jnp.sum(jnp.sin(sum(x[ids].sum(1) for x in params)))

    trainer, ids = jaxops.Trainer(loss, ADAMW, True), batches(CASES["bags"])[0]
    params = [normal(0, ROWS, 8), normal(1, ROWS, 8), normal(2, ROWS, 1)]
    expected = trainer.params(trainer.step(trainer.init(params), ids)[0])
    with jax.set_mesh(make_mesh((4,), ("x",), (AxisType.Auto,))):
        params = jax.device_put(params, [P("x"), P(None, "x"), P("x")])
        actual = trainer.params(trainer.step(trainer.init(params), ids)[0])
    assert_close(actual, expected, atol=1e-5)
    assert all(
        x.sharding.is_equivalent_to(y.sharding, 2) for x, y in zip(actual, params, strict=True)
    )
