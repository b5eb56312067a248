"""Operations on lists of ids, hash tables and counters, of which each device has a whole copy."""

import functools

import jax
from jax.sharding import PartitionSpec

from jaxops._types import PyTree
from jaxops.lowering.cut import cut_pieces
from jaxops.lowering.operation import Operation, Thunk
from jaxops.lowering.scalars import together
from jaxops.rows.accumulator.drain import drain
from jaxops.rows.accumulator.find import find, with_new
from jaxops.rows.accumulator.hold import hold
from jaxops.rows.accumulator.insert import insert
from jaxops.rows.group import find_groups
from jaxops.rows.merge_all import merge_all
from jaxops.rows.vocabulary.admit import admit
from jaxops.rows.vocabulary.look_up import look_up
from jaxops.sharding.layout import known_mesh, on_each_device, typed_names


def _everywhere(operation: Operation, /, *args: PyTree, **keywords: object) -> Thunk | None:
    if not (mesh := known_mesh(args)):
        return None
    run = functools.partial(operation, **keywords)
    return lambda: on_each_device(mesh, run, PartitionSpec(), PartitionSpec())(*args)


def _unless_split(operation: Operation, /, *args: PyTree, **keywords: object) -> Thunk | None:
    """The reference keeps a list split if its type is, as a window's held rows may be."""
    is_split = any(any(typed_names(x)) for x in jax.tree.leaves(args))
    return None if is_split else _everywhere(operation, *args, **keywords)


for _operation in (find_groups, merge_all):
    _operation.on_mesh(functools.partial(_everywhere, _operation))
for _operation in (admit, look_up, find, with_new, insert, hold, drain, cut_pieces, together):
    _operation.on_mesh(functools.partial(_unless_split, _operation))
