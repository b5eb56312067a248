"""How a table lies on a mesh, so that a function can run on each device's shard of it.

On an Explicit mesh, the table's type says how it is split. On an Auto mesh, types show nothing, and
only a caller that holds the concrete arrays knows. It passes that on as a `Placement`:

    with placing(placement_of(tables)):
        step(tables, batch)  # Inside, `layout_of` knows each table by its shape.

No result depends on a layout's being right. With a wrong one, the table is moved to match it.
"""

import collections
import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxops._types import Leaf, PyTree, Shape, Shaped
from jaxops.sharding import mesh as meshes

Names: TypeAlias = tuple[Hashable, ...]
"""Axes of a mesh. Here, those of size 1 are left out."""
Placement: TypeAlias = frozenset[tuple[Shape, tuple[Names, ...]]]
"""For each shape of table, the mesh axes that split each of its axes."""

# JAX's caches tell the values of such a context apart, so no trace is reused under another.
_PLACEMENT = jax.make_user_context(None)


def placing(placement: Placement | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if placement is None else _PLACEMENT(placement)


def current_placement() -> Placement | None:
    return _PLACEMENT.value


def placement_of(tables: Iterable[Leaf]) -> Placement | None:
    """Of concrete arrays, or of types that have a sharding; None unless one is on several devices.

    A shape is left out if two tables of that shape are split in different ways.
    """
    found = collections.defaultdict[Shape, set[tuple[Names, ...]]](set)
    for x in tables:
        sharding = getattr(x, "sharding", None)
        if isinstance(sharding, NamedSharding) and sharding.mesh.size > 1:
            found[x.shape].add(names_by_axis(sharding.mesh, sharding.spec, x.ndim))
    known = frozenset(
        (shape, options.pop()) for shape, options in found.items() if len(options) == 1
    )
    return known if found else None


@contextlib.contextmanager
def automatic(tables: Sequence[jax.Array]) -> Iterator[None]:
    """The context in which the compiler places arrays, but the tables' layouts are still known."""
    mesh = meshes.mesh_of(*tables)
    is_typed = mesh.explicit_axes and not mesh.auto_axes
    with (
        meshes.automatic(mesh) if mesh.explicit_axes else contextlib.nullcontext(),
        placing(placement_of(map(jax.typeof, tables)) if is_typed else None),
    ):
        yield


def names_by_axis(mesh: Leaf, spec: PartitionSpec, rank: int) -> tuple[Names, ...]:
    entries = (() if x is None else x if isinstance(x, tuple) else (x,) for x in spec)
    names = tuple(tuple(name for name in x if mesh.shape[name] > 1) for x in entries)
    return names + ((),) * (rank - len(names))


def typed_names(x: jax.Array) -> tuple[Names, ...]:
    """For each axis of `x`, the mesh axes that its type splits it over."""
    sharding = jax.typeof(x).sharding
    return names_by_axis(sharding.mesh, sharding.spec, x.ndim)


def known_mesh(arrays: PyTree) -> AbstractMesh | None:
    """The arrays' mesh, if it has several devices, and it can be known how tables lie on it."""
    leaves = jax.tree.leaves(arrays)
    mesh, types = meshes.mesh_of(*leaves), list(map(jax.typeof, leaves))
    is_known = mesh.size > 1 and not mesh.manual_axes
    is_known &= not mesh.auto_axes or current_placement() is not None
    are_plain = all(
        isinstance(x.size, int) and x.size > 0 and not (spec.unreduced or spec.reduced)
        for x in types
        for spec in [x.sharding.spec]
    )
    return mesh if is_known and are_plain else None


def on_each_device(
    mesh: AbstractMesh, fun: Callable[..., PyTree], in_specs: PyTree, out_specs: PyTree
) -> Callable[..., PyTree]:
    """`shard_map` over all the mesh's axes, for arguments of any sharding.

    Its results are typed as on an Auto mesh, whatever the mesh is.
    """

    def mapped(*args: PyTree) -> PyTree:
        with meshes.automatic(mesh):
            run = jax.shard_map(fun, in_specs=in_specs, out_specs=out_specs, check_vma=False)
            return run(*jax.tree.map(meshes.retype, args))

    return mapped


class Layout(NamedTuple):
    """How a table is split. Its slots are split in the same way, along the axes that they have."""

    mesh: AbstractMesh
    shape: Shape
    names: tuple[Names, ...]
    row_axes: int

    @property
    def rows(self) -> Names:
        """The mesh axes along which devices hold different rows."""
        return sum(self.names[: self.row_axes], ())

    @property
    def columns(self) -> Names:
        return sum(self.names[self.row_axes :], ())

    @property
    def shard_shape(self) -> Shape:
        return tuple(n // self.size_of(x) for n, x in zip(self.shape, self.names, strict=True))

    def size_of(self, names: Names) -> int:
        return math.prod(self.mesh.shape[x] for x in names)

    def starts(self) -> list[jax.Array | int]:
        """Inside `shard_map`, where the device's shard begins on each axis."""
        pairs = zip(self.names, self.shard_shape, strict=True)
        return [lax.axis_index(names) * size if names else 0 for names, size in pairs]

    def names_of(self, slot: Shaped) -> tuple[Names, ...]:
        is_full = slot.shape == self.shape
        return (
            self.names
            if is_full
            else (*self.names[: self.row_axes], *[()] * slot.ndim)[: slot.ndim]
        )

    def spec(self, slot: Shaped) -> PartitionSpec:
        """Of the table, or of one of its slots."""
        return to_spec(*self.names_of(slot))

    def rows_spec(self, *leading: Names) -> PartitionSpec:
        """Of some rows of the table, which have these axes in place of its row axes."""
        return to_spec(*leading, *self.names[self.row_axes :])

    def spare_axes(self, ids: jax.Array) -> Names:
        """The mesh axes along which devices hold the same shard, and so can share a lookup out."""
        may_split = *self.mesh.auto_axes, *sum(typed_names(ids)[:1], ())
        spare = tuple(x for x in may_split if x not in self.rows + self.columns)
        return spare if ids.ndim and len(ids) % self.size_of(spare) == 0 else ()


def to_spec(*names: Names) -> PartitionSpec:
    return PartitionSpec(*(x or None for x in names))


def layout_of(arrays: Sequence[jax.Array], row_axes: int, row_shape: Shape) -> Layout | None:
    """Of a table with rows of this shape, from it or its slots; None if unknown or not shared."""
    if not (mesh := known_mesh(arrays)):
        return None
    shape = *arrays[0].shape[:row_axes], *row_shape
    if mesh.auto_axes:
        names = dict(current_placement() or ()).get(shape)
        is_of_mesh = names and set(sum(names, ())) <= set(mesh.axis_names)
        layout = Layout(mesh, shape, names, row_axes) if names and is_of_mesh else None
        return layout if layout and _is_even(layout) else None
    widest = next((x for x in arrays if x.shape == shape), None)
    names = (*typed_names(arrays[0])[:row_axes], *[()] * len(row_shape))
    layout = Layout(mesh, shape, names if widest is None else typed_names(widest), row_axes)
    return layout if all(typed_names(x) == layout.names_of(x) for x in arrays) else None


def _is_even(layout: Layout) -> bool:
    """A placement may be from another mesh."""
    pairs = zip(layout.shape, layout.names, strict=True)
    return all(size % layout.size_of(names) == 0 for size, names in pairs)
