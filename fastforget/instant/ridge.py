"""Ridge regression from sums. Columns that are all zero, as dead ReLUs leave them, cost nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastforget.core.moments import Moments, gram
from fastforget.ops.matmul import matmul

RIDGES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2)  # times the mean variance
_NARROW = 128
_FIRM = 1e-2  # a ridge that dwarfs the rounding of float32


class _Units(NamedTuple):
    """Those of the mean variance, in which products stay within the range of float32."""

    level: Tensor
    dtype: torch.dtype

    def __call__(self, moment: Tensor) -> Tensor:
        return moment.to(self.dtype) / self.level


def _units(covariance: Tensor, width: int, rough: bool) -> _Units:
    """A `rough` result, such as a comparison of ridges, takes a CPU half the time in float32."""
    single = rough and covariance.is_cpu and width > _NARROW
    level = (covariance.diagonal().abs().sum() / width).clamp(min=1e-30)
    return _Units(level, torch.float32 if single else covariance.dtype)


def _block(matrix: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return matrix.index_select(0, rows).gather(1, columns.expand(len(rows), -1))


def _root(system: Tensor, ridge: float) -> Tensor:
    """Cholesky's. Where rounding in the moments outweighs the ridge, a larger one stands in."""
    for power in range(40):
        damped = system.diagonal_scatter(system.diagonal() + ridge * 10.0**power)
        root, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            break
    return root


def solutions(covariance: Tensor, vector: Tensor, ridges: Sequence[float]) -> Tensor:
    """A row for each ridge: the inverse of `covariance` with it, times `vector`."""
    units = _units(covariance, len(vector), rough=len(ridges) > 1)
    live = covariance.diagonal().nonzero()[:, 0]
    system = units(_block(covariance, live, live))
    wanted = vector[live, None].to(system)
    found = vector / vector.new_tensor(ridges)[:, None]
    for row, ridge in zip(found, ridges, strict=True):
        row[live] = torch.cholesky_solve(wanted, _root(system, ridge))[:, 0].to(row)
    return found / units.level


class _Sums(NamedTuple):
    xx: Tensor  # [x, 1]ᵀ [x, 1]
    xy: Tensor  # [x, 1]ᵀ y
    yy: Tensor  # the trace of yᵀ y

    @property
    def means(self) -> tuple[Tensor, Tensor]:
        return Moments(self.xx).mean, self.xy[-1] / self.xx[-1, -1]

    def spreads(self, origin: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The means of the three products, with x and y measured from `origin`."""
        (x, y), (x0, y0), count = self.means, origin, self.xx[-1, -1]
        xy = (self.xy[:-1] / count).addmm_(torch.stack([x, x0], 1), torch.stack([-y0, y0 - y]))
        return Moments(self.xx).spread(x0), xy, self.yy / count + y0 @ (y0 - 2 * y)


class Regression:
    """From triggered features x to y = clean - triggered, given folds of `[clean, triggered]`.

    Clean features count as x too, with this weight and y = 0.
    """

    def __init__(self, folds: Sequence[Moments], clean_weight: float) -> None:
        self.width = folds[0].width // 2
        used = torch.cat([fold.sums.diagonal()[:-1].view(2, -1) for fold in folds]).any(0)
        used[0] = True  # so that no matrix is empty
        self.live = used.nonzero()[:, 0]
        self.folds = [self._sums(fold, clean_weight) for fold in folds]
        self.total = _Sums(*(sum(parts[1:], parts[0]) for parts in zip(*self.folds, strict=True)))

    def _sums(self, pairs: Moments, clean_weight: float) -> _Sums:
        last = self.live.new_tensor([pairs.width])
        clean, triggered = (torch.cat([self.live + start, last]) for start in (0, self.width))
        cc, tc, tt = (
            _block(pairs.sums, *sides)
            for sides in ((clean, clean), (triggered, clean), (triggered, triggered))
        )
        yy = (cc.diagonal() - 2 * tc.diagonal() + tt.diagonal())[:-1].sum()
        return _Sums(tt.add(cc, alpha=clean_weight), tc.sub_(tt)[:, :-1], yy)

    def unseen_errors(self) -> Tensor:
        """For each ridge, the mean squared error on folds that it was not fitted to."""
        errors = self.total.yy.new_zeros(len(RIDGES))
        for unseen in self.folds:
            fitted = _Sums(*map(torch.sub, self.total, unseen))
            xx, xy, _ = fitted.spreads(fitted.means)
            *tests, test_yy = unseen.spreads(fitted.means)
            units = _units(xx, self.width, rough=True)
            values, V = torch.linalg.eigh(units(xx))
            G, test_xx, test_xy = (matmul(V.T, units(moment)) for moment in (xy, *tests))
            gains = 1 / (values.clamp(min=0) + values.new_tensor(RIDGES)[:, None])
            quadratic = (gains @ (matmul(test_xx, V) * gram(G.T)) * gains).sum(1)
            change = quadratic - 2 * gains @ (G * test_xy).sum(1)
            change = change.nan_to_num(0, 0, 0)  # it overflows only if the fitted x is constant
            errors += (test_yy + units.level * change.to(errors)) * unseen.xx[-1, -1]
        return errors / self.total.xx[-1, -1]

    def fit(self, most_rank: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A, B, center and shift of `y = (x - center) A Bᵀ + shift`, with the best ridge."""
        xx, xy, _ = self.total.spreads(self.total.means)
        ridge = RIDGES[int(self.unseen_errors().argmin())]
        units = _units(xx, self.width, rough=ridge >= _FIRM)
        xx = units(xx)
        M = matmul(torch.cholesky_inverse(_root(xx, ridge)), units(xy))
        # Reduced-rank regression: keep the directions along which the map moves features most.
        energy, B = torch.linalg.eigh(matmul(matmul(M.T, xx), M))
        B = B[:, -max(1, min(most_rank, int((energy.cumsum(0) > 1e-3 * energy.sum()).sum()))) :]
        A, B, center, shift = map(self._widened, (M @ B, B, *self.total.means))
        return A, B, center, shift

    def _widened(self, rows: Tensor) -> Tensor:
        wide = self.total.xx.new_zeros(self.width, *rows.shape[1:])
        return wide.index_copy_(0, self.live, rows.to(wide))
