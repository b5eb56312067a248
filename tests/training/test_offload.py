"""A run is the same whether or not its tables are in the host's memory."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops.sharding import memory
from tests.back_ends import assert_same, needs_cuda, with_cuda_kernels
from tests.helpers import assert_close, sweep

pytestmark = [needs_cuda, pytest.mark.usefixtures("standard_promotion", "cuda_kernels")]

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


@pytest.mark.parametrize("name", sweep(CASES, always=["AdamW on bags", "lazy Adam"]))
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
