"""What arrays on a device mesh need: placing small arrays, and types inside `shard_map`.

JAX has three kinds of mesh axis. On an Auto axis the compiler places arrays, and types show
nothing. On an Explicit axis, an array's type says how it is split, and an operation whose result
has no clear split is an error. Inside `shard_map` an axis is Manual, and a type says whether the
value varies along it. Off a mesh, every function here leaves its argument as it is.
"""

import contextlib
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, Sharding
from jax.typing import DTypeLike

from jaxops import _compat
from jaxops._types import Aval, Axes, Leaf, Scalar, Shape, Table


def _mesh_of(x: jax.Array | Aval) -> AbstractMesh:
    aval = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
    return aval.sharding.mesh


def mesh_of(*arrays: jax.Array | Aval) -> AbstractMesh:
    """The mesh in context, or if there is none, that of the first array that has one."""
    current = jax.sharding.get_abstract_mesh()
    return next((x for x in (current, *map(_mesh_of, arrays)) if not x.empty), current)


def has_mesh(x: jax.Array) -> bool:
    return not mesh_of(x).empty


def is_on_several(x: jax.Array | Aval) -> bool:
    """Whether `x` is on several devices, or is inside a `shard_map`, whose types allow for that."""
    return is_sharded(x) or bool(mesh_of(x).manual_axes)


def is_sharded(x: jax.Array | Aval) -> bool:
    """Whether the compiler may have split `x` over devices."""
    return any(
        mesh.shape[axis] > 1
        for mesh in (_mesh_of(x), jax.sharding.get_abstract_mesh())
        for axis in (*mesh.auto_axes, *mesh.explicit_axes)
    )


def context_of(x: jax.Array) -> contextlib.AbstractContextManager[object]:
    """The mesh context that `x` was typed in."""
    mesh = _mesh_of(x)
    return jax.sharding.use_abstract_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext()


def automatic(mesh: AbstractMesh) -> contextlib.AbstractContextManager[object]:
    """The context in which the compiler places arrays on this mesh."""
    types = dict.fromkeys(mesh.explicit_axes, AxisType.Auto)
    return jax.sharding.use_abstract_mesh(mesh.update_axis_types(types))


def table_sharding(table: Table) -> NamedSharding | None:
    """The sharding in the table's type; None unless its mesh is explicit."""
    return jax.typeof(table).sharding if _mesh_of(table).explicit_axes else None


def rows_sharding(table: Table, row_axes: int) -> NamedSharding | None:
    """As `table_sharding`, for some of its rows: all on every device, columns split as before."""
    sharding = table_sharding(table)
    return sharding and sharding.update(spec=PartitionSpec(None, *sharding.spec[row_axes:]))


def lookup_sharding(table: Table, ids: jax.Array, row_axes: int = 1) -> NamedSharding | None:
    """As `table_sharding`, for `table[ids]`: split as the ids are, and else as the columns are."""
    sharding = table_sharding(ids) or table_sharding(table)
    if sharding is None:
        return None
    batch = tuple(jax.typeof(ids).sharding.spec)
    columns = () if any(batch) else jax.typeof(table).sharding.spec[row_axes:]
    return sharding.update(spec=PartitionSpec(*batch, *columns))


def replicate(x: jax.Array) -> jax.Array:
    """A whole copy of the batch-sized `x` on every device."""
    mesh = _mesh_of(x)
    if mesh.explicit_axes:
        x = jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))
    if mesh.auto_axes and is_sharded(x):
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec()))
    return x


def gather_rows(x: jax.Array) -> jax.Array:
    """As `replicate`, but only along the first axis. Columns stay split as they are."""
    mesh = _mesh_of(x)
    if mesh.explicit_axes:
        x = with_spec(x, PartitionSpec(None, *jax.typeof(x).sharding.spec[1:]))
    if mesh.auto_axes and is_sharded(x):
        spec = PartitionSpec(None, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1))
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
    return x


