"""FBGEMM's contenders: its table-batched bags, with the optimizer fused into the backward pass."""

import itertools

import fbgemm_gpu.split_table_batched_embeddings_ops_training as fbgemm
import torch
from harness import Bags, Contender, queuing
from large_cases import Lookups

from contenders.with_jax import FIRST_SUM_OF_SQUARES, LR
from contenders.with_torch import DEVICE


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


def lookups(work: Lookups, optimizer: str, depth: int) -> Contender:
    """The gradient of the looked-up rows is given. Its Adagrad is the row-wise one."""
    kinds, is_pooled = fbgemm.OptimType, max(work.lengths) > 1
    place = fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA
    if DEVICE == "cpu":
        place = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    names = {"adam": kinds.ADAM, "sgd": kinds.EXACT_SGD, "adagrad": kinds.EXACT_ROWWISE_ADAGRAD}
    tables = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, work.width, *place) for rows in work.rows],
        optimizer=names[optimizer],
        learning_rate=LR,
        pooling_mode=fbgemm.PoolingMode.SUM if is_pooled else fbgemm.PoolingMode.NONE,
    )
    offsets = torch.tensor(work.offsets(), device=DEVICE)
    all_ids = itertools.islice(work.own_ids(), depth)
    batches = [torch.tensor(x, dtype=torch.int64, device=DEVICE) for x in all_ids]
    slopes = torch.randn_like(tables(batches[0], offsets))
    wait = torch.get_device_module(DEVICE).synchronize
    return queuing(lambda ids: tables(ids, offsets).backward(slopes), wait, batches)
