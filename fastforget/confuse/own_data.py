"""How a member runs a model on its own examples while it takes steps."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastforget.core.shares import Shares
from fastforget.core.sources import Examples
from fastforget.core.training import endless, labelled_logits


@torch.no_grad()
def outputs(model: nn.Module, data: Examples) -> tuple[Tensor, Tensor]:
    logits, labels = zip(
        *(labelled_logits(model, batch, "forget") for batch in data.batches()), strict=True
    )
    return torch.cat(logits), torch.cat(labels)


def position_batches(count: int, size: int, generator: torch.Generator) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(count, generator=generator).tensor_split(-(-count // size))


def logits_at(model: nn.Module, data: Examples, positions: Tensor) -> Tensor:
    return labelled_logits(model, data.fetch(data.indices[positions]), "forget")[0]


def holding_loss(
    model: nn.Module, local: nn.Module, shares: Shares, gone: Sequence[int] = ()
) -> Callable[[], Tensor]:
    """A loss that keeps the answers on the member's retained data, if it has any."""
    batches = endless(shares.retain, 96, shares.generator)

    def loss() -> Tensor:
        if (batch := next(batches, None)) is None:
            return torch.zeros(())
        with torch.no_grad():
            wanted = labelled_logits(model, batch, "retain")[0]
            wanted[:, list(gone)] = -torch.inf
        return 4 * F.cross_entropy(
            labelled_logits(local, batch, "retain")[0] / 2, (wanted / 2).softmax(1)
        )

    return loss
