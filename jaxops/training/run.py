"""The state of a `Trainer`. Pickles name this module and its classes, so none of them can move."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxops._static import exportable
from jaxops._types import Params, TreeDef
from jaxops.ops.accumulator_state import AccumulatorState, Refusals
from jaxops.ops.vocabulary import VocabularyState
from jaxops.sharding import memory
from jaxops.sharding.layout import Placement
from jaxops.transforms.accumulate_gradients import AccumulateGradientsState, HeldLosses
from jaxops.transforms.exact_state import ExactState
from jaxops.transforms.wrapping import find_states

_INSTEAD = {
    "params": "a run's tables may hold rows that are out of date; call trainer.params(run)",
    "opt_state": "a run's slots may hold rows that are out of date; call trainer.unwrap(run)",
    "refused": "only a run whose optimizer holds accumulate_gradients refuses gradients",
}


@exportable
class AverageState(NamedTuple):
    average: Params


@dataclasses.dataclass(eq=False)
class Notes:
    """What trainers know of one run object. A copy or a pickle of the run starts with none."""

    checked_by: object = None
    """The trainer that can take a step on the run with no check of its settings."""
    dense: frozenset[int] = frozenset()
    """The tables that took the dense step which made the run, and so have every row up to date."""
    placement: Placement | None = None
    """How that step took the tables to lie on an Auto mesh."""
    batch: Hashable = None
    """The shapes and static values of that step's arguments, and the devices of its run."""
    flat: tuple[list[Any], TreeDef] | None = None
    """The run's leaves and structure, if a call gave it in that form."""
    successors: list[Any] = dataclasses.field(default_factory=list)
    """What the call that consumed the run has made, as `donation.py` describes."""


def _field(position: int) -> Any:
    return property(lambda run: tuple.__getitem__(run, position))


@exportable
class Run(tuple):
    """All that changes while a `Trainer` trains. It is a pytree that orbax, flax and pickle save.

    Attributes:
        count: The number of calls of `step` so far.
        vocabularies: One for each of the trainer's `raw_ids`, in their order. They are donated with
            the run, and `trainer.vocabularies` gives copies that are not.
    """

    # JAX, orbax and flax all take a tuple that has these names for a named tuple. The standard
    # library's own cannot have private fields.
    _fields = "count", "vocabularies", "_params", "_opt_state", "_held_losses"
    count: jax.Array = _field(0)  # type: ignore[assignment]
    vocabularies, _params, _opt_state, _held_losses = map(_field, range(1, 5))

    def __new__(
        cls,
        count: jax.Array,
        vocabularies: tuple[VocabularyState, ...],
        _params: Params,
        _opt_state: optax.OptState,
        _held_losses: HeldLosses | None,
    ) -> "Run":
        return super().__new__(cls, (count, vocabularies, _params, _opt_state, _held_losses))

    @property
    def fit_error(self) -> jax.Array:
        """The largest relative error so far in following Adam's idle steps, or 0 without any."""
        errors = (x.fit_error for x in find_states(self._opt_state, ExactState).values())
        return functools.reduce(jnp.maximum, errors, jnp.zeros_like(self.count, jnp.float32))

    @property
    def refused(self) -> Refusals:
        """With `accumulate_gradients`, how many gradients it has refused, for each reason."""
        for accumulator in windows_of(self._opt_state).values():
            return jax.tree.map(jnp.copy, accumulator.refused)
        raise AttributeError

    @functools.cached_property
    def _notes(self) -> Notes:
        return Notes()

    def _asdict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields}

    def _replace(self, **changes: Any) -> "Run":
        return Run(**self._asdict() | changes)

    def __reduce__(self) -> tuple[Any, ...]:
        # JAX would unpickle an offloaded array onto the device, where it may not fit.
        fields = tuple(self._asdict().values())
        if any(map(memory.is_offloaded, jax.tree.leaves(fields))):
            fields = jax.tree.map(lambda x: np.asarray(x) if memory.is_offloaded(x) else x, fields)
        return Run, fields

    def __getitem__(self, *position: Any) -> NoReturn:
        raise TypeError(f"a run cannot be indexed or unpacked, since {_INSTEAD['params']}")

    __iter__ = __getitem__

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a run cannot be changed; make a new one with trainer.replace")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(_INSTEAD.get(name, f"a run has no attribute {name!r}"))

    def __repr__(self) -> str:
        return f"Run(count={self.count!r}, ...)"


def noted(run: Run, checked_by: object) -> Run:
    run._notes.checked_by = checked_by
    return run


def flattened(run: Run) -> tuple[list[Any], TreeDef]:
    return run._notes.flat or jax.tree.flatten(run)


def windows_of(opt_state: optax.OptState) -> dict[str, AccumulatorState]:
    """The accumulator of each `accumulate_gradients` in the state, by its path."""
    found = {}
    for path, state in find_states(opt_state, AccumulateGradientsState).items():
        found[f"{path}.accumulator"] = state.accumulator
        found |= {f"{path}.inner_state{x}": y for x, y in windows_of(state.inner_state).items()}
    return found
