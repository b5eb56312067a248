"""Seeing that a compiled function gets the arguments that the user meant.

`jit` would cut 64-bit integers short, and would not notice a change inside a static object. A
trainer sees its arguments before `jit` does.
"""

import dataclasses
import warnings
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, keystr

from jaxops._types import Leaf, PyTree
from jaxops.training.run import Run, flattened
from jaxops.transforms.jitting import is_dynamic, is_hashable

# A static argument with this many values is taken for data, such as a title in each batch.
_MANY_VALUES = 8


def check_arguments(arguments: tuple[PyTree, ...], run: Run) -> tuple[PyTree, ...]:
    """`(args, kwargs, update_args)`, with only arrays, numbers, and leaves that can be static."""
    leaves, treedef = jax.tree.flatten(arguments)
    donated = None
    for i, x in enumerate(leaves):
        if isinstance(x, jax.Array):
            # XLA refuses an argument that is donated too, such as run.count.
            donated = donated or set(map(id, flattened(run)[0]))
            leaves[i] = jnp.copy(x) if id(x) in donated else x
            continue
        if hasattr(x, "__array__") and not (is_dynamic(x) or isinstance(x, type)):
            leaves[i] = x = np.asarray(x)
        if fault := (_wraps if isinstance(x, np.ndarray | np.generic) else _would_be_frozen)(x):
            kind, message = fault
            raise kind(f"{name_of(jax.tree.leaves_with_path(arguments)[i][0])} {message}")
    return jax.tree.unflatten(treedef, leaves)


def name_of(path: KeyPath) -> str:
    return ("args", "kwargs", "update_args")[path[0].idx] + keystr(path[1:])


def _wraps(x: np.ndarray | np.generic) -> tuple[type[Exception], str] | None:
    # One quick pass clears the usual case, in which no value has a high bit.
    if x.dtype not in (np.int64, np.uint64) or x.view(np.uint64).max(initial=0) < 2**31:
        return None
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    low, high, limits = int(x.min()), int(x.max()), np.iinfo(dtype)
    if limits.min <= low and high <= limits.max:
        return None
    return ValueError, (
        f"holds {high if high > limits.max else low}, which JAX would wrap round to fit {dtype}. "
        "Give raw ids to a RawIds, through jaxops.as_keys, or reduce them to the table's size. "
        "Cast any other such numbers to floats, or leave them out"
    )


def _would_be_frozen(x: Leaf) -> tuple[type[Exception], str] | None:
    if is_dynamic(x) or (is_hashable(x) and _is_compared_by_value(x)):
        return None
    return TypeError, (
        f"holds a {type(x).__name__}, which is neither an array nor a pytree, and so is static. It "
        "must then be hashable by its value, or the step would not see it change; make it a frozen "
        "dataclass, or pass its contents in a dict"
    )


def _is_compared_by_value(x: object) -> bool:
    """A function may be compared by identity, as under `jax.jit`."""
    if callable(x) or x is None or x is Ellipsis:
        return True
    if dataclasses.is_dataclass(x) and type(x).__hash__ is not object.__hash__:
        return all(_is_compared_by_value(getattr(x, y.name)) for y in dataclasses.fields(x))
    if isinstance(x, tuple | frozenset):
        return all(map(_is_compared_by_value, x))
    return type(x).__hash__ is not object.__hash__


class StaticValues:
    """Warns, once, of an argument that has one function compiled again and again."""

    def __init__(self) -> None:
        self._seen: dict[str, set[Hashable]] | None = {}

    def note(self, arguments: tuple[PyTree, ...]) -> None:
        """Call it in each trace."""
        for path, x in jax.tree.leaves_with_path(arguments):
            if self._seen is None or is_dynamic(x):
                continue
            (values := self._seen.setdefault(name_of(path), set())).add(hash(x))
            if len(values) == _MANY_VALUES:
                self._seen = None
                warnings.warn(
                    f"{name_of(path)} is a {type(x).__name__}, and so is static, but has had "
                    f"{_MANY_VALUES} values, and each was compiled for. Leave it out of the "
                    "arguments, or pass it as an array, as jaxops.as_keys gives for strings",
                    stacklevel=1,
                )


def signature(arguments: PyTree) -> Hashable:
    """What the choice of the dense step can depend on: structure, shapes and static values."""
    leaves, treedef = jax.tree.flatten(arguments)
    return treedef, *(x.shape if hasattr(x, "shape") else is_dynamic(x) or (x,) for x in leaves)
