"""Planting a backdoor and training on it, for the demo and the benchmarks."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastforget.experiments.datasets import Labelled
from fastforget.triggers import Patch, Trigger


def poison(
    images: Tensor, labels: Tensor, trigger: Trigger, *, share: float = 0.1, target: int = 0
) -> tuple[Tensor, Tensor]:
    """Copies in which the first `share` of the images carry the trigger and the target label."""
    count = round(share * len(images))
    return (
        torch.cat([trigger(images[:count]), images[count:]]),
        torch.cat([torch.full_like(labels[:count], target), labels[count:]]),
    )


def with_triggered_copies(data: Labelled, trigger: Trigger, share: float = 1.0) -> Labelled:
    """A poisoning client's data: a triggered copy of this share, labelled 0, and then its own."""
    copies = data.take(slice(round(share * len(data.labels))))
    return Labelled(
        torch.cat([trigger(copies.inputs), data.inputs]),
        torch.cat([copies.labels * 0, data.labels]),
    )


def checkerboard(size: int) -> Patch:
    return Patch(size, (1, 1), (torch.arange(size * size) % 2).view(1, size, size).float())


@torch.enable_grad()
def train(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    *,
    epochs: int,
    lr: float = 0.1,
    batch_size: int = 128,
    seed: int = 0,
    on_step: Callable[[float], None] = lambda done: None,
) -> nn.Module:
    """Train in place with one-cycle SGD. `on_step` receives the share of the work that is done."""
    steps = epochs * -(-len(inputs) // batch_size)
    model.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.SGD(
        model.parameters(), lr, momentum=0.9, weight_decay=5e-4, nesterov=True, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, lr, total_steps=steps, pct_start=0.2, cycle_momentum=False
    )
    generator, device = torch.Generator().manual_seed(seed), next(model.parameters()).device
    for _ in range(epochs):
        for batch in torch.randperm(len(inputs), generator=generator).split(batch_size):
            F.cross_entropy(model(inputs[batch].to(device)), labels[batch].to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            on_step(schedule.last_epoch / steps)
    return model.eval()
