"""Holding signals back while JAX's own Python has the only reference to a new run.

JAX runs Python after a compiled program in its first call, if the program has a side effect, and if
it returns a random key. An exception from a signal's handler would lose the results there.
"""

import signal
import threading
import traceback
from collections.abc import Callable, Mapping
from types import CodeType, FrameType

# Ctrl-C, a job's preemption and a time limit. Only those that have a handler in Python are held.
_SIGNALS = [getattr(signal, x) for x in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, x)]


def call_with_signals_held(call: Callable[[], None], except_in: CodeType) -> None:
    """A signal is handled after the call; or at once, if it is the second, or comes `except_in`."""
    if threading.current_thread() is not threading.main_thread():
        return call()
    handlers: dict[int, Callable[..., None]] = {
        x: own for x in _SIGNALS if callable(own := signal.getsignal(x))
    }
    held: list[tuple[int, FrameType | None]] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if held or any(x.f_code is except_in for x, _ in traceback.walk_stack(frame)):
            return handlers[number](number, frame)
        held.append((number, frame))

    try:
        _install(dict.fromkeys(handlers, hold))
        call()
    finally:
        try:
            _install(handlers)
        except BaseException:  # A handler that was back has raised, before the others were.
            _install(handlers)
            raise
        for number, frame in held:
            handlers[number](number, frame)


def _install(handlers: Mapping[int, Callable[..., None]]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)
