"""An operation with several implementations, of which the lowering picks one.

Which code should run is known only when a program is lowered: the same trace may go to one CPU, to
a mesh, to a GPU or into an export. So each row operation is a JAX primitive. It has a *reference*
in plain JAX, which defines its result, and a list of faster implementations:

    @operation("find", result_types=lambda held, ids: ids)
    def find(held, ids): ...

    find.add(Implementation(ACCELERATORS, by_binary_search))
    find.add(Implementation("cpu", call_kernel, accepts=is_int32, needs=Needs.THIS_PROCESS))

The lowering takes the implementation that was added last among those that fit, and else the
reference. Derivatives and batching come from plain JAX, so a new implementation needs no rules.
On a mesh, a rule from `on_mesh` calls the operation on each device, and the choice is made there.
Positional arguments and results are pytrees of arrays. Keywords are static, and must be hashable.
"""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops import _compat
from jaxops._types import Aval, Eqn, PyTree, TreeDef, Var
from jaxops.sharding import layout, mesh

ACCELERATORS = "accelerators"
"""Stands for every platform but the CPU."""
ALL_PLATFORMS = "all"

Function = Callable[..., PyTree]
"""Takes an operation's arguments, and gives its results."""
Thunk = Callable[[], PyTree]
"""Gives the results of one call of an operation."""
_P = ParamSpec("_P")
_R = TypeVar("_R")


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


class Bound(NamedTuple):
    """One call of an operation in a jaxpr, with variables in place of its arrays."""

    args: tuple[PyTree, ...]
    results: PyTree
    keywords: dict[str, Any]

    @staticmethod
    def of(eqn: Eqn) -> "Bound":
        keywords = {key: x for key, x in eqn.params.items() if key != "placement"}
        args = keywords.pop("in_tree").unflatten(eqn.invars)
        return Bound(args, keywords.pop("out_tree").unflatten(eqn.outvars), keywords)


class Idle(NamedTuple):
    """How to call an operation that overwrites arrays so that it leaves them as they are."""

    fills: Mapping[Var, int]
    """For some arguments, the number to fill each with."""
    kept: Mapping[Var, Var]
    """For some results, the argument that each then equals."""


_OPERATIONS: "dict[Primitive, Operation]" = {}


def operation_of(eqn: Eqn) -> "Operation | None":
    return _OPERATIONS.get(eqn.primitive)


def idle_form(eqn: Eqn) -> Idle | None:
    if not ((called := operation_of(eqn)) and called.idle):
        return None
    args, results, _ = Bound.of(eqn)
    return called.idle(results, *args)


def operation(
    name: str, result_types: Function, **options: Any
) -> "Callable[[Callable[_P, _R]], Operation[_P, _R]]":
    """Makes an `Operation` of its reference."""
    return lambda reference: Operation(name, reference, result_types, **options)


