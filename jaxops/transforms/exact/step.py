"""One update of `exact`, as a rule for the engine.

The rule catches its rows up, hands them to the optimizer as `lazy` would, and moves the ring on.
The sweep's rows are simply listed, with a zero gradient. An update cannot write the table, so what
the rows had missed is added to the update that it returns.

A `Trainer` has just caught up the listed rows and the sweep's, so its rule leaves that part out.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxops import _checks, _dtypes
from jaxops._tree import map_records
from jaxops._types import Params, PyTree
from jaxops.autodiff.loss import replace
from jaxops.engine.rule import Change, Job, Touched
from jaxops.engine.update import update_rows
from jaxops.lowering.after import after
from jaxops.rows.merge import as_merged
from jaxops.rows.stale import Query, stale_rows
from jaxops.sharding import mesh
from jaxops.sparse.row_sparse import (
    FinalUpdate,
    RowSparse,
    as_kind,
    batch_of,
    from_batch,
    is_sparse,
    rounding_key_of,
)
from jaxops.transforms.analysis.row_step import RowStep, flatten_gradients
from jaxops.transforms.analysis.traces import on_some_rows, trace_update
from jaxops.transforms.exact import quotient, ring
from jaxops.transforms.exact.advance import advance
from jaxops.transforms.exact.links import locate
from jaxops.transforms.exact.proof import IdleStep, find_idle_steps
from jaxops.transforms.exact.rows import STAMPS
from jaxops.transforms.exact_state import ExactState, Form, Ring
from jaxops.transforms.leafwise import PARAM


def exact_step(
    inner: optax.GradientTransformationExtraArgs,
    grads: PyTree,
    state: ExactState,
    params: Params,
    extra_args: dict[str, Any],
    is_caught_up: bool,
) -> tuple[PyTree, ExactState]:
    """The updates and the new state. A table with a dense gradient keeps its ring as it is."""
    flat = flatten_gradients(grads)
    numbers = {i: k for k, i in enumerate(locate(state, flat)) if is_sparse(flat.leaves[i])}
    tables, old_rings = list(numbers), [state.rings[k] for k in numbers.values()]
    forms = [ring.saved_form(state.rings[k], state.forms.value[k]) for k in numbers.values()]
    listed = [flat.leaves[i] for i in tables]
    counts = [None] * len(tables) if is_caught_up else _count_stale(listed, old_rings, forms)
    num_stale = state.num_stale
    for i, own, form, count in zip(tables, old_rings, forms, counts, strict=True):
        flat.leaves[i] = _with_sweep(flat.leaves[i], own, form, count)
        if count is not None:
            num_stale += jnp.minimum(
                mesh.summed_as(count, num_stale), _dtypes.INT32_MAX - num_stale
            )
    step = RowStep(inner, flat.unflatten(flat.leaves), state.inner_state, params)
    dtypes = [x.dtype for i, x in enumerate(flat.flatten("params", params)) if i in numbers]

    def rule(touched: list[Touched]) -> tuple[list[Change], PyTree]:
        pairs = map(_caught_up, touched, step.jobs, old_rings, forms)
        seen, missed = (
            (touched, [None] * len(touched)) if is_caught_up else zip(*pairs, strict=True)
        )
        traces = trace_update(lambda *x: inner.update(*x, **extra_args), step.arguments(seen))
        idle_steps = find_idle_steps(step, traces)
        changes, rest = step.changes(on_some_rows(traces)())
        for job, idle, own, form in zip(step.jobs, idle_steps, old_rings, forms, strict=True):
            _check_form(form_of(form.path, step, job, idle), idle, own, form)
        advanced, fit_error = advance(old_rings, forms, idle_steps)
        changes = list(map(_completed, changes, touched, missed, advanced, dtypes))
        # The stamps are left out, since the engine writes those.
        return changes, (rest, [x[1:] for x in advanced], fit_error)

    jobs = [
        job._replace(tables=job.tables | {STAMPS: own.stamps}) if any(form.terms) else job
        for job, own, form in zip(step.jobs, old_rings, forms, strict=True)
    ]
    updated, (rest, advanced, fit_error) = update_rows(rule, jobs)
    updates, inner_state = step.results(updated, rest)
    rings = [
        Ring(x.tables.get(STAMPS, old.stamps), *new)
        for new, x, old in zip(advanced, updated, old_rings, strict=True)
    ]
    fit_error = jnp.maximum(state.fit_error, _checked_fit(fit_error, forms))
    updates = map_records(lambda x: as_kind(FinalUpdate, x), RowSparse, updates)
    all_rings = tuple(replace(state.rings, list(numbers.values()), rings))
    return updates, ExactState(
        inner_state, state.count + 1, num_stale, fit_error, all_rings, state.forms
    )


def form_of(path: str, step: RowStep, job: Job, idle: IdleStep) -> Form:
    slots = tuple(step.state.paths.index(name) for name in job.tables if name != PARAM)
    return Form(path, len(job.id_shape), slots, idle.terms, idle.quotient)


def _count_stale(
    grads: Sequence[RowSparse], rings: Sequence[Ring], forms: Sequence[Form]
) -> Sequence[jax.Array | None]:
    """How many of each table's listed rows are stale; None if its idle rows do not move."""
    moving = [i for i, form in enumerate(forms) if form.moves_param]
    queries = [Query(rings[i].stamps, rings[i].position, batch_of(grads[i]).ids) for i in moving]
    counts = {i: x.number for i, x in zip(moving, stale_rows(queries), strict=True)}
    return list(map(counts.get, range(len(forms))))


