"""Names for what the package's functions hand each other."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike

Ids: TypeAlias = jax.Array
"""An int32 vector of row ids. `PAD`, and any other id out of range, names no row."""
Keys: TypeAlias = jax.Array
"""64-bit keys, as uint32 with a last axis of 2 that has the low word first."""
Rows: TypeAlias = jax.Array
"""One row for each of some ids."""
Table: TypeAlias = jax.Array
"""An array that may be huge, and so must not be copied."""
Scalar: TypeAlias = jax.Array | np.int32 | float
"""A checked number, which may be traced."""
Flag: TypeAlias = bool | jax.Array
"""A bool that may be traced."""
ScalarOrSchedule: TypeAlias = ArrayLike | Callable[[jax.Array], ArrayLike]
Shape: TypeAlias = tuple[int, ...]
PartialShape: TypeAlias = tuple[int | None, ...]
"""A shape in which None stands for an unknown size."""
Axes: TypeAlias = frozenset[Hashable]
"""Names of mesh axes."""
RowAxesSpec: TypeAlias = int | Mapping[str, int]
"""How many leading axes make up a row's id: for every table, or by a key name in its path."""
Aval: TypeAlias = jax.core.ShapedArray
"""The type of an array, as `jax.typeof` gives it."""
Shaped: TypeAlias = jax.Array | jax.ShapeDtypeStruct | Aval
"""An array, or something that stands for one, where only its type is read."""


class Var(Protocol):
    """A variable of a `Graph`. JAX's own class cannot say that it has a shape and a dtype."""

    aval: Aval

    def __hash__(self) -> int: ...


class Eqn(Protocol):
    """An equation of a `Graph`: a `JaxprEqn` whose operands are all variables."""

    primitive: Primitive
    params: dict[str, Any]
    invars: list[Var]
    outvars: list[Var]
    effects: Collection[object]
    source_info: Any
    ctx: Any

    def __hash__(self) -> int: ...

    def replace(self, **changes: Any) -> "Eqn": ...


# The rest have no static type that is both true and of use.
PyTree: TypeAlias = Any
Params: TypeAlias = PyTree
Leaf: TypeAlias = Any
"""What a user put in a pytree or passed for an array, before it has been checked."""
Tables: TypeAlias = Any
"""A key name or several, a boolean prefix tree, or a function from the params to such a tree."""
Jaxpr: TypeAlias = Any
"""A jaxpr, with or without its constants. JAX versions differ in the classes for these."""
TreeDef: TypeAlias = Any
