"""Checkpoints of only the rows that changed, which are found by comparing hashes of the rows.

Changes are dicts of NumPy arrays, with an entry for each leaf that changed, by its position:

    {"before": digest, "after": digest,
     "leaf_0": {"ids": int32[k], "rows": [k, ...]},
     "leaf_3": {"whole": the array},
     "leaf_4": {"number": a Python number, as an array}}

The rank of `rows` shows how many leading axes of the leaf the ids count over, in C order. A digest
stands for a whole tree: the path of each leaf, and the hashes of its rows. Users save changes, so
these names and the digest are a format that can never change.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxops import _checks, _dtypes
from jaxops._tree import FlatTree, key_names, map_records
from jaxops._types import Leaf, PyTree
from jaxops.sharding import memory
from jaxops.sparse.row_sparse import RowSparse, as_kind, is_sparse, unchecked
from jaxops.storage import hashing, leaves
from jaxops.storage.leaves import Array

_Entry = dict[str, np.ndarray]


def fingerprints(tree: PyTree) -> PyTree:
    """A 64-bit hash of each row of each leaf, from which `changes_since` tells what changed.

    A hash depends on every bit of its row and on the bit's position, and on the row's shape and
    dtype. It is the same on every back end and mesh, and for a NumPy array. It is not
    cryptographic: a changed row keeps its hash only by a chance of about 2^-64, or by design.

    Args:
        tree: Any pytree of arrays, random keys and numbers, such as a run of a `Trainer`. A leaf's
            rows are along its first axis, and a scalar is one row. If that gives rows of over
            1,024 values, the leaf may be a stack of tables, and its next axes count too.

    Returns:
        The *marks*: the tree, with `uint32[*rows, 2]` for each leaf.

    Raises:
        TypeError: If a leaf is anything else, such as a string.

    Examples:
        >>> marks = jaxops.fingerprints(jnp.array([[1, 2], [2, 1], [1, 2]]))
        >>> print((marks == marks[:1]).all(1))
        [ True False  True]
    """
    flat = _flatten(tree)
    return flat.unflatten(map(hashing.hash_rows, _arrays(flat)))


def changes_since(tree: PyTree, marks: PyTree) -> tuple[dict[str, Any], PyTree]:
    """The rows in which the tree differs from the one that gave `marks`. Call it outside `jit`.

    It reads each leaf once, and copies only the rows that changed. A leaf that has grown, or has
    changed in every row, is copied whole. If the tree spans processes, call it in all of them:
    each gets all the changes.

    Args:
        tree: As in `fingerprints`.
        marks: From `fingerprints` or the last `changes_since`, for a tree with the same paths.

    Returns:
        `(changes, marks)`. `changes` is plain dicts of NumPy arrays, none of them empty, so orbax
            opens it with no target. The new `marks` are `fingerprints(tree)`; go on with them only
            once the changes are safely saved.

    Raises:
        TypeError: If a leaf is traced, or as in `fingerprints`.
        ValueError: If `marks` are not those of such a tree, or a leaf has become empty.

    Examples:
        >>> old = {"table": jnp.zeros((1000, 8)), "step": 0}
        >>> new = {"table": old["table"].at[7].set(1), "step": 1}
        >>> changes, marks = jaxops.changes_since(new, jaxops.fingerprints(old))
        >>> sum(x.nbytes for x in jax.tree.leaves(changes))
        72
    """
    flat = _flatten(tree)
    arrays, given = _concrete(flat, "changes_since"), FlatTree("marks", marks)
    # A state's structure may record shapes, and so change when a table grows.
    old = given.leaves if given.paths == flat.paths else flat.flatten("marks", marks)
    for path, x in zip(flat.paths, old, strict=True):
        if getattr(x, "dtype", None) != np.uint32 or x.shape[1:][-1:] != (2,):
            raise ValueError(f"marks{path} is not from fingerprints; pass fingerprints(old_tree)")
    new = list(map(hashing.hash_rows, arrays))
    changes: dict[str, Any] = {"before": _digest(flat, old), "after": _digest(flat, new)}
    for i, path in enumerate(flat.paths):
        if entry := _entry(path, arrays[i], old[i], new[i]):
            is_number = leaves.is_number(flat.leaves[i])
            changes[f"leaf_{i}"] = {"number": entry["whole"]} if is_number else entry
    return changes, flat.unflatten(new)


def apply_changes(tree: PyTree, changes: Mapping[str, Any], *, donate: bool = False) -> PyTree:
    """The tree that `changes_since` was given, bit for bit. Call it outside `jit`.

    Args:
        tree: The tree whose marks `changes_since` was given. It may be on other devices or another
            mesh.
        changes: From `changes_since`.
        donate: Whether to write the changed rows into the tree's own arrays, so that no second
            table is needed. Go on with the result only. If the changes are refused, the tree is
            left as it is, and without `donate` it always is.

    Returns:
        The tree, with a new array for each leaf that changed, sharded as the old one is.

    Raises:
        TypeError: As in `changes_since`, or if `changes` are not from there.
        ValueError: If the changes were taken from another tree, as when earlier ones were skipped
            or these were applied already, or if they are damaged.

    Examples:
        >>> old, new = jnp.array([1, 2]), jnp.array([1, 5])
        >>> changes, _ = jaxops.changes_since(new, jaxops.fingerprints(old))
        >>> print(jaxops.apply_changes(old, changes))
        [1 5]
    """
    if not (isinstance(changes, Mapping) and {"before", "after"} <= changes.keys()):
        raise TypeError("changes must be the dict that changes_since returns as its first result")
    flat = _flatten(tree)
    donate, (results, writes) = _checks.flag("donate", donate), _checked(flat, changes)
    for i, (ids, rows) in writes.items():
        others = (x for k, x in enumerate(flat.leaves) if k != i)
        may_overwrite = donate and not any(memory.is_shared(results[i], x) for x in others)
        results[i] = leaves.written(results[i], ids, rows, may_overwrite)
    return jax.tree.map(_as_sparse_as, tree, flat.unflatten(results), is_leaf=is_sparse)


def _checked(
    flat: FlatTree, changes: Mapping[str, Any]
) -> tuple[list[Leaf], dict[int, tuple[np.ndarray, np.ndarray]]]:
    """The new leaves, and by their positions, the ids and rows that are still to be written."""
    arrays, results, writes = _concrete(flat, "apply_changes"), list(flat.leaves), {}
    marks: list[Any] = list(map(hashing.hash_rows, arrays))
    if not np.array_equal(_digest(flat, marks), changes["before"]):
        raise ValueError(
            "these changes were taken from another tree; restore the full checkpoint into the "
            "structure that was saved, and then apply each later set of changes once, in order"
        )
    for i, (path, x) in enumerate(zip(flat.paths, arrays, strict=True)):
        entry = jax.tree.map(np.asarray, changes.get(f"leaf_{i}"))
        if entry and _has_rows_of(x, entry):
            ids, rows = writes[i] = entry["ids"], entry["rows"]
            old = leaves.read(x, ids, x.ndim - rows.ndim + 1)
            marks[i] = hashing.after_writing(marks[i], x.shape, ids, old, rows)
        elif entry:
            results[i] = _whole(path, flat.leaves[i], entry)
            marks[i] = hashing.hash_rows(leaves.as_array(f"tree{path}", results[i]))
    if not np.array_equal(_digest(flat, marks), changes["after"]):
        raise _damaged("they do not give the tree that they were taken for")
    return results, writes


def _flatten(tree: PyTree) -> FlatTree:
    """A `RowSparse` cannot hold marks in place of its leaves, so it is taken as a pair."""
    return FlatTree("tree", map_records(lambda x: (x.indices, x.values), RowSparse, tree))


def _as_sparse_as(old: Leaf, new: PyTree) -> Leaf:
    return as_kind(type(old), unchecked(new[0], new[1], old.shape)) if is_sparse(old) else new


def _arrays(flat: FlatTree) -> list[Array]:
    return list(map(leaves.as_array, (f"tree{x}" for x in flat.paths), flat.leaves))


def _concrete(flat: FlatTree, function: str) -> list[Array]:
    if any(isinstance(x, jax.core.Tracer) for x in flat.leaves):
        raise TypeError(f"tree is traced, but {function} runs on the host; call it outside jit")
    return _arrays(flat)


def _digest(flat: FlatTree, marks: list[jax.Array]) -> np.ndarray:
    hashes = [leaves.to_host(x).tolist() for x in list(map(hashing.hash_whole, marks))]
    return hashing.digest(ascii([*zip(map(key_names, flat.keys), hashes, strict=True)]).encode())


def _entry(path: str, x: Array, old: jax.Array, new: jax.Array) -> _Entry:
    """What the changes hold for a leaf, given its old and new marks. It is empty if nothing."""
    if old.shape == new.shape:
        ids = np.flatnonzero(leaves.to_host(_differ(jax.device_put(old, new.sharding), new)))
        if len(ids) == 0:
            return {}
        row_axes, num_rows = new.ndim - 1, new.size // 2
        # What passes for a stack may be a dense layer, whose ids must not make it larger.
        is_smaller = row_axes == 1 or len(ids) * (4 + x.nbytes // num_rows) < x.nbytes
        if is_smaller and len(ids) < num_rows <= _dtypes.INT32_MAX:
            ids = ids.astype(np.int32)
            return {"ids": ids, "rows": leaves.read(x, ids, row_axes)}
    if x.size == 0:
        raise ValueError(f"tree{path} has become empty; save the tree whole, and take new marks")
    return {"whole": leaves.to_host(x).copy()}


@jax.jit
def _differ(old: jax.Array, new: jax.Array) -> jax.Array:
    return (old[..., 0] != new[..., 0]) | (old[..., 1] != new[..., 1])


def _whole(path: str, leaf: Leaf, entry: _Entry) -> Leaf:
    match entry:
        case {"number": number} if number.size == 1:
            return number.item()
        case {"whole": whole}:
            return leaves.as_leaf(whole, leaf)
    raise _damaged(f"their entry for tree{path} is incomplete, or does not fit that leaf")


def _has_rows_of(x: Array, entry: _Entry) -> bool:
    """Whether the entry lists some distinct rows of `x`."""
    if not {"ids", "rows"} <= entry.keys():
        return False
    ids, rows = entry["ids"], entry["rows"]
    row_axes = x.ndim - rows.ndim + 1
    if row_axes < 1 or ids.dtype.kind != "i" or rows.shape != (ids.size, *x.shape[row_axes:]):
        return False
    if ids.ndim != 1 or rows.dtype != x.dtype or rows.size == 0:
        return False
    return bool((np.diff(ids, prepend=-1, append=math.prod(x.shape[:row_axes])) > 0).all())


def _damaged(reason: str) -> ValueError:
    return ValueError(
        f"these changes are damaged, as {reason}; resume from the checkpoint before them"
    )
