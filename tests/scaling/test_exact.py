"""`exact` on a mesh, and its saved state."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from tests.helpers import ROOT, assert_close, assert_identical, make_mesh, sweep
from tests.scaling.test_checkpoints import through_flax, through_orbax
from tests.scaling.test_keep_sharded import look_up
from tests.transforms.exact import runs
from tests.transforms.exact.runs import batches, start

pytestmark = pytest.mark.usefixtures("standard_promotion")

INNER = optax.chain(
    optax.clip_by_global_norm(0.3), optax.adamw(0.01, weight_decay=0.5), runs.weight_average(0.9)
)
TX = jaxops.exact(INNER, "table")
WINDOW = jaxops.accumulate_gradients(TX, 2, tables="table", capacity=16)


def loss(params, batch):
    return jnp.mean((look_up(params["table"], batch[0]) * params["w"] - batch[1]) ** 2)


def advance(run, steps, tx=TX, place=lambda x: x, **options):
    step = jax.jit(runs.exact_step(tx, loss, **options))
    for batch in list(zip(*batches(40), strict=True))[steps]:
        run = step(run, place(batch))
    return run


MESHES = {
    "rows": (AxisType.Explicit, P("x"), {}),
    "kept sharded": (AxisType.Explicit, P("x"), {"keep_sharded": True}),
    "kept sharded in a window": (AxisType.Explicit, P("x"), {"keep_sharded": True, "tx": WINDOW}),
    "columns": (AxisType.Explicit, P(None, "x"), {}),
    "replicated": (AxisType.Explicit, P(), {}),
    "auto": (AxisType.Auto, P("x"), {}),
}


@pytest.mark.parametrize("name", sweep(MESHES, always=[]))
def test_a_mesh_gives_the_run_of_one_device_and_keeps_the_shardings(name):
    kind, rows, options = MESHES[name]
    tx = options.get("tx", TX)
    expected = jaxops.catch_up(*advance((start(), tx.init(start())), slice(20), tx))
    with jax.set_mesh(make_mesh((4,), ("x",), (kind,))):
        params = jax.device_put(start(), {"table": rows, "w": P()})
        first = params, tx.init(params)
        run = advance(first, slice(20), place=lambda x: jax.device_put(x, P("x")), **options)
        last = jaxops.catch_up(*run)
        for x, *later in zip(*map(jax.tree.leaves, (first, run, last)), strict=True):
            assert all(y.sharding.is_equivalent_to(x.sharding, x.ndim) for y in later)
    assert_close(last, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.sweep
def test_inside_shard_map_every_device_catches_up_every_devices_rows():
    def on_each_device(params, batch):
        return jax.lax.pmean(runs.loss(params, batch), "x")

    mesh = make_mesh((4,), ("x",), (AxisType.Auto,))
    step = jax.shard_map(
        runs.exact_step(TX, on_each_device), mesh=mesh, in_specs=(P(), P("x")), out_specs=P()
    )
    params, state = jaxops.catch_up(*runs.scan(step, (start(), TX.init(start())), batches(20)))
    runs.assert_near((params, state.inner_state), runs.train_dense(INNER, start(), batches(20)))


def fresh():
    return jax.device_put(start()), TX.init(start())


@pytest.fixture(scope="module")
def saved():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return advance(fresh(), slice(21))


def through_pickle(run, target, folder):
    return pickle.loads(pickle.dumps(jax.device_get(run)))


@pytest.mark.parametrize("round_trip", [through_flax, through_orbax, through_pickle])
def test_a_run_with_rows_out_of_date_resumes_bit_for_bit(round_trip, saved, tmp_path):
    restored = round_trip(saved, fresh(), tmp_path)
    assert_identical(advance(restored, slice(21, 25)), advance(saved, slice(21, 25)))


# The fixture `saved`. Never write these again: a new format gets files of its own.
PINNED = ROOT / "tests/data/exact_format_1"


@pytest.mark.parametrize(
    ("suffix", "load"),
    [(".pickle", pickle.loads), (".msgpack", lambda x: flax.serialization.from_bytes(fresh(), x))],
)
def test_the_pinned_state_opens_whole_and_goes_on_to_the_dense_run(suffix, load, saved):
    stored = load(PINNED.with_suffix(suffix).read_bytes())
    assert jax.tree.map(jax.typeof, stored) == jax.tree.map(jax.typeof, saved)
    assert_close(stored, saved, rtol=1e-4, atol=1e-5)
    params, state = jaxops.catch_up(*advance(stored, slice(21, 40)))
    runs.assert_near((params, state.inner_state), runs.train_dense(INNER, start(), batches(40)))


@pytest.mark.parametrize(
    ("shape", "length"),
    [((600, 4), 16), ((10**6, 64), 1414), ((10**5,), 55), ((10**8, 128), 20_000)],
)
def test_the_length_of_a_ring_is_part_of_the_format(shape, length):
    state = jax.eval_shape(TX.init, {"table": jax.ShapeDtypeStruct(shape, np.float32)})
    assert state.rings[0].probes.shape == (4, 17, length, *[1] * len(shape[1:]))


@pytest.mark.parametrize("how", sweep(["pmap", "shard_map", "unchecked"], always=["pmap"]))
def test_replicas_stay_equal(how):
    """In 16 bits, a row that one replica caught up sooner would be rounded in another way."""
    tx = jaxops.stochastic_rounding(jaxops.exact(optax.adamw(0.01, weight_decay=0.5), "table"))

    def step(run, batch):
        params, state = jaxops.catch_up(*run, runs.loss, batch)
        grads = jaxops.psum(jaxops.sparse_grad(runs.loss, "table")(params, batch), "x")
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def stacked(run, batch):
        own = step(*jax.tree.map(lambda x: x[0], (run, batch)))
        return jax.tree.map(lambda x: x[None], own)

    devices = jax.devices("cpu")[:2]
    if how == "pmap":
        mapped = jax.pmap(step, "x", devices=devices)
    else:
        mesh = jax.sharding.Mesh(devices, "x")
        specs = {"in_specs": P("x"), "out_specs": P("x"), "check_vma": how == "shard_map"}
        mapped = jax.jit(jax.shard_map(stacked, mesh=mesh, **specs))
    params = start() | {"table": jnp.asarray(start()["table"], "bfloat16")}
    run = jax.tree.map(lambda x: np.stack([x, x]), (params, tx.init(params)))
    for batch in zip(*(x.reshape(15, 2, *x.shape[1:]) for x in batches(30)), strict=True):
        run = mapped(run, batch)
    first, second = (jax.tree.map(lambda x, i=i: np.asarray(x)[i], run) for i in range(2))
    assert_identical(first, second)
    assert first[1].inner_state.num_stale == 0


@pytest.mark.sweep
def test_a_whole_step_may_run_inside_shard_map_on_a_table_that_is_split_by_rows():
    def on_each_device(params, batch):
        own = batch[0] - jax.lax.axis_index("x") * len(params["table"])
        rows = params["table"].at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return jnp.mean((jax.lax.psum(rows, "x") * params["w"] - batch[1]) ** 2)

    inner = optax.adamw(0.01, weight_decay=0.5)
    tx, mesh = jaxops.exact(inner, "table"), make_mesh((4,), ("x",), (AxisType.Auto,))
    first = start(), tx.init(start())
    specs = jax.tree.map(lambda x: P("x") if x.shape[:1] == (600,) else P(), first)
    step = jax.shard_map(
        runs.exact_step(tx, on_each_device), mesh=mesh, in_specs=(specs, P()), out_specs=specs
    )
    params, state = jaxops.catch_up(*runs.scan(step, first, batches(20)))
    runs.assert_near((params, state.inner_state), runs.train_dense(inner, start(), batches(20)))
    assert state.num_stale == 0
