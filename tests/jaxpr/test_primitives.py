"""The table of primitives agrees with the installed JAX, so that a new release fails here."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import primal_tangent_dtype
from jax.extend.core import primitives as p

import jaxops
from jaxops.jaxpr.primitives import IDENTITIES, TRAITS, Trait, has, stops_gradient
from tests.helpers import assert_close, listed, normal

pytestmark = pytest.mark.usefixtures("standard_promotion")

REAL = 0.1 + jnp.abs(jnp.tanh(normal(0, 3, 2))) * 0.8
INPUTS = REAL, 1 + REAL, lax.complex(REAL, REAL[::-1]), (9 * REAL).astype(jnp.int32)
SETTINGS = {
    "bitcast_convert_type": (jnp.float16,),
    "convert_element_type": (jnp.float16,),
    "integer_pow": (3,),
    "reduce_precision": (5, 10),
}


def functions_of(name):
    """The `lax` function of that name as a function of one array, for each input that it takes."""
    for x, arity in itertools.product(INPUTS, (1, 2, 3)):

        def fun(x, arity=arity):
            others = (x * 2, x * 3)[: arity - 1]
            return getattr(lax, name)(x, *SETTINGS.get(name, others))

        try:
            eqn = jax.make_jaxpr(fun)(x).eqns[-1]
        except (TypeError, ValueError, IndexError, NotImplementedError, AttributeError):
            continue
        if eqn.primitive.name == name and (arity == 1 or name not in SETTINGS):
            yield fun, x, eqn


def names_with(trait):
    names = (getattr(key, "name", key) for key, traits in TRAITS.items() if trait in traits)
    return [name for name in names if next(functions_of(name), None)]


ELEMENTWISE = names_with(Trait.ELEMENTWISE)


def test_most_of_the_table_is_reached():
    assert len(ELEMENTWISE) > 60
    assert {"sign", "floor", "round", "stop_gradient", "bitcast_convert_type"} <= set(ELEMENTWISE)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_primitive_treats_each_row_on_its_own(name):
    fun, x, _ = next(functions_of(name))
    whole, some = jax.jit(lambda x: (fun(x), fun(x[::-2])))(x)
    np.testing.assert_allclose(some.astype(complex), whole[::-2].astype(complex), rtol=1e-5)


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_a_gradient_is_taken_to_stop_just_where_jax_stops_it(name):
    for fun, x, eqn in functions_of(name):
        if not all(jnp.issubdtype(v.aval.dtype, jnp.inexact) for v in (*eqn.invars, *eqn.outvars)):
            continue
        try:
            transposed = jax.make_jaxpr(lambda x, c, fun=fun: jax.vjp(fun, x)[1](c))(
                x, eqn.outvars[0].aval
            )
        except (NotImplementedError, TypeError, ValueError):  # JAX has no derivative here.
            assert not stops_gradient(eqn)
            continue
        jaxpr = transposed.jaxpr
        atoms = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
        assert stops_gradient(eqn) == all(atom is not jaxpr.invars[1] for atom in atoms)


def test_every_primitive_that_jax_exports_is_known_or_known_to_be_opaque():
    exported = {x for name, x in vars(p).items() if name.endswith("_p")}
    handled = {*TRAITS, *IDENTITIES, p.cond_p, p.dot_general_p, p.reshape_p}
    opaque = """after_all all_gather all_to_all axis_index call create_token get swap pmax pmin
        ppermute psum psum_invariant ragged_all_to_all"""
    assert {x.name for x in exported - handled} <= set(opaque.split())


@pytest.mark.parametrize("primitive", IDENTITIES, ids=str)
def test_an_identity_changes_no_result(primitive):
    is_logic = primitive.name in ("reduce_or", "reduce_and", "reduce_xor")
    x = jnp.array([6, 14, 7]) if is_logic else jnp.array([-3.0, 2.0, 0.5])
    reduce = getattr(lax, primitive.name)
    assert reduce(jnp.append(x, IDENTITIES[primitive]).astype(x.dtype), (0,)) == reduce(x, (0,))


# These primitives need more than arrays.
CALLS = {
    "concatenate": lambda x: lax.concatenate([x, x], 1),
    "cumsum": lambda x: lax.cumsum(x, 1),
    "reduce_and": lambda x: lax.reduce_and(x > 0.5, (1,)),
    "reduce_max": lambda x: lax.reduce_max(x, (1,)),
    "reduce_min": lambda x: lax.reduce_min(x, (1,)),
    "reduce_or": lambda x: lax.reduce_or(x > 0.5, (1,)),
    "reduce_sum": lambda x: lax.reduce_sum(x, (1,)),
    "rev": lambda x: lax.rev(x, (1,)),
    "slice": lambda x: x[:, 1:],
    "split": lambda x: lax.split(x, (1, 1), 1),
    "stack": lambda x: jnp.stack([x, x], 1),
    "transpose": lambda x: x.T,
    "unstack": lambda x: jnp.unstack(x, axis=1),
}


@pytest.mark.parametrize(("trait", "value"), [(Trait.KEEPS_ZERO, 0), (Trait.PICKS, 1)], ids=str)
def test_what_is_taken_to_keep_a_constant_does(trait, value):
    for name in (getattr(key, "name", key) for key, traits in TRAITS.items() if trait in traits):
        fun, x = (CALLS[name], REAL) if name in CALLS else next(functions_of(name))[:2]
        results = jax.tree.leaves(fun(jnp.full_like(x, value)))
        assert all((np.asarray(result) == value).all() for result in results), name


def test_a_primitive_that_is_not_listed_has_no_traits():
    (eqn,) = jax.make_jaxpr(lambda x: jax.pure_callback(np.sin, x, x))(REAL).eqns
    assert not has(eqn, ~Trait(0))
    assert not stops_gradient(eqn)


@pytest.mark.parametrize("table", INPUTS[::2], ids=["real", "complex"])
def test_sign_has_the_gradient_that_jax_gives_it(table):
    def loss(table):
        return jnp.sign(table[jnp.array([0, 2])]).real.sum()

    rows, expected = jaxops.sparse_grad(loss, True)(table), jax.grad(loss)(table)
    assert_close(rows, expected)
    assert listed(rows) == set(np.nonzero(expected)[0].tolist())


def test_a_dtype_with_a_tangent_type_of_its_own_carries_a_gradient():
    quantized = primal_tangent_dtype(jnp.int8, jnp.float32)

    @jax.custom_vjp
    def pack(x):
        return lax.convert_element_type(x.astype(jnp.int8), quantized)

    @jax.custom_vjp
    def unpack(x):
        return lax.convert_element_type(x, jnp.int8).astype(jnp.float32)

    for fun in (pack, unpack):
        fun.defvjp(lambda x, fun=fun: (fun(x), None), lambda _, grad: (grad,))

    def loss(params):
        return jnp.sum(unpack(pack(params["table"][jnp.array([0, 2])])) * unpack(params["scale"]))

    @jax.jit
    def grad_fn(table, scale):
        return jaxops.sparse_grad(loss, "table")({"table": table, "scale": pack(scale)})

    grads = grad_fn(jnp.arange(1.0, 5.0), jnp.array([2.0, 3.0]))
    assert grads["table"].to_dense().tolist() == [2, 0, 3, 0]
    assert grads["scale"].tolist() == [1, 3]
