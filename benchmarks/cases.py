"""Whole steps that between them use every op and transform, to be compiled or run on a device."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
from harness import Work
from jax.sharding import PartitionSpec as P

import jaxops

WIDTH, NUM_IDS = Work.width, Work.ids
TOLERANCE = 0.02
"""For `distance`. A last bit that differs can move a 16-bit value by a whole step."""
ADAMW = optax.adamw(models.LR)
HYPER = models.LR, models.RHO, models.MOMENTUM, models.EPSILON


@dataclasses.dataclass(frozen=True)
class Case:
    """`state = step(state, ids)`, from `init()`, with ids of that shape below `num_rows`."""

    init: Callable[[], Any]
    step: Callable[[Any, jax.Array], Any]
    ids: tuple[int, ...]
    num_rows: int
    dense: "Case | None" = None
    """The same model under dense optax."""
    is_on_mesh: bool = False
    """Whether it needs a mesh with the Explicit axis "x", over which its ids are split."""
    num_devices: int | None = None
    """The size of that mesh, if it is not to have all the devices."""
    source: Callable[[], Iterator[np.ndarray]] | None = None
    """Its batches, if they are not the standard work's."""
    offloaded: tuple[int, ...] | None = None
    """The shape of the floats in its state that are in the host's memory."""

    def start(self) -> Any:
        return self.init() if self.offloaded else jax.jit(self.init)()

    def batches(self) -> Iterator[np.ndarray]:
        source = self.source or Work(self.num_rows, ids=math.prod(self.ids)).batches
        return (x.reshape(self.ids) for x in source())

    @contextlib.contextmanager
    def on(self, devices: Sequence[Any]) -> Iterator[None]:
        """Puts new arrays on the first of the devices, or on a mesh of them all."""
        mesh = jax.sharding.Mesh(np.array(devices), ("x",), (jax.sharding.AxisType.Explicit,))
        with jax.set_mesh(mesh) if self.is_on_mesh else jax.default_device(devices[0]):
            yield

    def placed(self, ids: np.ndarray) -> jax.Array:
        return jax.device_put(ids, P("x") if self.is_on_mesh else None)

    def run(self, step: Callable[[Any, jax.Array], Any]) -> tuple[list[np.ndarray], float]:
        """What five calls of the compiled `step` add to each leaf. That closes a window of four.

        The largest `fit_error` of `exact` comes apart. It is itself mostly rounding, so two runs
        that agree in all else differ in its third digit.
        """
        state = start = self.start()
        for ids in itertools.islice(self.batches(), 5):
            state = step(state, self.placed(ids))
        changes, fit_errors = [], [0.0]
        for (path, new), old in zip(
            jax.tree.leaves_with_path(state), jax.tree.leaves(start), strict=True
        ):
            is_fit = jax.tree_util.keystr(path).endswith(".fit_error")
            (fit_errors if is_fit else changes).append(
                np.asarray(new, float) - np.asarray(old, float)
            )
        return changes, float(np.max(fit_errors))


