"""Compiling a function whose keyword arguments may hold anything, as optax's extra ones may."""

import functools
from collections.abc import Callable

import jax

from jaxops import _boxes, _checks
from jaxops._types import Leaf, PyTree, TreeDef
from jaxops.sparse.hints.packing import jit_keeping_hints


class _ByIdentity:
    """Makes an unhashable value usable as a static argument."""

    def __init__(self, value: object):
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def jit_with_extra_args(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`jax.jit(fun)`, which keeps hints. Keyword leaves but arrays and numbers are static."""
    return jit_keeping_hints(fun, jit_with_static_leaves)


def is_dynamic(leaf: Leaf) -> bool:
    """Whether the leaf is a number or an array, perhaps in a box or a `Ref`. A bool is neither."""
    if type(leaf) in (bool, str, jax.tree_util.PyTreeDef):  # These are quick to rule out.
        return False
    is_plain = _checks.is_array(leaf) or type(leaf) in (int, float, complex)
    return is_plain or isinstance(leaf, jax.Ref) or bool(_boxes.contents(leaf))


def jit_with_static_leaves(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """As `jit_with_extra_args`, without the hints."""
    bind = jit_in_two_calls(fun)
    return lambda *args, **extra_args: bind(**extra_args)(*args)


def jit_in_two_calls(
    fun: Callable[..., PyTree], donates: bool = False
) -> Callable[..., Callable[..., PyTree]]:
    """The first call takes the keyword arguments, and the second the rest.

    Once `fun` is compiled, the second call runs no Python. It may donate its first argument.
    """

    @jax.jit(static_argnums=(0, 1), donate_argnums=(3,) * donates)
    def compiled(
        treedef: TreeDef, static: tuple[Leaf, ...], traced: list[Leaf], *args: PyTree
    ) -> PyTree:
        unwrapped = (x.value if isinstance(x, _ByIdentity) else x for x in static)
        leaves = [s if t is None else t for s, t in zip(unwrapped, traced, strict=True)]
        return fun(*args, **jax.tree.unflatten(treedef, leaves))

    def bind(**extra_args: PyTree) -> Callable[..., PyTree]:
        leaves, treedef = jax.tree.flatten(extra_args)
        traced = [x if is_dynamic(x) else None for x in leaves]
        static = tuple(
            _hashable(x) if t is None else None for x, t in zip(leaves, traced, strict=True)
        )
        return functools.partial(compiled, treedef, static, traced)

    return bind


def is_hashable(x: object) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True


def _hashable(x: object) -> object:
    return x if is_hashable(x) else _ByIdentity(x)
