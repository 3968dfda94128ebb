"""The gated low-rank edit, on which every training-free method runs.

    x = h - center
    score = x @ gate, or |x @ A[:, 0]| without a gate
    out = h + (gain * x @ A + noise * z) @ B.T + shift      where score >= threshold

z is standard normal. Other rows are unchanged, or get the edit without noise if `edit_all`.
"""

from typing import Any

import torch
from torch import Tensor

from fastforget.ops.checks import check_floats, check_shape
from fastforget.ops.native import native
from fastforget.ops.noise import normals
from fastforget.ops.operator import Operator, working_dtype


def is_gated(score: Tensor, threshold: float) -> Tensor:
    """A NaN score is gated, so that it spreads as it does in `h - h @ U @ U.T`."""
    return ~(score < threshold)


def reference(
    h: Tensor,
    A: Tensor,
    B: Tensor,
    center: Tensor | None,
    shift: Tensor | None,
    gate: Tensor | None,
    seed: Tensor | None,
    gain: float,
    threshold: float,
    edit_all: bool,
    noise: float,
) -> Tensor:
    dtype = working_dtype(h)
    rows = h.to(dtype)
    x = rows if center is None else rows - center.to(dtype)
    coordinates = x @ A.to(dtype)
    score = coordinates[..., :1].abs() if gate is None else x @ gate.to(dtype)[:, None]
    gated = is_gated(score, threshold)
    weights = gain * coordinates
    if noise and seed is not None:
        z = normals(seed, range(1), h.numel() // h.shape[-1], A.shape[1], dtype)
        weights = weights + noise * gated * z.reshape(weights.shape)
    edited = rows + weights @ B.to(dtype).T
    if shift is not None:
        edited = edited + shift.to(dtype)
    return (edited if edit_all else torch.where(gated, edited, rows)).to(h.dtype)


def check_basis(name: str, basis: Tensor, h: Tensor) -> None:
    check_floats("h", h)
    check_floats(name, basis, h)
    shape = basis.shape
    if not h.dim() or len(shape) != 2 or shape[0] != h.shape[-1] or 0 in shape:
        raise ValueError(
            f"h must have shape [..., d] and {name} shape [d, k], with d and k at least 1; "
            f"got {list(h.shape)} and {list(shape)}"
        )


def check_seed(seed: Tensor | None, noise: float, like: Tensor) -> None:
    if noise and (
        seed is None or seed.dtype != torch.int64 or seed.numel() != 1 or seed.device != like.device
    ):
        raise ValueError(f"noise needs a seed: one int64 on {like.device}")


def check(h: Tensor, A: Tensor, B: Tensor, *rest: Any) -> None:
    *vectors, seed, _, _, _, noise = rest
    check_basis("A", A, h)
    check_shape("B", B, h, A.shape)
    for name, vector in zip(("center", "shift", "gate"), vectors, strict=True):
        if vector is not None:
            check_shape(name, vector, h, h.shape[-1:])
    check_seed(seed, noise, h)


edit = Operator(
    "edit(Tensor h, Tensor A, Tensor B, Tensor? center, Tensor? shift, Tensor? gate, Tensor? seed,"
    " float gain, float threshold, bool edit_all, float noise) -> Tensor",
    reference=reference,
    cpu=native.edit,
    allocate=torch.empty_like,
    check=check,
)
