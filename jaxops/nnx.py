"""Row-sparse gradients, `catch_up` and `reset_rows` for flax nnx. Importing this module needs flax.

nnx objects are mutable. They are split into pure state, and merged again inside the loss. Whatever
the loss changed comes back as `aux`, and is written into the caller's objects.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxops._tree import is_nnx_filter
from jaxops._types import Leaf, PyTree, RowAxesSpec, Scalar, Tables
from jaxops.autodiff import sparse_grad
from jaxops.autodiff.loss import replace
from jaxops.transforms import exact
from jaxops.transforms.reset_rows import reset_rows as _reset_rows

__all__ = ["catch_up", "reset_rows", "value_and_sparse_grad"]

_CONTEXT = "jaxops"


def value_and_sparse_grad(
    fun: Callable[..., Any],
    tables: Tables,
    *,
    has_aux: bool = False,
    row_axes: RowAxesSpec = 1,
    skip_zeros: bool = False,
    keep_sharded: bool = False,
) -> Callable[..., tuple[Any, nnx.State]]:
    """`nnx.value_and_grad`, with a `RowSparse` gradient for each table.

    Whatever `fun` changes in the nnx objects among its arguments, such as batch statistics and
    random streams, is changed in the caller's. The arguments and errors are those of
    `jaxops.value_and_sparse_grad`.

    `tables` picks from the model's `nnx.Param`s. It may also be an nnx filter, such as
    `nnx.PathContains("embedding")` or a subclass of `nnx.Param`; a module class, such as
    `nnx.Embed`, for all the params of those modules; or a list of these. A string is a key name,
    and not a tag.

    Returns:
        A function with the arguments of `fun`, the model first. It returns `(loss, grads)`, or
        `((loss, aux), grads)`, where `grads` is like `nnx.state(model, nnx.Param)`.

    Examples:
        >>> model = nnx.Embed(1000, 2, rngs=nnx.Rngs(0))
        >>> grad_fn = jaxops.nnx.value_and_sparse_grad(lambda m, ids: m(ids).sum(), "embedding")
        >>> loss, grads = grad_fn(model, jnp.array([7, 3]))
        >>> print(jax.tree.leaves(grads, jaxops.is_sparse)[0].indices)
        [7 3]
    """
    options: Any = {"row_axes": row_axes, "skip_zeros": skip_zeros, "keep_sharded": keep_sharded}
    differentiate: Any = functools.partial(
        sparse_grad.value_and_sparse_grad, has_aux=True, **options
    )
    differentiate(fun, tables, has_aux=has_aux)  # Checks the arguments before the first call.

    @functools.wraps(fun, updated=())
    @nnx.update_context(_CONTEXT)
    def value_and_grad(model: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, nnx.State]:
        leaves, treedef = jax.tree.flatten((args, kwargs), is_leaf=_is_stateful)
        at = [i for i, leaf in enumerate(leaves) if _is_stateful(leaf)]
        with nnx.split_context(_CONTEXT) as context:
            graph, params, rest = context.split(model, nnx.Param, ...)
            others = context.split([leaves[i] for i in at])

        def pure(params: nnx.State) -> tuple[Scalar, PyTree]:
            given = {id(x): i for i, x in enumerate(jax.tree.leaves((params, rest, others[1])))}
            with nnx.merge_context(_CONTEXT, True) as context:
                model, objects = context.merge(graph, params, rest), context.merge(*others)
            args, kwargs = jax.tree.unflatten(treedef, replace(leaves, at, objects))
            loss, aux = sparse_grad.check_result(fun(model, *args, **kwargs), has_aux)
            with nnx.split_context(_CONTEXT) as context:
                new_graph, state = context.split([model, objects, aux])
            # A table must not come back as a result, which the update would have to wait for.
            state = jax.tree.map(lambda x: _Unchanged(given[id(x)]) if id(x) in given else x, state)
            return loss, (new_graph, state)

        old = jax.tree.leaves((params, rest, others[1]))
        picked = _mask(tables, model, params) if is_nnx_filter(tables) else tables
        (loss, (new_graph, state)), grads = differentiate(pure, picked)(params)
        state = jax.tree.map(lambda x: old[x.position] if isinstance(x, _Unchanged) else x, state)
        with nnx.merge_context(_CONTEXT, False) as context:
            *_, aux = context.merge(new_graph, state)
        return ((loss, aux) if has_aux else loss), grads

    return value_and_grad


def catch_up(
    model: Any,
    optimizer: nnx.Optimizer,
    fun: Callable[..., Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """`jaxops.catch_up`, in place: it changes the model's tables and the optimizer's state.

    `fun(model, *args, **kwargs)` is given copies of the nnx objects, so whatever it changes is
    discarded, and the gradient that follows draws the same random numbers.

    Examples:
        >>> model = nnx.Embed(1000, 2, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> tx = jaxops.exact(optax.adamw(0.1, weight_decay=1.0), "embedding")
        >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> loss_fn = lambda model, ids: model(ids).sum()
        >>> for ids in jnp.array([[7], [8]]):
        ...     jaxops.nnx.catch_up(model, optimizer, loss_fn, ids)
        ...     _, grads = jaxops.nnx.value_and_sparse_grad(loss_fn, "embedding")(model, ids)
        ...     _ = optimizer.update(model, grads)
        >>> jaxops.nnx.catch_up(model, optimizer)
        >>> print(f"{model.embedding[500, 0]:.2f}")
        0.81
    """

    def pure(params: nnx.State, /, *args: Any, **kwargs: Any) -> Any:
        assert fun is not None
        leaves, treedef = jax.tree.flatten((args, kwargs), is_leaf=_is_stateful)
        at = [i for i, leaf in enumerate(leaves) if _is_stateful(leaf)]
        copy, objects = nnx.clone((model, [leaves[i] for i in at]))
        nnx.update(copy, params)
        args, kwargs = jax.tree.unflatten(treedef, replace(leaves, at, objects))
        return fun(copy, *args, **kwargs)

    reader = pure if callable(fun) else fun
    _change(model, optimizer, lambda *held: exact.catch_up(*held, reader, *args, **kwargs))


def reset_rows(
    model: Any,
    optimizer: nnx.Optimizer,
    tables: Tables,
    ids: Leaf,
    values: PyTree,
    *,
    row_axes: RowAxesSpec = 1,
) -> None:
    """`jaxops.reset_rows`, in place: it changes the model's tables and the optimizer's state.

    `tables` is as in `jaxops.nnx.value_and_sparse_grad`.

    Examples:
        >>> model = nnx.Embed(4, 1, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, jaxops.lazy(optax.adam(0.1)), wrt=nnx.Param)
        >>> jaxops.nnx.reset_rows(model, optimizer, nnx.Embed, [2], 7.0)
        >>> print(model.embedding[:, 0])
        [1. 1. 7. 1.]
    """

    def reset(params: nnx.State, opt_state: PyTree) -> tuple[nnx.State, PyTree]:
        picked = tables
        if is_nnx_filter(tables):
            picked = _mask(tables, model, nnx.state(model, optimizer.wrt))
        return _reset_rows(optimizer.tx, params, opt_state, picked, ids, values, row_axes=row_axes)

    _change(model, optimizer, reset)


def _change(model: Any, optimizer: nnx.Optimizer, change: Callable[..., PyTree]) -> None:
    """Applies `change(params, opt_state)` to the stored values, as the optimizer sees them."""
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(f"optimizer must be an nnx.Optimizer, but is a {type(optimizer).__name__}")

    def write(variable: nnx.Variable, before: Leaf, after: Leaf) -> None:
        if after is not before:
            variable.set_raw_value(after)

    held = nnx.state(model, optimizer.wrt), optimizer.opt_state
    old = jax.tree.map(lambda x: x.get_raw_value(), held, is_leaf=_is_variable)
    jax.tree.map(write, held, old, change(*old), is_leaf=_is_variable)


def _is_variable(x: Leaf) -> bool:
    return isinstance(x, nnx.Variable)


class _Unchanged:
    def __init__(self, position: int):
        self.position = position


def _is_stateful(x: Leaf) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _mask(tables: Tables, model: Any, params: nnx.State) -> nnx.State:
    """For each of the model's params, whether the filter picks it."""
    nodes = dict(nnx.iter_graph(model))

    def predicate(spec: Tables) -> Callable[..., bool]:
        if isinstance(spec, str):
            return lambda path, _: spec in map(str, path)
        if isinstance(spec, list | tuple):
            return nnx.Any(*map(predicate, spec))
        if isinstance(spec, type) and issubclass(spec, nnx.Module):
            # Match by identity, since a shared variable has the path of only one of its modules.
            modules = (x for x in nodes.values() if isinstance(x, spec))
            owned = {id(x) for module in modules for _, x in nnx.iter_graph(module)}
            return lambda _, variable: id(variable) in owned
        return nnx.filterlib.to_predicate(spec)

    picks = predicate(tables)
    return nnx.map_state(lambda path, x: bool(picks(path, nodes.get(path, x))), params)
