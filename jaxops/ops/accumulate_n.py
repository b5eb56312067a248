"""AccumulateNV2: the sum of many terms that are never all in memory."""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import _checks, _dtypes
from jaxops._tree import FlatTree
from jaxops._types import Leaf, PartialShape, PyTree
from jaxops.rows.sum import has_kernel, sum_terms
from jaxops.sparse.gradients import check_gradient
from jaxops.sparse.row_sparse import RowSparse, concatenate, is_sparse, unbatched

# Terms that already exist are added this many at a time, by a kernel that reads each once.
_TERMS_PER_PASS = 64
# Traced terms are left to XLA, which can fuse in what computes them. XLA's fused loops are fastest
# with about this many terms.
_TERMS_PER_CALL = 8
# Under jit, XLA joins those calls into one chain, and its compile time grows with the square of the
# chain. So a long list is stacked and added in loops instead.
_LONG_LIST, _TERMS_PER_LOOP = 512, 128

_Totals = list[jax.Array | None]
"""The dense sum so far for each leaf; None until it has had a dense term."""


def accumulate_n(
    inputs: Iterable[PyTree], shape: Sequence[int | None] | None = None, name: str | None = None
) -> PyTree:
    """The elementwise sum of the inputs: TensorFlow's `AccumulateNV2`. Also `accumulate_n_v2`.

    Terms are added from left to right, so the result is reproducible. Half precision is summed in
    float32 and rounded once. Integers wrap. The sum has forward and reverse derivatives.

    Args:
        inputs: Arrays, `RowSparse` arrays or pytrees of them, all of one structure, shape and
            numeric dtype. An iterator is consumed one item at a time, so that an eager call needs
            memory for one item and the sum. Under `jit`, use `accumulate_map` for that.
        shape: The shape that every leaf must have. None stands for any size. TensorFlow's op does
            not check it.
        name: A `jax.named_scope` for the additions. In this place `tf.math.accumulate_n` has
            `tensor_dtype`, which is not needed here.

    Returns:
        The sum, in the inputs' dtype. A leaf that is sparse in every term is a `RowSparse` that
        lists all their rows.

    Raises:
        ValueError: If there are no inputs, or shapes or structures differ.
        TypeError: If dtypes differ or are bool, or `inputs` is itself an array.

    Examples:
        >>> print(jaxops.accumulate_n(i * jnp.ones(2) for i in range(1, 101)))
        [5050. 5050.]
    """
    if not isinstance(inputs, Iterable) or isinstance(inputs, Mapping) or _checks.is_array(inputs):
        raise TypeError(f"inputs must be a list or an iterator, but is a {type(inputs).__name__}")
    if shape is not None:
        shape = _checks.partial_shape("shape", shape)
        if any(size is not None and size < 0 for size in shape):
            raise ValueError(f"shape must use None for an unknown size, but is {shape}")
    if not (name is None or isinstance(name, str)):
        raise TypeError(
            f"name must be a string, but is {name!r}; there is no tensor_dtype argument"
        )
    is_stream = not isinstance(inputs, list | tuple)
    at_a_time = _terms_at_a_time(inputs) if isinstance(inputs, list | tuple) else 1
    total = None
    # `enumerate` would keep the last item alive while the next is being made.
    for term in inputs:
        if total is None:
            total = _Sum(term, shape, name, in_loops=at_a_time == _TERMS_PER_LOOP)
        if total.num_pending == at_a_time:
            total.add_pending(wait=False)
        total.append(term)
        del term
        if is_stream:
            total.add_pending(wait=True)
    if total is None:
        raise ValueError("inputs must hold at least one term, but is empty")
    return total.result()


def _terms_at_a_time(inputs: Sequence[PyTree]) -> int:
    if len(inputs) > _LONG_LIST:
        return _TERMS_PER_LOOP
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(inputs))
    is_one_pass = not is_traced and any(map(has_kernel, jax.tree.leaves(inputs[:1])))
    return _TERMS_PER_PASS if is_one_pass else _TERMS_PER_CALL


