"""InstantForget's Stage I: the trigger-sensitive basis and its projector (Eq. 5 to 9)."""

import torch
from torch import Tensor

from fastforget.core.moments import Moments
from fastforget.instant.restore import halves


def sensitive_basis(
    pairs: Moments, rank: int, kind: str, ridge: float, A: Tensor, B: Tensor
) -> Tensor:
    """The basis U of features that have been through `I + A Bᵀ`."""
    clean, triggered = halves(pairs)
    spread, step = pairs.spread(), pairs.mean[triggered] - pairs.mean[clean]
    step = step + B @ (step @ A)

    def projected(matrix: Tensor) -> Tensor:
        matrix = matrix + matrix @ A @ B.T
        return matrix + B @ (A.T @ matrix)

    within, cross = spread[clean, clean] + spread[triggered, triggered], spread[clean, triggered]
    differences = projected(within - cross - cross.T) + step.outer(step)  # DᵀD / n
    principal = torch.linalg.eigh(differences).eigenvectors.flip(1)
    if kind == "pca":
        return principal[:, :rank]
    within = projected(within)
    within.diagonal().add_(ridge * within.diagonal().mean() + 1e-30)
    fisher = torch.linalg.solve(within, step)
    return torch.linalg.qr(torch.cat([fisher[:, None], principal[:, : rank - 1]], 1)).Q


def fit_projector(
    pairs: Moments, rank: int, kind: str, ridge: float, alpha: float, iterations: int
) -> tuple[Tensor, Tensor]:
    """A and B of `I + A Bᵀ`, the product of each round's `I - alpha U Uᵀ`. B holds the bases."""
    A = B = pairs.sums.new_zeros(pairs.width // 2, 0)
    for _ in range(iterations):
        U = sensitive_basis(pairs, rank, kind, ridge, A, B)
        A, B = torch.cat([A, -alpha * (U + A @ (B.T @ U))], 1), torch.cat([B, U], 1)
    return A, B
