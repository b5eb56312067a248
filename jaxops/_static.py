"""Settings that travel in a state record as part of its structure.

They must be static under `jit`, and must not end up in a checkpoint as leaves. So they are held in
the type of an empty named tuple. orbax and flax, which both know named tuples, save nothing for one
and take it from the target when restoring. Pickles name this module and `static`.
"""

import functools
from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple


class _NoFields(NamedTuple):
    pass


class Static(_NoFields):
    value: ClassVar[Any]

    def __reduce__(self) -> tuple[object, ...]:
        return static, (self.value,)

    def __repr__(self) -> str:
        return repr(self.value)


@functools.cache
def static(value: Hashable) -> Static:
    name = f"Static[{value}]"  # JAX quotes it when two structures differ.
    return type(name, (Static,), {"value": value})()
