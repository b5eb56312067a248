"""Adding an update to its table in the kernel that computes it, while each row is in the cache.

optax leaves that to `apply_updates`, which comes later, and which the user may give another table,
or a scaled update, or never call. So the engine only *offers* the sum, as one more result. The
update carries it as a hint, and `table + update` takes it if both are those that it was made from.

The offer is a kernel and then an addition, just as without it. JAX's dead-code pass knows which
results were wanted, so it is there that the two become one kernel, or the addition is dropped.
Where that pass does not reach, as in the body of a `while_loop`, XLA drops an unwanted addition.
"""

import jax

from jaxops._types import Aval, Eqn, Table
from jaxops.backends.kernel import Kernel
from jaxops.engine import run_rows
from jaxops.engine.run_rows import Rowwise, Written
from jaxops.rows.add import add_rows
from jaxops.rows.batch import NUM_OPERANDS, Batch

_FIRST_TABLE = run_rows.NUM_SPARED + NUM_OPERANDS


def run_and_offer(work: Rowwise, table: Table) -> tuple[Written, Table]:
    """`run_on_rows`, and the table plus the update. The program must not store that table."""
    target = next((i for i, x in enumerate(work.tables) if x is table), len(work.tables))
    *results, applied = _OFFER(table, *work.args, target=target, **work.params)
    return Written.of(work.program, results), applied


def _reference(table: Table, *args: jax.Array, target: int, **params: object) -> list[jax.Array]:
    results = run_rows.KERNEL(*args, **params)
    return [*results, add_rows(table, Batch(results[0], results[-1], is_merged=True))]


def _result_types(table: Aval, *avals: Aval, target: int, **params: object) -> list[Aval]:
    return [*run_rows.KERNEL.result_types(*avals, **params), table.update(weak_type=False)]


def _prune(eqn: Eqn, is_used: list[bool]) -> Eqn:
    (table, *invars), (*outvars, applied), params = eqn.invars, eqn.outvars, dict(eqn.params)
    program, target = params["program"], params.pop("target")
    *is_used, is_applied = is_used
    if is_applied:
        if target == program.num_tables:
            program = program.with_spare_table()
            invars.insert(_FIRST_TABLE + target, table)
        params["program"] = program.adding_update_to(target)
        # A store comes before the update.
        outvars.insert(-1, applied)
        is_used.insert(-1, True)
    primitive = run_rows.KERNEL.primitive
    eqn = eqn.replace(primitive=primitive, invars=invars, outvars=outvars, params=params)
    return run_rows.prune(eqn, is_used)


_OFFER = Kernel(
    "offer",
    reference=_reference,
    result_types=_result_types,
    accepts=lambda *_, **__: False,
    prune=_prune,
)
