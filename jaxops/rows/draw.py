"""Setting rows of tables to values that a function draws from each row's seed.

Few of a batch's ids name a row, and drawing a row costs more than training it. So the reference
moves those ids to the front, and draws for a share of the batch at a time, until none is left.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import partial_eval

from jaxops._types import Ids, Jaxpr, Rows, Table
from jaxops.jaxpr.closures import trace_open
from jaxops.lowering.cumulative import running_sum
from jaxops.lowering.operation import operation
from jaxops.rows.fill import fill_rows
from jaxops.rows.indexing import PAD, gather, scatter

# The loop takes at most this many turns, and each draws at least this many rows.
_MAX_CHUNKS, _MIN_CHUNK = 16, 128


def draw_rows(
    tables: Sequence[Table],
    ids: Ids,
    seeds: jax.Array,
    draw: Callable[[jax.Array], Mapping[int, Rows]],
) -> dict[int, Table]:
    """The tables that change, by their positions.

    Args:
        tables: Only those that `draw` names need be arrays.
        ids: Distinct rows, and `PAD`.
        seeds: An entry for each row of the tables.
        draw: Given one entry, a batch of one row for some of the tables, by their positions.
    """

    def one_row(seed: jax.Array) -> dict[int, jax.Array]:
        return {i: x[0].astype(tables[i].dtype) for i, x in draw(seed).items()}

    jaxpr, consts, treedef = trace_open(one_row, seed := gather(seeds, ids)[0])
    jaxpr, is_used = partial_eval.dce_jaxpr(jaxpr, True, [False] * len(consts) + [True])
    consts = [x for x, keep in zip(consts, is_used, strict=False) if keep]
    positions = list(treedef.unflatten(jaxpr.outvars))
    # JAX takes the pruned jaxpr for one with hijax in it if the whole had any. A new trace is not.
    jaxpr, consts, _ = trace_open(functools.partial(jax.core.eval_jaxpr, jaxpr, (), *consts), seed)
    results = fill_by(ids, seeds, consts, [tables[i] for i in positions], jaxpr=jaxpr)
    return dict(zip(positions, results, strict=True))


def rows_for(jaxpr: Jaxpr, consts: Sequence[jax.Array], seeds: jax.Array) -> list[Rows]:
    """For each table, a row for each seed."""
    return jax.vmap(lambda seed: jax.core.eval_jaxpr(jaxpr, (), *consts, seed))(seeds)


@operation("draw", lambda ids, seeds, consts, tables, jaxpr: tables)
def fill_by(
    ids: Ids, seeds: jax.Array, consts: list[jax.Array], tables: list[Table], *, jaxpr: Jaxpr
) -> list[Table]:
    is_symbolic = jax.export.is_symbolic_dim(ids.size)
    size = _MIN_CHUNK if is_symbolic else max(ids.size // _MAX_CHUNKS + 1, _MIN_CHUNK)
    counts = running_sum(ids != PAD)
    packed = jnp.full_like(ids, PAD, shape=(ids.size + size,))
    packed = scatter(packed, jnp.where(ids != PAD, counts - 1, PAD), "set", ids)

    def fill_chunk(chunk: jax.Array, tables: list[Table]) -> list[Table]:
        rows = lax.dynamic_slice_in_dim(packed, chunk * size, size)
        return fill_rows(rows, tables, rows_for(jaxpr, consts, gather(seeds, rows)))

    return lax.fori_loop(0, -(-counts[-1] // size), fill_chunk, tables)
