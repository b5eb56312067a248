"""A trainer on a mesh gives the run of one device, and keeps the shardings."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.helpers import assert_identical, count_compiles, make_mesh, sweep
from tests.scaling.test_checkpoints import through_orbax
from tests.scaling.test_exact import loss as sharded_loss
from tests.training.dense import ADAMW, Dense, steps, train, with_more_rows
from tests.transforms.exact.runs import assert_near, loss, start

pytestmark = pytest.mark.usefixtures("standard_promotion")

MESHES = {
    "rows": (AxisType.Explicit, P("x"), False),
    "kept sharded": (AxisType.Explicit, P("x"), True),
    "columns": (AxisType.Explicit, P(None, "x"), False),
    "replicated": (AxisType.Explicit, P(), False),
    "auto": (AxisType.Auto, P("x"), False),
}


def assert_tables_have(sharding, *trees):
    tables = [x for x in jax.tree.leaves(trees) if x.ndim == 2]
    assert tables
    assert all(x.sharding.is_equivalent_to(sharding, 2) for x in tables)


@pytest.mark.parametrize("name", sweep(MESHES, always=["rows"]))
def test_every_method_gives_the_dense_run_and_keeps_the_shardings(name, tmp_path):
    kind, spec, keep_sharded = MESHES[name]
    mesh, dense = make_mesh((4,), ("x",), (kind,)), Dense(decay=0.9).train(steps(3))
    checkpoint = jax.device_get((dense.params, dense.state))
    dense.average = dense.params
    value = loss(dense.train(steps(20, 1)).params, steps(1)[0])
    dense.grow(grown := with_more_rows(jax.device_get(dense.params), 100))
    dense.train(steps(10, rows=700))

    trainer = jaxops.Trainer(sharded_loss, ADAMW, "table", average=0.9, keep_sharded=keep_sharded)
    with jax.set_mesh(mesh):
        data = jax.device_put([steps(20, 1), steps(10, rows=700), steps(1)], P("x"))
        first = trainer.init(
            jax.device_put(checkpoint[0], {"table": spec, "w": P()}), checkpoint[1]
        )
        assert_tables_have(sharding := NamedSharding(mesh, spec), first)
        run = train(trainer, first, data[0][:1])
        with count_compiles() as compiles:
            run = train(trainer, run, data[0][1:])
        assert not compiles
        run, result = trainer.evaluate(run, sharded_loss, data[2][0])
        assert_identical(through_orbax(run, run, tmp_path), run)
        run = train(trainer, trainer.replace(run, grown), data[1])
        ours = trainer.unwrap(run), trainer.params(run, averaged=True)
        assert_tables_have(sharding, run, ours)
    assert_near((ours, result), (((dense.params, dense.state), dense.average), value))


@pytest.mark.sweep
@pytest.mark.parametrize("are_params_placed", [True, False])
def test_a_batch_may_be_split_with_no_mesh_in_context(are_params_placed):
    mesh, params = make_mesh((4,), ("x",), (AxisType.Auto,)), start()
    split = NamedSharding(mesh, P("x"))
    if are_params_placed:
        params["table"] = jax.device_put(params["table"], split)
    trainer = jaxops.Trainer(loss, ADAMW, "table")
    run = train(trainer, trainer.init(params), jax.device_put(steps(20), split))
    Dense().train(steps(20)).assert_is(trainer, run)


@pytest.mark.sweep
def test_a_run_resumes_on_another_mesh(tmp_path):
    def begun(spec):
        return trainer.init(jax.device_put(start(), {"table": spec, "w": P()}))

    trainer = jaxops.Trainer(loss, ADAMW, "table")
    with jax.set_mesh(make_mesh((4,), ("x",), (AxisType.Auto,))):
        run = train(trainer, begun(P("x")), steps(10))
    with jax.set_mesh(mesh := make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)):
        run = through_orbax(run, begun(P("b")), tmp_path)
        ours = trainer.unwrap(train(trainer, run, steps(10, 1)))
    assert_tables_have(NamedSharding(mesh, P("b")), ours)
    dense = Dense().train(steps(10) + steps(10, 1))
    assert_near(ours, (dense.params, dense.state))


@pytest.mark.sweep
def test_a_run_stays_on_the_device_of_its_params():
    device, trainer = jax.devices()[-1], jaxops.Trainer(loss, ADAMW, "table")
    run = trainer.init(jax.device_put(start(), device), ADAMW.init(start()))
    run = trainer.replace(train(trainer, run, steps(2)), with_more_rows(start(), 8))
    assert {x.device for x in jax.tree.leaves(run)} == {device}


@pytest.mark.sweep
def test_replicas_inside_shard_map_take_one_step_together():
    trainer = jaxops.Trainer(lambda *args: jax.lax.pmean(loss(*args), "x"), ADAMW, "table")
    with jax.set_mesh(make_mesh((4,), ("x",), (AxisType.Explicit,))):
        step = jax.jit(jax.shard_map(trainer.step, in_specs=(P(), P("x")), out_specs=P()))
        run = trainer.init(start())
        for batch in steps(20):
            run, _ = step(run, jax.device_put(batch, P("x")))
        ours = trainer.unwrap(run)
    dense = Dense().train(steps(20))
    assert_near(ours, (dense.params, dense.state))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "tx", [optax.sgd(0.1, 0.9), jaxops.rowwise_adagrad(0.1)], ids=["stock", "ours"]
)
def test_a_16_bit_table_that_is_kept_sharded_ends_near_the_run_of_one_device(tx):
    params = start() | {"table": np.asarray(jnp.asarray(start()["table"], "bfloat16"))}
    alone = jaxops.Trainer(loss, tx, "table")
    expected = alone.params(train(alone, alone.init(params), steps(10)))
    trainer = jaxops.Trainer(sharded_loss, tx, "table", keep_sharded=True)
    with jax.set_mesh(make_mesh((4,), ("x",), (AxisType.Explicit,))):
        run = trainer.init(jax.device_put(params, {"table": P("x"), "w": P()}))
        ours = trainer.params(train(trainer, run, jax.device_put(steps(10), P("x"))))
    assert_near(ours, expected, 2**-6)
