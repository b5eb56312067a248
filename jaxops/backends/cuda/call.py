"""Making a function that launches kernels into an operation's implementation."""

from collections.abc import Callable

from jaxops._types import PyTree
from jaxops.backends.cuda import readiness
from jaxops.lowering.operation import Function, Implementation, Needs, Operation

MAX_LENGTH = 2**29
"""The kernels count positions and columns in int32, and add to those."""


def implements(
    operation: Operation, accepts: Callable[..., bool]
) -> Callable[[Function], Function]:
    def is_usable(*types: PyTree, **keywords: object) -> bool:
        return accepts(*types, **keywords) and readiness.is_ready()

    def register(run: Function) -> Function:
        operation.add(Implementation("cuda", run, is_usable, Needs.THIS_PROCESS))
        return run

    return register
