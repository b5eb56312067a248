"""The vocabularies that a run starts from or goes on with, and the rows that belong to them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _checks
from jaxops._types import Ids, Params, Rows
from jaxops.backends.cuda.offload import in_place
from jaxops.keys.vocabulary import check_vocabulary, vocabulary, with_min_count
from jaxops.ops.vocabulary import VocabularyState
from jaxops.rows.indexing import PAD
from jaxops.rows.write import write_rows
from jaxops.training import growth, seals
from jaxops.training.raw_ids import RawIds, Table, num_shared_for

Vocabularies = tuple[VocabularyState, ...]
Moves = dict[int, Ids]
"""For some tables, by their positions among the params, the row that each row is taken from."""


def with_no_keys(
    params: Params, raw_ids: Sequence[RawIds], tables: list[list[Table]]
) -> tuple[Params, Vocabularies]:
    """The params, with shared rows that start as a new key's row does, and empty vocabularies.

    It consumes those tables.
    """
    (leaves, treedef), sizes = jax.tree.flatten(params), []
    for settings, own in zip(raw_ids, tables, strict=True):
        num_shared = num_shared_for(settings, num_rows := own[0].type.shape[0])
        sizes.append((num_rows, settings.min_count, num_shared))
        for table in own:
            rows = jax.vmap(table.shared_row)(jnp.arange(num_shared, dtype=jnp.int32))[:, 0]
            leaves[table.position] = _with_last_rows(leaves[table.position], rows)
    return jax.tree.unflatten(treedef, leaves), _empty(tuple(sizes)) if sizes else ()


@jax.jit(static_argnums=0)
def _empty(sizes: tuple[tuple[int, int, int], ...]) -> Vocabularies:
    """One program makes them all, since XLA would compile each array's on its own."""
    return tuple(vocabulary(rows, min_count=count, num_shared=n) for rows, count, n in sizes)


@jax.jit(donate_argnums=0)
def _with_last_rows(table: jax.Array, rows: Rows) -> jax.Array:
    ids = jnp.arange(len(table) - len(rows), len(table), dtype=jnp.int32)
    return in_place(write_rows, table, ids, rows)


def fitted(
    given: Sequence[VocabularyState] | VocabularyState,
    raw_ids: Sequence[RawIds],
    tables: list[list[Table]],
) -> tuple[Vocabularies, Moves]:
    """The user's vocabularies under these settings, and how the user's rows must move for that."""
    listed: tuple[Any, ...] = tuple(given) if type(given) in (list, tuple) else (given,)
    for i, vocab in enumerate(listed):
        check_vocabulary(f"vocabularies[{i}]", vocab)
    if len(listed) != len(raw_ids):
        raise ValueError(
            f"there are {len(listed)} vocabularies, but the trainer has {len(raw_ids)} RawIds; "
            "pass one for each, with jaxops.vocabulary(num_rows) for tables that have no keys yet"
        )
    if (order := order_of(listed, tables)) != sorted(order):
        raise ValueError(
            "vocabularies is not in the order of raw_ids, so tables would get each other's keys; "
            f"pass [vocabularies[i] for i in {order}]"
        )
    results, moves = [], Moves()
    for i, (old, settings, own) in enumerate(zip(listed, raw_ids, tables, strict=True)):
        new = _resized(f"vocabularies[{i}]", old, settings, own[0])
        if new is not old:
            # Rows that stand for nothing in the old vocabulary take the values that are left over.
            rows = np.array(growth.origins(new, jax.device_get(old)))
            spare = np.flatnonzero(np.bincount(rows[rows != PAD], minlength=len(rows)) == 0)
            rows[rows == PAD] = spare[: np.sum(rows == PAD)]
            moves |= {table.position: jnp.asarray(rows) for table in own}
        results.append(seals.seal_vocabulary(with_min_count(new, settings.min_count), own))
    return tuple(results), moves


def moves_between(old: Vocabularies, new: Vocabularies, tables: list[list[Table]]) -> Moves:
    """Where each row was under the `old` vocabularies, with `PAD` for a key that they lack."""
    moves = Moves()
    for before, after, own in zip(old, new, tables, strict=True):
        if not _has_same_rows(before, after):
            moves |= dict.fromkeys((x.position for x in own), growth.origins(after, before))
    return moves


def order_of(vocabularies: Vocabularies, tables: list[list[Table]]) -> list[int]:
    """For each `RawIds`, the position of its vocabulary, as far as their seals show it."""
    if len(tables) < 2 or _checks.is_traced(fits := seals.vocabularies_fit(vocabularies, tables)):
        return list(range(len(tables)))
    # A vocabulary with no seal fits all the tables, and one for other tables fits none.
    known = {int(x.argmax()): i for i, x in enumerate(fits) if x.sum() == 1}
    others = (i for i in range(len(tables)) if i not in known.values())
    return [known[i] if i in known else next(others) for i in range(len(tables))]


def _has_same_rows(a: VocabularyState, b: VocabularyState) -> bool:
    """False if that cannot be known. The last key is only a seal."""
    if (a.keys.shape, a.tags.shape) != (b.keys.shape, b.tags.shape):
        return False
    pairs = (a.keys[:-1], b.keys[:-1]), (a.tags, b.tags), (a.num_shared, b.num_shared)
    is_same = jnp.all(jnp.array([jnp.all(x == y) for x, y in pairs]))
    return not _checks.is_traced(is_same) and bool(is_same)


def _resized(name: str, vocab: VocabularyState, settings: RawIds, table: Table) -> VocabularyState:
    num_rows, owner = table.type.shape[0], f"params{table.path}"
    if num_rows < len(vocab.keys):
        raise ValueError(
            f"{owner} has {num_rows} rows, but {name} has {len(vocab.keys)}, so keys would be "
            f"lost; give the table at least {len(vocab.keys)} rows"
        )
    if _checks.is_traced(jnp.copy(vocab.num_shared)):  # Under jit, a constant's copy is traced too.
        if num_rows == len(vocab.keys):
            return vocab
        raise ValueError(f"{name} cannot grow with {owner} under jit; make this call outside it")
    num_shared = settings.num_shared or int(vocab.num_shared)
    if (num_rows, num_shared) == (len(vocab.keys), vocab.num_shared):
        return vocab
    if (new := growth.rebuilt(vocab, num_rows, num_shared)) is None:
        raise ValueError(
            f"the keys of {name} do not all find room in the {num_rows} rows of {owner}, of which "
            f"{num_shared} are shared, so some would be lost; add rows at the end of its tables, "
            f"up to {growth.size_that_fits(vocab, num_rows, num_shared)}"
        )
    return new
