"""CONFUSE as printed."""

from dataclasses import dataclass

import torch
from torch import nn

from fastforget.core.cohort import Summary
from fastforget.core.fedavg import averaged_update, train_locally
from fastforget.core.models import private_copy
from fastforget.core.shares import Shares, on_member
from fastforget.core.task import Task
from fastforget.core.training import Sgd, descend, epoch, labelled_logits, mean_gradient, trainable
from fastforget.core.updates import difference, moved, weighted
from fastforget.evidence.report import Report
from fastforget.ops.checks import check_choice, check_count
from fastforget.ops.confusion import confusion_loss
from fastforget.ops.mask import RULES, saliency_mask
from fastforget.ops.optimizers import MaskedSGD


@dataclass(frozen=True)
class Confuse:
    """Masked descent on the confusion loss (Eq. 2 to 5), averaged like any other round.

    With `others_train`, clients with nothing to forget train as usual in those rounds.
    `recovery` more rounds without the forgotten data follow; the paper has none.
    """

    rounds: int = 3
    rule: str = "sigmoid"
    gamma: float = 0.1
    tau: float = 0.1
    keep: float = 0.5
    local: Sgd = Sgd(lr=0.01, momentum=0.0, batch_size=64)
    others_train: bool = True
    recovery: int = 0

    def __post_init__(self) -> None:
        check_count("rounds", self.rounds)
        check_count("recovery", self.recovery, low=0)
        check_choice("rule", self.rule, RULES)

    def __call__(self, task: Task, report: Report) -> nn.Module:
        model, who = task.model, None if self.others_train else task.leaving
        recipe = task.past.recipe if task.past else self.local
        for _ in range(self.rounds):
            request = task.call(confuse_locally, settings=self, recipe=recipe)
            update, total = averaged_update(model, task.cohort, request, who)
            model = moved(model, update)
            if "masks" in total:
                report.facts["mask density"] = float(total["density"] / total["masks"])
        return task.trained(model, self.recovery)


@on_member
def confuse_locally(model: nn.Module, shares: Shares, settings: Confuse, recipe: Sgd) -> Summary:
    if not len(shares.forget):
        return train_locally(model, shares, recipe)
    local, sgd = private_copy(model), settings.local
    weights, grads = trainable(local), mean_gradient(local, shares.forget, "forget")
    rule = {"gamma": settings.gamma, "tau": settings.tau, "keep": settings.keep}
    mask = saliency_mask(grads, settings.rule, generator=shares.generator, **rule)
    optimizer = MaskedSGD(weights, mask, sgd.lr, sgd.momentum, sgd.weight_decay)
    for _ in range(sgd.epochs):
        for batch in epoch(shares.forget, sgd.batch_size, shares.generator):
            descend(optimizer, confusion_loss(*labelled_logits(local, batch, "forget")))
    counts = {"density": torch.tensor(mask.density, dtype=torch.float64), "masks": torch.ones(())}
    return weighted(difference(local, model), len(shares.forget) + len(shares.retain)) | counts
