"""A sum of computed terms whose memory does not grow with their number.

It is a `scan` whose body is rematerialized, so the backward pass stores no term. The function is
traced at every call, because what it closes over may have changed, and the compiled loop is reused
if the trace is identical to a recent one.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import mapped_aval

from jaxops import _checks, _dtypes
from jaxops._tree import FlatTree
from jaxops._types import Aval, Ids, Jaxpr, Leaf, PyTree, Rows, TreeDef
from jaxops.jaxpr.closures import trace_open
from jaxops.jaxpr.compare import are_identical
from jaxops.jaxpr.wide_tangent import wide_tangent
from jaxops.sharding import mesh
from jaxops.sparse.gradients import Gradient
from jaxops.sparse.row_sparse import RowSparse, is_sparse, unchecked


def accumulate_map(fn: Callable[[PyTree], PyTree], xs: PyTree) -> PyTree:
    """The sum of `fn(x)` over the leading axis of `xs`, one term at a time.

    Memory does not depend on the number of terms. That holds for the backward pass too, which
    computes each term again instead of storing it. Half-precision sums run in float32, and so do
    the gradients of half-precision arrays that `fn` closes over.

    Args:
        fn: A function that returns an array, a `RowSparse` or a pytree of them.
        xs: An array, or a pytree of arrays with one leading size. A size of 0 gives zeros.

    Returns:
        The sum, in the terms' dtypes. A `RowSparse` leaf lists the rows of all its terms.

    Raises:
        ValueError: If the leaves of `xs` have no common leading size.
        TypeError: If a term is bool.

    Examples:
        >>> def total(x):
        ...     return jaxops.accumulate_map(lambda i: i * x, jnp.arange(1.0, 101.0))
        >>> print(total(2.0), jax.grad(total)(2.0))
        10100.0 5050.0
    """
    xs = _check_xs(xs)
    item = jax.tree.map(lambda x: mapped_aval(x.shape[0], 0, jax.typeof(x)), xs)
    jaxpr, consts, treedef = trace_open(fn, item)
    return _compiled(fn, jaxpr, treedef)(consts, jax.tree.leaves(xs))


class _Compiled(NamedTuple):
    jaxpr: Jaxpr
    treedef: TreeDef
    run: Callable[..., PyTree]


_RECENT: weakref.WeakKeyDictionary[object, list[_Compiled]] = weakref.WeakKeyDictionary()
_MAX_RECENT = 8


def _compiled(fn: object, jaxpr: Jaxpr, treedef: TreeDef) -> Callable[..., PyTree]:
    """The jitted sum. It is reused while `fn` lives and traces to the same thing."""
    recent: list[_Compiled] = []
    with contextlib.suppress(TypeError):  # Not every callable can be a weak key.
        recent = _RECENT.setdefault(fn, recent)
    for entry in recent:
        if entry.treedef == treedef and are_identical(entry.jaxpr, jaxpr):
            return entry.run
    new = _Compiled(jaxpr, treedef, jax.jit(functools.partial(_sum, jaxpr, treedef)))
    recent[:] = new, *recent[: _MAX_RECENT - 1]
    return new.run


def _check_xs(xs: PyTree) -> PyTree:
    flat = FlatTree("xs", xs)
    if not flat.leaves:
        raise ValueError("xs must hold at least one array")
    first = jnp.shape(flat.leaves[0])
    for path, leaf in zip(flat.paths, flat.leaves, strict=True):
        if not _checks.is_array(leaf) or leaf.ndim == 0:
            raise ValueError(f"xs{path} must be an array with a leading axis, but is {leaf!r}")
        if leaf.shape[0] != first[0]:
            raise ValueError(
                f"xs{path} has leading size {leaf.shape[0]}, but xs{flat.paths[0]} has {first[0]}"
            )
    return flat.unflatten(
        _checks.as_array(f"xs{path}", leaf) if isinstance(leaf, np.ndarray) else leaf
        for path, leaf in zip(flat.paths, flat.leaves, strict=True)
    )


def _is_half(x: Leaf) -> bool:
    return _checks.is_array(x) and _dtypes.is_inexact(x.dtype) and x.dtype.itemsize < 4


def _sum(jaxpr: Jaxpr, treedef: TreeDef, consts: list[jax.Array], xs: list[jax.Array]) -> PyTree:
    wide = [_dtypes.widen(x) if _is_half(x) else None for x in consts]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def compute(x: list[jax.Array]) -> PyTree:
        closure = [
            c if w is None else wide_tangent(c, w) for c, w in zip(consts, wide, strict=True)
        ]
        return jax.tree.unflatten(treedef, jax.core.eval_jaxpr(jaxpr, (), *closure, *x))

    types = jax.tree.unflatten(treedef, [var.aval for var in jaxpr.outvars])
    flat = FlatTree("fn(x)", types, is_leaf=is_sparse)
    for path, leaf in zip(flat.paths, flat.leaves, strict=True):
        _checks.summable(f"fn(x){path}", leaf.dtype)

    def step(totals: PyTree, x: list[jax.Array]) -> tuple[PyTree, PyTree]:
        terms = flat.flatten("fn(x)", compute(x))
        totals = [
            t if t is None else t + _dtypes.widen(y) for t, y in zip(totals, terms, strict=True)
        ]
        return totals, [(y.indices, y.values) if is_sparse(y) else None for y in terms]

    def finish(leaf: Aval | RowSparse, total: jax.Array, rows: tuple[Ids, Rows]) -> Gradient:
        if not is_sparse(leaf):
            return total.astype(leaf.dtype)
        ids, values = (lax.collapse(mesh.retype(x), 0, 2) for x in rows)
        return unchecked(ids, values, leaf.shape)

    zeros: PyTree = [
        None
        if is_sparse(leaf)
        else mesh.retype(jnp.zeros(leaf.shape, _dtypes.wide(leaf.dtype)), leaf)
        for leaf in flat.leaves
    ]
    return flat.unflatten(map(finish, flat.leaves, *lax.scan(step, zeros, xs)))
