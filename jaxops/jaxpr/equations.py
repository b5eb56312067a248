"""Applying an equation to new operands, and finding the line of the user's that made it."""

import contextlib
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from jaxops._types import Eqn

_LIBRARIES = {"jax", "jaxops", "optax", "flax", "equinox", "haiku", "jaxtyping"}


@contextlib.contextmanager
def context_of(eqn: Eqn) -> Iterator[None]:
    """Gives new operations the source line, name scope and mesh of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def bind(eqn: Eqn, args: Sequence[jax.Array], **changes: object) -> list[jax.Array]:
    """Applies the equation's primitive, with its own parameters except for `changes`."""
    params: Any = eqn.primitive.get_bind_params(eqn.params | changes)
    result = eqn.primitive.bind(*args, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def call_of(eqn: Eqn, fun: Callable[..., Any]) -> Eqn:
    """An equation to take the place of `eqn`, which calls `fun` on the same operands."""
    with context_of(eqn):
        (call,) = jax.make_jaxpr(jax.jit(fun))(*(var.aval for var in eqn.invars)).eqns
    return eqn.replace(primitive=call.primitive, params=call.params, effects=call.effects)


def user_line(nested: Sequence[Eqn], *, or_in: str = "") -> str:
    """The innermost line of the user's code that led to the last of these nested equations.

    A line of a transformation's `update` in the library `or_in` counts too. The result then also
    names that transformation.
    """
    standard_library = pathlib.Path(contextlib.__file__).parent
    for eqn in reversed(nested):
        traceback = eqn.source_info.traceback
        for frame in traceback.frames if traceback else ():
            path = pathlib.Path(frame.file_name)
            if _top_package(path) == or_in and frame.function_name.endswith(
                (".update", ".update_fn")
            ):
                return f"{path.name}:{frame.line_num}, in {frame.function_name.split('.')[0]}"
            if path.parent != standard_library and _top_package(path) not in _LIBRARIES:
                return f"{path.name}:{frame.line_num}"
    return "an unknown line"


def _top_package(path: pathlib.Path) -> str | None:
    packages = [folder.name for folder in path.parents if (folder / "__init__.py").is_file()]
    return packages[-1] if packages else None
