"""Stacked tables: with row_axes, a lookup lists one row, however the model gets to it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxops
from tests.helpers import MB, assert_close, listed, normal, spec, step_temporary_bytes, sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")


def fields(t):
    return jnp.arange(len(t))


def linen(t, ids):
    stack = nn.vmap(nn.Embed, in_axes=1, variable_axes={"params": 0}, split_rngs={"params": True})
    return stack(*t.shape[1:]).apply({"params": {"embedding": t}}, ids)


# Each reads t[field, ids[i, field]] for every example and field.
FORMS = {
    "two_ids": lambda t, ids: t[fields(t), ids],
    "by_level": lambda t, ids: jnp.stack([t[i][ids[:, i]] for i in range(len(t))]),
    "by_level_at_once": lambda t, ids: jnp.stack([t[i, ids[:, i]] for i in range(len(t))]),
    "iterated": lambda t, ids: jnp.stack([x[i] for x, i in zip(t, ids.T, strict=True)]),
    "unstacked": lambda t, ids: jnp.stack([x[ids[:, i]] for i, x in enumerate(jnp.unstack(t))]),
    "vmap": lambda t, ids: jax.vmap(lambda x, i: x[i], (0, 1))(t, ids),
    "vmap_twice": lambda t, ids: jax.vmap(jax.vmap(lambda x, i: x[i]), (None, 0))(t, ids),
    "vmap_over_numbers": lambda t, ids: jax.vmap(lambda k, i: t[k][i])(fields(t), ids.T),
    "scan": lambda t, ids: lax.scan(lambda c, x: (c, x[0][x[1]]), None, (t, ids.T))[1],
    "scan_over_numbers": lambda t, ids: lax.map(lambda k: t[k][ids[:, k]], fields(t)),
    "scaled_in_a_scan": lambda t, ids: lax.map(lambda x: (2 * x[0])[x[1]], (jnp.tanh(t), ids.T)),
    "linen": linen,
    "along_axis": lambda t, ids: jnp.take_along_axis(t, ids.T[..., None], axis=1),
    "flattened": lambda t, ids: t.reshape(-1, t.shape[2])[ids + t.shape[1] * fields(t)],
    "swapped": lambda t, ids: t.swapaxes(0, 1)[ids, fields(t)],
    "some_columns": lambda t, ids: t[fields(t), ids, 1:],
    "scaled_by_field": lambda t, ids: (t * (1.0 + fields(t))[:, None, None])[fields(t), ids],
    "pooled": lambda t, ids: t[fields(t), ids].mean(0),
    "pooled_by_level": lambda t, ids: sum(t[i][ids[:, i]].sum(0) for i in range(len(t))),
    "bags_by_level": lambda t, ids: sum(
        jaxops.embedding_bag(t[i], ids[:, i]) for i in range(len(t))
    ),
}
COMMON = ["two_ids", "by_level", "vmap", "scan", "linen", "along_axis", "pooled_by_level"]
STACK, IDS = normal(0, 3, 7, 4), np.array([[1, 6, 0], [1, 2, 5]])


def loss_of(form):
    def loss(table, ids):
        rows = form(table, ids)
        return jnp.sum(jnp.sin(rows + 0.1 * jnp.arange(rows.size).reshape(rows.shape)))

    return loss


def gradient(form, table, ids, row_axes=2):
    loss = loss_of(form)
    ours = jax.jit(jaxops.value_and_sparse_grad(loss, True, row_axes=row_axes))(table, ids)
    assert_close(ours, jax.jit(jax.value_and_grad(loss))(table, ids), atol=1e-5)
    return ours[1]


@pytest.mark.parametrize("name", sweep(FORMS, always=COMMON))
def test_it_equals_jax_grad_and_lists_a_row_for_each_id(name):
    rows = gradient(FORMS[name], STACK, IDS)
    assert sorted(rows.indices.tolist()) == [1, 1, 9, 13, 14, 19]
    assert (rows.shape, rows.row_axes, rows.values.shape) == ((3, 7, 4), 2, (6, 4))


@pytest.mark.memory
@pytest.mark.parametrize("name", sweep(FORMS, always=COMMON[:4]))
def test_the_step_makes_nothing_of_a_levels_size(name):
    args = jaxops.lazy(optax.adam(0.1)), spec(4, 2**18, 8), spec(64, 4, dtype="i4")
    assert step_temporary_bytes(loss_of(FORMS[name]), *args, row_axes=2) < MB


WRAPPERS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda t, ids: lax.map(lambda k: f(t, (ids + k) % 7), jnp.arange(2)),
    "cond": lambda f: lambda t, ids: lax.cond(ids[0, 0] > 3, lambda: f(t, ids).sum(), lambda: 0.0),
    "vmap": lambda f: lambda t, ids: jax.vmap(f, (None, 0))(t, jnp.stack([ids, ids[::-1]])),
    "normalized": lambda f: lambda t, ids: f(t / jnp.linalg.norm(t, axis=2, keepdims=True), ids),
    "fewer_rows": lambda f: lambda t, ids: f(t[:, 1:], ids % (t.shape[1] - 1)),
}


@settings(max_examples=settings().max_examples // 3)
@given(
    st.sampled_from(list(FORMS)),
    st.lists(st.sampled_from(list(WRAPPERS)), min_size=1, max_size=3, unique=True).filter(
        lambda names: not {"cond", "vmap"} <= set(names)
    ),
    st.lists(st.integers(0, 6), min_size=6, max_size=6),
)
@pytest.mark.sweep
def test_random_compositions_equal_jax_grad(name, wrappers, ids):
    form, ids = FORMS[name], np.reshape(ids, (2, 3))
    for wrapper in wrappers:
        form = WRAPPERS[wrapper](form)
    rows = gradient(form, STACK, ids)
    assert listed(rows) == set(np.flatnonzero(rows.to_dense().any(-1)))


@pytest.mark.parametrize("mode", ["clip", "fill", "promise_in_bounds"])
@pytest.mark.parametrize("at_once", [True, False])
def test_an_id_out_of_range_never_reaches_the_next_level(mode, at_once):
    def form(t, ids):
        options = {"mode": mode, "fill_value": 2}
        if at_once:
            return t.at[ids[0], ids[1]].get(**options)
        return t.at[ids[0]].get(**options).at[jnp.arange(4), ids[1]].get(**options)

    rows = gradient(form, STACK, np.array([[0, 1, 3, 2], [7, -8, 1, 3]]))
    assert listed(rows) == ({6, 7, 15, 17} if mode == "clip" else {17})


def test_every_axis_can_be_a_row_axis():
    rows = gradient(lambda t, ids: t[ids[0] % 3, ids[1], 3], STACK, IDS, row_axes=3)
    assert (rows.indices.tolist(), rows.values.shape) == ([35, 11, 23], (3,))


@pytest.mark.parametrize("name", ["two_ids", "by_level", "along_axis", "scan", "vmap", "linen"])
def test_without_row_axes_a_warning_or_an_error_names_it(name):
    with pytest.raises((UserWarning, ValueError), match="pass row_axes=2"):
        jax.eval_shape(jaxops.sparse_grad(loss_of(FORMS[name]), True), STACK, IDS)


def test_the_gradient_that_is_warned_of_is_still_right():
    with pytest.warns(UserWarning, match="has 168 values, against 84 in the table"):
        gradient(FORMS["two_ids"], STACK, IDS, row_axes=1)


@pytest.mark.parametrize("use", [lambda t, ids: t[0] ** 2, lambda t, ids: lax.map(jnp.sum, t)])
def test_using_a_whole_level_is_refused(use):
    with pytest.raises(ValueError, match="is used densely"):
        gradient(use, STACK, IDS)


def two_kinds(params):
    return params["grid"][1, 2].sum() + params["words"]["table"][3].sum() * params["bias"]


@pytest.mark.parametrize(
    ("row_axes", "error", "message"),
    [
        (2, ValueError, r"\['table'\] is used densely.*pass row_axes=1"),
        (3, ValueError, r"\['table'\] must have rank 3 or more"),
        (0, ValueError, "row_axes must be in"),
        ("2", TypeError, "row_axes must be"),
        ({"grid": 1.5}, TypeError, r"row_axes\['grid'\] must be an integer"),
        ({"gird": 2}, ValueError, "'gird', which matches no key"),
        ({"words": 1, "table": 2}, ValueError, r"each of \[1, 2\]"),
    ],
)
def test_row_axes_goes_by_key_name_and_is_checked(row_axes, error, message):
    params, tables = {"grid": STACK, "words": {"table": STACK[0]}, "bias": 2.0}, ["grid", "words"]
    grads = jaxops.sparse_grad(two_kinds, tables, row_axes={"grid": 2})(params)
    assert (listed(grads["grid"]), listed(grads["words"]["table"])) == ({9}, {3})
    with pytest.raises(error, match=message):
        jaxops.sparse_grad(two_kinds, tables, row_axes=row_axes)(params)
