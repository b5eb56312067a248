"""Gradients that are row-sparse for the tables of an unmodified model."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops import _checks
from jaxops._tree import FlatTree
from jaxops._types import Params, PyTree, RowAxesSpec, Scalar, Tables
from jaxops.autodiff.diagnosis import check_sparse, warn_of_stacks
from jaxops.autodiff.differentiate import differentiate, rewrite_loss
from jaxops.autodiff.loss import (
    Options,
    check_options,
    is_differentiable,
    sort_leaves,
    trace_loss,
)
from jaxops.jaxpr.provenance import CATCH_UP, is_outside_scope


def value_and_sparse_grad(
    fun: Callable[..., Any],
    tables: Tables,
    *,
    has_aux: bool = False,
    row_axes: RowAxesSpec = 1,
    skip_zeros: bool = False,
    keep_sharded: bool = False,
) -> Callable[..., tuple[Any, PyTree]]:
    """`jax.value_and_grad`, with a `RowSparse` gradient for each table.

    The gradient lists the rows that `fun` looks up and that can affect the loss, once for each
    lookup. No table-sized array is made. Like `jax.grad`, the result traces `fun` at every call and
    is meant to be used inside `jax.jit`.

    Args:
        fun: A function of the params, and of any other arguments, that returns a real scalar.
        tables: Which leaves of the params are tables: a key name in their paths, several names, a
            boolean prefix tree, or a function from the params to one.
        has_aux: Whether `fun` returns `(loss, aux)`.
        row_axes: How many leading axes make up a row's id: an int, or a dict by key name, with 1
            for the tables that it does not name. A `[fields, rows, width]` stack needs 2.
        skip_zeros: Whether to leave out a lookup whose gradient is all zero, so that masked padding
            and frozen rows get no weight decay and no momentum.
        keep_sharded: Whether each device keeps only the gradient of its own part of the batch. It
            applies to a table whose rows, and not its columns, are split over an Explicit mesh.

    Returns:
        A function with the arguments of `fun` that returns `(loss, grads)`, or
        `((loss, aux), grads)`. `grads` has the structure of the first argument, with None for any
        leaf that is not floating or complex.

    Raises:
        ValueError: When called, if `tables` matches nothing or the loss uses a table densely.
        TypeError: When called, if the loss is not a real scalar, or a param is a `jax.Ref`.

    Warns:
        UserWarning: If `fun` changes its first argument, as a flax nnx model does, or a stacked
            table needs `row_axes` for its gradient to be smaller than itself.

    Examples:
        >>> def loss(params, ids):
        ...     return params["embedding"][ids].sum()
        >>> grad_fn = jaxops.value_and_sparse_grad(loss, tables="embedding")
        >>> value, grads = grad_fn({"embedding": jnp.ones((1000, 2))}, jnp.array([7, 3]))
        >>> print(value, grads["embedding"].indices)
        4.0 [7 3]
    """
    options = check_options(tables, row_axes, skip_zeros, keep_sharded)
    return _transformed(fun, has_aux, options, returns_loss=True)


def sparse_grad(
    fun: Callable[..., Any],
    tables: Tables,
    *,
    has_aux: bool = False,
    row_axes: RowAxesSpec = 1,
    skip_zeros: bool = False,
    keep_sharded: bool = False,
) -> Callable[..., PyTree]:
    """`jax.grad`, with a `RowSparse` gradient for each table. See `value_and_sparse_grad`.

    Returns:
        A function with the arguments of `fun` that returns `grads`, or `(grads, aux)`.

    Examples:
        >>> grad_fn = jaxops.sparse_grad(lambda table: 3 * table[2], tables=True)
        >>> print(grad_fn(jnp.ones(4)).to_dense())
        [0. 0. 3. 0.]
    """
    options = check_options(tables, row_axes, skip_zeros, keep_sharded)
    return _transformed(fun, has_aux, options, returns_loss=False)


def _transformed(
    fun: Callable[..., Any], has_aux: bool, options: Options, *, returns_loss: bool
) -> Callable[..., PyTree]:
    fun, has_aux = _checks.function("fun", fun), _checks.flag("has_aux", has_aux)

    @functools.wraps(fun, updated=())
    def transformed(params: Params, /, *args: Any, **kwargs: Any) -> PyTree:
        def loss_and_aux(params: Params) -> tuple[Scalar, PyTree]:
            return call_loss(lambda params: fun(params, *args, **kwargs), params, has_aux)

        rewritten = rewrite_loss(trace_loss(loss_and_aux, params, *sort_leaves(params, options)))
        check_sparse(rewritten)
        warn_of_stacks(rewritten)
        tables, _ = rewritten.traced.inputs(params)
        # `exact` warns of a gradient that was taken with no `catch_up` before it.
        unready = [view for view, x in tables.items() if is_outside_scope(x, CATCH_UP)]
        (loss, aux), grads = differentiate(
            rewritten, params, (), options.skip_zeros, returns_loss, may_be_stale=unready
        )
        if returns_loss:
            return ((loss, aux) if has_aux else loss), grads
        return (grads, aux) if has_aux else grads

    return transformed


def call_loss(fun: Callable[[Params], Any], params: Params, has_aux: bool) -> tuple[Scalar, PyTree]:
    """The loss and aux of `fun(params)`, after their checks."""
    given = jax.tree.leaves(params)
    loss, aux = check_result(fun(params), has_aux)
    now, kept = FlatTree("params", params), set(map(id, [*given, *jax.tree.leaves(aux)]))
    if lost := [path for path, x in zip(now.paths, now.leaves, strict=True) if id(x) not in kept]:
        warnings.warn(
            f"fun changed params{lost[0]} in its first argument, which is a copy, so the change is "
            "lost; for a flax nnx model, use jaxops.nnx.value_and_sparse_grad, and for any other, "
            "return the new value with has_aux",
            stacklevel=1,
        )
    return loss, aux


def check_result(result: PyTree, has_aux: bool) -> tuple[Scalar, PyTree]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"with has_aux, fun must return (loss, aux), but returned {result}")
    loss, aux = result if has_aux else (result, None)
    if not (is_differentiable(loss) and jnp.ndim(loss) == 0 and not jnp.iscomplexobj(loss)):
        raise TypeError(f"fun must return a real scalar loss, but returned {loss}")
    return loss, aux
