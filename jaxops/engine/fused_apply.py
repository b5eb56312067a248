"""Adding an update to its table in the same visit to each row that computes the update.

optax leaves that addition to `apply_updates`, which comes later, and which the user may give
another table, or a scaled update, or never call. So the engine only *offers* the sum, as one more
result. `sparse/hints/` takes the offer to `table + update`.

As it is traced, the operation is an update followed by an addition, for each of an optimizer's
tables. JAX's dead-code elimination then shows which results are used. If a sum is, its addition
joins the vector program, on every platform. If not, the addition is dropped, as is an update that
nothing reads. Where that pass does not reach, as in the body of a `while_loop`, the two steps stay
apart, and XLA drops an unused one.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxops._tree import split_list
from jaxops._types import Aval, Eqn, Table, Var
from jaxops.engine.run_rows import NUM_MERGED, UPDATE_ROWS, Rowwise, Settings, Written
from jaxops.engine.run_tables import run_on_tables
from jaxops.lowering.operation import ALL_PLATFORMS, Idle, Implementation, Needs, Operation
from jaxops.rows.add import add_rows
from jaxops.rows.batch import NUM_OPERANDS, Batch
from jaxops.rows.indexing import PAD
from jaxops.rows.round import round_rows

_T = TypeVar("_T")


class Target(NamedTuple):
    """A table to add an update to. The program must not store it."""

    table: Table
    key: jax.Array | None
    """With a key, the sum is rounded stochastically."""


def run_and_apply(
    works: Sequence[Rowwise], targets: Sequence[Target | None]
) -> list[tuple[Written, Table | None]]:
    """`run_on_tables`, and for each work that has a target, that table plus the update."""
    args, parts = list[jax.Array](), list[_Part]()
    for work, target in zip(works, targets, strict=True):
        args += work.args
        apply = None
        if target:
            table, key = target
            position = next((i for i, x in enumerate(work.tables) if x is table), len(work.tables))
            apply = _Apply(position, at_random=key is not None)
            args += table, jnp.int32(0) if key is None else key
        parts.append(_Part(work.settings, apply))
    results = UPDATE_AND_APPLY(*args, parts=tuple(parts)) if parts else []
    return [
        (Written.of(own, part.settings.program), own[-1] if part.apply else None)
        for part, own in zip(parts, _results_by_part(results, parts), strict=True)
    ]


class _Apply(NamedTuple):
    position: int
    """The table's position among the program's tables; one past the last if it is not there."""
    at_random: bool
    is_used: bool = False
    """Whether dead-code elimination has found that the sum is used."""
    has_update: bool = True
    """Whether the update is still a result."""


class _Part(NamedTuple):
    """One table's share. An `apply` adds a table and a key to its arrays, and a result."""

    settings: Settings
    apply: _Apply | None

    def results(self, written: Sequence[_T], applied: _T) -> list[_T]:
        """Its results, given those of `UPDATE_ROWS`, and the sum."""
        if not self.apply:
            return list(written)
        return [*(written if self.apply.has_update else written[:-1]), applied]


def _args_by_part(args: Iterable[_T], parts: Sequence[_Part]) -> list[list[_T]]:
    return split_list(args, (x.settings.num_args + (2 if x.apply else 0) for x in parts))


def _results_by_part(results: Iterable[_T], parts: Sequence[_Part]) -> list[list[_T]]:
    return split_list(results, (len(x.results(range(x.settings.num_results), 0)) for x in parts))


