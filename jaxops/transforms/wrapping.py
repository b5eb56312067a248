"""What the transformations that wrap another one have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from jaxops import _compat
from jaxops._tree import FlatTree
from jaxops._types import PyTree


def check_transformation(
    inner: optax.GradientTransformation, name: str = "inner"
) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(
            f"{name} must be an optax transformation, such as optax.adam(0.1): {inner!r}"
        )
    return optax.with_extra_args_support(inner)


def with_required_args(try_update: Callable[[dict[str, float]], PyTree]) -> PyTree:
    """`try_update(extra_args)`, with a 0 for each extra argument that it fails without.

    optax has no way to declare a required extra argument, such as the loss.
    """
    keywords: set[str] = set()
    while True:
        try:
            return try_update(dict.fromkeys(keywords, 0.0))
        except (KeyError, TypeError, ValueError) as error:
            if missing := _compat.missing_keywords(error) - keywords:
                keywords |= missing
                continue
            if keywords:
                error.add_note(
                    f"The optimizer was tried with a number for {', '.join(sorted(keywords))}. If "
                    "it needs more, as a line search does, it cannot train tables; use "
                    "optax.partition to give them jaxops.exact or jaxops.lazy of another optimizer."
                )
            raise


def check_state(state: object, expected: type[NamedTuple], maker: str) -> None:
    if getattr(state, "_fields", None) != expected._fields:
        raise TypeError(
            f"state is a {type(state).__name__}, but {maker} needs an {expected.__name__}; it was "
            "made by another optimizer, so call this one's init"
        )


def find_states(state: optax.OptState, kinds: type | tuple[type, ...]) -> dict[str, Any]:
    """The outermost records of these classes in an optimizer's state, by their paths."""
    nodes = FlatTree("state", state, is_leaf=lambda x: isinstance(x, kinds))
    items = zip(nodes.paths, nodes.leaves, strict=True)
    return {path: node for path, node in items if isinstance(node, kinds)}
