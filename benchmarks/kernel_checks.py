"""Small calls that between them use every CUDA kernel, and in which XLA rounds nothing.

So each must give the same bits on every GPU as on the tests' emulator. `kernel_digests.json` has
the emulator's, and a GPU that matches them vouches for all that the emulator has been tested with.
"""

import hashlib
import json
import math
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from jaxops.engine.rule import Change, Job
from jaxops.engine.update import update_rows, update_table
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import mix
from jaxops.rows.merge import merge
from jaxops.rows.stale import Query, stale_rows

DIGESTS = pathlib.Path(__file__).with_name("kernel_digests.json")
ROWS = 3000
Check = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function to compile, and its arguments."""


def _bits(seed: int, *shape: int) -> np.ndarray:
    """NumPy does not promise that its own random numbers stay the same."""
    return mix(mix(np.arange(math.prod(shape), dtype=np.uint32)) ^ np.uint32(seed)).reshape(shape)


def _values(seed: int, *shape: int, dtype: Any = np.float32) -> np.ndarray:
    return (_bits(seed, *shape) / 2**31 - 1).astype(np.float32).astype(dtype)


def _ids(seed: int, *shape: int) -> np.ndarray:
    """A fifth of them are row 7, and some are `PAD`."""
    kinds, rows = np.divmod(_bits(seed, *shape).astype(int) % (10 * ROWS), ROWS)
    return np.select([kinds < 2, kinds == 2], [7, jaxops.PAD], rows).astype(np.int32)


def _training(tx: Any, count: int, *widths: int, dtype: Any = np.float32) -> Check:
    """Two steps of a table for each width."""

    def train(tables: Any, ids: Any, rows: Any) -> Any:
        grads = [jaxops.RowSparse(x, y, (ROWS, y.shape[1])) for x, y in zip(ids, rows, strict=True)]
        state = tx.init(tables)
        for _ in range(2):
            updates, state = tx.update(grads, state, tables)
            tables = optax.apply_updates(tables, updates)
        return tables, state

    tables = [_values(i, ROWS, x, dtype=dtype) for i, x in enumerate(widths)]
    rows = [_values(50 + i, count, x, dtype=dtype) for i, x in enumerate(widths)]
    return train, (tables, list(_ids(0, len(widths), count)), rows)


def _special_values(dtype: Any) -> Check:
    """Sums of all pairs, which are rounded to the nearest value."""
    special = np.float32([0, -0.0, 1, 1.00390625, 65519, 3e38, 1e-7, 1e-40, np.inf, np.nan])
    old, new = np.meshgrid(*[np.concatenate([special, -special])] * 2)
    with np.errstate(over="ignore"):
        args = old.astype(dtype), np.arange(len(old), dtype=np.int32), new
    return lambda table, ids, rows: table + jaxops.RowSparse(ids, rows, table.shape), args


def _bags(table: jax.Array, ids: jax.Array, weights: jax.Array, segments: jax.Array | None) -> Any:
    """The bags, and a gradient of their weights."""
    options = {} if segments is None else {"segment_ids": segments, "num_bags": ROWS}
    sums, pull_back = jax.vjp(lambda x: jaxops.embedding_bag(table, ids, x, **options), weights)
    return sums, pull_back(sums)


def _catch_up(table: jax.Array, stamps: jax.Array, factors: jax.Array, ids: jax.Array) -> Any:
    def rule(_: jax.Array, rows: dict[str, jax.Array]) -> Change:
        found = factors.at[rows["stamps"]].get(mode="clip", wrap_negative_indices=False)
        new = {"table": found[:, None] * rows["table"], "stamps": jnp.full_like(rows["stamps"], 3)}
        return Change(new)

    (stale,) = stale_rows([Query(stamps, jnp.int32(3), ids)])
    batch = Batch(stale.ids, jnp.zeros((len(ids), table.shape[1])), is_merged=True)
    arrays = {"table": table, "stamps": stamps}
    return update_table(rule, Job(batch, (ROWS,), arrays)).tables, stale.number


def _count_positive(ids: jax.Array, rows: jax.Array) -> jax.Array:
    """XLA adds up each row's count, which is exact in any order."""

    def rule(touched: Any) -> Any:
        ((grad, _, is_real),) = touched
        return [Change({})], jnp.where(is_real[:, None], (grad > 0).astype(grad.dtype), 0).sum()

    return update_rows(rule, [Job(Batch(ids, rows), (ROWS,), {})])[1]


def _many_tables(tables: Any, ids: Any, slopes: jax.Array) -> Any:
    def loss_fn(tables: Any) -> Any:
        rows = jnp.concatenate(list(map(jaxops.embedding_bag, tables, ids)), 1)
        return jnp.sum(rows * slopes), rows

    grads, rows = jaxops.sparse_grad(loss_fn, True, has_aux=True)(tables)
    tx = jaxops.rowwise_adagrad(0.125)
    return optax.apply_updates(tables, tx.update(grads, tx.init(tables), tables)[0]), rows


