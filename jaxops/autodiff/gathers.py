"""Which rows a `gather` reads, and which of them get its gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import _dtypes
from jaxops._types import Aval, Eqn, Scalar
from jaxops.kernels.indexing import PAD

_Mode = lax.GatherScatterMode


class Selection(NamedTuple):
    ids: jax.Array
    """The rows to read, all in range."""
    listed: jax.Array
    """The same, with `PAD` for those whose gradient the gather drops."""
    is_read: jax.Array
    """Whether the result holds the row, and not `fill`."""
    fill: Scalar


def is_of_whole_rows(eqn: Eqn) -> bool:
    """Whether it is `table[ids]`, for ids of any shape."""
    table, indices = (atom.aval for atom in eqn.invars)
    rank = indices.ndim - 1
    plain = lax.GatherDimensionNumbers(tuple(range(rank, rank + table.ndim - 1)), (0,), (0,))
    return (
        eqn.params["dimension_numbers"] == plain
        and eqn.params["slice_sizes"] == (1, *table.shape[1:])
        and eqn.params["mode"] in (_Mode.CLIP, _Mode.PROMISE_IN_BOUNDS, _Mode.FILL_OR_DROP)
    )


def select_rows(eqn: Eqn, indices: jax.Array) -> Selection:
    """For a gather of whole rows."""
    table: Aval = eqn.invars[0].aval
    mode, fill = eqn.params["mode"], eqn.params["fill_value"]
    given = _dtypes.to_int32(indices)[0][..., 0]
    ids = jnp.clip(given, 0, table.shape[0] - 1)
    inside = ids == given
    # Only "clip" trains the row that it clamps to. The other modes drop the gradient.
    listed = ids if mode == _Mode.CLIP else jnp.where(inside, ids, PAD)
    if mode == _Mode.FILL_OR_DROP:
        return Selection(ids, listed, inside, np.nan if fill is None else fill)
    return Selection(ids, listed, jnp.ones_like(inside), 0)
