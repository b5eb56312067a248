"""Making a function that launches kernels into an operation's implementation."""

from collections.abc import Callable

from jaxops._types import Aval
from jaxops.backends.cuda import readiness
from jaxops.lowering.operation import Function, Implementation, Needs, Operation

MAX_LENGTH = 2**29
"""The kernels count positions and columns in int32, and add to those."""


def implements(
    operation: Operation, accepts: Callable[..., bool]
) -> Callable[[Function], Function]:
    def is_usable(*avals: Aval, **params: object) -> bool:
        return accepts(*avals, **params) and readiness.is_ready()

    def register(run: Function) -> Function:
        operation.add(Implementation("cuda", run, is_usable, Needs.THIS_PROCESS))
        return run

    return register
