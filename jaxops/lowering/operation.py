"""Making a JAX primitive of a plain-JAX reference and a native kernel.

Which code should run is known only when a program is lowered: the same trace may go to one CPU, to
a mesh, to a GPU or into an export. So each row operation is a primitive, whose lowering rule picks
the native kernel where that can run, and else a form in plain JAX that suits the platform.
Derivatives and batching come from that too, so a new operation works under every transformation.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops import _compat
from jaxops._types import Aval, Eqn, Shaped
from jaxops.backends.cpu import library as native
from jaxops.sharding import mesh

FLOATS = frozenset(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
"""The dtypes that the native kernels compute with."""


def holds_floats(*avals: Shaped) -> bool:
    """Whether a native kernel can compute with all of these, and has anything to do."""
    return all(x.dtype in FLOATS and math.prod(x.shape) > 0 for x in avals)


def can_move(table: Aval) -> bool:
    """Whether a native kernel can copy rows of the table."""
    is_float8 = jnp.issubdtype(table.dtype, jnp.floating) and jnp.finfo(table.dtype).bits == 8
    return (table.dtype in FLOATS or table.dtype == jnp.int32 or is_float8) and math.prod(
        table.shape
    ) > 0


@dataclasses.dataclass
class Kernel:
    """An operation that is called with arrays and hashable keywords, and returns a list of arrays.

    Each function below takes the same arguments: the arrays or their types, then the keywords.
    """

    name: str
    reference: Callable[..., Sequence[jax.Array]]
    """Defines the operation. It is what runs, unless one of the other forms suits better."""
    result_types: Callable[..., Sequence[Aval]]
    """What the reference returns off a mesh, without the cost of tracing it."""
    accepts: Callable[..., bool] = lambda *_, **__: True
    """Whether the native kernel, if there is one, is right and worth calling for these types."""
    in_place: Callable[..., Mapping[int, int]] = lambda *_, **__: {}
    """For each argument that the native kernel overwrites, the result that it becomes."""
    settings: Callable[..., Sequence[int]] = lambda *_, **__: ()
    """The integers that the native kernel gets beside the arrays."""
    stacks: Callable[..., Mapping[int, int]] = lambda *_, **__: {}
    """For each argument that is a table, how many of its axes count rows, if that may be over 1.
    XLA would copy a table that was reshaped on its way to being overwritten."""
    on_cpu: Callable[..., Sequence[jax.Array]] | None = None
    """Equals the reference, but suits XLA's CPU compiler better. It needs no derivative."""
    off_cpu: Callable[..., Sequence[jax.Array]] | None = None
    """Equals the reference, but for the order of its sums, and suits a GPU or a TPU better."""
    num_spared: int = 0
    """How many leading arguments the native kernel, and the functions that describe it, do not get.
    They hold work that it does faster itself, and which XLA then deletes."""
    transposes: Mapping[int, Callable[..., jax.Array]] = dataclasses.field(default_factory=dict)
    """For arguments that the results are linear in, a cheaper transpose than the reference's. It
    takes the cotangents first."""
    prune: Callable[[Eqn, list[bool]], Eqn] | None = None
    """Given which of an equation's results are used, a cheaper equation that still has those."""
    version: int = 1
    """The number in the native kernel's name in csrc/handlers.cc."""

    def __post_init__(self) -> None:
        primitive = self.primitive = Primitive(f"jaxops_{self.name}")
        primitive.multiple_results = True
        primitive.def_impl(self._run_anywhere)
        primitive.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose
        batching.primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, mlir.lower_fun(self._run_off_cpu))
        mlir.register_lowering(primitive, self._lower_on_cpu, platform="cpu")
        if self.prune:
            _compat.register_pruning(primitive, self.prune)

    def __call__(self, *args: jax.Array, **params: object) -> list[jax.Array]:
        if any(map(mesh.is_sharded, args)):
            return self._run_anywhere(*args, **params)
        return self.primitive.bind(*args, **params)

    def _run_reference(self, *args: jax.Array, **params: object) -> list[jax.Array]:
        return list(self.reference(*map(jnp.asarray, args), **params))

    def _run_off_cpu(self, *args: jax.Array, **params: object) -> list[jax.Array]:
        return list((self.off_cpu or self.reference)(*map(jnp.asarray, args), **params))

    def _run_anywhere(self, *args: jax.Array, **params: object) -> list[jax.Array]:
        """In plain JAX, with the choice of form still left to the lowering."""
        if self.off_cpu is None:
            return self._run_reference(*args, **params)
        return jax.lax.platform_dependent(
            cpu=lambda: self._run_reference(*args, **params),
            default=lambda: self._run_off_cpu(*args, **params),
        )

    def _abstract_eval(self, *avals: Aval, **params: object) -> Sequence[Aval]:
        if all(aval.sharding.mesh.empty for aval in avals):
            return list(self.result_types(*avals, **params))
        return jax.make_jaxpr(functools.partial(self._run_reference, **params))(*avals).out_avals

    def _lower_on_cpu(self, ctx: mlir.LoweringRuleContext, *args: object, **params: object) -> Any:
        module = ctx.module_context
        if not _has_whole_arrays(module.axis_context):
            return mlir.lower_fun(self._run_reference)(ctx, *args, **params)
        target = f"jaxops_{self.name}_v{self.version}"
        # An exported program must run where jaxops is not installed.
        stays_here = not module.lowering_parameters.for_export and [*module.platforms] == ["cpu"]
        avals = ctx.avals_in[self.num_spared :]
        if not (stays_here and self.accepts(*avals, **params) and native.provides(target)):
            return mlir.lower_fun(self.on_cpu or self._run_reference)(ctx, *args, **params)
        ctx, args = ctx.replace(avals_in=avals), args[self.num_spared :]
        aliases = dict(self.in_place(*avals, **params))
        settings = np.array(self.settings(*avals, **params), np.int64)
        stacks = self.stacks(*avals, **params)
        row_axes = [stacks.get(i, 1) for i in range(len(args))] + [1] * len(ctx.avals_out)
        for arg, result in aliases.items():
            row_axes[len(args) + result] = row_axes[arg]
        lower = jax.ffi.ffi_lowering(target, operand_output_aliases=aliases)
        return lower(ctx, *args, settings=settings, row_axes=np.array(row_axes, np.int64))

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


def _has_whole_arrays(context: mlir.AxisContext) -> bool:
    """Whether no array is split over devices.

    XLA cannot see into a native call, so it would gather a split table on one device for it.
    """
    if isinstance(context, mlir.SPMDAxisContext):
        return set(context.manual_axes) == set(context.mesh.axis_names)
    return isinstance(context, mlir.ShardingContext) and context.num_devices == 1


def _is_zero(tangent: jax.Array) -> bool:
    return isinstance(tangent, ad.Zero) or jax.typeof(tangent).dtype == jax.dtypes.float0


def _mapped_positions(values: list[jax.Array]) -> list[int]:
    """Which of the values the innermost `vmap` maps over."""
    positions: list[int] = []
    probe = jax.custom_batching.custom_vmap(lambda values: values)

    @probe.def_vmap
    def _(size: int, is_mapped: list[list[bool]], values: list[jax.Array]) -> tuple[list, list]:
        positions[:] = np.flatnonzero(is_mapped[0]).tolist()
        return values, is_mapped[0]

    probe(list(map(jax.lax.stop_gradient, values)))
    return positions
