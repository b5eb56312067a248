"""A run is the same whether or not its tables are in the host's memory."""

import contextlib
import pickle
import re
from unittest import mock

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxops
from jaxops.backends.cuda import offload
from jaxops.sharding import memory
from jaxops.storage import quantize
from jaxops.training import dense_step
from tests.back_ends import assert_same, needs_cuda, with_cuda_kernels
from tests.helpers import (
    IS_ON_CPU,
    assert_close,
    assert_identical,
    count_compiles,
    make_mesh,
    sweep,
)
from tests.scaling.test_checkpoints import through_orbax
from tests.storage.test_changes import any_bits, edited

pytestmark = [
    needs_cuda,
    pytest.mark.usefixtures("standard_promotion", "cuda_kernels", "sparse_step"),
]

ROWS, WIDTH = 300, 8
ADAMW = optax.adamw(0.01, weight_decay=0.5)
RAW_IDS = jaxops.RawIds("ids", "table")


@pytest.fixture
def cuda_kernels():
    with with_cuda_kernels():
        yield


def lookups(params, ids):
    return jnp.mean((params["table"][ids] @ params["w"] - 1) ** 2)


def bags(params, ids):
    return jnp.mean((params["table"][ids].sum(1) @ params["w"] - 1) ** 2)


def weighted_bags(params, ids):
    weights = jnp.broadcast_to(params["w"][:3], ids.shape)
    return jnp.mean((jaxops.embedding_bag(params["table"], ids, weights=weights) - 1) ** 2)


def ragged_bags(params, ids):
    rows = params["table"][ids.ravel()]
    return jnp.mean((jax.ops.segment_sum(rows, ids.ravel() % 5, 5) @ params["w"] - 1) ** 2)


def in_loops(params, ids):
    @jax.checkpoint
    def layer(x, ids):
        other = jax.lax.cond(ids[0] % 2, lambda: params["table"][ids[0]], lambda: params["w"])
        return jnp.tanh(x * params["table"][ids].sum(0) + other), None

    return jax.lax.scan(layer, params["w"], ids)[0].sum()


def chosen_by_rows(params, ids):
    best = jnp.argmax(params["table"][ids] @ params["w"], 1)
    return lookups(params, (ids[:, 0] + best) % ROWS)


def stacked(params, ids):
    return jnp.mean((params["table"][jnp.arange(3), ids % 100] @ params["w"] - 1) ** 2)


def narrow(params, ids):
    return jnp.mean((params["table"][ids] - params["w"][0]) ** 2)


def two_tables(params, ids):
    return jnp.mean((params["table"][ids].sum(1) * params["other"][ids].sum(1) - 1) ** 2)


def nothing(params, ids):
    return params["table"][ids[:0]].sum() + params["table"][ids[:0, 0]].sum() + params["w"].sum()


def window(inner, **options):
    return jaxops.accumulate_gradients(inner, 2, tables="table", capacity=128, **options)


def case(loss=bags, tx=ADAMW, shape=(ROWS, WIDTH), dtype="float32", **options):
    return loss, tx, shape, dtype, options


CASES = {
    "AdamW on bags": case(average=0.9),
    "lazy Adam": case(lookups, jaxops.lazy(optax.adam(0.01))),
    "SGD": case(lookups, optax.sgd(0.1)),
    "row-wise Adagrad": case(tx=jaxops.rowwise_adagrad(0.1)),
    "RMSProp": case(tx=jaxops.rmsprop(0.01, momentum=0.9, centered=True)),
    "exact by hand": case(tx=jaxops.exact(ADAMW, "table")),
    "a global norm": case(tx=optax.chain(optax.clip_by_global_norm(0.1), ADAMW)),
    "a branch": case(tx=optax.apply_if_finite(ADAMW, 3)),
    "tanh of the gradient": case(
        tx=jaxops.lazy(optax.chain(optax.stateless(lambda x, _: jax.tree.map(jnp.tanh, x)), ADAMW))
    ),
    "a schedule for b2": case(
        tx=optax.inject_hyperparams(optax.adam)(0.01, b2=optax.linear_schedule(0.99, 0.999, 9))
    ),
    "a window": case(tx=window(ADAMW)),
    "a lazy window": case(tx=window(jaxops.lazy(ADAMW), skip_nonfinite=True)),
    "bfloat16": case(dtype="bfloat16", average=0.9),
    "float16 in a window": case(tx=window(ADAMW), dtype="float16"),
    "raw ids": case(raw_ids=RAW_IDS, average=0.9),
    "weighted bags": case(weighted_bags),
    "ragged bags": case(ragged_bags),
    "scan, remat and cond": case(in_loops),
    "ids chosen by rows": case(chosen_by_rows, jaxops.lazy(ADAMW)),
    "a stack": case(stacked, shape=(3, 100, WIDTH), row_axes=2),
    "one value a row": case(narrow, shape=(ROWS,)),
    "beside a table on the device": case(two_tables),
    "no ids": case(nothing),
}


