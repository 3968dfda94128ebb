"""What a member does to forget: protected steps on its own data. Distances are in the units of
`Protection`, in which the same numbers suit very different models."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastforget.confuse.judging import watched
from fastforget.confuse.protection import Protection, usage
from fastforget.core.cohort import Summary
from fastforget.core.models import private_copy
from fastforget.core.shares import Shares, on_member
from fastforget.core.sources import Examples
from fastforget.core.training import endless, labelled_logits, margins
from fastforget.core.updates import difference, weighted
from fastforget.evidence.histogram import quantiles, with_class_mix

# Protected steps move layers 1 to 2 times as much for data like the retained, under 3 times for
# one class of it, and 5 to 80 times for data with a trigger.
_NOVEL = 3.0
_FARTHEST = 1.0
_MOST_EXAMPLES = 1500
_GONE = -6.0  # the margin to which a forgotten class is pushed


@on_member
def retained_usage(model: nn.Module, shares: Shares, most: int) -> Summary:
    data = shares.shareable(shares.retain, most)
    return {"examples": torch.tensor(len(data))} | usage(private_copy(model), data)


@torch.no_grad()
def _outputs(model: nn.Module, data: Examples) -> tuple[Tensor, Tensor]:
    logits, labels = zip(
        *(labelled_logits(model, batch, "forget") for batch in data.batches()), strict=True
    )
    return torch.cat(logits), torch.cat(labels)


def _positions(count: int, size: int, generator: torch.Generator) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(count, generator=generator).tensor_split(-(-count // size))


def _forward(model: nn.Module, data: Examples, positions: Tensor) -> Tensor:
    return labelled_logits(model, data.fetch(data.indices[positions]), "forget")[0]


def _holding(
    model: nn.Module, local: nn.Module, shares: Shares, gone: Sequence[int] = ()
) -> Callable[[], Tensor]:
    """A loss that keeps the answers on the member's retained data, if it has any."""
    batches = endless(shares.retain, 96, shares.generator)

    def loss() -> Tensor:
        if (batch := next(batches, None)) is None:
            return torch.zeros(())
        with torch.no_grad():
            wanted = labelled_logits(model, batch, "retain")[0]
            wanted[:, list(gone)] = -torch.inf
        return 4 * F.cross_entropy(
            labelled_logits(local, batch, "retain")[0] / 2, (wanted / 2).softmax(1)
        )

    return loss


def _responsive(drops: Tensor) -> Tensor:
    return drops > max(1.0, float(drops.quantile(0.98)) / 3)


def _imbalance(logits: Tensor, labels: Tensor, mix: Tensor) -> Tensor:
    """How far these examples' second choices are from the class mix. Left to themselves, examples
    that share a trigger all fall to one other class, and not each to its own."""
    own = F.one_hot(labels, len(mix)).bool()
    found = logits.masked_fill(own, -torch.inf).softmax(1).mean(0)
    wanted = F.normalize(mix * ~own, p=1).mean(0)
    return F.kl_div((found + 1e-6).log(), wanted, reduction="sum")


