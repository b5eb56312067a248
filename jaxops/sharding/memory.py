"""Where an array's memory is. An *offloaded* array has a device, but lies in the host's memory.

NumPy's view of such an array costs nothing, but the array cannot be donated while the view lives.
JAX holds on to a NumPy argument until Python next collects garbage. So code that gives JAX a view
must either copy it first, or collect afterwards.
"""

import gc

import jax
import numpy as np
from jax.sharding import Sharding

from jaxops._types import Leaf

HOST, DEVICE = "pinned_host", "device"


def is_offloaded(x: Leaf) -> bool:
    if isinstance(x, jax.core.Tracer):
        return _has_host_type(x)
    return isinstance(x, jax.Array) and x.sharding.memory_kind == HOST


def with_host_type(x: jax.Array) -> jax.Array:
    """An offloaded array, in the same memory, which `jit` then knows to be the host's.

    An array that was put together from shards, as orbax restores one, has the type of the device's
    memory wherever it lies. Only a donating `device_put` mends that with no copy. It moves nothing,
    so it leaves `x` alive.
    """
    return x if _has_host_type(x) else jax.device_put(x, x.sharding, donate=True)


def _has_host_type(x: jax.Array) -> bool:
    return getattr(jax.typeof(x), "memory_space", None) == jax.memory.Space.Host


def offloaded(x: Leaf, sharding: Sharding) -> jax.Array:
    """A copy of `x` in the host's memory. It goes by NumPy, so the device needs no room for it."""
    source, host = np.asarray(x), sharding.with_memory_kind(HOST)
    try:
        copy = jax.device_put(source, host, may_alias=False)
        if address(copy) == source.ctypes.data:  # A CPU shares an aligned array all the same.
            copy = jax.device_put(copy, host, may_alias=False)
        copy.block_until_ready()  # The caller is free to change `x` next.
    except jax.errors.JaxRuntimeError as error:
        error.add_note(
            f"jaxops asked for {x.nbytes / 1e9:.1f} GB of pinned host memory. XLA's pool of that "
            "holds 64 GB by default, and grows in powers of two, so it may need twice the size of "
            "the arrays. Raise its limit before JAX starts, with the environment variable "
            "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB."
        )
        raise
    gc.collect(0)
    return copy


def address(x: Leaf) -> int | None:
    """Where the first shard of a JAX array lies; None unless it is concrete and alive."""
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer) or x.is_deleted():
        return None
    return x.addressable_data(0).unsafe_buffer_pointer()


def is_shared(x: Leaf, y: Leaf) -> bool:
    """Whether overwriting `x` might change `y`, or delete it."""
    if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
        return np.may_share_memory(x, y)
    return address(x) is not None and address(x) == address(y)
