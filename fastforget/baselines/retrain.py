"""Training again without the forgotten data: the result that the others approximate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from fastforget.core.cohort import Alone
from fastforget.core.models import private_copy
from fastforget.core.sources import as_dataset
from fastforget.core.task import Task
from fastforget.core.training import Sgd, seeded
from fastforget.evidence.report import Report


def reinitialised(model: nn.Module, seed: int) -> nn.Module:
    """A copy with fresh weights. Any weight that survived would carry the old data with it."""
    fresh = private_copy(model)
    with seeded(fresh, seed):
        for module in fresh.modules():
            reset = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
            if reset is not None:
                reset()
                continue
            for weight in module.parameters(recurse=False):
                if weight.dim() > 1:
                    nn.init.normal_(weight, std=0.02)
                else:  # a gain starts at 1 and a shift at 0
                    nn.init.constant_(weight, float(weight.detach().mean().round()))
    return fresh


@dataclass(frozen=True)
class Retrain:
    """From fresh weights, with the federation's rounds and recipe unless others are given.

    Centrally, pass your own `train`, which takes the retained Dataset and returns a model.
    """

    rounds: int | None = None
    recipe: Sgd | None = None
    start: nn.Module | None = None  # such as the pretrained weights that training began from
    train: Callable[[Dataset[Any]], nn.Module] | None = None

    def __call__(self, task: Task, report: Report) -> nn.Module:
        if self.train is not None:
            if not isinstance(task.cohort, Alone):
                raise ValueError(
                    "Retrain(train=...) is for central use; a federation retrains itself"
                )
            with seeded(task.model, task.seed):
                return private_copy(
                    self.train(as_dataset(task.target.split(task.cohort.member)[1]))
                )
        rounds = self.rounds or (task.past.rounds if task.past else 20)
        return task.trained(self.start or reinitialised(task.model, task.seed), rounds, self.recipe)
