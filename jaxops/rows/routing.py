"""Taking ids to the devices that own them, in buffers that do not grow with the mesh.

A device has room for twice its share for each owner. Ids travel in rounds, in the order of a hash.
A round takes, on all devices, every id below the first that fails to fit on any. So no id is
dropped, equal ids meet in one round, and every round but the last fills a buffer.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._types import Ids, PyTree, Shape, Table
from jaxops.lowering.cumulative import rank_in_run
from jaxops.rows.indexing import PAD, gather, scatter
from jaxops.rows.stacks import ravel, unravel
from jaxops.sharding import mesh
from jaxops.sharding.split import Split, split_axis

# With less room for each owner, an uneven batch would take many rounds by chance alone.
_MIN_ROOM = 8
_NO_KEY = np.uint32(2**31)


class Round(NamedTuple):
    split: Split
    origins: Ids
    """For each place in the buffers, the position of the id that it takes, or `PAD`."""

    def send(self, x: jax.Array, fill: int | None = None) -> jax.Array:
        """The entries of `x`, which has one for each id, that all devices send to this one."""
        buffers = gather(x, self.origins)
        return self._swap(
            buffers if fill is None else jnp.where(self.origins == PAD, fill, buffers)
        )

    def reply(self, answers: jax.Array, into: jax.Array) -> jax.Array:
        """`into`, with the answers to the ids that this device sent in their places."""
        return scatter(into, self.origins, "set", self._swap(answers))

    def _swap(self, buffers: jax.Array) -> jax.Array:
        return lax.all_to_all(buffers, self.split.axes, 0, 0, tiled=True)


def send_in_rounds(
    split: Split, ids: Ids, owners: Ids, serve: Callable[[Round, PyTree], PyTree], state: PyTree
) -> PyTree:
    """On each device, calls `serve` for round after round until all ids have been to their owners.

    A device's ids are distinct, or `PAD`, which stays where it is.
    """
    length = len(ids)
    room = min(length, max(-(-2 * length // split.size), _MIN_ROOM))
    # The factor is odd, so distinct ids get distinct keys.
    keys = ids.astype(jnp.uint32) * np.uint32(0x9E3779B1) % _NO_KEY
    owners = jnp.where(ids == PAD, split.size, owners)
    owners, keys, positions = lax.sort((owners, keys, lax.iota(jnp.int32, length)), num_keys=2)
    is_start = owners != jnp.roll(owners, 1)

    def go(carry: PyTree) -> PyTree:
        first, state = carry
        waits = (keys >= first) & (owners < split.size)
        rank = rank_in_run(waits, is_start)
        end = lax.pmin(jnp.min(jnp.where(waits & (rank >= room), keys, _NO_KEY)), split.axes)
        places = jnp.where(waits & (keys < end), owners * room + rank, PAD)
        origins = scatter(jnp.full(split.size * room, PAD, jnp.int32), places, "set", positions)
        return end, serve(Round(split, origins), state)

    return lax.while_loop(lambda carry: carry[0] < _NO_KEY, go, (np.uint32(0), state))[1]


class Shards(NamedTuple):
    """How a table's rows are dealt out."""

    split: Split
    id_shape: Shape
    axis: int

    @staticmethod
    def of(split: Split, table: Table, row_axes: int) -> "Shards":
        return Shards(split, table.shape[:row_axes], split_axis(table) or 0)

    @property
    def num_rows(self) -> int:
        return math.prod(self.id_shape)

    def visit(
        self, ids: Ids, serve: Callable[[Round, Ids, PyTree], PyTree], state: PyTree
    ) -> PyTree:
        """Sends ids to the owners of their rows. `serve` also gets the ids within its own shard."""
        positions, sizes = list(unravel(ids, self.id_shape)), list(self.id_shape)
        sizes[self.axis] //= self.split.size
        owners, positions[self.axis] = divmod(positions[self.axis], sizes[self.axis])
        own = ravel(positions, tuple(sizes))
        return send_in_rounds(
            self.split, ids, owners, lambda x, state: serve(x, x.send(own, PAD), state), state
        )


def routed(reference: Callable[..., PyTree]) -> Callable[..., Callable[..., PyTree]]:
    """Compiles a function whose first argument is static, with the derivative of `reference`.

    The function's own loop of rounds is a `while`, which JAX cannot differentiate in reverse.
    """

    def decorate(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
        call = jax.custom_jvp(jax.jit(fun, static_argnums=0), nondiff_argnums=(0,))

        @call.defjvp
        def _(static: object, primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
            result = call(static, *primals)
            slope = jax.jvp(functools.partial(reference, static), primals, tangents)[1]
            return result, mesh.retype(slope, jax.typeof(result))

        return call

    return decorate
