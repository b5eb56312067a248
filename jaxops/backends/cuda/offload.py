"""Running a function on tables in the host's memory, although it was written for the device.

XLA keeps an array on the host only through kernels, loops, branches and barriers. With any other
operation it refuses the program, or copies the whole table. So the function is traced as if its
tables were on the device, which makes it the very program of a run that offloads nothing. Then the
trace is evaluated, with an `Offloaded` for each such table. An equation that meets one is:

    a row operation            its CUDA kernel, or if there is none, its reference under these rules
    a call, loop or branch     rebuilt around its body
    a reshape                  noted in the `Offloaded`
    anything else              refused
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives as p
from jax.interpreters import partial_eval

from jaxops import _compat
from jaxops._tree import split_list
from jaxops._types import Eqn, Jaxpr, PyTree
from jaxops.backends.cuda import readiness
from jaxops.backends.cuda.offloaded import Offloaded, is_offloaded
from jaxops.backends.cuda.transfers import put_back
from jaxops.jaxpr import equations
from jaxops.jaxpr.closures import trace_open
from jaxops.jaxpr.graph import graph_of
from jaxops.lowering.operation import Bound, operation_of
from jaxops.sharding import memory

EMULATED = False
"""For tests: whether a CPU offloads tables as a GPU does."""
OLDEST_JAX = 0, 11, 2
"""An older XLA aborts on a kernel that has two results in the host's memory."""
_Values = list[Any]


def why_not_available() -> str | None:
    """None if `in_place` works on JAX's default back end, and else what it lacks."""
    if EMULATED:
        return None
    if jax.default_backend() != "gpu" or not (readiness.gpus() and readiness.is_ready()):
        return "an NVIDIA GPU on which jaxops's kernels run, as jaxops.has_kernels tells"
    if jax.__version_info__ < OLDEST_JAX:
        return f"JAX {'.'.join(map(str, OLDEST_JAX))} or later, and not {jax.__version__}"
    return None


