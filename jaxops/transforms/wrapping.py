"""What the transformations that wrap another one have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from jaxops import _boxes, _checks, _compat
from jaxops._tree import FlatTree
from jaxops._types import Leaf, Params, PyTree, TreeDef
from jaxops.jaxpr import provenance
from jaxops.sparse.hints.packing import jit_keeping_hints

OPAQUE: Leaf = object()
"""Tells `optax.tree_map_params` that a part of a state does not mirror the params."""


def is_placeholder(params: PyTree) -> bool:
    """Whether `optax.tree_map_params` is calling `init`, to find what mirrors the params."""
    return type(params).__name__ == "_ParamsPlaceholder"


def stand_in(
    record: type[tuple], *fields: PyTree, finish: Callable[[Any], Any] = lambda x: x
) -> Any:
    """A placeholder for a named tuple of this class, or of a subclass that holds settings.

    `optax.tree_map_params` builds its result in the structure of a placeholder state, which `init`
    must make without knowing the params, and so without the settings that come from them. JAX
    compares named tuples by their classes. The class of a stand-in passes that comparison, and then
    builds a record of the class that it was compared with, which `finish` may complete.
    """
    matched = [record]

    class Matching(type):
        def __ne__(cls, other: object) -> bool:
            if isinstance(other, type) and issubclass(other, record):
                matched.append(other)
                return False
            return other is not cls

    class StandIn(tuple, metaclass=Matching):
        _fields = record._fields  # type: ignore[attr-defined]

        def __new__(cls, *fields: PyTree) -> Any:
            if len(matched) == 1:
                return tuple.__new__(cls, fields)
            return finish(matched[-1](*fields))

    return StandIn(*fields)


def marked(
    init: Callable[[Params], optax.OptState], update: Callable[..., tuple[PyTree, optax.OptState]]
) -> optax.GradientTransformationExtraArgs:
    """One of our transformations, which `holds_ours` will find inside any chain or wrapper."""

    def marked_init(params: Params) -> optax.OptState:
        provenance.leave_mark(provenance.INIT)
        return init(params)

    return optax.GradientTransformationExtraArgs(marked_init, update)


def holds_ours(optimizer: optax.GradientTransformation, params: Params) -> bool:
    """Whether any part of the optimizer is ours. Its state would not show a `lazy`."""
    return provenance.has_scope(jax.make_jaxpr(optimizer.init)(params), provenance.INIT)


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
            if not (missing := _compat.missing_keywords(error) - keywords):
                raise
            keywords |= missing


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
    is_plain = _checks.is_array(leaf) or type(leaf) in (int, float, complex)
    return is_plain or isinstance(leaf, jax.Ref) or bool(_boxes.contents(leaf))


def jit_with_static_leaves(
    fun: Callable[..., PyTree], donates: bool = False
) -> Callable[..., PyTree]:
    """As `jit_with_extra_args`, without the hints. It may donate the first argument."""

    @jax.jit(static_argnums=(0, 1), donate_argnums=(3,) * donates)
    def compiled(
        treedef: TreeDef, static: tuple[Leaf, ...], traced: list[Leaf], *args: PyTree
    ) -> PyTree:
        unwrapped = (x.value if isinstance(x, _ByIdentity) else x for x in static)
        leaves = [s if t is None else t for s, t in zip(unwrapped, traced, strict=True)]
        return fun(*args, **jax.tree.unflatten(treedef, leaves))

    def call(*args: PyTree, **extra_args: PyTree) -> PyTree:
        leaves, treedef = jax.tree.flatten(extra_args)
        traced = [x if is_dynamic(x) else None for x in leaves]
        static = tuple(
            _hashable(x) if t is None else None for x, t in zip(leaves, traced, strict=True)
        )
        return compiled(treedef, static, traced, *args)

    return call


def is_hashable(x: object) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True


def _hashable(x: object) -> object:
    return x if is_hashable(x) else _ByIdentity(x)
