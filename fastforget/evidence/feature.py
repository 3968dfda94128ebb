"""Whether predictions still depend on some columns, and how well those can still be read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastforget.core.anatomy import Anatomy
from fastforget.core.batches import Batch
from fastforget.core.cohort import Summary, add_up, section
from fastforget.core.columns import table_of
from fastforget.core.models import logits_of
from fastforget.core.moments import Moments, accumulate, zero_sums
from fastforget.core.sites import recorded
from fastforget.core.sources import Examples, labels_of
from fastforget.evidence.histogram import Roc, histogram
from fastforget.evidence.report import Report
from fastforget.evidence.tally import Figure, Tally, count

MOST_VALUES = 8


def spread_out(values: Tensor) -> Tensor:
    """A few of these sorted rows, from the first to the last."""
    return values[torch.linspace(0, len(values) - 1, min(len(values), MOST_VALUES)).long()]


def flips(model: nn.Module, x: Tensor, columns: Sequence[int], values: Tensor) -> Tensor:
    """How many predictions change when the columns take any of these rows of values."""
    index = torch.tensor(columns, device=x.device)
    before = logits_of(model, x).argmax(1)
    changed = torch.zeros_like(before, dtype=torch.bool)
    for value in values.to(x):
        changed |= (
            logits_of(model, x.index_copy(1, index, value.expand(len(x), -1))).argmax(1) != before
        )
    return changed.sum().cpu()


def add_flips(report: Report, counts: Mapping[str, Tensor], total: int) -> None:
    for column, changed in counts.items():
        report.add("predictions that flip with the feature", column, Figure.rate(changed, total))
    if counts["unlearned"]:
        report.failures.append(
            f"{int(counts['unlearned'])} predictions still depend on the feature"
        )


class FeatureAudit:
    """`reduce` sums a summary over ranks, and `gather` lists every rank's value."""

    def __init__(
        self,
        models: Mapping[str, nn.Module],
        test: Examples,
        columns: Sequence[int],
        reduce: Callable[[Summary], Summary],
        gather: Callable[[Any], list[Any]],
    ) -> None:
        self.models, self.test, self.columns, self.reduce = models, test, list(columns), reduce
        own = [
            table_of(batch, "test")[:, self.columns].cpu().unique(dim=0) for batch in test.batches()
        ]
        values = torch.cat([part for parts in gather(own) for part in parts]).unique(dim=0)
        self.categorical = len(values) <= MOST_VALUES
        self.values = spread_out(values)
        self.middle = values[:, 0].median()

    def groups(self, x: Tensor) -> Tensor:
        """By value, or either side of the middle value of the first column if there are many."""
        own = x[:, self.columns].cpu()
        if self.categorical:
            return (own[:, None] == self.values).all(2).int().argmax(1)
        return (own[:, 0] > self.middle).long()

    def group_name(self, group: int) -> str:
        if not self.categorical:
            return f"feature {'>' if group else '<='} {self.middle:.3g}"
        return "feature = " + " ".join(f"{value:.3g}" for value in self.values[group].tolist())

    def _views(self, batch: Batch) -> Iterator[tuple[str, Tensor, Tensor | None]]:
        """What a probe may read: the other columns, and each model's last features."""
        x = table_of(batch, "test")
        yield "inputs", x.index_fill(1, torch.tensor(self.columns, device=x.device), 0).cpu(), None
        for column, model in self.models.items():
            with recorded(model, Anatomy(model, batch).head()) as seen:
                logits = logits_of(model, x)
            yield column, seen[0].flatten(1).float().cpu(), logits

    def _first_pass(self, batch: Batch) -> Summary:
        x = table_of(batch, "test")
        groups, fitting, found = self.groups(x), batch.digests() % 2 == 0, {}
        for view, features, logits in self._views(batch):
            sums = found[f"probe/{view}"] = zero_sums(
                width=features.shape[1] + 1, device=features.device
            )
            accumulate(sums, torch.cat([features, groups[:, None] == 0], 1)[fitting])
            if logits is not None:
                found[f"flips/{view}"] = flips(self.models[view], x, self.columns, self.values)
                labels, logits = labels_of(batch, logits.shape[1], "test").cpu(), logits.cpu()
                for group in groups.unique().tolist():
                    found[f"group/{group}/{view}"] = count(
                        labels[groups == group], logits[groups == group]
                    )
        return found | {"examples": torch.tensor(len(batch))}

    def _second_pass(self, batch: Batch, probes: Mapping[str, tuple[Tensor, Tensor]]) -> Summary:
        first, unseen = self.groups(table_of(batch, "test")) == 0, batch.digests() % 2 == 1
        return {
            view: histogram(
                20 * ((features - probes[view][0]) @ probes[view][1])[unseen],
                first[unseen].long(),
                2,
            )
            for view, features, _ in self._views(batch)
        }

    def add_to(self, report: Report) -> None:
        summary = self.reduce(add_up(map(self._first_pass, self.test.batches())))
        add_flips(report, section(summary, "flips"), int(summary["examples"]))
        for group in range(MOST_VALUES):
            name = self.group_name(group) if section(summary, f"group/{group}") else ""
            for column, counts in section(summary, f"group/{group}").items():
                tally = Tally(counts)
                if len(tally.examples) == 2:
                    report.add(f"TPR, {name}", column, tally.accuracy(1))
                    report.add(f"FPR, {name}", column, tally.mistaken_for(1))
                else:
                    report.add(f"accuracy, {name}", column, tally.accuracy())

        probes = {
            view: _ridge_probe(Moments(sums)) for view, sums in section(summary, "probe").items()
        }
        scores = self.reduce(
            add_up(self._second_pass(batch, probes) for batch in self.test.batches())
        )
        for view, counts in scores.items():
            if counts.sum(1).min() > 0:
                metric = (
                    "probe AUC, other columns" if view == "inputs" else "probe AUC, last features"
                )
                for column in self.models if view == "inputs" else [view]:
                    report.add(metric, column, Roc(counts[1:], counts[:1]).auc())


def _ridge_probe(moments: Moments) -> tuple[Tensor, Tensor]:
    """The center and weights of a linear read-out of the last column from the others."""
    spread = moments.spread().nan_to_num()
    xx = spread[:-1, :-1] + (1e-3 * spread.diagonal()[:-1] + 1e-12).diag()
    return moments.mean[:-1].float(), torch.linalg.solve(xx, spread[:-1, -1]).float()
