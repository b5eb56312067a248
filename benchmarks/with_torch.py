"""PyTorch's contender: a sparse embedding with SparseAdam."""

import torch
from harness import Contender, Work
from with_jax import LR, init_params


def training(work: Work) -> Contender:
    table, layer = map(torch.tensor, init_params(work).values())
    embedding = torch.nn.Embedding.from_pretrained(table, freeze=False, sparse=True)
    optimizers = [
        torch.optim.SparseAdam(embedding.parameters(), LR),
        torch.optim.Adam([layer.requires_grad_()], LR),
    ]

    def step(ids: torch.Tensor) -> None:
        left, right = embedding(ids).chunk(2)
        torch.nn.functional.softplus(((left @ layer) * right).sum(1)).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return Contender(step, (torch.tensor(ids, dtype=torch.int64) for ids in work.batches()))
