"""The table of what each known primitive does, and of which parameters it is known to have.

An analysis asks the table for a trait, such as "elementwise", and keeps no list of its own. The
table lists what is safe, and an analysis assumes the worst of a primitive that is not in it.

A rule that computes an operation in a way of its own is right only for the parameters that it was
written for. JAX adds new ones from time to time, such as `accuracy` and `out_dtype`, with None for
the old behaviour. So a rule first asks `is_understood`, and leaves anything else to JAX.
"""

import enum
import functools

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.core import primitives as p

from jaxops import _compat
from jaxops._types import Aval, Eqn
from jaxops.jaxpr.graph import graph_of
from jaxops.jaxpr.variables import has_tangent, holds_array


class Trait(enum.Flag):
    ELEMENTWISE = enum.auto()
    """Each value of its results comes from the values at the same index in its operands."""
    MOVES_AXES = enum.auto()
    """Adds, drops or reorders axes, and leaves the order along each as it was."""
    RESHAPES = enum.auto()
    """Gives its operand's values, perhaps repeated, in another shape."""
    ALONG_AXES = enum.auto()
    """Works along the axes that its parameters name, and keeps the others apart."""
    WINDOW = enum.auto()
    """Cuts, repeats or overwrites a block. An axis on which all sizes agree is left alone."""
    MATRICES = enum.auto()
    """Works on the last two axes, and keeps the others apart."""
    RANDOM = enum.auto()
    """Gives each position its own random bits."""
    MIXES = enum.auto()
    """May combine any positions of its operands."""
    CALL = enum.auto()
    """Runs its one jaxpr, and has that jaxpr's derivative."""
    CUSTOM_CALL = enum.auto()
    """Runs its one jaxpr, but has rules of its own for transformations."""
    WRAPS_BODY = enum.auto()
    """Only runs its inner jaxprs, so it keeps rows apart if they do."""
    KEEPS_VALUES = enum.auto()
    """Leaves each value of its first operand in place. Its derivative is the identity or zero."""
    PLACES = enum.auto()
    """Only says how its operand is to be split over devices."""
    FLAT = enum.auto()
    """Its derivative is zero, at least for some dtypes and versions of JAX."""
    KEEPS_ZERO = enum.auto()
    """Gives zeros if all its operands are zeros."""
    PICKS = enum.auto()
    """Each value of its result is one of the values of its first operand."""
    REARRANGES = enum.auto()
    """Each value of its results is a value of an operand, other than one that only chooses it."""
    APERIODIC = enum.auto()
    """Never turns a growing count into a periodic value, as `rem` and `sin` do."""


