"""Rules for the operations that can wait for a lookup, because they treat each row on its own.

A rule is given an equation, one of its outputs, and how many leading axes of that output make up a
row's id. It returns a `Recipe`, or None if those rows cannot be had apart from the others.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.extend.core import primitives as p

from jaxops import _compat, _dtypes
from jaxops._types import Eqn, Ids, Rows, Shape, Var
from jaxops.autodiff import gathers
from jaxops.autodiff.views import Recipe, Source
from jaxops.jaxpr import equations
from jaxops.jaxpr.primitives import (
    IDENTITIES,
    Trait,
    broadcast_axes,
    has,
    is_understood,
    named_axes,
)
from jaxops.jaxpr.variables import holds_array, is_of, shape_of
from jaxops.rows.indexing import per_row
from jaxops.rows.stacks import ravel, unravel
from jaxops.sharding import mesh

Rule = Callable[[Eqn, int, int], Recipe | None]
_RULES: dict[Primitive | str, Rule] = {}
_WHOLE = Source(0)


def recipe_for(eqn: Eqn, output: int, k: int) -> Recipe | None:
    """The `Rule` for any equation. `k` is the number of row axes."""
    if has(eqn, Trait.KEEPS_VALUES):
        return _same_values(eqn, k) if len(eqn.outvars) == 1 else None
    if eqn.effects or not all(map(_is_numeric, (*eqn.invars, *eqn.outvars))):
        return None
    if rule := _RULES.get(eqn.primitive) or _RULES.get(eqn.primitive.name):
        return rule(eqn, output, k) if is_understood(eqn) else None
    if has(eqn, Trait.ELEMENTWISE):
        return _elementwise(eqn, output, k)
    if eqn.primitive in IDENTITIES or has(eqn, Trait.ALONG_AXES):
        return _along_columns(eqn, output, k)
    return None


def _rule(*primitives: Primitive | str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return register


def _is_numeric(var: Var) -> bool:
    return holds_array(var) and is_of(var, jnp.number, jnp.bool_)


def _shapes(eqn: Eqn, output: int) -> tuple[Shape, Shape]:
    """The shapes of the first operand and of the output."""
    return shape_of(eqn.invars[0]), shape_of(eqn.outvars[output])


def _replayed(
    eqn: Eqn, output: int, k: int, sources: Sequence[Source], **changes: object
) -> Recipe:
    """The recipe that runs the operation itself, on rows reshaped to the rank of their table."""

    def combine(ids: Ids, *operands: jax.Array) -> Rows:
        axes = frozenset().union(*(_compat.varying_axes(jax.typeof(x)) for x in operands))
        args = [
            mesh.vary(lax.expand_dims(x, range(1, k)) if source.row_axes else x, axes)
            for x, source in zip(operands, sources, strict=True)
        ]
        result = lax.squeeze(equations.bind(eqn, args, **changes)[output], range(1, k))
        return jnp.broadcast_to(result, (*ids.shape, *result.shape[1:]))

    return Recipe(sources, combine)


def _moved(result: Shape, operand: Shape, to_operand: Callable[..., Sequence[jax.Array]]) -> Source:
    """The source for an operand whose rows lie at other coordinates than the result's.

    `to_operand` takes coordinates on the result's row axes, and then the operands that are needed
    whole. It gives coordinates on this operand's row axes.
    """

    def move(ids: Ids, *wholes: jax.Array) -> tuple[Ids, jax.Array]:
        wanted = to_operand(unravel(ids, result), *wholes)
        found = [jnp.clip(x, 0, size - 1) for x, size in zip(wanted, operand, strict=True)]
        is_inside = functools.reduce(operator.and_, map(operator.eq, wanted, found))
        return jnp.broadcast_to(ravel(found, operand), ids.shape), is_inside

    return Source(len(operand), move)


def _spread(result: Shape, operand: Shape, axes: Sequence[int]) -> Source:
    """The source for a broadcast operand, whose row axes become these `axes` of the result."""
    if operand and math.prod(operand) == math.prod(result) and list(axes) == sorted(axes):
        return Source(len(operand))
    if math.prod(operand) == 1:
        return _WHOLE
    pairs = list(zip(axes, operand, strict=True))
    return _moved(result, operand, lambda at, *_: [at[i] if n > 1 else 0 for i, n in pairs])


def _same_values(eqn: Eqn, k: int) -> Recipe | None:
    if eqn.primitive is p.convert_element_type_p:
        if not is_understood(eqn):
            return None
        old, new = eqn.invars[0].aval.dtype, eqn.params["new_dtype"]
        is_exact = new in (old, _dtypes.wide(old))
        return Recipe([Source(k)], lambda ids, x: lax.convert_element_type(x, new), is_exact)
    if eqn.primitive is p.stop_gradient_p:
        return Recipe([Source(k)], lambda ids, x: lax.stop_gradient(x))
    return Recipe([Source(k)], lambda ids, x: x, keeps_rows=eqn.primitive is not p.device_put_p)


def _elementwise(eqn: Eqn, output: int, k: int) -> Recipe | None:
    result, shapes = shape_of(eqn.outvars[output]), list(map(shape_of, eqn.invars))
    if len(eqn.outvars) > 1 or any(len(shape) not in (0, len(result)) for shape in shapes):
        return None
    return _replayed(eqn, output, k, [_spread(result[:k], x[:k], range(k)) for x in shapes])


def _along_columns(eqn: Eqn, output: int, k: int) -> Recipe | None:
    rank = max(len(shape_of(x)) for x in (*eqn.invars, *eqn.outvars))
    if min(named_axes(eqn, rank), default=k) < k:
        return None
    return _replayed(eqn, output, k, [Source(k) if shape_of(x) else _WHOLE for x in eqn.invars])


@_rule(p.reshape_p, p.squeeze_p)
def _reshape(eqn: Eqn, output: int, k: int) -> Recipe | None:
    old, new = _shapes(eqn, output)
    own = [i for i in range(1, len(old) + 1) if math.prod(old[:i]) == math.prod(new[:k])]
    if not own:
        return None
    return Recipe([Source(own[0])], lambda ids, x: x.reshape(*ids.shape, *new[k:]), keeps_rows=True)


@_rule(p.broadcast_in_dim_p)
def _broadcast(eqn: Eqn, output: int, k: int) -> Recipe | None:
    (old, new), axes = _shapes(eqn, output), broadcast_axes(eqn, may_transpose=True)
    if axes is None:
        return None
    own = sum(axis < k for axis in axes)
    if any(axis >= k for axis in axes[:own]):
        return None
    source = _spread(new[:k], old[:own], axes[:own])

    def combine(ids: Ids, x: jax.Array) -> Rows:
        rows = x if source.row_axes else jnp.reshape(x, (1, *old[own:]))
        columns = [axis - k + 1 for axis in axes[own:]]
        return lax.broadcast_in_dim(rows, (*ids.shape, *new[k:]), (0, *columns))

    is_reshape = math.prod(old) == math.prod(new) and broadcast_axes(eqn) is not None
    return Recipe([source], combine, keeps_rows=is_reshape and source == Source(own))


@_rule(p.transpose_p)
def _transpose(eqn: Eqn, output: int, k: int) -> Recipe | None:
    (old, new), order = _shapes(eqn, output), eqn.params["permutation"]
    if max(order[:k]) >= k:
        return None
    source = _moved(new[:k], old[:k], lambda at: [at[order.index(i)] for i in range(k)])
    columns = (0, *(axis - k + 1 for axis in order[k:]))
    sources = [Source(k) if sorted(order[:k]) == list(order[:k]) else source]
    return Recipe(sources, lambda ids, x: x.transpose(columns), columns == tuple(sorted(columns)))


@_rule(p.iota_p)
def _iota(eqn: Eqn, output: int, k: int) -> Recipe | None:
    result, axis = eqn.outvars[0].aval, eqn.params["dimension"]

    def combine(ids: Ids) -> Rows:
        position = unravel(ids, result.shape[:k])[axis].astype(result.dtype)
        position = lax.expand_dims(position, range(1, result.ndim - k + 1))
        return jnp.broadcast_to(position, (*ids.shape, *result.shape[k:]))

    return Recipe([], combine) if axis < k else None


def _window(
    old: Shape,
    new: Shape,
    k: int,
    strides: Shape,
    starts: Callable[..., Sequence[Any]],
    n: int,
) -> Recipe:
    """The recipe for a strided slice. `starts` gives its offsets, from the `n` other operands."""

    def to_operand(at: Sequence[jax.Array], *wholes: jax.Array) -> list[jax.Array]:
        return [a + b * c for a, b, c in zip(starts(*wholes), strides, at, strict=False)]

    def combine(ids: Ids, rows: Rows, *wholes: jax.Array) -> Rows:
        for axis, start in list(enumerate(starts(*wholes)))[k:]:
            own, span = axis - k + 1, max((new[axis] - 1) * strides[axis] + 1, 0)
            if new[axis] != old[axis]:
                rows = lax.dynamic_slice_in_dim(rows, start, span, own)
                rows = lax.slice_in_dim(rows, 0, span, strides[axis], own)
        return rows

    source = Source(k) if old[:k] == new[:k] else _moved(new[:k], old[:k], to_operand)
    if n == 0 and strides[0] == 1 and old[1:k] == new[1:k]:
        source = source._replace(shift=starts()[0] * math.prod(old[1:k]))
    is_row_slice = gathers.picks_rows(new[k - 1], old[k - 1])
    return Recipe([source, *[_WHOLE] * n], combine, old[k:] == new[k:], is_row_slice)


@_rule(p.slice_p)
def _slice(eqn: Eqn, output: int, k: int) -> Recipe | None:
    old, new = _shapes(eqn, output)
    strides = eqn.params["strides"] or (1,) * len(old)
    return _window(old, new, k, strides, lambda: eqn.params["start_indices"], 0)


@_rule(p.dynamic_slice_p)
def _dynamic_slice(eqn: Eqn, output: int, k: int) -> Recipe | None:
    old, new = _shapes(eqn, output)

    def starts(*given: jax.Array) -> list[jax.Array]:
        triples = zip(given, old, new, strict=True)
        return [jnp.clip(_dtypes.to_int32(x)[0], 0, a - b) for x, a, b in triples]

    return _window(old, new, k, (1,) * len(old), starts, len(old))


@_rule("split", "unstack")
def _part(eqn: Eqn, output: int, k: int) -> Recipe | None:
    (old, new), axis = _shapes(eqn, output), eqn.params["axis"]
    if axis >= k:
        return _along_columns(eqn, output, k)
    if len(new) < len(old):
        new, k = (*new[:axis], 1, *new[axis:]), k + 1
    start = int(sum(eqn.params["sizes"][:output])) if "sizes" in eqn.params else output
    starts = [start if i == axis else 0 for i in range(len(old))]
    return _window(old, new, k, (1,) * len(old), lambda: starts, 0)


def _block_source(result: Shape, operand: Shape, offsets: Sequence[int]) -> Source:
    """The source for an operand that fills a block of the result's rows, from these offsets on."""
    return _moved(result, operand, lambda at, *_: [a - b for a, b in zip(at, offsets, strict=True)])


