"""What every optimizer that treats each leaf, and each row, on its own has in common.

Such an optimizer is a `RowRule`: a function from some rows of a gradient, and the same rows of its
slots, to an update and new slots. A dense gradient goes through the rule whole, and a `RowSparse`
goes through the engine. `rowwise_adagrad.py` is the shortest example.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax

from jaxops import _checks
from jaxops._tree import FlatTree, is_absent
from jaxops._types import Leaf, Params, Rows, ScalarOrSchedule
from jaxops.engine.rule import ByRow, Change, Job
from jaxops.engine.update import update_tables
from jaxops.ops.hyperparameters import Hyperparameters
from jaxops.sparse.gradients import Gradient
from jaxops.sparse.hints.jobs import job_for, update_from
from jaxops.sparse.hints.packing import jit_keeping_hints
from jaxops.sparse.row_sparse import RowSparse, is_sparse

LeafArrays = dict[str, jax.Array]
"""One leaf's slots by name, and perhaps its param."""
PARAM = "param"
"""The key of the param among a leaf's arrays, for a rule that reads it. The others are slots."""


class Settings(NamedTuple):
    """What a rule is given besides the rows."""

    hyper: Hyperparameters
    """Its "lr" is the learning rate of this step."""
    num_steps: jax.Array
    """The number of steps before this one."""
    dtype: np.dtype
    """The dtype of the gradient and the update. Sparse rows reach the rule in float32 or wider."""


RowRule = Callable[[Settings, Rows, LeafArrays], Change]


def is_zero(setting: object) -> bool:
    """Whether a setting is a Python 0, which switches its term off. An array may change later."""
    return isinstance(setting, int | float) and setting == 0


def fixed_rate(learning_rate: ScalarOrSchedule) -> Leaf:
    """The learning rate, or for a schedule, a number that `update_leaves` will replace."""
    return 0 if callable(learning_rate) else learning_rate


def check_params(params: Params) -> FlatTree:
    """The params, each of which must be a floating or complex array, or the type of one."""
    flat = FlatTree("params", params)
    flat.leaves = list(map(_checks.param_like, (f"params{x}" for x in flat.paths), flat.leaves))
    return flat


def update_leaves(
    rule: RowRule,
    hyper: Hyperparameters,
    learning_rate: ScalarOrSchedule,
    count: jax.Array,
    grads: Sequence[Gradient | None],
    arrays: Sequence[LeafArrays],
    params: Params,
) -> tuple[jax.Array, list[Gradient | None], list[LeafArrays]]:
    """The new count, and each leaf's update and new slots. A leaf with no gradient is unchanged.

    `rule` must be a module's own function, since each new one is compiled anew. `params` are as the
    user gave them, and serve only as each job's target.
    """
    # Called outside the jit, a schedule is neither traced once for good nor kept alive by a cache.
    rate = learning_rate(count) if callable(learning_rate) else None
    return _update_leaves(
        hyper, rate, count, grads, arrays, _targets(grads, arrays, params), rule=rule
    )


def _targets(
    grads: Sequence[Gradient | None], arrays: Sequence[LeafArrays], params: Params
) -> list[Leaf]:
    """Each table's param, as its job's target. It is None if the job's arrays hold the param."""
    leaves = jax.tree.leaves(params)
    if len(leaves) != len(grads):
        return [None] * len(grads)
    return [
        x if is_sparse(grad) and PARAM not in own and _checks.is_traced(x) else None
        for grad, own, x in zip(grads, arrays, leaves, strict=True)
    ]


@functools.partial(jit_keeping_hints, jit=functools.partial(jax.jit, static_argnames="rule"))
def _update_leaves(
    hyper: Hyperparameters,
    rate: Leaf,
    count: jax.Array,
    grads: Sequence[Gradient | None],
    arrays: Sequence[LeafArrays],
    targets: Sequence[Leaf],
    *,
    rule: RowRule,
) -> tuple[jax.Array, list[Gradient | None], list[LeafArrays]]:
    if rate is not None:
        hyper = hyper.adding("lr", rate, name="learning_rate(count)")

    def rule_for(grad: Gradient) -> ByRow:
        return functools.partial(rule, Settings(hyper, count, grad.dtype))

    def job(grad: RowSparse, old: LeafArrays, target: Leaf) -> Job:
        # The arrays agree in their row axes, whereas the gradient may not know its row count.
        id_shape = next(iter(old.values())).shape[: grad.row_axes]
        return job_for(grad, id_shape, old, old.get(PARAM, target))

    tables = {i: grad for i, grad in enumerate(grads) if is_sparse(grad)}
    jobs = [job(grad, arrays[i], targets[i]) for i, grad in tables.items()]
    done = zip(update_tables(list(map(rule_for, tables.values())), jobs), jobs, strict=True)

    def result(grad: Gradient | None, old: LeafArrays) -> tuple[Gradient | None, LeafArrays]:
        if grad is None or is_absent(grad):
            return grad, old
        if not isinstance(grad, RowSparse):
            change = rule_for(grad)(grad, old)
            return change.update, change.rows
        updated, own = next(done)
        return update_from(updated, own, grad, grad.dtype), updated.tables

    results = list(map(result, grads, arrays))
    # Returning the param from a jit would copy it.
    slots = [{key: x for key, x in new.items() if key != PARAM} for _, new in results]
    return optax.safe_increment(count), [step for step, _ in results], slots
