"""project_smooth's common cases on the CPU, as one call of the extension each way.

At common sizes Python is most of the time, so this does the least of it: the extension checks the
arguments and makes the results, and all that a gradient needs is kept in one tensor. Both
functions return None for a case that they leave to the general way.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from fastforget.ops.edit import EditFunction
from fastforget.ops.linear_head import Constants, by_reference, remember
from fastforget.ops.native import native
from fastforget.ops.noise import draw_seed
from fastforget.ops.observers import observed, with_direct_backward
from fastforget.ops.smooth import Plan


def without_head(
    h: Tensor, U: Tensor, center: Tensor | None, plan: Plan, generator: torch.Generator | None
) -> Tensor | None:
    recorded = observed(h, U, center)
    if recorded > 1:  # more than a gradient of h
        return None
    gain, threshold, edit_all, noise, _, _ = plan
    seed = draw_seed(generator, h.device) if noise else None
    constants = (U, U, center, None, None, seed, gain, threshold, edit_all, noise)
    if recorded:
        return EditFunction.apply(h, constants)
    native.edit(out := torch.empty_like(h), h, *constants, None, False)
    return out


def under_head(
    h: Tensor,
    U: Tensor,
    center: Tensor | None,
    head: nn.Linear,
    plan: Plan,
    generator: torch.Generator | None,
) -> Tensor | None:
    # `head.weight` would first raise an AttributeError, and only then look among the parameters.
    attributes: dict[str, Any] = {**head._buffers, **head._parameters, **vars(head)}
    weight, bias = attributes["weight"], attributes["bias"]
    recorded = observed(h, weight, bias, U, center)
    if recorded > 3:  # more than gradients of h and the head
        return None
    seed = draw_seed(generator, h.device) if plan.noise else None
    if recorded:
        return _UnderHead.apply(h, weight, bias, Constants(U, center, seed, plan))
    return native.smooth_head(h, weight, bias, U, center, seed, *plan, False)[0]


@with_direct_backward
class _UnderHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, h: Tensor, weight: Tensor, bias: Tensor | None, constants: Constants
    ) -> Tensor:
        U, center, seed, plan = constants
        out, kept = native.smooth_head(h, weight, bias, U, center, seed, *plan, True)
        ctx.save_for_backward(kept, remember(ctx, h, weight, bias, constants), weight, U, seed)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if is_grad_enabled() or observed(grad):
            return by_reference(ctx, grad, saved[-1])
        return *native.smooth_head_backward(grad, *saved, *ctx.plan, ctx.needs_input_grad), None
