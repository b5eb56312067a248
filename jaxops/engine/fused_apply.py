"""Adding an update to its table in the kernel that computes it, while each row is in the cache.

optax leaves that to `apply_updates`, which comes later, and which the user may give another table,
or a scaled update, or never call. So the engine only *offers* the sum, as one more result. The
update carries it as a hint, and `table + update` takes it if both are those that it was made from.

The offer is a kernel and then an addition, just as without it. JAX's dead-code pass knows which
results were wanted. If the sum is one, a CPU makes one kernel of the two, and if not, the addition
is dropped. Where that pass does not reach, as in the body of a `while_loop`, XLA drops it instead.

`stochastic_rounding` changes the update on its way, so the sum that it wants is another. It says so
with `rounding`, around the optimizer, since no argument can take its key through a user's chain.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxops._types import Eqn, Leaf, Table
from jaxops.engine import run_rows
from jaxops.engine.run_rows import Rowwise, Written
from jaxops.lowering.operation import Kernel
from jaxops.rows.add import add_rows
from jaxops.rows.batch import NUM_OPERANDS, Batch
from jaxops.rows.round import round_rows

_FIRST_TABLE = run_rows.NUM_SPARED + NUM_OPERANDS
_T = TypeVar("_T")


_KEYS: contextvars.ContextVar[Mapping[int, jax.Array | None]] = contextvars.ContextVar("keys")


class Applied(NamedTuple):
    """A table, and that table plus an update."""

    before: Table
    after: Table
    is_rounded: bool = False
    """Whether the update was first rounded, with the table's `rounding_key`."""


@contextlib.contextmanager
def rounding(tables: Sequence[Leaf], keys: Sequence[jax.Array | None]) -> Iterator[None]:
    """Within this, what is offered for each table that has a key is rounded with it."""
    token = _KEYS.set(dict(zip(map(id, tables), keys, strict=True)))
    try:
        yield
    finally:
        _KEYS.reset(token)


def rounding_key(table: Leaf) -> jax.Array | None:
    return _KEYS.get({}).get(id(table))


def run_and_offer(work: Rowwise, table: Table) -> tuple[Written, Applied]:
    """`run_on_rows`, and the table plus the update. The program must not store that table."""
    target = next((i for i, x in enumerate(work.tables) if x is table), len(work.tables))
    key = rounding_key(table)
    *results, after = _OFFER(
        table,
        jnp.int32(0) if key is None else key,
        *work.args,
        offer=_Offer(target, is_rounded=key is not None),
        **work.params,
    )
    return Written.of(work.program, results), Applied(table, after, key is not None)


class _Offer(NamedTuple):
    target: int
    """The table's position among the program's, or their number if it is not one of them."""
    is_rounded: bool
    is_taken: bool = False
    has_update: bool = True
    """Whether the update is still a result. The sum always is the last."""

    def results(self, written: Sequence[_T], applied: _T) -> list[_T]:
        return [*(written if self.has_update else written[:-1]), applied]


def _in_two(
    table: Table, key: jax.Array, *args: jax.Array, offer: _Offer, **params: Any
) -> list[jax.Array]:
    written = run_rows.KERNEL(*args, **params | {"lists_ids": True})
    ids, update = written[0], written[-1]
    if offer.is_rounded:
        update = round_rows(table, ids, update.astype(jnp.float32), key)
    return offer.results(written, add_rows(table, Batch(ids, update, is_merged=True)))


def _in_one(
    table: Table, key: jax.Array, *args: jax.Array, offer: _Offer, **params: Any
) -> list[jax.Array]:
    if not offer.is_taken:
        return _in_two(table, key, *args, offer=offer, **params)
    program = params["program"]

    def after_tables(x: jax.Array) -> tuple[jax.Array, ...]:
        at = _FIRST_TABLE + program.num_tables
        return *args[:at], x, *args[at:]

    if offer.target == program.num_tables:
        program, args = program.with_spare_table(), after_tables(table)
    if offer.is_rounded:
        program, args = program.rounding_update_into(offer.target), after_tables(key)
    else:
        program = program.adding_update_to(offer.target)
    program = program if offer.has_update else program._replace(update=None)
    ids, (*stores, applied), update = Written.of(
        program, run_rows.KERNEL(*args, **params | {"program": program})
    )
    return [ids, *stores, *([] if update is None else [update]), applied]


def _prune(eqn: Eqn, is_used: list[bool]) -> Eqn:
    params, (*written, applied) = dict(eqn.params), eqn.outvars
    offer = params.pop("offer")
    if not is_used[-1] and offer.has_update:
        plain = {"invars": eqn.invars[2:], "outvars": written, "params": params}
        return run_rows.prune(
            eqn.replace(primitive=run_rows.KERNEL.primitive, **plain), is_used[:-1]
        )
    taken = offer._replace(is_taken=True, has_update=offer.has_update and is_used[-2])
    outvars = taken.results(written, applied) if offer.has_update else eqn.outvars
    return eqn.replace(outvars=outvars, params=params | {"offer": taken, "lists_ids": is_used[0]})


_OFFER = Kernel(
    "offer",
    reference=_in_two,
    result_types=lambda table, key, *avals, offer, **params: offer.results(
        run_rows.KERNEL.result_types(*avals, **params), table.update(weak_type=False)
    ),
    on_cpu=_in_one,
    prune=_prune,
)
