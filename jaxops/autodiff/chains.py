"""Following looked-up rows through work that scales or masks each row as a whole.

After `jnp.where(mask, table[ids] * weights, 0)`, the value at each id is either its row times a
weight, or a number that fills the whole row. A chain computes the weight and that number for each
id, and never the rows.

That changes the order of the arithmetic. With another factor `c`, JAX gives a weight the gradient
`Σ (g * c) * x`, and a chain gives it `c * Σ g * x`. For an infinite `c`, the first can be NaN where
the second is not. So if one factor gets a gradient, a chain admits only other factors that are
known to be finite.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives as p

from jaxops._dtypes import KERNEL_FLOATS
from jaxops._types import Eqn, Shape, Var
from jaxops.autodiff.gathers import is_of_whole_rows, select_rows
from jaxops.autodiff.id_operands import IdOperand, Origins
from jaxops.autodiff.views import View


class PerId(NamedTuple):
    """The value at each id: its row times `weights` where `is_read`, and else `instead`."""

    ids: jax.Array
    listed: jax.Array
    is_read: jax.Array
    instead: jax.Array
    """The number that fills a masked row.

    It must be 0 where the row is read. A gather's fill value, which is often NaN, would otherwise
    be multiplied by every weight, and make each weight's gradient NaN.
    """
    weights: jax.Array | None = None
    """The product of each id's weights. A masked row has only those before its mask."""

    def scaled(self, by: jax.Array, op: Callable[..., jax.Array]) -> "PerId":
        # Without the barrier, XLA would turn a product with a mask into a select, which hides NaN.
        # It does not do that to the model's own product, where the mask is broadcast along a row.
        by = lax.optimization_barrier(by.astype(jnp.float32))
        weights = 1.0 if self.weights is None else self.weights
        return self._replace(
            weights=jnp.where(self.is_read, op(weights, by), weights),
            instead=jnp.where(self.is_read, 0, op(self.instead, by)),
        )

    def masked(self, keep: jax.Array, other: jax.Array) -> "PerId":
        instead = jnp.where(keep, self.instead, jnp.asarray(other, jnp.float32))
        return self._replace(is_read=self.is_read & keep, instead=instead)


_Values = Mapping[Var, jax.Array]
"""The value of each of a chain's operands."""


@dataclasses.dataclass(frozen=True)
class Chain:
    """Rows that have been looked up, and have been through some links."""

    table: Var
    row: Shape
    batch: Shape
    operands: tuple[Var, ...]
    eqns: tuple[Eqn, ...]
    run: Callable[[_Values], PerId]
    is_bounded: bool
    """Whether no weight or fill value so far can be infinite."""
    is_learned: bool = False
    """Whether any weight or fill value so far may get a gradient."""
    has_weights: bool = False
    drops_weighted_rows: bool = False
    """Whether a mask follows a weight."""

    def then(
        self, operands: Sequence[IdOperand], step: Callable[..., PerId], **changes: Any
    ) -> "Chain":
        def run(values: _Values) -> PerId:
            return step(
                self.run(values), *(x.spread(values[x.source], self.batch) for x in operands)
            )

        sources = (*self.operands, *(x.source for x in operands))
        return dataclasses.replace(self, operands=sources, run=run, **changes)

    def scaled(self, operand: IdOperand, op: Callable[..., jax.Array]) -> "Chain | None":
        """The chain with one more weight; None if a gradient could then differ from JAX's."""
        is_finite = operand.is_moderate if op is jnp.divide else operand.is_finite
        if operand.is_learned and (op is jnp.divide or not self.is_bounded):
            return None
        if self.is_learned and not is_finite:
            return None
        return self.then(
            [operand],
            lambda x, by: x.scaled(by, op),
            is_bounded=self.is_bounded and is_finite,
            is_learned=self.is_learned or operand.is_learned,
            has_weights=True,
        )


def start(eqn: Eqn, view: View) -> Chain | None:
    """The chain that begins at a gather of whole rows."""
    if eqn.primitive is not p.gather_p or not is_of_whole_rows(eqn, view.row_axes):
        return None
    (table, indices), result = eqn.invars, eqn.outvars[0]
    batch, heights = indices.aval.shape[:-1], eqn.params["slice_sizes"][: view.row_axes]
    if set(heights) != {1} or result.aval.shape != (*batch, *view.row_shape):
        return None
    if table.aval.dtype not in KERNEL_FLOATS or not all(
        type(n) is int and n for n in result.aval.shape
    ):
        return None
    if view.tables[0].split or view.num_rows < 2:
        return None

    def run(values: _Values) -> PerId:
        ids, listed, is_read, fill = select_rows(eqn, values[indices], view.row_axes)
        return PerId(ids, listed, is_read, jnp.where(is_read, 0, jnp.asarray(fill, jnp.float32)))

    is_bounded = not math.isinf(eqn.params["fill_value"] or 0)
    return Chain(table, view.row_shape, batch, (indices,), (eqn,), run, is_bounded)


def _cast(origins: Origins, chain: Chain, eqn: Eqn, at: int) -> Chain | None:
    return chain if eqn.params["new_dtype"] in (jnp.float32, eqn.invars[0].aval.dtype) else None


def _reshape(origins: Origins, chain: Chain, eqn: Eqn, at: int) -> Chain | None:
    shape, row = eqn.outvars[0].aval.shape, chain.row
    batch = shape[: len(shape) - len(row)]
    if (*batch, *row) != shape:
        return None
    return chain.then([], lambda x: jax.tree.map(lambda y: y.reshape(batch), x), batch=batch)


def _scale(origins: Origins, chain: Chain, eqn: Eqn, at: int) -> Chain | None:
    other, shape = eqn.invars[1 - at], eqn.outvars[0].aval.shape
    operand = origins.id_operand(other, chain.batch)
    if not operand or eqn.invars[at].aval.shape != shape:
        return None
    if eqn.primitive is p.div_p:
        return chain.scaled(operand, jnp.divide) if at == 0 else None
    if origins.is_cast_of_bools(other) and other.aval.shape == shape:
        # XLA makes a select of this product, so that 0 times NaN is 0. With 16 bits it may not, nor
        # in a loop, out of which it may move the cast.
        if other.aval.dtype != jnp.float32 or origins.is_in_loop:
            return None
        return chain.then(
            [operand], lambda x, mask: x.masked(mask != 0, 0), drops_weighted_rows=chain.has_weights
        )
    return chain.scaled(operand, jnp.multiply)


def _select(origins: Origins, chain: Chain, eqn: Eqn, at: int) -> Chain | None:
    if len(eqn.invars) != 3 or eqn.invars[0].aval.dtype != bool:
        return None
    which, other = (origins.id_operand(eqn.invars[i], chain.batch) for i in (0, 3 - at))
    if not (which and other):
        return None
    return chain.then(
        [which, other],
        lambda x, which, other: x.masked(which if at == 2 else ~which, other),
        is_bounded=chain.is_bounded and other.is_finite,
        is_learned=chain.is_learned or other.is_learned,
        drops_weighted_rows=chain.has_weights,
    )


LINKS = {
    p.convert_element_type_p: _cast,
    p.reshape_p: _reshape,
    p.mul_p: _scale,
    p.div_p: _scale,
    p.select_n_p: _select,
}
"""Each rule takes an equation whose operand `at` is a chain, and extends the chain if it can."""
