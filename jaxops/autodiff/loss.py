"""Tracing a user's loss as a function of its tables, its other params and its batch."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops import _boxes, _checks, _compat, _dtypes
from jaxops._tree import FlatTree, check_row_axes, pick_row_axes, pick_tables
from jaxops._types import Jaxpr, Leaf, Params, PyTree, RowAxesSpec, Scalar, Table, Tables
from jaxops.autodiff.views import View
from jaxops.jaxpr.graph import Graph, graph_of
from jaxops.jaxpr.primitives import Trait, has
from jaxops.jaxpr.variables import has_tangent
from jaxops.sharding.split import split_of
from jaxops.sparse.shapes import table_shape

Loss = Callable[..., tuple[Scalar, PyTree]]
"""Takes the params and the arrays of a batch, and gives the loss and aux."""


class Options(NamedTuple):
    tables: Tables
    row_axes: RowAxesSpec
    skip_zeros: bool
    keep_sharded: bool


def check_options(
    tables: Tables, row_axes: RowAxesSpec, skip_zeros: bool, keep_sharded: bool
) -> Options:
    flags = _checks.flag("skip_zeros", skip_zeros), _checks.flag("keep_sharded", keep_sharded)
    return Options(tables, check_row_axes(row_axes), *flags)


def is_differentiable(x: Leaf) -> bool:
    if isinstance(x, jax.Array):
        return has_tangent(jax.typeof(x))
    if contents := _boxes.contents(x):
        return any(map(has_tangent, contents))
    return _dtypes.is_inexact(x.dtype) if _checks.is_array(x) else isinstance(x, float | complex)


def refuse_reference(name: str, leaf: Leaf) -> None:
    types = [jax.typeof(leaf)] if isinstance(leaf, jax.Ref) else _boxes.contents(leaf) or []
    if any(isinstance(x, jax.ref.AbstractRef) and _dtypes.is_inexact(x.dtype) for x in types):
        raise TypeError(
            f"{name} is a mutable Ref, which has no gradient; pass its value, ref[...], or if it "
            "needs no gradient, pass it in another argument"
        )


def sort_leaves(
    params: Params, options: Options, watched: Collection[int] = ()
) -> tuple[dict[int, View], list[int]]:
    """The tables by their positions, and the positions of the other leaves that have a gradient."""
    flat, views, dense_at = FlatTree("params", params), dict[int, View](), []
    is_table, row_axes = pick_tables(options.tables, flat), pick_row_axes(options.row_axes, flat)
    for i, (path, leaf) in enumerate(zip(flat.paths, flat.leaves, strict=True)):
        refuse_reference(f"params{path}", leaf)
        if is_table[i]:
            table = _checks.param_like(f"the table params{path}", leaf)
            table_shape(f"the table params{path}", table.shape, row_axes[i])
            split = split_of(table, row_axes[i]) if options.keep_sharded else None
            views[i] = View(table.shape, row_axes[i], i, split=split, lists_every_read=i in watched)
        elif is_differentiable(leaf):
            dense_at.append(i)
    return views, dense_at


class TracedLoss(NamedTuple):
    """It may be run on any params and batch of the types that it was traced for."""

    jaxpr: Jaxpr
    """From the tables, the dense params and the batch, to the loss and the arrays in aux."""
    views: dict[int, View]
    """The tables, by their positions among the leaves of the params."""
    dense_at: list[int]
    paths: Sequence[str]
    rebuild_aux: Callable[[Sequence[jax.Array]], PyTree]
    is_own: Callable[[Leaf], bool]
    """Whether a value is one of the tracers that the loss computed with."""

    def name_of(self, table: View) -> str:
        assert table.table is not None
        return f"params{self.paths[table.table]}"

    def inputs(self, params: Params) -> tuple[dict[View, Table], list[Leaf]]:
        """The tables, and the dense params."""
        leaves = jax.tree.leaves(params)
        tables = {view: jnp.asarray(_boxes.unboxed(leaves[i])) for i, view in self.views.items()}
        return tables, [leaves[i] for i in self.dense_at]


def trace_loss(
    fun: Loss, params: Params, views: dict[int, View], dense_at: list[int], *batch: Leaf
) -> TracedLoss:
    flat, inputs = FlatTree("params", params), [*views, *dense_at]
    aux: Leaf = None
    trace = None
    traced: list[int] = []
    boxers = {i: _boxes.boxer(flat.leaves[i]) for i in views}

    def on_leaves(values: list[jax.Array], *batch: Leaf) -> list[Leaf]:
        nonlocal aux, traced, trace
        trace = _compat.trace_of(values[0])
        boxed = [boxers[i](x) if i in boxers else x for i, x in zip(inputs, values, strict=True)]
        loss, result = fun(flat.unflatten(replace(flat.leaves, inputs, boxed)), *batch)
        aux = FlatTree("aux", result)
        traced = [
            i
            for i, leaf in enumerate(aux.leaves)
            if isinstance(leaf, jax.Array) or _boxes.contents(leaf)
        ]
        outputs = [aux.leaves[i] for i in traced]
        aux.leaves = replace(aux.leaves, traced, [None] * len(traced))
        return [loss, *outputs]

    arrays = (_boxes.unboxed(flat.leaves[i]) for i in views)
    return TracedLoss(
        jax.make_jaxpr(on_leaves)([*arrays, *(flat.leaves[i] for i in dense_at)], *batch),
        views,
        dense_at,
        flat.paths,
        lambda values: aux.unflatten(replace(aux.leaves, traced, values)),
        lambda x: _compat.trace_of(x) is trace,
    )


def check_closures(traced: TracedLoss, grad_fn: Callable[..., PyTree], *args: PyTree) -> None:
    """Refuses a custom derivative rule that closes over a value computed in the loss.

    `grad_fn` runs such rules after the trace of the loss has ended, when the value is gone. JAX
    would report a leaked tracer, but only once the caller's `jit` is done.
    """
    if not any(has(eqn, Trait.CUSTOM_CALL) for x in _within(traced.jaxpr) for eqn in x.eqns):
        return
    graphs = _within(jax.make_jaxpr(grad_fn)(*args))
    consts = (x for graph in graphs for x in graph.constants.values())
    if any(map(traced.is_own, consts)):
        raise ValueError(
            "a custom_vjp or custom_jvp rule closes over a value that is computed in the loss; "
            "make that value an argument of the custom function (for custom_vjp, return it from "
            "fwd as a residual, and None for its gradient), or compute it outside the loss"
        )


def _within(closed: Jaxpr) -> Iterator[Graph]:
    """The graph of a jaxpr, and of every jaxpr inside it."""
    yield (graph := graph_of(closed))
    for eqn in graph.eqns:
        for body in _compat.bodies(eqn):
            yield from _within(body)


def replace(items: Sequence[Leaf], positions: Sequence[int], values: Sequence[Leaf]) -> list[Leaf]:
    new = dict(zip(positions, values, strict=True))
    return [new.get(i, item) for i, item in enumerate(items)]
