"""What arrays on a device mesh need: placing small arrays, and types inside `shard_map`."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec


def _mesh_of(x: Any) -> Any:
    return jax.typeof(x).sharding.mesh


def is_on_mesh(x: Any) -> bool:
    return not (_mesh_of(x).empty and jax.sharding.get_abstract_mesh().empty)


def is_sharded(x: Any) -> bool:
    """Whether the compiler may have split `x` over devices."""
    return any(
        mesh.shape[axis] > 1
        for mesh in (_mesh_of(x), jax.sharding.get_abstract_mesh())
        for axis in (*mesh.auto_axes, *mesh.explicit_axes)
    )


def context_of(x: Any) -> contextlib.AbstractContextManager[Any]:
    """The mesh context that `x` was typed in."""
    mesh = _mesh_of(x)
    return jax.sharding.use_abstract_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext()


def table_sharding(table: Any) -> NamedSharding | None:
    """The sharding in the table's type; None unless its mesh is explicit."""
    return jax.typeof(table).sharding if _mesh_of(table).explicit_axes else None


def rows_sharding(table: Any) -> NamedSharding | None:
    """As `table_sharding`, for some of its rows: all on every device, columns split as before."""
    sharding = table_sharding(table)
    return sharding and NamedSharding(sharding.mesh, PartitionSpec(None, *sharding.spec[1:]))


def place(x: Any, sharding: NamedSharding | None) -> Any:
    return x if sharding is None else jax.sharding.reshard(x, sharding)


def replicate(x: Any) -> Any:
    """A whole copy of the batch-sized `x` on every device."""
    mesh = _mesh_of(x)
    if mesh.explicit_axes:
        x = place(x, NamedSharding(mesh, PartitionSpec()))
    if mesh.auto_axes and is_sharded(x):
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec()))
    return x


def varying_axes(aval: Any) -> frozenset[Any]:
    """The `shard_map` axes along which a value of this type differs between devices."""
    return aval.manual_axis_type.varying


def vary(x: Any, axes: frozenset[Any]) -> Any:
    """`x`, typed as varying along `axes` too."""
    missing = axes - varying_axes(jax.typeof(x))
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def full_like(x: Any, fill: Any, dtype: Any) -> jax.Array:
    """A new buffer with the shape and sharding of `x`, which may be a `ShapeDtypeStruct`."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return jnp.full(x.shape, fill, dtype, device=x.sharding)
    return jnp.full_like(x, fill, dtype)


def zero_per_row(x: Any, dtype: Any) -> jax.Array:
    """A zero for each row of `x`, sharded as its rows are."""
    sharding = table_sharding(x) if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return jnp.zeros(x.shape[:1], dtype)
    rows = sharding.update(spec=PartitionSpec(*sharding.spec[:1]))
    if isinstance(x, jax.core.Tracer):
        return jnp.zeros(x.shape[:1], dtype, out_sharding=rows)
    return jnp.zeros(x.shape[:1], dtype, device=rows)


def replicate_if_explicit(x: Any) -> Any:
    return replicate(x) if _mesh_of(x).explicit_axes else x


def enter(x: Any) -> Any:
    """`x`, replicated on the current mesh if that or the one it was typed on is explicit."""
    current = jax.sharding.get_abstract_mesh()
    if current.empty:
        return replicate_if_explicit(x)
    if current.explicit_axes or _mesh_of(x).explicit_axes:
        return place(x, NamedSharding(current, PartitionSpec()))
    return x


def place_as(x: Any, aval: Any) -> Any:
    """`x` with the sharding and the varying axes of the type `aval`."""
    x = vary(x, varying_axes(aval))
    return place(x, aval.sharding) if aval.sharding.mesh.explicit_axes else x
