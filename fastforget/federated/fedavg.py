"""One round of FedAvg (McMahan et al., 2017)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from fastforget.core.batches import Batch
from fastforget.core.cohort import Cohort, Member, Summary, add_up
from fastforget.core.models import anchor, private_copy
from fastforget.core.sources import Examples
from fastforget.core.training import Sgd, seeded
from fastforget.core.updates import (
    Update,
    check_fits,
    difference,
    mean_update,
    moved,
    norm,
    weighted,
)
from fastforget.instant.edit import Edit


def erased(data: Examples, erasure: Edit | None, model: nn.Module) -> Examples:
    """The data as a model sees it once it has forgotten some columns."""
    if erasure is None:
        return data
    like = anchor(model)
    erase = erasure.to(like.device)
    return data.mapped(lambda batch: Batch(erase(batch.inputs.to(like)), batch.labels))  # type: ignore[union-attr]


@dataclass(frozen=True)
class TrainRequest:
    recipe: Sgd
    seed: int
    round: int
    erasure: Edit | None = None

    def answer(self, model: nn.Module, member: Member) -> Summary:
        data = erased(member.kept(), self.erasure, model)
        if not len(data):
            return {}
        with seeded(model, self.seed, self.round, member.index) as generator:
            local = self.recipe.fit(private_copy(model), data, generator, member.name)
        return weighted(difference(local, model), len(data))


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


def fedavg_round(
    model: nn.Module,
    cohort: Cohort,
    request: TrainRequest,
    who: Sequence[int] | None = None,
    weights: Sequence[float] | None = None,
    history: History | None = None,
) -> nn.Module:
    """The next global model. Clients count by their number of examples, or by `weights`."""
    watched: dict[int, tuple[Update, float]] = {}

    def checked() -> Iterator[Summary]:
        for index, summary in cohort.answers(request, model, who):
            check_fits(summary, model, cohort.name(index))
            if summary and weights is not None:
                summary = weighted(mean_update(summary), weights[index])
            if summary and history is not None and index in history.traces:
                watched[index] = (mean_update(summary), float(summary["weight"]))
            yield summary

    with torch.no_grad():
        total = add_up(checked())
        if not total or not total["weight"]:
            return model
        update = mean_update(total)
        if history is not None:
            history.record(update, float(total["weight"]), watched)
        return moved(model, update)
