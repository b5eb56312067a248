"""What a jaxpr is rewritten into: a program that reads rows, and never holds a table."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
from jax.extend.core import JaxprEqn
from jax.extend.core import primitives as p

from jaxops._types import Array, Axes, Ids, Rows, Table
from jaxops.tracing import jaxprs
from jaxops.tracing.wide_tangent import wide_tangent_p


@dataclasses.dataclass(frozen=True)
class View:
    """Stands for a table after operations that can wait for its rows, such as a cast."""

    table: int
    deferred: tuple[JaxprEqn, ...] = ()

    @property
    def is_frozen(self) -> bool:
        return any(eqn.primitive is p.stop_gradient_p for eqn in self.deferred)


Operand: TypeAlias = Array | View
Outcome: TypeAlias = tuple[list[Operand], list[Ids]]
"""A program's results, and the ids for each of its sites."""


class Site(NamedTuple):
    """A lookup that gets a gradient.

    Zeros are added to the rows that it reads, and their gradient is the gradient of those rows.
    """

    table: int
    ids_shape: tuple[int, ...]
    """The lengths of the enclosing scans, then the number of rows read."""
    varying_axes: Axes


class Program(NamedTuple):
    """A rewritten jaxpr or equation."""

    run: Callable[[Sequence[Table], Sequence[Operand], Sequence[Rows]], Outcome]
    """Maps (tables, arguments, zeros for each site) to (results, ids for each site)."""
    views: Sequence[View | None]
    """The results that are tables. Among arguments and results, a table appears as its `View`."""
    sites: Sequence[Site] = ()


class DenseUse(Exception):
    """A gradient reaches a table other than through a lookup."""

    def __init__(self, table: int, operation: str):
        self.table, self.operation = table, operation
        self.line: str | None = None


def refuse_dense_use(views: Sequence[View | None], live: Sequence[bool], operation: str) -> None:
    for view, is_live in zip(views, live, strict=True):
        if view is not None and is_live and not view.is_frozen:
            raise DenseUse(view.table, operation)


def materialize(tables: Sequence[jax.Array], values: Sequence[Operand]) -> list[Array]:
    """`values`, with each view replaced by the whole array that it stands for."""

    def whole(view: View) -> jax.Array:
        array = tables[view.table]
        for eqn in view.deferred:
            if eqn.primitive is not wide_tangent_p:  # That changes no value.
                with jaxprs.context_of(eqn):
                    (array,) = jaxprs.bind(eqn, [array])
        return array

    return [whole(value) if isinstance(value, View) else value for value in values]


def split_by_site(programs: Sequence[Program], zeros: Sequence[Rows]) -> list[list[Rows]]:
    """Deals one value a site out to the programs that own the sites."""
    remaining = iter(zeros)
    return [[next(remaining) for _ in program.sites] for program in programs]
