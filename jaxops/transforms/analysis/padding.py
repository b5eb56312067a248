"""Running a function on padded rows as if the padding were not there.

A compiled step has a fixed number of rows, of which only some are real. Every reduction
over the rows gets a mask, and anything else that is not known to keep them apart is refused.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives as p

from jaxops import _compat
from jaxops._types import Eqn, Jaxpr, Var
from jaxops.jaxpr import equations
from jaxops.jaxpr.branches import switch_like
from jaxops.jaxpr.graph import graph_of
from jaxops.jaxpr.primitives import IDENTITIES, Trait, has
from jaxops.jaxpr.variables import shape_of
from jaxops.transforms.analysis.row_axes import (
    MixesRows,
    RowAxes,
    is_row_wise,
    paired_equations,
    row_axes,
)


class Padded(NamedTuple):
    """One table's rows: how many there are with the padding, and which are real."""

    length: int
    is_real: jax.Array


_Tables = Mapping[int, Padded]
"""Each table is keyed by its growth."""
_Function = Callable[[Sequence[jax.Array]], Sequence[jax.Array]]


def ignoring_padding(closed: Jaxpr, longer: Jaxpr, tables: _Tables) -> _Function:
    """The jaxpr as a function whose real rows do not depend on the padding.

    Args:
        closed: A trace in which each table has at least two rows.
        longer: A trace with the rows of each table multiplied by its key in `tables`.
        tables: The rows of each table.

    Raises:
        MixesRows: If masks cannot keep the padding out.
    """
    return _rewrite(closed, longer, tables) or graph_of(closed).evaluate


def _rewrite(closed: Jaxpr, closed_longer: Jaxpr, tables: _Tables) -> _Function | None:
    """The jaxpr with masks; None if it needs none."""
    graph, longer = graph_of(closed), graph_of(closed_longer)
    if graph is longer:
        return None
    masked = {a: masked_equation(a, b, tables) for a, b in paired_equations(graph, longer)}
    if not any(masked.values()):
        return None

    def apply(eqn: Eqn, operands: list[jax.Array]) -> Sequence[jax.Array]:
        run = masked[eqn]
        return run(operands) if run else equations.bind(eqn, operands)

    return lambda args: graph.evaluate(args, apply)


def masked_equation(eqn: Eqn, longer: Eqn, tables: _Tables) -> _Function | None:
    """The equation with masks, given its twin in the longer trace; None if it needs none."""
    primitive, name = eqn.primitive, _compat.name_of(eqn)
    if primitive is p.cond_p or has(eqn, Trait.CALL | Trait.CUSTOM_CALL | Trait.WRAPS_BODY):
        return _rewrite_bodies(eqn, longer, tables)
    inputs = list(map(row_axes, eqn.invars, longer.invars))
    outputs = list(map(row_axes, eqn.outvars, longer.outvars))
    if not (outputs and any(inputs + outputs)):
        return None
    if primitive in IDENTITIES:
        return _masked(eqn, inputs, [eqn.params["axes"]], tables)
    if primitive is p.dot_general_p:
        return _masked(eqn, inputs, eqn.params["dimension_numbers"][0], tables)
    verdict = is_row_wise(eqn, inputs, outputs)
    if verdict is None and all(axes in inputs and axes for axes in outputs):
        warnings.warn(
            f"lazy cannot see what {name} does at {equations.user_line([eqn])}. It is given the "
            "touched rows in no set order, among padding, so the result is right only if it "
            "treats each row on its own",
            stacklevel=1,
        )
    elif primitive is p.iota_p and not verdict:
        raise MixesRows("depends on a row's position in the table")
    elif not (verdict and _have_whole_rows(eqn.outvars, outputs, tables)):
        is_shaped = has(eqn, Trait.MOVES_AXES | Trait.RESHAPES)
        other = ", or chooses that shape by the number of rows" if is_shaped else ""
        raise MixesRows(f"combines rows with {name}{other}")
    return None


def _have_whole_rows(variables: Sequence[Var], axes: Sequence[RowAxes], tables: _Tables) -> bool:
    """Whether each row has entries of its own. A block that spans two rows may hold padding."""
    return all(
        growth in tables and shape_of(var)[axis] % tables[growth].length == 0
        for var, own in zip(variables, axes, strict=True)
        for axis, growth in own.items()
    )


def _rewrite_bodies(eqn: Eqn, longer: Eqn, tables: _Tables) -> _Function | None:
    bodies = _compat.bodies(eqn)
    if eqn.params.get("length") != longer.params.get("length"):
        raise MixesRows(f"combines rows inside {_compat.name_of(eqn)}")
    steps = [_rewrite(a, b, tables) for a, b in zip(bodies, _compat.bodies(longer), strict=False)]
    if not any(steps):
        return None
    if has(eqn, Trait.CALL):
        return steps[0]
    if eqn.primitive is not p.cond_p:
        raise MixesRows(f"combines rows inside {_compat.name_of(eqn)}")
    calls = [step or graph_of(branch).evaluate for step, branch in zip(steps, bodies, strict=True)]
    return lambda args: switch_like(eqn, args[0], calls, args[1:])


def _masked(
    eqn: Eqn, inputs: Sequence[RowAxes], reduced: Sequence[Sequence[int]], tables: _Tables
) -> _Function | None:
    """The reduction, with the padding replaced by its identity, such as 0 for a sum."""
    masks = [
        {axis: growth for axis, growth in rows.items() if axis in axes}
        for rows, axes in zip(inputs, reduced, strict=True)
    ]
    if not _have_whole_rows(eqn.invars, masks, tables):
        raise MixesRows(f"combines rows with {eqn.primitive}")

    def mask(x: jax.Array, axes: RowAxes) -> jax.Array:
        for axis, growth in axes.items():
            length, is_real = tables[growth]
            entries = lax.broadcast_in_dim(is_real, (length, x.shape[axis] // length), (0,)).ravel()
            entries = lax.expand_dims(entries, [i for i in range(x.ndim) if i != axis])
            x = jnp.where(entries, x, _identity(eqn, x, is_real))
        return x

    return (lambda args: equations.bind(eqn, list(map(mask, args, masks)))) if any(masks) else None


def _identity(eqn: Eqn, x: jax.Array, is_real: jax.Array) -> jax.Array:
    fill: float = IDENTITIES.get(eqn.primitive, 0)
    if not math.isinf(fill):
        return jnp.asarray(fill).astype(x.dtype)
    if x.dtype == bool:
        fill = fill > 0
    elif jnp.issubdtype(x.dtype, jnp.integer):
        fill = jnp.iinfo(x.dtype).max if fill > 0 else jnp.iinfo(x.dtype).min
    elif x.dtype.itemsize == 1:  # Most 8-bit floats have no infinity.
        fill = float(jnp.finfo(x.dtype).max if fill > 0 else jnp.finfo(x.dtype).min)
    # In a step with no real row, the extreme value would be the result, and get into the state.
    return jnp.where(is_real.any(), jnp.asarray(fill, x.dtype), jnp.zeros((), x.dtype))
