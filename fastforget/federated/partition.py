"""Splitting a data set among clients. Each function returns one tensor of indices a client."""

import numpy as np
import torch
from torch import Tensor

from fastforget.ops.checks import check_count, check_number

__all__ = ["dirichlet", "iid"]


def iid(examples: int, clients: int, *, seed: int = 0) -> list[Tensor]:
    """Random shares of equal size."""
    check_count("examples", examples)
    check_count("clients", clients, high=examples)
    order = torch.randperm(examples, generator=torch.Generator().manual_seed(seed))
    return list(order.tensor_split(clients))


def dirichlet(labels: Tensor, clients: int, alpha: float = 0.5, *, seed: int = 0) -> list[Tensor]:
    """Each class is shared out in Dirichlet(alpha) proportions; a small alpha is uneven.

    Every client gets at least one example.
    """
    labels = torch.as_tensor(labels).cpu()
    check_count("clients", clients, high=len(labels))
    check_number("alpha", alpha, low=1e-3)
    random = np.random.default_rng(seed)
    order = torch.from_numpy(random.permutation(len(labels)))
    owners = torch.arange(len(labels))  # the first `clients` examples keep these owners
    for label in labels.unique():
        members = (labels[order[clients:]] == label).nonzero()[:, 0] + clients
        counts = random.multinomial(len(members), random.dirichlet([alpha] * clients))
        owners[members] = torch.arange(clients).repeat_interleave(torch.from_numpy(counts))
    return list(order[owners.argsort(stable=True)].split(owners.bincount().tolist()))
