"""Ferrari (Gu et al., 2024): lower the logits' sensitivity to noise on a feature's location."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastforget.core.batches import apply_trigger
from fastforget.core.cohort import Summary
from fastforget.core.models import logits_of, private_copy
from fastforget.core.shares import Shares, Target, on_member
from fastforget.core.task import Task
from fastforget.core.training import descend, trainable
from fastforget.core.updates import difference, weighted
from fastforget.evidence.report import Report


@dataclass(frozen=True, eq=False)
class Ferrari:
    """`mask` marks the feature in an input. For a trigger or columns it is found from those.

    The authors' code leaves BatchNorm in training mode; set `training_mode` to do the same.
    """

    lr: float = 1e-5
    draws: int = 20
    batch_size: int = 128
    mask: Tensor | None = None
    training_mode: bool = False

    def __call__(self, task: Task, report: Report) -> nn.Module:
        if self.mask is None and not task.target.columns and task.target.attacked is None:
            raise ValueError(
                "Ferrari forgets a feature, so it needs Ferrari(mask=...) to locate it"
            )
        return task.rounds(
            1, desensitise, task.model, task.leaving, settings=self, target=task.target
        )


def _mask(settings: Ferrari, shares: Shares, target: Target) -> Tensor:
    if settings.mask is not None:
        return settings.mask
    batch = next(shares.retain.batches())
    if target.columns:
        return target.column_mask(batch)
    assert shares.member.trigger is not None
    return torch.ne(apply_trigger(shares.member.trigger, batch, "data").inputs, batch.inputs).any(0)  # type: ignore[arg-type]


@on_member
def desensitise(model: nn.Module, shares: Shares, settings: Ferrari, target: Target) -> Summary:
    data = shares.member.kept() if target.columns else shares.forget
    if not len(data):
        return {}
    local = private_copy(model).train(settings.training_mode)
    optimizer = torch.optim.SGD(trainable(local), settings.lr)
    for number, batch in enumerate(data.batches(settings.batch_size)):
        x = batch.inputs
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise ValueError("Ferrari needs inputs that are one floating-point tensor")
        if number == 0:
            mask = _mask(settings, shares, target).to(x)
        with torch.no_grad():
            noises = [
                mask * torch.randn_like(x) * (0.05 + 0.95 * torch.rand(()))
                for _ in range(settings.draws)
            ]
            moved = torch.stack([logits_of(local, x + noise) for noise in noises])
            sizes = torch.stack(noises).flatten(2).norm(dim=2).to(moved)
        descend(optimizer, ((logits_of(local, x) - moved).norm(dim=2) / sizes).mean(0).sum())
    return weighted(difference(local, model), len(data))