def start(shape=(ROWS, WIDTH), dtype="float32"):
    draw = np.random.default_rng(0).normal
    shapes = {"table": (shape, dtype), "other": ((ROWS, WIDTH), "f4"), "w": (WIDTH, "f4")}
    return {name: (0.3 * draw(size=x)).astype(jnp.dtype(y)) for name, (x, y) in shapes.items()}


def batches(count, is_raw=False, seed=0):
    ids = np.random.default_rng(seed).integers(ROWS, size=(count, 16, 3), dtype=np.int32)
    return jaxops.as_keys(ids) if is_raw else ids


def trainers(loss=bags, tx=ADAMW, **options):
    """One that offloads, and one that does not."""
    tables = ["table", "other"] if loss is two_tables else "table"
    return [jaxops.Trainer(loss, tx, tables, offload=x, **options) for x in ("table", None)]


def train(trainer, run, data):
    for ids in data:
        run, _ = trainer.step(run, ids=ids)
    return run


def shapes_on_host(tree):
    return [x.shape for x in jax.tree.leaves(tree) if memory.is_offloaded(x)]


@pytest.mark.parametrize("name", sweep(CASES, always=["AdamW on bags"]))
def test_offloading_changes_no_result(name):
    loss, tx, shape, dtype, options = CASES[name]
    data, results = batches(6, "raw_ids" in options), []
    for trainer in trainers(loss, tx, **options):
        run = train(trainer, trainer.init(start(shape, dtype)), data[:3])
        run, held_out = trainer.evaluate(run, loss, ids=data[3])
        run = train(trainer, run, data[4:])
        read = trainer.unwrap(run), trainer.params(run, "average" in options)
        results.append((run, held_out, read))
    (ours, *_, (unwrapped, params)), plain = results
    assert set(shapes_on_host(ours)) == {shape}
    assert memory.is_offloaded(params["table"])
    assert memory.is_offloaded(unwrapped[0]["table"])
    assert not shapes_on_host(plain)
    assert_same(results[0][:2], plain[:2])
    assert_close(results[0][2], plain[2])


def trained(trainer, is_raw=False):
    return train(trainer, trainer.init(start()), batches(4, is_raw))


def addresses_on_host(tree):
    return [memory.address(x) for x in jax.tree.leaves(tree) if memory.is_offloaded(x)]


def test_steps_work_in_place_and_compile_once_and_never_take_the_dense_step(monkeypatch):
    monkeypatch.setattr(dense_step, "FORCED", True)
    trainer, _ = trainers()
    run = trained(trainer)
    addresses = addresses_on_host(run)
    with count_compiles() as compiles:
        run = train(trainer, run, batches(2))
    assert compiles == []
    assert addresses_on_host(run) == addresses
    assert addresses_on_host(trainer.unwrap(run, donate=True)) == addresses


