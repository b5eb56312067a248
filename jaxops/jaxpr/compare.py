"""Whether two traces compute the same thing.

Two graphs match if their equations pair off in order, and each pair takes the same inputs, equal
constants, and the results of the same earlier pairs. What makes the operations of a pair alike is
up to the caller: a cache wants them identical, whereas `lazy` lets their sizes differ.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import _checks
from jaxops._types import Eqn, Jaxpr, Var
from jaxops.jaxpr.graph import Graph, graph_of
from jaxops.jaxpr.variables import is_scalar


def graphs_match(a: Graph, b: Graph, are_alike: Callable[[Eqn, Eqn], bool]) -> bool:
    if (len(a.inputs), len(a.eqns)) != (len(b.inputs), len(b.eqns)):
        return False
    twins = dict(zip(a.inputs, b.inputs, strict=True))

    def is_twin(x: Var, y: Var) -> bool:
        if x in a.constants:
            return y in b.constants and _are_equal(a.constants[x], b.constants[y])
        return twins[x] is y

    def are_twins(xs: Sequence[Var], ys: Sequence[Var]) -> bool:
        return len(xs) == len(ys) and all(map(is_twin, xs, ys))

    for x, y in zip(a.eqns, b.eqns, strict=True):
        if len(x.outvars) != len(y.outvars) or not (
            are_twins(x.invars, y.invars) and are_alike(x, y)
        ):
            return False
        twins.update(zip(x.outvars, y.outvars, strict=True))
    return are_twins(a.outputs, b.outputs)


def are_identical(a: Jaxpr, b: Jaxpr) -> bool:
    """Whether two jaxprs are certain to mean the same."""
    first, second = graph_of(a), graph_of(b)
    if _types(first.inputs + first.outputs) != _types(second.inputs + second.outputs):
        return False
    # Equal bits prove nothing of an array, which may have been changed in place since its trace.
    if _arrays(first) != _arrays(second):
        return False
    return graphs_match(first, second, lambda x, y: _are_same(_parts(x), _parts(y)))


def _arrays(graph: Graph) -> list[int]:
    return [id(x) for var, x in graph.constants.items() if not is_scalar(var)]


def _types(variables: Sequence[Var]) -> list[object]:
    return [var.aval for var in variables]


def _parts(eqn: Eqn) -> list[object]:
    return [eqn.primitive, eqn.ctx, _types(eqn.invars + eqn.outvars), [*eqn.params.items()]]


def _are_same(a: object, b: object) -> bool:
    """Compares parameters, which may hold jaxprs. An array is the same only as itself."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if hasattr(a, "eqns"):
        return are_identical(a, b)
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_are_same, a, b))
    return not _checks.is_array(a) and (a == b) is True


def _are_equal(a: jax.Array, b: jax.Array) -> bool:
    """Compares constants by their bits, so that NaN equals NaN, and -0 differs from 0."""
    return a is b or (_is_readable(a) and _is_readable(b) and _bits(a) == _bits(b))


def _is_readable(x: jax.Array) -> bool:
    if _checks.is_traced(x) or (isinstance(x, jax.Array) and x.is_deleted()):
        return False
    return isinstance(jax.typeof(x), jax.core.ShapedArray)


def _bits(x: jax.Array) -> bytes:
    if jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            x = jax.random.key_data(x)
    return np.asarray(x).tobytes()
