"""TensorFlow's contenders, each as a graph, with sparse gradients and all threads."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from harness import Contender, Work, normal

from contenders.with_jax import DENSE_SIZE, EPSILON, LR, MOMENTUM, RHO, init_params

HYPER = {"lr": LR, "rho": RHO, "momentum": MOMENTUM, "epsilon": EPSILON}


def _rms_prop_state(var: np.ndarray) -> dict[str, tf.Variable]:
    values = {"var": var, "ms": np.ones_like(var), "mom": np.zeros_like(var)}
    return {name: tf.Variable(x) for name, x in values.items()}


def _handles(state: dict[str, tf.Variable]) -> dict[str, Any]:
    return {name: variable.handle for name, variable in state.items()}


def sparse_op(work: Work) -> Contender:
    state, grad = _rms_prop_state(work.table()), tf.constant(normal(work.ids, work.width))

    @tf.function
    def step(grad: tf.Tensor, ids: tf.Tensor) -> None:
        rows, position = tf.unique(ids)
        sums = tf.math.unsorted_segment_sum(grad, position, tf.size(rows))
        tf.raw_ops.ResourceSparseApplyRMSProp(**_handles(state), **HYPER, grad=sums, indices=rows)

    inputs = map(tf.constant, work.batches())
    return Contender(lambda ids: step(grad, ids), inputs, state["var"].numpy)


def dense_op() -> Contender:
    state, grad = _rms_prop_state(normal(DENSE_SIZE)), tf.constant(normal(DENSE_SIZE, seed=1))

    @tf.function
    def step(grad: tf.Tensor) -> None:
        tf.raw_ops.ResourceApplyRMSProp(**_handles(state), **HYPER, grad=grad)

    return Contender(lambda _: step(grad), result=state["var"].numpy)


def training(work: Work) -> Contender:
    table, layer = variables = [tf.Variable(x) for x in init_params(work).values()]
    optimizer = tf.compat.v1.train.RMSPropOptimizer(LR, RHO, MOMENTUM, EPSILON)

    @tf.function
    def step(ids: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            left, right = (tf.gather(table, half) for half in tf.split(ids, 2))
            loss = tf.reduce_mean(tf.nn.softplus(tf.reduce_sum((left @ layer) * right, axis=1)))
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    return Contender(step, map(tf.constant, work.batches()), table.numpy)


def accumulator(work: Work, count: int) -> Contender:
    """The accumulator is right only for sorted, distinct ids, so the graph makes them so."""
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        stack = v1.placeholder(tf.int32, (count, work.ids))
        values = v1.Variable(normal(work.ids, work.width))
        held = v1.SparseConditionalAccumulator(tf.float32, (work.rows, work.width))
        applies = []
        for ids in tf.unstack(stack):
            rows, position = tf.unique(ids)
            order = tf.argsort(rows)
            position = tf.gather(tf.math.invert_permutation(order), position)
            sums = tf.math.unsorted_segment_sum(values, position, tf.size(rows))
            rows = tf.cast(tf.gather(rows, order), tf.int64)
            applies.append(held.apply_grad(rows, sums, local_step=2**62))
        with tf.control_dependencies(applies):
            mean = held.take_grad(count).values
        session = v1.Session()
        session.run(values.initializer)
    run, last = session.make_callable(mean, [stack]), {}
    return Contender(
        lambda ids: last.update(mean=run(ids)), work.stacks(count), lambda: last["mean"]
    )


def hash_table(num_rows: int, batches: Iterator[np.ndarray]) -> Contender:
    """Looks ids up, and gives each new one the next row. It never evicts, so it gets room."""
    table = tf.lookup.experimental.DenseHashTable(
        tf.int64, tf.int64, -1, empty_key=-1, deleted_key=-2, initial_num_buckets=8 * num_rows
    )

    @tf.function
    def admit(ids: tf.Tensor) -> tf.Tensor:
        rows = table.lookup(ids)
        missing = tf.where(rows < 0)
        new, position = tf.unique(tf.gather_nd(ids, missing))
        given = table.size() + tf.range(tf.size(new, tf.int64))
        table.insert(new, given)
        return tf.tensor_scatter_nd_update(rows, missing, tf.gather(given, position))

    return Contender(admit, map(tf.constant, batches))


def sum_of(terms: list[np.ndarray]) -> Contender:
    inputs = [tf.constant(x) for x in terms]
    return Contender(lambda _: tf.add_n(inputs), result=lambda: tf.add_n(inputs))
