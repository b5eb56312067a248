"""The plan of a step: all that a trainer knows of its loss, for arguments of certain types.

The loss is traced once and rewritten once. The sites of that one rewrite list the rows to catch up,
give the gradient, and by their sizes say which tables take the dense step. So all three agree, even
on whatever Python decided while the loss was traced. `evaluate` makes a plan of its function too.
"""

import warnings
from collections.abc import Callable

import jax

from jaxops._types import Leaf, Params, PyTree, Scalar
from jaxops.autodiff import diagnosis
from jaxops.autodiff.differentiate import rewrite_loss
from jaxops.autodiff.loss import replace, sort_leaves, trace_loss
from jaxops.autodiff.rows_read import Reads
from jaxops.training import dense_step
from jaxops.training.features import WithRows
from jaxops.training.optimizer import Optimizer
from jaxops.training.pairing import pair_lookups
from jaxops.training.raw_ids import Table
from jaxops.transforms.exact_state import ExactState
from jaxops.transforms.jitting import is_dynamic
from jaxops.transforms.wrapping import find_states


@jax.tree_util.register_static
class Plan:
    """It holds no array of a run or a batch, so a compiled function can return it, and cache it.

    Tables go by their positions among the leaves of the params.
    """

    def __init__(
        self,
        fun: Callable[[Params, PyTree], tuple[Scalar, PyTree]],
        params: Params,
        given: WithRows,
        optimizer: Optimizer,
        raw_tables: list[list[Table]],
    ):
        def on_batch(params: Params, *batch: Leaf) -> tuple[Scalar, PyTree]:
            leaves, treedef = jax.tree.flatten((params, given.arguments))
            return fun(*jax.tree.unflatten(treedef, replace(leaves, self._batch_at, batch)))

        watched = {*optimizer.moving, *optimizer.offloaded}
        views, dense_at = sort_leaves(params, optimizer.options, watched)
        leaves, trained = jax.tree.leaves((params, given.arguments)), {*views, *dense_at}
        self._batch_at = [i for i, x in enumerate(leaves) if is_dynamic(x) and i not in trained]
        batch = self.batch(params, given.arguments)
        traced = trace_loss(on_batch, params, views, dense_at, *batch)
        self.optimizer = optimizer
        self.loss = rewrite_loss(pair_lookups(traced, params, batch, given.features, raw_tables))
        for use in self.loss.dense_uses.values():
            if use.table.table in optimizer.offloaded:
                raise ValueError(diagnosis.explain_offloaded(self.loss, use))
        self.reads = Reads(self.loss, params, batch)
        # The user's own `exact` may have tables that the trainer takes for dense params.
        others = optimizer.moving - views.keys()
        self.whole = optimizer.moving & {*self.reads.whole, *others}
        """The tables of which every row must be up to date."""
        self.choosers = optimizer.moving & {*self.reads.choosers, *others}
        """Those of them that the ids of the rest may depend on."""

    def batch(self, params: Params, arguments: PyTree) -> list[Leaf]:
        """The loss's arrays that have no gradient: its arguments, and any integer params."""
        leaves = jax.tree.leaves((params, arguments))
        return [leaves[i] for i in self._batch_at]

    def dense_tables(self, platform: str) -> frozenset[int]:
        """The tables that take the dense step. It needs and keeps their rows up to date."""
        if not self.optimizer.trusts_trainer:
            return frozenset()
        (state,) = find_states(self.optimizer.state_types, ExactState).values()
        traced, dense = self.loss.traced, set(self.whole)
        for (i, view), form, ring in zip(
            traced.views.items(), state.forms.value, state.rings, strict=True
        ):
            num_swept = view.num_rows // ring.length if i in self.optimizer.moving else 0
            sizes = self.loss.sites_of(view), 1 + len(form.slots), num_swept
            if view in self.loss.dense_uses or dense_step.is_cheaper(view, *sizes, platform):
                dense.add(i)
        return frozenset(dense - self.optimizer.offloaded.keys())

    def warn_of_waste(self) -> None:
        uses = [x for x in self.loss.dense_uses.values() if x.has_gradient]
        if uses:
            largest = max(uses, key=lambda x: x.table.size)
            which = f"{len(uses)} whole tables" if uses[1:] else "a whole table"
            warnings.warn(
                f"every step makes a pass over {which}, as dense optax does: "
                + diagnosis.explain(self.loss, largest),
                stacklevel=1,
            )
        for i in (self.whole & self.reads.whole.keys()) - {x.table.table for x in uses}:
            warnings.warn(
                f"loss_fn {self.reads.whole[i]}, so every step makes a pass over that table; do "
                "that part with trainer.evaluate or outside the trainer, and pass its result to "
                "step",
                stacklevel=1,
            )
        diagnosis.warn_of_stacks(self.loss)