@pytest.mark.parametrize(
    "read",
    [
        lambda trainer, run: trainer.params(run),
        lambda _, run: jaxops.fingerprints(run),
        lambda _, run: jaxops.quantize_rows(run._params["table"]),
        lambda _, run: pickle.dumps(run),
    ],
    ids=["params", "fingerprints", "quantize_rows", "pickle"],
)
def test_reading_a_run_leaves_no_view_that_would_keep_it_from_being_donated(read):
    trainer, _ = trainers(tx=jaxops.lazy(ADAMW))
    run = trained(trainer)
    addresses = addresses_on_host(run)
    for _ in range(10):
        read(trainer, run)
        run = train(trainer, run, batches(1))
        assert addresses_on_host(run) == addresses


def test_only_the_table_and_the_slots_of_its_shape_are_on_the_host():
    for tx, count in [(ADAMW, 3), (jaxops.rowwise_adagrad(0.1), 1)]:
        run = trainers(two_tables, tx)[0].init(start())
        assert shapes_on_host(run) == [(ROWS, WIDTH)] * count


def test_slots_start_as_the_optimizer_has_them_in_any_number_of_chunks(monkeypatch):
    monkeypatch.setattr("jaxops.training.offload._CHUNK_VALUES", 7 * WIDTH)
    assert_same(*(x.init(start()) for x in trainers(tx=optax.adagrad(0.1, 0.3), average=0.9)))


def test_the_hosts_copy_never_shares_numpys_memory():
    room = np.zeros(64, np.float32)
    for source in (room[i : i + 32] for i in range(16)):  # One of them is aligned to 64 bytes.
        assert (
            memory.address(memory.offloaded(source, jnp.zeros(()).sharding)) != source.ctypes.data
        )


def test_a_memory_map_is_read_and_never_written(tmp_path):
    np.save(tmp_path / "table.npy", start()["table"])
    params, (ours, plain) = start() | {"table": np.load(tmp_path / "table.npy", "r+")}, trainers()
    assert_same(train(ours, ours.init(params, donate=True), batches(4)), trained(plain))
    assert_identical(np.asarray(params["table"]), start()["table"])


@pytest.mark.sweep
def test_a_scan_of_steps():
    scanned = (
        jax.jit(lambda *x, t=t: jax.lax.scan(t.step, *x))(t.init(start()), batches(4))
        for t in trainers()
    )
    ours, plain = scanned
    assert len(shapes_on_host(ours)) == 3
    assert_same(ours, plain)


def through_flax(run, target, _):
    return flax.serialization.from_bytes(target, flax.serialization.to_bytes(run))


def through_pickle(run, *_):
    return pickle.loads(pickle.dumps(run))


@pytest.mark.parametrize(
    "round_trip",
    sweep([through_orbax, through_flax, through_pickle], ["orbax"], ["orbax", "flax", "pickle"]),
)
def test_either_kind_of_checkpoint_opens_as_the_other(round_trip, tmp_path):
    both = ours, plain = trainers(average=0.9)
    expected = train(plain, trained(plain), batches(2, seed=1))
    for i, (saver, loader) in enumerate([both, both[::-1], (ours, ours)]):
        restored = round_trip(trained(saver), loader.init(start()), tmp_path / str(i))
        run = train(loader, restored, batches(2, seed=1))
        assert len(shapes_on_host(run)) == 4 * (loader is ours)
        assert_same(run, expected)


def test_a_run_that_orbax_restores_onto_the_host_is_used_where_it_lies(tmp_path):
    trainer, _ = trainers()
    types = jax.tree.map(ocp.utils.to_shape_dtype_struct, trainer.init(start()))
    restored, run = through_orbax(trained(trainer), types, tmp_path), trained(trainer)
    addresses, marks = addresses_on_host(restored), jaxops.fingerprints(restored)
    assert len(addresses) == 3
    assert addresses_on_host(trainer._resumed(restored)[0]) == addresses
    assert_same(trainer.unwrap(restored), trainer.unwrap(run))
    run = train(trainer, run, batches(1, seed=1))
    changes, _ = jaxops.changes_since(run, marks)
    restored = train(trainer, jaxops.apply_changes(restored, changes, donate=True), batches(1))
    assert_same(restored, train(trainer, run, batches(1)))


