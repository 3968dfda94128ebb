"""Projected gradient ascent (Halimi et al., 2022), then a few rounds without the client."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from fastforget.baselines.fedrecovery import traces_of
from fastforget.baselines.retrain import reinitialised
from fastforget.core.cohort import Summary
from fastforget.core.models import private_copy
from fastforget.core.shares import Shares, on_member
from fastforget.core.task import Task
from fastforget.core.training import Sgd, epoch, labelled_logits, trainable
from fastforget.core.updates import difference, moved, norm, weighted
from fastforget.evidence.report import Report


@dataclass(frozen=True)
class PGD:
    """Ascent stops when a batch's accuracy falls to `stop_at`, as in the paper's first version.

    Its later rule, a distance from the client's last model, suits only one network.
    """

    ascent: Sgd = Sgd(epochs=5, lr=0.01, batch_size=128)
    stop_at: float = 0.12
    rounds: int = 2

    def __call__(self, task: Task, report: Report) -> nn.Module:
        reference, traces = task.model, traces_of(task, "PGD")
        weights, rest = dict(reference.named_parameters()), 1 - sum(t.share for t in traces)
        for trace in traces:  # the mean of the other clients' last models
            offset = {name: x for name, x in trace.offset.items() if name in weights}
            reference = moved(reference, offset, -trace.share / max(rest, 1e-12))
        squares = [_distance(reinitialised(reference, seed), reference) ** 2 for seed in range(10)]
        radius = (sum(squares) / 30) ** 0.5
        model = task.rounds(1, ascend, reference, task.leaving, settings=self, radius=radius)
        return task.trained(model, self.rounds)


def _distance(model: nn.Module, other: nn.Module) -> float:
    return norm(
        {
            n: a.detach() - b.detach()
            for (n, a), b in zip(model.named_parameters(), other.parameters(), strict=True)
        }
    )


@on_member
def ascend(model: nn.Module, shares: Shares, settings: PGD, radius: float) -> Summary:
    local, sgd = private_copy(model), settings.ascent
    optimizer = sgd.optimizer(trainable(local))
    for batch in (
        b for _ in range(sgd.epochs) for b in epoch(shares.forget, sgd.batch_size, shares.generator)
    ):
        logits, labels = labelled_logits(local, batch, "forget")
        if (logits.argmax(1) == labels).float().mean() <= settings.stop_at:
            break
        (-F.cross_entropy(logits, labels)).backward()
        nn.utils.clip_grad_norm_(local.parameters(), 5.0)
        optimizer.step()
        optimizer.zero_grad()
        if (distance := _distance(local, model)) > radius:
            with torch.no_grad():
                for weight, center in zip(local.parameters(), model.parameters(), strict=True):
                    weight.lerp_(center, 1 - radius / distance)
    return weighted(difference(local, model), len(shares.forget))
