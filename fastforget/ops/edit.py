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
from fastforget.ops.observers import observed, with_direct_backward
from fastforget.ops.operator import (
    Operator,
    has_kernel,
    without_autocast,
    working_dtype,
)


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
        weights = weights + noise * z.reshape(weights.shape) * gated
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


operator = Operator(
    "edit(Tensor h, Tensor A, Tensor B, Tensor? center, Tensor? shift, Tensor? gate, Tensor? seed,"
    " float gain, float threshold, bool edit_all, float noise) -> Tensor",
    reference=reference,
    cpu=native.edit,
    check=check,
    ranked=1,
)


def replay(
    out: Tensor, grad: Tensor, A: Tensor, B: Tensor, gain: float, flags: Tensor | None
) -> Tensor:
    """The gradient of h, which is the edit with A and B swapped, of the rows that were edited.

    The kernels take two more arguments for this: a byte for each row, which they set where it is
    gated, and whether to read those flags instead. None stands for every row.
    """
    swapped = (grad, B, A, None, None, None, None, gain, 0.0, False, 0.0)
    if not observed(grad):
        return operator.launch(out, *swapped, flags, flags is not None)
    with without_autocast(grad):  # for a second derivative, or a batch of gradients
        found = reference(*swapped)
    if flags is None:
        return found
    return torch.where(flags.reshape(*grad.shape[:-1], 1).bool(), found, grad)


@with_direct_backward
class EditFunction(torch.autograd.Function):
    """For a gradient of h alone, which needs only the flags to be kept."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, constants: tuple[Any, ...]) -> Tensor:
        """`constants` are the other arguments of `reference`."""
        A, B, _center, _shift, gate, _seed, ctx.gain, threshold, edit_all, _noise = constants
        flags = None
        if not edit_all and (gate is not None or threshold > 0):
            flags = h.new_empty(h.numel() // h.shape[-1], dtype=torch.uint8)
        ctx.save_for_backward(A, B, flags)
        return operator.launch(torch.empty_like(h), h, *constants, flags, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        A, B, flags = ctx.saved_tensors
        return replay(torch.empty_like(grad), grad, A, B, ctx.gain, flags), None


def edit(h: Tensor, *constants: Any, out: Tensor | None = None) -> Tensor:
    """Takes the checked arguments of `reference`."""
    tensors = constants[: operator.tensor_count - 1]
    recorded = observed(h, *tensors)
    if out is not None or recorded > 1 or not has_kernel(h, tensors[0]):
        return operator(h, *constants, out=out)
    if recorded:
        return EditFunction.apply(h, constants)
    return operator.launch(torch.empty_like(h), h, *constants)
