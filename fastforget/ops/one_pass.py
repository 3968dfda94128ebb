"""project_smooth under an nn.Linear on the CPU, as one kernel each way.

At common sizes Python is most of the time, so this does the least of it: the extension checks the
arguments, and all that a gradient needs is kept in one tensor.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from fastforget.ops.linear_head import Rest, by_reference, head_gradients, remember
from fastforget.ops.native import CPU, native
from fastforget.ops.operator import is_unobserved, needs_grad

_SMALL_HEAD = 2**20  # weights that stay in cache


def suits_one_pass(h: Tensor, weight: Tensor) -> bool:
    """Many rows under a large head are a large matrix product, which BLAS does better."""
    size = h.numel()
    return size > 0 and (weight.numel() <= _SMALL_HEAD or size <= native.FEW_ROWS * h.shape[-1])


def _smooth(h: Tensor, weight: Tensor, bias: Tensor | None, rest: Rest, kept: Any) -> Tensor:
    U, center, seed, plan = rest
    out = torch.empty(*h.shape[:-1], weight.shape[0], dtype=h.dtype, device=CPU)
    native.smooth_head(out, h, U, center, weight, bias, seed, *plan, kept)
    return out


class _OnePass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, bias: Tensor | None, rest: Rest) -> Tensor:
        U = rest[0]
        kept = torch.empty(native.kept_size(h, weight, U), dtype=torch.float32, device=CPU)
        ctx.save_for_backward(remember(ctx, h, weight, bias, rest), weight, U, kept)
        return _smooth(h, weight, bias, rest, kept)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        h, weight, U, kept = ctx.saved_tensors
        if is_grad_enabled() or not is_unobserved(grad):
            return by_reference(ctx, grad)
        for_h, for_weight, for_bias, _ = ctx.needs_input_grad
        (original, _, _, _, _), seed, plan, _ = ctx.call
        of_h = torch.empty_like(original) if for_h else None
        if not (for_weight or for_bias):
            native.smooth_head_backward(of_h, None, grad, kept, weight, U, seed, *plan, False)
            return of_h, None, None, None
        classes = weight.shape[0]
        both = kept.new_empty(grad.numel() // classes + U.shape[1] * for_weight, classes)
        native.smooth_head_backward(of_h, both, grad, kept, weight, U, seed, *plan, for_weight)
        return of_h, *head_gradients(ctx, both, h, U), None


def in_one_pass(h: Tensor, weight: Tensor, bias: Tensor | None, rest: Rest) -> Tensor:
    """For CPU tensors that nothing observes but autograd of the first three."""
    if needs_grad(h, weight, bias):
        return _OnePass.apply(h, weight, bias, rest)
    return _smooth(h, weight, bias, rest, None)
