"""FBGEMM's contender: its table-batched bags, with the optimizer fused into the backward pass."""

import fbgemm_gpu.split_table_batched_embeddings_ops_training as fbgemm
import torch
from harness import Bags, Contender

from contenders.with_jax import FIRST_SUM_OF_SQUARES, LR


def recommender(work: Bags, rowwise: bool) -> Contender:
    kinds = fbgemm.OptimType
    table = work.rows, work.width, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    bags = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [table] * work.tables,
        optimizer=kinds.EXACT_ROWWISE_ADAGRAD if rowwise else kinds.EXACT_ADAGRAD,
        learning_rate=LR,
    )
    for weights, values in zip(bags.split_embedding_weights(), work.initial_tables(), strict=True):
        weights.copy_(torch.from_numpy(values))
    for (sum_of_squares,) in bags.split_optimizer_states():
        sum_of_squares.fill_(FIRST_SUM_OF_SQUARES)
    offsets = work.length * torch.arange(work.tables * work.count + 1)
    targets = torch.tensor(work.targets())

    def step(ids: torch.Tensor) -> None:
        torch.nn.functional.mse_loss(bags(ids, offsets), targets, reduction="sum").backward()

    batches = (torch.tensor(ids.ravel(), dtype=torch.int64) for ids in work.batches())
    return Contender(step, batches, lambda: bags.split_embedding_weights()[-1])