@on_member
def unlearn_shared(model: nn.Module, shares: Shares, means: Summary) -> Summary:
    """Removes what the forget set teaches and retained data does not, such as a backdoor.

    There is some if a step made for one part of the set moves the other part far more than it
    moves retained data. The examples that give way are then moved off their labels, and the rest
    are held still.
    """
    data, watch = watched(shares.forget)
    if not len(watch):
        return {"too few": torch.tensor(int(len(data) > 0))}
    data, watch, local = data[:_MOST_EXAMPLES], watch[:256], private_copy(model)
    protection = Protection(local, means, damping=(0.03, 3.0))
    batches = _positions(len(data), 128, shares.generator)

    def away_from_labels(at: Tensor) -> list[Tensor]:
        before, labels = _outputs(model, data[at])
        runner_up = before.scatter(1, labels[:, None], -torch.inf).softmax(1)
        return protection.direction(F.cross_entropy(_forward(local, data, at), runner_up))[0]

    own = {key: x / len(watch) for key, x in usage(local, watch).items()}
    if protection.novelty(away_from_labels(torch.arange(min(len(data), 256))), own) < _NOVEL:
        return {}
    start, distance = margins(*_outputs(model, watch)), 0.0
    while distance < _FARTHEST:
        protection.descend(away_from_labels(next(batches)), step := max(0.003, 0.25 * distance))
        distance += step
        now = margins(*_outputs(local, watch))
        if (gave := _responsive(start - now)).any() and now[gave].median() < 0:
            break
    if not gave.any():
        return {"novel": torch.tensor(1)}

    before, labels = _outputs(model, data)
    free = _responsive(margins(before, labels) - margins(_outputs(local, data)[0], labels))
    mix = labels[~free].bincount(minlength=before.shape[1]) + 5.0
    holding, steepest, steps = _holding(model, local, shares), 0.0, 45
    for number in range(steps):
        at = next(batches)
        logits = _forward(local, data, at)
        # The probability itself, and not its log, so that an example that truly is of its
        # labelled class, and resists, is left alone.
        kept = logits.softmax(1).gather(1, labels[at, None])[:, 0]
        still = 5 * F.cross_entropy(logits, before[at].softmax(1), reduction="none")
        loss = torch.where(free[at], kept, still).mean() + holding()
        if free[at].sum() >= 8:
            loose = free[at]
            loss = loss + 3 * loose.float().mean() * _imbalance(
                logits[loose], labels[at][loose], mix
            )
        direction, slope = protection.direction(loss)
        steepest = max(steepest, slope, 1e-30)
        protection.descend(direction, 0.3 * distance * (1 - number / steps) * slope / steepest)
    weight = len(shares.forget) * float(gave.float().mean())
    return weighted(difference(local, model), weight) | {"novel": torch.tensor(1)}


@on_member
def lower_margins(
    model: nn.Module,
    shares: Shares,
    means: Summary,
    unseen: Tensor | None,
    gone: Sequence[int],
    rate: float,
) -> Summary:
    """Gives each forget example the margin of the unseen example of equal rank.

    `unseen` is a histogram of unseen examples' margins. Without it, the classes `gone` are removed.
    """
    data = shares.forget if unseen is not None else watched(shares.forget)[0][: 4 * _MOST_EXAMPLES]
    if not len(data):
        return {}
    local = private_copy(model)
    protection, holding = (
        Protection(local, means, damping=(0.1, 0.1)),
        _holding(model, local, shares, gone),
    )
    if unseen is not None:
        before, labels = _outputs(model, data)
        own = margins(before, labels)
        ranks = (own.argsort().argsort().cpu() + 0.5) / len(own)
        wanted = own.minimum(
            quantiles(
                with_class_mix(unseen.cpu(), labels.bincount(minlength=len(unseen))), ranks
            ).to(own)
        )

    steps = 50 if unseen is None else min(max(len(data) // 10, 60), 3000)
    velocity: list[Tensor] = []
    for number, at in zip(range(steps), _positions(len(data), 64, shares.generator), strict=False):
        logits, labels = labelled_logits(local, data.fetch(data.indices[at]), "forget")
        if unseen is None:
            others = logits.index_fill(
                1, torch.tensor(gone, device=logits.device), -torch.inf
            ).logsumexp(1)
            loss = F.softplus(logits[:, list(gone)].logsumexp(1) - others - _GONE).mean()
        else:
            loss = F.smooth_l1_loss(margins(logits, labels), wanted[at])
        direction, _ = protection.direction(loss + 3 * holding())
        velocity = (
            [new.add_(old, alpha=0.8) for new, old in zip(direction, velocity, strict=True)]
            if velocity
            else direction
        )
        protection.descend(velocity, rate * (1 - number / steps))
    if not all(weight.isfinite().all() for weight in protection.weights):
        return {}  # the steps diverged; the server tries again at a lower rate
    return weighted(difference(local, model), len(shares.forget))
