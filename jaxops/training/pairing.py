"""Holding each lookup by a feature's rows to what the rows mean.

A lookup in a param outside the feature's `RawIds` is refused. Such a param is not reset for a new
key, which would inherit the values of the key that it evicted, and it may even be too short. Keys
that no vocabulary has turned into rows are refused in the same way. Rows that are computed with, as
in `bins[bin_of[item]]`, may rightly go anywhere.

A lookup that may meet `PAD` is replaced by one that gives zeros there. JAX would give the last row,
or NaN.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives as p

from jaxops import _boxes
from jaxops._tree import FlatTree
from jaxops._types import Eqn, Ids, Leaf, Params, Var
from jaxops.autodiff.expansions import expand_sparse_product
from jaxops.autodiff.loss import TracedLoss
from jaxops.jaxpr import equations
from jaxops.jaxpr.dataflow import Number
from jaxops.jaxpr.graph import graph_of
from jaxops.jaxpr.variables import is_of, shape_of
from jaxops.rows.indexing import PAD
from jaxops.rows.pool import pool_one
from jaxops.rows.read import read
from jaxops.sharding import mesh
from jaxops.training.origins import Follower, Mark, Marks, OneHot, Origin, of_param
from jaxops.training.raw_ids import Table

_Mode = lax.GatherScatterMode


class Feature(NamedTuple):
    name: str
    vocabulary: int | None
    """None for an argument that looks like keys, but that no `RawIds` names."""
    rows: Ids
    is_padded: bool


class _Rows(NamedTuple):
    """The kind of a feature's mark. Any other integers, which may be `PAD`, have None."""

    vocabulary: int | None
    is_padded: bool


def pair_lookups(
    fun: TracedLoss,
    params: Params,
    batch: Sequence[Leaf],
    features: Sequence[Feature],
    tables: list[list[Table]],
) -> TracedLoss:
    """`fun`, checked and changed. Its `batch` holds the rows. `tables` are each vocabulary's."""
    if not tables:
        return fun
    flat = FlatTree("params", params)
    owners = {x.path: i for i, own in enumerate(tables) for x in own}

    def of_input(i: int) -> Origin:
        """The kind of a param's axis is the vocabulary that gives it out, or None."""
        path, shape = flat.paths[i], jnp.shape(_boxes.unboxed(flat.leaves[i]))
        return of_param(shape, f"params{path}", lambda axis: None if axis else owners.get(path))

    def of_constant(var: Var, value: Leaf, number: Number) -> Origin:
        marks = {
            Mark(True, _Rows(x.vocabulary, x.is_padded)): x.name
            for x in features
            if x.rows is value
        }
        may_be_pad = is_of(var, np.integer) and number in (None, PAD)
        return Origin(marks or ({Mark(True, None): ""} if may_be_pad else {}), number)

    def check(eqn: Eqn, operands: list[Origin], may_replace: bool) -> None:
        for rows, ids in (*_indexed_axes(eqn, operands), *_one_hot_axes(eqn, operands)):
            for (axis, param), (mark, feature) in itertools.product(rows.items(), ids.items()):
                if isinstance(mark.kind, _Rows) and not isinstance(axis.kind, OneHot):
                    _check_pair(eqn, mark.kind, feature, axis, param, tables)

    def visit(eqn: Eqn, operands: list[Origin], may_replace: bool) -> Eqn | None:
        check(eqn, operands, may_replace)
        if product := expand_sparse_product(eqn):
            Follower(of_constant, check).follow(product, operands)  # It skips PAD by itself.
        return _without_pad(eqn, operands, may_replace)

    inputs = list(map(of_input, (*fun.views, *fun.dense_at)))
    variables = graph_of(fun.jaxpr).inputs[len(inputs) :]
    inputs += [of_constant(var, x, None) for var, x in zip(variables, batch, strict=True)]
    return fun._replace(jaxpr=Follower(of_constant, visit).follow(fun.jaxpr, inputs)[0])


def _indexed_axes(eqn: Eqn, operands: list[Origin]) -> list[tuple[Marks, Marks]]:
    """For each axis that a lookup picks from, the params that it is an axis of, and its ids."""
    if eqn.primitive is p.gather_p:
        axes, last = eqn.params["dimension_numbers"].start_index_map, eqn.invars[1].aval.ndim - 1
        ids = {axis: operands[1].ids_at(last, column) for column, axis in enumerate(axes)}
    elif eqn.primitive is p.dynamic_slice_p:
        ids = {axis: x.ids_at() for axis, x in enumerate(operands[1:])}
    else:
        ids = (
            {0: operands[1].ids_at()}
            if eqn.primitive in (pool_one.primitive, read.primitive)
            else {}
        )
    return [(operands[0].params_on(axis), own) for axis, own in ids.items()]


