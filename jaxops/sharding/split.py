"""Lists of rows that stay split over the devices of an Explicit mesh, as their table's rows are.

By default every device gets a whole batch, which costs more as the mesh grows. With `keep_sharded`,
each keeps its own part, and `rows/routing.py` takes ids to the devices that own their rows. No flag
records that choice. Each operation sees it in the types of its ids and its table.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxops._types import Ids, PyTree, Scalar, Table
from jaxops.sharding import mesh


class Split(NamedTuple):
    """Some axes of a mesh whose axes are all Explicit."""

    mesh: AbstractMesh
    axes: tuple[Hashable, ...]

    @property
    def size(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def spec(self, axis: int = 0) -> PartitionSpec:
        return PartitionSpec(*[None] * axis, self.axes if len(self.axes) > 1 else self.axes[0])

    def sharding(self, axis: int = 0) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(axis))

    def rounded_up(self, length: int) -> int:
        return -(-length // self.size) * self.size

    def padded(self, x: jax.Array, fill: Scalar) -> jax.Array:
        """`x`, which is not split by its type, with a length that the devices can share."""
        missing = self.rounded_up(len(x)) - len(x)
        widths = [(0, missing)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, widths, constant_values=fill) if missing else x

    def spread(self, x: jax.Array, fill: Scalar) -> jax.Array:
        """`x`, split along its first axis, after any padding that this needs."""
        if len(x) % self.size:
            x = self.padded(mesh.replicate(x), fill)
        return self.placed(x)

    def placed(self, x: jax.Array) -> jax.Array:
        return jax.sharding.reshard(x, self.sharding())

    def map(self, fun: Callable[..., PyTree], out_specs: PyTree = None) -> Callable[..., PyTree]:
        """`fun` on each device's part of its arguments. By default, results are split lists."""

        def mapped(*args: PyTree) -> PyTree:
            in_specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, args)
            specs = {
                "in_specs": in_specs,
                "out_specs": self.spec() if out_specs is None else out_specs,
            }
            with jax.sharding.use_abstract_mesh(self.mesh):
                return jax.shard_map(fun, mesh=self.mesh, check_vma=False, **specs)(*args)

        return mapped


def split_axis(x: jax.Array | jax.ShapeDtypeStruct) -> int | None:
    """The one axis of `x` that its type splits; None if there are more, or none."""
    sharding = _sharding(x)
    if sharding is None:
        return None
    sizes = (math.prod(sharding.mesh.shape[x] for x in _names(entry)) for entry in sharding.spec)
    axes = [axis for axis, size in enumerate(sizes) if size > 1]
    return axes[0] if len(axes) == 1 else None


def split_of(x: jax.Array | jax.ShapeDtypeStruct, row_axes: int = 1) -> Split | None:
    """How `x` is split, if that is along one of its first `row_axes` axes and no other.

    An array that is empty, or has a symbolic size, counts as not split.
    """
    sharding, axis = _sharding(x), split_axis(x)
    if sharding is None or axis is None or axis >= row_axes:
        return None
    if not all(isinstance(size, int) and size > 0 for size in x.shape):
        return None
    return Split(sharding.mesh.abstract_mesh, _names(sharding.spec[axis]))


def shared_split(ids: Ids, tables: Iterable[Table], row_axes: int = 1) -> Split | None:
    """How the ids are split, if the rows of every table are split in the same way.

    Only then do rows stay split. In any other case, every device works on the whole batch.
    """
    split = split_of(ids)
    return split if split and all(split_of(x, row_axes) == split for x in tables) else None


def _sharding(x: jax.Array | jax.ShapeDtypeStruct) -> NamedSharding | None:
    sharding = x.sharding if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x).sharding
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return None
    return sharding if sharding.mesh.explicit_axes == sharding.mesh.axis_names else None


def _names(entry: Hashable) -> tuple[Hashable, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)
