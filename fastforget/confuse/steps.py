"""What a member does to forget: protected steps on its own data. Distances are in the units of
`Protection`, in which the same numbers suit very different models."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastforget.confuse.judging import watched
from fastforget.confuse.own_data import holding_loss, logits_at, outputs, position_batches
from fastforget.confuse.protection import Protection, usage
from fastforget.confuse.shared import GLANCE, SharedKnowledge
from fastforget.core.cohort import Summary
from fastforget.core.models import private_copy
from fastforget.core.shares import Shares, on_member
from fastforget.core.sources import Examples
from fastforget.core.training import margins
from fastforget.core.updates import difference, weighted
from fastforget.evidence.histogram import quantiles, with_class_mix

_MOST_EXAMPLES = 1500
_GONE = -6.0  # the margin to which a forgotten class is pushed


@on_member
def retained_usage(model: nn.Module, shares: Shares, most: int) -> Summary:
    data = shares.shareable(shares.retain, most)
    return {"examples": torch.tensor(len(data))} | usage(private_copy(model), data)


@on_member
def unlearn_shared(model: nn.Module, shares: Shares, means: Summary, bold: bool) -> Summary:
    """Removes what the forget set teaches and retained data does not, such as a backdoor.

    If `bold`, examples that may be either clean or poisoned are moved too, and their class is
    marked as "doubted".
    """
    data, watch = watched(shares.forget)
    if not len(watch):
        return {"too few": torch.tensor(int(len(data) > 0))}
    work = SharedKnowledge(model, shares, means, data[:_MOST_EXAMPLES])
    if not work.is_novel(watch[:GLANCE]):
        return {}
    distance, share = work.probe(watch[:GLANCE])
    if not share:
        return {"novel": torch.tensor(1)}
    loose = work.loosened()
    doubtful = work.doubtful(loose) & bold
    released = work.release(loose, doubtful, distance)
    update = weighted(difference(released, model), len(shares.forget) * share)
    doubted = work.labels[doubtful].bincount(minlength=work.before.shape[1]).clamp(max=1)
    return update | {"novel": torch.tensor(1), "doubted": doubted.cpu()}


Goal = Callable[[Tensor, Tensor], Tensor]  # a loss, from logits and the examples' positions


def _as_if_unseen(model: nn.Module, data: Examples, unseen: Tensor) -> Goal:
    """Gives each example the margin of the unseen example of equal rank, unless that is higher."""
    before, labels = outputs(model, data)
    own = margins(before, labels)
    ranks = (own.argsort().argsort().cpu() + 0.5) / len(own)
    alike = with_class_mix(unseen.cpu(), labels.bincount(minlength=len(unseen)))
    wanted = own.minimum(quantiles(alike, ranks).to(own))
    return lambda logits, at: F.smooth_l1_loss(margins(logits, labels[at]), wanted[at])


def _never_predicted(gone: Sequence[int]) -> Goal:
    def loss(logits: Tensor, at: Tensor) -> Tensor:
        others = logits.index_fill(1, torch.tensor(gone, device=logits.device), -torch.inf)
        return F.softplus(logits[:, list(gone)].logsumexp(1) - others.logsumexp(1) - _GONE).mean()

    return loss


@on_member
def lower_margins(
    model: nn.Module,
    shares: Shares,
    means: Summary,
    unseen: Tensor | None,
    gone: Sequence[int],
    rate: float,
) -> Summary:
    """Lowers the forget set's margins to those in the histogram `unseen`, or, without one, until
    the classes `gone` are not predicted."""
    data = watched(shares.forget)[0] if unseen is None else shares.forget
    if not len(data):
        return {}
    if unseen is None:
        goal, steps = _never_predicted(gone), 50
    else:
        goal, steps = _as_if_unseen(model, data, unseen), min(max(len(data) // 10, 60), 3000)
    local = private_copy(model)
    protection = Protection(local, means, damping=(0.1, 0.1))
    holding = holding_loss(model, local, shares, gone)
    velocity = [torch.zeros_like(weight) for weight in protection.weights]
    for number, at in enumerate(position_batches(len(data), 64, shares.generator)):
        if number >= steps:
            break
        loss = goal(logits_at(local, data, at), at)
        if unseen is None and loss < 1:  # the classes are gone; the last steps only settle
            steps = min(steps, number + max(12, number))
        direction, _ = protection.direction(loss + 3 * holding())
        velocity = [new.add_(old, alpha=0.8) for new, old in zip(direction, velocity, strict=True)]
        protection.descend(velocity, rate * (1 - number / steps))
    if not all(weight.isfinite().all() for weight in protection.weights):
        return {}  # the steps diverged; the server tries again at a lower rate
    return weighted(difference(local, model), len(shares.forget))
