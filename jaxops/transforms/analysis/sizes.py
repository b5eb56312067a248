"""Whether two traces of a function, for different numbers of rows, compute the same thing.

A mean over a table divides by its size, and a mask may pick tables by theirs. Given only a batch's
rows, either would be wrong in silence. Both show as a constant or an operation that differs between
the traces.
"""

import enum
import functools
from collections.abc import Collection

import numpy as np

from jaxops import _compat
from jaxops._types import Eqn, Jaxpr, Var
from jaxops.jaxpr.compare import graphs_match
from jaxops.jaxpr.graph import Graph, graph_of
from jaxops.jaxpr.primitives import Trait, has
from jaxops.jaxpr.variables import shape_of

Lengths = Collection[tuple[int, int]]
"""For each table, its number of rows in the one trace and in the other."""

# These parameters may differ, since the sizes in them are compared in the shapes of the results.
_SIZE_PARAMS = {"shape", "limit_indices", "slice_sizes", "sizes", "length"}
_PLAIN = (int, float, str, np.dtype, np.generic, enum.Enum)


def compute_alike(closed: Jaxpr, other: Jaxpr, lengths: Lengths) -> bool:
    """Whether they apply the same operations, with the same constants, to the same values."""
    if closed is other:
        return True
    first, second = (graph_of(x).expanded(_skip_reshapes) for x in (closed, other))
    return graphs_match(first, second, functools.partial(_are_alike, lengths=lengths))


def _skip_reshapes(graph: Graph, eqn: Eqn) -> list[Var] | None:
    """Drops reshapes, since JAX omits one if an array happens to have the right shape already."""
    return eqn.invars[:1] if has(eqn, Trait.RESHAPES) else None


def _are_alike(eqn: Eqn, other: Eqn, lengths: Lengths) -> bool:
    def has_size(a: int, b: int) -> bool:
        return a == b or any(a * y == b * x for x, y in lengths)

    def has_shape(a: Var, b: Var) -> bool:
        shapes = shape_of(a), shape_of(b)
        return len(shapes[0]) == len(shapes[1]) and all(map(has_size, *shapes))

    if _compat.name_of(eqn) != _compat.name_of(other) or _settings(eqn) != _settings(other):
        return False
    bodies, other_bodies = _compat.bodies(eqn), _compat.bodies(other)
    return (
        all(map(has_shape, eqn.outvars, other.outvars))
        and len(bodies) == len(other_bodies)
        and all(compute_alike(a, b, lengths) for a, b in zip(bodies, other_bodies, strict=True))
    )


def _settings(eqn: Eqn) -> dict[str, object]:
    """The parameters that are made of numbers and names."""

    def is_plain(value: object) -> bool:
        return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)

    return {key: x for key, x in eqn.params.items() if key not in _SIZE_PARAMS and is_plain(x)}
