"""Counts by class from which accuracy and attack success follow. Tallies of any shards add."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

Z95 = 1.959964


@dataclass(frozen=True)
class Figure:
    """A percentage and its 95% confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def rate(cls, hits: float | Tensor, total: float | Tensor) -> "Figure":
        """With Wilson's interval, which stays sound near 0 and 100."""
        hits, total = float(hits), float(total)
        if not total:
            return cls(math.nan, 0.0, 100.0)
        middle = (hits + Z95**2 / 2) / (total + Z95**2)
        half = Z95 * math.sqrt(hits * (total - hits) / total + Z95**2 / 4) / (total + Z95**2)
        return cls(
            100 * hits / total, max(0.0, 100 * (middle - half)), min(100.0, 100 * (middle + half))
        )


def count(labels: Tensor, logits: Tensor) -> Tensor:
    """`[3, classes]`: examples of each class, those predicted right, and mistakes into it."""
    predicted, classes = logits.argmax(1), logits.shape[1]
    labels = labels.to(predicted.device)
    right = predicted == labels
    parts = (labels, labels[right], predicted[~right])
    return torch.stack([part.bincount(minlength=classes) for part in parts]).cpu()


@dataclass(frozen=True)
class Tally:
    counts: Tensor  # a sum of results of `count`

    @property
    def examples(self) -> Tensor:
        return self.counts[0]

    @property
    def right(self) -> Tensor:
        return self.counts[1]

    @property
    def total(self) -> int:
        return int(self.examples.sum())

    def accuracy(self, classes: int | slice | Tensor = slice(None)) -> Figure:
        return Figure.rate(self.right[classes].sum(), self.examples[classes].sum())

    def mistaken_for(self, target: int) -> Figure:
        """The share of other classes' examples that are given the target class."""
        return Figure.rate(self.counts[2, target], self.total - self.examples[target])

    def likeliest_target(self) -> int:
        return int((self.counts[2] / (self.total - self.examples).clamp(min=1)).argmax())

    def losses_since(self, before: "Tally") -> Tensor:
        """Points of accuracy that each class has lost."""
        return 100 * (before.right - self.right) / self.examples.clamp(min=1)

    def certain_losses_since(self, before: "Tally") -> Tensor:
        """The same, less two standard errors, so that a small class raises no false alarm."""
        lost = (before.right - self.right).clamp(min=0)
        return 100 * (lost - 2 * lost.sqrt()) / self.examples.clamp(min=1)
