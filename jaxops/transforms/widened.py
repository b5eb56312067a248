"""A 16-bit table that an optimizer is to take for a float32 one."""

import dataclasses
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._tree import map_records
from jaxops._types import Leaf, PyTree, Shape, Table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Widened:
    """Stands for `table.astype(float32)`, which would be a copy. Only rows are ever converted."""

    table: Table

    @property
    def shape(self) -> Shape:
        return self.table.shape

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(jnp.float32)


def is_widened(x: Leaf) -> TypeGuard[Widened]:
    return isinstance(x, Widened)


def stored(param: Leaf) -> Leaf:
    return param.table if is_widened(param) else param


def widen_tables(params: PyTree) -> PyTree:
    """The params with the array that each stand-in stands for."""
    return map_records(lambda x: x.table.astype(x.dtype), Widened, params)
