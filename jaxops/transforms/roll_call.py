"""Finding out which of our transformations an optimizer holds, however it has been put together.

An optax optimizer is two opaque functions, and its state need not show its parts: that of `lazy` is
the inner optimizer's own. So the optimizer is traced during a roll call, and each of ours answers:

    with roll_call() as answers:
        jax.eval_shape(optimizer.init, params)

JAX's caches tell one roll call from another, so a part inside the user's `jit` is heard too.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

import jax

_ANSWERS = jax.make_user_context(None)


@dataclasses.dataclass(eq=False)
class Answers:
    has_ours: bool = False
    rates: set[str] = dataclasses.field(default_factory=set)
    """The rates of each Adam inside an `exact`, as `IdleStep.rates` gives them."""


@contextlib.contextmanager
def roll_call() -> Iterator[Answers]:
    with _ANSWERS(answers := Answers()):
        yield answers


def answer(rates: Iterable[str] = ()) -> None:
    """Each of our transformations calls this in its `init`."""
    if answers := _ANSWERS.value:
        answers.has_ours = True
        answers.rates.update(rates)
