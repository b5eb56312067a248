"""Lining pytrees up leaf by leaf, and picking the leaves that are tables."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr

from jaxops import _checks
from jaxops._types import Leaf, PyTree, RowAxesSpec, Tables, TreeDef

_T = TypeVar("_T")


def is_absent(x: object) -> bool:
    """None, or a record with no fields such as `optax.MaskedNode`."""
    return x is None or (isinstance(x, tuple) and getattr(x, "_fields", None) == ())


def key_names(path: KeyPath) -> list[str]:
    return [keystr((key,), simple=True) for key in path]


class FlatTree:
    """The structure of one argument, against which the others are flattened."""

    def __init__(self, name: str, tree: PyTree, is_leaf: Callable[[Leaf], bool] | None = None):
        items, treedef = jax.tree.flatten_with_path(tree, is_leaf)
        self.treedef: TreeDef = treedef
        self.name = name
        self.keys = [path for path, _ in items]
        self.paths = [keystr(path) for path in self.keys]
        self.leaves = [leaf for _, leaf in items]

    def flatten(self, name: str, tree: PyTree) -> list[Leaf]:
        """For each leaf of this tree, the subtree that `tree` has at the same path."""
        try:
            return self.treedef.flatten_up_to(tree)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{name} does not have the structure of {self.name}{self._difference(tree)}: "
                f"{str(error)[:300]}"
            ) from None

    def unflatten(self, leaves: Iterable[Leaf]) -> PyTree:
        return jax.tree.unflatten(self.treedef, leaves)

    @property
    def is_partial(self) -> bool:
        """Whether `optax.masked` or `optax.partition` has hidden some of the tree."""
        nodes = jax.tree.leaves(self.unflatten(self.leaves), is_absent)
        return any(type(x).__name__ == "MaskedNode" for x in nodes)

    def _difference(self, tree: PyTree) -> str:
        items = jax.tree.leaves_with_path(tree, lambda x: x is None or hasattr(x, "shape"))
        found = [keystr(path) for path, _ in items]
        missing = [path for path in self.paths if path and path not in found]
        extra = [path for path in found if path and path not in self.paths]
        parts = [f"{word} {', '.join(paths[:5])}" for word, paths in
                 (("missing", missing), ("unexpected", extra)) if paths]  # fmt: skip
        return f" ({'; '.join(parts)})" if parts else ""


def map_records(
    fun: Callable[..., PyTree], kinds: type | tuple[type, ...], *trees: PyTree
) -> PyTree:
    """A tree map over the outermost nodes of these classes, which leaves all else as it is."""

    def apply(x: PyTree, *others: PyTree) -> PyTree:
        return fun(x, *others) if isinstance(x, kinds) else x

    return jax.tree.map(apply, *trees, is_leaf=lambda x: isinstance(x, kinds))


def table_names(tables: Tables) -> list[str]:
    """The key names that `tables` consists of; empty if it is a mask."""
    if isinstance(tables, str):
        return [tables]
    if isinstance(tables, list | tuple | set | frozenset):
        return list(tables) if all(isinstance(name, str) for name in tables) else []
    return []


def _is_function(tables: Tables) -> bool:
    """A mask built from an equinox module is callable too, but has bools for leaves."""
    return callable(tables) and all(map(callable, jax.tree.leaves(tables)))


def is_nnx_filter(tables: Tables) -> bool:
    """A filter takes a path and a variable, whereas a function for a mask takes only the params."""
    if isinstance(tables, list | tuple):
        return any(map(is_nnx_filter, tables))
    if tables is ... or isinstance(tables, type):
        return True
    try:
        inspect.signature(tables).bind("params")
    except TypeError:
        return _is_function(tables)
    except ValueError:  # It has no signature.
        pass
    return False


def pick_tables(tables: Tables, flat: FlatTree, argument: str = "tables") -> list[bool]:
    """Whether the argument of this name picks each leaf."""
    if _is_function(tables):
        tables = tables(flat.unflatten(flat.leaves))
    listing = f"the paths in {flat.name} are: {', '.join(flat.paths) or '(none)'}"
    if flat.paths == [""]:
        listing = (
            f"{flat.name} is one array, so pass {argument}=True. Use optax.partition to keep the "
            "tables out of a wrapper that joins the params into one, as optax.flatten does"
        )
    if names := table_names(tables):
        keys = [key_names(path) for path in flat.keys]
        for name in names:
            if not (any(name in path for path in keys) or flat.is_partial):
                raise ValueError(f"{argument} names {name!r}, which matches no key; {listing}")
        return [any(name in path for name in names) for path in keys]
    picked = _spread(argument, tables, flat)
    if not (any(picked) or flat.is_partial):
        raise ValueError(f"{argument} picks no leaf; {listing}")
    return picked


def check_row_axes(row_axes: RowAxesSpec) -> RowAxesSpec:
    if not isinstance(row_axes, Mapping):
        return _checks.static_int("row_axes", row_axes, 1)
    return {key: _checks.static_int(f"row_axes[{key!r}]", x, 1) for key, x in row_axes.items()}


def pick_by_name(argument: str, entries: Mapping[str, object], flat: FlatTree) -> list[list[str]]:
    """For each leaf, the keys of `entries` that appear in the leaf's path."""
    keys = [key_names(path) for path in flat.keys]
    for name in entries:
        if keys and not (any(str(name) in path for path in keys) or flat.is_partial):
            raise ValueError(
                f"{argument} names {name!r}, which matches no key; the paths in {flat.name} are: "
                + ", ".join(flat.paths)
            )
    return [[name for name in entries if str(name) in path] for path in keys]


def pick_row_axes(row_axes: RowAxesSpec, flat: FlatTree) -> list[int]:
    """For each leaf, its entry in the checked `row_axes`, or else 1."""
    if not isinstance(row_axes, Mapping):
        return [row_axes] * len(flat.leaves)
    found = [{row_axes[x] for x in names} for names in pick_by_name("row_axes", row_axes, flat)]
    for path, options in zip(flat.paths, found, strict=True):
        if len(options) > 1:
            raise ValueError(f"row_axes gives {flat.name}{path} each of {sorted(options)}")
    return [max(options, default=1) for options in found]


def _spread(argument: str, mask: PyTree, flat: FlatTree) -> list[bool]:
    prefix = FlatTree(argument, mask, is_leaf=lambda x: x is None)
    for path, value in zip(prefix.paths, prefix.leaves, strict=True):
        if value is not None and not isinstance(value, bool | np.bool_):
            raise TypeError(
                f"{argument}{path} is {value!r}; expected key names, a tree of bools, "
                "or a function that returns one"
            )
    if not flat.is_partial:  # Else the mask may go deeper than what is left of the tree.
        prefix.flatten(flat.name, flat.unflatten(range(len(flat.leaves))))
    roots = [keys for keys, value in zip(prefix.keys, prefix.leaves, strict=True) if value]
    return [any(keys[: len(root)] == root for root in roots) for keys in flat.keys]


def split_list(items: Iterable[_T], sizes: Iterable[int]) -> list[list[_T]]:
    """The items, cut into consecutive lists of these sizes."""
    remaining = iter(items)
    return [list(itertools.islice(remaining, size)) for size in sizes]


def chunks(items: Sequence[_T], size: int) -> list[Sequence[_T]]:
    return [items[i : i + size] for i in range(0, len(items), size)]