def in_place(fun: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fun(*args)`, in which each array in the host's memory stays there.

    Raises:
        ValueError: If `fun` does anything to such an array but read and write its rows.
    """
    args = jax.tree.map(lambda x: Offloaded(x, x.shape) if memory.is_offloaded(x) else x, args)
    if not any(map(is_offloaded, _leaves(args))):
        return fun(*args)
    results = _run(fun, *args)
    return jax.tree.map(
        lambda x: put_back(x) if is_offloaded(x) else x, results, is_leaf=is_offloaded
    )


def _run(fun: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Dead code goes first, since the engine leaves reads that only XLA would delete."""
    leaves, treedef = jax.tree.flatten(args, is_offloaded)
    tables = {i: x for i, x in enumerate(leaves) if is_offloaded(x)}

    def on_device(own: dict[int, jax.Array]) -> PyTree:
        return fun(*jax.tree.unflatten(treedef, (own.get(i, x) for i, x in enumerate(leaves))))

    types = {i: jax.ShapeDtypeStruct(x.shape, x.dtype) for i, x in tables.items()}
    jaxpr, consts, result = trace_open(on_device, types)
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, True, instantiate=True)
    return result.unflatten(_evaluate(jaxpr, [*consts, *tables.values()]))


def _evaluate(jaxpr: Jaxpr, args: Sequence[Any]) -> _Values:
    return graph_of(jaxpr).evaluate(args, _apply)


def _apply(eqn: Eqn, args: _Values) -> _Values:
    table = next(filter(is_offloaded, args), None)
    if table is None:
        return equations.bind(eqn, args)
    rule = _row_operation if operation_of(eqn) else _RULES.get(_compat.primitive_of(eqn))
    if rule and (results := rule(eqn, args)) is not None:
        return results
    raise ValueError(
        f"{_compat.name_of(eqn)} at {equations.user_line([eqn])} needs all of an offloaded array, "
        f"{table.dtype}{list(table.host.shape)}, on the device. Only look rows of that table up, "
        "and give it an optimizer that works on its rows; or leave it out of offload"
    )


def _row_operation(eqn: Eqn, values: _Values) -> _Values:
    operation, keywords = operation_of(eqn), Bound.of(eqn).keywords
    assert operation is not None
    args = eqn.params["in_tree"].unflatten(values)
    if kernel := operation.kernel_for("cuda", *args, **keywords):
        return _leaves(kernel(*args, **keywords))
    return _leaves(_run(functools.partial(operation.reference, **keywords), *args))


def _call(eqn: Eqn, args: _Values) -> _Values:
    return _run(graph_of(_compat.bodies(eqn)[0]).evaluate, args)


def _remat(eqn: Eqn, args: _Values) -> _Values:
    """The barrier keeps XLA from sharing the body's work with the forward pass."""
    others = iter(lax.optimization_barrier([x for x in args if not is_offloaded(x)]))
    return _call(eqn, [x if is_offloaded(x) else next(others) for x in args])


def _cond(eqn: Eqn, args: _Values) -> _Values:
    """Of branches for platforms, the default is taken. That of a GPU may select whole tables."""
    branches = [functools.partial(_evaluate, x, args[1:]) for x in eqn.params["branches"]]
    if eqn.params.get("branches_platforms"):
        return branches[-1]()
    return lax.switch(args[0], branches)


def _while(eqn: Eqn, args: _Values) -> _Values:
    """JAX leaves the dead code in a loop's body."""
    sizes = eqn.params["cond_nconsts"], eqn.params["body_nconsts"], len(eqn.outvars)
    of_test, of_body, carry = split_list(args, sizes)
    return lax.while_loop(
        lambda x: _evaluate(eqn.params["cond_jaxpr"], [*of_test, *x])[0],
        lambda x: _run(graph_of(eqn.params["body_jaxpr"]).evaluate, [*of_body, *x]),
        carry,
    )


def _scan(eqn: Eqn, args: _Values) -> _Values | None:
    num_consts, num_carry = _compat.scan_split(eqn)
    consts, carry, xs = split_list(args, (num_consts, num_carry, len(args)))
    if any(map(is_offloaded, xs)):
        return None

    def step(carry: _Values, x: _Values) -> tuple[_Values, _Values]:
        results = _evaluate(eqn.params["jaxpr"], [*consts, *carry, *x])
        return results[:num_carry], results[num_carry:]

    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, carry, xs, **options)
    return [*carry, *ys]


def _reshape(eqn: Eqn, args: _Values) -> _Values | None:
    """Fetched rows must stay rows."""
    (table,), shape = args, eqn.outvars[0].aval.shape
    row = table.fetched.rows.shape[1:] if table.fetched else ()
    keeps_rows = shape[len(shape) - len(row) :] == row
    return [table.replace(shape=shape)] if keeps_rows and not eqn.params["dimensions"] else None


def _with_no_ids(eqn: Eqn, args: _Values) -> _Values | None:
    """A gather or a scatter in a reference, since no kernel takes an empty batch."""
    if math.prod(args[1].shape[:-1]) > 0:
        return None
    result = eqn.outvars[0].aval
    return [jnp.zeros(result.shape, result.dtype) if eqn.primitive is p.gather_p else args[0]]


_RULES: dict[Any, Callable[[Eqn, _Values], _Values | None]] = {
    **dict.fromkeys([p.jit_p, p.closed_call_p, p.custom_jvp_call_p, p.custom_vjp_call_p], _call),
    **dict.fromkeys([p.gather_p, p.scatter_p, p.scatter_add_p], _with_no_ids),
    p.remat_p: _remat,
    p.cond_p: _cond,
    p.while_p: _while,
    p.scan_p: _scan,
    p.reshape_p: _reshape,
    p.stop_gradient_p: lambda _, args: args,
}


def _leaves(tree: PyTree) -> _Values:
    return jax.tree.leaves(tree, is_offloaded)