@dataclasses.dataclass(eq=False)
class Operation(Generic[_P, _R]):
    name: str
    reference: Callable[_P, _R]
    result_types: Function
    """Given the arguments with types for arrays, the reference's types off a mesh. Tracing the
    reference would give the same, more slowly."""
    transposes: Mapping[int, Function] = dataclasses.field(default_factory=dict)
    """For leaves of the arguments that the result is linear in, by their positions, a cheaper
    transpose than the reference's. It takes the cotangent first."""
    prune: Callable[[Bound, set[Var]], Bound] | None = None
    """Given the results that are used, a cheaper call that still has those."""
    idle: Callable[..., Idle] | None = None
    """Given the results and then the arguments, how `masking.py` can keep it from writing."""

    def __post_init__(self) -> None:
        self.implementations: list[Implementation] = []
        self._platforms: list[str] = []
        self._on_mesh: Callable[..., Thunk | None] = lambda *_, **__: None
        primitive = self.primitive = Primitive(f"jaxops_{self.name}")
        primitive.multiple_results = True
        self._on_leaves = functools.partial(on_leaves, self._run_anywhere)
        primitive.def_impl(self._on_leaves)
        primitive.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose
        batching.primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, functools.partial(self._lower, ACCELERATORS))
        self._lower_apart("cpu")
        if self.prune:
            _compat.register_pruning(primitive, self._pruned)
        _OPERATIONS[primitive] = self

    def add(self, implementation: Implementation) -> None:
        """Puts it ahead of those that the operation has."""
        self.implementations.insert(0, implementation)
        if implementation.platform not in (ACCELERATORS, ALL_PLATFORMS, *self._platforms):
            self._lower_apart(implementation.platform)

    def on_mesh(self, rule: Callable[..., Thunk | None]) -> Callable[..., Thunk | None]:
        """Sets how it runs on sharded arrays. The rule gives None to leave a call to plain JAX."""
        self._on_mesh = rule
        return rule

    def has_kernel(self, *types: PyTree, **keywords: object) -> bool:
        """Whether some platform has a kernel for these types."""
        kernels = (x for x in self.implementations if x.needs is Needs.THIS_PROCESS)
        return any(x.accepts(*types, **keywords) for x in kernels)

    def kernel_for(self, platform: str, /, *types: PyTree, **keywords: object) -> Function | None:
        kernels = (x for x in self.implementations if x.needs is Needs.THIS_PROCESS)
        own = (x for x in kernels if x.platform == platform)
        return next((x.run for x in own if x.accepts(*types, **keywords)), None)

    def __call__(self, *args: _P.args, **keywords: _P.kwargs) -> _R:
        leaves, in_tree = jax.tree.flatten(args)
        is_sharded = any(map(mesh.is_sharded, leaves))
        if not leaves or (is_sharded and not self._on_mesh(*args, **keywords)):
            return self._run_anywhere(*args, **keywords)
        out_tree = jax.tree.structure(self.result_types(*types_of(args), **keywords))
        params = {"in_tree": in_tree, "out_tree": out_tree, "placement": layout.current_placement()}
        return jax.tree.unflatten(out_tree, self.primitive.bind(*leaves, **params, **keywords))

    def _lower_apart(self, platform: str) -> None:
        """Gives the platform a lowering rule of its own, apart from that of `ACCELERATORS`."""
        self._platforms.append(platform)
        mlir.register_lowering(self.primitive, functools.partial(self._lower, platform), platform)

    def _choose(self, platform: str, met: Needs, /, *args: PyTree, **keywords: object) -> Function:
        fitting = (x for x in self.implementations if x.serves(platform) and x.needs <= met)
        types = types_of(args)
        return next((x.run for x in fitting if x.accepts(*types, **keywords)), self.reference)

    def _lower(
        self, platform: str, ctx: mlir.LoweringRuleContext, *leaves: object, **params: Any
    ) -> Any:
        met = Needs.WHOLE_ARRAYS if _compat.has_whole_arrays(ctx) else Needs.NOTHING
        if met and _compat.stays_in_process(ctx, platform):
            met = Needs.THIS_PROCESS

        def run(*args: PyTree, **keywords: object) -> PyTree:
            if not met and (on_each_device := self._on_mesh(*args, **keywords)):
                return list(map(mesh.retype, jax.tree.leaves(on_each_device()), ctx.avals_out))
            return self._choose(platform, met, *args, **keywords)(*args, **keywords)

        return mlir.lower_fun(functools.partial(on_leaves, run))(ctx, *leaves, **params)

    def _run_anywhere(self, *args: PyTree, **keywords: object) -> PyTree:
        """In plain JAX, with the choice of a platform's implementation left to the lowering."""
        args = jax.tree.map(jnp.asarray, args)
        default, *others = (
            self._choose(x, Needs.NOTHING, *args, **keywords)
            for x in (ACCELERATORS, *self._platforms)
        )
        branches = {
            platform: functools.partial(run, *args, **keywords)
            for platform, run in zip([*self._platforms, "default"], [*others, default], strict=True)
            if run is not default or platform == "default"
        }
        return lax.platform_dependent(**branches) if len(branches) > 1 else branches["default"]()

    def _abstract_eval(self, *avals: Aval, **params: Any) -> Sequence[Aval]:
        if all(aval.sharding.mesh.empty for aval in avals):
            return on_leaves(self.result_types, *avals, **params)
        reference = functools.partial(on_leaves, self.reference, **params)
        return jax.make_jaxpr(reference)(*avals).out_avals

    def _pruned(self, eqn: Eqn, is_used: list[bool]) -> Eqn:
        assert self.prune is not None
        new = self.prune(Bound.of(eqn), set(itertools.compress(eqn.outvars, is_used)))
        (invars, in_tree), (outvars, out_tree) = map(jax.tree.flatten, (new.args, new.results))
        params = eqn.params | new.keywords | {"in_tree": in_tree, "out_tree": out_tree}
        return eqn.replace(invars=invars, outvars=outvars, params=params)

    def _as_function_of(
        self, positions: Sequence[int], args: Sequence[jax.Array], params: Mapping[str, Any]
    ) -> Callable[..., list[jax.Array]]:
        def run(*values: jax.Array) -> list[jax.Array]:
            given = dict(zip(positions, values, strict=True))
            return self._on_leaves(*(given.get(i, x) for i, x in enumerate(args)), **params)

        return run

    def _jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[jax.Array], **params: Any
    ) -> tuple[list[jax.Array], Sequence[jax.Array | ad.Zero]]:
        moving = [i for i, tangent in enumerate(tangents) if not _is_zero(tangent)]
        if len(moving) == 1 and moving[0] in self.transposes:
            changed = [tangents[i] if i in moving else x for i, x in enumerate(primals)]
            return on_leaves(self, *primals, **params), on_leaves(self, *changed, **params)
        results, slopes = jax.jvp(
            self._as_function_of(moving, primals, params),
            [primals[i] for i in moving],
            [tangents[i] for i in moving],
        )
        zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results)
        return results, [z if _is_zero(x) else x for x, z in zip(slopes, zeros, strict=True)]

    def _transpose(
        self, cotangents: Sequence[jax.Array], *args: jax.Array, **params: Any
    ) -> list[jax.Array | None]:
        linear = [i for i, x in enumerate(args) if ad.is_undefined_primal(x)]
        cotangents = list(map(ad.instantiate_zeros, cotangents))
        if len(linear) == 1 and linear[0] in self.transposes:
            transpose = functools.partial(self.transposes[linear[0]], *cotangents)
            (cotangent,) = on_leaves(transpose, *args, **params)
            return [cotangent if i in linear else None for i in range(len(args))]
        zeros = [ad.zeros_like_aval(args[i].aval) for i in linear]
        _, pull_back = jax.vjp(self._as_function_of(linear, args, params), *zeros)
        found = dict(zip(linear, pull_back(cotangents), strict=True))
        return [found.get(i) for i in range(len(args))]

    def _batch(
        self, args: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
    ) -> tuple[list[jax.Array], list[int | None]]:
        # A result that no mapped argument reaches stays unmapped, or a table would be broadcast.
        def run(*args: jax.Array) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
            results = dict(enumerate(self._on_leaves(*args, **params)))
            return {i: results.pop(i) for i in _mapped_positions([*results.values()])}, results

        mapped, shared = jax.vmap(run, tuple(axes), (0, None))(*args)
        results = [x for _, x in sorted((mapped | shared).items())]
        return results, [0 if i in mapped else None for i in range(len(results))]


def on_leaves(
    function: Function,
    /,
    *leaves: Any,
    in_tree: TreeDef,
    out_tree: TreeDef,
    placement: layout.Placement | None,
    **keywords: object,
) -> list[Any]:
    """The function, as a primitive sees it: from an equation's operands and parameters."""
    with layout.placing(placement):
        return jax.tree.leaves(function(*in_tree.unflatten(leaves), **keywords))


def types_of(args: PyTree) -> PyTree:
    """Only the shape and the dtype of each array."""
    return jax.tree.map(lambda x: ShapedArray(x.shape, x.dtype), jax.tree.map(jax.typeof, args))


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