def _one_hot_axes(eqn: Eqn, operands: list[Origin]) -> list[tuple[Marks, Marks]]:
    """As `_indexed_axes`, for each axis on which a one-hot code meets another operand."""
    if eqn.primitive is p.dot_general_p:
        pairs = zip(*eqn.params["dimension_numbers"][0], strict=True)
        met = [operands[0].params_on(a) | operands[1].params_on(b) for a, b in pairs]
    elif eqn.primitive in (p.mul_p, p.select_n_p):
        axes = range(len(shape_of(eqn.outvars[0])))
        met = [{k: v for x in operands for k, v in x.params_on(axis).items()} for axis in axes]
    else:
        return []
    return [
        (x, {Mark(True, k.kind.ids): name for k, name in x.items() if isinstance(k.kind, OneHot)})
        for x in met
    ]


def _check_pair(
    eqn: Eqn, ids: _Rows, feature: str, rows: Mark, param: str, tables: list[list[Table]]
) -> None:
    if ids.vocabulary == rows.kind:
        return
    line = equations.user_line([eqn])
    if ids.vocabulary is None:
        raise ValueError(
            f"{feature} seems to hold keys, but is looked up in {param} as it is, at {line}; name "
            f"it among the features of raw_ids[{rows.kind}], or if it holds rows, pass it as int32"
        )
    # A model may put other rows after the table's, where the feature's own do not reach.
    if rows.spans[0].start < tables[ids.vocabulary][0].type.shape[0]:
        raise ValueError(
            f"the rows of {feature} are looked up in {param} at {line}, which is not among the "
            f"tables of raw_ids[{ids.vocabulary}], so a new key would get another key's values "
            "there; add it to those tables, with its rows on its first axis, or look up its own "
            "feature instead. Take joined features apart only with fixed slices"
        )


def _without_pad(eqn: Eqn, operands: list[Origin], may_replace: bool) -> Eqn | None:
    """The equation to take the place of a lookup that may meet `PAD`. Our own skip it already."""
    if eqn.primitive not in (p.gather_p, p.dynamic_slice_p):
        return None
    is_padded = has_other_ids = False
    for rows, ids in _indexed_axes(eqn, operands):
        is_padded |= any(isinstance(x.kind, _Rows) and x.kind.is_padded for x in ids)
        has_other_ids |= any(x.kind is None for x in ids) and any(type(x.kind) is int for x in rows)
    if is_padded and not may_replace:
        raise ValueError(
            f"rows that may be PAD are looked up at {equations.user_line([eqn])}, inside a "
            "function with custom rules, where the lookup cannot be made to give zeros; look "
            "the rows up outside the custom_vjp or custom_jvp function, and pass it the result"
        )
    is_replaced = may_replace and (is_padded or has_other_ids)
    return equations.call_of(eqn, functools.partial(_skipping_pad, eqn)) if is_replaced else None


def _skipping_pad(eqn: Eqn, table: jax.Array, *indices: jax.Array) -> jax.Array:
    """The lookup, with zeros and no gradient for `PAD`. Any other id is treated as before."""
    result, sizes = eqn.outvars[0].aval, eqn.params["slice_sizes"]
    if eqn.primitive is p.gather_p:
        ids, numbers, mode = indices[0], eqn.params["dimension_numbers"], eqn.params["mode"]
    else:
        axes, ids, mode = tuple(range(table.ndim)), jnp.stack(indices), _Mode.CLIP
        numbers = lax.GatherDimensionNumbers(axes, (), axes)
    if jnp.iinfo(ids.dtype).max < PAD:
        return equations.bind(eqn, [table, *indices])[0]
    columns = [ids[..., i] for i in range(ids.shape[-1])]
    is_pad = functools.reduce(jnp.logical_or, (x == PAD for x in columns))
    if mode == _Mode.CLIP:  # It would list the last row in the gradient.
        lasts = (table.shape[axis] - sizes[axis] for axis in numbers.start_index_map)
        columns = [
            jnp.where(is_pad, PAD, jnp.clip(x, 0, last))
            for x, last in zip(columns, lasts, strict=True)
        ]
        rows = lax.gather(table, jnp.stack(columns, -1), numbers, sizes, mode=_Mode.FILL_OR_DROP)
    else:
        (rows,) = equations.bind(eqn, [table, ids])
    rows = jnp.where(lax.expand_dims(is_pad, numbers.offset_dims), jnp.zeros((), rows.dtype), rows)
    return mesh.retype(rows, result)
