"""Running an optimizer's update on some of a table's rows, or finding why it cannot be.

The update is traced three times: on the batch's rows, on a multiple of them, and on the whole
table's type. The first trace is the one that runs. The second shows which axes count rows, and the
third whether the optimizer would do anything else for the real table.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
from jax.tree_util import keystr

from jaxops._types import Jaxpr, PyTree, Shape
from jaxops.transforms.analysis.padding import Padded, ignoring_padding
from jaxops.transforms.analysis.row_axes import MixesRows
from jaxops.transforms.analysis.sizes import compute_alike
from jaxops.transforms.analysis.stacks import check_stacks


class Arguments(NamedTuple):
    """The gradients, state and params of an update."""

    padded: PyTree
    types: Callable[[Mapping[int, Shape]], PyTree]
    """Gives the arguments' types for other sizes of each table's row axes."""
    tables: Mapping[int, Padded]
    """Each table is keyed by its growth."""
    id_shapes: Mapping[int, Shape]
    """The sizes of each whole table's row axes."""

    @property
    def short(self) -> dict[int, Shape]:
        return {
            key: (self.tables[key].length, *[1] * len(x[1:])) for key, x in self.id_shapes.items()
        }

    @property
    def long(self) -> dict[int, Shape]:
        return {key: (key * shape[0], *shape[1:]) for key, shape in self.short.items()}


class Traces(NamedTuple):
    update: Callable[..., PyTree]
    args: Arguments
    closed: Jaxpr
    longer: Jaxpr
    whole: Jaxpr
    result: PyTree
    """The types of the first trace's results."""


def trace_update(update: Callable[..., PyTree], args: Arguments) -> Traces:
    # The whole table comes first, so that a fault of the optimizer's own is raised as it is.
    whole = jax.make_jaxpr(update)(*args.types(args.id_shapes))
    closed, result = _trace(update, args.padded)
    return Traces(update, args, closed, _trace(update, args.types(args.long))[0], whole, result)


def _trace(update: Callable[..., PyTree], args: PyTree) -> tuple[Jaxpr, PyTree]:
    try:
        return jax.make_jaxpr(update, return_shape=True)(*args)
    except Exception as error:
        raise MixesRows("fails with another number of rows") from error


def on_some_rows(traces: Traces) -> Callable[[], PyTree]:
    """Gives what updates the padded arguments, as if the real rows were all that there is.

    Raises:
        MixesRows: If that would not be what the update does to those rows of the whole tables.
    """
    update, args, closed, longer, whole, result = traces
    step = ignoring_padding(closed, longer, args.tables)
    check_stacks(lambda sizes: _trace(update, args.types(sizes))[0], args.short)
    for other, sizes in ((longer, args.long), (whole, args.id_shapes)):
        lengths = {pair for key, x in args.short.items() for pair in _size_pairs(x, sizes[key])}
        if not compute_alike(closed, other, lengths):
            raise MixesRows(
                "uses the number of rows, as a mean over the table does, or a mask or label that "
                "is chosen by size (compute that from the params, and pass it as a tree)"
            )
    old, new = state_positions(traces)
    for path, j in new.items():
        had_rows = path in old and closed.in_avals[old[path]] != longer.in_avals[old[path]]
        if closed.out_avals[j] != longer.out_avals[j] and not had_rows:
            raise MixesRows(f"puts rows into state{path}, which had none")
    return lambda: jax.tree.unflatten(
        jax.tree.structure(result), step(jax.tree.leaves(args.padded))
    )


def _size_pairs(a: Shape, b: Shape) -> list[tuple[int, int]]:
    return [*zip(a, b, strict=True), (math.prod(a), math.prod(b))]


def state_positions(traces: Traces) -> tuple[dict[str, int], dict[str, int]]:
    """By its path, where each leaf of the state is among the arguments, and among the results."""

    def positions(first: PyTree, state: PyTree) -> dict[str, int]:
        items = enumerate(jax.tree.leaves_with_path(state), len(jax.tree.leaves(first)))
        return {keystr(keys): i for i, (keys, _) in items}

    return positions(*traces.args.padded[:2]), positions(*traces.result)