_NAMES = {
    Trait.ELEMENTWISE: """
        abs acos acosh acospi add add_jaxvals and asin asinh asinpi atan atan2 atan2pi atanh atanpi
        bessel_i0e bessel_i1e cbrt clamp clz complex conj cos cosh cospi digamma div eq eq_to erf
        erf_inv erfc exp exp2 exp2m1 expm1 fma fmuladd ge gt igamma igamma_grad_a igammac imag
        integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul
        mulhi ne neg nextafter not one_minus_square optimization_barrier or polygamma polynomial
        population_count pow random_clone random_fold_in random_gamma random_seed random_unwrap
        random_wrap real reduce_precision regularized_incomplete_beta rem rsqrt select_n shift_left
        shift_right_arithmetic shift_right_logical sin sinh sinpi sqrt square sub tan tanh tanpi
        threefry2x32 xor zeta jaxops_sum jaxops_update_whole
    """,
    Trait.ELEMENTWISE | Trait.FLAT: "bitcast_convert_type ceil floor round sign",
    Trait.ELEMENTWISE | Trait.KEEPS_VALUES | Trait.FLAT: "stop_gradient",
    Trait.ELEMENTWISE | Trait.KEEPS_VALUES: """
        convert_element_type copy device_put name pvary reshard sharding_constraint
        jaxops_wide_tangent GetVariable NewVariable
    """,
    Trait.PLACES: "reshard sharding_constraint",
    Trait.MOVES_AXES: "broadcast_in_dim empty empty2 squeeze stack transpose",
    Trait.RESHAPES: "broadcast_in_dim reshape squeeze",
    Trait.ALONG_AXES: """
        approx_top_k argmax argmin concatenate cumlogsumexp cummax cummin cumprod cumsum fft iota
        reduce rev sort split top_k unstack
    """,
    Trait.WINDOW: "dynamic_slice dynamic_update_slice pad slice tile",
    Trait.MATRICES: """
        cholesky eig eigh geqrf hessenberg householder_product lu qr schur svd triangular_solve
        tridiagonal tridiagonal_solve
    """,
    Trait.RANDOM: "random_bits random_split rng_bit_generator rng_uniform",
    Trait.MIXES: """
        conv_general_dilated gather reduce_window reduce_window_max reduce_window_min
        reduce_window_sum scatter scatter_add scatter_max scatter_min scatter_mul scatter-sub
        select_and_gather_add select_and_scatter select_and_scatter_add jaxops_add jaxops_drain
        jaxops_find jaxops_group jaxops_insert jaxops_merge jaxops_read jaxops_update_rows
        jaxops_write jaxops_pool jaxops_dots jaxops_round jaxops_scatter_add jaxops_merge_all
        jaxops_update_and_apply jaxops_fill jaxops_look_up jaxops_admit
        jaxops_stale jaxops_draw jaxops_pool_all jaxops_hold jaxops_scalars jaxops_number
        jaxops_cut
    """,
    Trait.CALL: "jit remat",
    Trait.CUSTOM_CALL: """
        call_hi_primitive closed_call custom_jvp_call custom_partitioning custom_vjp_call
        custom_vmap_call remat_opt
    """,
    Trait.WRAPS_BODY: "custom_lin linear_solve scan shard_map while",
    Trait.KEEPS_ZERO: """
        abs asin asinh atan atanh cbrt ceil conj erf expm1 floor imag log1p neg real
        reduce_precision round sign sin sinh sqrt square tan tanh
        concatenate cumsum reduce_sum sort split stack unstack
    """,
    Trait.PICKS: "reduce_and reduce_max reduce_min reduce_or rev slice transpose",
    Trait.REARRANGES: """
        clamp concatenate dynamic_slice dynamic_update_slice gather max min pad scatter select_n
        split stack tile unstack
    """,
    Trait.APERIODIC: """
        add clamp eq exp ge gt integer_pow is_finite le log lt max min mul ne neg pow rsqrt select_n
        sqrt square sub
    """,
}
TRAITS: dict[Primitive | str, Trait] = {}
for _traits, _names in _NAMES.items():
    for _name in _names.split():
        # JAX exports no object for some primitives, and older versions lack others. We match those
        # by name.
        _key = getattr(p, f"{_name}_p", _name)
        TRAITS[_key] = TRAITS.get(_key, Trait(0)) | _traits

IDENTITIES: dict[Primitive, float] = {
    p.reduce_sum_p: 0,
    p.reduce_prod_p: 1,
    p.reduce_or_p: False,
    p.reduce_xor_p: False,
    p.reduce_and_p: -1,
    p.reduce_max_p: float("-inf"),
    p.reduce_min_p: float("inf"),
}
"""For each reduction, the value that changes no result."""

# These say where a result lives, and change none of its values.
_PLACEMENT = "sharding out_sharding"
PARAMETERS = {
    name: frozenset(f"{parameters} {_PLACEMENT}".split())
    for name, parameters in {
        "broadcast_in_dim": "shape broadcast_dimensions",
        "concatenate": "dimension",
        "convert_element_type": "new_dtype weak_type",
        "dot_general": "dimension_numbers precision preferred_element_type",
        "dynamic_slice": "slice_sizes",
        "gather": "dimension_numbers slice_sizes mode fill_value unique_indices indices_are_sorted",
        "integer_pow": "y",
        "iota": "dtype shape dimension",
        "pad": "padding_config",
        "reduce_sum": "axes",
        "reshape": "new_sizes",  # Not `dimensions`, with which it transposes first.
        "scatter-add": (
            "dimension_numbers mode update_jaxpr update_consts unique_indices indices_are_sorted"
        ),
        "slice": "start_indices limit_indices strides",
        "split": "sizes axis",
        "squeeze": "dimensions",
        "stack": "axis",
        "transpose": "permutation",
        "unstack": "axis",
        "bcoo_dot_general": "dimension_numbers preferred_element_type lhs_spinfo",
        "bcoo_dot_general_sampled": "dimension_numbers",
        "bcsr_dot_general": "dimension_numbers preferred_element_type lhs_spinfo",
    }.items()
}
"""By the primitive's name, the parameters that the rules for it take into account."""


