"""What each known primitive does to rows and to gradients.

The table lists what is safe. An analysis assumes the worst of a primitive that is not in it.
"""

import enum
import functools

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.core import primitives as p

from jaxops._types import Aval
from jaxops.jaxpr import jaxprs


class Trait(enum.Flag):
    ELEMENTWISE = enum.auto()
    """Each value of its results comes from the values at the same place in its operands."""
    MOVES_AXES = enum.auto()
    """Adds, drops or reorders axes, and leaves the order along each as it was."""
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
    FLAT = enum.auto()
    """Its derivative is zero, at least for some dtypes and versions of JAX."""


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
        jaxops_wide_tangent CheckpointName GetVariable NewVariable
    """,
    Trait.MOVES_AXES: "broadcast_in_dim empty empty2 squeeze stack transpose",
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
        jaxops_write jaxops_pool jaxops_dots jaxops_round
    """,
    Trait.CALL: "jit remat RematTraced",
    Trait.CUSTOM_CALL: """
        call_hi_primitive closed_call custom_jvp_call custom_partitioning custom_vjp_call
        custom_vmap_call remat_opt
    """,
    Trait.WRAPS_BODY: "custom_lin linear_solve scan shard_map while",
}
# JAX exports no object for some, and older versions lack others. Those are matched by name.
TRAITS: dict[Primitive | str, Trait] = {
    getattr(p, f"{name}_p", name): traits
    for traits, names in _NAMES.items()
    for name in names.split()
}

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


def has(eqn: JaxprEqn, traits: Trait) -> bool:
    """Whether the equation is known to have any of the traits."""
    keys = eqn.primitive, jaxprs.name_of(eqn), eqn.primitive.name
    return bool(traits & next((TRAITS[key] for key in keys if key in TRAITS), Trait(0)))


def has_tangent(aval: Aval) -> bool:
    """Whether a value of this type can carry a gradient, as some integer-backed dtypes do."""
    if not isinstance(aval, jax.core.ShapedArray):
        return True
    return aval.to_tangent_aval().dtype != jax.dtypes.float0


def stops_gradient(eqn: JaxprEqn) -> bool:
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
    jaxpr, _ = jaxprs.open_jaxpr(jax.make_jaxpr(slope)(aval, aval.to_tangent_aval()))
    used = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    return not any(atom is jaxpr.invars[1] for atom in used)
