"""Both interpreters work with the settings that JAX means to make its defaults."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import _compat
from tests.helpers import assert_close, listed, make_mesh, normal, run, sweep

pytestmark = pytest.mark.usefixtures("standard_promotion")

TABLE, IDS = normal(0, 9, 4), jnp.array([3, 5, 3])
FLAGS = [x for x in ("jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3") if hasattr(jax.config, x)]


@pytest.fixture(
    params=sweep([[], *([flag] for flag in FLAGS), FLAGS], always=[FLAGS]), ids="+".join
)
def _flags(request):
    before = {flag: getattr(jax.config, flag) for flag in request.param}
    for flag in before:
        jax.config.update(flag, True)
    yield
    for flag, value in before.items():
        jax.config.update(flag, value)


def tripled(kind, fun=lambda x: x):
    """`fun` with a derivative that is not its own. A flag counts when this is made."""
    if kind == "jvp":
        wrapped = jax.custom_jvp(fun)
        wrapped.defjvp(lambda x, dx: (fun(*x), 3 * jax.jvp(fun, x, dx)[1]))
    else:
        wrapped = jax.custom_vjp(fun)
        wrapped.defvjp(lambda x: jax.vjp(fun, x), lambda back, g: back(3 * g))
    return wrapped


@pytest.mark.usefixtures("_flags")
def test_sparse_gradients():
    @jax.checkpoint
    def loss(table):
        rows = tripled("jvp")(checkpoint_name(table, "table")[IDS])
        unused = jax.checkpoint(lambda t: (t[0], t[7]))(table)[0]
        return jnp.sum(jnp.sin(tripled("vjp")(rows))) + unused.sum()

    rows = jaxops.sparse_grad(loss, True)(TABLE)
    assert_close(rows, jax.grad(loss)(TABLE))
    assert listed(rows) == {0, 3, 5}
    for kind in ("jvp", "vjp"):
        with pytest.raises(ValueError, match=f"look rows up outside the custom_{kind} function"):
            jaxops.sparse_grad(tripled(kind, lambda t: t[IDS].sum()), True)(TABLE)


@pytest.mark.usefixtures("_flags")
def test_lazy():
    def normalize(g):
        return g / jnp.linalg.norm(g)

    def steps(fun, wrap, grads):
        inner = optax.chain(optax.adam(0.1, eps=0), optax.stateless(lambda g, _: fun(g)))
        return run(wrap(inner), TABLE[: grads.shape[0]], [grads])[0]

    # Adam makes NaN of the padding, so a reduction without a mask would show.
    grads = jaxops.RowSparse([0, 1, 0, jaxops.PAD], normal(1, 4, 4), (2, 4))
    for fun in (jax.checkpoint(normalize), tripled("jvp", jnp.sin), tripled("vjp", jnp.sin)):
        assert_close(steps(fun, jaxops.lazy, grads), steps(fun, lambda x: x, grads.to_dense()))
    for kind in ("jvp", "vjp"):
        with pytest.raises(ValueError, match="combines rows inside"):
            steps(tripled(kind, normalize), jaxops.lazy, grads)


def equations(closed, name):
    for eqn in _compat.open_jaxpr(closed)[0].eqns:
        if _compat.name_of(eqn).lower().startswith(name):
            yield eqn
        for body in _compat.bodies(eqn):
            yield from equations(body, name)


def only_on_a_tpu(x):
    call = jax.custom_jvp(jax.ffi.ffi_call("nowhere", jax.ShapeDtypeStruct(x.shape, x.dtype)))
    call.defjvp(lambda x, dx: (call(*x), *dx))
    return call(x)


def test_a_branch_for_another_platform_is_not_compiled():
    def loss(table):
        return lax.platform_dependent(
            tpu=lambda: only_on_a_tpu(table[IDS]), default=lambda: table[IDS]
        ).sum()

    ours = jax.jit(jaxops.value_and_sparse_grad(loss, True))(TABLE)
    assert_close(ours, jax.jit(jax.value_and_grad(loss))(TABLE))
    assert "nowhere" not in jax.jit(jaxops.value_and_sparse_grad(loss, True)).lower(TABLE).as_text()

    def update(g, _):
        return g / lax.platform_dependent(tpu=lambda: only_on_a_tpu(g.sum()), default=g.sum)

    grads = jaxops.RowSparse(IDS, jnp.ones(3), (9,))
    updates, _ = jaxops.lazy(optax.stateless(update)).update(grads, optax.EmptyState())
    assert_close(updates, grads.to_dense() / 3)


@pytest.mark.usefixtures("_flags")
def test_rebuilt_control_flow_keeps_its_parameters():
    policy = jax.checkpoint_policies.dots_saveable

    def loss(table):
        read = jax.checkpoint(lambda i: jnp.sin(table[i]).sum(), policy=policy, prevent_cse=False)
        return lax.scan(lambda c, i: (c + read(i), None), 0.0, IDS, reverse=True, unroll=3)[0]

    theirs, ours = (
        jax.make_jaxpr(fun)(TABLE) for fun in (jax.grad(loss), jaxops.sparse_grad(loss, True))
    )
    for name, keys in [("scan", ("reverse", "unroll")), ("remat", ("policy", "prevent_cse"))]:
        found = [
            {tuple(_compat.params_of(eqn).get(key) for key in keys) for eqn in equations(x, name)}
            for x in (ours, theirs)
        ]
        assert found[0] == found[1]


def test_an_inner_jit_keeps_its_shardings():
    sharding = NamedSharding(make_mesh((4,), ("x",), (AxisType.Auto,)), P(None, "x"))
    read = jax.jit(lambda table: table[IDS], out_shardings=sharding)
    grad_fn = jaxops.sparse_grad(lambda t: (read(t).sum(), read(t)), True, has_aux=True)
    rows, aux = jax.jit(grad_fn)(TABLE)
    assert aux.sharding.is_equivalent_to(sharding, 2)
    assert listed(rows) == {3, 5}


def test_control_flow_has_no_parameter_that_is_not_known():
    known = {
        "scan": "jaxpr length reverse unroll num_consts num_carry ft_in ft_out",
        "remat": "jaxpr policy prevent_cse differentiated",
        "jit": """jaxpr name inline keep_unused donated_invars in_shardings out_shardings in_layouts
            out_layouts ctx_mesh compiler_options_kvs""",
    }
    fun = jax.jit(jax.checkpoint(lambda x: lax.scan(lambda c, x: (c + x, x), 0.0, x)))
    closed = jax.make_jaxpr(fun)(jnp.ones(2))
    for name, params in known.items():
        assert set(_compat.params_of(next(equations(closed, name)))) <= set(params.split())


@pytest.mark.usefixtures("_flags")
def test_padding_of_raw_ids():
    def loss(table, word):
        return tripled("vjp")(jax.checkpoint(lambda table: table[word])(table)).sum()

    raw_ids = jaxops.RawIds("word", True, pad=0, initializer=jax.nn.initializers.ones)
    trainer = jaxops.Trainer(loss, jaxops.lazy(optax.sgd(1.0)), True, raw_ids=raw_ids)
    run, value = trainer.step(trainer.init(jnp.zeros(9)), word=jaxops.as_keys([0, 5]))
    assert (value, trainer.params(run).tolist()) == (1, [-2, *[0] * 7, 1])
