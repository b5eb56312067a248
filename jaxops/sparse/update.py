"""Updating a variable and its slots, whole or at some rows, with one rule."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.sparse import mesh
from jaxops.sparse.ids import PAD
from jaxops.sparse.loops import differentiable_as, largest
from jaxops.sparse.merge import merge
from jaxops.sparse.rows import per_row, read_rows, write_rows

# On a CPU, rows are updated this many values at a time, so that they stay in the cache between the
# rule's passes, and so that the padding left by a merge can be skipped.
_CHUNK_VALUES = 2**15

Arrays = dict[str, jax.Array]


class Store:
    """Named arrays for a rule to read and then write, each once.

    With `ids`, the rule sees only those rows. If `valid` is false, writes change nothing.
    """

    def __init__(self, arrays: Mapping[str, Any], valid: Any, ids: jax.Array | None = None):
        self.arrays, self._valid, self._ids = dict(arrays), valid, ids

    def __contains__(self, name: str) -> bool:
        return name in self.arrays

    def read(self, name: str) -> jax.Array:
        array = self.arrays[name]
        return array if self._ids is None else read_rows(array, self._ids)

    def write(self, name: str, value: jax.Array) -> jax.Array:
        """Stores `value`, and returns it for the rule to go on with."""
        new = value.astype(self.arrays[name].dtype)
        if self._valid is not None:
            new = jnp.where(self._valid, new, self.read(name))
        self.arrays[name] = (
            new if self._ids is None else write_rows(self.arrays[name], self._ids, new)
        )
        # Read it back: XLA then fuses each read, the arithmetic and the write into one pass, where
        # reusing the value would make it keep a copy of the rows.
        return self.read(name) if new.dtype == value.dtype else value


Rule = Callable[[Store, jax.Array], Any]
"""Takes the store and the gradient, and treats each row on its own. May return a value a row."""


def update_whole(rule: Rule, arrays: Arrays, valid: Any, grad: jax.Array) -> tuple[Arrays, Any]:
    """The new arrays, and what the rule returned."""
    store = Store(arrays, valid)
    output = rule(store, grad)
    return store.arrays, output


def update_rows(
    rule: Rule, tables: Arrays, valid: Any, ids: jax.Array, values: jax.Array
) -> tuple[Arrays, jax.Array, Any]:
    """Runs the rule once on each listed row, with the sum of its values.

    Returns:
        The new tables, the merged ids, and what the rule returned for them, with 0 for `PAD`.
    """

    @jax.jit
    def at_once(tables: Arrays, ids: jax.Array, values: jax.Array) -> tuple[Arrays, Any]:
        store = Store(tables, valid, ids)
        output = rule(store, values)
        return store.arrays, jax.tree.map(lambda x: jnp.where(per_row(ids != PAD, x), x, 0), output)

    def in_chunks(tables: Arrays, ids: jax.Array, values: jax.Array) -> tuple[Arrays, Any]:
        def step(i: jax.Array, carry: tuple[Arrays, Any]) -> tuple[Arrays, Any]:
            part = (lax.dynamic_slice_in_dim(x, i * chunk, chunk) for x in (ids, values))
            tables, output = at_once(carry[0], *part)
            insert = functools.partial(
                lax.dynamic_update_slice_in_dim, start_index=i * chunk, axis=0
            )
            return tables, jax.tree.map(insert, carry[1], output)

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(at_once, tables, ids, values)[1])
        return lax.fori_loop(0, largest(-(-merged.size // chunk)), step, (tables, zeros))

    table = next(iter(tables.values()))
    chunk = max(_CHUNK_VALUES // max(math.prod(values.shape[1:]), 1), 2)
    if len(ids) <= 2 * chunk or mesh.is_on_mesh(table):
        merged = merge(ids, values, len(table))
        tables, output = at_once(tables, *merged[:2])
    else:
        merged = merge(ids, values, len(table), spare=-len(ids) % chunk)
        fast = functools.partial(lax.platform_dependent, cpu=in_chunks, default=at_once)
        tables, output = differentiable_as(at_once, fast, tables, *merged[:2])
    return tables, merged.ids[: len(ids)], jax.tree.map(lambda x: x[: len(ids)], output)
