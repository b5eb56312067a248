"""Refusing a function that looks a vocabulary's rows up in a table that is not one of its own.

Such a table is not reset for a new key, which would inherit the values of the key that it evicted,
and the table may even be too short. Only a plain lookup is refused, in which nothing but masks,
clamps, casts and reshapes comes between. Rows that are computed with, as in `bins[bin_of[item]]`,
may rightly go anywhere. Keys that no vocabulary has turned into rows are refused in the same way.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import primitives as p

from jaxops._tree import FlatTree
from jaxops._types import Ids, Params, Var
from jaxops.autodiff.differentiate import TracedLoss
from jaxops.jaxpr.dataflow import dataflow_of
from jaxops.jaxpr.graph import Graph
from jaxops.jaxpr.primitives import Trait, has, is_copy
from jaxops.rows.pool import POOL
from jaxops.rows.read import READ
from jaxops.training.raw_ids import Table

_LOOKUPS = p.gather_p, p.dynamic_slice_p, POOL.primitive, READ.primitive
# By name, since older versions of JAX lack some of these primitives.
_CLAMPS, _JOINS = {"min", "max", "clamp"}, {"concatenate", "stack"}
_PARTS = {"dynamic_slice", "split", "unstack"}


class Feature(NamedTuple):
    name: str
    vocabulary: int | None
    """None for an argument that looks like keys, but that no `RawIds` names."""
    rows: Ids


def check_lookups(
    fun: TracedLoss, params: Params, features: Sequence[Feature], tables: list[list[Table]]
) -> None:
    """`fun` closes over the features' rows, and `tables` has those of each vocabulary."""
    if not tables:
        return
    graph, paths = dataflow_of(fun.traced.jaxpr).graph, FlatTree("params", params).paths
    path_of = dict(zip(graph.inputs, (paths[i] for i in (*fun.views, *fun.dense_at)), strict=False))
    owners = {table.path: i for i, own in enumerate(tables) for table in own}
    for eqn in (x for x in graph.eqns if x.primitive in _LOOKUPS and len(x.invars) > 1):
        table, ids = eqn.invars[:2]
        while table in graph.makers and has(graph.makers[table], Trait.KEEPS_VALUES):
            table = graph.makers[table].invars[0]
        for source in _sources(graph, ids) if table in path_of else ():
            for feature in (x for x in features if x.rows is source):
                _check_pair(feature, path_of[table], owners.get(path_of[table]))


def _check_pair(feature: Feature, path: str, owner: int | None) -> None:
    if feature.vocabulary == owner:
        return
    if feature.vocabulary is None:
        raise ValueError(
            f"{feature.name} seems to hold keys, but is looked up in params{path} as it is; name "
            f"it among the features of raw_ids[{owner}], or if it holds rows, pass it as int32"
        )
    raise ValueError(
        f"the rows of {feature.name} are looked up in params{path}, which is not among the tables "
        f"of raw_ids[{feature.vocabulary}], so a new key would get another key's values there; add "
        "it to those tables, or look up its own feature instead"
    )


def _sources(graph: Graph, ids: Var) -> Iterator[jax.Array]:
    """The constants whose values may reach `ids` unchanged, but for a clamp."""
    # Each variable comes with whether all of it reaches `ids`, or only a part.
    pending, seen = [(ids, True)], set[tuple[Var, bool]]()
    while pending:
        if (item := pending.pop()) in seen:
            continue
        seen.add(item)
        var, is_whole = item
        eqn = graph.makers.get(var)
        if var in graph.constants:
            yield graph.constants[var]
        elif eqn and (is_copy(eqn) or eqn.primitive in (p.transpose_p, p.rev_p)):
            pending.append((eqn.invars[0], is_whole))
        elif eqn and (has(eqn, Trait.PICKS) or eqn.primitive.name in _PARTS):
            pending.append((eqn.invars[0], False))
        elif eqn and eqn.primitive is p.select_n_p:
            pending += [(x, is_whole) for x in eqn.invars[1:]]
        # A model may join its features, and then look each column up in a table of its own.
        elif eqn and eqn.primitive.name in (_CLAMPS | _JOINS if is_whole else _CLAMPS):
            pending += [(x, is_whole) for x in eqn.invars]
