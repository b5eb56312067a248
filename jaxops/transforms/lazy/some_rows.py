"""Running an optimizer's update on some of a table's rows, or finding why it cannot be.

The update is traced three times: on the batch's rows, on a multiple of them, and on the whole
table's type. The first trace is the one that runs. The second shows which axes count rows, and the
third whether the optimizer would do anything else for the real table.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
from jax.tree_util import keystr

from jaxops._types import Jaxpr, PyTree, Shape
from jaxops.jaxpr.dataflow import dataflow_of
from jaxops.transforms.lazy.averages import find_averages
from jaxops.transforms.lazy.history import check_randomness, find_reset
from jaxops.transforms.lazy.padding import Padded, ignoring_padding
from jaxops.transforms.lazy.row_axes import MixesRows
from jaxops.transforms.lazy.sizes import compute_alike
from jaxops.transforms.lazy.stacks import check_stacks


class Arguments(NamedTuple):
    """The gradients, state and params of an update."""

    padded: PyTree
    types: Callable[[Mapping[int, Shape]], PyTree]
    """Their types, given the sizes of each table's row axes."""


def update_some_rows(
    update: Callable[..., PyTree],
    args: Arguments,
    tables: Mapping[int, Padded],
    id_shapes: Mapping[int, Shape],
) -> PyTree:
    """`update(*args.padded)`, as if the real rows were all that there is.

    Each table is keyed by its factor, a number from 2 up by which the second trace lengthens it.

    Raises:
        MixesRows: If that would not be what `update` does to those rows of the whole tables.
    """
    short = {key: (tables[key].length, *[1] * len(x[1:])) for key, x in id_shapes.items()}
    long = {key: (key * shape[0], *shape[1:]) for key, shape in short.items()}

    def trace(args: PyTree) -> tuple[Jaxpr, PyTree]:
        try:
            return jax.make_jaxpr(update, return_shape=True)(*args)
        except Exception as error:
            raise MixesRows("fails with another number of rows") from error

    whole = jax.make_jaxpr(update)(*args.types(id_shapes))
    (closed, result), (longer, _) = trace(args.padded), trace(args.types(long))
    step = ignoring_padding(closed, longer, tables)
    check_stacks(lambda sizes: trace(args.types(sizes))[0], short)
    for other, sizes in ((longer, long), (whole, id_shapes)):
        lengths = {pair for key in short for pair in _size_pairs(short[key], sizes[key])}
        if not compute_alike(closed, other, lengths):
            raise MixesRows(
                "uses the number of rows, as a mean over the table does, or a mask or label that "
                "is chosen by size (compute that from the params, and pass it as a tree)"
            )
    _check_state(closed, longer, args.padded, result)
    return jax.tree.unflatten(jax.tree.structure(result), step(jax.tree.leaves(args.padded)))


def _size_pairs(a: Shape, b: Shape) -> list[tuple[int, int]]:
    return [*zip(a, b, strict=True), (math.prod(a), math.prod(b))]


def _check_state(closed: Jaxpr, longer: Jaxpr, args: PyTree, result: PyTree) -> None:
    def positions(first: PyTree, state: PyTree) -> dict[str, int]:
        items = enumerate(jax.tree.leaves_with_path(state), len(jax.tree.leaves(first)))
        return {keystr(keys): i for i, (keys, _) in items}

    old, new = positions(*args[:2]), positions(*result)
    for path, j in new.items():
        had_rows = path in old and closed.in_avals[old[path]] != longer.in_avals[old[path]]
        if closed.out_avals[j] != longer.out_avals[j] and not had_rows:
            raise MixesRows(f"puts rows into state{path}, which had none")
    carried = {old[path]: j for path, j in new.items() if path in old}
    paths = {i: path for path, i in old.items()}
    slots = {i: j for i, j in carried.items() if closed.in_avals[i] != longer.in_avals[i]}
    flow = dataflow_of(closed)
    check_randomness(flow, longer, carried)
    if (reset := find_reset(flow, carried, slots)) is not None:
        raise MixesRows(
            f"resets state{paths[reset]} every few steps, which rows that are not listed "
            "would miss (to accumulate gradients, use jaxops.accumulate_gradients around lazy)"
        )

    num_grads, num_updates = (len(jax.tree.leaves(x[0])) for x in (args, result))
    params = range(num_grads + len(old), len(closed.in_avals))
    if averages := find_averages(flow, slots, range(num_grads), params, range(num_updates)):
        warnings.warn(
            f"state{paths[averages[0]]} is an average of the weights, but lazy moves it only in "
            "steps that list its row, so it will lag behind for rows that rest; compute the "
            "average outside lazy, from the whole params, as optax.incremental_update does",
            stacklevel=1,
        )
