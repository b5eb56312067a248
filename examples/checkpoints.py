"""A recipe for checkpoints that cost what changed: now and then a full one, and deltas between.

orbax makes each save appear whole or not at all, and an old checkpoint is deleted only after a
newer full one is complete. So whenever the program is killed, the last finished save can be opened.
One program may save to a folder, and any number may restore from it meanwhile.
"""

import functools
import os
from typing import Any

import jax
import orbax.checkpoint as ocp

import jaxops


class Checkpoints:
    """Saves any pytree, such as a run, with at most `max_deltas` deltas after each full save."""

    def __init__(self, folder: str | os.PathLike, max_deltas: int = 20):
        """`folder` is a local path, or a URL that orbax takes, such as "gs://bucket/run"."""
        self._folder = str(folder).rstrip("/") if "://" in str(folder) else os.path.abspath(folder)
        self._max_deltas, self._marks = max_deltas, None

    def restore(self, tree: Any) -> Any:
        """The last tree that was saved, or `tree` if there is none. It changes no file.

        `tree` gives the structure and the shardings. Arrays come back in the shapes that were
        saved, so a table may have grown.
        """
        while True:
            full, deltas = self._open(create=False)
            if (step := full.latest_step()) is None:
                return tree
            try:
                restored = _restored(full, deltas, tree)
            except Exception:
                if self._last_full_step() == step:
                    raise
            # After a newer full save, the writer deletes the files that were being read.
            if self._last_full_step() == step:
                self._marks = jaxops.fingerprints(restored)
                return restored

    def save(self, step: int, tree: Any) -> None:
        full, deltas = self._writers
        if step <= (last := max([*full.all_steps(), *deltas.all_steps()], default=-1)):
            raise ValueError(f"step {last} is saved already; restore it, or use another folder")
        # If this save fails, the next one is full. So is the first after a change of optimizer.
        marks, self._marks = self._marks, None
        follows = marks is not None and _by_path(marks).keys() == _by_path(tree).keys()
        if follows and len(_later_steps(full, deltas)) < self._max_deltas:
            changes, marks = jaxops.changes_since(tree, marks)
            deltas.save(step, args=ocp.args.StandardSave(changes))
        else:
            marks = jaxops.fingerprints(tree)
            full.save(step, args=ocp.args.StandardSave(tree))
            for manager in (full, deltas):
                for old in [x for x in manager.all_steps() if x < step]:
                    manager.delete(old)
        self._marks = marks

    @functools.cached_property
    def _writers(self) -> list[ocp.CheckpointManager]:
        """Only a program that saves may clear away what a killed one left unfinished."""
        return self._open(cleanup_tmp_directories=True)

    def _open(self, **options: bool) -> list[ocp.CheckpointManager]:
        # A delta must not be finished before the save that it builds on, so none runs ahead.
        settings = ocp.CheckpointManagerOptions(enable_async_checkpointing=False, **options)
        handler = ocp.StandardCheckpointHandler()
        return [
            ocp.CheckpointManager(f"{self._folder}/{x}", options=settings, item_handlers=handler)
            for x in ("full", "delta")
        ]

    def _last_full_step(self) -> int | None:
        return self._open(create=False)[0].latest_step()


def _restored(full: ocp.CheckpointManager, deltas: ocp.CheckpointManager, like: Any) -> Any:
    saved = _by_path(full.item_metadata(full.latest_step()).tree)

    def target(path: Any, x: Any) -> Any:
        shape = getattr(saved.get(_name(path)), "shape", None)
        if not isinstance(x, jax.Array | jax.ShapeDtypeStruct) or len(shape or ()) != x.ndim:
            return x
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=x.sharding) if x.ndim else x

    targets = jax.tree.map_with_path(target, like)
    tree = full.restore(full.latest_step(), args=ocp.args.StandardRestore(targets))
    for step in _later_steps(full, deltas):
        tree = jaxops.apply_changes(tree, deltas.restore(step, args=ocp.args.StandardRestore()))
    return tree


def _later_steps(full: ocp.CheckpointManager, deltas: ocp.CheckpointManager) -> list[int]:
    return sorted(x for x in deltas.all_steps() if x > full.latest_step())


def _by_path(tree: Any) -> dict[str, Any]:
    return {_name(path): x for path, x in jax.tree.leaves_with_path(tree)}


def _name(path: Any) -> str:
    """orbax records a named tuple as a dict, and this name of a leaf is the same in both."""
    return jax.tree_util.keystr(path, simple=True, separator="/")
