"""What tracing `init` cannot show of the states of jaxops's own transforms.

Most of a state is slots and scalars. A record that holds anything else about rows registers a rule
here, beside its own code, so that `reset_rows` and `find_slots` need not know of it.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import optax

from jaxops._types import Ids, Leaf


@functools.singledispatch
def without_shared_arrays(record: Leaf) -> Leaf:
    """The record, with a scalar for each array that grows with a table but has no rows."""
    return record


@functools.singledispatch
def up_to_date(fresh: Leaf, current: Leaf) -> Leaf:
    """A record from `init`, with its rows marked as up to date at the time of `current`."""
    return fresh


@functools.singledispatch
def without_rows(record: Leaf, *, ids: Ids, row_ranks: Mapping[str, int]) -> Leaf:
    """The record, less what it holds by id for these rows.

    `row_ranks` has the rank of a row of each table, by the table's path in the params.
    """
    return record


@functools.singledispatch
def with_rows_moved(record: Leaf, *, places: Mapping[str, Ids]) -> Leaf:
    """The record, with what it holds by id moved to other rows.

    For some tables, by their paths in the params, `places` has each row's new id, or `PAD`.
    """
    return record


def map_records(rule: Any, *states: optax.OptState, **keywords: object) -> optax.OptState:
    """Applies one of the functions above to each record in the state that has a rule for it."""
    kinds = tuple(kind for kind in rule.registry if kind is not object)
    apply = functools.partial(rule, **keywords)
    return jax.tree.map(apply, *states, is_leaf=lambda x: isinstance(x, kinds))
