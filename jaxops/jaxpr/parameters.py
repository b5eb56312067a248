"""Which parameters of a primitive the rewrites take into account.

A rule that computes an operation in a way of its own is right only for the parameters that it was
written for. JAX adds new ones from time to time, such as `accuracy` and `out_dtype`, with None for
the old behaviour. So a rule first asks `is_understood`, and leaves anything else to JAX.
"""

from jax.extend.core import JaxprEqn

# These say where a result lives, and change none of its values.
_PLACEMENT = "sharding out_sharding"
_KNOWN = {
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


def is_understood(eqn: JaxprEqn) -> bool:
    """Whether each parameter is either None, or one that the rules for its primitive read."""
    known = _KNOWN.get(eqn.primitive.name, _PLACEMENT.split())
    return all(value is None or key in known for key, value in eqn.params.items())


def reorders_axes(broadcast: JaxprEqn) -> bool:
    """Whether a `broadcast_in_dim` also transposes its operand, as it does for unsorted axes."""
    axes = list(broadcast.params["broadcast_dimensions"])
    return axes != sorted(axes)
