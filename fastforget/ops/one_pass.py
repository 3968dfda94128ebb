"""project_smooth under an nn.Linear on the CPU, as one kernel each way.

At common sizes Python is most of the time, so this does the least of it: the extension checks the
arguments, and all that a gradient needs is kept in one tensor.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from fastforget.ops.linear_head import Constants, by_reference, remember
from fastforget.ops.native import CPU, native
from fastforget.ops.operator import is_unobserved, needs_grad


def suits_one_pass(h: Tensor, weight: Tensor) -> bool:
    size = h.numel()
    return size > 0 and (
        weight.numel() <= native.SMALL_HEAD or size <= native.FEW_ROWS * h.shape[-1]
    )


def _smooth(
    h: Tensor, weight: Tensor, bias: Tensor | None, constants: Constants, kept: Tensor | None
) -> Tensor:
    U, center, seed, plan = constants
    out = torch.empty(*h.shape[:-1], weight.shape[0], dtype=h.dtype, device=CPU)
    native.smooth_head(out, h, U, center, weight, bias, seed, *plan, kept)
    return out


class _OnePass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, h: Tensor, weight: Tensor, bias: Tensor | None, constants: Constants
    ) -> Tensor:
        U, _, seed, plan = constants
        size = native.kept_size(h, weight, U, plan.noise, plan.samples)
        kept = torch.empty(size, dtype=torch.float32, device=CPU)
        ctx.save_for_backward(remember(ctx, h, weight, bias, constants), weight, U, seed, kept)
        return _smooth(h, weight, bias, constants, kept)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        h, weight, U, seed, kept = ctx.saved_tensors
        if is_grad_enabled() or not is_unobserved(grad):
            return by_reference(ctx, grad, seed)
        for_h, for_weight, for_bias, _ = ctx.needs_input_grad
        (*leading, classes), d = grad.shape, U.shape[0]
        of_h = torch.empty(*leading, d, dtype=grad.dtype, device=CPU) if for_h else None
        of_weight = torch.empty_like(weight) if for_weight else None
        of_bias = kept.new_empty(classes) if for_bias else None
        native.smooth_head_backward(
            of_h, of_weight, of_bias, grad, kept, h, weight, U, seed, *ctx.plan
        )
        return of_h, of_weight, of_bias, None


def in_one_pass(h: Tensor, weight: Tensor, bias: Tensor | None, constants: Constants) -> Tensor:
    """For CPU tensors that nothing observes but autograd of the first three."""
    if needs_grad(h, weight, bias):
        return _OnePass.apply(h, weight, bias, constants)
    return _smooth(h, weight, bias, constants, None)
