"""Inputs that JAX allows give the right result, or an error that names the cause."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import jaxops
from jaxops import PAD, RowSparse
from tests.back_ends import needs_kernels
from tests.helpers import (
    MB,
    assert_close,
    assert_identical,
    count_compiles,
    densify,
    import_nnx,
    listed,
    normal,
    run,
    spec,
    sweep,
    temporary_bytes,
    train_step,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")

TABLE, IDS = normal(0, 8, 2), jnp.array([1, 5, 1])
MAKERS = {
    "rmsprop": lambda rate=0.1: jaxops.rmsprop(rate, momentum=0.9),
    "lazy": lambda rate=0.1: jaxops.lazy(
        optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate))
    ),
    "accumulate": lambda rate=0.1: jaxops.accumulate_gradients(
        jaxops.rmsprop(rate), 1, tables=True, capacity=8
    ),
}
each_optimizer = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def loss_fn(table, ids=IDS):
    return jnp.sin(table[ids].astype(jnp.float32)).sum()


@pytest.mark.parametrize(
    "wrap", sweep([lambda f: f, jax.jit], always=["jit"], ids=["eager", "jit"])
)
@pytest.mark.parametrize(
    "blank",
    [
        lambda g: jax.tree.map(jnp.zeros_like, g),
        lambda g: jax.tree.map(lambda x: jnp.where(False, x, jnp.zeros_like(x)), g),
        lambda g: jax.lax.cond(g.values.sum() > 99, lambda g: g, optax.tree.zeros_like, g),
        lambda g: jax.tree.map(lambda x: jnp.zeros((2, *x.shape), x.dtype)[0], g),
    ],
    ids=["zeros_like", "where", "cond", "buffer"],
)
def test_a_zeroed_gradient_lists_no_rows(blank, wrap):
    tx = MAKERS["lazy"]()
    params, state = run(tx, TABLE, [RowSparse([0], jnp.ones((1, 2)), TABLE.shape)])
    grads = RowSparse([7], jnp.ones((1, 2)), TABLE.shape)
    assert wrap(blank)(grads).indices.tolist() == [PAD]
    assert jax.device_get(wrap(blank)(grads)).indices.tolist() == [PAD]
    updates, _ = wrap(lambda g: tx.update(blank(g), state, params))(grads)
    assert_identical(params + updates, params)


@pytest.mark.parametrize(
    "box", [float, jnp.float32, lambda x: jnp.full(1, x), lambda x: np.full(1, x, "f4")]
)
def test_a_map_sees_what_its_function_closes_over_now(box):
    def term(x):
        return jnp.sum(scale * x)

    for factor in (1, 10):
        scale = box(factor)
        assert jaxops.accumulate_map(term, jnp.arange(4.0)) == 6 * factor


def test_a_map_over_new_arrays_in_the_closure_compiles_once():
    def term(x):
        return jax.nn.softplus(scale * x)

    xs, scales = jnp.arange(4.0), [jnp.ones(2), jnp.zeros(2)]
    scale = scales[0]
    jaxops.accumulate_map(term, xs)
    with count_compiles() as compiles:
        scale = scales[1]
        result = jaxops.accumulate_map(term, xs)
    assert not compiles
    assert_close(result, np.full(2, 4 * np.log(2)))


def test_rmsprop_calls_its_schedule_afresh():
    rates = [0.0]
    tx = jaxops.rmsprop(lambda _: rates[-1])
    assert run(tx, 1.0, [1.0])[0] == 1
    rates.append(0.5)
    assert run(tx, 1.0, [1.0])[0] == pytest.approx(0.5)


def optimize_once(make):
    def trial(i):
        tx = make(optax.linear_schedule(0.1, i, 9))
        tx.update(jaxops.sparse_grad(loss_fn, True)(TABLE), tx.init(TABLE), TABLE)

    return trial


@pytest.mark.parametrize(
    "trial",
    sweep(
        [
            *map(optimize_once, MAKERS.values()),
            lambda i: jaxops.accumulate_map(lambda x: x * i, TABLE),
        ],
        always=["lazy"],
        ids=[*MAKERS, "accumulate_map"],
    ),
)
def test_an_executable_goes_when_its_function_does(trial):
    counts = []
    for i in range(3):
        trial(i)
        gc.collect()
        counts.append(len(jax.devices()[0].client.live_executables()))
    assert counts[2] <= counts[1]


@pytest.mark.parametrize(
    "inner",
    [
        optax.adamw(0.1, weight_decay=0.5),
        optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.1)), 2),
    ],
)
def test_integer_params_stay_as_they_are_under_lazy(inner):
    tx, step = (
        jaxops.lazy(inner),
        train_step(lambda p, i: loss_fn(p["table"], i), jaxops.lazy(inner), "table"),
    )
    others = {"count": jnp.int32(2**24 + 1), "mask": jnp.array([True, False])}
    params = {"table": TABLE} | others
    new, state, _ = step(params, tx.init(params), IDS)
    expected, _, _ = step({"table": TABLE}, tx.init({"table": TABLE}), IDS)
    assert_close(new.pop("table"), expected["table"])
    assert_identical(new, others)
    assert jax.tree.map(jnp.result_type, state) == jax.tree.map(jnp.result_type, tx.init(params))


def test_a_ref_that_would_need_a_gradient_is_named():
    grad_fn = jaxops.sparse_grad(lambda p: loss_fn(p["table"]) * p["w"][...], "table")
    for call in (grad_fn, jax.jit(grad_fn)):
        with pytest.raises(TypeError, match=r"params\['w'\] is a mutable Ref"):
            call({"table": TABLE, "w": jax.new_ref(jnp.float32(2))})
    assert grad_fn({"table": TABLE, "w": jax.new_ref(jnp.int32(2))})["w"] is None


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", ["rmsprop", "lazy"])
def test_hijax_variables_train_as_plain_ones_do(name, wrap):
    nnx = import_nnx()
    if jax.__version_info__ < (0, 11):
        pytest.skip("jax.grad itself cannot take hijax variables")

    def train(hijax):
        with nnx.var_defaults(hijax=hijax):
            rngs = nnx.Rngs(0)
            model = nnx.Sequential(nnx.Embed(8, 2, rngs=rngs), nnx.Linear(2, 1, rngs=rngs))
            graph, params = nnx.split(model)
            tx = MAKERS[name]()
            grad_fn = jaxops.sparse_grad(
                lambda p: jnp.sin(nnx.merge(graph, p)(IDS)).sum(), "embedding"
            )
            updates, _ = wrap(lambda p, state: tx.update(grad_fn(p), state, p))(
                params, tx.init(params)
            )
            return jax.tree.leaves(densify(updates))

    assert_close(train(True), train(False))


@each_optimizer
def test_index_checks_do_not_blame_padding(make):
    tx = make()

    def step(ids):
        grads = RowSparse(ids, jnp.ones((3, 2)), TABLE.shape)
        return optax.apply_updates(TABLE, tx.update(grads, tx.init(TABLE), TABLE)[0])

    ids = jnp.array([3, 3, PAD])
    error, result = jax.jit(checkify.checkify(step, checkify.index_checks))(ids)
    assert error.get() is None
    assert_close(result, step(ids))


def on_host(x):
    host = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    return jax.device_put(x, host)


def test_a_table_in_host_memory_has_a_gradient_where_the_model_moves_it():
    def loss(table):
        return loss_fn(jax.device_put(table, jax.memory.Space.Device))

    rows = jax.jit(jaxops.sparse_grad(loss, True))(on_host(TABLE))
    assert_close(rows, jax.grad(loss_fn)(TABLE))
    assert listed(rows) == {1, 5}
    tx = MAKERS["lazy"]()
    for call in (lambda table: table + rows, lambda table: tx.update(rows, tx.init(TABLE), table)):
        with pytest.raises(ValueError, match=r"in host memory.*jax\.device_put"):
            jax.jit(call)(on_host(TABLE))


@pytest.mark.parametrize("make", sweep(MAKERS.values(), always=["lazy"], ids=MAKERS))
def test_a_step_exports_with_a_symbolic_batch_size(make):
    tx = make()

    def step(table, ids):
        return train_step(loss_fn, tx, True)(table, tx.init(table), ids)[0]

    ids = spec(*jax.export.symbolic_shape("batch"), dtype=jnp.int32)
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    for platforms in (None, ["cuda"]):
        export = jax.export.export(jax.jit(step), platforms=platforms, disabled_checks=anywhere)
        exported = export(TABLE, ids)
        for some in (IDS[:1], IDS):
            assert_close(exported.call(TABLE, some), step(TABLE, some))


@pytest.mark.memory
@needs_kernels
@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_a_float8_table_is_updated_in_place(dtype):
    table = jnp.ones((4, 35), dtype) + RowSparse([2, PAD, 2], jnp.ones((3, 35), dtype), (4, 35))
    assert_close(table, np.ones((4, 35)) * [[1], [1], [3], [1]])
    table, ids = spec(10**6, 64, dtype=dtype), spec(256, dtype=jnp.int32)

    def step(table, ids):
        return table + jaxops.sparse_grad(loss_fn, True)(table, ids)

    assert temporary_bytes(step, table, ids, donate=0) < MB


@pytest.mark.parametrize("name", ["rmsprop", "accumulate"])
def test_the_state_of_another_optimizer_is_named(name):
    with pytest.raises(TypeError, match=r"state is a tuple.*made by another optimizer"):
        MAKERS[name]().update(TABLE, optax.adam(0.1).init(TABLE))


def test_a_label_function_around_lazy_is_told_to_go_inside():
    def labels(tree):
        return jax.tree.map(lambda x: "table" if x.ndim > 1 else "rest", tree)

    parts, grads = (
        {"table": optax.adam(0.1), "rest": optax.sgd(0.1)},
        jaxops.sparse_grad(loss_fn, True)(TABLE),
    )
    outside = optax.partition({key: jaxops.lazy(tx) for key, tx in parts.items()}, labels)
    with pytest.raises(ValueError, match=r"inside jaxops\.lazy.*so too partition"):
        run(outside, TABLE, [grads])
    inside = jaxops.lazy(optax.partition(parts, labels))
    assert_close(run(inside, TABLE, [grads])[0], run(parts["table"], TABLE, [grads.to_dense()])[0])
