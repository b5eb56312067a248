"""What arrays on a device mesh need: placing small arrays, and types inside `shard_map`.

JAX has three kinds of mesh axis. On an Auto axis the compiler places arrays, and types show
nothing. On an Explicit axis, an array's type says how it is split, and an operation whose result
has no clear split is an error. Inside `shard_map` an axis is Manual, and a type says whether the
value varies along it. Off a mesh, every function here leaves its argument as it is.
"""

import contextlib
from collections.abc import Hashable
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, Sharding
from jax.typing import DTypeLike

from jaxops import _compat
from jaxops._types import Aval, Axes, Scalar, Table


def _mesh_of(x: jax.Array | Aval) -> AbstractMesh:
    aval = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
    return aval.sharding.mesh


def is_on_mesh(x: jax.Array) -> bool:
    return not (_mesh_of(x).empty and jax.sharding.get_abstract_mesh().empty)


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
    types = dict.fromkeys(mesh.axis_names, AxisType.Auto)
    return jax.sharding.use_abstract_mesh(mesh.update_axis_types(types))


def table_sharding(table: Table) -> NamedSharding | None:
    """The sharding in the table's type; None unless its mesh is explicit."""
    return jax.typeof(table).sharding if _mesh_of(table).explicit_axes else None


def rows_sharding(table: Table, row_axes: int) -> NamedSharding | None:
    """As `table_sharding`, for some of its rows: all on every device, columns split as before."""
    sharding = table_sharding(table)
    return sharding and sharding.update(spec=PartitionSpec(None, *sharding.spec[row_axes:]))


def lookup_sharding(table: Table, ids: jax.Array) -> NamedSharding | None:
    """As `table_sharding`, for `table[ids]`: split as the ids are, and else as the columns are."""
    sharding = table_sharding(ids) or table_sharding(table)
    if sharding is None:
        return None
    batch = tuple(jax.typeof(ids).sharding.spec)
    columns = () if any(batch) else jax.typeof(table).sharding.spec[1:]
    return sharding.update(spec=PartitionSpec(*batch, *columns))


def replicate(x: jax.Array) -> jax.Array:
    """A whole copy of the batch-sized `x` on every device."""
    mesh = _mesh_of(x)
    if mesh.explicit_axes:
        x = jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))
    if mesh.auto_axes and is_sharded(x):
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec()))
    return x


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
    is_traced = isinstance(x, jax.core.Tracer)
    sharding = table_sharding(cast(Table, x)) if is_traced else getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return value
    whole = whole_copies(sharding)
    return jax.sharding.reshard(value, whole) if is_traced else jax.device_put(value, whole)


def full_per_row(
    x: jax.Array | jax.ShapeDtypeStruct, fill: Scalar, dtype: DTypeLike, rank: int = 1
) -> jax.Array:
    """A new buffer with the shape and sharding of the first axes of `x`."""
    is_traced = isinstance(x, jax.core.Tracer)
    sharding = table_sharding(cast(Table, x)) if is_traced else getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return jnp.full(x.shape[:rank], fill, dtype)
    rows = sharding.update(spec=PartitionSpec(*sharding.spec[:rank]))
    if is_traced:
        return jnp.broadcast_to(jnp.asarray(fill, dtype), x.shape[:rank], out_sharding=rows)
    return jnp.full(x.shape[:rank], fill, dtype, device=rows)


def axes_that_may_differ(x: jax.Array) -> tuple[Hashable, ...]:
    """The axes of `shard_map` or `pmap` along which devices may hold other values of `x`."""
    varying = _compat.varying_axes(jax.typeof(x))

    def is_tracked(axis: Hashable) -> bool:
        """Whether types record variation along the axis. `pmap` and `check_vma=False` do not."""
        return axis in _compat.varying_axes(jax.typeof(jax.lax.axis_index(axis)))

    manual = jax.sharding.get_abstract_mesh().manual_axes
    return tuple(axis for axis in manual if axis in varying or not is_tracked(axis))
