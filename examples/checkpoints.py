"""A recipe for checkpoints that cost what changed: now and then a full one, and deltas between.

orbax makes each save appear whole or not at all, and an old checkpoint is deleted only after a
newer full one is complete. So whenever the program is killed, the last finished save can be opened.
"""

import pathlib
from typing import Any

import orbax.checkpoint as ocp

import jaxops


class Checkpoints:
    """Saves any pytree, such as a run, with at most `max_deltas` deltas after each full save."""

    def __init__(self, folder: pathlib.Path, max_deltas: int = 20):
        # A delta must not be finished before the save that it builds on, so none runs ahead.
        options = ocp.CheckpointManagerOptions(
            enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._full, self._deltas = (
            ocp.CheckpointManager(folder.absolute() / x, options=options) for x in ("full", "delta")
        )
        self._max_deltas, self._marks = max_deltas, None

    def restore(self, tree: Any) -> Any:
        """The last tree that was saved, with the shardings of `tree`; `tree` if there is none."""
        if (step := self._full.latest_step()) is None:
            return tree
        tree = self._full.restore(step, args=ocp.args.StandardRestore(tree))
        for step in self._later_deltas():
            changes = self._deltas.restore(step, args=ocp.args.StandardRestore())
            tree = jaxops.apply_changes(tree, changes)
        self._marks = jaxops.fingerprints(tree)
        return tree

    def save(self, step: int, tree: Any) -> None:
        last = max([*self._full.all_steps(), *self._deltas.all_steps()], default=-1)
        if step <= last:
            raise ValueError(f"step {last} is saved already; restore it, or use another folder")
        # If this save fails, the next one is full.
        marks, self._marks = self._marks, None
        if marks is not None and len(self._later_deltas()) < self._max_deltas:
            changes, marks = jaxops.changes_since(tree, marks)
            self._deltas.save(step, args=ocp.args.StandardSave(changes))
        else:
            marks = jaxops.fingerprints(tree)
            self._full.save(step, args=ocp.args.StandardSave(tree))
            for manager in (self._full, self._deltas):
                for old in [x for x in manager.all_steps() if x < step]:
                    manager.delete(old)
        self._marks = marks

    def _later_deltas(self) -> list[int]:
        return sorted(x for x in self._deltas.all_steps() if x > self._full.latest_step())
