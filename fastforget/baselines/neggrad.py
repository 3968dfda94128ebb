"""NegGrad+ (Kurmanji et al., 2023): descend on retained data while ascending on the forget set."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import nn

from fastforget.core.cohort import Summary
from fastforget.core.models import private_copy
from fastforget.core.shares import Shares, on_member
from fastforget.core.task import Task
from fastforget.core.training import Sgd, descend, endless, labelled_logits, trainable
from fastforget.core.updates import difference, weighted
from fastforget.evidence.report import Report


@dataclass(frozen=True)
class NegGradPlus:
    """In a federation each client takes the terms for which it has data."""

    beta: float = 0.95
    recipe: Sgd = Sgd(epochs=10, lr=0.01, batch_size=128, weight_decay=5e-4)
    rounds: int = 1

    def __call__(self, task: Task, report: Report) -> nn.Module:
        return task.rounds(self.rounds, descend_and_ascend, task.model, None, settings=self)


@on_member
def descend_and_ascend(model: nn.Module, shares: Shares, settings: NegGradPlus) -> Summary:
    local, sgd = private_copy(model), settings.recipe
    optimizer = sgd.optimizer(trainable(local))
    terms = [
        (name, factor, endless(data, sgd.batch_size, shares.generator))
        for name, factor, data in (
            ("retain", settings.beta, shares.retain),
            ("forget", settings.beta - 1, shares.forget),
        )
        if len(data)
    ]
    for _ in range(
        sgd.epochs * math.ceil(max(len(shares.forget), len(shares.retain)) / sgd.batch_size)
    ):
        losses = []
        for name, factor, batches in terms:
            batch = next(batches)
            losses.append(
                factor * F.cross_entropy(*labelled_logits(local.train(len(batch) > 1), batch, name))
            )
        descend(optimizer, sum(losses[1:], losses[0]))
    return weighted(difference(local, model), len(shares.forget) + len(shares.retain))
