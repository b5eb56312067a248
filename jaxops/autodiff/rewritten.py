"""What a jaxpr is rewritten into: a function that reads rows, and never holds a table.

Rewriting has two phases. The first looks only at types, and finds the sites, so that the caller can
make their zeros. The second, `Rewritten.run`, is traced by JAX under `grad`. Equations and whole
jaxprs are rewritten into the same form, so they nest.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxops import _checks, _compat, _dtypes
from jaxops._tree import split_list
from jaxops._types import Axes, Eqn, Ids, Jaxpr, Rows, Scalar, Shape, Table
from jaxops.autodiff.views import View
from jaxops.jaxpr.primitives import Trait, has
from jaxops.rows.batch import Batch
from jaxops.rows.indexing import PAD
from jaxops.rows.pool import Pool
from jaxops.sharding import mesh


def listing(ids: Ids, bags: Ids | None = None, weights: jax.Array | None = None) -> Batch:
    """What a site lists: a `Batch` without its values, which the backward pass supplies."""
    return Batch(ids, cast(Rows, None), bags, weights)


Views: TypeAlias = Sequence[View | None]
Arrays: TypeAlias = dict[View, jax.Array]
"""The array behind each view that has no recipe. Deferred work adds the ones that it will read."""
Operand: TypeAlias = jax.Array | View
Outcome: TypeAlias = tuple[Sequence[Operand], list[Batch]]
"""The results of a `Rewritten`, and what each of its sites lists."""


class Site(NamedTuple):
    """A lookup that gets a gradient, or else one that only lists the rows that it reads.

    Zeros are added to the rows of the first kind, and their gradient is the gradient of those rows.
    """

    table: View
    num_ids: int
    varying_axes: Axes
    lengths: tuple[int, ...] = ()
    """The lengths of the scans around the lookup, outermost first. A `shard_map` counts as one."""
    num_bags: int | None = None
    """Given for a pooled lookup, whose zeros are added to the sum of each bag."""
    has_weights: bool = False
    has_gradient: bool = True
    is_on_shards: bool = False
    """Whether it is inside a `shard_map`, so that its rows cannot stay split."""

    @property
    def size(self) -> int:
        """The number of its ids, over all turns of the scans around it."""
        return self.num_ids * math.prod(self.lengths)

    def zeros(self, table: Table) -> Rows:
        """The zeros are -0, since adding that changes nothing, whereas +0 turns -0 into +0."""
        if not self.has_gradient:
            return cast(Rows, None)
        is_pooled = self.num_bags is not None
        length = self.num_ids if self.num_bags is None else self.num_bags
        dtype = _dtypes.wide(table.dtype) if is_pooled else table.dtype
        zeros = self._full(
            length, self.table.row_shape, _checks.on_host(-np.zeros((), dtype)), dtype
        )
        # A device needs the gradient only of the columns that it has.
        columns = jax.typeof(table).sharding.spec[self.table.row_axes :]
        spec = PartitionSpec(*[None] * len(self.lengths), None, *columns)
        return mesh.with_spec(zeros, spec) if any(columns) else zeros

    def nothing(self) -> Batch:
        """What the site lists when it is in a branch that is not taken: only `PAD`."""
        ids = self._full(self.num_ids, (), PAD, jnp.int32)
        weights = jnp.zeros_like(ids, jnp.float32) if self.has_weights else None
        return listing(ids, None if self.num_bags is None else ids, weights)

    def _full(self, length: int, row_shape: Shape, fill: Scalar, dtype: DTypeLike) -> jax.Array:
        split = None if self.is_on_shards else self.table.split
        shape = (*self.lengths, split.rounded_up(length) if split else length, *row_shape)
        sharding = split and split.sharding(len(self.lengths))
        filled = jnp.broadcast_to(jnp.asarray(fill, dtype), shape, out_sharding=sharding)
        # Zeros that did not vary with the ids would have their gradients summed over devices.
        return mesh.vary(filled, self.varying_axes)


class Rewritten(NamedTuple):
    """A rewritten jaxpr or equation."""

    run: Callable[[Arrays, Sequence[Operand], Sequence[Rows]], Outcome]
    """Maps (arrays, arguments, zeros for each site) to an `Outcome`."""
    views: Views
    """The results that are tables. Among arguments and results, a table appears as its `View`."""
    sites: Sequence[Site] = ()
    begin: Callable[[Arrays, Sequence[Operand], Sequence[Rows]], "Begun"] | None = None
    """For a pooled lookup, the first half of `run`, so that several can be pooled at once."""


class Begun(NamedTuple):
    table: Table
    """The pool's table, with the sharding in its type."""
    pool: Pool
    finish: Callable[[Rows], Outcome]
    """Takes the bags' sums."""


class DenseUse(NamedTuple):
    """An operation that needs all of a table, or of a view of it."""

    table: View
    view: View
    operation: str
    eqns: tuple[Eqn, ...]
    has_gradient: bool

    @property
    def work(self) -> list[tuple[Eqn, ...]]:
        """Each step that changed the table's values on the way, inside the calls around it."""
        steps = self.view.history(self.table)[1:]
        return [view.eqns for view in steps if not has(view.eqns[-1], Trait.KEEPS_VALUES)]

    @property
    def blamed(self) -> tuple[str, tuple[Eqn, ...]]:
        """The operation that a user would call the dense use: the first step of `work`, if any."""
        work = self.work
        return (_compat.name_of(work[0][-1]), work[0]) if work else (self.operation, self.eqns)


class Rewrite(Protocol):
    """The rewriter, as the rule for an equation with a body sees it."""

    dense_uses: dict[View, DenseUse]

    def __call__(self, closed: Jaxpr, views: Views, live_outputs: Sequence[bool]) -> Rewritten: ...

    def note_whole(self, views: Views, live: Sequence[bool], operation: str) -> None: ...


def split_by_site(parts: Iterable[Rewritten], zeros: Sequence[Rows]) -> list[list[Rows]]:
    """Deals out the zeros, which are in the order of the sites, to the parts that own the sites."""
    return split_list(zeros, (len(part.sites) for part in parts))
