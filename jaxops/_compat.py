"""Everything that is private to JAX or optax, or that differs between their versions.

The rest of the package uses only public names that mean the same on every supported version. So
when a new JAX breaks jaxops, the mend belongs here or in the table of `jaxpr/primitives.py`.

JAX is moving some primitives to a new mechanism, hijax, behind flags such as `jax_remat3`. Every
such equation has one and the same primitive, and keeps its real identity in a parameter. The
functions here make it look like the classic equation that it replaces.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.core import primitives as p
from jax.extend.random import define_prng_impl
from jax.interpreters import mlir, partial_eval
from jaxlib import xla_client

from jaxops._types import Aval, Axes, Eqn, Jaxpr, Leaf, PyTree, Var

_CLASSIC_PRIMITIVES = {
    "CheckpointName": p.name_p,
    "CustomJVPTraced": p.custom_jvp_call_p,
    "CustomVJPTraced": p.custom_vjp_call_p,
    "RematTraced": p.remat_p,
}
OPAQUE: Leaf = object()
"""Tells `optax.tree_map_params` that a part of a state does not mirror the params."""


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[jax.Array]]:
    """A jaxpr and its constants. JAX 0.10 keeps them in a wrapper, and later versions do not."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def call_without_effects(jitted: Callable[[jax.Array], None], x: jax.Array) -> None:
    """Calls a jitted function, but declares that it has no effects, where JAX allows that."""
    config: Any = jax.config
    if config.jax_enable_checks or config.jax_disable_jit:
        return jitted(x)
    (call,) = jax.make_jaxpr(jitted)(x).eqns
    call.primitive.bind(x, **call.params | {"jaxpr": _without_effects(call.params["jaxpr"])})


@functools.lru_cache(maxsize=1024)
def _without_effects(closed: Jaxpr) -> Jaxpr:
    jaxpr = closed.jaxpr.replace(effects=frozenset())
    return jaxpr if closed.jaxpr is closed else closed.replace(jaxpr=jaxpr)


def has_side_effects(jaxpr: Jaxpr) -> bool:
    """Whether a second run of the jaxpr could be noticed. JAX exports none of these classes."""
    harmless = "ReadEffect", "InternalMutableArrayEffect", "NamedAxisEffect", "ErrorEffect"
    return any(type(effect).__name__ not in harmless for effect in jaxpr.effects)


def primitive_of(eqn: Eqn) -> Primitive:
    """The equation's primitive, or for a hijax equation, the classic one if there is one."""
    if not _is_hijax(eqn):
        return eqn.primitive
    return _CLASSIC_PRIMITIVES.get(type(eqn.params["_prim"]).__name__, eqn.primitive)


def name_of(eqn: Eqn) -> str:
    """The primitive's name, or for a hijax primitive with no classic form, that of its class."""
    primitive = primitive_of(eqn)
    is_new = _is_hijax(eqn) and primitive is eqn.primitive
    return type(eqn.params["_prim"]).__name__ if is_new else primitive.name


def params_of(eqn: Eqn) -> dict[str, Any]:
    return eqn.params["_prim"].params if _is_hijax(eqn) else eqn.params


def bodies(eqn: Eqn) -> list[Jaxpr]:
    """The jaxprs that the equation runs, with their constants."""
    params = params_of(eqn)
    for key in ("jaxpr", "call_jaxpr", "call"):
        if hasattr(params.get(key), "eqns"):
            return [params[key]]
    # A primitive on boxes, such as flax's `GetVariable`, can be expanded only while it is lowered.
    if _is_hijax(eqn) and not any(var.aval.is_high for var in (*eqn.invars, *eqn.outvars)):
        expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
        return [jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars))]
    groups = (x if isinstance(x, tuple | list) else [x] for x in params.values())
    return [x for group in groups for x in group if hasattr(x, "eqns")]


def with_bodies(eqn: Eqn, old: Sequence[Jaxpr], new: Sequence[Jaxpr]) -> Eqn | None:
    """The equation, with other jaxprs in place of these; None for hijax, which hides them."""
    by_id = dict(zip(map(id, old), new, strict=True))

    def renewed(x: Any) -> Any:
        return tuple(map(renewed, x)) if type(x) is tuple else by_id.get(id(x), x)

    params = {key: renewed(x) for key, x in eqn.params.items()}
    return None if _is_hijax(eqn) else eqn.replace(params=params)


def with_eqns(closed: Jaxpr, eqns: list[Eqn]) -> Jaxpr:
    jaxpr, _ = open_jaxpr(closed)
    new = jaxpr.replace(eqns=eqns)
    return new if jaxpr is closed else closed.replace(jaxpr=new)


def _is_hijax(eqn: Eqn) -> bool:
    return eqn.primitive.name == "call_hi_primitive"


def scan_split(eqn: Eqn) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried.

    JAX 0.12 has no parameters for these, but only scanned values gain an axis outside the body.
    """
    body, _ = open_jaxpr(eqn.params["jaxpr"])

    def unstacked(outer: Sequence[Var], inner: Sequence[Var]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    num_carry = unstacked(eqn.outvars, body.outvars)
    return unstacked(eqn.invars, body.invars) - num_carry, num_carry


def held_types(aval: Leaf) -> list[Aval] | None:
    """The types of the arrays inside a value of a hijax type; None for any other type."""
    return aval.lo_ty() if aval.is_high else None


def varying_axes(aval: Aval) -> Axes:
    """The `shard_map` axes along which a value of this type differs between devices."""
    return aval.manual_axis_type.varying


def trace_of(x: object) -> object:
    """The trace that a tracer belongs to; None for anything else."""
    return x._trace if isinstance(x, jax.core.Tracer) else None


def is_staged(x: object) -> bool:
    """Whether `x` is a variable of a jaxpr that is being traced, as under `jit` or in a loop."""
    return isinstance(x, partial_eval.DynamicJaxprTracer)


def is_in_loop(x: Any) -> bool:
    """Whether `x` is a variable of a loop's body that is being traced."""
    loops = "scan", "fori_loop", "while_body", "while_loop"
    return is_staged(x) and x._trace.frame.debug_info.traced_for in loops


