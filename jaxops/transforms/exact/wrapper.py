"""`exact`: its checks, its state, and the way in and out of a step."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxops import _checks, _dtypes
from jaxops._compat import OPAQUE, is_placeholder, stand_in
from jaxops._static import Static, static
from jaxops._tree import FlatTree, check_row_axes, pick_row_axes, pick_tables
from jaxops._types import Leaf, Params, PyTree, RowAxesSpec, Tables, TreeDef
from jaxops.sharding import mesh
from jaxops.sparse.row_sparse import all_rows, is_sparse
from jaxops.sparse.shapes import table_shape
from jaxops.transforms import nesting, roll_call
from jaxops.transforms.analysis.integers import ignoring_integers
from jaxops.transforms.analysis.row_axes import MixesRows
from jaxops.transforms.analysis.row_step import check_arguments, flatten_gradients
from jaxops.transforms.exact import quotient
from jaxops.transforms.exact.links import locate
from jaxops.transforms.exact.rehearsal import Rehearsed, plain_type, rehearse
from jaxops.transforms.exact.ring import new_ring
from jaxops.transforms.exact.step import exact_step
from jaxops.transforms.exact_state import ExactState, Form, Ring, table_path
from jaxops.transforms.jitting import jit_with_extra_args
from jaxops.transforms.lazy import lazy
from jaxops.transforms.precision import check_precision
from jaxops.transforms.reminder import remind_of_catch_up
from jaxops.transforms.widened import stored
from jaxops.transforms.wrapping import check_state, check_transformation, find_states

_OTHER = "optax.partition to give the tables another optimizer"


def exact(
    inner: optax.GradientTransformation, tables: Tables, *, row_axes: RowAxesSpec = 1
) -> optax.GradientTransformationExtraArgs:
    """Gives the training run of a stock optimizer on dense gradients, at the touched rows' cost.

    A row that a step does not list still gets its weight decay, momentum and averaging, but later:
    when it is next read or listed, all at once. So begin each step with `catch_up`, and call that
    for all rows before you evaluate, export or edit the params.

    The update also carries what rows had missed, so it must be applied unchanged. Put scaling,
    clipping, weight decay and `optax.apply_if_finite` inside `exact`. `accumulate_gradients`
    and `stochastic_rounding` go outside. `update` needs the params.

    Args:
        inner: An optimizer that is linear in a row's param and slots while the row's gradient is
            zero, but for one quotient like Adam's. That is proved from its jaxpr.
        tables: As in `value_and_sparse_grad`. Other leaves go through `inner` as they are. A table
            may also be given a dense gradient, at a dense step's cost.
        row_axes: As in `value_and_sparse_grad`.

    Returns:
        A transformation whose state has these fields, among others. `inner_state` is dense optax's
            after a full `catch_up`. `num_stale` counts the distinct rows of each step whose
            gradient was taken at an old value, and should stay 0. `fit_error` is the largest
            relative error measured in following Adam's quotient; `catch_up` refuses one over 1e-3.

    Raises:
        ValueError: From `init`, if Adam's first rates would give a `fit_error` over 1e-3. From
            `update`, if `inner` is not of that form, as with Lion, AMSGrad, L2 that feeds Adam,
            noise, trust ratios, a scheduled `eps` or 16-bit slots; if a leaf outside `tables` has a
            `RowSparse` gradient; or if a 16-bit table is not inside `stochastic_rounding`.

    Warns:
        UserWarning: If a traced step takes a table's gradient with no `catch_up` before it.

    Examples:
        >>> tx = jaxops.exact(optax.adamw(0.1, weight_decay=1.0), tables=True)
        >>> params = jnp.ones(1000)
        >>> state = tx.init(params)
        >>> for row in (7, 8):
        ...     updates, state = tx.update(jaxops.RowSparse([row], [1.0], (1000,)), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> params, state = jaxops.catch_up(params, state)
        >>> print(*(f"{x:.3f}" for x in params[jnp.array([7, 8, 500])]))
        0.653 0.736 0.810
    """
    return make_exact(check_transformation(inner), tables, check_row_axes(row_axes))


def make_exact(
    inner: optax.GradientTransformationExtraArgs,
    tables: Tables,
    row_axes: RowAxesSpec,
    is_caught_up: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`exact`. With `is_caught_up`, the caller catches up all that an update would have to.

    For a `RowSparse` gradient, that is its rows and the sweep's. For a dense one it is every row,
    and the table then takes the *dense step*: it goes through `inner` as any other param does, and
    its ring stands still.
    """

    @functools.cache
    def rehearsed(treedef: TreeDef, *types: jax.ShapeDtypeStruct) -> dict[int, Rehearsed]:
        flat = FlatTree("params", treedef.unflatten(types))
        return rehearse(inner, flat, _pick(flat, tables, row_axes))

    def init(params: Params) -> ExactState:
        inner_state = inner.init(params)
        counts = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.float32)
        if is_placeholder(params):
            fields = inner_state, *counts, OPAQUE, stand_in(Static)
            return stand_in(ExactState, *fields, finish=_with_rings)
        flat = FlatTree("params", params)
        by_position = rehearsed(flat.treedef, *map(plain_type, flat.leaves))
        leaves, found = [_table(flat, i) for i in by_position], by_position.values()
        roll_call.answer(x.rates for x in found if x.rates)
        rings = tuple(new_ring(x, y.form, y.row_shape) for x, y in zip(leaves, found, strict=True))
        for table, ring in zip(found, rings, strict=True):
            if table.first_step:
                _check_rates(table.first_step, ring.length)
        if leaves:
            counts = jax.tree.map(lambda x: mesh.beside(leaves[0], x), counts)
        return ExactState(inner_state, *counts, rings, static(tuple(x.form for x in found)))

    @jit_with_extra_args
    def step(
        grads: PyTree, state: ExactState, params: Params, /, **extra_args: Any
    ) -> tuple[PyTree, ExactState]:
        flat, rest = flatten_gradients(grads), state
        leaves = flat.flatten("params", params)
        forms = dict(zip(locate(state, flat), state.forms.value, strict=True))
        dense = [i for i in forms if not (is_sparse(flat.leaves[i]) or is_caught_up)]
        for i in dense:
            flat.leaves[i] = all_rows(flat.leaves[i], forms[i].row_axes)

        def update(grads: PyTree, inner_state: optax.OptState, params: Params) -> PyTree:
            nonlocal rest
            if not any(is_sparse(flat.leaves[i]) for i in forms):
                rest = state._replace(count=state.count + 1) if forms else state
                return inner.update(grads, inner_state, params, **extra_args)
            own = state._replace(inner_state=inner_state)
            updates, rest = exact_step(inner, grads, own, params, extra_args, is_caught_up)
            return updates, rest.inner_state

        try:
            updates, new = ignoring_integers(inner.init, update, flat, state.inner_state, params)
        except MixesRows as reason:
            remedy = _remedy(inner, flat.unflatten(flat.leaves), state, params, extra_args)
            raise ValueError(
                f"exact cannot make up for this optimizer's idle steps, because it {reason}. "
                f"{remedy}"
            ) from reason.__cause__
        updates = flat.flatten("inner's updates", updates)
        for i in dense:
            updates[i] = jnp.zeros_like(stored(leaves[i]), updates[i].dtype) + updates[i]
        return flat.unflatten(updates), rest._replace(inner_state=new)

    def update(
        updates: PyTree, state: ExactState, params: Params = None, **extra_args: Any
    ) -> tuple[PyTree, ExactState]:
        check_state(state, ExactState, "jaxops.exact")
        if params is None and state.rings:
            raise ValueError("exact needs the params: call update(grads, state, params)")
        if state.rings and find_states(state.inner_state, optax.LookaheadState):
            raise ValueError(f"exact cannot follow lookahead, which moves every row. Use {_OTHER}")
        if state.rings:
            nesting.check_inside_exact(state.inner_state)
        updates, params = check_arguments(updates, params)
        flat = flatten_gradients(updates)
        _check_gradients(flat, state, params)
        check_precision(updates, params, [flat.paths[i] for i in locate(state, flat)])
        result = step(updates, state, params, **extra_args)
        remind_of_catch_up(updates, state)
        return result

    return optax.GradientTransformationExtraArgs(init, update)