def _trained(tx: Any, ids: np.ndarray, **options: Any) -> Check:
    """A `Trainer`'s step for each of the batches of ids, with a gradient that is given."""

    def loss_fn(table: jax.Array, ids: jax.Array, slopes: jax.Array) -> jax.Array:
        return jnp.sum(table[ids] * slopes)

    def train(table: jax.Array, ids: jax.Array, slopes: jax.Array) -> Any:
        trainer = jaxops.Trainer(loss_fn, tx, True, **options)
        step = lambda run, ids: (trainer.step(run, ids=ids, slopes=slopes)[0], None)  # noqa: E731
        run = jax.lax.scan(step, trainer.init(table), ids)[0]
        return run._replace(_held_losses=None)  # XLA has summed those.

    return train, (_values(0, ROWS, 16), ids, _values(1, ids.shape[1], 16))


def _vocabulary(keys: jax.Array, table: jax.Array, values: jax.Array) -> Any:
    """More keys earn a row than the table has."""

    def admit(state: Any, keys: jax.Array) -> Any:
        rows, vocab, fresh = jaxops.vocabulary_admit(state[0], keys, keys[:, 0] % 7 != 0)
        return (
            vocab,
            jaxops.reset_rows(tx, state[1], tx.init(table), True, fresh, values)[0],
        ), rows

    tx = optax.sgd(1.0)
    state, rows = jax.lax.scan(admit, (jaxops.vocabulary(len(table), min_count=2), table), keys)
    return state, rows, jaxops.vocabulary_find(state[0], keys)


def all_checks() -> dict[str, Check]:
    rowwise = jaxops.rowwise_adagrad(0.125, weight_decay=0.25)
    rounded, lazy = jaxops.stochastic_rounding, jaxops.lazy
    table, many = _values(0, ROWS, 32), _ids(1, 70_000)
    segments, weights = _ids(3, len(many)), _values(4, len(many))
    bags = Batch(many, _values(2, ROWS, 32), segments, weights)
    stamps = (_bits(5, ROWS) % 5).astype(np.int32)
    keys = jaxops.as_keys((_bits(8, 5, 2000) % 6000).astype(np.int64) * (2**32 + 1))
    momentum = lazy(optax.sgd(0.125, 0.75))
    window = jaxops.accumulate_gradients(momentum, 3, tables=True, capacity=1500)
    draws = jaxops.RawIds("ids", True, initializer=jax.nn.initializers.uniform(1.0))
    sizes = [(ROWS, 40), (7, 1), (500, 3)]
    tables = [_values(i, rows, 8) for i, (rows, _) in enumerate(sizes)]
    many_ids = [_ids(i, 500, length) % rows for i, (rows, length) in enumerate(sizes)]
    return {
        "Momentum, a short batch": _training(momentum, 2000, 64),
        "Adagrad, a long batch": _training(lazy(optax.adagrad(0.125)), 70_000, 128),
        "Lion, odd widths": _training(lazy(optax.lion(0.125)), 500, 1, 3, 50),
        "Row-wise, tables that share launches": _training(rowwise, 9000, 16, 16, 16, 16),
        "Row-wise, a wide row": _training(rowwise, 300, 1100),
        "Rounded bfloat16": _training(rounded(rowwise), 2000, 64, dtype=jnp.bfloat16),
        "Rounded float16": _training(rounded(rowwise), 2000, 6, dtype=jnp.float16),
        **{
            f"Special values in {x}": _special_values(jnp.dtype(x))
            for x in ("float32", "bfloat16", "float16")
        },
        "Weighted bags": (_bags, (table, many.reshape(-1, 20), weights.reshape(-1, 20), None)),
        "Ragged bags": (_bags, (table, many, weights, segments)),
        "A merge of bags": (lambda batch: merge(batch, ROWS), (bags,)),
        "A catch-up": (_catch_up, (table, stamps, _values(6, 5), many)),
        "A total": (_count_positive, (many[:5000], _values(7, 5000, 24))),
        "Tables of different lengths": (_many_tables, (tables, many_ids, _values(9, 500, 24))),
        "A vocabulary": (_vocabulary, (keys, table[:700], _values(9, 3, 32))),
        "A trainer on raw ids": _trained(momentum, keys, raw_ids=draws),
        "A window that overflows": _trained(window, _ids(10, 8, 900) % ROWS),
    }


def digest(results: Any) -> str:
    """All NaNs count as one."""
    leaves = (np.asarray(x).astype(np.float64) for x in jax.tree.leaves(results))
    data = b"".join(np.where(np.isnan(x), np.nan, x).tobytes() for x in leaves)
    return hashlib.sha256(data).hexdigest()[:16]


def emulated_digests() -> dict[str, str]:
    return json.loads(DIGESTS.read_text("utf-8"))
