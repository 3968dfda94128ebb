"""FedRecovery (Zhang et al., 2023): subtract a client's recorded pull, then add noise."""

from dataclasses import dataclass

import torch
from torch import nn

from fastforget.core.fedavg import Trace
from fastforget.core.task import Task
from fastforget.core.training import seeded
from fastforget.core.updates import moved
from fastforget.evidence.report import Report


def traces_of(task: Task, method: str) -> list[Trace]:
    """The leaving clients' histories, which a federation keeps only when asked to."""
    if not task.target.clients:
        raise ValueError(f"{method} forgets whole clients of a federation")
    history = task.past.history if task.past else None
    if history is None or not set(task.target.clients) <= history.traces.keys():
        raise ValueError(
            f"{method} needs a history of updates: train with "
            f"Federation(..., history={list(task.target.clients)})"
        )
    return [history.traces[client] for client in task.target.clients]


@dataclass(frozen=True)
class FedRecovery:
    """`scale` multiplies the correction, which is about one round's worth."""

    sigma: float = 0.0
    scale: float = 1.0

    def __call__(self, task: Task, report: Report) -> nn.Module:
        traces, model = traces_of(task, "FedRecovery"), task.model
        assert task.past is not None and task.past.history is not None
        weights = dict(model.named_parameters())  # a BatchNorm variance must not go negative
        for trace in traces:
            residual = {name: x for name, x in trace.residual.items() if name in weights}
            model = moved(model, residual, -self.scale / max(task.past.history.energy, 1e-30))
        with seeded(model, task.seed):
            return moved(
                model, {name: torch.randn_like(x) for name, x in weights.items()}, self.sigma
            )
