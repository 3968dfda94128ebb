"""Undoes what a forget set teaches and retained data does not, such as a backdoor."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastforget.confuse.judging import LEAST_TO_WATCH
from fastforget.confuse.own_data import holding_loss, logits_at, outputs, position_batches
from fastforget.confuse.protection import Protection, filtering, mean_usage
from fastforget.core.cohort import Summary
from fastforget.core.models import private_copy
from fastforget.core.shares import Shares
from fastforget.core.sources import Examples
from fastforget.core.training import margins
from fastforget.core.updates import Update, moved

# Protected steps move layers 1 to 2 times as much for data like the retained, under 3 times for
# one class of it, and 5 to 80 times for data with a trigger.
_NOVEL = 3.0
_FARTHEST = 1.0
GLANCE = 256  # examples enough for a moment, or for comparing two models
_STEPS = 45
_FILTER_BUDGET = 0.1  # which costs a few tenths of a point of accuracy at most
_MOST_FILTERS = 12
_DOUBTFUL_PUSH = 0.3  # some of those examples are clean, and a full push costs their class
_CLEAR = 0.5  # as a lead in promise


def _responsive(drops: Tensor) -> Tensor:
    return drops > max(1.0, float(drops.quantile(0.98)) / 3)


def _entropy(p: Tensor) -> Tensor:
    return -(p * (p + 1e-9).log()).sum(-1)


def _information(logits: Tensor) -> float:
    """High when the answers are both sure and varied."""
    p = logits.softmax(1)
    return float(_entropy(p.mean(0)) - _entropy(p).mean())


def _indecision(logits: Tensor, labels: Tensor, mix: Tensor) -> Tensor:
    """Low when each example has one clear second choice, and those follow the class mix. Left to
    themselves, examples that share a trigger all fall to one other class, not each to its own."""
    own = F.one_hot(labels, len(mix)).bool()
    second = logits.masked_fill(own, -torch.inf).softmax(1)
    wanted = F.normalize(mix * ~own, p=1).mean(0)
    imbalance = F.kl_div((second.mean(0) + 1e-6).log(), wanted, reduction="sum")
    return 3 * imbalance + 0.5 * _entropy(second).mean()


class _Reading(NamedTuple):
    """How a model reads poisoned examples. Their true classes are unknown, but answers that are
    both sure and varied tend to be right."""

    information: float
    left: float  # the share that keeps its label

    @property
    def promise(self) -> float:
        return self.information - self.left


def _reading(model: nn.Module, data: Examples) -> _Reading:
    logits, labels = outputs(model, data)
    return _Reading(_information(logits), float((logits.argmax(1) == labels).float().mean()))


class SharedKnowledge:
    """One member's work against what its forget set teaches and retained data does not."""

    def __init__(self, model: nn.Module, shares: Shares, means: Summary, data: Examples) -> None:
        self.model, self.data = model, data
        self.local = private_copy(model)
        self.protection = Protection(self.local, means, damping=(0.03, 3.0))
        self.batches = position_batches(len(data), 128, shares.generator)
        self.holding = holding_loss(model, self.local, shares)
        self.before, self.labels = outputs(model, data)

    def _away_from_labels(self, at: Tensor) -> list[Tensor]:
        runner_up = self.before[at].scatter(1, self.labels[at, None], -torch.inf).softmax(1)
        loss = F.cross_entropy(logits_at(self.local, self.data, at), runner_up)
        return self.protection.direction(loss)[0]

    def is_novel(self, watch: Examples) -> bool:
        """Whether a step made for the data moves `watch` far more than it moves retained data."""
        step = self._away_from_labels(torch.arange(min(len(self.data), GLANCE)))
        return self.protection.novelty(step, mean_usage(self.local, watch)) >= _NOVEL

    def probe(self, watch: Examples) -> tuple[float, float]:
        """Steps until part of `watch` leaves its labels. Returns the distance and that share."""
        start, distance = margins(*outputs(self.model, watch)), 0.0
        while distance < _FARTHEST:
            step = max(0.003, 0.25 * distance)
            self.protection.descend(self._away_from_labels(next(self.batches)), step)
            distance += step
            now = margins(*outputs(self.local, watch))
            if (gave := _responsive(start - now)).any() and now[gave].median() < 0:
                break
        return distance, float(gave.float().mean())

    def loosened(self) -> Tensor:
        """Which examples gave way to the probe."""
        now = margins(*outputs(self.local, self.data))
        return _responsive(margins(self.before, self.labels) - now)

    def doubtful(self, loose: Tensor) -> Tensor:
        """The other examples under the label of most `loose` ones, if there are too many of them.

        Poisoned examples that the model only half learned give way no more than clean ones do.
        """
        alike = self.labels == self.labels[loose].bincount(minlength=1).argmax()
        found, chance = alike & ~loose, 1 / self.before.shape[1]
        common = found.sum() > (chance + 0.1 * (1 - chance)) * (~loose).sum()
        worth_it = found.sum() > 0.03 * loose.sum()
        return found & (alike[loose].float().mean() > 0.5) & common & worth_it

    def release(self, loose: Tensor, doubtful: Tensor, distance: float) -> nn.Module:
        """Moves both kinds of example off their labels, and holds the rest still.

        The steps start from the probe or from a filter. If the first end falls short, both are
        tried, and the better is kept.
        """
        free, push = loose | doubtful, loose + _DOUBTFUL_PUSH * doubtful
        sample, held = self.data[free.cpu()][:GLANCE], self.before[~free]
        # Nothing can do better than to read poisoned examples as well as clean ones.
        enough = _information(held) - 0.15 if len(held) >= 32 else math.inf
        # Measured before any filter, so that the steps are short if that leaves little to do.
        steepest = self.protection.direction(self._loss(push))[1] / 3
        starts, ends = self._starts(sample, enough), []
        for start, steps in starts:
            end = self._settled(start, steps, push, distance, steepest)
            if len(starts) == 1:
                return end
            information, left = _reading(end, sample)
            ends.append((information - 5 * left, end))  # no steps follow to remove what is left
            if information > enough and left < 1.5 / held.shape[1]:
                break
        return max(ends, key=lambda entry: entry[0])[1]

    def _starts(self, free: Examples, enough: float) -> list[tuple[nn.Module, int]]:
        """Models to step from, and how many steps each needs."""
        probed = (private_copy(self.local), _STEPS)
        if len(free) < LEAST_TO_WATCH or (model := self._best_filter(free)) is None:
            return [probed]
        reading = _reading(model, free)
        lead = reading.promise - _reading(self.local, free).promise
        if lead < -_CLEAR:
            return [probed]
        filtered = (model, min(_STEPS, round(10 + 70 * reading.left)))
        return [filtered] if lead > _CLEAR and reading.information > enough else [probed, filtered]

    def _settled(
        self, start: nn.Module, steps: int, push: Tensor, distance: float, steepest: float
    ) -> nn.Module:
        for own, value in zip(self.local.parameters(), start.parameters(), strict=True):
            own.detach().copy_(value.detach())
        for number in range(steps):
            direction, slope = self.protection.direction(self._loss(push))
            steepest = max(steepest, slope, 1e-30)
            length = 0.3 * distance * (1 - number / steps) * slope / steepest
            self.protection.descend(direction, length)
        return private_copy(self.local)

    def _loss(self, push: Tensor) -> Tensor:
        """`push` weighs each example's move off its label. Those at 0 are held."""
        at, free = next(self.batches), push > 0
        logits, labels, loose = logits_at(self.local, self.data, at), self.labels[at], free[at]
        # The probability itself, and not its log, so that an example that truly is of its
        # labelled class, and resists, is left alone.
        kept = logits.softmax(1).gather(1, labels[:, None])[:, 0]
        still = 5 * F.cross_entropy(logits, self.before[at].softmax(1), reduction="none")
        loss = torch.where(loose, push[at] * kept, still).mean() + self.holding()
        if loose.sum() < 8:
            return loss
        mix = self.labels[~free].bincount(minlength=logits.shape[1]) + 5.0
        return loss + loose.float().mean() * _indecision(logits[loose], labels[loose], mix)

    def _best_filter(self, free: Examples) -> nn.Module | None:
        """The model with the one layer filtered that lets it read `free` best."""
        updates = list(self._filters(free))
        scores = [_reading(moved(self.model, update), free).promise for update in updates]
        # Among equals the earliest is best, since it leaves the later layers what they expect.
        good = (u for u, score in zip(updates, scores, strict=True) if score > max(scores) - 0.1)
        return next((moved(self.model, update) for update in good), None)

    def _filters(self, free: Examples) -> Iterator[Update]:
        """Only for early convolutions, where a trigger is a pattern of its own. Later, or with
        all positions in one vector, it is mixed up with the evidence for the classes."""
        layers = list(self.protection.layers.items())
        early = layers[: min(-(-len(layers) // 2), _MOST_FILTERS)]
        convolutions = [item for item in early if not isinstance(item[1], nn.Linear)]
        own = mean_usage(private_copy(self.model), free) if convolutions else {}
        names = {id(weight): name for name, weight in self.local.named_parameters()}
        for name, layer in (item for item in convolutions if f"{item[0]}/G" in own):
            weight = self.model.get_parameter(key := names[id(layer.weight)])
            G, S = self.protection.moments[name]
            if (change := filtering(weight, G, S, own[f"{name}/G"], _FILTER_BUDGET)) is not None:
                yield {key: change}
