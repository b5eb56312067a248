"""An operation with several implementations, of which the lowering picks one.

Which code should run is known only when a program is lowered: the same trace may go to one CPU, to
a mesh, to a GPU or into an export. So each row operation is a JAX primitive. It has a *reference*
in plain JAX, which defines its result, and a list of faster implementations:

    FIND = Operation("find", reference=by_hashing, result_types=...)
    FIND.add(Implementation(ACCELERATORS, by_binary_search))
    FIND.add(Implementation("cpu", call_kernel, accepts=is_int32, needs=Needs.THIS_PROCESS))

The lowering takes the implementation that was added last among those that fit, and else the
reference. Derivatives and batching come from plain JAX, so a new implementation needs no rules.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops import _compat
from jaxops._types import Aval, Eqn
from jaxops.sharding import mesh

ACCELERATORS = "accelerators"
"""Stands for every platform but the CPU."""
ALL_PLATFORMS = "all"

Function = Callable[..., Sequence[jax.Array]]
"""Takes an operation's arrays and then its keywords, and gives its results."""


class Needs(enum.IntEnum):
    """What an implementation needs of the program around it. Each includes the one before."""

    NOTHING = 0
    """It is plain JAX, which may be differentiated, mapped, partitioned and exported."""
    WHOLE_ARRAYS = 1
    """No array may be split over devices. It is never differentiated or mapped."""
    THIS_PROCESS = 2
    """It calls a kernel, which an exported program could not find."""


class Implementation(NamedTuple):
    platform: str
    """JAX's name for it, such as "cpu" or "cuda", or else `ACCELERATORS` or `ALL_PLATFORMS`."""
    run: Function
    """It is traced, and gives the reference's results, but for the order of its sums."""
    accepts: Callable[..., bool] = lambda *_, **__: True
    """Given the arrays' types and the keywords, whether `run` is right and worth calling."""
    needs: Needs = Needs.NOTHING

    def serves(self, platform: str) -> bool:
        is_in_group = self.platform == ACCELERATORS and platform != "cpu"
        return is_in_group or self.platform in (platform, ALL_PLATFORMS)


class Idle(NamedTuple):
    """How to call an operation that overwrites arrays so that it leaves them as they are."""

    fills: Mapping[int, int]
    """For some arguments, by position, the number to fill each with."""
    kept: Mapping[int, int]
    """For some results, the argument that each then equals."""


_IDLE_FORMS: dict[Primitive, Callable[..., Idle]] = {}


def idle_form(eqn: Eqn) -> Idle | None:
    return form(**eqn.params) if (form := _IDLE_FORMS.get(eqn.primitive)) else None


