"""Refusing params, runs and losses with which a `Trainer` would go wrong."""

import sys
from typing import Any

import jax

from jaxops import _boxes, _checks
from jaxops._tree import FlatTree, is_nnx_filter
from jaxops._types import Leaf, Params, PyTree, Tables
from jaxops.autodiff.loss import refuse_reference
from jaxops.training.donation import is_consumed, is_deleted
from jaxops.training.run import Run
from jaxops.transforms.exact import catching_up

_THROUGH_AUX = "pass it to step as an argument, and return its new value with has_aux"


def check_tables(name: str, tables: Tables) -> Tables:
    if is_nnx_filter(tables):
        raise TypeError(
            f"{name} is {tables!r}, but a Trainer takes no nnx filter or module class; pass a key "
            'name, such as "embedding" for nnx.Embed'
        )
    return tables


def check_params(params: Params) -> Params:
    """The params as arrays, if they hold only what is trained."""
    nodes = FlatTree("params", params, lambda x: isinstance(x, Run) or _is_nnx(x, "Variable"))
    for path, keys, node in zip(nodes.paths, nodes.keys, nodes.leaves, strict=True):
        if isinstance(node, Run):
            raise TypeError(
                f"params{path} is a run; pass trainer.params(run) instead, with "
                "vocabularies=trainer.vocabularies(run)"
            )
        is_statistic = keys[:1] == (jax.tree_util.DictKey("batch_stats"),)
        if is_statistic or (_is_nnx(node, "Variable") and not _is_nnx(node, "Param")):
            raise ValueError(
                f"params{path} is not trained, but the optimizer would change it, as by weight "
                "decay. Keep only the nnx.Param variables, or linen's 'params', in the params. For "
                f"the rest, {_THROUGH_AUX}"
            )
    flat = FlatTree("params", params)
    return flat.unflatten(map(_as_array, (f"params{x}" for x in flat.paths), flat.leaves))


def _as_array(name: str, leaf: Leaf) -> jax.Array:
    refuse_reference(name, leaf)
    if callable(leaf) and not _boxes.contents(leaf):
        raise TypeError(
            f"{name} is a function, but params must hold only arrays; split an equinox model with "
            "eqx.partition(model, eqx.is_inexact_array), and combine it again inside the loss"
        )
    return _checks.as_array(name, leaf)


def check_is_run(run: Run) -> None:
    if not isinstance(run, Run):
        raise TypeError(
            f"run must be a run, but is a {type(run).__name__}. Start one from params with run = "
            "trainer.init(params), which for trained tables of raw ids also needs vocabularies=; "
            "go on with run, loss = trainer.step(run, batch); and restore a checkpoint into the "
            "structure of trainer.init(params)"
        )


def check_run(run: Run) -> None:
    check_is_run(run)
    # For a run that a trainer made, one array is enough to look at, which keeps a step quick.
    notes = run._notes
    if notes.successors or (is_deleted(run.count) if notes.checked_by else is_consumed(run)):
        raise ValueError(
            "this run was donated to an earlier call, such as a step, which reused its memory. "
            "Go on with the run that the call returned: run, loss = trainer.step(run, batch). If "
            "an interrupt or an error kept that from you, call run = trainer.recover(run). To keep "
            "an earlier run, copy it first, with jax.tree.map(jnp.copy, run)"
        )
    if getattr(run.count, "ndim", 0):
        raise ValueError(
            f"run is a stack of runs, of shape {run.count.shape}; map over it with jax.vmap"
        )


def check_fit(run: Run) -> None:
    remedy = "take the first step under the new rates outside any jit of your own"
    catching_up.check_fit(run.fit_error, remedy, "run")


def check_changes(before: PyTree, after: PyTree, result: PyTree) -> None:
    """Refuses a loss that changes an nnx variable in its `(args, kwargs)`, and drops the change."""
    kept = set(map(id, jax.tree.leaves((before, result))))
    for name, tree in zip(("args", "kwargs"), after, strict=True):
        nodes = FlatTree(name, tree, lambda x: _is_nnx(x, "Variable"))
        for path, node in zip(nodes.paths, nodes.leaves, strict=True):
            if _is_nnx(node, "Variable") and not kept.issuperset(map(id, jax.tree.leaves(node))):
                raise ValueError(
                    f"loss_fn changes the nnx variable {name}{path}, but that is a copy, so the "
                    "next step would see the old value; return the variable with has_aux, and "
                    "pass what comes back to the next step"
                )


def _is_nnx(x: Any, kind: str) -> bool:
    """Whether `x` is of this class of flax nnx. If it is, flax has been imported already."""
    return isinstance(x, getattr(sys.modules.get("flax.nnx"), kind, ()))
