"""Rules for the operations that read rows of a table.

A rule is given an equation whose first operand is a table, and how many leading axes of the table
make up a row's id. It says which rows the operation reads, and how to get its result from those
rows alone. It returns None if the operation is no lookup.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.core import primitives as p

from jaxops import _compat
from jaxops._types import Eqn, Ids, Rows
from jaxops.autodiff import gathers
from jaxops.autodiff.reading import Reader, materialize
from jaxops.autodiff.rewritten import Arrays, Operand, Outcome, Rewritten
from jaxops.autodiff.views import View
from jaxops.jaxpr import equations
from jaxops.rows.indexing import per_row
from jaxops.rows.stacks import ravel
from jaxops.sharding import mesh


class Read(NamedTuple):
    ids: Ids
    """The rows to read, all in range."""
    is_listed: jax.Array
    """For each id, False if the operation drops its row's gradient."""
    finish: Callable[[Rows], jax.Array]


class Lookup(NamedTuple):
    num_ids: int
    plan: Callable[..., Read]
    """Given the equation's operands after the table, says which rows to read."""


_Rule = Callable[[Eqn, int], Lookup | None]
_RULES: dict[Primitive, _Rule] = {}


def rule(primitive: Primitive) -> Callable[[_Rule], _Rule]:
    return lambda function: _RULES.setdefault(primitive, function)


def lookup(eqn: Eqn, view: View, is_live: bool) -> Rewritten | None:
    """Rewrites `eqn`, whose first operand is a table; None if it is no lookup."""
    if not (
        found := _RULES[eqn.primitive](eqn, view.row_axes) if eqn.primitive in _RULES else None
    ):
        return None
    result = eqn.outvars[0].aval
    reader = Reader(view, found.num_ids, _compat.varying_axes(result), is_live)

    def run(arrays: Arrays, args: Sequence[Operand], zeros: Sequence[Rows]) -> Outcome:
        operands = materialize(arrays, args[1:])
        with reader.context():
            read = found.plan(*map(mesh.retype, operands))
            rows, listed = reader.read(arrays, read.ids, read.is_listed, zeros)
            if not view.is_plain:
                # Where the gradient is dropped, other params in the deferred work must lose it too.
                rows = jnp.where(per_row(read.is_listed, rows), rows, lax.stop_gradient(rows))
            value = read.finish(rows)
        return [mesh.retype(value, result)], listed

    return Rewritten(run, [None], reader.sites)


@rule(p.gather_p)
def _gather(eqn: Eqn, k: int) -> Lookup | None:
    numbers, sizes, mode = (eqn.params[x] for x in ("dimension_numbers", "slice_sizes", "mode"))
    (table, indices), result = (var.aval for var in eqn.invars), eqn.outvars[0].aval
    if not (gathers.is_known(eqn) and gathers.picks_rows(sizes[k - 1], table.shape[k - 1])):
        return None
    count, height = math.prod(indices.shape[:-1]), math.prod(sizes[:k])
    offsets = ravel(list(np.indices(sizes[:k], np.int32)), table.shape[:k]).reshape(1, height)

    def plan(indices: jax.Array) -> Read:
        starts, is_inside = gathers.starts(eqn, indices)
        ids = ravel(starts[:k], table.shape[:k]).reshape(count, 1) + offsets
        is_listed = jnp.broadcast_to(
            gathers.is_trained(eqn, is_inside).reshape(count, 1), ids.shape
        )

        def finish(rows: Rows) -> jax.Array:
            if result.size == 0:
                return jnp.zeros(result.shape, result.dtype)
            if gathers.is_of_whole_rows(eqn, k):
                return gathers.filled(eqn, rows.reshape(result.shape), is_inside)
            # Gather from a new first axis, on which each window has its own rows.
            own = jnp.arange(count, dtype=jnp.int32).reshape(is_inside.shape)
            if mode != lax.GatherScatterMode.PROMISE_IN_BOUNDS:
                own = jnp.where(gathers.is_trained(eqn, is_inside), own, -1)
            dropped = sorted((*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
            return lax.gather(
                rows.reshape(count, *sizes[:k], *table.shape[k:]),
                jnp.stack([own, *starts[k:]], -1),
                lax.GatherDimensionNumbers(
                    numbers.offset_dims,
                    (0, *(axis + 1 for axis in dropped)),
                    (0, *range(k + 1, table.ndim + 1)),
                ),
                (1, *sizes),
                mode=mode,
                fill_value=eqn.params["fill_value"],
            )

        return Read(ids.ravel(), is_listed.ravel(), finish)

    return Lookup(count * height, plan)


@rule(p.broadcast_in_dim_p)
def _only_row(eqn: Eqn, k: int) -> Lookup | None:
    """flax's `Embed` broadcasts a table that has one row instead of indexing it."""
    shape, axes = eqn.invars[0].aval.shape, _compat.varying_axes(eqn.outvars[0].aval)
    count = math.prod(shape[:k])

    def plan() -> Read:
        def finish(rows: Rows) -> jax.Array:
            return equations.bind(eqn, [mesh.vary(rows.reshape(shape), axes)])[0]

        return Read(jnp.arange(count, dtype=jnp.int32), jnp.ones(count, bool), finish)

    return Lookup(count, plan) if shape[k - 1] == 1 else None