def with_spec(x: jax.Array, spec: PartitionSpec) -> jax.Array:
    """`x`, with a type that shows as much of this split as is over Explicit axes."""
    mesh = mesh_of(x)

    def shown(entry: Hashable) -> Hashable:
        names = entry if isinstance(entry, tuple) else (entry,)
        return tuple(name for name in names if name in mesh.explicit_axes) or None

    sharding = NamedSharding(mesh, PartitionSpec(*map(shown, spec)))
    return jax.sharding.reshard(x, sharding) if mesh.explicit_axes else x


def retype(x: jax.Array, aval: Aval | None = None) -> jax.Array:
    """`x` with the sharding and varying axes of `aval`, or else replicated on the current mesh.

    This changes only what a type shows. On an Auto mesh, the compiler stays free to place `x`.
    """
    if aval is not None:
        x = vary(x, _compat.varying_axes(aval))
        return jax.sharding.reshard(x, aval.sharding) if aval.sharding.mesh.explicit_axes else x
    own, current = _mesh_of(x), jax.sharding.get_abstract_mesh()
    if not (own.explicit_axes or current.explicit_axes):
        return x
    mesh = own if current.empty else current
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))


def vary(x: jax.Array, axes: Axes) -> jax.Array:
    """`x`, typed as varying along `axes` too."""
    missing = axes - _compat.varying_axes(jax.typeof(x))
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x


def summed_as(x: jax.Array, like: jax.Array) -> jax.Array:
    """Inside `shard_map`, `x` summed over the devices that share one value of `like`."""
    axes = _compat.varying_axes(jax.typeof(x)) - _compat.varying_axes(jax.typeof(like))
    return lax.psum(x, tuple(sorted(axes, key=str))) if axes else x


def full_like(x: jax.Array | jax.ShapeDtypeStruct, fill: Scalar, dtype: DTypeLike) -> jax.Array:
    """A new buffer with the shape and sharding of `x`."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return jnp.full(x.shape, fill, dtype, device=x.sharding)
    return jnp.full_like(x, fill, dtype)


def whole_copies(sharding: Sharding) -> Sharding:
    """The sharding with which each of the same devices holds all of an array."""
    return (
        sharding.update(spec=PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding
    )


def beside(x: jax.Array | jax.ShapeDtypeStruct, value: jax.Array) -> jax.Array:
    """A whole copy of the small `value` on every device of the mesh that `x` is on."""
    if not (sharding := _placement(x)):
        return value
    place = jax.sharding.reshard if isinstance(x, jax.core.Tracer) else jax.device_put
    return place(value, whole_copies(sharding))


def full_beside(
    x: Leaf,
    shape: Shape,
    fill: Scalar,
    dtype: DTypeLike,
    spec: PartitionSpec | None = None,
) -> jax.Array:
    """A new buffer on the devices of `x`. By default it is split as the first axes of `x` are."""
    if not (sharding := _placement(x)):
        return jnp.full(shape, fill, dtype)
    sharding = sharding.update(spec=spec or PartitionSpec(*sharding.spec[: len(shape)]))
    if isinstance(sharding.mesh, AbstractMesh) and sharding.mesh.explicit_axes:
        return jnp.broadcast_to(jnp.asarray(fill, dtype), shape, out_sharding=sharding)
    return jnp.full(shape, fill, dtype, device=sharding)


def _placement(x: jax.Array | jax.ShapeDtypeStruct) -> NamedSharding | None:
    sharding = table_sharding(x) if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def axes_that_may_differ(x: jax.Array) -> tuple[Hashable, ...]:
    """The axes of `shard_map` or `pmap` along which devices may hold other values of `x`."""
    varying = _compat.varying_axes(jax.typeof(x))

    def is_tracked(axis: Hashable) -> bool:
        """Whether types record variation along the axis. `pmap` and `check_vma=False` do not."""
        return axis in _compat.varying_axes(jax.typeof(jax.lax.axis_index(axis)))

    manual = jax.sharding.get_abstract_mesh().manual_axes
    return tuple(axis for axis in manual if axis in varying or not is_tracked(axis))
