"""Finding each table's `Form` in `init`, from an update of made-up arguments.

The state must have its final structure from the start, and that depends on what the optimizer does
with idle rows. So its update is traced once here. Nothing is computed.
"""

import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from jaxops import _boxes, _dtypes
from jaxops._tree import FlatTree
from jaxops._types import Leaf, Params, PyTree, Shape
from jaxops.engine.update import Job, Touched
from jaxops.sparse.row_sparse import unchecked
from jaxops.transforms.exact.proof import find_idle_steps
from jaxops.transforms.exact.step import form_of
from jaxops.transforms.exact_state import Form
from jaxops.transforms.lazy.integers import ignoring_integers
from jaxops.transforms.lazy.row_step import RowStep, flatten_gradients
from jaxops.transforms.lazy.some_rows import trace_update

_NUM_ROWS = 2
_Found = list[tuple[Form, Shape]]


def rehearse(
    inner: optax.GradientTransformationExtraArgs, params: Params, tables: Mapping[int, Form]
) -> _Found:
    """Each table's form, and the shape of its factors.

    `tables` has a form with no terms for each table, by its position. Those come back if the update
    fails, since the real one will then fail too, with the better error.
    """
    types = jax.tree.map(_plain_type, params)
    keywords: set[str] = set()
    while True:
        try:
            return _rehearse(inner, types, tables, dict.fromkeys(keywords, 0.0))
        except Exception as error:
            # optax has no way to declare a required extra argument, such as the loss.
            if (missing := _missing_keywords(error)) <= keywords:
                return [(form, ()) for form in tables.values()]
            keywords |= missing


def _plain_type(x: Leaf) -> jax.ShapeDtypeStruct:
    x = _boxes.unboxed(x)
    return jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x))


def _missing_keywords(error: Exception) -> set[str]:
    is_missing = isinstance(error, KeyError) or "required keyword-only" in str(error)
    return set(re.findall(r"'(\w+)'", str(error))) if is_missing else set()


def _rehearse(
    inner: optax.GradientTransformationExtraArgs,
    types: Params,
    tables: Mapping[int, Form],
    extra_args: dict[str, float],
) -> _Found:
    found: _Found = []

    def gradient(i: int, x: jax.Array) -> Leaf:
        if i not in tables:
            return x if _dtypes.is_inexact(x.dtype) else None
        rows = jnp.zeros((_NUM_ROWS, *x.shape[tables[i].row_axes :]), x.dtype)
        return unchecked(jnp.zeros(_NUM_ROWS, jnp.int32), rows, x.shape)

    def run(params: Params, extra_args: dict[str, jax.Array]) -> None:
        def update(grads: PyTree, state: optax.OptState, params: Params) -> PyTree:
            step = RowStep(inner, grads, state, params)
            arguments = step.arguments([_any_rows(job) for job in step.jobs])
            traces = trace_update(lambda *x: inner.update(*x, **extra_args), arguments)
            for form, job, idle in zip(
                tables.values(), step.jobs, find_idle_steps(step, traces), strict=True
            ):
                rank = job.grad.values.ndim - 1
                found.append((form_of(form.path, step, job, idle), idle.row_shape(rank)))
            return grads, state

        flat = FlatTree("params", params)
        grads = flat.unflatten(gradient(i, x) for i, x in enumerate(flat.leaves))
        ignoring_integers(inner.init, update, flatten_gradients(grads), inner.init(params), params)

    jax.eval_shape(run, types, extra_args)
    return found


def _any_rows(job: Job) -> Touched:
    def rows(x: jax.Array) -> jax.Array:
        return job.with_rank(jnp.zeros((_NUM_ROWS, *x.shape[len(job.id_shape) :]), x.dtype))

    is_real = jnp.ones(_NUM_ROWS, bool)
    return Touched(job.with_rank(job.grad.values), jax.tree.map(rows, job.tables), is_real)
