import importlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from tests.helpers import assert_close, normal, train_step

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.fixture(scope="module")
def fbgemm():
    with warnings.catch_warnings(action="ignore"):
        pytest.importorskip("fbgemm_gpu")
        return importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")


@pytest.mark.filterwarnings("ignore::UserWarning:(torch|fbgemm_gpu)")
@pytest.mark.parametrize("name", ["rowwise", "plain"])
def test_200_steps_of_weighted_bags_agree(fbgemm, name):
    """With no weight decay, which FBGEMM's CPU kernel ignores for float32 weights."""
    import torch

    rng, table, kinds = np.random.default_rng(0), normal(0, 50, 8), fbgemm.OptimType
    theirs = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(50, 8, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)],
        optimizer=kinds.EXACT_ADAGRAD if name == "plain" else kinds.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.05,
    )
    theirs.split_embedding_weights()[0].copy_(torch.tensor(np.asarray(table)))
    tx = jaxops.rowwise_adagrad(0.05)
    if name == "plain":
        tx = jaxops.lazy(optax.adagrad(0.05, 0, eps=0))

    def loss(table, batch):
        return jnp.sum((jaxops.embedding_bag(table, *batch) - 1) ** 2)

    step, state = jax.jit(train_step(loss, tx, True)), tx.init(table)
    for _ in range(200):
        ids, weights = rng.integers(50, size=(6, 4)), rng.random((6, 4), np.float32)
        table, state, _ = step(table, state, (ids, weights))
        pooled = theirs(
            torch.tensor(ids.ravel()), 4 * torch.arange(7), torch.tensor(weights.ravel())
        )
        ((pooled - 1) ** 2).sum().backward()
    assert_close(table, theirs.split_embedding_weights()[0].numpy(), atol=1e-5)
    assert_close(jax.tree.leaves(state)[-1], theirs.split_optimizer_states()[0][0].numpy())


@pytest.mark.filterwarnings("ignore::UserWarning:(torch|fbgemm_gpu)")
def test_weight_decay_is_the_decoupled_mode(fbgemm):
    """FBGEMM's CPU kernel applies it to float16 weights. Each step starts from equal weights."""
    import torch

    rng, ids = np.random.default_rng(0), np.arange(8)
    theirs = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(10, 8, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.5,
        weight_decay=0.25,
        weight_decay_mode=fbgemm.WeightDecayMode.DECOUPLE,
        weights_precision=fbgemm.SparseType.FP16,
        stochastic_rounding=False,
    )
    (weights,) = theirs.split_embedding_weights()
    weights.copy_(torch.tensor(np.asarray(normal(0, 10, 8))))
    tx = jaxops.rowwise_adagrad(0.5, weight_decay=0.25)
    state = tx.init(jnp.zeros((10, 8)))
    for _ in range(10):
        table, grad = jnp.array(weights.float().numpy()), rng.standard_normal((8, 8), np.float32)
        updates, state = tx.update(jaxops.RowSparse(ids, grad, (10, 8)), state, table)
        theirs(torch.tensor(ids), torch.arange(9)).backward(torch.tensor(grad))
        assert_close(table + updates, weights.float().numpy(), rtol=2**-10, atol=1e-6)
