"""An optimizer's numbers, each of which is checked, and may be traced.

A concrete value out of range raises at once. A traced one cannot, so the record carries a flag, and
a rule passes every result through `commit`, which keeps the old value unless the flag holds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops import _checks
from jaxops._types import Leaf, Scalar


class Hyperparameters(NamedTuple):
    values: dict[str, Scalar]
    valid: jax.Array | None = None
    """Whether the traced ones are in range; None when all were checked as concrete values."""

    def adding(
        self, key: str, x: Leaf, low: float = -np.inf, high: float = np.inf, name: str | None = None
    ) -> "Hyperparameters":
        """The record with one more number, which errors call `name`, or else `key`."""
        value, ok = _checks.real_scalar(name or key, x, low, high)
        if ok is None and value == 0 and isinstance(x, jax.Array):
            # `exact` leaves no room in its state for a term whose rate is a Python 0. An array may
            # be another number in the next step, so it must stay an array.
            value = x
        valid = self.valid if ok is None else ok if self.valid is None else self.valid & ok
        return Hyperparameters(self.values | {key: value}, valid)

    def get(self, key: str, dtype: DTypeLike) -> jax.Array:
        return jnp.asarray(self.values[key], dtype)

    def commit(self, new: jax.Array, old: jax.Array) -> jax.Array:
        """`new` in the dtype of `old`, or `old` if a hyperparameter is out of range."""
        new = new.astype(old.dtype)
        return new if self.valid is None else jnp.where(self.valid, new, old)

    def commit_step(self, step: jax.Array) -> jax.Array:
        """The step, or zeros if a hyperparameter is out of range."""
        return step if self.valid is None else jnp.where(self.valid, step, 0)