@_rule(p.concatenate_p, "stack")
def _join(eqn: Eqn, output: int, k: int) -> Recipe | None:
    new, (axis,) = _shapes(eqn, output)[1], named_axes(eqn, len(shape_of(eqn.outvars[0])))
    is_stack = eqn.primitive is not p.concatenate_p
    if axis >= k:
        return _along_columns(eqn, output, k)
    if is_stack and k == 1:
        return None
    sizes = [1 if is_stack else shape_of(x)[axis] for x in eqn.invars]
    starts = list(itertools.accumulate(sizes, initial=0))

    def source(start: int, size: int) -> Source:
        own = (*new[:axis], size, *new[axis + 1 : k])
        offsets = [start if i == axis else 0 for i in range(k)]
        return _block_source(new[:k], own, offsets)._replace(row_axes=k - is_stack)

    def combine(ids: Ids, rows: Rows, *others: Rows) -> Rows:
        position = unravel(ids, new[:k])[axis]
        for start, other in zip(starts[1:], others, strict=False):
            rows = jnp.where(per_row(position >= start, rows), other, rows)
        return rows

    return Recipe(list(map(source, starts, sizes)), combine)


@_rule(p.pad_p)
def _pad(eqn: Eqn, output: int, k: int) -> Recipe | None:
    (old, new), widths = _shapes(eqn, output), eqn.params["padding_config"]
    if any(between for _, _, between in widths[:k]):
        return None
    source = _block_source(new[:k], old[:k], [before for before, _, _ in widths[:k]])

    def combine(ids: Ids, rows: Rows, fill: jax.Array) -> Rows:
        assert source.move is not None
        rows = lax.pad(rows, fill, [(0, 0, 0), *widths[k:]])
        return jnp.where(per_row(jnp.asarray(source.move(ids)[1]), rows), rows, fill)

    return Recipe([source, _WHOLE], combine)