def _with_sweep(grad: RowSparse, own: Ring, form: Form, num_stale: jax.Array | None) -> RowSparse:
    """The gradient with zero rows for the sweep. Writes to its rows wait for `num_stale`."""
    if not any(form.terms):
        return grad
    batch = batch_of(grad)
    batch = batch.replace(ids=after(batch.ids, num_stale))
    if batch.is_merged and batch.is_plain and not mesh.is_on_several(batch.ids):
        # A window's rows are merged already, and a GPU would have to sort them all again.
        batch = as_merged(batch.with_zero_rows(ring.rest_of_sweep(own, batch.ids)))
    else:
        batch = batch.with_zero_rows(ring.sweep(own))
    return from_batch(batch, grad.shape, grad.dtype, rounding_key=rounding_key_of(grad))


def _caught_up(seen: Touched, job: Job, own: Ring, form: Form) -> tuple[Touched, jax.Array | None]:
    """The rows as they are now, and the change that this makes to the param."""
    if STAMPS not in seen.rows:
        return seen, None
    rows = {name: seen.rows[name] for name in job.tables}
    names = list(rows)
    new = ring.missed(own, form, seen.rows[STAMPS], list(rows.values()))
    change = new[0]
    new[0] = rows[PARAM].astype(change.dtype) + change
    return seen._replace(rows=rows | {names[k]: x for k, x in new.items()}), change


def _completed(
    change: Change, seen: Touched, missed: jax.Array | None, advanced: Ring, dtype: jnp.dtype
) -> Change:
    """The optimizer's change, with new stamps, and with what the param had missed."""
    assert change.update is not None
    update, rows = change.update, change.rows
    if missed is not None:
        update = missed + update.astype(missed.dtype)
    if STAMPS in seen.rows:
        rows = rows | {STAMPS: jnp.full_like(seen.rows[STAMPS], advanced.position)}
    return Change(rows, update.astype(dtype))


def _checked_fit(error: jax.Array, forms: Sequence[Form]) -> jax.Array:
    if any(form.quotient for form in forms):
        _checks.report(
            error <= quotient.MAX_FIT_ERROR,
            f"exact's fit of Adam's idle steps is off by over {quotient.MAX_FIT_ERROR}, as it is "
            "if b1 is close to b2, or if b2 or eps changes; state.fit_error has the figure",
        )
    return error


def _check_form(found: Form, idle: IdleStep, own: Ring, form: Form) -> None:
    """Checks that the ring, which `init` made from a trace of its own, has room for the step."""
    row_shape = own.probes.shape[3:]
    fits = (
        (found.slots, len(found.terms)) == (form.slots, len(form.terms))
        and all(set(a) <= set(b) for a, b in zip(found.terms, form.terms, strict=True))
        and found.quotient in (None, form.quotient)
        and all(a in (1, b) for a, b in zip(idle.row_shape(len(row_shape)), row_shape, strict=True))
    )
    if not fits:
        raise ValueError(
            f"this update does more to idle rows of params{form.path} than the state has room for. "
            "Either another optimizer made the state, perhaps with a rate of 0: "
            f"{ring.MOVE_STATE}. Or an extra argument changes what the optimizer computes: give it "
            "a default that has the same effect and shape"
        )
