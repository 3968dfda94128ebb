"""SalUn (Fan et al., 2024): random labels on the forget set, inside a saliency mask."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from fastforget.core.cohort import Summary
from fastforget.core.models import private_copy
from fastforget.core.shares import Shares, on_member
from fastforget.core.task import Task
from fastforget.core.training import Sgd, descend, epoch, labelled_logits, mean_gradient, trainable
from fastforget.core.updates import difference, weighted
from fastforget.evidence.report import Report
from fastforget.ops.mask import SaliencyMask, saliency_mask
from fastforget.ops.optimizers import MaskedSGD


@dataclass(frozen=True)
class SalUn:
    """In a federation each of `rounds` runs the recipe on every client and averages."""

    recipe: Sgd = Sgd(epochs=10, lr=0.013, batch_size=256, weight_decay=5e-4)
    keep: float = 0.5
    rounds: int = 1

    def __call__(self, task: Task, report: Report) -> nn.Module:
        total = task.total(forget_gradient, task.model, task.leaving)
        grads = [total.get(str(index)) for index in range(len(trainable(task.model)))]
        mask = saliency_mask(grads, "top", keep=self.keep)
        report.facts["mask density"] = mask.density
        return task.rounds(self.rounds, relabel, task.model, None, recipe=self.recipe, mask=mask)


@on_member
def forget_gradient(model: nn.Module, shares: Shares) -> Summary:
    grads = mean_gradient(private_copy(model), shares.forget, "forget")
    return {
        str(index): grad * len(shares.forget)
        for index, grad in enumerate(grads)
        if grad is not None
    }


@on_member
def relabel(model: nn.Module, shares: Shares, recipe: Sgd, mask: SaliencyMask) -> Summary:
    local = private_copy(model)
    optimizer = MaskedSGD(trainable(local), mask, recipe.lr, recipe.momentum, recipe.weight_decay)
    for _ in range(recipe.epochs):
        for name, data in (("forget", shares.forget), ("retain", shares.retain)):
            for batch in epoch(data, recipe.batch_size, shares.generator):
                logits, labels = labelled_logits(local.train(len(batch) > 1), batch, name)
                labels = torch.randint_like(labels, logits.shape[1]) if name == "forget" else labels
                descend(optimizer, F.cross_entropy(logits, labels))
    return weighted(difference(local, model), len(shares.forget) + len(shares.retain))
