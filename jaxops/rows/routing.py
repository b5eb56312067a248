"""Taking ids to the devices that own them, in buffers that do not grow with the mesh.

A device has room for twice its share for each owner. Ids travel in rounds, in the order of a hash.
The devices find the lowest hash that does not fit in some device's buffer, and a round takes every
id with a lower hash. So no id is dropped, equal ids meet in one round, and every round but the last
fills a buffer.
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
    """For each entry of the send buffers, the position of its id in the batch, or `PAD`."""

    def send(self, x: jax.Array, fill: int | None = None) -> jax.Array:
        """Sends each id's entry of `x` to the id's owner, and gives what this device receives."""
        buffers = gather(x, self.origins)
        return self._swap(
            buffers if fill is None else jnp.where(self.origins == PAD, fill, buffers)
        )

    def reply(self, answers: jax.Array, into: jax.Array) -> jax.Array:
        """Sends an answer back for each id received, and writes those that return into `into`."""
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
    # The multiplier is odd, so distinct ids get distinct keys.
    keys = ids.astype(jnp.uint32) * np.uint32(0x9E3779B1) % _NO_KEY
    owners = jnp.where(ids == PAD, split.size, owners)
    owners, keys, positions = lax.sort((owners, keys, lax.iota(jnp.int32, length)), num_keys=2)
    is_start = owners != jnp.roll(owners, 1)

    def go(carry: PyTree) -> PyTree:
        first, state = carry
        waits = (keys >= first) & (owners < split.size)
        rank = rank_in_run(waits, is_start)
        end = lax.pmin(jnp.min(jnp.where(waits & (rank >= room), keys, _NO_KEY)), split.axes)
        destinations = jnp.where(waits & (keys < end), owners * room + rank, PAD)
        origins = scatter(
            jnp.full(split.size * room, PAD, jnp.int32), destinations, "set", positions
        )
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
