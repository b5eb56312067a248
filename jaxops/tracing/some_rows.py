"""Running an optimizer's update on some of a table's rows, or finding why it cannot be."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
from jax.tree_util import keystr

from jaxops._types import Jaxpr, PyTree
from jaxops.tracing.history import ResetsRows, check_history
from jaxops.tracing.padding import Padded, ignoring_padding
from jaxops.tracing.row_axes import MixesRows
from jaxops.tracing.sizes import compute_alike


class Arguments(NamedTuple):
    """The gradients, state and params of an update, in three sizes. The last two are types."""

    padded: PyTree
    longer: PyTree
    """With the rows of each table multiplied by its factor."""
    whole: PyTree
    """With all the rows of each table."""


def update_some_rows(
    update: Callable[..., PyTree],
    args: Arguments,
    tables: Mapping[int, Padded],
    num_rows: Mapping[int, int],
) -> PyTree:
    """`update(*args.padded)`, as if the real rows were all that there is. Keys are factors.

    Raises:
        MixesRows: If that would not be what `update` does to those rows of the whole tables.
    """
    whole = jax.make_jaxpr(update)(*args.whole)
    try:
        closed, result = jax.make_jaxpr(update, return_shape=True)(*args.padded)
        longer = jax.make_jaxpr(update)(*args.longer)
    except Exception as error:
        raise MixesRows("fails with another number of rows") from error
    step = ignoring_padding(closed, longer, tables)
    for other, sizes in ((longer, {k: k * t.length for k, t in tables.items()}), (whole, num_rows)):
        if not compute_alike(closed, other, [(t.length, sizes[k]) for k, t in tables.items()]):
            raise MixesRows(
                "uses the number of rows, as a mean over the table does, or a mask or label that "
                "is chosen by size (compute that from the params, and pass it as a tree)"
            )
    _check_state(closed, longer, args.padded, result)
    return jax.tree.unflatten(jax.tree.structure(result), step(jax.tree.leaves(args.padded)))


def _check_state(closed: Jaxpr, longer: Jaxpr, args: PyTree, result: PyTree) -> None:
    def positions(first: PyTree, state: PyTree) -> dict[str, int]:
        items = enumerate(jax.tree.leaves_with_path(state), len(jax.tree.leaves(first)))
        return {keystr(keys): i for i, (keys, _) in items}

    old, new = positions(*args[:2]), positions(*result)
    for path, j in new.items():
        had_rows = path in old and closed.in_avals[old[path]] != longer.in_avals[old[path]]
        if closed.out_avals[j] != longer.out_avals[j] and not had_rows:
            raise MixesRows(f"puts rows into state{path}, which had none")
    try:
        check_history(closed, longer, {old[path]: j for path, j in new.items() if path in old})
    except ResetsRows as reset:
        path = next(path for path, i in old.items() if i == reset.position)
        raise MixesRows(
            f"resets state{path} every few steps, which rows that are not listed would miss (to "
            "accumulate gradients, use jaxops.accumulate_gradients around lazy)"
        ) from None
