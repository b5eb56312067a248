"""Making an operation's implementation of a kernel in the library."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxops._types import Aval, PyTree
from jaxops.backends.cpu import library
from jaxops.lowering.operation import Implementation, Needs, Operation, types_of


class Call(NamedTuple):
    """How a kernel is called. Positions are among the arrays that it is given."""

    settings: Sequence[int] = ()
    """The integers that it gets beside the arrays."""
    in_place: Mapping[int, int] = {}
    """For each argument that it overwrites, the result that the argument becomes."""
    row_axes: Mapping[int, int] = {}
    """For each argument that is a table, how many of its axes count rows, if that may be over 1.
    XLA would copy a table that was reshaped on its way to being overwritten."""
    arrays: Sequence[jax.Array | None] = ()
    """By default, the leaves of the operation's arguments. For None, it gets empty bools."""


_Describe = Callable[..., Call]
"""Takes the operation's arguments."""


def implements(
    operation: Operation, accepts: Callable[..., bool] = lambda *_, **__: True, version: int = 1
) -> Callable[[_Describe], _Describe]:
    """Adds the kernel that csrc/handlers.cc lists under the operation's name and this version."""
    target = f"jaxops_{operation.name}_v{version}"

    def is_usable(*types: PyTree, **keywords: object) -> bool:
        return accepts(*types, **keywords) and library.provides(target)

    def register(describe: _Describe) -> _Describe:
        def run(*args: PyTree, **keywords: object) -> PyTree:
            call = describe(*args, **keywords)
            results, treedef = jax.tree.flatten(operation.result_types(*types_of(args), **keywords))
            given = call.arrays or jax.tree.leaves(args)
            return jax.tree.unflatten(treedef, _call(target, call, given, results))

        operation.add(Implementation("cpu", run, is_usable, Needs.THIS_PROCESS))
        return describe

    return register


def _call(
    target: str, call: Call, args: Sequence[jax.Array | None], results: Sequence[Aval]
) -> Sequence[jax.Array]:
    row_axes = [call.row_axes.get(i, 1) for i in range(len(args))] + [1] * len(results)
    for arg, result in call.in_place.items():
        row_axes[len(args) + result] = row_axes[arg]
    return jax.ffi.ffi_call(target, results, input_output_aliases=dict(call.in_place))(
        *(np.zeros((0, 0), bool) if x is None else x for x in args),
        settings=np.array(call.settings, np.int64),
        row_axes=np.array(row_axes, np.int64),
    )
