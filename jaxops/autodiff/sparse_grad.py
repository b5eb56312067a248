"""Gradients that are row-sparse for the tables of an unmodified model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops import _boxes, _checks, _dtypes
from jaxops._tree import Layout, pick_tables
from jaxops._types import Array, Axes, Jaxpr, Leaf, Params, PyTree, Rows, Scalar, Table, Tables
from jaxops.autodiff.program import DenseUse, Listing, Site, View, materialize
from jaxops.autodiff.rewrite import rewrite
from jaxops.kernels import mesh
from jaxops.kernels.after import after
from jaxops.kernels.batch import Batch, collapse, join
from jaxops.sparse.collectives import gather_batch
from jaxops.sparse.row_sparse import from_batch, table_shape
from jaxops.tracing.primitives import has_tangent

_OUTSIDE = "look rows up outside the {} function, or leave it out of tables"
_REMEDIES = {
    "custom_jvp_call": _OUTSIDE.format("custom_jvp"),
    "custom_vjp_call": _OUTSIDE.format("custom_vjp"),
    "CustomJVPTraced": _OUTSIDE.format("custom_jvp"),
    "CustomVJPTraced": _OUTSIDE.format("custom_vjp"),
    "while": "a while loop has no reverse derivative, so use scan, or fori_loop with fixed bounds",
    "shard_map": "take the gradient inside the shard_map, or leave it out of tables",
}


def value_and_sparse_grad(
    fun: Callable[..., Any], tables: Tables, *, has_aux: bool = False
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

    Returns:
        A function with the arguments of `fun` that returns `(loss, grads)`, or
        `((loss, aux), grads)`. `grads` has the structure of the first argument, with None for any
        leaf that is not floating or complex.

    Raises:
        ValueError: When called, if `tables` matches nothing or the loss uses a table densely.
        TypeError: When called, if the loss is not a real scalar, or a param is a `jax.Ref`.

    Examples:
        >>> def loss(params, ids):
        ...     return params["embedding"][ids].sum()
        >>> grad_fn = jaxops.value_and_sparse_grad(loss, tables="embedding")
        >>> value, grads = grad_fn({"embedding": jnp.ones((1000, 2))}, jnp.array([7, 3]))
        >>> print(value, grads["embedding"].indices)
        4.0 [7 3]
    """
    if not callable(fun):
        raise TypeError(f"fun must be callable, but is a {type(fun).__name__}")
    has_aux = _checks.flag("has_aux", has_aux)

    @functools.wraps(fun, updated=())
    def value_and_grad(params: Params, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        def loss_and_aux(params: Params) -> tuple[Scalar, PyTree]:
            return _check_result(fun(params, *args, **kwargs), has_aux)

        (loss, aux), grads = _differentiate(loss_and_aux, params, tables)
        return ((loss, aux) if has_aux else loss), grads

    return value_and_grad


def sparse_grad(
    fun: Callable[..., Any], tables: Tables, *, has_aux: bool = False
) -> Callable[..., PyTree]:
    """`jax.grad`, with a `RowSparse` gradient for each table. See `value_and_sparse_grad`.

    Returns:
        A function with the arguments of `fun` that returns `grads`, or `(grads, aux)`.

    Examples:
        >>> grad_fn = jaxops.sparse_grad(lambda table: 3 * table[2], tables=True)
        >>> print(grad_fn(jnp.ones(4)).to_dense())
        [0. 0. 3. 0.]
    """
    value_and_grad = value_and_sparse_grad(fun, tables, has_aux=has_aux)

    @functools.wraps(fun, updated=())
    def grad(params: Params, /, *args: Any, **kwargs: Any) -> PyTree:
        value, grads = value_and_grad(params, *args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return grad


def _check_result(result: PyTree, has_aux: bool) -> tuple[Scalar, PyTree]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"with has_aux, fun must return (loss, aux), but returned {result}")
    loss, aux = result if has_aux else (result, None)
    if not (_is_differentiable(loss) and jnp.ndim(loss) == 0 and not jnp.iscomplexobj(loss)):
        raise TypeError(f"fun must return a real scalar loss, but returned {loss}")
    return loss, aux


def _is_differentiable(x: Leaf) -> bool:
    if isinstance(x, jax.Array):
        return has_tangent(jax.typeof(x))
    if contents := _boxes.contents(x):
        return any(map(has_tangent, contents))
    return _dtypes.is_inexact(x.dtype) if _checks.is_array(x) else isinstance(x, float | complex)


def _differentiate(
    fun: Callable[[PyTree], tuple[Scalar, PyTree]], params: Params, tables: Tables
) -> tuple[tuple[Scalar, PyTree], PyTree]:
    layout = Layout("params", params)
    table_at, dense_at = _sort_leaves(layout, tables)
    arrays = [jnp.asarray(_boxes.unboxed(layout.leaves[i])) for i in table_at]
    dense = [layout.leaves[i] for i in dense_at]
    jaxpr, rebuild_aux = _trace(fun, layout, table_at, dense_at)

    views = [View(table) for table in range(len(arrays))]
    live = [True] + [False] * (len(jaxpr.out_avals) - 1)
    try:
        program = rewrite(jaxpr, [*views, *[None] * len(dense)], live)
    except DenseUse as use:
        raise ValueError(
            f"params{layout.paths[table_at[use.table]]} is used densely by {use.operation} at "
            f"{use.line or 'an unknown line'}; "
            + _REMEDIES.get(use.operation, "leave it out of tables, or stop_gradient that use")
        ) from None

    def run(dense: list[Array], zeros: list[jax.Array]) -> tuple[jax.Array, tuple[list, list]]:
        results, ids = program.run(arrays, [*views, *dense], zeros)
        loss, *aux = materialize(arrays, results)
        return loss, (aux, ids)

    zeros = [site.zeros(arrays[site.table]) for site in program.sites]
    # allow_int admits the dtypes that are backed by integers, but have a tangent type of their own.
    grad_fn = jax.value_and_grad(run, (0, 1), has_aux=True, allow_int=True)
    (loss, (aux, ids)), (dense_grads, row_grads) = grad_fn(dense, zeros)

    grads = _replace([None] * len(layout.leaves), dense_at, dense_grads)
    parts: list[list[Batch]] = [[] for _ in arrays]
    for site, listing, values in zip(program.sites, ids, row_grads, strict=True):
        parts[site.table].append(_site_gradient(site, listing, values, arrays[site.table]))
    batches = [join(x) if x else _no_rows(t) for x, t in zip(parts, arrays, strict=True)]

    @functools.cache
    def late_zero(axes: Axes) -> jax.Array:
        """Holds the update of a table back until all that read the old one is done."""
        results = loss, aux, dense_grads, [(x.values, x.weights) for x in batches]
        return after(mesh.vary(jnp.int32(0), axes), results)

    for i, table, batch in zip(table_at, arrays, batches, strict=True):
        late_ids = batch.ids + late_zero(mesh.varying_axes(jax.typeof(batch.ids)))
        grads[i] = from_batch(batch.replace(ids=late_ids), table.shape, table.dtype)
    return (loss, rebuild_aux(aux)), layout.unflatten(grads)


def _sort_leaves(layout: Layout, tables: Tables) -> tuple[list[int], list[int]]:
    """The positions of the tables, and of the other leaves that have a gradient."""
    table_at, dense_at = [], []
    for i, is_table in enumerate(pick_tables(tables, layout)):
        name, leaf = f"the table params{layout.paths[i]}", layout.leaves[i]
        _refuse_reference(f"params{layout.paths[i]}", leaf)
        if is_table:
            table_shape(name, _checks.param_like(name, leaf).shape)
            table_at.append(i)
        elif _is_differentiable(leaf):
            dense_at.append(i)
    return table_at, dense_at


def _refuse_reference(name: str, leaf: Leaf) -> None:
    types = [jax.typeof(leaf)] if isinstance(leaf, jax.Ref) else _boxes.contents(leaf) or []
    if any(isinstance(x, jax.ref.AbstractRef) and _dtypes.is_inexact(x.dtype) for x in types):
        raise TypeError(
            f"{name} is a mutable Ref, which has no gradient; pass its value, ref[...], or if it "
            "needs no gradient, pass it in another argument"
        )


def _trace(
    fun: Callable[[PyTree], tuple[Scalar, PyTree]],
    layout: Layout,
    table_at: list[int],
    dense_at: list[int],
) -> tuple[Jaxpr, Callable[[Sequence[Array]], PyTree]]:
    """The jaxpr from some leaves to the loss and the arrays in aux, and how to rebuild aux."""
    aux: Leaf = None
    traced: list[int] = []
    inputs = table_at + dense_at
    boxers = {i: _boxes.boxer(layout.leaves[i]) for i in table_at}

    def flat(*values: Array) -> list[Array]:
        nonlocal aux, traced
        boxed = [boxers[i](x) if i in boxers else x for i, x in zip(inputs, values, strict=True)]
        loss, result = fun(layout.unflatten(_replace(layout.leaves, inputs, boxed)))
        aux = Layout("aux", result)
        traced = [
            i
            for i, leaf in enumerate(aux.leaves)
            if isinstance(leaf, jax.Array) or _boxes.contents(leaf)
        ]
        outputs = [aux.leaves[i] for i in traced]
        aux.leaves = _replace(aux.leaves, traced, [None] * len(traced))
        return [loss, *outputs]

    arrays = (_boxes.unboxed(layout.leaves[i]) for i in table_at)
    jaxpr = jax.make_jaxpr(flat)(*arrays, *(layout.leaves[i] for i in dense_at))
    return jaxpr, lambda values: aux.unflatten(_replace(aux.leaves, traced, values))


def _replace(items: Sequence[Leaf], positions: Sequence[int], values: Sequence[Leaf]) -> list[Leaf]:
    new = dict(zip(positions, values, strict=True))
    return [new.get(i, item) for i, item in enumerate(items)]


def _site_gradient(site: Site, listing: Listing, values: Rows, table: Table) -> Batch:
    batch = Batch(listing.ids, values, listing.bags, listing.weights)
    for _ in site.lengths:
        batch = collapse(batch)
    # Inside shard_map, jax.grad sums over the axes along which the param is the same everywhere.
    shared = site.varying_axes - mesh.varying_axes(jax.typeof(table))
    return gather_batch(batch, tuple(sorted(shared, key=str))) if shared else batch


def _no_rows(table: Table) -> Batch:
    return Batch(jnp.zeros(0, jnp.int32), jnp.zeros((0, *table.shape[1:]), table.dtype))
