"""Finding each `exact` in an optimizer's state, and its tables in the params.

`catch_up` sees only the two trees. A table is known by its path, which a mask or a partition leaves
as it is. The wrappers around an `exact` and the other links of its chain show in the state too, if
they have a state. A link with no state cannot be seen here, but fails when it tries to change a
`FinalUpdate`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from jaxops._tree import FlatTree
from jaxops._types import PyTree
from jaxops.transforms.accumulate_gradients import AccumulateGradientsState
from jaxops.transforms.exact_state import ExactState, table_path
from jaxops.transforms.stochastic_rounding import StochasticRoundingState
from jaxops.transforms.wrapping import find_states

# These wrappers hand on every update of the optimizer inside them, and keep nothing of it.
_HARMLESS = (
    optax.InjectHyperparamsState,
    optax.InjectStatefulHyperparamsState,
    optax.MaskedState,
    AccumulateGradientsState,
    StochasticRoundingState,
)


def locate(state: ExactState, flat: FlatTree) -> list[int]:
    """The position of each of the state's tables among the leaves of `flat`."""
    positions = {table_path(path): i for i, path in enumerate(flat.paths)}
    for form in state.forms.value:
        if form.path not in positions:
            raise ValueError(
                f"exact's state is for a table at {flat.name}{form.path}, but the paths in "
                f"{flat.name} are: {', '.join(flat.paths) or '(none)'}"
            )
    return [positions[form.path] for form in state.forms.value]


def check_links(opt_state: optax.OptState, params: FlatTree) -> None:
    """Refuses a state in which a wrapper, or another link, may act on the tables of an `exact`."""
    param_paths = list(map(table_path, params.paths))

    def visit(path: str, node: PyTree) -> None:
        if isinstance(node, ExactState) or not _exact_states(node):
            return
        is_partition = isinstance(node, optax.PartitionState)
        if is_partition:  # Its parts have no param in common, so each is checked alone.
            path, node = f"{path}.inner_states", node.inner_states
        children = _children(path, node)
        if type(node) not in (tuple, list) and not isinstance(node, dict):
            _check_wrapper(path, node, children)
        elif not is_partition:
            _check_chain(children, type(node) is not dict, param_paths)
        for child in children.items():
            visit(*child)

    visit("opt_state", opt_state)


def _exact_states(node: PyTree) -> list[ExactState]:
    return [x for x in find_states(node, ExactState).values() if x.forms.value]


def _children(path: str, node: PyTree) -> dict[str, PyTree]:
    flat = FlatTree("opt_state", node, is_leaf=lambda x: x is not node)
    return {path + x: child for x, child in zip(flat.paths, flat.leaves, strict=True)}


def _check_wrapper(path: str, node: PyTree, children: dict[str, PyTree]) -> None:
    has_own_state = any(jax.tree.leaves(x) and not _exact_states(x) for x in children.values())
    if has_own_state and not isinstance(node, _HARMLESS):
        is_window = isinstance(node, optax.MultiStepsState)
        remedy = "use jaxops.accumulate_gradients" if is_window else "put it inside jaxops.exact"
        raise ValueError(
            f"the wrapper with the state {path} ({type(node).__name__}) is around exact, and so "
            f"would miss the tables' idle steps; {remedy} instead"
        )
    has_quotient = any(form.quotient for x in _exact_states(node) for form in x.forms.value)
    for name in getattr(node, "hyperparams_states", ()):
        if has_quotient and name.startswith("eps"):
            raise ValueError(
                f"{name} follows a schedule, but exact can follow Adam's idle steps only while "
                "eps stays the same; make it a number, or use jaxops.lazy"
            )


def _check_chain(links: dict[str, PyTree], is_ordered: bool, param_paths: Sequence[str]) -> None:
    for own, link in links.items():
        later = list(links)[list(links).index(own) + 1 :] if is_ordered else []
        for state in _exact_states(link):
            for path, other in links.items():
                is_after = path in later and _sees_all_updates(other)
                if is_after or (path != own and _has_slots(other, state, param_paths)):
                    raise ValueError(
                        f"the link with the state {path} acts on the tables of the exact at {own}, "
                        "but would miss their idle steps; put the whole chain inside jaxops.exact"
                    )


def _has_slots(link: PyTree, state: ExactState, param_paths: Sequence[str]) -> bool:
    pairs = zip(state.forms.value, state.rings, strict=True)
    rows = {form.path: ring.stamps.shape for form, ring in pairs}
    if any(form.path in rows for x in _exact_states(link) for form in x.forms.value):
        return True
    flat = FlatTree("state", link)
    for path, x in zip(map(table_path, flat.paths), flat.leaves, strict=True):
        # The path of a slot ends in that of its param.
        owner = max(filter(path.endswith, param_paths), key=len, default=None)
        if owner in rows and jnp.shape(x)[: len(rows[owner])] == rows[owner]:
            return True
    return False


def _sees_all_updates(link: PyTree) -> bool:
    """Whether the link has state outside any mask. What a mask hides does not show in a state."""
    if isinstance(link, optax.MaskedState):
        return False
    if isinstance(link, _HARMLESS):
        return _sees_all_updates(link.inner_state)
    children = _children("", link).values()
    return any(x is link or _sees_all_updates(x) for x in children)