def maker_of(x: Any) -> tuple[Eqn | None, Sequence[Leaf]]:
    """The equation that made a staged value, and its operands. An argument has no equation."""
    eqn = x.parent if is_staged(x) else None
    return eqn, eqn.in_tracers if eqn else ()


def result_number(x: Any) -> int:
    """Which of its equation's results a staged value is."""
    return next(i for i, var in enumerate(x.parent.outvars) if var is x.val)


def is_zeros(x: Leaf) -> bool:
    """Whether a staged value is known to be a broadcast of a literal 0, as from `zeros_like`."""
    eqn, operands = maker_of(x)
    if eqn is None or eqn.primitive is not p.broadcast_in_dim_p or not is_staged(operands[0]):
        return False
    return getattr(operands[0].val, "val", None) == 0


def key_type(name: str, tag: str, operation: Callable[..., Any]) -> Any:
    """A type of key that holds one word, and whose `tag` JAX quotes in its errors."""
    operations = dict.fromkeys(["seed", "split", "random_bits", "fold_in"], operation)
    return define_prng_impl(key_shape=(1,), name=name, tag=tag, **operations)


def on_numpy_conversion(key: jax.Array, handler: Callable[..., Any]) -> None:
    """Has `np.asarray` call `handler` for this concrete key array, and for no other."""
    key.__array__ = handler  # type: ignore[method-assign]  # NumPy looks on the instance first.


def is_placeholder(params: PyTree) -> bool:
    """Whether `optax.tree_map_params` is calling `init`, to find what mirrors the params."""
    return type(params).__name__ == "_ParamsPlaceholder"


def stand_in(
    record: type[tuple], *fields: PyTree, finish: Callable[[Any], Any] = lambda x: x
) -> Any:
    """A placeholder for a named tuple of this class, or of a subclass that holds settings.

    `optax.tree_map_params` builds its result in the structure of a placeholder state, which `init`
    must make without knowing the params, and so without the settings that come from them. JAX
    compares named tuples by their classes. The class of a stand-in passes that comparison, and then
    builds a record of the class that it was compared with, which `finish` may complete.
    """
    matched = [record]

    class Matching(type):
        def __ne__(cls, other: object) -> bool:
            if isinstance(other, type) and issubclass(other, record):
                matched.append(other)
                return False
            return other is not cls

    class StandIn(tuple, metaclass=Matching):
        _fields = record._fields  # type: ignore[attr-defined]

        def __new__(cls, *fields: PyTree) -> Any:
            if len(matched) == 1:
                return tuple.__new__(cls, fields)
            return finish(matched[-1](*fields))

    return StandIn(*fields)


def missing_keywords(error: Exception) -> set[str]:
    """The arguments whose absence raised the error. Python names them only in its message."""
    if isinstance(error, KeyError):  # As from `extra_args["value"]`.
        return {key for key in error.args if isinstance(key, str)}
    found = re.search(r"missing \d+ required [\w-]+ arguments?: (.*)", str(error))
    return set(re.findall(r"'(\w+)'", found[1])) if found else set()


def is_typing_error(error: Exception) -> bool:
    """Whether the error is JAX's refusal to give an operation's result a type.

    JAX exports neither of the classes for shardings, and they derive from plain `Exception`.
    """
    is_about_sharding = type(error).__name__ in ("ShardingTypeError", "DuplicateSpecError")
    return is_about_sharding or isinstance(error, TypeError | ValueError | NotImplementedError)


def has_whole_arrays(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether no array is split over devices, in the part of a program that is being lowered.

    XLA cannot see into a kernel, so it would gather a split table on one device for it.
    """
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return set(context.manual_axes) == set(context.mesh.axis_names)
    return isinstance(context, mlir.ShardingContext) and context.num_devices == 1


def stays_in_process(ctx: mlir.LoweringRuleContext, platform: str) -> bool:
    """Whether the program is lowered for this platform alone, and not for an export."""
    module = ctx.module_context
    return not module.lowering_parameters.for_export and [*module.platforms] == [platform]


def register_pruning(primitive: Primitive, prune: Callable[[Eqn, list[bool]], Eqn]) -> None:
    """Has JAX's dead-code pass call `prune`. Later versions give its rules one more argument."""

    def rule(*args: Any) -> tuple[list[bool], Any]:
        is_used, eqn = args[0], args[-1]
        new = prune(eqn, is_used) if any(is_used) else None
        kept = {id(x) for x in new.invars} if new else set()
        return [id(x) in kept for x in eqn.invars], new

    partial_eval.dce_rules[primitive] = rule


def register_with_xla(name: str, handler: object) -> None:
    """As `jax.ffi.register_ffi_target` for the CPU, but at once, with no queue.

    Raises:
        AttributeError: If jaxlib has moved the function.
    """
    xla_client._xla.register_custom_call_target(name, handler, platform="cpu", api_version=1)