def has(eqn: Eqn, traits: Trait) -> bool:
    """Whether the equation is known to have any of the traits."""
    keys = _compat.primitive_of(eqn), _compat.name_of(eqn), eqn.primitive.name
    return bool(traits & next((TRAITS[key] for key in keys if key in TRAITS), Trait(0)))


def is_understood(eqn: Eqn) -> bool:
    """Whether each parameter is either None, or one that the rules for its primitive read."""
    if has(eqn, Trait.PLACES):
        return True
    known = PARAMETERS.get(eqn.primitive.name, _PLACEMENT.split())
    return all(value is None or key in known for key, value in eqn.params.items())


def is_copy(eqn: Eqn) -> bool:
    """Whether the equation only passes its first operand on, perhaps reshaped or cast."""
    if len(eqn.outvars) != 1 or not has(eqn, Trait.KEEPS_VALUES | Trait.RESHAPES):
        return False
    return holds_array(eqn.invars[0]) and holds_array(eqn.outvars[0])


def passes_on(eqn: Eqn, operand: int, output: int) -> bool:
    """Whether values of the operand may reach the result unchanged, but for a cast."""
    if has(eqn, Trait.KEEPS_VALUES | Trait.RESHAPES | Trait.PICKS):
        return operand == (output if len(eqn.outvars) > 1 else 0)
    name = eqn.primitive.name
    if name in ("sort", "top_k", "optimization_barrier"):
        return operand == output
    passed = {
        "gather": [0],
        "dynamic_slice": [0],
        "dynamic_update_slice": [0, 1],
        "scatter": [0, 2],
    }
    is_choice = operand == 0 if name == "select_n" else operand not in passed.get(name, [operand])
    return has(eqn, Trait.REARRANGES) and not is_choice


def broadcast_axes(eqn: Eqn, *, may_transpose: bool = False) -> tuple[int, ...] | None:
    """For a `broadcast_in_dim`, the axis of the result that each axis of the operand becomes.

    Axes out of order make it transpose its operand too. That is easy to overlook, so the answer is
    then None, as for any other primitive, unless the caller says that it can follow a transpose.
    """
    if eqn.primitive is not p.broadcast_in_dim_p or not is_understood(eqn):
        return None
    axes = tuple(eqn.params["broadcast_dimensions"])
    return axes if may_transpose or list(axes) == sorted(axes) else None


def named_axes(eqn: Eqn, rank: int) -> list[int]:
    """The axes that an operation works along: those that its parameters name, or else all."""
    if eqn.primitive is p.fft_p:
        return list(range(rank - len(eqn.params["fft_lengths"]), rank))
    keys = "axis", "axes", "dimension", "dimensions", "reduction_dimension"
    named = [np.ravel(eqn.params[key]) for key in keys if key in eqn.params]
    return [int(axis) % rank for axis in np.concatenate(named)] if named else list(range(rank))


def stops_gradient(eqn: Eqn) -> bool:
    """Whether the installed JAX gives the equation a derivative of zero."""
    if not has(eqn, Trait.FLAT):
        return False
    return _is_flat(eqn.primitive, eqn.invars[0].aval, tuple(eqn.params.items()))


@functools.lru_cache(maxsize=256)
def _is_flat(primitive: Primitive, aval: Aval, params: tuple[tuple[str, object], ...]) -> bool:
    def slope(x: jax.Array, tangent: jax.Array) -> jax.Array:
        return jax.jvp(lambda x: primitive.bind(x, **dict(params)), (x,), (tangent,))[1]

    if not has_tangent(aval):
        return True
    graph = graph_of(jax.make_jaxpr(slope)(aval, aval.to_tangent_aval()))
    used = [*graph.outputs, *(var for eqn in graph.eqns for var in eqn.invars)]
    return graph.inputs[1] not in used
