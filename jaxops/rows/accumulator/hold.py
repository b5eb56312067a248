"""Adding a gradient to the rows that an accumulator holds."""

import jax
import jax.numpy as jnp

from jaxops._types import Ids, Rows
from jaxops.lowering.operation import Idle, Operation
from jaxops.rows.add import add_rows
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD
from jaxops.rows.read import read_rows


def hold(
    sums: Rows, weights: jax.Array, positions: Ids, weight: jax.Array, batch: Batch
) -> list[jax.Array]:
    """The sums and the weights, with the batch's rows and one `weight` added at each position.

    The batch's ids index `positions`, whose entries are distinct or `PAD`. The id of each entry but
    `PAD` must be in the batch. If the batch is merged, each id is its own place in it, or `PAD`.
    """
    return HOLD(sums, weights, positions, weight, *batch.operands(), is_merged=batch.is_merged)


def _reference(
    sums: Rows,
    weights: jax.Array,
    positions: Ids,
    weight: jax.Array,
    ids: Ids,
    *rest: jax.Array,
    is_merged: bool,
) -> list[jax.Array]:
    at = positions if is_merged else jnp.where(ids != PAD, read_rows(positions, ids), PAD)
    each = Batch(positions, jnp.broadcast_to(weight, positions.shape))
    return [add_rows(sums, Batch.of(at, *rest)), add_rows(weights, each)]


HOLD = Operation(
    "hold",
    reference=_reference,
    result_types=lambda sums, weights, *_, is_merged: [sums, weights],
    idle=lambda **_: Idle({2: PAD}, {0: 0, 1: 1}),
)