@_rule(p.dot_general_p)
def _product(eqn: Eqn, output: int, k: int) -> Recipe | None:
    (summed, _), paired = eqn.params["dimension_numbers"]
    changes = {"out_sharding": None}
    if all(tuple(axes[:k]) == tuple(range(k)) for axes in paired):
        return _replayed(eqn, output, k, [Source(k), Source(k)], **changes)
    if paired[0] or min(summed, default=k) < k or len(shape_of(eqn.invars[0])) < k:
        return None
    return _replayed(eqn, output, k, [Source(k), _WHOLE], **changes)


@_rule(p.gather_p)
def _gather(eqn: Eqn, output: int, k: int) -> Recipe | None:
    """A gather that picks columns, or whole tables of a stack. One that picks rows is a lookup."""
    (old, new), sizes = _shapes(eqn, output), eqn.params["slice_sizes"]
    window, own = gathers.window_axes(eqn), len(old) - len(new) + k
    indexed = eqn.params["dimension_numbers"].start_index_map
    if all(window.get(i) == i and sizes[i] == old[i] and i not in indexed for i in range(k)):

        def columns(ids: Ids, rows: Rows, indices: jax.Array) -> Rows:
            changes = {"slice_sizes": (*ids.shape, *[1] * (k - 1), *sizes[k:])}
            recipe = _replayed(eqn, output, k, [Source(k), _WHOLE], **changes)
            return recipe.combine(ids, rows, indices)

        return Recipe([Source(k), _WHOLE], columns)
    has_whole_rows = all(window.get(i) == i - k + own for i in range(k, len(new)))
    if own < 1 or not has_whole_rows or sizes[own:] != old[own:] or not gathers.is_known(eqn):
        return None

    def locate(ids: Ids, indices: jax.Array) -> tuple[Ids, jax.Array]:
        at = unravel(ids, new[:k])
        batch = tuple(x for i, x in enumerate(at) if i not in window)
        given = jnp.broadcast_to(jnp.asarray(indices)[batch], (*ids.shape, len(indexed)))
        starts, is_inside = gathers.starts(eqn, given, batch)
        offsets = {axis: at[i] for i, axis in window.items() if i < k}
        return ravel([starts[i] + offsets.get(i, 0) for i in range(own)], old[:own]), is_inside

    def move(ids: Ids, indices: jax.Array) -> tuple[Ids, jax.Array]:
        ids, is_inside = locate(ids, indices)
        return ids, gathers.is_trained(eqn, is_inside)

    def combine(ids: Ids, rows: Rows, indices: jax.Array) -> Rows:
        is_inside = locate(ids, indices)[1]
        return gathers.filled(eqn, gathers.dropping_gradient(eqn, rows, is_inside), is_inside)

    return Recipe([Source(own, move), _WHOLE], combine)
