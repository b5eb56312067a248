"""Finding each `exact` in an optimizer's state, and its tables in the params.

`catch_up` sees only the two trees. A table is known by its path, which a mask or a partition leaves
as it is. The state of a chain is a tuple, so the other links show there too, if they have a state.
"""

import jax.numpy as jnp
import optax

from jaxops._tree import FlatTree
from jaxops._types import PyTree
from jaxops.transforms.exact_state import ExactState
from jaxops.transforms.wrapping import find_states

_SCALE_THE_UPDATE = (optax.ScaleByScheduleState, optax.contrib.ReduceLROnPlateauState)


def table_path(path: str) -> str:
    """flax nnx gives `init` its variables, and `update` only the values in them."""
    return path.removesuffix(".value")


def locate(state: ExactState, flat: FlatTree) -> list[int]:
    """The position of each of its tables among the leaves."""
    positions = {table_path(path): i for i, path in enumerate(flat.paths)}
    for form in state.forms.value:
        if form.path not in positions:
            raise ValueError(
                f"exact's state is for a table at {flat.name}{form.path}, but the paths in "
                f"{flat.name} are: {', '.join(flat.paths) or '(none)'}"
            )
    return [positions[form.path] for form in state.forms.value]


def check_links(opt_state: optax.OptState) -> None:
    """Refuses a chain in which another link is seen to act on the tables of an `exact`."""

    def visit(path: str, node: PyTree) -> None:
        if isinstance(node, ExactState) or not find_states(node, ExactState):
            return
        children = FlatTree("opt_state", node, is_leaf=lambda x: x is not node)
        links = {path + x: link for x, link in zip(children.paths, children.leaves, strict=True)}
        if type(node) is tuple or isinstance(node, dict):
            _check_chain(links, is_ordered=type(node) is not dict)
        for item in links.items():
            visit(*item)

    visit("opt_state", opt_state)


def _check_chain(links: dict[str, PyTree], is_ordered: bool) -> None:
    for own, link in links.items():
        later = list(links)[list(links).index(own) + 1 :] if is_ordered else []
        for state in find_states(link, ExactState).values():
            for path, other in links.items():
                if path != own and (_has_slots(other, state) or (path in later and _scales(other))):
                    raise ValueError(
                        f"the link with the state {path} acts on the tables of the exact at {own}, "
                        "but would miss their idle steps; put the whole chain inside jaxops.exact"
                    )


def _has_slots(link: PyTree, state: ExactState) -> bool:
    paths = {form.path for form in state.forms.value}
    if any(x.path in paths for y in find_states(link, ExactState).values() for x in y.forms.value):
        return True
    flat = FlatTree("state", link)
    return any(
        table_path(path).endswith(form.path) and jnp.shape(x)[: form.row_axes] == ring.stamps.shape
        for form, ring in zip(state.forms.value, state.rings, strict=True)
        for path, x in zip(flat.paths, flat.leaves, strict=True)
    )


def _scales(link: PyTree) -> bool:
    """A mask may keep a link off the tables, and its state does not say."""
    found = find_states(link, (*_SCALE_THE_UPDATE, optax.MaskedState))
    return any(isinstance(x, _SCALE_THE_UPDATE) for x in found.values())
