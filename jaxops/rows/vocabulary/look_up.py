"""Finding the rows of keys."""

import jax
import jax.numpy as jnp

from jaxops._types import Ids, Keys
from jaxops.lowering.operation import Operation
from jaxops.rows.indexing import PAD
from jaxops.rows.vocabulary.directory import Directory, hash_keys


def look_up(own: Directory, keys: Keys) -> Ids:
    """Each key's own row, or else one of the shared rows at the table's end, by its hash."""
    return LOOK_UP(keys, *own)[0]


def reference(own: Directory, keys: Keys) -> Ids:
    rows, num_shared = own.row_of(own.find(keys)), len(own.keys) - own.capacity
    shared = hash_keys(keys)[1] % jnp.asarray(num_shared, jnp.uint32)
    return jnp.where(rows == PAD, own.capacity + shared.astype(jnp.int32), rows)


LOOK_UP = Operation(
    "look_up",
    reference=lambda keys, *own: [reference(Directory(*own), keys)],
    result_types=lambda keys, *own: [jax.core.ShapedArray(keys.shape[:1], jnp.int32)],
)
