"""Random models and optimizers give the same run on offloaded tables as on the device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import jaxops
from tests.autodiff.models import loss_of, models
from tests.back_ends import needs_cuda, with_cuda_kernels
from tests.generated import floats, seeds
from tests.helpers import assert_close
from tests.training.test_offload import shapes_on_host
from tests.transforms.lazy.rules import rules
from tests.transforms.lazy.test_random_optimizers import IDS, NUM_ROWS, optimizer

pytestmark = [
    needs_cuda,
    pytest.mark.sweep,
    pytest.mark.usefixtures("standard_promotion"),
    pytest.mark.filterwarnings("ignore:.*(a pass over|pass row_axes|average of the weights)"),
]
few_examples = settings(max_examples=settings().max_examples // 4)


def assert_agree(runs, is_16_bit):
    """XLA may fuse a plain lookup into the model, and round differently there."""
    ours, plain = jax.device_get(runs)
    tolerance = 2**-5 if is_16_bit else 1e-4
    assert_close(ours, plain, tolerance, tolerance, equal_nan=True)


@few_examples
@given(models(), seeds, st.booleans())
def test_a_random_model(model, seed, is_lazy):
    assume("on_each_device" not in model.source)
    tx = optax.chain(optax.sgd(0.003, 0.5), optax.add_decayed_weights(-0.5))
    rng, with_aux = np.random.default_rng(seed), loss_of(model)
    params = model.values(rng, 0)[0]
    data = [(model.values(rng, share)[1], floats(rng, 23, 0)) for share in (0, 0, 0.1)]
    data[-1] = jax.tree.map(lambda x, y: x if x.dtype == np.int32 else y, data[-1], data[0])

    def trained(offload):
        options = {"has_aux": True, "offload": offload}
        trainer = jaxops.Trainer(
            with_aux, jaxops.lazy(tx) if is_lazy else tx, model.tables, **options
        )
        run, results = trainer.init(params), []
        assert bool(shapes_on_host(run)) == offload
        for batch in data:
            run, result = trainer.step(run, *batch)
            results.append(result)
        run, result = trainer.evaluate(run, model.function, data[0][0])
        return results, result, trainer.unwrap(run)

    with with_cuda_kernels():
        assert_agree([trained(True), trained(False)], model.is_16_bit)


@few_examples
@given(rules(), seeds)
def test_a_random_optimizer(rule, seed):
    rng = np.random.default_rng(seed)
    table, slopes = (floats(rng, (x, *rule.row), 0) for x in (NUM_ROWS, len(IDS)))
    extra = jax.device_put({"c": floats(rng, (1, *rule.row), 0), "k": floats(rng, (), 0)})
    inner = optimizer(rule)
    tx = optax.GradientTransformation(inner.init, lambda *args: inner.update(*args, **extra))

    def loss(table, ids):
        return jnp.sum(table.at[ids].get(mode="fill", fill_value=0) * slopes)

    def trained(offload):
        trainer = jaxops.Trainer(loss, jaxops.lazy(tx), True, offload=offload)
        run = trainer.init(table)
        for ids in (IDS, IDS // 2):
            run, _ = trainer.step(run, ids)
        return trainer.unwrap(run)

    with with_cuda_kernels():
        assert_agree([trained(True), trained(False)], "float16" in rule.source)
