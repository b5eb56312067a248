"""The ring, which holds what has become of an idle row since each of the last few steps.

An entry of the ring is a set of *probes*: made-up rows that have been idle since the entry was
begun. Probe `j` began with a 1 in array `j` and 0 in the others, so `probes[k, j]` is how much of a
row's old array `j` is now in its array `k`. One more probe began with all zeros, and collects any
constant. The last ones are those of `quotient.py`.

The param's probes hold only its change. A decay of 1e-7 a step would be rounded with a bias in a
number near 1, and is not in a number near 0.

A row's stamp names the entry that takes it to the present. Each step reuses the oldest entry, so it
also *sweeps* a share of the table, in such a way that every row is swept once in each turn.

A checkpoint holds the ring but no `Form`, and the optimizer that opens it may have a zero rate
where the saving one had none. So what a row is owed is read from all the probes, whatever the form
lists.
"""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops import _checks, _dtypes
from jaxops._tree import chunks
from jaxops._types import Flag, Ids, Rows, Shape, Table
from jaxops.lowering.cut import cut
from jaxops.rows.indexing import PAD, is_row, per_row, scatter
from jaxops.sharding import mesh
from jaxops.transforms.exact import quotient
from jaxops.transforms.exact_state import CONSTANT, QUOTIENT, Form, Ring

# The two numbers below are part of the format of saved state.
# Each entry of the ring costs a step about as much as sweeping this many of the table's values.
_ENTRY_COST = 32
# The sweep takes runs of this many rows. They lie far apart, so a table's shards share the work.
_RUN = 16
MOVE_STATE = (
    "call catch_up, and put its inner_state into this optimizer's new state; or with a Trainer, "
    "call trainer.replace(run, old.params(run), vocabularies=old.vocabularies(run)), where old is "
    "the trainer that made the run"
)


