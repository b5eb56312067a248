"""Finding each table's `Form` in `init`, from an update of made-up arguments.

The state must have its final structure from the start, and that depends on what the optimizer does
with idle rows. So its update is traced here. Nothing is computed.

A rate that is a JAX array may be another one in the next step, as under `inject_hyperparams`. So
the form leaves room for any value of it, unless only its present value makes the optimizer linear.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxops import _boxes, _dtypes
from jaxops._tree import FlatTree
from jaxops._types import Leaf, Params, PyTree, Shape
from jaxops.engine.rule import Job, Touched
from jaxops.jaxpr.dataflow import known_results
from jaxops.sparse.row_sparse import unchecked
from jaxops.transforms.analysis.integers import ignoring_integers
from jaxops.transforms.analysis.row_axes import MixesRows
from jaxops.transforms.analysis.row_step import RowStep, flatten_gradients
from jaxops.transforms.analysis.traces import on_some_rows, trace_update
from jaxops.transforms.exact.algebra import Factor
from jaxops.transforms.exact.proof import find_idle_steps
from jaxops.transforms.exact.quotient import AdamTerm
from jaxops.transforms.exact.step import form_of
from jaxops.transforms.exact_state import Form
from jaxops.transforms.wrapping import with_required_args

_NUM_ROWS = 2


class Rehearsed(NamedTuple):
    """What was learned of one table."""

    form: Form
    row_shape: Shape = ()
    """The shape of the factors."""
    first_step: AdamTerm | None = None
    """The quotient in the first step of a run, if there is one and its numbers are known."""
    rates: str | None = None


def rehearse(
    inner: optax.GradientTransformationExtraArgs, types: FlatTree, tables: Mapping[int, Form]
) -> dict[int, Rehearsed]:
    """`tables` has a form with no terms for each table, by its position among the params' `types`.

    Those blank forms come back if the optimizer is refused, or refuses these params. No update can
    use such a state: the real one runs its own checks first, and then meets the same error.
    """
    rehearsal = functools.partial(_rehearse, inner, types.unflatten(types.leaves), tables)
    try:
        found = with_required_args(rehearsal) if tables else []
    except (TypeError, ValueError):
        found = list(map(Rehearsed, tables.values()))
    return dict(zip(tables, found, strict=True))


def plain_type(x: Leaf) -> jax.ShapeDtypeStruct:
    x = _boxes.unboxed(x)
    return jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x))


def _rehearse(
    inner: optax.GradientTransformationExtraArgs,
    types: Params,
    tables: Mapping[int, Form],
    extra_args: dict[str, float],
) -> list[Rehearsed]:
    found: list[Rehearsed] = []

    def gradient(i: int, x: jax.Array) -> Leaf:
        if i not in tables:
            return x if _dtypes.is_inexact(x.dtype) else None
        rows = jnp.zeros((_NUM_ROWS, *x.shape[tables[i].row_axes :]), x.dtype)
        return unchecked(jnp.zeros(_NUM_ROWS, jnp.int32), rows, x.shape)

    def run(params: Params, extra_args: dict[str, jax.Array]) -> list[tuple[Factor, ...] | None]:
        rates: list[tuple[Factor, ...] | None] = []

        def update(grads: PyTree, state: optax.OptState, params: Params) -> PyTree:
            step = RowStep(inner, grads, state, params)
            arguments = step.arguments([_any_rows(job) for job in step.jobs])
            traces = trace_update(lambda *x: inner.update(*x, **extra_args), arguments)
            try:
                idle_steps = find_idle_steps(step, traces, reads_arrays=False)
            except MixesRows:
                idle_steps = find_idle_steps(step, traces)
            on_some_rows(traces)
            for form, job, idle in zip(tables.values(), step.jobs, idle_steps, strict=True):
                rank = job.grad.values.ndim - 1
                own = form_of(form.path, step, job, idle)
                found.append(Rehearsed(own, idle.row_shape(rank), rates=idle.rates))
                rates.append(idle.adam and idle.adam[2:])
            return grads, state

        flat = FlatTree("params", params)
        grads = flat.unflatten(gradient(i, x) for i, x in enumerate(flat.leaves))
        ignoring_integers(inner.init, update, flatten_gradients(grads), inner.init(params), params)
        return rates

    closed, result = jax.make_jaxpr(run, return_shape=True)(types, extra_args)
    known = jax.tree.unflatten(jax.tree.structure(result), known_results(closed))
    return [
        own._replace(first_step=AdamTerm(*pair, *x))
        if (pair := own.form.quotient) and None not in x
        else own
        for own, x in zip(found, known, strict=True)
    ]


def _any_rows(job: Job) -> Touched:
    def rows(x: jax.Array) -> jax.Array:
        return job.with_rank(jnp.zeros((_NUM_ROWS, *x.shape[len(job.id_shape) :]), x.dtype))

    is_real = jnp.ones(_NUM_ROWS, bool)
    return Touched(job.with_rank(job.grad.values), jax.tree.map(rows, job.tables), is_real)
