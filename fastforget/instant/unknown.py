"""When the trigger is not known: repairs from a few suspicious inputs, or from clean data alone."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastforget.core.anatomy import Anatomy
from fastforget.core.batches import check_finite
from fastforget.core.cohort import Member
from fastforget.core.edited import Attachment
from fastforget.core.models import logits_of
from fastforget.core.moments import Moments, accumulate, check_width, zero_sums
from fastforget.core.sites import Site, as_positions, recorded
from fastforget.evidence.report import Report
from fastforget.evidence.tally import Figure
from fastforget.instant.doubts import doubts_about_data
from fastforget.instant.edit import Edit
from fastforget.instant.pairs import FOLDS, held_out, read_pairs
from fastforget.instant.repairs import Repair, repaired
from fastforget.instant.restore import fit_gate
from fastforget.instant.trial import Trial, TrialRequest

LEAST_SUSPECTS = 20
_MOST_KEPT = 8192  # examples whose features are kept
_FALSE_ALARMS = 0.008  # each costs a right answer, out of a budget of one point


class Features(NamedTuple):
    site: Site
    h: Tensor
    predicted: Tensor
    folds: Tensor
    classes: int
    distinct: int


def _read(model: nn.Module, member: Member, layer: str) -> Features:
    site, classes, kept = None, 0, 0
    parts: list[tuple[Tensor, ...]] = []
    for pairs in read_pairs(member):
        if site is None:
            anatomy = Anatomy(model, pairs.clean)
            site, classes = (
                anatomy.head() if layer == "auto" else anatomy.named(layer),
                anatomy.classes,
            )
            check_width(anatomy.shape(site)[site.axis], f"layer {site}")
        if kept < _MOST_KEPT:
            with recorded(model, site) as seen:
                predicted = logits_of(model, pairs.clean.inputs).argmax(1)
            h = as_positions(seen[0], site.axis).double().mean(1)
            check_finite(h, f"for {pairs.name}, layer {site}")
            parts.append((h, predicted, pairs.folds.to(predicted.device), pairs.digests))
            kept += len(predicted)
    if site is None:
        raise ValueError(f"{member.name} is empty")
    h, predicted, folds, digests = map(torch.cat, zip(*parts, strict=True))
    return Features(site, h, predicted, folds, classes, len(digests.unique()))


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp(min=1e-30) ** exponent @ vectors.T


def _covariance(centered: Tensor, ridge: float) -> Tensor:
    covariance = centered.T @ centered / len(centered)
    covariance.diagonal().add_(ridge * covariance.diagonal().mean() + 1e-30)
    return covariance


class RunnerUp(Attachment):
    """Answers with the second class when features lie far from all clean ones of the first."""

    whitening: Tensor
    means: Tensor  # of each class, whitened

    def __init__(self, whitening: Tensor, means: Tensor) -> None:
        super().__init__({"whitening": whitening, "means": means}, {})

    def forward(self, head: nn.Module, h: Tensor) -> Tensor:
        logits = head(h)
        far = self._distances(h, logits)[:, None] >= 1
        if logits.shape[1] == 1:
            return torch.where(far, -logits, logits)
        demoted = logits.scatter(
            1, logits.argmax(1, keepdim=True), logits.amin(1, keepdim=True) - 1
        )
        return torch.where(far, demoted, logits)

    def scores(self, head: nn.Module, h: Tensor) -> Tensor:
        return self._distances(h, head(h))

    def _distances(self, h: Tensor, logits: Tensor) -> Tensor:
        predicted = logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()
        return (h.float() @ self.whitening - self.means[predicted]).float().norm(dim=1)


def _mahalanobis(clean: Features, chosen: Tensor) -> tuple[Tensor, Tensor]:
    h, predicted = clean.h[chosen], clean.predicted[chosen]
    counts = predicted.bincount(minlength=clean.classes)[:, None]
    means = h.mean(0).repeat(clean.classes, 1).index_add_(0, predicted, h) / (counts + 1)
    whitening = _power(_covariance(h - means[predicted], 0.1), -0.5)
    return whitening, means @ whitening


def _from_clean(model: nn.Module, clean: Features) -> Repair:
    head = model.get_submodule(clean.site.module)
    widths = (clean.classes, 1) if clean.classes == 2 else (clean.classes,)
    if (
        clean.site.side != "input"
        or not isinstance(head, nn.Linear)
        or head.out_features not in widths
    ):
        raise ValueError("without a trigger or suspects, layer must be a final nn.Linear")
    distances = []
    for fold in range(FOLDS):
        whitening, means = _mahalanobis(clean, (clean.folds != fold) & (clean.folds != FOLDS))
        unseen = clean.folds == fold
        distances.append((clean.h[unseen] @ whitening - means[clean.predicted[unseen]]).norm(dim=1))
    radius = torch.cat(distances).quantile(1 - _FALSE_ALARMS, interpolation="higher")
    whitening, means = _mahalanobis(clean, clean.folds != FOLDS)
    return Repair(Site(clean.site.module, "around"), RunnerUp(whitening / radius, means / radius))


def _unpaired(clean: Tensor, suspects: Tensor) -> Moments:
    """Moments of [clean, suspect] rows as if every clean example were paired with every suspect."""
    sums, d = zero_sums(width=2 * clean.shape[1], device=clean.device), clean.shape[1]
    accumulate(sums, torch.cat([clean.mean(0).expand_as(suspects), suspects], 1))
    sums[:d, :d] += len(suspects) * _covariance(clean - clean.mean(0), 0.0)
    return Moments(sums)


def _from_suspects(clean: Features, suspects: Features) -> Repair:
    parts = [(clean.h[clean.folds == f], suspects.h[suspects.folds == f]) for f in range(FOLDS)]
    gate = fit_gate([_unpaired(*part) for part in parts if len(part[0]) and len(part[1])])
    if gate.separation < 1:
        raise ValueError("no backdoor found: the suspects look like the clean data to the model")
    target, source = (x.h[x.folds != FOLDS] for x in (clean, suspects))
    step, wanted = source.mean(0) - target.mean(0), _covariance(target - target.mean(0), 1e-3)
    # A few dozen suspects span few directions, so their covariance borrows from the clean one,
    # and allows for the trigger acting more or less strongly than it does on them.
    found = _covariance(source - source.mean(0), 1e-6)
    found += 0.1 * wanted * found.trace() / wanted.trace() + 0.5 * step.outer(step)
    root = _power(found, 0.5)  # what follows is the shortest transport between two Gaussians
    inverse = torch.linalg.inv(root)
    move = inverse @ _power(root @ wanted @ root, 0.5) @ inverse - torch.eye(len(root)).to(root)
    B = torch.linalg.svd(root @ move).Vh[:128].T
    scores = (target - gate.center) @ gate.direction
    needed = (scores.quantile(1 - _FALSE_ALARMS) - scores.mean()) / scores.std()
    direction = gate.scaled(max(float(needed), min(gate.separation, 4.0)))
    shift = (gate.center - source.mean(0)) @ move @ B @ B.T - step
    return Repair(clean.site, Edit(move @ B, B, gate.center, shift, direction, clean.site.axis))


def repair_unknown(
    model: nn.Module, data: Member, suspects: Member | None, layer: str
) -> tuple[list[Repair], Report]:
    clean = _read(model, data, layer)
    for problem in doubts_about_data(
        clean.distinct, clean.predicted.bincount(minlength=clean.classes)
    ):
        raise ValueError(problem)
    if suspects is None:
        repairs = [_from_clean(model, clean)]
    else:
        odd = _read(model, suspects, layer)
        if odd.distinct < LEAST_SUSPECTS:
            raise ValueError(
                f"suspects has {odd.distinct} distinct examples; {LEAST_SUSPECTS} are needed"
            )
        repairs = [_from_suspects(clean, odd)]
    report = Trial(TrialRequest([repairs]).answer(model, data), None).report(0)
    report.facts["method"] = "outlier gate" if suspects is None else "restore from suspects"
    if suspects is None:
        report.unverified.append(
            "without the trigger, nothing shows that there is a backdoor or that it is gone"
        )
    else:
        _check_suspects(report, model, repaired(model, repairs), suspects, odd)
    return repairs, report


def _check_suspects(
    report: Report, before: nn.Module, after: nn.Module, suspects: Member, odd: Features
) -> None:
    target = report.facts["target class"] = int(odd.predicted.mode().values)
    batches = [batch for batch, _ in held_out(suspects)]
    for column, model in (("original", before), ("unlearned", after)):
        hits = sum(int((logits_of(model, b.inputs).argmax(1) == target).sum()) for b in batches)
        share = Figure.rate(hits, sum(map(len, batches)))
        report.add("held-out suspects given the target class", column, share)
    if share.low > 25 + 100 / odd.classes:
        report.failures.append(f"{share.value:.0f}% of held-out suspects still get class {target}")
    report.unverified.append(
        "without the trigger, attack success and recovered accuracy were not measured"
    )