def is_proved(opt_state: optax.OptState) -> bool:
    """Whether `init` found the idle step of each table. If not, an update raises the reason."""
    return all(
        x.terms for own in find_states(opt_state, ExactState).values() for x in own.forms.value
    )


def _pick(flat: FlatTree, tables: Tables, row_axes: RowAxesSpec) -> dict[int, Form]:
    """A form with no terms yet for each table, by its position."""
    if not flat.leaves:
        return {}
    ranks, forms = pick_row_axes(row_axes, flat), {}
    for i in np.flatnonzero(pick_tables(tables, flat)).tolist():
        name, table = f"the table params{flat.paths[i]}", _table(flat, i)
        table_shape(name, table.shape, ranks[i])
        if _dtypes.is_complex(table.dtype):
            raise TypeError(f"{name} is complex, which exact does not take; use jaxops.lazy")
        forms[i] = Form(table_path(flat.paths[i]), ranks[i])
    return forms


def _table(flat: FlatTree, i: int) -> Leaf:
    return _checks.param_like(f"the table params{flat.paths[i]}", flat.leaves[i])


def _check_gradients(flat: FlatTree, state: ExactState, params: Params) -> None:
    forms = dict(zip(locate(state, flat), state.forms.value, strict=True))
    for i, (path, grad) in enumerate(zip(flat.paths, flat.leaves, strict=True)):
        if is_sparse(grad) and i not in forms:
            raise ValueError(
                f"updates{path} is a RowSparse, but is not among exact's tables; give exact the "
                "same tables as value_and_sparse_grad"
            )
    for (i, form), ring in zip(forms.items(), state.rings, strict=True):
        grad, name = flat.leaves[i], f"updates{flat.paths[i]}"
        if grad is None:
            raise ValueError(f"{name} is None, but is one of exact's tables; leave it out of those")
        rows = flat.flatten("params", params)[i].shape[: form.row_axes]
        _checks.same_shape(f"the rows of params{form.path}", rows, "the state", ring.stamps.shape)
        if is_sparse(grad) and grad.row_axes != form.row_axes:
            raise ValueError(f"{name} has row_axes={grad.row_axes}; give exact the same row_axes")


