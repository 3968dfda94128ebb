"""Goldfish (Wang et al., 2024), in its released form: a fresh student, taught by the old model."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastforget.baselines.retrain import reinitialised
from fastforget.core.cohort import Summary
from fastforget.core.models import logits_of, private_copy
from fastforget.core.shares import Shares, on_member
from fastforget.core.task import Task
from fastforget.core.training import Sgd, descend, epoch, labelled_logits, trainable
from fastforget.core.updates import Update, difference, moved, weighted
from fastforget.evidence.report import Report


@dataclass(frozen=True)
class Goldfish:
    """Clients count by their size; the paper weighs them by accuracy on server test data."""

    rounds: int = 10
    recipe: Sgd = Sgd(lr=0.05, batch_size=64, weight_decay=1e-4)
    temperature: float = 3.0
    start: nn.Module | None = None  # the student's first weights, if not fresh ones

    def __call__(self, task: Task, report: Report) -> nn.Module:
        student = self.start or reinitialised(task.model, task.seed)
        for _ in range(self.rounds):
            student = task.rounds(
                1,
                distil,
                student,
                None,
                settings=replace(self, start=None),
                to_teacher=difference(task.model, student),
            )
        return student


def _forget_loss(logits: Tensor, labels: Tensor) -> Tensor:
    p, q = logits.softmax(1), (1 + 9.0 * F.one_hot(labels, logits.shape[1])).softmax(1)
    entropy = -(p * logits.log_softmax(1)).sum(1).mean()
    return (
        0.1 * (p * q).sum(1).mean() + 0.05 * entropy + 0.25 * (logits.var(1).mean() + 1e-12) ** 0.1
    )


@on_member
def distil(model: nn.Module, shares: Shares, settings: Goldfish, to_teacher: Update) -> Summary:
    teacher, student, sgd = moved(model, to_teacher), private_copy(model).train(), settings.recipe
    optimizer = sgd.optimizer(trainable(student))
    for _ in range(sgd.epochs):
        for batch in epoch(shares.forget, sgd.batch_size, shares.generator):
            descend(
                optimizer,
                _forget_loss(*labelled_logits(student.train(len(batch) > 1), batch, "forget")),
            )
        for batch in epoch(shares.retain, sgd.batch_size, shares.generator):
            logits, labels = labelled_logits(student.train(len(batch) > 1), batch, "retain")
            with torch.no_grad():
                t = (logits_of(teacher, batch.inputs) / settings.temperature).log_softmax(1)
            s = (logits / settings.temperature).log_softmax(1)
            symmetric = ((t.exp() - s.exp()) * (t - s)).sum(1).mean() / 2
            descend(optimizer, (F.cross_entropy(logits, labels) + symmetric) / 2)
    return weighted(difference(student, model), len(shares.forget) + len(shares.retain))
