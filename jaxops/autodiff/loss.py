"""Tracing a user's loss as a function of its tables and its other params."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax

from jaxops import _boxes, _checks, _compat, _dtypes
from jaxops._tree import FlatTree
from jaxops._types import Jaxpr, Leaf, PyTree, Scalar
from jaxops.jaxpr.graph import Graph, graph_of
from jaxops.jaxpr.primitives import Trait, has
from jaxops.jaxpr.variables import has_tangent

Loss = Callable[[PyTree], tuple[Scalar, PyTree]]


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


class Traced(NamedTuple):
    jaxpr: Jaxpr
    """From the tables and the other params, to the loss and the arrays in aux."""
    rebuild_aux: Callable[[Sequence[jax.Array]], PyTree]
    is_own: Callable[[Leaf], bool]
    """Whether a value is one of the tracers that the loss computed with."""


def trace_loss(fun: Loss, flat: FlatTree, table_at: list[int], dense_at: list[int]) -> Traced:
    aux: Leaf = None
    trace = None
    traced: list[int] = []
    inputs = table_at + dense_at
    boxers = {i: _boxes.boxer(flat.leaves[i]) for i in table_at}

    def on_leaves(*values: jax.Array) -> list[Leaf]:
        nonlocal aux, traced, trace
        trace = _compat.trace_of(values[0])
        boxed = [boxers[i](x) if i in boxers else x for i, x in zip(inputs, values, strict=True)]
        leaves = replace(flat.leaves, inputs, boxed)
        loss, result = fun(params := flat.unflatten(leaves))
        aux = FlatTree("aux", result)
        _warn_of_changes(params, [*leaves, *aux.leaves])
        traced = [
            i
            for i, leaf in enumerate(aux.leaves)
            if isinstance(leaf, jax.Array) or _boxes.contents(leaf)
        ]
        outputs = [aux.leaves[i] for i in traced]
        aux.leaves = replace(aux.leaves, traced, [None] * len(traced))
        return [loss, *outputs]

    arrays = (_boxes.unboxed(flat.leaves[i]) for i in table_at)
    jaxpr = jax.make_jaxpr(on_leaves)(*arrays, *(flat.leaves[i] for i in dense_at))
    return Traced(
        jaxpr,
        lambda values: aux.unflatten(replace(aux.leaves, traced, values)),
        lambda x: _compat.trace_of(x) is trace,
    )


def check_closures(traced: Traced, grad_fn: Callable[..., PyTree], *args: PyTree) -> None:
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


def _warn_of_changes(params: PyTree, kept: list[Leaf]) -> None:
    """Warns of a leaf of the params that is not in `kept`, those that were given or returned."""
    now, known = FlatTree("params", params), set(map(id, kept))
    lost = [path for path, x in zip(now.paths, now.leaves, strict=True) if id(x) not in known]
    if lost:
        warnings.warn(
            f"fun changed params{lost[0]} in its first argument, which is a copy, so the change is "
            "lost; for a flax nnx model, use jaxops.nnx.value_and_sparse_grad, and for any other, "
            "return the new value with has_aux",
            stacklevel=1,
        )


def replace(items: Sequence[Leaf], positions: Sequence[int], values: Sequence[Leaf]) -> list[Leaf]:
    new = dict(zip(positions, values, strict=True))
    return [new.get(i, item) for i, item in enumerate(items)]
