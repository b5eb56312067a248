"""Adding a gradient to the rows that an accumulator holds."""

import jax
import jax.numpy as jnp

from jaxops._types import Ids, PyTree, Rows, Var
from jaxops.lowering.operation import Idle, operation
from jaxops.rows.add import add_rows
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD
from jaxops.rows.read import read_rows


def _idle(new: PyTree, sums: Var, weights: Var, positions: Var, *_: PyTree) -> Idle:
    return Idle({positions: PAD}, {new[0]: sums, new[1]: weights})


@operation("hold", lambda sums, weights, *_: [sums, weights], idle=_idle)
def hold(
    sums: Rows, weights: jax.Array, positions: Ids, weight: jax.Array, batch: Batch
) -> list[jax.Array]:
    """The sums and the weights, with the batch's rows and one `weight` added at each position.

    The batch's ids index `positions`, whose entries are distinct or `PAD`. The id of each entry but
    `PAD` must be in the batch. If the batch is merged, each id is its own place in it, or `PAD`.
    """
    ids = batch.ids
    at = positions if batch.is_merged else jnp.where(ids != PAD, read_rows(positions, ids), PAD)
    each = Batch(positions, jnp.broadcast_to(weight, positions.shape))
    return [add_rows(sums, batch.replace(ids=at, is_merged=False)), add_rows(weights, each)]