def _run(*args: jax.Array, parts: Sequence[_Part], may_join: bool) -> list[jax.Array]:
    """With `may_join`, each addition that is known to be used joins its vector program."""

    def prepared(part: _Part, args: Sequence[jax.Array]) -> Rowwise:
        work = Rowwise.of(args, part.settings)
        if part.apply and part.apply.is_used and may_join:
            return _with_addition(work, part.apply, *args[-2:])
        return work._replace(keeps_order=True) if part.apply else work

    def finished(part: _Part, args: Sequence[jax.Array], written: Written) -> list[jax.Array]:
        if not part.apply:
            return written.results
        if part.apply.is_used and may_join:
            return [*written._replace(stores=written.stores[:-1]).results, written.stores[-1]]
        (table, key), ids, update = args[-2:], written.ids, written.results[-1]
        if part.apply.at_random:
            update = round_rows(table, ids, update.astype(jnp.float32), key)
        return part.results(written.results, add_rows(table, Batch(ids, update, is_merged=True)))

    own = _args_by_part(args, parts)
    done = run_on_tables(list(map(prepared, parts, own)))
    return [x for results in map(finished, parts, own, done) for x in results]


def _with_addition(work: Rowwise, apply: _Apply, table: Table, key: jax.Array) -> Rowwise:
    """The work, with the table plus the update as its last store."""
    if apply.position == len(work.tables):
        work = work._replace(program=work.program.with_spare_table(), tables=[*work.tables, table])
    program = work.program.adding_update_to(apply.position, at_random=apply.at_random)
    return work._replace(
        program=program if apply.has_update else program._replace(update=None),
        operands=[key, *work.operands] if apply.at_random else work.operands,
    )


def _prune(eqn: Eqn, is_used: list[bool]) -> Eqn:
    parts, invars, outvars = list[_Part](), list[Var](), list[Var]()
    old, used = eqn.params["parts"], {x for x, y in zip(eqn.outvars, is_used, strict=True) if y}
    for part, args, results in zip(
        old, _args_by_part(eqn.invars, old), _results_by_part(eqn.outvars, old), strict=True
    ):
        if used.isdisjoint(results):
            continue
        settings, apply = part
        program = settings.program
        if apply and apply.has_update and results[-1] not in used:
            apply, args, results = None, args[:-2], results[:-1]
        has_update = apply.has_update if apply else program.update is not None
        update_at = 1 + len(program.stores)
        if has_update and (apply or program.stores) and results[update_at] not in used:
            has_update = False
            del results[update_at]
        shown = program if has_update else program._replace(update=None)
        settings = settings._replace(
            program=program if apply else shown,
            keeps_order=results[0] in used or shown.depends_on_order,
        )
        parts.append(_Part(settings, apply and apply._replace(is_used=True, has_update=has_update)))
        invars += args
        outvars += results
    return eqn.replace(invars=invars, outvars=outvars, params={"parts": tuple(parts)})


def _idle(*, parts: Sequence[_Part]) -> Idle:
    """With no ids, merged or not, each store is the table that it was."""
    fills, kept = dict[int, int](), dict[int, int]()
    arguments = _args_by_part(itertools.count(), parts)
    results = _results_by_part(itertools.count(), parts)
    for part, args, own in zip(parts, arguments, results, strict=True):
        fills |= {args[0]: PAD, args[NUM_MERGED]: PAD}
        for result, (table, _) in zip(own[1:], part.settings.program.stores, strict=False):
            kept[result] = args[NUM_MERGED + NUM_OPERANDS + table]
    return Idle(fills, kept)


def _result_types(*avals: Aval, parts: Sequence[_Part]) -> list[Aval]:
    def types(part: _Part, avals: Sequence[Aval]) -> list[Aval]:
        written = UPDATE_ROWS.result_types(*avals, **part.settings._asdict())
        return part.results(written, avals[-2].update(weak_type=False))

    return [x for own in map(types, parts, _args_by_part(avals, parts)) for x in own]


UPDATE_AND_APPLY = Operation(
    "update_and_apply",
    reference=functools.partial(_run, may_join=False),
    result_types=_result_types,
    prune=_prune,
    idle=_idle,
)
UPDATE_AND_APPLY.add(
    Implementation(ALL_PLATFORMS, functools.partial(_run, may_join=True), needs=Needs.WHOLE_ARRAYS)
)
