"""What a jaxpr is rewritten into: a program that reads rows, and never holds a table."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import primitives as p

from jaxops import _dtypes
from jaxops._types import Array, Axes, Eqn, Ids, Rows, Table
from jaxops.kernels import mesh
from jaxops.kernels.indexing import PAD
from jaxops.tracing import jaxprs
from jaxops.tracing.primitives import Trait, has
from jaxops.tracing.wide_tangent import wide_tangent_p


@dataclasses.dataclass(frozen=True)
class View:
    """Stands for a table after operations that can wait for its rows, such as a cast."""

    table: int
    deferred: tuple[Eqn, ...] = ()

    @property
    def is_frozen(self) -> bool:
        return any(eqn.primitive is p.stop_gradient_p for eqn in self.deferred)

    @property
    def is_plain(self) -> bool:
        return all(map(keeps_table, self.deferred))


def keeps_table(eqn: Eqn) -> bool:
    """Whether its result has the very values, gradient and memory of its first operand."""
    if eqn.primitive is p.convert_element_type_p:
        return eqn.params["new_dtype"] in (
            eqn.invars[0].aval.dtype,
            _dtypes.wide(eqn.invars[0].aval.dtype),
        )
    return has(eqn, Trait.KEEPS_VALUES) and eqn.primitive not in (p.stop_gradient_p, p.device_put_p)


class Listing(NamedTuple):
    """The ids of a site, and for a pooled one, their bags and weights as in a `Batch`."""

    ids: Ids
    bags: Ids | None = None
    weights: jax.Array | None = None


Operand: TypeAlias = Array | View
Outcome: TypeAlias = tuple[list[Operand], list[Listing]]
"""A program's results, and what each of its sites lists."""


class Site(NamedTuple):
    """A lookup that gets a gradient.

    Zeros are added to the rows that it reads, and their gradient is the gradient of those rows.
    """

    table: int
    num_ids: int
    varying_axes: Axes
    lengths: tuple[int, ...] = ()
    """Those of the enclosing scans."""
    num_bags: int | None = None
    """For a pooled lookup. Its zeros are added to the sum of each bag."""
    has_weights: bool = False

    def zeros(self, table: Table) -> Rows:
        is_pooled = self.num_bags is not None
        shape = (*self.lengths, self.num_bags if is_pooled else self.num_ids, *table.shape[1:])
        # Zeros that did not vary with the ids would have their gradients summed over devices.
        zeros = jnp.zeros(shape, _dtypes.wide(table.dtype) if is_pooled else table.dtype)
        return mesh.vary(zeros, self.varying_axes)

    def nothing(self) -> Listing:
        """What it lists in a branch that is not taken."""
        ids = mesh.vary(jnp.full((*self.lengths, self.num_ids), PAD, jnp.int32), self.varying_axes)
        weights = jnp.zeros_like(ids, jnp.float32) if self.has_weights else None
        return Listing(ids, None if self.num_bags is None else ids, weights)


class Program(NamedTuple):
    """A rewritten jaxpr or equation."""

    run: Callable[[Sequence[Table], Sequence[Operand], Sequence[Rows]], Outcome]
    """Maps (tables, arguments, zeros for each site) to an `Outcome`."""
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
