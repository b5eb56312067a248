"""PyTorch's contenders: sparse embeddings, on the kind of device that JAX uses."""

import itertools

import jax
import numpy as np
import torch
from harness import Bags, Contender, Work, queuing
from large_cases import Lookups

from contenders.with_jax import FIRST_SUM_OF_SQUARES, LR, init_params

DEVICE = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


def _tensor(x: object, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.tensor(x, dtype=dtype, device=DEVICE)


def _descend(loss: torch.Tensor, optimizers: list[torch.optim.Optimizer]) -> None:
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    torch.get_device_module(DEVICE).synchronize()


def training(work: Work) -> Contender:
    table, layer = map(_tensor, init_params(work).values())
    embedding = torch.nn.Embedding.from_pretrained(table, freeze=False, sparse=True)
    optimizers = [
        torch.optim.SparseAdam(embedding.parameters(), LR),
        torch.optim.Adam([layer.requires_grad_()], LR),
    ]

    def step(ids: torch.Tensor) -> None:
        left, right = embedding(ids).chunk(2)
        _descend(torch.nn.functional.softplus(((left @ layer) * right).sum(1)).mean(), optimizers)

    return Contender(step, (_tensor(ids, torch.int64) for ids in work.batches()))


def recommender(work: Bags) -> Contender:
    """For one table."""
    (table,), targets = map(_tensor, work.initial_tables()), _tensor(work.targets())
    bags = torch.nn.EmbeddingBag.from_pretrained(table, freeze=False, mode="sum", sparse=True)
    adagrad = torch.optim.Adagrad([bags.weight], LR, initial_accumulator_value=FIRST_SUM_OF_SQUARES)

    def step(ids: torch.Tensor) -> None:
        with torch.sparse.check_sparse_tensor_invariants(False):
            _descend(torch.nn.functional.mse_loss(bags(ids), targets, reduction="sum"), [adagrad])

    batches = (_tensor(ids, torch.int64) for (ids,) in work.batches())
    return Contender(step, batches, lambda: bags.weight.detach().cpu())


def lookups(work: Lookups, optimizer: str, depth: int) -> Contender:
    """The tables are one array, and the gradient of the looked-up rows is given."""
    is_pooled = max(work.lengths) > 1
    kind = torch.nn.EmbeddingBag if is_pooled else torch.nn.Embedding
    options = {"mode": "sum", "include_last_offset": True} if is_pooled else {}
    table = kind(sum(work.rows), work.width, sparse=True, device=DEVICE, **options)
    offsets = [_tensor(work.offsets(), torch.int64)] if is_pooled else []
    kinds = {"adam": torch.optim.SparseAdam, "sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}
    tx = kinds[optimizer](table.parameters(), LR)
    slopes = torch.randn(len(work.rows) * work.count, work.width, device=DEVICE)

    def start(ids: torch.Tensor) -> None:
        with torch.sparse.check_sparse_tensor_invariants(False):
            table(ids, *offsets).backward(slopes)
            tx.step()
        tx.zero_grad()

    batches = [_tensor(ids, torch.int64) for ids in itertools.islice(work.batches(), depth)]
    return queuing(start, torch.get_device_module(DEVICE).synchronize, batches)


def prepack(table: np.ndarray, bits: int) -> Contender:
    name = {8: "embedding_bag_byte_prepack", 4: "embedding_bag_4bit_prepack"}[bits]
    pack, weights = getattr(torch.ops.quantized, name), torch.tensor(table)
    return Contender(lambda _: pack(weights))
