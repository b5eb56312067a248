"""jaxops.nnx changes a model's state as nnx.value_and_grad does."""

import importlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxops
from tests.helpers import MB, assert_close, import_nnx, listed, sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")
nnx = import_nnx()
value_and_sparse_grad = importlib.import_module("jaxops.nnx").value_and_sparse_grad

IDS = jnp.array([3, 5, 3, 0])


class Model(nnx.Module):
    def __init__(self, rows=9):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(rows, 8, rngs=rngs)
        self.again = nnx.Embed(rows, 8, rngs=rngs)
        self.again.embedding = self.embed.embedding
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, ids, rngs=None):
        return self.dropout(self.norm(self.embed(ids)) * self.again(ids + 1), rngs=rngs)


def loss(model, ids, rngs=None, scale=1.0):
    return scale * jnp.sum(jnp.sin(model(ids, rngs)))


def values(*objects):
    def plain(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return list(map(plain, jax.tree.leaves(nnx.state(objects))))


@pytest.mark.parametrize(
    "wrap", sweep([lambda f: f, nnx.jit], always=["jit"], ids=["eager", "jit"])
)
@pytest.mark.parametrize("has_own_rngs", sweep([False, True], always=[True]))
def test_dropout_statistics_and_shared_variables_advance_alike(wrap, has_own_rngs):
    def three_calls(grad_fn):
        model, rngs = Model(), nnx.Rngs(1) if has_own_rngs else None
        step = wrap(lambda model, rngs: grad_fn(model, IDS, rngs, scale=2.0))
        results = [step(model, rngs) for _ in range(3)]
        assert model.again.embedding is model.embed.embedding
        return results, values(model, rngs)

    ours = three_calls(value_and_sparse_grad(loss, "embedding"))
    assert_close(ours, three_calls(nnx.value_and_grad(loss)), atol=1e-5)
    assert len({float(value) for value, _ in ours[0]}) == 3
    assert listed(jax.tree.leaves(ours[0][0][1], jaxops.is_sparse)[0]) == {0, 1, 3, 4, 5, 6}


def test_aux_new_attributes_and_changed_params_come_back():
    def changing(model):
        model.seen = nnx.Intermediate(model.embed(IDS))
        model.norm.bias[...] += 1
        return loss(model, IDS), {"name": "x", "norm": model.norm, "rows": model.embed(IDS)}

    model = Model()
    (_, aux), _ = value_and_sparse_grad(changing, "embedding", has_aux=True)(model)
    assert (aux["name"], aux["norm"]) == ("x", model.norm)
    assert_close([aux["rows"], model.seen[...]], [model.embed(IDS)] * 2)
    assert model.norm.bias[...].tolist() == [1] * 8


@pytest.mark.memory
def test_it_trains_in_place():
    model = Model(100_000)
    optimizer = nnx.Optimizer(model, jaxops.lazy(optax.adamw(0.05)), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        value, grads = value_and_sparse_grad(loss, "embedding")(model, IDS)
        optimizer.update(model, grads)
        return value

    losses = [step(model, optimizer) for _ in range(60)]
    assert sum(losses[-10:]) / 10 < losses[0] - 5
    assert step.lower(model, optimizer).compile().memory_analysis().temp_size_in_bytes < MB


def test_the_plain_function_warns_that_changes_are_lost():
    model = Model()
    del model.again
    model.again = nnx.Embed(9, 8, rngs=nnx.Rngs(1))
    with pytest.warns(UserWarning, match=r"fun changed params.*jaxops\.nnx\.value_and_sparse_grad"):
        jaxops.value_and_sparse_grad(loss, "embedding")(model, IDS)
    model.eval()
    jaxops.value_and_sparse_grad(loss, "embedding")(model, IDS)


@pytest.mark.sweep
def test_only_this_module_imports_flax():
    check = "import sys, jaxops; sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], timeout=120).returncode == 0


class Head(nnx.Module):
    def __init__(self):
        self.calls, self.dropout = jnp.zeros(()), nnx.Dropout(0.5, rngs=nnx.Rngs(2))


@pytest.mark.parametrize(
    "wrap", sweep([lambda f: f, nnx.jit], always=["jit"], ids=["eager", "jit"])
)
def test_changes_to_modules_in_other_arguments_come_back(wrap):
    def changing(model, head, more):
        for x in (head, more["heads"][0]):
            x.calls += 1
            x.seen = nnx.Intermediate(x.dropout(model(IDS)))
        return head.seen[...].sum()

    def after(grad_fn):
        model, heads = nnx.Embed(9, 2, rngs=nnx.Rngs(0)), [Head(), Head()]
        result = wrap(lambda m, a, b: grad_fn(m, a, more={"heads": [b]}))(model, *heads)
        assert [(x.calls, x.seen.shape) for x in heads] == [(1, (4, 2))] * 2
        return result, values(*heads)

    ours = after(value_and_sparse_grad(changing, "embedding"))
    assert_close(ours, after(nnx.value_and_grad(changing)))


class Table(nnx.Param):
    pass


class Towers(nnx.Module):
    def __init__(self):
        self.early = Table(jnp.ones((9, 2)))
        self.users = nnx.Embed(9, 2, rngs=nnx.Rngs(0))
        self.words = nnx.Embed(9, 2, rngs=nnx.Rngs(1))
        self.tied = self.words.embedding  # Its path is now that of no Embed.


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        (nnx.PathContains("embedding"), {"users"}),
        (nnx.Embed, {"users", "tied"}),
        (Table, {"early"}),
        (nnx.Not(Table), {"users", "tied"}),
        ([Table, "users"], {"early", "users"}),
        (..., {"early", "users", "tied"}),
        (lambda path, variable: path[0] == "tied", {"tied"}),
        (lambda params: nnx.map_state(lambda path, _: "early" in path, params), {"early"}),
    ],
    ids=["path", "module", "variable", "not", "list", "all", "predicate", "mask"],
)
def test_a_filter_picks_the_tables(tables, expected):
    def total(model):
        return jnp.sum(model.early[IDS] * model.users(IDS) * model.words(IDS))

    ours = value_and_sparse_grad(total, tables)(Towers())
    leaves = jax.tree.leaves_with_path(ours[1], jaxops.is_sparse)
    assert {path[0].key for path, x in leaves if jaxops.is_sparse(x)} == expected
    assert_close(ours, nnx.value_and_grad(total)(Towers()))


def test_a_filter_that_picks_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"tables picks no leaf.*users"):
        value_and_sparse_grad(lambda m: m.users(IDS).sum(), nnx.Linear)(Towers())
