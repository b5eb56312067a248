"""Taking raw ids out of lists, arrays, columns and tables, with each id as it was stored.

NumPy's own conversion is not safe for ids. It cuts the trailing NULs off strings, puts ordinary
values in place of some nulls, splits a buffer into its bytes, and finds one dtype for mixed values.
So it is used only for integers. Anything else is asked for its Python values, in the way of its own
library. No such library is imported.
"""

import itertools
import re
import uuid
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxops._types import Leaf, Shape

_SCALARS = (int, str, bytes, uuid.UUID, np.generic)
# The methods that give Python values: of an Arrow scalar, an Arrow column, and a pandas or polars
# column.
_TO_PYTHON = ("as_py", "to_pylist", "to_list")


def integers_of(x: Leaf) -> NDArray[np.uint64] | None:
    """The ids modulo 2^64, if `x` is an array, column or table of integers with none missing."""
    if columns := columns_of(x):
        parts = [part for part in map(integers_of, columns) if part is not None]
        return np.stack(parts, 1) if len(parts) == len(columns) else None
    dtype = str(getattr(x, "dtype", getattr(x, "type", None)))
    if not re.search(r"\bu?int(8|16|32|64)(\[pyarrow])?$", dtype.lower()) or np.ma.is_masked(x):
        return None
    # A column that has a null comes out as floats or objects.
    array = np.asarray(x)
    return array.astype(np.uint64) if array.dtype.kind in "iu" else None


def flatten(x: Leaf) -> tuple[list[Any], Shape]:
    """The Python values in `x`, in C order, and its shape. Rows of unequal length stay lists."""
    values, shape = [x], tuple[int, ...]()
    if type(x) is np.ndarray:
        values, shape = _listed(x.ravel()), x.shape
    while not all(issubclass(kind, _SCALARS) for kind in set(map(type, values))):
        values = list(map(_as_python, values))
        lengths = {len(value) if isinstance(value, list) else None for value in values}
        if len(lengths) > 1 or (length := lengths.pop()) is None:
            break
        values, shape = list(itertools.chain.from_iterable(values)), (*shape, length)
    return values, shape


def _as_python(x: Leaf) -> Any:
    """A container as a list, and a library's scalar as its value, with None for a null."""
    if isinstance(x, (list, *_SCALARS)):
        return x
    if isinstance(x, tuple | range):
        return list(x)
    if columns := columns_of(x):
        return list(zip(*map(_as_python, columns), strict=True))
    for method in _TO_PYTHON:
        if hasattr(x, method):
            return getattr(x, method)()
    return _listed(np.asanyarray(x)) if hasattr(x, "__array__") else x


def _listed(array: np.ndarray) -> Any:
    # tolist would make integers of times, and tuples of records, so that both would pass for ids.
    if array.dtype.kind in "mM" or array.dtype.names:
        return list(np.asarray(array)) if array.ndim else np.asarray(array)[()]
    return array.tolist()


def columns_of(x: Leaf) -> list[Leaf]:
    """The columns of a polars, pandas or Arrow table; none for anything else."""
    if not hasattr(type(x), "columns"):
        return []
    if hasattr(type(x), "get_columns"):
        return x.get_columns()
    return [column for _, column in x.items()] if hasattr(type(x), "items") else x.columns
