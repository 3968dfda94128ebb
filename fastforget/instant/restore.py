"""The default fitter: map triggered features back to the clean ones, where a gate says so."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastforget.core.moments import Moments
from fastforget.instant.edit import Edit
from fastforget.instant.survey import Layer

_RIDGES = torch.logspace(-4, 2, 7, dtype=torch.float64)  # times the mean variance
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


def _leave_one_out(folds: Sequence[Moments]) -> Iterator[tuple[Moments, Moments]]:
    everything = total(folds)
    return ((everything - fold, fold) for fold in folds)


def _ridge_inverses(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvectors V and a row g for each ridge, so that its inverse is V diag(g) Vᵀ."""
    values, vectors = torch.linalg.eigh(covariance)
    values = values.clamp(min=0)
    return vectors, 1 / (values + _RIDGES.to(values)[:, None] * values.mean().clamp(min=1e-30))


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
    clean, triggered = halves(folds[0])

    def directions(pairs: Moments) -> Tensor:
        spread, step = pairs.spread(), pairs.mean[triggered] - pairs.mean[clean]
        vectors, inverses = _ridge_inverses(spread[clean, clean] + spread[triggered, triggered])
        found = (inverses * (step @ vectors)) @ vectors.T
        return found / (found @ step).clamp(min=1e-300)[:, None]

    everything = total(folds)
    means, squares = everything.sums.new_zeros(2, 2, len(_RIDGES))
    for fitted, unseen in _leave_one_out(folds):
        w, origin = directions(fitted), fitted.mean[clean].repeat(2)
        offset, spread = unseen.mean - origin, unseen.spread(origin)
        for index, part in enumerate((clean, triggered)):
            means[index] += w @ offset[part] * unseen.count / everything.count
            squares[index] += (w @ spread[part, part] * w).sum(1) * unseen.count / everything.count
    spreads = (squares - means**2).clamp(min=1e-12).sqrt()
    separations = (means[1] - means[0]) / spreads.sum(0)
    best = int(separations.argmax())
    statistics = (float(x[best]) for x in (means[0], spreads[0], separations))
    return Gate(everything.mean[clean], directions(everything)[best], *statistics)


@dataclass(frozen=True)
class AffineMap:
    """`h + (h - center) @ A @ B.T + shift`"""

    A: Tensor
    B: Tensor
    center: Tensor
    shift: Tensor


def _restoring_errors(folds: Sequence[Moments]) -> Tensor:
    """For each ridge, the squared error of the restored features on unseen folds."""
    errors = folds[0].sums.new_zeros(len(_RIDGES))
    for fitted, unseen in _leave_one_out(folds):
        xx, xy, _ = _blocks(fitted.spread())
        test_xx, test_xy, test_yy = _blocks(unseen.spread(fitted.mean))
        vectors, inverses = _ridge_inverses(xx)
        G = vectors.T @ xy
        quadratic = (vectors.T @ test_xx @ vectors) * (G @ G.T)
        linear = (G * (vectors.T @ test_xy)).sum(1)
        error = (inverses @ quadratic * inverses).sum(1) - 2 * inverses @ linear + test_yy
        errors += error * unseen.count
    return errors / sum(fold.count for fold in folds)


def _blocks(spread: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With x the triggered features and y = clean - triggered: xᵀx, xᵀy and the trace of yᵀy."""
    d = len(spread) // 2
    xx, xc = spread[d:, d:], spread[d:, :d]
    return xx, xc - xx, spread[:d, :d].trace() - 2 * xc.trace() + xx.trace()


def explained(folds: Sequence[Moments]) -> float:
    """Cross-validated R² of the clean features, given the triggered ones."""
    clean, _ = halves(folds[0])
    variance = total(folds).spread()[clean, clean].trace().clamp(min=1e-30)
    return float(1 - _restoring_errors(folds).min() / variance)


def fit_map(folds: Sequence[Moments], clean_weight: float, most_rank: int) -> AffineMap:
    """Ridge regression onto the difference. Clean rows, of this weight, map to themselves."""
    clean, triggered = halves(folds[0])
    folds = [fold + fold.select(clean, clean) * clean_weight for fold in folds]
    pairs = total(folds)
    xx, xy, _ = _blocks(pairs.spread())
    vectors, inverses = _ridge_inverses(xx)
    M = vectors * inverses[int(_restoring_errors(folds).argmin())] @ (vectors.T @ xy)
    # Reduced-rank regression: keep the directions along which the map moves features most.
    energy, B = torch.linalg.eigh(M.T @ xx @ M)
    B = B[:, -max(1, min(most_rank, int((energy.cumsum(0) > 1e-3 * energy.sum()).sum()))) :]
    return AffineMap(M @ B, B, pairs.mean[triggered], pairs.mean[clean] - pairs.mean[triggered])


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
