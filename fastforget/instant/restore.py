"""The default fitter: map triggered features back to the clean ones, where a gate says so."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastforget.core.moments import Moments
from fastforget.instant.edit import Edit
from fastforget.instant.ridge import RIDGES, Regression, solutions
from fastforget.instant.survey import Layer

_MOST_RANK = 64
CLEARLY_APART = 2.3  # the separation at which a gate errs on about 1% of each kind


def halves(pairs: Moments) -> tuple[slice, slice]:
    """Where the clean and the triggered columns are."""
    return slice(pairs.width // 2), slice(pairs.width // 2, None)


def total(folds: Sequence[Moments]) -> Moments:
    sums = folds[0].sums.clone()  # added in place: each of these is megabytes
    for fold in folds[1:]:
        sums += fold.sums
    return Moments(sums)


def _kinds(pairs: Moments) -> list[Moments]:
    """The moments of the clean features, and those of the triggered ones."""
    return [pairs.select(half) for half in halves(pairs)]


@dataclass(frozen=True)
class Gate:
    """A linear score, with its statistics on examples that it was not fitted to."""

    center: Tensor
    direction: Tensor  # scores 0 on the clean mean and 1 on the triggered mean
    clean_mean: float
    clean_spread: float
    separation: float  # standard deviations from either mean to where the two errors are equal

    def scaled(self, deviations: float) -> Tensor:
        """The direction that scores 1 this many standard deviations above the clean mean."""
        return self.direction / max(self.clean_mean + deviations * self.clean_spread, 0.05)


def fit_gate(folds: Sequence[Moments]) -> Gate:
    """Fisher's direction (Eq. 7), cross-fitted: in-sample scores understate false alarms."""

    def directions(clean: Moments, triggered: Moments, ridges: Sequence[float]) -> Tensor:
        step = triggered.mean - clean.mean
        found = solutions(clean.spread() + triggered.spread(), step, ridges)
        return found / (found @ step).clamp(min=1e-300)[:, None]

    parts = [_kinds(fold) for fold in folds]
    clean, triggered = map(total, zip(*parts, strict=True))
    means, squares = clean.sums.new_zeros(2, 2, len(RIDGES))
    for unseen in parts:
        fitted = clean - unseen[0]
        w = directions(fitted, triggered - unseen[1], RIDGES)
        w = torch.cat([w, -w @ fitted.mean[:, None]], 1)  # so that a score is w · [h, 1]
        for index, kind in enumerate(unseen):
            products = w @ kind.sums / clean.count
            means[index] += products[:, -1]
            squares[index] += (products * w).sum(1)
    spreads = (squares - means**2).clamp(min=1e-12).sqrt()
    separations = (means[1] - means[0]) / spreads.sum(0)
    best = int(separations.argmax())
    statistics = (float(x[best]) for x in (means[0], spreads[0], separations))
    return Gate(clean.mean, directions(clean, triggered, [RIDGES[best]])[0], *statistics)


@dataclass(frozen=True)
class AffineMap:
    """`h + (h - center) @ A @ B.T + shift`"""

    A: Tensor
    B: Tensor
    center: Tensor
    shift: Tensor


def explained(folds: Sequence[Moments]) -> float:
    """Cross-validated R² of the clean features, given the triggered ones."""
    clean, _ = halves(folds[0])
    variance = total([fold.select(clean) for fold in folds]).spread().trace().clamp(min=1e-30)
    return float(1 - Regression(folds, 0.0).unseen_errors().min() / variance)


def fit_map(folds: Sequence[Moments], clean_weight: float, most_rank: int) -> AffineMap:
    """Ridge regression onto the difference. Clean rows, of this weight, map to themselves."""
    return AffineMap(*Regression(folds, clean_weight).fit(most_rank))


def as_edit(layer: Layer, found: AffineMap, gate: tuple[Tensor, Tensor] | None = None) -> Edit:
    """`gate` is a center and a direction; an edit has one center for its gate and its map."""
    center, direction = gate or (found.center, None)
    shift = found.shift + found.B @ ((center - found.center) @ found.A)
    parts = [found.A, found.B, center, shift, direction]
    if layer.subspace is not None:
        parts = [None if part is None else layer.subspace.double() @ part for part in parts]
    return Edit(*parts, axis=layer.site.axis)  # type: ignore[arg-type, misc]


def plain_restore(layer: Layer, most_rank: int = _MOST_RANK) -> Edit:
    return as_edit(layer, fit_map(layer.rows, 1.0, most_rank))


def gated_restore(layer: Layer, gate: Gate) -> Edit:
    # Where the two kinds overlap, clean inputs will pass the gate too, and the map must spare them.
    clean_weight = 2.0 if gate.separation < CLEARLY_APART else 0.1
    # Midway between well-separated kinds, the gate would miss a fainter form of the trigger.
    deviations = min(max(gate.separation, 1.6), 4.0)
    found = fit_map(layer.rows, clean_weight, _MOST_RANK)
    return as_edit(layer, found, (gate.center, gate.scaled(deviations)))


def midway_gate(layer: Layer) -> Edit:
    """An edit that changes nothing, with a gate halfway between the clean and triggered means."""
    gate = fit_gate(layer.pooled)
    zero = torch.zeros_like(gate.center)
    return as_edit(
        layer,
        AffineMap(zero[:, None], zero[:, None], zero, zero),
        (gate.center, 2 * gate.direction),
    )