class _Sum:
    """A running sum. Each leaf has a dense total, dense terms not yet added, and sparse terms."""

    def __init__(self, first: PyTree, shape: PartialShape | None, name: str | None, in_loops: bool):
        self.flat = FlatTree("inputs[0]", first, is_leaf=is_sparse)
        self.name, self.in_loops = name, in_loops
        self.types = [
            _term_type(f"inputs[0]{path}", leaf)
            for path, leaf in zip(self.flat.paths, self.flat.leaves, strict=True)
        ]
        self.flat.leaves.clear()  # These would keep the first term in memory.
        for path, (leaf_shape, _) in zip(self.flat.paths, self.types, strict=True):
            if shape is not None and not _checks.shapes_agree(leaf_shape, shape):
                raise ValueError(f"inputs[0]{path} has shape {leaf_shape}, but shape is {shape}")
        self.totals: _Totals = [None] * len(self.types)
        self.pending: list[list[jax.Array]] = [[] for _ in self.types]
        self.sparse: list[list[RowSparse]] = [[] for _ in self.types]
        self.count = self.num_pending = 0

    def append(self, term: PyTree) -> None:
        name = f"inputs[{self.count}]"
        for i, leaf in enumerate(self.flat.flatten(name, term)):
            path, (shape, dtype) = self.flat.paths[i], self.types[i]
            leaf = check_gradient(name + path, leaf, f"an earlier input{path}", shape, dtype)
            if leaf.dtype != dtype:
                raise TypeError(f"{name}{path} has dtype {leaf.dtype}, but inputs[0] has {dtype}")
            if None in shape:
                self.types[i] = leaf.shape, dtype
            if isinstance(leaf, RowSparse):
                self.sparse[i].append(leaf)
            else:
                self.pending[i].append(leaf)
        self.count += 1
        self.num_pending += 1

    def add_pending(self, wait: bool) -> None:
        with self._scope():
            add = _add_in_place if self._owns_totals() else _add_anew
            self.totals = add(self.totals, self.pending, self.in_loops)
        self.pending, self.num_pending = [[] for _ in self.types], 0
        if wait:
            # Dispatch is asynchronous, and every queued addition keeps its term in memory.
            jax.block_until_ready([x for x in self.totals if not isinstance(x, jax.core.Tracer)])

    def result(self) -> PyTree:
        with self._scope():
            rows = [_concatenate_many(parts) if parts else None for parts in self.sparse]
            dtypes = tuple(dtype for _, dtype in self.types)
            # A total's buffer can become the result only if their dtypes agree.
            is_reusable = all(_dtypes.wide(dtype) == dtype for dtype in dtypes)
            finish = _finish_in_place if is_reusable and self._owns_totals() else _finish_anew
            dense = finish(self.totals, self.pending, self.in_loops, rows, dtypes)
        return self.flat.unflatten(r if d is None else d for d, r in zip(dense, rows, strict=True))

    def _owns_totals(self) -> bool:
        """Whether the totals may be donated. Under `grad`, one may be the caller's own buffer."""
        return not any(isinstance(x, jax.core.Tracer) for x in self.totals)

    def _scope(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self.name is None else jax.named_scope(self.name)


def _term_type(name: str, x: Leaf) -> tuple[PartialShape, np.dtype]:
    x = unbatched(name, x) if is_sparse(x) else _checks.as_array(name, x)
    _checks.summable(name, x.dtype)
    return x.shape, x.dtype


def _add(totals: _Totals, pending: list[list[jax.Array]], in_loops: bool) -> _Totals:
    def add(total: jax.Array | None, term: jax.Array) -> jax.Array:
        return _dtypes.widen(term) if total is None else total + _dtypes.widen(term)

    def add_all(total: jax.Array | None, terms: list[jax.Array]) -> jax.Array | None:
        if len(terms) <= _TERMS_PER_CALL:
            return functools.reduce(add, terms, total)
        if not in_loops:
            terms = terms if total is None else [total, *terms]
            return sum_terms(terms, dtype=_dtypes.wide(terms[0].dtype))
        first, rest = add(total, terms[0]), jnp.stack(terms[1:])
        return lax.scan(lambda total, term: (add(total, term), None), first, rest)[0]

    return list(map(add_all, totals, pending))


def _finish(
    totals: _Totals,
    pending: list[list[jax.Array]],
    in_loops: bool,
    rows: list[RowSparse | None],
    dtypes: tuple[np.dtype, ...],
) -> _Totals:
    return [
        None if total is None else (total if sparse is None else sparse + total).astype(dtype)
        for total, sparse, dtype in zip(_add(totals, pending, in_loops), rows, dtypes, strict=True)
    ]


_add_anew = jax.jit(_add, static_argnums=2)
_add_in_place = jax.jit(_add, static_argnums=2, donate_argnums=0)
_finish_in_place = jax.jit(_finish, static_argnums=(2, 4), donate_argnums=0)
_finish_anew = jax.jit(_finish, static_argnums=(2, 4))


def _concatenate_many(parts: list[RowSparse]) -> RowSparse:
    while len(parts) > 1:
        starts = range(0, len(parts), _TERMS_PER_CALL)
        parts = [concatenate(parts[i : i + _TERMS_PER_CALL]) for i in starts]
    return parts[0]
