"""Training on, with the retained data alone."""

from dataclasses import dataclass

from torch import nn

from fastforget.core.task import Task
from fastforget.core.training import Sgd
from fastforget.evidence.report import Report


@dataclass(frozen=True)
class FineTune:
    rounds: int = 10
    recipe: Sgd | None = None  # the federation's own, or SGD at 0.01

    def __call__(self, task: Task, report: Report) -> nn.Module:
        return task.trained(task.model, self.rounds, self.recipe)
