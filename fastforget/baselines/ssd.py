"""Selective synaptic dampening (Foster et al., 2024): shrink what the forget set leans on."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from fastforget.core.cohort import Summary, add_up
from fastforget.core.models import private_copy
from fastforget.core.shares import Shares, on_member
from fastforget.core.task import Task
from fastforget.core.training import epoch, labelled_logits, trainable
from fastforget.evidence.report import Report


@dataclass(frozen=True)
class SSD:
    alpha: float = 10.0
    dampening: float = 1.0
    batch_size: int = 128

    def __call__(self, task: Task, report: Report) -> nn.Module:
        total = task.total(importance, task.model, None, batch_size=self.batch_size)
        model = private_copy(task.model)
        for index, weight in enumerate(trainable(model)):
            forget = total[f"forget/{index}"] / total["forget/batches"]
            whole = total[f"forget/{index}"] + total[f"retain/{index}"]
            whole /= total["forget/batches"] + total["retain/batches"]
            factor = torch.where(
                forget > self.alpha * whole, (self.dampening * whole / forget).clamp(max=1), 1
            )
            weight.detach().mul_(factor.to(weight))
        return model


@on_member
def importance(model: nn.Module, shares: Shares, batch_size: int) -> Summary:
    """Sums of squared batch gradients."""
    model = private_copy(model)
    total: Summary = {}
    weights = trainable(model)
    for name, data in (("forget", shares.forget), ("retain", shares.retain)):
        for batch in epoch(data, batch_size, shares.generator):
            loss = F.cross_entropy(*labelled_logits(model, batch, name))
            grads = torch.autograd.grad(loss, weights, materialize_grads=True)
            squares = {f"{name}/{index}": grad.float().square() for index, grad in enumerate(grads)}
            total = add_up([total, squares | {f"{name}/batches": torch.ones(())}])
    return total
