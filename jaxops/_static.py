"""The structure of state records: their settings, and their names in an exported program.

Settings must be static under `jit`, and must not end up in a checkpoint as leaves. So they are held
in the type of an empty named tuple. orbax and flax, which both know named tuples, save nothing for
one and take it from the target when restoring. Pickles name this module and `static`.
"""

import contextlib
import functools
from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax

_T = TypeVar("_T")
STATIC = {"static": True}
"""The metadata of a dataclass's field that is part of its structure, and is no leaf."""


def exportable(record: type[_T]) -> type[_T]:
    """Lets `jax.export` serialize a function that takes or returns this named tuple."""
    name = f"jaxops.{record.__name__}"
    return jax.export.register_namedtuple_serialization(record, serialized_name=name)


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
    record = type(name, (Static,), {"value": value})
    # Symbolic shapes from two scopes differ but print alike, so the name may be registered already.
    with contextlib.suppress(ValueError):
        exportable(record)
    return record()
