"""The interface of value_and_sparse_grad, and what it refuses."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxops
from tests.helpers import assert_close, count_compiles, is_sparse, listed, normal, run, sweep

PARAMS = {"user": {"embedding": normal(0, 7, 3)}, "item": {"embedding": normal(1, 9, 3)}, "b": 0.5}
IDS = jnp.array([4, 1, 4])


def two_tables(params, ids):
    users, items = params["user"]["embedding"], params["item"]["embedding"]
    return jnp.sum(users[ids] * jnp.take(items, ids + 1, axis=0)) * params["b"] + users[0, 1]


@pytest.mark.parametrize(
    ("tables", "sparse"),
    [
        ("embedding", [False, True, True]),
        ("user", [False, False, True]),
        (("user", "item"), [False, True, True]),
        ({"user": False, "item": {"embedding": True}, "b": False}, [False, True, False]),
        (lambda p: jax.tree.map(lambda x: jnp.ndim(x) == 2, p), [False, True, True]),
    ],
)
@pytest.mark.parametrize(
    "wrap", sweep([lambda f: f, jax.jit], always=["jit"], ids=["eager", "jit"])
)
def test_tables_picks_the_sparse_leaves(tables, sparse, wrap):
    result = wrap(jaxops.value_and_sparse_grad(two_tables, tables))(PARAMS, IDS)
    assert list(map(is_sparse, jax.tree.leaves(result[1], is_sparse))) == sparse
    assert_close(result, jax.value_and_grad(two_tables)(PARAMS, IDS))


@pytest.mark.parametrize(
    ("tables", "error", "message"),
    [
        ("embed", ValueError, r"'embed', which matches no key.*\['item'\]\['embedding'\]"),
        (["user", "usr"], ValueError, "'usr', which matches no key"),
        (False, ValueError, r"picks no leaf.*\['user'\]\['embedding'\]"),
        ([], ValueError, "structure"),
        ({"user": True}, ValueError, "structure"),
        (1, TypeError, "tables is 1; expected key names"),
        ("b", ValueError, r"the table params\['b'\] must have rank 1 or more"),
    ],
)
def test_a_bad_choice_of_tables_is_explained(tables, error, message):
    with pytest.raises(error, match=message):
        jaxops.sparse_grad(two_tables, tables)(PARAMS, IDS)


def test_aux_keyword_and_non_array_arguments_pass_through():
    def loss(params, ids, activation, *, mode, repeats=1):
        rows = params["t"][ids] * repeats if mode == "train" and repeats > 1 else 0.0
        return params["f"](activation(rows)).sum(), {"mode": mode, "rows": rows, "all": params["t"]}

    params = {"t": jnp.arange(6.0), "f": jnp.square, "n": jnp.arange(2)}
    grad_fn = jaxops.sparse_grad(loss, "t", has_aux=True)
    grads, aux = grad_fn(params, np.array([2]), jnp.negative, mode="train", repeats=3)
    assert_close(grads, {"t": np.array([0, 0, 36, 0, 0, 0]), "f": None, "n": None})
    assert aux.pop("mode") == "train"
    assert_close(aux, {"rows": np.array([6]), "all": params["t"]})


def test_an_unused_table_lists_no_rows():
    grads = jaxops.sparse_grad(lambda p: p["b"] ** 2, "embedding")(PARAMS)
    assert grads["user"]["embedding"].values.shape == (0, 3)


def test_eager_calls_see_current_python_state_and_do_not_recompile():
    scale = [2.0]
    grad_fn = jaxops.sparse_grad(lambda table: scale[0] * table[IDS].sum(), True)
    table = jnp.ones(5)
    grad_fn(table)
    scale[0] = 3.0
    with count_compiles() as compiles:
        grads = grad_fn(table)
    assert (grads.values.tolist(), compiles) == ([3, 3, 3], [])


@pytest.mark.parametrize(
    ("fun", "has_aux", "message"),
    [
        (lambda t: t[IDS], False, "real scalar loss"),
        (lambda t: (t[0], 1), False, "real scalar loss"),
        (lambda t: t[0].astype(int), False, "real scalar loss"),
        (lambda t: t[0], True, r"must return \(loss, aux\)"),
    ],
)
def test_the_loss_must_be_a_real_scalar(fun, has_aux, message):
    with pytest.raises(TypeError, match=message):
        jaxops.sparse_grad(fun, True, has_aux=has_aux)(jnp.ones(5))


def test_dense_use_names_the_leaf_the_operation_the_line_and_the_remedy():
    def tied(params):
        table = params["item"]["embedding"]
        return jnp.matmul(table, table[1]).sum()

    line = inspect.getsourcelines(tied)[1] + 2
    jax.jit(lambda t: jnp.matmul(t, t[1]))(PARAMS["item"]["embedding"])  # Fills jnp's cache.
    with pytest.raises(ValueError, match="densely") as error:
        jaxops.sparse_grad(tied, "embedding")(PARAMS)
    assert str(error.value).startswith(
        f"params['item']['embedding'] is used densely by dot_general "
        f"at test_sparse_grad.py:{line}; leave it out of tables"
    )


@jax.custom_vjp
def custom_lookup(table):
    return table[0]


custom_lookup.defvjp(lambda t: (t[0], t), lambda t, g: (jnp.ones_like(t),))


def through_a_reference(table):
    ref = jax.new_ref(jnp.zeros(()))
    ref[...] = table.sum()
    return ref[...]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda t: jnp.sum(t**2), "integer_pow"),
        (lambda t: t[:, 0], "slice"),
        (lambda t: t[:, IDS[1:2]], "gather"),
        (lambda t: (t / t.sum(0, keepdims=True))[IDS], "reduce_sum"),
        (lambda t: t.at[0].set(0)[IDS], "scatter"),
        (lambda t: t.astype(jnp.bfloat16).T[0].astype(float), "transpose"),
        (lambda t: jnp.zeros((7, 3)).at[:].add(t), "add"),
        (custom_lookup, "outside the custom_vjp function"),
        (jax.nn.relu, "outside the custom_jvp function"),
        (lambda t: lax.scan(lambda c, row: (c + row.sum(), None), 0.0, t)[0], "scan"),
        (lambda t: lax.scan(lambda c, _: (c * 2, c[0]), t, length=2)[1], "mul"),
        (lambda t: lax.scan(lambda c, _: (c, t), 0, length=2)[1], "scan"),
        (lambda t: lax.cond(IDS[0] > 0, lambda: t, lambda: jnp.zeros_like(t))[0], "cond"),
        (lambda t: lax.while_loop(lambda c: c < 1, lambda c: c + t[0, 0], 0.0), "use scan"),
        (through_a_reference, "reduce_sum"),
    ],
)
def test_what_cannot_be_sparse_is_refused(use, message):
    with pytest.raises(ValueError, match=f"params is used densely by .*{message}"):
        jaxops.sparse_grad(lambda t: use(t).sum(), True)(normal(0, 7, 3))


@pytest.mark.sweep
def test_per_example_gradients_under_vmap():
    ids = jnp.array([[1, 2], [3, 3]])
    ours = jax.vmap(lambda i: jaxops.sparse_grad(two_tables, "user")(PARAMS, i)["user"])(ids)
    expected = jax.vmap(lambda i: jax.grad(two_tables)(PARAMS, i)["user"])(ids)
    assert_close(jax.vmap(jaxops.RowSparse.to_dense)(ours["embedding"]), expected["embedding"])


@pytest.mark.parametrize("outer", [jax.jacrev, jax.jacfwd])
def test_the_gradient_has_a_derivative(outer):
    def loss(table):
        return jnp.sum(table[IDS] ** 3)

    table = normal(0, 5)
    ours = outer(lambda t: jaxops.sparse_grad(loss, True)(t).to_dense())(table)
    assert_close(ours, jax.hessian(loss)(table))


def test_repeats_in_bfloat16_are_counted_in_float32():
    grads = jaxops.sparse_grad(lambda t: t[np.zeros(1000, int)].sum(), True)(
        jnp.ones(2, "bfloat16")
    )
    assert (grads.dtype, grads.to_dense().tolist(), listed(grads)) == (jnp.bfloat16, [1000, 0], {0})


def test_name_scopes_are_kept():
    def loss(table):
        with jax.named_scope("my_encoder"):
            return jnp.sin(table[IDS]).sum()

    lowered = jax.jit(jaxops.sparse_grad(loss, True)).lower(jnp.ones(5))
    assert "my_encoder" in lowered.as_text(debug_info=True)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_constant_loss_lists_no_rows(wrap):
    grad_fn = jaxops.value_and_sparse_grad(lambda t: (0.0, t[1]), True, has_aux=True)
    (loss, row), grads = wrap(grad_fn)(jnp.arange(3.0))
    assert (loss, row, grads.indices.tolist()) == (0, 1, [])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("kind", ["vjp", "jvp", "vjp_in_a_scan"])
def test_a_rule_that_closes_over_a_value_of_the_loss_is_told_what_to_do(kind, wrap):
    def loss(table, ids, count=None):
        count = (ids[:, None] == ids[None]).sum(1).astype(float) if count is None else count
        if kind == "jvp":
            scale = jax.custom_jvp(lambda x: x)
            scale.defjvp(lambda x, dx: (x[0], dx[0] / count))
        else:
            scale = jax.custom_vjp(lambda x: x)
            scale.defvjp(lambda x: (x, None), lambda _, g: (g / count,))
        if kind == "vjp_in_a_scan":
            return lax.map(scale, table[ids][None]).sum()
        return scale(table[ids]).sum()

    grad_fn = wrap(jaxops.sparse_grad(loss, True))
    with pytest.raises(ValueError, match="make that value an argument"):
        grad_fn(jnp.ones(5), IDS)
    if kind != "vjp_in_a_scan":  # There, JAX 0.12's own grad fails on any traced closure.
        assert grad_fn(jnp.ones(5), IDS, jnp.array([2.0, 1, 2])).values.tolist() == [0.5, 1, 0.5]


@pytest.mark.parametrize(
    "masked",
    [
        lambda t, ids: jnp.sin(t[ids]) * (ids >= 0)[:, None].astype(float),
        lambda t, ids: (t[ids] * (ids >= 0)[:, None].astype(float)).sum(0),
        lambda t, ids: jnp.where((ids >= 0)[:, None], t[ids], 0).sum(0),
        lambda t, ids: t[ids[:, None]].sum(1)[0],
        lambda t, ids: jnp.where(jnp.arange(3)[:, None] < 2, t, lax.stop_gradient(t))[ids],
    ],
    ids=["product", "weighted_bag", "masked_bag", "unused_bag", "frozen_row"],
)
@pytest.mark.parametrize(("skip_zeros", "moved"), [(False, [1, 2]), (True, [1])])
@pytest.mark.usefixtures("standard_promotion")
def test_skip_zeros_spares_masked_rows_their_weight_decay(masked, skip_zeros, moved):
    table, tx = jnp.ones((3, 2)), jaxops.lazy(optax.adamw(0.1, weight_decay=0.1))
    grad_fn = jaxops.sparse_grad(lambda *x: masked(*x).sum(), True, skip_zeros=skip_zeros)
    new = jax.jit(lambda t, ids: run(tx, t, [grad_fn(t, ids)])[0])(table, jnp.array([1, -1]))
    assert jnp.flatnonzero((new != table).any(1)).tolist() == moved


def test_skip_zeros_keeps_nan_and_rows_that_are_partly_zero():
    scales = jnp.array([[0, 0], [0, 1], [np.nan, 0]])
    grad_fn = jaxops.sparse_grad(lambda t: jnp.sum(t[IDS - 1] * scales), True, skip_zeros=True)
    assert grad_fn(jnp.ones((4, 2))).indices.tolist() == [jaxops.PAD, 0, 3]


def test_a_change_to_the_params_is_warned_of_unless_it_is_returned():
    def loss(params):
        params["steps"] += 1
        return params["t"][0], params["steps"]

    params = {"t": jnp.ones(2), "steps": jnp.int32(0)}
    with pytest.warns(UserWarning, match=r"fun changed params\['steps'\]"):
        jaxops.sparse_grad(lambda p: loss(p)[0], "t")(params)
    assert jaxops.sparse_grad(loss, "t", has_aux=True)(params)[1] == 1


@pytest.mark.parametrize(
    "scores",
    [
        lambda t: t[jnp.arange(3)] @ t.T,
        lambda t: jnp.einsum("bd,vd->bv", t[jnp.arange(3)], t),
        lambda t: jax.nn.log_softmax((2 * t) @ t[0]),
    ],
    ids=["transposed", "einsum", "scaled"],
)
@pytest.mark.usefixtures("standard_promotion")
def test_the_error_for_a_tied_softmax_names_both_remedies(scores):
    with pytest.raises(ValueError, match=r"leave it out of tables.*sampled softmax"):
        jaxops.sparse_grad(lambda t: scores(t).sum(), True)(jnp.ones((1000, 4)))


def _summed_in_a_loop(add):
    def total(table, parts):
        grad_fn = jaxops.sparse_grad(lambda table, ids: table[ids].sum(), True)

        def step(total, ids):
            return jax.tree.map(add, total, grad_fn(table, ids)), None

        return jax.lax.scan(step, jnp.zeros_like(table), parts)[0]

    return jax.jit(total)(jnp.ones(3), jnp.array([[0], [2], [2]]))


@pytest.mark.parametrize("add", [lambda a, b: a + b, lambda a, b: a + 2 * b / 2])
def test_a_loop_that_sums_gradients_in_a_dense_array_is_told_of_accumulate_map(add):
    with pytest.warns(UserWarning, match="use jaxops.accumulate_map"):
        assert _summed_in_a_loop(add).tolist() == [1, 0, 2]
    with pytest.raises(TypeError, match=r"use jaxops\.accumulate_map"):
        _summed_in_a_loop(jnp.add)


def test_a_loop_that_applies_its_gradients_is_not():
    def step(table, ids):
        return table + -1.0 * jaxops.sparse_grad(lambda x: x[ids].sum(), True)(table), None

    assert jax.lax.scan(step, jnp.ones(3), jnp.array([[0], [2], [2]]))[0].tolist() == [0, 1, -1]
