"""Finding the rows of keys."""

import jax
import jax.numpy as jnp

from jaxops._types import Ids, Keys
from jaxops.lowering.operation import operation
from jaxops.rows.indexing import PAD
from jaxops.rows.vocabulary.directory import Directory, hash_keys


@operation("look_up", lambda keys, own: jax.core.ShapedArray(keys.shape[:1], jnp.int32))
def look_up(keys: Keys, own: Directory) -> Ids:
    """Each key's own row, or else one of the shared rows at the table's end, by its hash."""
    rows, num_shared = own.row_of(own.find(keys)), len(own.keys) - own.capacity
    shared = hash_keys(keys)[1] % jnp.asarray(num_shared, jnp.uint32)
    return jnp.where(rows == PAD, own.capacity + shared.astype(jnp.int32), rows)
