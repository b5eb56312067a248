"""Noticing, while a step is traced, that it takes a gradient with no `catch_up` before it.

`catch_up` may run under a `jit` of its own, so nothing in the step's arguments can show that it
did. Instead, its calls are counted, for each form of optimizer, and each update uses one up. The
count decides only whether to warn. `num_stale` is the full account.
"""

import collections
import contextlib
import warnings
from collections.abc import Iterator

from jaxops._static import Static

_CALLS = collections.Counter[type[Static]]()


def start(forms: Static) -> None:
    del _CALLS[type(forms)]


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Within this, `init` is only asked what a new row looks like, and starts no run."""
    before = _CALLS.copy()
    try:
        yield
    finally:
        _CALLS.update(before - _CALLS)


def note_catch_up(forms: Static) -> None:
    _CALLS[type(forms)] += 1


def note_update(forms: Static, read: list[str]) -> None:
    """`read` has the paths of the tables that move while idle, and were read for a gradient."""
    if _CALLS[type(forms)]:
        _CALLS[type(forms)] -= 1
    elif read:
        warnings.warn(
            f"this step takes the gradient of params{read[0]} at rows that may be out of date; "
            "begin it with params, opt_state = jaxops.catch_up(params, opt_state, loss_fn, batch)",
            stacklevel=3,
        )
