"""The state of `exact`. Pickles name this module and its classes, so none of them can move.

`catch_up` is not given the optimizer, so all that it needs is here. `exact/ring.py` says what the
numbers mean. A table's param and slots are called its *arrays*, and are numbered from 0, the param.
"""

from typing import NamedTuple

import jax
import optax

from jaxops._static import Static, exportable

CONSTANT = -1
"""Stands for the number 1, where an array's number is expected."""
QUOTIENT = -2
"""Stands for Adam's `mu / (√nu + eps)`, where an array's number is expected."""


def table_path(path: str) -> str:
    """The path in a `Form`. flax nnx gives `init` its variables, and `update` only their values."""
    return path.removesuffix(".value")


class Form(NamedTuple):
    """Which arrays belong to a table, and which of them act on which while a row is idle."""

    path: str
    """The table's path in the params."""
    row_axes: int
    slots: tuple[int, ...] = ()
    """The positions of its slots among the leaves of the inner state."""
    terms: tuple[tuple[int, ...], ...] = ()
    """For each array, the arrays whose old values reach it over any number of idle steps.

    An array that stays as it is has none. The whole tuple is empty if the optimizer was refused.
    """
    quotient: tuple[int, int] | None = None
    """The arrays that play the parts of `mu` and `nu`."""

    @property
    def moves_param(self) -> bool:
        return any(self.terms[:1])


@exportable
class Ring(NamedTuple):
    """For one table, what has become of an idle row since each of the last few steps."""

    stamps: jax.Array
    """For each row, the entry of the ring at which its values were last up to date."""
    position: jax.Array
    """The entry that stands for the present."""
    probes: jax.Array
    """`[array, probe, entry, *row]`. A row's axis has size 1 unless a constant varies on it."""
    scales: jax.Array
    """`[2, entry, *row]`: the two constants with which an entry's quotient was fitted."""

    @property
    def length(self) -> int:
        return self.probes.shape[2]


@exportable
class ExactState(NamedTuple):
    """The state of `exact`.

    Attributes:
        inner_state: The state of the inner optimizer. After a full `catch_up`, it is dense optax's.
        count: The number of updates. It wraps round, and only seeds the rounding of 16-bit tables.
        num_stale: Over the run, how many of each step's distinct rows had their gradient taken at
            an old value. It stops at the largest int32.
        fit_error: The largest relative error that has been measured in the fit of Adam's quotient.
        rings: A `Ring` for each table.
        forms: A `Form` for each table. They are part of the structure, and are not saved.
    """

    inner_state: optax.OptState
    count: jax.Array  # type: ignore[assignment]
    num_stale: jax.Array
    fit_error: jax.Array
    rings: tuple[Ring, ...]
    forms: Static
