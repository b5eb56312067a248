"""Adding an update to its table in the same visit to each row that computes the update.

optax leaves that addition to `apply_updates`, which comes later, and which the user may give
another table, or a scaled update, or never call. So the engine only *offers* the sum, as one more
result. `sparse/hints/` takes the offer to `table + update`.

As it is traced, the operation is an update followed by an addition. JAX's dead-code elimination
then shows which results are used. If the sum is, the addition joins the vector program, on every
platform. If not, the addition is dropped. Where that pass does not reach, as in the body of a
`while_loop`, the two steps stay apart, and XLA drops an unused one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxops._types import Eqn, Table
from jaxops.engine import run_rows
from jaxops.engine.run_rows import NUM_MERGED, UPDATE_ROWS, Rowwise, Written
from jaxops.lowering.operation import ALL_PLATFORMS, Implementation, Needs, Operation
from jaxops.rows.add import add_rows
from jaxops.rows.batch import NUM_OPERANDS, Batch
from jaxops.rows.round import round_rows

_T = TypeVar("_T")


def run_and_apply(work: Rowwise, table: Table, key: jax.Array | None) -> tuple[Written, Table]:
    """`run_on_rows`, and the table plus the update. The program must not store that table.

    With a `key`, the sum is rounded stochastically.
    """
    position = next((i for i, x in enumerate(work.tables) if x is table), len(work.tables))
    *results, applied = UPDATE_AND_APPLY(
        table,
        jnp.int32(0) if key is None else key,
        *work.args,
        apply=_Apply(position, at_random=key is not None),
        **work.params,
    )
    return Written.of(work.program, results), applied


class _Apply(NamedTuple):
    position: int
    """The table's position among the program's tables; one past the last if it is not there."""
    at_random: bool
    is_used: bool = False
    """Whether dead-code elimination has found that the sum is used."""
    has_update: bool = True
    """Whether the update is still a result. The sum always is the last."""

    def results(self, written: Sequence[_T], applied: _T) -> list[_T]:
        return [*(written if self.has_update else written[:-1]), applied]


def _in_two_visits(
    table: Table, key: jax.Array, *args: jax.Array, apply: _Apply, **params: Any
) -> list[jax.Array]:
    written = UPDATE_ROWS(*args, **params | {"keeps_order": True})
    ids, update = written[0], written[-1]
    if apply.at_random:
        update = round_rows(table, ids, update.astype(jnp.float32), key)
    return apply.results(written, add_rows(table, Batch(ids, update, is_merged=True)))


def _in_one_visit(
    table: Table, key: jax.Array, *args: jax.Array, apply: _Apply, **params: Any
) -> list[jax.Array]:
    program = params["program"]

    def after_tables(x: jax.Array) -> tuple[jax.Array, ...]:
        at = NUM_MERGED + NUM_OPERANDS + program.num_tables
        return *args[:at], x, *args[at:]

    if apply.position == program.num_tables:
        program, args = program.with_spare_table(), after_tables(table)
    if apply.at_random:
        args = after_tables(key)
    program = program.adding_update_to(apply.position, at_random=apply.at_random)
    program = program if apply.has_update else program._replace(update=None)
    ids, (*stores, applied), update = Written.of(
        program, UPDATE_ROWS(*args, **params | {"program": program})
    )
    return [ids, *stores, *([] if update is None else [update]), applied]


def _prune(eqn: Eqn, is_used: list[bool]) -> Eqn:
    params, (*written, applied) = dict(eqn.params), eqn.outvars
    old = params.pop("apply")
    if not is_used[-1] and old.has_update:
        plain = {"invars": eqn.invars[2:], "outvars": written, "params": params}
        return run_rows.prune(eqn.replace(primitive=UPDATE_ROWS.primitive, **plain), is_used[:-1])
    new = old._replace(is_used=True, has_update=old.has_update and is_used[-2])
    program = params["program"] if new.has_update else params["program"]._replace(update=None)
    return eqn.replace(
        outvars=new.results(written, applied) if old.has_update else eqn.outvars,
        params=params | {"apply": new, "keeps_order": is_used[0] or program.depends_on_order},
    )


UPDATE_AND_APPLY = Operation(
    "update_and_apply",
    reference=_in_two_visits,
    result_types=lambda table, key, *avals, apply, **params: apply.results(
        UPDATE_ROWS.result_types(*avals, **params), table.update(weak_type=False)
    ),
    prune=_prune,
)
UPDATE_AND_APPLY.add(
    Implementation(
        ALL_PLATFORMS, _in_one_visit, lambda *_, apply, **__: apply.is_used, Needs.WHOLE_ARRAYS
    )
)
