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
    """With no weight decay, which FBGEMM ignores on a CPU."""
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