def new_ring(table: Table | jax.ShapeDtypeStruct, form: Form, row_shape: Shape) -> Ring:
    """A ring in which every row is up to date. Its length balances its cost with the sweep's."""
    size, count = math.prod(table.shape) // max(math.prod(row_shape), 1), len(form.terms)
    length = max(math.isqrt(size // _ENTRY_COST), 16) if any(form.terms) else 1
    num_probes = count + 1 + (quotient.NUM_PROBES if form.quotient else 0)
    dtype = _dtypes.real(_dtypes.wide(table.dtype))
    shape = count, num_probes, length, *row_shape
    # Made in NumPy, these cost a compiled `init` no function of their own.
    probes = jnp.array(np.broadcast_to(new_entry(shape, dtype), shape))
    scales = jnp.array(np.ones((2, length, *row_shape), dtype))
    return Ring(
        stamps=mesh.full_beside(table, table.shape[: form.row_axes], 0, jnp.int32),
        position=mesh.beside(table, jnp.zeros((), jnp.int32)),
        probes=mesh.beside(table, probes),
        scales=mesh.beside(table, scales),
    )


def saved_form(ring: Ring, form: Form) -> Form:
    """The form, without the terms that this ring has no probes for.

    The ring may come from a checkpoint of an optimizer that lacked those terms, and then its rows
    are not owed them.

    Raises:
        ValueError: If the ring holds steps of a kind that the form has no place for.
    """
    count, num_probes = ring.probes.shape[:2]
    has_quotient = num_probes > count + 1
    if ring.length == 1:
        return form._replace(terms=((),) * len(form.terms), quotient=None)
    if count != len(form.terms) or not any(form.terms) or (has_quotient and not form.quotient):
        raise ValueError(
            f"the state owes rows of params{form.path} steps that this optimizer does not take, as "
            "happens if it was saved with a rate that is now 0. Restore it with the optimizer that "
            f"saved it, {MOVE_STATE}"
        )
    if has_quotient:
        return form
    terms = tuple(tuple(j for j in own if j != QUOTIENT) for own in form.terms)
    return form._replace(terms=terms, quotient=None)


def restarted(ring: Ring) -> Ring:
    """The ring as `new_ring` makes it, for a table whose rows are all up to date."""
    fresh: tuple[ArrayLike, ...] = 0, 0, new_entry(ring.probes.shape, ring.probes.dtype), 1
    # The condition is always false. Selecting from the old arrays gives the new ones their
    # sharding.
    return Ring(*(jnp.where(ring.position < 0, x, y) for x, y in zip(ring, fresh, strict=True)))


def may_owe(ring: Ring) -> Flag:
    """False if no entry has seen a step that moves an idle row, as in a ring that has restarted."""
    probes = _checks.known(ring.probes)
    return (probes != new_entry(probes.shape, probes.dtype)).any()


def new_entry(shape: Shape, dtype: jnp.dtype) -> np.ndarray:
    """The probes of one entry that has just begun, shaped to broadcast to those of a ring."""
    start = np.eye(*shape[:2], dtype=dtype)
    start[:1] = 0
    return start.reshape(*shape[:2], *[1] * len(shape[2:]))


def sweep(ring: Ring) -> Ids:
    """The rows to sweep in this step. Some may be out of range."""
    num_runs = -(-ring.stamps.size // (_RUN * ring.length))
    runs = ring.position + ring.length * jnp.arange(num_runs, dtype=jnp.int32)
    return (_RUN * runs[:, None] + jnp.arange(_RUN, dtype=jnp.int32)[None]).ravel()


def rest_of_sweep(ring: Ring, ids: Ids) -> Ids:
    """The sweep, with `PAD` for each of these distinct rows, and for an id out of range."""
    runs, offsets = divmod(ids, _RUN)
    turns, positions = divmod(runs, ring.length)
    at = jnp.where((ids != PAD) & (positions == ring.position), _RUN * turns + offsets, PAD)
    swept = sweep(ring)
    swept = jnp.where(is_row(swept, ring.stamps.size), swept, PAD)
    return scatter(swept, at, "set", jnp.full_like(ids, PAD))


def changing(form: Form) -> list[int]:
    """The arrays that a catch-up writes. The param may be owed steps even if it has no terms."""
    return [k for k, terms in enumerate(form.terms) if terms or (k == 0 and any(form.terms))]


def missed(ring: Ring, form: Form, stamps: jax.Array, arrays: Sequence[Rows]) -> dict[int, Rows]:
    """What the steps since `stamps` do to these rows: the param's change, and each slot's value.

    Only the arrays that are `changing` have an entry.
    """
    (count, num_probes, *by_entry), dtype = ring.probes.shape, ring.probes.dtype
    all_probes = chunks(cut(ring.probes, [tuple(by_entry)] * (count * num_probes)), num_probes)

    column = lax.expand_dims(stamps, [-1])

    def entries(values: jax.Array) -> jax.Array:
        """Takes a value for each entry of the ring, and gives each row that of its own entry."""
        if sharding := mesh.lookup_sharding(values, stamps):
            return values.at[stamps].get(
                mode="clip", wrap_negative_indices=False, out_sharding=sharding
            )
        # Indexing gives the same, but takes four times as long to trace.
        numbers = lax.GatherDimensionNumbers(
            tuple(range(stamps.ndim, stamps.ndim + values.ndim - 1)), (0,), (0,)
        )
        return lax.gather(values, column, numbers, (1, *values.shape[1:]), mode="clip")

    @functools.cache
    def old(k: int) -> Rows:
        return per_row(arrays[k], arrays[0]).astype(dtype)

    if form.quotient:
        mu, nu = map(old, form.quotient)
        point = quotient.FitPoint.of(mu, nu, *map(entries, cut(ring.scales, [tuple(by_entry)] * 2)))

    def sources(shape: Shape) -> list[int]:
        """All the terms that can reach an array whose rows have this shape."""
        fitting = [
            j
            for j, x in enumerate(arrays)
            if _dtypes.is_inexact(x.dtype) and x.ndim <= arrays[0].ndim
            if all(a in (1, b) for a, b in zip(old(j).shape, shape, strict=True))
        ]
        has_quotient = form.quotient and set(form.quotient) <= set(fitting)
        return [CONSTANT, *fitting, *([QUOTIENT] if has_quotient else [])]

    def new(k: int) -> Rows:
        # A slot with one value for each row has the same factors all along the row.
        probes, row = all_probes[k], old(k).shape[stamps.ndim :]
        if any(map(operator.gt, by_entry[1:], row)):
            probes = [x[:, *map(slice, row)] for x in probes]

        @functools.cache
        def factor(probe: int) -> Rows:
            return entries(probes[probe])

        def term(j: int) -> Rows:
            if j == QUOTIENT:
                return point.effect(
                    [*map(factor, range(count + 1, num_probes)[: quotient.NUM_NODES])]
                )
            return factor(count) if j == CONSTANT else factor(j) * old(j)

        def unlisted(j: int) -> Rows:
            """A term that the form lacks. With a factor of 0, even an infinite value adds 0."""
            if j == CONSTANT:
                return term(j)
            return jnp.where(factor(count + 1 if j == QUOTIENT else j) == 0, 0, term(j))

        others = [] if k in (form.quotient or ()) else sources(old(k).shape)
        terms = [
            *map(term, form.terms[k]),
            *(unlisted(j) for j in others if j not in form.terms[k]),
        ]
        total = functools.reduce(jnp.add, terms)
        return jnp.broadcast_to(total, old(k).shape).reshape(arrays[k].shape)

    return {k: new(k) for k in changing(form)}
