"""Refusing a table whose dtype would round its steps away."""

from collections.abc import Container

import jax.numpy as jnp

from jaxops import _boxes
from jaxops._tree import FlatTree
from jaxops._types import Params, PyTree
from jaxops.sparse.row_sparse import is_sparse
from jaxops.transforms.widened import is_widened


def check_precision(updates: PyTree, params: Params, tables: Container[str] = ()) -> None:
    """Checks each leaf that has a `RowSparse` gradient, or whose path is among `tables`.

    Inside `stochastic_rounding` a 16-bit table and its gradient count as float32, and so they pass.
    """
    grads, flat = FlatTree("updates", updates, is_sparse), FlatTree("params", params, is_widened)
    by_path = dict(zip(flat.paths, flat.leaves, strict=True))
    for path, grad in zip(grads.paths, grads.leaves, strict=True):
        if not (is_sparse(grad) or path in tables):
            continue
        dtype = getattr(_boxes.unboxed(by_path.get(path, grad)), "dtype", jnp.dtype(float))
        if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize >= 4:
            continue
        remedy = "put the whole optimizer inside jaxops.stochastic_rounding(...)"
        if dtype.itemsize < 2:
            remedy = f"keep it in bfloat16, and {remedy}"
        if path not in by_path:
            remedy += "; or if only the gradient has that dtype, pass the params to update"
        raise ValueError(
            f"the table params{path} is {dtype}, so rounding would erase its small steps, and it "
            f"would stop learning; {remedy}"
        )
