"""Scores kept as histograms by class. They add across shards, and hold no single example."""

import math

import torch
from torch import Tensor

from fastforget.evidence.tally import Z95, Figure

BINS = 512
_REACH = 5.0  # bins are even in asinh(score), so they span scores of -74 to 74


def histogram(scores: Tensor, labels: Tensor, classes: int) -> Tensor:
    """`[classes, BINS]` counts."""
    place = (scores.float().nan_to_num().asinh() / _REACH + 1) * (BINS / 2)
    cells = labels.to(scores.device) * BINS + place.clamp(0, BINS - 1).long()
    return cells.bincount(minlength=classes * BINS).view(classes, BINS).int().cpu()


def with_class_mix(counts: Tensor, mix: Tensor) -> Tensor:
    """The distribution over bins if the classes came in the proportions `mix`."""
    sizes = counts.sum(1).double()
    weights = mix.cpu().double() * (sizes > 0) / sizes.clamp(min=1)
    mixed = weights @ counts.double() if weights.any() else counts.sum(0).double()
    return mixed / mixed.sum()


def quantiles(distribution: Tensor, levels: Tensor) -> Tensor:
    bins = torch.searchsorted(distribution.cumsum(0), levels.double()).clamp(max=BINS - 1)
    return (((bins + 0.5) / (BINS / 2) - 1) * _REACH).sinh().float()


class Roc:
    """How well a high score tells positives from negatives that have the same class mix."""

    def __init__(self, positives: Tensor, negatives: Tensor) -> None:
        mix, sizes = positives.sum(1), negatives.sum(1)
        self.positives = int(mix.sum())
        squares = float(((mix / mix.sum()) ** 2 / sizes)[sizes > 0].sum())
        self.negatives = 1 / squares if squares else float(sizes.sum())  # the effective number
        self.tpr, self.fpr = (
            torch.cat([x.new_zeros(1), x.flip(0).cumsum(0)])
            for x in (with_class_mix(positives, mix), with_class_mix(negatives, mix))
        )

    def auc(self) -> Figure:
        """With Hanley and McNeil's interval."""
        a, m, n = (
            min(1.0, float(torch.trapezoid(self.tpr, self.fpr))),
            self.positives,
            self.negatives,
        )
        variance = (
            a * (1 - a) + (m - 1) * (a / (2 - a) - a * a) + (n - 1) * (2 * a * a / (1 + a) - a * a)
        )
        half = Z95 * math.sqrt(max(0.0, variance) / (m * n))
        return Figure(100 * a, 100 * max(0.0, a - half), 100 * min(1.0, a + half))

    def tpr_at(self, fpr: float) -> Figure:
        return Figure.rate(
            float(self.tpr[self.fpr <= fpr + 1e-9].max().clamp(max=1)) * self.positives,
            self.positives,
        )

    def accuracy_at(self, threshold: float) -> Figure:
        """Balanced accuracy when scores above the threshold are called positive."""
        above = BINS - int(histogram(torch.tensor([threshold]), torch.zeros(1).long(), 1).argmax())
        size = 4 / (1 / self.positives + 1 / self.negatives)
        return Figure.rate(min(1.0, float(self.tpr[above] + 1 - self.fpr[above]) / 2) * size, size)

    def curve(self) -> list[list[float]]:
        points = torch.stack([self.fpr, self.tpr], 1).mul(100).round(decimals=1).unique(dim=0)
        return torch.cat([points[:: max(1, len(points) // 60)], points[-1:]]).tolist()
