"""Names for what the package's functions hand each other."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import jax
from jax.typing import ArrayLike

Ids: TypeAlias = jax.Array
"""An int32 vector of row ids. `PAD`, and any other id out of range, names no row."""
Rows: TypeAlias = jax.Array
"""One row for each of some ids."""
Table: TypeAlias = jax.Array
"""An array that may be huge, and so must not be copied."""
Flag: TypeAlias = bool | jax.Array
"""A bool that may be traced."""
ScalarOrSchedule: TypeAlias = ArrayLike | Callable[[jax.Array], ArrayLike]
Shape: TypeAlias = tuple[int, ...]
PartialShape: TypeAlias = tuple[int | None, ...]
"""A shape in which None stands for an unknown size."""
Axes: TypeAlias = frozenset[Hashable]
"""Names of mesh axes."""

# The rest have no static type that is both true and of use.
PyTree: TypeAlias = Any
Params: TypeAlias = PyTree
Leaf: TypeAlias = Any
"""What a user put in a pytree or passed for an array, before it has been checked."""
Tables: TypeAlias = Any
"""A key name or several, a boolean prefix tree, or a function from the params to such a tree."""
RowAxesSpec: TypeAlias = int | Mapping[str, int]
"""How many leading axes make up a row's id: for every table, or by a key name in its path."""
Array: TypeAlias = Any
"""A JAX or NumPy array. Checks leave NumPy input as it is, so that they compile nothing."""
Scalar: TypeAlias = Any
"""A checked Python number, or an `Array` of shape ()."""
Gradient: TypeAlias = Any
"""A checked `Array` or `RowSparse`."""
Aval: TypeAlias = Any
"""The type of an array, as `jax.typeof` gives it."""
Jaxpr: TypeAlias = Any
"""A jaxpr, with or without its constants. JAX versions differ in the classes for these."""
Atom: TypeAlias = Any
"""A variable or a literal of a jaxpr."""
Eqn: TypeAlias = Any
"""An equation whose operands are known to be arrays, which `JaxprEqn` cannot say."""
TreeDef: TypeAlias = Any
