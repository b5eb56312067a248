"""Compiled calls that consume a run, in such a way that an interrupt cannot lose it.

A call reuses the memory of the run that it is given. Python may raise `KeyboardInterrupt` after the
call has returned and before its result has a name, and then both runs would be gone. But Python
raises it only between its own instructions, and this line has none between the two:

    successors.extend(map(compiled, [leaves]))

The call takes and gives flat lists, since building a pytree does run Python. The consumed run keeps
`successors`, where `recover` finds them. So the new arrays live no longer than the user holds one
of the two runs, or than the trainer's next call. `signals.py` covers the calls in which JAX itself
runs Python.
"""

import weakref
from collections.abc import Callable
from typing import Any

import jax

from jaxops._types import Leaf, PyTree, TreeDef
from jaxops.training.run import Notes, Run, flattened
from jaxops.training.signals import call_with_signals_held
from jaxops.transforms.jitting import jit_in_two_calls

_Flat = tuple[list[Leaf], dict[TreeDef, None]]
"""A pytree's leaves and its structure. As a dict's key, the structure passes through `jit`."""


class Donations:
    """The calls of one trainer."""

    def __init__(self) -> None:
        self._last: Callable[[], Notes | None] = lambda: None

    def compile(self, fun: Callable[..., tuple[Run, PyTree]]) -> Callable[..., tuple[Run, PyTree]]:
        """`fun(run, **arguments)`, compiled. Under a transformation, its caller donates the run.

        The compiled function first takes the run that the user holds, which `run` was made from.
        """

        def flat(leaves: list[Leaf], structure: TreeDef, **arguments: PyTree) -> list[_Flat]:
            results = map(jax.tree.flatten, fun(structure.unflatten(leaves), **arguments))
            return [(own, {treedef: None}) for own, treedef in results]

        donating, keeping = (jit_in_two_calls(flat, donates) for donates in (True, False))

        def call(held: Run, run: Run, **arguments: PyTree) -> tuple[Run, PyTree]:
            leaves, structure = flattened(run)
            given = run.count, *jax.tree.leaves(arguments)
            is_traced = any(isinstance(x, jax.core.Tracer) for x in given)
            compiled = (keeping if is_traced else donating)(structure=structure, **arguments)
            successors = self._begin(held._notes)
            # A trace may take long, and consumes nothing, so it can be interrupted.
            call_with_signals_held(
                lambda: successors.extend(map(compiled, [leaves])), flat.__code__
            )
            new, result = _run_of(successors[-1][0]), _built(successors[-1][1])
            # A run of NumPy arrays outlives the call, and must not keep its successor alive.
            if not (is_deleted(held.count) or is_consumed(held)):
                successors.clear()
            return new, result

        return call

    def _begin(self, notes: Notes) -> list[Any]:
        if (last := self._last()) is not None and last is not notes:
            last.successors = []
        self._last = weakref.ref(notes)
        return notes.successors


def recover(run: Run) -> Run:
    if not is_consumed(run):
        run._notes.successors = []
        return run
    for flat, _ in run._notes.successors[-1:]:
        if not is_consumed(new := _run_of(flat)):
            return new
    raise ValueError(
        "this run was donated, and recover does not have the run that came of it. It has only the "
        "result of the trainer's last step or evaluate, and none from a jit of your own, or from a "
        "step that failed on the device. Go on with the latest run, or restore a checkpoint"
    )


def is_consumed(run: Run) -> bool:
    """A call leaves alive any array that NumPy has a view of, so one cannot vouch for all."""
    return any(map(is_deleted, jax.tree.leaves(run)))


def is_deleted(x: Leaf) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.is_deleted()


def _run_of(flat: _Flat) -> Run:
    leaves, (structure,) = flat
    run = structure.unflatten(leaves)
    vars(run)["_notes"] = Notes(flat=(leaves, structure))
    return run


def _built(flat: _Flat) -> PyTree:
    leaves, (structure,) = flat
    return structure.unflatten(leaves)
