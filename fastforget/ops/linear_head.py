"""project_smooth under an nn.Linear: three thin products, then the smooth operator."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastforget.ops.checks import check_floats, check_shape
from fastforget.ops.edit import is_gated, replay
from fastforget.ops.native import native
from fastforget.ops.operator import (
    gpu_kernels,
    has_kernel,
    is_unobserved,
    pull_back,
    without_autocast,
    working_dtype,
)
from fastforget.ops.smooth import Plan, smooth, smooth_backward

Head = Callable[[Tensor], Tensor]
Products = tuple[Tensor, Tensor, Tensor]  # the logits, the coordinates and the directions


def as_linear(head: Head) -> nn.Linear | None:
    """The head, if calling it does nothing but multiply and add."""
    if type(head) is nn.Linear:
        hooked = (
            head._forward_hooks
            or head._forward_pre_hooks
            or head._backward_hooks
            or head._backward_pre_hooks
        )
        return None if hooked or "forward" in head.__dict__ else head
    if not callable(head):
        raise TypeError(f"head must be an nn.Linear or a callable, got {type(head).__name__}")
    return None


def products(
    rows: Tensor, weight: Tensor, bias: Tensor | None, U: Tensor, center: Tensor | None
) -> Products:
    dtype = working_dtype(rows)
    rows, weight, U = rows.to(dtype), weight.to(dtype), U.to(dtype)
    with without_autocast(rows):
        return (
            F.linear(rows, weight, None if bias is None else bias.to(dtype)),
            (rows if center is None else rows - center.to(dtype)) @ U,
            F.linear(U.T, weight),
        )


def _differentiable(*arguments: Any) -> Tensor:
    *tensors, seed, plan = arguments
    return smooth(*products(*tensors), seed, *plan).to(tensors[0].dtype)


def _fused_products(rows: Tensor, *operands: Any) -> Products:
    return (products if rows.is_cpu else gpu_kernels().products)(rows, *operands)


def _are_few(rows: Tensor) -> bool:
    """Then a CPU spends its time reading the weights, which the kernels do once, in any dtype."""
    return rows.is_cpu and rows.shape[0] <= native.FEW_ROWS


def _version(tensor: Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version


class _Smooth(torch.autograd.Function):
    """One node in autograd's graph, for gradients of the rows and the head."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        bias, U, center, seed, ctx.plan = rest
        pooled = rows.new_empty((rows.shape[0], weight.shape[0]), dtype=torch.float32)
        fastest = weight
        if _are_few(rows):
            (count, classes), rank = pooled.shape, U.shape[1]
            kept = tuple(map(pooled.new_empty, [pooled.shape, (count, rank), (rank, classes)]))
            native.smooth_head(pooled, rows, U, center, weight, bias, seed, *ctx.plan, *kept)
        else:
            # A GPU multiplies 16-bit operands far faster; a CPU, far slower.
            fastest = weight if rows.is_cuda and rows.dtype == weight.dtype else weight.float()
            kept = _fused_products(rows, fastest, bias, U, center)
            smooth.fill(pooled, *kept, seed, *ctx.plan)
        # Autograd forbids changes to what is saved, so save only what a first derivative reads.
        ctx.inputs = (rows, weight, bias, U, center)
        ctx.versions = list(map(_version, ctx.inputs))
        read = None if not weight.requires_grad else rows.clone() if rows.is_inference() else rows
        ctx.save_for_backward(read, fastest, U, seed, pooled, *kept)
        return pooled.to(rows.dtype, copy=True)  # which the caller may then change in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, U, seed, pooled, *kept = ctx.saved_tensors
        needed, grads = ctx.needs_input_grad, list[Tensor | None]([None] * 7)
        with without_autocast(grad):
            if torch.is_grad_enabled() or not is_unobserved(grad):
                if ctx.versions != list(map(_version, ctx.inputs)):
                    raise RuntimeError("an input of project_smooth was since modified in place")
                return tuple(
                    pull_back(_differentiable, (*ctx.inputs, seed, ctx.plan), needed)[1](grad)
                )
            both = smooth_backward(grad, pooled, *kept, seed, *ctx.plan, needed[1])
            of_logits = both[: len(grad)] if needed[1] else both
            if needed[0]:
                grads[0] = _through_edit(_through_head(of_logits, weight), U, kept[1], ctx.plan)
            if needed[1]:  # in float32, since along U the two terms are large and cancel
                along = both[len(grad) :].T @ U.T.float()
                grads[1] = along.addmm_(of_logits.T, rows.float())
            if needed[2]:
                grads[2] = of_logits.sum(0)
        return tuple(grads)


def _through_head(grad: Tensor, weight: Tensor) -> Tensor:
    if not _are_few(grad):
        return grad.to(weight.dtype) @ weight
    out = grad.new_empty((grad.shape[0], weight.shape[1]))
    native.head_backward(out, grad, weight)
    return out


def _through_edit(grad: Tensor, U: Tensor, coordinates: Tensor, plan: Plan) -> Tensor:
    """The rows reach the head through the projection, so their gradient goes back through it."""
    every_row = plan.edit_all or plan.threshold <= 0
    flags = None if every_row else is_gated(coordinates[:, 0].abs(), plan.threshold)
    return replay(grad, grad, U, U, plan.gain, flags if flags is None else flags.view(torch.uint8))


def through_linear(
    h: Tensor, U: Tensor, center: Tensor | None, head: nn.Linear, seed: Tensor | None, plan: Plan
) -> Tensor:
    weight, bias = head.weight, head.bias
    check_floats("head.weight", weight, h)
    (classes, width), (*leading, d) = weight.shape, h.shape
    if width != d or not classes:
        raise ValueError(f"head maps {width} features to {classes} classes, but h has {d} features")
    if bias is not None:
        check_shape("head.bias", bias, h, (classes,))
    flat = len(leading) == 1
    trainable = (h if flat else h.reshape(-1, d), weight, bias)
    arguments = (*trainable, U, center, seed, plan)
    fused = has_kernel(h, U) and h.numel()
    if fused and is_unobserved(*trainable, U, center):
        found = _fused_products(*trainable, U, center)
        pooled = smooth.fill(torch.empty_like(found[0], dtype=h.dtype), *found, seed, *plan)
    elif fused and is_unobserved(U, center) and is_unobserved(*trainable, ignoring_autograd=True):
        pooled = _Smooth.apply(*arguments)
    else:
        pooled = _differentiable(*arguments)
    return pooled if flat else pooled.reshape(*leading, classes)
