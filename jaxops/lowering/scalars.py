"""Computing a step's counters in one launch.

On a GPU, XLA takes a launch for each scalar that a program returns, and a step has up to twenty. A
back end can have XLA compute them all as one vector, and then deal that out with one kernel.
"""

import jax
import jax.numpy as jnp

from jaxops import _compat
from jaxops._types import Leaf, PyTree
from jaxops.lowering.operation import operation

_DTYPES = jnp.bool_, jnp.int32, jnp.uint32, jnp.float32


def with_scalars_together(tree: PyTree) -> PyTree:
    """The same values, but those scalars that the open trace has computed are made together."""
    leaves, treedef = jax.tree.flatten(tree)
    new = together({i: x for i, x in enumerate(leaves) if _is_computed_scalar(x)})
    return jax.tree.unflatten(treedef, [new.get(i, x) for i, x in enumerate(leaves)])


def _is_computed_scalar(x: Leaf) -> bool:
    is_computed = _compat.maker_of(x)[0] is not None
    return is_computed and isinstance(x, jax.Array) and x.shape == () and x.dtype in _DTYPES


@operation("scalars", lambda scalars: scalars)
def together(scalars: dict[int, jax.Array]) -> dict[int, jax.Array]:
    return scalars
