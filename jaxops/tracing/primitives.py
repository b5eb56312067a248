"""What each known primitive does to rows and to gradients."""

import enum

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.core import primitives as p

from jaxops.tracing.wide_tangent import wide_tangent_p


class Trait(enum.Flag):
    CALL = enum.auto()
    """Runs the jaxpr in its parameter of that name, and has that jaxpr's derivative."""
    WRAPS_BODY = enum.auto()
    """Only runs its inner jaxprs, so it keeps rows apart if they do."""
    NO_GRADIENT = enum.auto()
    """Its derivative is zero."""
    KEEPS_VALUES = enum.auto()
    """Leaves each value of its first operand in place. Its derivative is the identity or zero."""
    MOVES_AXES = enum.auto()
    """Adds, drops or reorders axes, and leaves the order along each as it was."""
    SCATTERS = enum.auto()
    """Writes at positions that its operands give."""


_TRAITS: dict[Primitive | str, Trait] = {
    p.jit_p: Trait.CALL,
    p.remat_p: Trait.CALL | Trait.WRAPS_BODY,
    p.scan_p: Trait.WRAPS_BODY,
    p.while_p: Trait.WRAPS_BODY,
    p.custom_jvp_call_p: Trait.WRAPS_BODY,
    p.custom_vjp_call_p: Trait.WRAPS_BODY,
    p.custom_lin_p: Trait.WRAPS_BODY,
    p.linear_solve_p: Trait.WRAPS_BODY,
    p.sign_p: Trait.NO_GRADIENT,
    p.floor_p: Trait.NO_GRADIENT,
    p.ceil_p: Trait.NO_GRADIENT,
    p.round_p: Trait.NO_GRADIENT,
    p.stop_gradient_p: Trait.NO_GRADIENT | Trait.KEEPS_VALUES,
    p.convert_element_type_p: Trait.KEEPS_VALUES,
    p.copy_p: Trait.KEEPS_VALUES,
    p.device_put_p: Trait.KEEPS_VALUES,
    p.name_p: Trait.KEEPS_VALUES,
    p.sharding_constraint_p: Trait.KEEPS_VALUES,
    wide_tangent_p: Trait.KEEPS_VALUES,
    p.broadcast_in_dim_p: Trait.MOVES_AXES,
    p.squeeze_p: Trait.MOVES_AXES,
    p.transpose_p: Trait.MOVES_AXES,
    p.scatter_p: Trait.SCATTERS,
    p.scatter_add_p: Trait.SCATTERS,
    p.scatter_max_p: Trait.SCATTERS,
    p.scatter_min_p: Trait.SCATTERS,
    p.scatter_mul_p: Trait.SCATTERS,
    jax.lax.scatter_sub_p: Trait.SCATTERS,
    # JAX exports no object for these.
    "custom_partitioning": Trait.WRAPS_BODY,
    "custom_vmap_call": Trait.WRAPS_BODY,
    "remat_opt": Trait.WRAPS_BODY,
    "pvary": Trait.KEEPS_VALUES,
    "reshard": Trait.KEEPS_VALUES,
}

IDENTITIES: dict[Primitive, float] = {
    p.reduce_sum_p: 0,
    p.reduce_prod_p: 1,
    p.reduce_or_p: False,
    p.reduce_and_p: True,
    p.reduce_max_p: float("-inf"),
    p.reduce_min_p: float("inf"),
}
"""For each reduction, the value that changes no result."""


def has(eqn: JaxprEqn, trait: Trait) -> bool:
    """Whether the equation's primitive is known to have the trait."""
    return trait in _TRAITS.get(eqn.primitive, _TRAITS.get(eqn.primitive.name, Trait(0)))
