"""One round of FedAvg (McMahan et al., 2017)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from fastforget.core.cohort import Cohort, Request, Summary, add_up
from fastforget.core.models import private_copy
from fastforget.core.shares import Shares, on_member
from fastforget.core.training import Sgd
from fastforget.core.updates import (
    Update,
    difference,
    mean_update,
    norm,
    weighted,
)


@on_member
def train_locally(model: nn.Module, shares: Shares, recipe: Sgd) -> Summary:
    if not len(shares.retain):
        return {}
    local = recipe.fit(private_copy(model), shares.retain, shares.generator, shares.member.name)
    return weighted(difference(local, model), len(shares.retain))


@dataclass
class Trace:
    """What FedRecovery and PGD need to have been kept about one client."""

    residual: Update = field(default_factory=dict)  # its pull on each round, times |round|²
    offset: Update = field(default_factory=dict)  # its last local model, less that round's mean
    share: float = 0.0  # of that round's weight


@dataclass
class History:
    traces: dict[int, Trace]
    energy: float = 0.0  # the sum of |round|²

    def record(
        self, mean: Update, total_weight: float, own: dict[int, tuple[Update, float]]
    ) -> None:
        energy = norm(mean) ** 2
        self.energy += energy
        for index, (update, weight) in own.items():
            trace, share = self.traces[index], weight / total_weight
            trace.offset = {name: update.get(name, 0) - step for name, step in mean.items()}
            trace.share = share
            pull = energy * share / max(1 - share, 1e-12)
            trace.residual = add_up(
                [trace.residual, {k: pull * x for k, x in trace.offset.items()}]
            )


@torch.no_grad()
def averaged_update(
    model: nn.Module,
    cohort: Cohort,
    request: Request,
    who: Sequence[int] | None = None,
    weights: Sequence[float] | None = None,
    history: History | None = None,
) -> tuple[Update, Summary]:
    """The mean of the members' updates, by their own weights or these, and their summed answers."""
    watched: dict[int, tuple[Update, float]] = {}

    def reweighted() -> Iterator[Summary]:
        for index, summary in cohort.answers(request, model, who):
            if summary and weights is not None:
                summary = weighted(mean_update(summary), weights[index])
            if summary and history is not None and index in history.traces:
                watched[index] = (mean_update(summary), float(summary["weight"]))
            yield summary

    total = add_up(reweighted())
    if not total.get("weight"):
        return {}, total
    update = mean_update(total)
    if history is not None:
        history.record(update, float(total["weight"]), watched)
    return update, total
