"""Rebuilding a `shard_map` around a new body."""

from collections.abc import Callable
from typing import TypeVar

import jax

from jaxops._types import Axes, Eqn, PyTree
from jaxops.jaxpr import equations
from jaxops.jaxpr.graph import graph_of

_T = TypeVar("_T")


def manual_axes(eqn: Eqn) -> Axes:
    """The mesh axes that the equation maps over. The name of that parameter is JAX's secret."""
    meshes = (var.aval.sharding.mesh for var in graph_of(eqn.params["jaxpr"]).inputs)
    with equations.context_of(eqn):
        outer = jax.sharding.get_abstract_mesh().manual_axes
    return frozenset(x for mesh in meshes for x in mesh.manual_axes) - set(outer)


def shard_map_like(
    eqn: Eqn, fun: Callable[..., PyTree], in_specs: PyTree, out_specs: PyTree
) -> Callable[..., PyTree]:
    """`jax.shard_map`, with the other parameters of `eqn`."""
    mesh, check_vma, axes = eqn.params["mesh"], eqn.params["check_vma"], manual_axes(eqn)
    return jax.shard_map(
        fun, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=check_vma
    )


def inside(eqn: Eqn, fun: Callable[[], _T]) -> _T:
    """`fun()`, which may trace new equations for the body. Only so do they get the right types."""
    results: list[_T] = []
    with equations.context_of(eqn):
        jax.eval_shape(shard_map_like(eqn, lambda: results.append(fun()), (), None))
    return results[0]