def _check_rates(adam: quotient.AdamTerm, ring_length: int) -> None:
    if (error := quotient.predict_fit_error(adam, ring_length)) > quotient.MAX_FIT_ERROR:
        raise ValueError(
            f"with b1 = {adam.b1:.6g} and b2 = {adam.b2:.6g}, exact would follow Adam's idle steps "
            f"with a relative error of {error:.1e}, and its limit is {quotient.MAX_FIT_ERROR}; "
            "lower b1 or raise b2, or use jaxops.lazy, which leaves idle rows as they are"
        )


def _remedy(
    inner: optax.GradientTransformation,
    grads: PyTree,
    state: ExactState,
    params: Params,
    extra_args: dict[str, Any],
) -> str:
    """What to do with an optimizer that was refused. `lazy` is named only if it takes it."""
    if find_states(state.inner_state, (optax.MultiStepsState, optax.ApplyEvery)):
        return f"To accumulate gradients, use {nesting.ACCUMULATE_AROUND_EXACT}"
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):
            jax.eval_shape(
                lambda: lazy(inner).update(grads, state.inner_state, params, **extra_args)
            )
    except (ValueError, UserWarning):
        return f"Use {_OTHER}"
    return f"Use jaxops.lazy, which leaves idle rows as they are; or {_OTHER}"


def _with_rings(state: ExactState) -> ExactState:
    """Restores the rings' structure after `optax.tree_map_params`.

    That function sees all the rings as one value. If it maps them to a single leaf, such as a
    sharding, then every array of every ring gets that leaf.
    """
    rings = state.rings
    if type(rings) is tuple and all(isinstance(x, Ring) for x in rings):
        return state
    return state._replace(rings=tuple(Ring._make([rings] * 4) for _ in state.forms.value))
