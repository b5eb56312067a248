"""Contenders written in JAX: jaxops, and optax beside it."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import Bags, Contender, Work, donating, normal, on_device
from models import EPSILON, LR, MOMENTUM, RHO, init_params, make_step

import jaxops

FIRST_SUM_OF_SQUARES = 0.1
DENSE_SIZE = 2**24


def training(work: Work, tx: Any, sparse: bool = True, checked: bool = False) -> Contender:
    params = on_device(init_params(work))
    result = (lambda state: state[0]["table"]) if checked else None
    return donating(make_step(tx, sparse), (params, tx.init(params)), work.batches(), result)


def adagrad(rowwise: bool) -> optax.GradientTransformation:
    if rowwise:
        return jaxops.rowwise_adagrad(LR, FIRST_SUM_OF_SQUARES)
    return jaxops.lazy(optax.adagrad(LR, FIRST_SUM_OF_SQUARES))


def recommender(
    work: Bags, tx: Any, dtype: str = "float32", sparse: bool = True, checked: bool = False
) -> Contender:
    def loss_fn(params: Any, batch: Any) -> jax.Array:
        ids, targets = batch
        pooled = [t[i].astype(float).sum(1) for t, i in zip(params["table"], ids, strict=True)]
        return jnp.sum((jnp.concatenate(pooled, 1) - targets) ** 2)

    params = on_device({"table": [jnp.asarray(x, dtype) for x in work.initial_tables()]})
    result = (lambda state: state[0]["table"][-1]) if checked else None
    step = make_step(tx, sparse, loss_fn)
    contender = donating(step, (params, tx.init(params)), work.batches(), result)
    contender.inputs = zip(contender.inputs, itertools.repeat(on_device(work.targets())))
    return contender


def _rms_prop_state(var: np.ndarray) -> tuple[jax.Array, ...]:
    return on_device(var), jnp.ones(var.shape), jnp.zeros(var.shape)


def sparse_op(work: Work) -> Contender:
    def step(state: Any, item: Any) -> Any:
        return tuple(jaxops.sparse_apply_rms_prop(*state, LR, RHO, MOMENTUM, EPSILON, *item))

    grad = on_device(normal(work.ids, work.width))
    contender = donating(step, _rms_prop_state(work.table()), work.batches(), lambda s: s[0])
    contender.inputs = zip(itertools.repeat(grad), contender.inputs)
    return contender


def _with_dense_gradient(step: Any, state: Any, size: int) -> Contender:
    contender = donating(step, state, iter(()), lambda state: state[0])
    contender.inputs = itertools.repeat(on_device(normal(size, seed=1)))
    return contender


def dense_op() -> Contender:
    def step(state: Any, grad: jax.Array) -> Any:
        return tuple(jaxops.apply_rms_prop(*state, LR, RHO, MOMENTUM, EPSILON, grad))

    return _with_dense_gradient(step, _rms_prop_state(normal(DENSE_SIZE)), DENSE_SIZE)


def dense_updates(tx: Any, size: int = DENSE_SIZE) -> Contender:
    def step(state: Any, grad: jax.Array) -> Any:
        updates, opt_state = tx.update(grad, state[1], state[0])
        return optax.apply_updates(state[0], updates), opt_state

    params = on_device(normal(size))
    return _with_dense_gradient(step, (params, tx.init(params)), size)


def accumulator(work: Work, count: int) -> Contender:
    """`count` applies and a take, with the capacity that no batch can overflow."""

    def step(state: Any, item: Any) -> Any:
        held, (values, stack) = state[0], item
        for ids in stack:
            held = jaxops.sparse_accumulator_apply_gradient(held, held.global_step, ids, values)
        mean, held, _ = jaxops.accumulator_take_gradient(held, count)
        return held, mean.indices, mean.values

    def by_row(state: Any) -> np.ndarray:
        ids, values = map(np.asarray, state[1:])
        return values[np.argsort(ids)[: np.sum(ids != jaxops.PAD)]]

    held = jaxops.sparse_conditional_accumulator((work.rows, work.width), capacity=count * work.ids)
    state = held, jnp.copy(held.sums.indices), jnp.copy(held.sums.values)
    contender = donating(step, state, work.stacks(count), by_row)
    values = on_device(normal(work.ids, work.width))
    contender.inputs = zip(itertools.repeat(values), contender.inputs)
    return contender


def sum_of(terms: list[np.ndarray]) -> Contender:
    inputs = on_device(terms)

    def call(_: Any = None) -> jax.Array:
        return jaxops.accumulate_n(inputs).block_until_ready()

    return Contender(call, result=call)
