"""Streaming first and second moments. They are plain sums, so those of any shards add."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastforget.ops.matmul import matmul

MAX_WIDTH = 8192


def check_width(width: int, what: str) -> None:
    if width > MAX_WIDTH:
        raise ValueError(f"{what} has {width} features; the limit is {MAX_WIDTH}")


@torch.no_grad()
def gram(rows: Tensor) -> Tensor:
    """`rows.mT @ rows`, without computing the quarter that mirrors another."""
    half = rows.shape[-1] // 2
    found = rows.new_empty(*rows.shape[:-2], rows.shape[-1], rows.shape[-1])
    matmul(rows[..., :half].mT, rows, out=found[..., :half, :])
    matmul(rows[..., half:].mT, rows[..., half:], out=found[..., half:, half:])
    found[..., half:, :half] = found[..., :half, half:].mT
    return found


def accumulate(sums: Tensor, rows: Tensor) -> None:
    """Adds `[rows, 1]ᵀ [rows, 1]` to the float64 matrix `sums`."""
    if not len(rows):
        return
    # The product is float32 for speed; centring first keeps a large mean from swamping it.
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    mean = rows.mean(0)
    centered = rows - mean
    sums[:-1, :-1] += gram(centered)
    extended = torch.cat([mean, mean.new_ones(1)]).double()
    sums.addr_(extended, extended, alpha=len(rows))


def zero_sums(*leading: int, width: int, device: torch.device) -> Tensor:
    return torch.zeros(*leading, width + 1, width + 1, dtype=torch.float64, device=device)


@dataclass(frozen=True)
class Moments:
    sums: Tensor  # as `accumulate` leaves them

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.sums + other.sums)

    def __sub__(self, other: "Moments") -> "Moments":
        return Moments(self.sums - other.sums)

    @property
    def count(self) -> float:
        return float(self.sums[-1, -1])

    @property
    def width(self) -> int:
        return len(self.sums) - 1

    @property
    def mean(self) -> Tensor:
        return self.sums[-1, :-1] / self.count

    def spread(self, about: Tensor | None = None) -> Tensor:
        """The mean of (x - about)ᵀ (x - about); about the mean, that is the covariance."""
        mean = self.mean
        covariance = (self.sums[:-1, :-1] / self.count).addr_(mean, mean, alpha=-1)
        return covariance if about is None else covariance.addr_(mean - about, mean - about)

    def select(self, columns: slice) -> "Moments":
        """The moments of these columns."""
        spans = [slice(*columns.indices(self.width)), slice(-1, None)]
        rows = [torch.cat([self.sums[down, across] for across in spans], 1) for down in spans]
        return Moments(torch.cat(rows))
