"""Each primitive that fusion knows becomes instructions that give JAX's own bits."""

import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxops
from jaxops.engine import fusion
from tests.back_ends import BackEnds, assert_same
from tests.helpers import assert_close, normal, sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")

# Every triple of these, so that no two entries of the table agree on them all.
VALUES = [0.0, -0.0, 1, -1, 0.25, 4, -16, 1 + 2**-9, np.inf, -np.inf, np.nan]
X, Y, Z = np.float32(list(itertools.product(VALUES, repeat=3))).T.reshape(3, -1, len(VALUES))
IDS = np.arange(len(X), dtype=np.int32)


def on_bools(op):
    return lambda x, y, z: op(x > 0, y > 0)


def on_two(op):
    return lambda x, y, z: op(x, y)


def on_one(op):
    return lambda x, y, z: op(x)


def row_total(x):
    return jnp.where(jnp.isfinite(x), x, 0).sum(1)


ENTRIES = {
    **{name: on_two(getattr(lax, name)) for name in ("add", "sub", "mul", "div", "max", "min")},
    **{name: on_two(getattr(lax, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: on_one(getattr(lax, name)) for name in ("neg", "abs", "sign", "is_finite")},
    **{name: on_one(getattr(lax, name)) for name in ("sqrt", "rsqrt", "square")},
    "clamp": lax.clamp,
    "and": on_bools(lax.bitwise_and),
    "or": on_bools(lax.bitwise_or),
    "not": lambda x, y, z: ~(x > 0),
    "select_n": lambda x, y, z: lax.select_n(x > 0, y, z),
    "copy": on_one(jnp.copy),
    "integer_pow": on_one(lambda x: lax.integer_pow(x, 2)),
    "convert_element_type": on_one(lambda x: x.astype(jnp.bfloat16)),
    "reduce_sum": lambda x, y, z: row_total(z * y)[:, None] + jnp.zeros_like(x),
    "broadcast_in_dim": lambda x, y, z: lax.broadcast_in_dim(row_total(y), x.shape, (0,)),
    "reshape": lambda x, y, z: row_total(y).reshape(-1, 1) * z,
    "squeeze": lambda x, y, z: lax.squeeze(row_total(y)[:, None], (1,))[:, None] - z,
}
# JAX's result for these is only close to the nearest float.
APPROXIMATE = {"rsqrt"}


def as_floats(fun, *args):
    """A 16-bit result is stored as such, since XLA would leave out a cast there and back."""
    result = fun(*args)
    return result.astype(jnp.float32) if result.dtype == bool else result


def through_lazy(funs, x, y, z):
    """Each function's result as a slot. So are its arguments, since a merge turns -0 into 0."""

    def results(*args):
        return {name: as_floats(fun, *args) for name, fun in funs.items()}

    def init(table):
        return (table,) * 3, jax.tree.map(jnp.zeros_like, jax.eval_shape(results, *[table] * 3))

    inner = optax.GradientTransformation(init, lambda g, old, p: (g, (old[0], results(*old[0]))))
    grad = jaxops.RowSparse(IDS[: len(x)], jnp.ones_like(x), x.shape)
    return jaxops.lazy(inner).update(grad, ((x, y, z), init(x)[1]), x)[1][1]


@functools.cache
def all_entries():
    """What was fused, JAX's results, and ours on each back end. Entries share compilations."""
    translate = fusion._Writer.translate
    with mock.patch.object(
        fusion._Writer, "translate", autospec=True, side_effect=translate
    ) as spy:
        ours = BackEnds(functools.partial(through_lazy, ENTRIES))(X, Y, Z)
    plain = jax.jit(lambda *args: {name: as_floats(f, *args) for name, f in ENTRIES.items()})
    fused = {call.args[1].primitive.name for call in spy.call_args_list}
    return fused, jax.device_get(plain(X, Y, Z)), ours


def test_every_entry_of_the_table_is_here():
    assert {x.name for x in (*fusion._EXACT, *fusion._ROUNDED)} == set(ENTRIES)


@pytest.mark.sweep
def test_the_values_tell_the_entries_apart():
    results = dict(all_entries()[1])
    del results["integer_pow"]  # It is `square`.
    bits = {np.where(x != x, np.nan, x).astype(np.float32).tobytes() for x in results.values()}
    assert len(bits) == len(results)


@pytest.mark.parametrize("name", ENTRIES)
def test_an_entry_is_fused_and_gives_what_jax_gives(name):
    fused, expected, ours = all_entries()
    assert name in fused
    for results in ours:
        if name in APPROXIMATE:
            assert_close(results[name], expected[name], rtol=3e-7, atol=0, equal_nan=True)
        else:
            assert_same(results[name], expected[name])


SQUARE = np.asarray(normal(0, 4, 3, 3))
SPECIAL_FORMS = {
    "first power": (lambda x, y, z: lax.integer_pow_p.bind(x, y=1), X),
    "third power": (lambda x, y, z: lax.integer_pow(x, 3), np.float32([[2, -1], [0.5, 3]])),
    "product with bools": (lambda x, y, z: x * jnp.isfinite(x), X),
    "product with bools by row": (lambda x, y, z: x * (row_total(x) > 0)[:, None], X),
    "product with stopped bools": (
        lambda x, y, z: x * lax.stop_gradient(jnp.isfinite(x).astype(x.dtype)),
        X,
    ),
    "product with a cast to bool": (lambda x, y, z: x.astype(bool) * -2.0, X),
    "sum of one value": (lambda x, y, z: x.sum(1, keepdims=True), X[:, :1]),
    "sum over no axis": (lambda x, y, z: lax.reduce_sum(x, ()), X[:, 0]),
    "sum over part of a row": (lambda x, y, z: x * jnp.sign(x.sum(2, keepdims=True)), SQUARE),
    "transposing broadcast": (
        lambda x, y, z: x * lax.broadcast_in_dim(SQUARE[:1], x.shape, (0, 2, 1)),
        SQUARE,
    ),
    "cast to bool": (lambda x, y, z: x.astype(bool), X),
}


@pytest.mark.parametrize(
    "name", sweep(SPECIAL_FORMS, always=["product with bools", "transposing broadcast"])
)
def test_a_parameter_or_dtype_that_changes_the_meaning_is_followed(name):
    fun, x = SPECIAL_FORMS[name]
    expected = np.asarray(jax.jit(functools.partial(as_floats, fun))(x, x, x))
    for result in BackEnds(functools.partial(through_lazy, {name: fun}))(x, x, x):
        assert_same(result[name], expected)