def distance(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The largest relative difference between the leaves of two runs, in the 2-norm."""
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs]))


def training(
    tx: Any,
    peer: Any,
    shape: tuple[int, ...],
    loss_fn: Any = models.pairs,
    ids: tuple[int, ...] = (NUM_IDS,),
    dtype: str = "float32",
    num_tables: int = 0,
    is_exact: bool = False,
    has_matrix: bool = True,
    **options: Any,
) -> Case:
    is_on_mesh = loss_fn is models.split_lookups

    def table(seed: int) -> jax.Array:
        sharding = P("x") if options.get("keep_sharded") else None
        return 0.1 * jax.random.normal(jax.random.key(seed), shape, dtype, out_sharding=sharding)

    def case(tx: Any, sparse: bool) -> Case:
        def init() -> Any:
            tables = list(map(table, range(num_tables))) or table(0)
            layer = jnp.eye(shape[-1]) if has_matrix else jnp.ones(shape[-1])
            params = {"table": tables, "layer": layer}
            return params, tx.init(params)

        step = models.make_step(tx, sparse, loss_fn, catches_up=is_exact and sparse, **options)
        return Case(init, step, ids, shape[-2], is_on_mesh=is_on_mesh)

    return dataclasses.replace(case(tx, True), dense=case(peer, False))


def keys_of(ids: jax.Array) -> jax.Array:
    """A 64-bit key for each id."""
    return jnp.stack([ids, ids % 3], -1).astype(jnp.uint32)


def with_trainer(case: Case, loss_fn: Any = models.pairs, tx: Any = ADAMW, **options: Any) -> Case:
    """The same model, under a `Trainer`."""
    trainer = jaxops.Trainer(loss_fn, tx, "table", **options)
    given = keys_of if "raw_ids" in options else jnp.asarray
    shape = jax.eval_shape(case.init)[0]["table"].shape if options.get("offload") else None
    return dataclasses.replace(
        case,
        init=lambda: trainer.init(case.init()[0]),
        step=lambda run, ids: trainer.step(run, ids=given(ids))[0],
        offloaded=shape,
    )


def _ops(rows: int) -> dict[str, Case]:
    def arrays(count: int, length: int = rows) -> list[jax.Array]:
        return [jnp.ones((length, WIDTH)) for _ in range(count)]

    def gradient(ids: jax.Array) -> jax.Array:
        return jnp.sin(ids[..., None] + jnp.arange(WIDTH))

    def sums(state: Any, ids: jax.Array) -> Any:
        parts = [jaxops.RowSparse(x, gradient(x), (rows, WIDTH)) for x in ids]
        return jaxops.accumulate_n([state, *parts])

    def accumulate(held: Any, ids: jax.Array) -> Any:
        held = jaxops.sparse_accumulator_apply_gradient(held[0], 2**30, ids, gradient(ids))
        mean, held, _ = jaxops.accumulator_take_gradient(held, 4)
        return held, mean.values

    def accumulator() -> Any:
        held = jaxops.sparse_conditional_accumulator((rows, WIDTH), capacity=4 * NUM_IDS)
        return held, *arrays(1, 4 * NUM_IDS)

    def centered() -> Any:
        var, mg, ms, mom = arrays(4)
        return [var, 0 * mg, ms, mom]

    def dense_op(state: Any, ids: jax.Array) -> Any:
        return list(jaxops.apply_rms_prop(*state[:3], *HYPER, state[3])) + state[3:]

    def sparse_op(state: Any, ids: jax.Array) -> Any:
        return list(jaxops.sparse_apply_centered_rms_prop(*state, *HYPER, gradient(ids), ids))

    return {
        "`accumulate_n`": Case(lambda: arrays(1)[0], sums, (4, NUM_IDS // 4), rows),
        "A sparse accumulator's apply and take": Case(accumulator, accumulate, (NUM_IDS,), rows),
        "`apply_rms_prop`": Case(lambda: arrays(4), dense_op, (NUM_IDS,), rows),
        "`sparse_apply_centered_rms_prop`": Case(centered, sparse_op, (NUM_IDS,), rows),
    }


def _with_raw_ids(case: Case, tx: Any, min_count: int) -> Case:
    """The same training, on ids that first go through a vocabulary."""

    def init() -> Any:
        return case.init(), jaxops.vocabulary(case.num_rows, min_count=min_count)

    def step(state: Any, ids: jax.Array) -> Any:
        rows, vocab, fresh = jaxops.vocabulary_admit(state[1], keys_of(ids))
        values = jnp.sin(jnp.arange(16 * WIDTH).reshape(16, WIDTH)) / 10
        return case.step(jaxops.reset_rows(tx, *state[0], "table", fresh, values), rows), vocab

    return dataclasses.replace(case, init=init, step=step, dense=None)


def all_cases(rows: int, num_devices: int) -> dict[str, Case]:
    """For a table of `rows` rows, which on a mesh are spread over `num_devices`."""
    adagrad, rmsprop = optax.adagrad(models.LR), models.dense_rmsprop()
    lazy, exact = jaxops.lazy(ADAMW), jaxops.exact(ADAMW, "table")
    rowwise = jaxops.rowwise_adagrad(models.LR)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
    rounded, multi_steps = jaxops.stochastic_rounding, optax.MultiSteps(ADAMW, 4)
    finite = functools.partial(optax.apply_if_finite, max_consecutive_errors=3)
    window = functools.partial(
        jaxops.accumulate_gradients, num_required=4, tables="table", capacity=4 * NUM_IDS
    )
    one = functools.partial(training, shape=(rows, WIDTH))
    narrow = functools.partial(one, dtype="bfloat16")
    many = functools.partial(
        training,
        shape=(rows // 10, WIDTH),
        loss_fn=models.many_tables,
        ids=(26, 1024, 4),
        num_tables=26,
    )
    split = functools.partial(
        training,
        shape=(rows - rows % num_devices, WIDTH),
        loss_fn=models.split_lookups,
        ids=(num_devices * NUM_IDS,),
    )
    return _ops(rows) | {
        "`Trainer`, AdamW": with_trainer(one(lazy, ADAMW)),
        "`Trainer`, AdamW on raw ids": with_trainer(
            one(lazy, ADAMW), raw_ids=jaxops.RawIds("ids", "table")
        ),
        "`Trainer`, AdamW in a window of 4": with_trainer(
            one(lazy, multi_steps, loss_fn=models.one_lookup), models.one_lookup, window(exact)
        ),
        "`lazy(adamw)`": one(lazy, ADAMW),
        "`lazy(adamw)`, one lookup": one(lazy, ADAMW, loss_fn=models.one_lookup),
        "`exact(adamw)`": one(exact, ADAMW, is_exact=True),
        "`rmsprop`": one(models.sparse_rmsprop(), rmsprop),
        "`lazy`, clipped": one(jaxops.lazy(clipped), clipped),
        "`apply_if_finite(rmsprop)`": one(finite(models.sparse_rmsprop()), finite(rmsprop)),
        "`lazy(apply_if_finite(adamw))`": one(jaxops.lazy(finite(ADAMW)), finite(ADAMW)),
        "`exact(apply_if_finite(adamw))`": one(
            jaxops.exact(finite(ADAMW), "table"), finite(ADAMW), is_exact=True
        ),
        "`accumulate_gradients(lazy(adamw), 4)`": one(window(lazy), multi_steps),
        "`accumulate_gradients(exact(adamw), 4)`": one(window(exact), multi_steps, is_exact=True),
        "bfloat16, rounded `lazy(adamw)`": narrow(rounded(lazy), ADAMW),
        "bfloat16, rounded `rowwise_adagrad`": narrow(rounded(rowwise), adagrad),
        "bfloat16, that in a window": narrow(
            window(rounded(rowwise)), optax.MultiSteps(adagrad, 4)
        ),
        "float16, rounded `exact(adamw)`": one(
            rounded(exact), optax.adamw(models.LR, eps=1e-4), dtype="float16", is_exact=True
        ),
        "512 bags of 16, `rowwise_adagrad`": one(
            rowwise, adagrad, loss_fn=models.bags, ids=(512, 16)
        ),
        "Ragged bags, `rowwise_adagrad`": one(rowwise, adagrad, loss_fn=models.ragged_bags),
        "Raw ids, `lazy(adamw)`": _with_raw_ids(one(lazy, ADAMW), lazy, 1),
        "Raw ids with `min_count`, `exact(adamw)`": _with_raw_ids(
            one(exact, ADAMW, is_exact=True), exact, 2
        ),
        "A stack of 8, `lazy(adamw)`": training(
            lazy, ADAMW, (8, rows // 8, WIDTH), models.fields, (8, NUM_IDS // 8), row_axes=2
        ),
        "26 tables, `rowwise_adagrad`": many(rowwise, adagrad),
        "A replica on each device, `lazy(adamw)`": split(lazy, ADAMW),
        "`keep_sharded`, `Trainer`": with_trainer(
            split(lazy, ADAMW, keep_sharded=True), models.split_lookups, keep_sharded=True
        ),
        "`keep_sharded`, `lazy(adamw)`": split(lazy, ADAMW, keep_sharded=True),
        "`keep_sharded`, `exact(adamw)`": split(exact, ADAMW, is_exact=True, keep_sharded=True),
    }