@pytest.mark.parametrize("donate", sweep([False, True], always=[True]))
def test_a_delta_is_the_plain_runs_and_applies_on_the_host(donate):
    deltas, runs = [], []
    for trainer in trainers(tx=jaxops.lazy(ADAMW)):
        marks = jaxops.fingerprints(trainer.init(start()))
        runs.append(trained(trainer))
        deltas.append(jaxops.changes_since(runs[-1], marks)[0])
    assert_identical(*deltas)
    old = trainers(tx=jaxops.lazy(ADAMW))[0].init(start())
    addresses = addresses_on_host(old)
    new = jaxops.apply_changes(old, deltas[1], donate=donate)
    assert (addresses_on_host(new) == addresses) == donate
    assert len(shapes_on_host(new)) == 3
    assert_same(new, runs[0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_delta_on_the_host_keeps_every_bit(dtype):
    old = any_bits(rng := np.random.default_rng(0), dtype, 40, 4)
    new, on_host = edited(rng, old, 0.5), jax.device_put(old.copy(), jax.memory.Space.Host)
    changes, _ = jaxops.changes_since(new, jaxops.fingerprints(on_host))
    assert_identical(np.asarray(jaxops.apply_changes(on_host, changes, donate=True)), new)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_rows_are_the_same_and_stay_on_the_host(bits, monkeypatch):
    monkeypatch.setattr(quantize, "_CHUNK_VALUES", 70 * WIDTH)
    table = start((3, 100, WIDTH))["table"]
    packed = jaxops.quantize_rows(jax.device_put(table, jax.memory.Space.Host), bits)
    assert memory.is_offloaded(packed)
    assert_same(packed, jaxops.quantize_rows(table, bits))
    table[2, 5, 1] = np.nan
    with pytest.raises(ValueError, match=r"must be finite"):
        jaxops.quantize_rows(jax.device_put(table, jax.memory.Space.Host), bits)


@pytest.mark.sweep
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("options", [{}, {"raw_ids": RAW_IDS}], ids=["rows", "raw ids"])
def test_a_table_grows_on_the_host_with_or_without_its_state(options, donate):
    results = []
    for trainer in trainers(average=0.9, **options):
        run, data = trained(trainer, bool(options)), batches(2, bool(options), seed=1)
        keys = {"vocabularies": trainer.vocabularies(run), "donate": donate}
        params = trainer.params(run)
        params["table"] = np.pad(params["table"], ((0, 100), (0, 0)), constant_values=1)
        run = train(trainer, trainer.replace(run, params, **keys), data)
        keys["vocabularies"] = trainer.vocabularies(run)
        run = trainer.init(*trainer.unwrap(run, donate=donate), **keys)
        results.append(train(trainer, run, data))
    assert shapes_on_host(results[0]) == [(ROWS + 100, WIDTH)] * 4
    assert_close(*results)


@pytest.mark.sweep
def test_no_method_has_a_whole_table_on_the_device(tmp_path, monkeypatch):
    """A CPU could compute on the host's arrays, so this reads each program that is compiled."""
    monkeypatch.setattr("jaxops.training.offload._CHUNK_VALUES", 2**12)
    monkeypatch.setattr("jaxops.storage.hashing._CHUNK_BYTES", 2**16)
    monkeypatch.setattr(quantize, "_CHUNK_VALUES", 2**16)
    loss, tx, _, dtype, options = CASES["raw ids"]
    trainer, data = trainers(loss, tx, **options)[0], batches(2, is_raw=True)
    whole = re.compile(r"<2000[01]3x8x")

    def check(result):
        on_device = (x for x in jax.live_arrays() if x.sharding.memory_kind != memory.HOST)
        assert not {(200_003, WIDTH), (200_013, WIDTH)} & {x.shape for x in on_device}
        return result

    with dumping_programs(tmp_path):
        run = check(train(trainer, trainer.init(start((200_003, WIDTH), dtype)), data))
        marks, old = jaxops.fingerprints(run), through_pickle(run)
        run, _ = check(trainer.evaluate(train(trainer, run, data), loss, ids=data[0]))
        changes, _ = check(jaxops.changes_since(run, marks))
        run = check(train(trainer, jaxops.apply_changes(old, changes), data))
        check(jaxops.quantize_rows(trainer.params(run, averaged=True)["table"]))
        for donate in (False, True):
            keys = {"vocabularies": trainer.vocabularies(run), "donate": donate}
            run = check(trainer.init(*check(trainer.unwrap(run, donate=donate)), **keys))
            run = check(trainer.replace(run, start((200_013, WIDTH), dtype), **keys))
    lines = [x for path in tmp_path.glob("*.mlir") for x in path.read_text().splitlines()]
    uses = (
        re.search(r"[a-z]+\.[a-z_]+|call|return|\^bb|\}\)", x) for x in lines if whole.search(x)
    )
    handing_on = {"func.func", "stablehlo.while", "stablehlo.return", "call", "func.call", "return"}
    assert {x[0] for x in uses} - handing_on - {"})"} == {"stablehlo.custom_call"}


@contextlib.contextmanager
def dumping_programs(folder):
    jax.config.update("jax_dump_ir_to", str(folder))
    try:
        yield
    finally:
        jax.config.update("jax_dump_ir_to", "")


def tied(params, ids):
    return jnp.sum(params["table"][ids] @ params["table"].T)


def test_a_dense_use_is_refused_with_its_line_and_the_run_lives_on():
    (ours, plain), (ids,) = trainers(), batches(1)
    run, remedy = trained(ours), r"test_offload\.py.*leave (it|.* table) out of offload"
    with pytest.raises(ValueError, match=remedy):
        ours.evaluate(run, tied, ids)
    with pytest.raises(ValueError, match=remedy):
        trainers(tied)[0].step(run, ids)
    assert_same(run, trained(plain))


def test_an_optimizer_that_passes_over_the_whole_table_is_refused():
    trainer = trainers(tx=optax.chain(jaxops.lazy(ADAMW), optax.ema(0.9)))[0]
    with pytest.raises((TypeError, ValueError), match=r"offload|outside"):
        trained(trainer)


@pytest.mark.parametrize(
    ("picked", "dtype", "error", "message"),
    [
        ("w", "float32", ValueError, r"offload picks params\['w'\], which is not among tables"),
        ("tabel", "float32", ValueError, "offload"),
        (3, "float32", TypeError, "offload"),
        ("table", "complex64", TypeError, "must be float32, bfloat16 or float16"),
    ],
)
def test_bad_settings_get_a_clear_error(picked, dtype, error, message):
    with pytest.raises(error, match=message):
        jaxops.Trainer(bags, jaxops.lazy(ADAMW), "table", offload=picked).init(start(dtype=dtype))


def test_a_mesh_is_refused_and_so_is_a_jit_that_would_copy_the_table():
    trainer, _ = trainers()
    whole = jax.NamedSharding(make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P())
    with pytest.raises(ValueError, match="offload works on one GPU"):
        trainer.init(jax.device_put(start(), whole))
    with pytest.raises(ValueError, match=r"call trainer\.init and trainer\.replace outside jit"):
        jax.jit(trainer.init)(start())
    with pytest.raises(ValueError, match="cannot be copied under jit"):
        jax.jit(trainer.unwrap)(trainer.init(start()))


@pytest.mark.skipif(not IS_ON_CPU, reason="it is about a CPU")
def test_on_a_cpu_it_changes_nothing_and_other_devices_without_the_kernels_refuse():
    with mock.patch.object(offload, "EMULATED", False):
        assert not shapes_on_host(trainers()[0].init(start()))
        with (
            mock.patch.object(jax, "default_backend", return_value="tpu"),
            pytest.raises(ValueError, match="offload needs an NVIDIA GPU"),
        ):
            trainers()[0].init(start())


def test_a_failed_allocation_names_the_limit():
    with (
        mock.patch.object(jax, "device_put", side_effect=jax.errors.JaxRuntimeError("no memory")),
        pytest.raises(jax.errors.JaxRuntimeError, match="XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"),
    ):
        trainers()[0].init(start())