@dataclasses.dataclass
class Operation:
    """It is called with arrays and hashable keywords, and returns a list of arrays."""

    name: str
    reference: Function
    result_types: Callable[..., Sequence[Aval]]
    """Given the arrays' types and the keywords, the reference's types off a mesh. Tracing the
    reference would give the same, more slowly."""
    transposes: Mapping[int, Callable[..., jax.Array]] = dataclasses.field(default_factory=dict)
    """For arguments that the results are linear in, a cheaper transpose than the reference's. It
    takes the cotangents first."""
    prune: Callable[[Eqn, list[bool]], Eqn] | None = None
    """Given which of an equation's results are used, a cheaper equation that still has those."""
    idle: Callable[..., Idle] | None = None
    """Given the keywords, how `masking.py` can keep it from writing."""

    def __post_init__(self) -> None:
        self.implementations: list[Implementation] = []
        self._platforms: list[str] = []
        primitive = self.primitive = Primitive(f"jaxops_{self.name}")
        primitive.multiple_results = True
        primitive.def_impl(self._run_anywhere)
        primitive.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose
        batching.primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, functools.partial(self._lower, ACCELERATORS))
        self._lower_apart("cpu")
        if self.prune:
            _compat.register_pruning(primitive, self.prune)
        if self.idle:
            _IDLE_FORMS[primitive] = self.idle

    def add(self, implementation: Implementation) -> None:
        """Puts it ahead of those that the operation has."""
        self.implementations.insert(0, implementation)
        if implementation.platform not in (ACCELERATORS, ALL_PLATFORMS, *self._platforms):
            self._lower_apart(implementation.platform)

    def has_kernel(self, *avals: Aval, **params: object) -> bool:
        """Whether some platform has a kernel for these types."""
        kernels = (x for x in self.implementations if x.needs is Needs.THIS_PROCESS)
        return any(x.accepts(*avals, **params) for x in kernels)

    def __call__(self, *args: jax.Array, **params: object) -> list[jax.Array]:
        if any(map(mesh.is_sharded, args)):
            return self._run_anywhere(*args, **params)
        return self.primitive.bind(*args, **params)

    def _lower_apart(self, platform: str) -> None:
        """Gives the platform a lowering rule of its own, apart from that of `ACCELERATORS`."""
        self._platforms.append(platform)
        mlir.register_lowering(self.primitive, functools.partial(self._lower, platform), platform)

    def _choose(
        self, platform: str, met: Needs, avals: Sequence[Any], params: Mapping[str, object]
    ) -> Function:
        fitting = (x for x in self.implementations if x.serves(platform) and x.needs <= met)
        return next((x.run for x in fitting if x.accepts(*avals, **params)), self.reference)

    def _lower(
        self, platform: str, ctx: mlir.LoweringRuleContext, *args: object, **params: object
    ) -> Any:
        chosen = self._choose(
            platform, _needs_met(ctx.module_context, platform), ctx.avals_in, params
        )
        return mlir.lower_fun(functools.partial(_run, chosen))(ctx, *args, **params)

    def _run_anywhere(self, *args: jax.Array, **params: object) -> list[jax.Array]:
        """In plain JAX, with the choice of a platform's implementation left to the lowering."""
        avals = list(map(jax.typeof, args))
        default, *others = (
            self._choose(x, Needs.NOTHING, avals, params) for x in (ACCELERATORS, *self._platforms)
        )
        branches = {
            platform: functools.partial(_run, run, *args, **params)
            for platform, run in zip([*self._platforms, "default"], [*others, default], strict=True)
            if run is not default or platform == "default"
        }
        return lax.platform_dependent(**branches) if len(branches) > 1 else branches["default"]()

    def _abstract_eval(self, *avals: Aval, **params: object) -> Sequence[Aval]:
        if all(aval.sharding.mesh.empty for aval in avals):
            return list(self.result_types(*avals, **params))
        return jax.make_jaxpr(functools.partial(_run, self.reference, **params))(*avals).out_avals

    def _as_function_of(
        self, positions: Sequence[int], args: Sequence[jax.Array], params: Mapping[str, object]
    ) -> Callable[..., list[jax.Array]]:
        def run(*values: jax.Array) -> list[jax.Array]:
            given = dict(zip(positions, values, strict=True))
            return self._run_anywhere(*(given.get(i, x) for i, x in enumerate(args)), **params)

        return run

    def _jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[jax.Array], **params: object
    ) -> tuple[list[jax.Array], Sequence[jax.Array | ad.Zero]]:
        moving = [i for i, tangent in enumerate(tangents) if not _is_zero(tangent)]
        if len(moving) == 1 and moving[0] in self.transposes:
            changed = [tangents[i] if i in moving else x for i, x in enumerate(primals)]
            return self(*primals, **params), self(*changed, **params)
        results, slopes = jax.jvp(
            self._as_function_of(moving, primals, params),
            [primals[i] for i in moving],
            [tangents[i] for i in moving],
        )
        zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results)
        return results, [z if _is_zero(x) else x for x, z in zip(slopes, zeros, strict=True)]

    def _transpose(
        self, cotangents: Sequence[jax.Array], *args: jax.Array, **params: object
    ) -> list[jax.Array | None]:
        linear = [i for i, x in enumerate(args) if ad.is_undefined_primal(x)]
        if len(linear) == 1 and linear[0] in self.transposes:
            cotangent = self.transposes[linear[0]](cotangents, *args, **params)
            return [cotangent if i in linear else None for i in range(len(args))]
        zeros = [ad.zeros_like_aval(args[i].aval) for i in linear]
        _, pull_back = jax.vjp(self._as_function_of(linear, args, params), *zeros)
        found = dict(
            zip(linear, pull_back(list(map(ad.instantiate_zeros, cotangents))), strict=True)
        )
        return [found.get(i) for i in range(len(args))]

    def _batch(
        self, args: Sequence[jax.Array], axes: Sequence[int | None], **params: object
    ) -> tuple[list[jax.Array], list[int | None]]:
        # A result that no mapped argument reaches stays unmapped, or a table would be broadcast.
        def run(*args: jax.Array) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
            results = dict(enumerate(self._run_anywhere(*args, **params)))
            return {i: results.pop(i) for i in _mapped_positions([*results.values()])}, results

        mapped, shared = jax.vmap(run, tuple(axes), (0, None))(*args)
        results = [x for _, x in sorted((mapped | shared).items())]
        return results, [0 if i in mapped else None for i in range(len(results))]


def _run(function: Function, /, *args: jax.Array, **params: object) -> list[jax.Array]:
    return list(function(*map(jnp.asarray, args), **params))


def _needs_met(module: mlir.ModuleContext, platform: str) -> Needs:
    if not _has_whole_arrays(module.axis_context):
        return Needs.NOTHING
    stays_here = not module.lowering_parameters.for_export and [*module.platforms] == [platform]
    return Needs.THIS_PROCESS if stays_here else Needs.WHOLE_ARRAYS


def _has_whole_arrays(context: mlir.AxisContext) -> bool:
    """Whether no array is split over devices.

    XLA cannot see into a kernel, so it would gather a split table on one device for it.
    """
    if isinstance(context, mlir.SPMDAxisContext):
        return set(context.manual_axes) == set(context.mesh.axis_names)
    return isinstance(context, mlir.ShardingContext) and context.num_devices == 1


def _is_zero(tangent: jax.Array) -> bool:
    return isinstance(tangent, ad.Zero) or jax.typeof(tangent).dtype == jax.dtypes.float0


def _mapped_positions(values: list[jax.Array]) -> list[int]:
    """Which of the values the innermost `vmap` maps over."""
    positions: list[int] = []
    spy = jax.custom_batching.custom_vmap(lambda values: values)

    @spy.def_vmap
    def _(size: int, is_mapped: list[list[bool]], values: list[jax.Array]) -> tuple[list, list]:
        positions[:] = np.flatnonzero(is_mapped[0]).tolist()
        return values, is_mapped[0]

    spy(list(map(jax.lax.stop_gradient, values)))
    return positions
