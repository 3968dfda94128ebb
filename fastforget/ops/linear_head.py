"""project_smooth under an nn.Linear: three thin products, then the smooth operator."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastforget.ops.checks import check_floats, check_shape
from fastforget.ops.edit import is_gated, replay
from fastforget.ops.observers import observed
from fastforget.ops.operator import (
    gpu_kernels,
    has_kernel,
    pull_back,
    without_autocast,
    working_dtype,
)
from fastforget.ops.smooth import Plan, smooth, smooth_backward

Head = Callable[[Tensor], Tensor]
Products = tuple[Tensor, Tensor, Tensor]  # the logits, the coordinates and the directions


class Constants(NamedTuple):
    """The arguments beside h and the head, which the fused gradients leave out."""

    U: Tensor
    center: Tensor | None
    seed: Tensor | None
    plan: Plan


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
    bias = None if bias is None else bias.to(dtype)
    with without_autocast(rows):
        coordinates = (rows if center is None else rows - center.to(dtype)) @ U
        return F.linear(rows, weight, bias), coordinates, F.linear(U.T, weight)


def _differentiable(h: Tensor, weight: Tensor, bias: Tensor | None, constants: Constants) -> Tensor:
    U, center, seed, plan = constants
    found = products(h.reshape(-1, h.shape[-1]), weight, bias, U, center)
    return smooth(*found, seed, *plan).to(h.dtype).reshape(*h.shape[:-1], weight.shape[0])


def _fused_products(rows: Tensor, *rest: Any) -> Products:
    return (products if rows.is_cpu else gpu_kernels().products)(rows, *rest)


def _versions(tensors: Sequence[Tensor | None]) -> list[int]:
    return [x._version for x in tensors if x is not None and not x.is_inference()]


def remember(
    ctx: Any, h: Tensor, weight: Tensor, bias: Tensor | None, constants: Constants
) -> Tensor | None:
    """Notes the call for `by_reference`, and returns h if a first derivative will read it.

    Autograd forbids changes to what is saved, so nothing else is. The seed is left for the caller
    to save: checkpointing may draw another.
    """
    U, center, _, ctx.plan = constants
    ctx.inputs = inputs = (h, weight, bias, U, center)
    ctx.versions = _versions(inputs)
    return None if not weight.requires_grad else h.clone() if h.is_inference() else h


def by_reference(ctx: Any, grad: Tensor, seed: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gradients for a second derivative, or for a batch of them."""
    if ctx.versions != _versions(ctx.inputs):
        raise RuntimeError("an input of project_smooth was since modified in place")
    *trainable, U, center = ctx.inputs
    arguments = (*trainable, Constants(U, center, seed, ctx.plan))
    with without_autocast(grad):
        _, gradients = pull_back(_differentiable, arguments, ctx.needs_input_grad)
        return tuple(gradients(grad))


def head_gradients(
    ctx: Any, of_products: Tensor, h: Tensor, U: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Of the weight and the bias, from the result of `smooth_backward`."""
    _, for_weight, for_bias, _ = ctx.needs_input_grad
    of_logits, of_weight = of_products, None
    if for_weight:  # in float32, since along U the two terms are large and cancel
        of_logits, of_directions = of_products.tensor_split([-U.shape[1]])
        with without_autocast(of_products):
            of_weight = of_directions.T @ U.T.float()
            of_weight.addmm_(of_logits.T, h.reshape(len(of_logits), -1).float())
    return of_weight, of_logits.sum(0) if for_bias else None


class _Smooth(torch.autograd.Function):
    """One node in autograd's graph, for gradients of the rows and the head."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, constants: Constants
    ) -> Tensor:
        U, center, seed, plan = constants
        # A GPU multiplies 16-bit operands far faster; a CPU, far slower.
        fastest = weight if rows.is_cuda and rows.dtype == weight.dtype else weight.float()
        kept = _fused_products(rows, fastest, bias, U, center)
        pooled = smooth.launch(torch.empty_like(kept[0]), *kept, seed, *plan)
        read = remember(ctx, rows, weight, bias, constants)
        ctx.save_for_backward(read, fastest, U, seed, pooled, *kept)
        return pooled.to(rows.dtype, copy=True)  # which the caller may then change in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, U, seed, pooled, *kept = ctx.saved_tensors
        if torch.is_grad_enabled() or observed(grad):
            return by_reference(ctx, grad, seed)
        for_rows, for_weight, _, _ = ctx.needs_input_grad
        of_products = smooth_backward(grad, pooled, *kept, seed, *ctx.plan, for_weight)
        of_rows = None
        if for_rows:
            with without_autocast(grad):
                of_rows = of_products[: len(grad)].to(weight.dtype) @ weight
            of_rows = _through_edit(of_rows, U, kept[1], ctx.plan)
        return of_rows, *head_gradients(ctx, of_products, rows, U), None


def _through_edit(grad: Tensor, U: Tensor, coordinates: Tensor, plan: Plan) -> Tensor:
    """The rows reach the head through the projection, so their gradient goes back through it."""
    every_row = plan.edit_all or plan.threshold <= 0
    flags = None if every_row else is_gated(coordinates[:, 0].abs(), plan.threshold)
    return replay(grad, grad, U, U, plan.gain, flags if flags is None else flags.view(torch.uint8))


def through_linear(h: Tensor, head: nn.Linear, constants: Constants) -> Tensor:
    (U, center, seed, plan), weight, bias = constants, head.weight, head.bias
    check_floats("head.weight", weight, h)
    if weight.dim() != 2:
        raise ValueError(f"head.weight must be a matrix, got shape {list(weight.shape)}")
    (classes, width), (*leading, d) = weight.shape, h.shape
    if width != d or not classes:
        raise ValueError(f"head maps {width} features to {classes} classes, but h has {d} features")
    if bias is not None:
        check_shape("head.bias", bias, h, (classes,))
    flat = len(leading) == 1
    trainable = (h if flat else h.reshape(-1, d), weight, bias)
    recorded = observed(*trainable, U, center)
    if recorded > len(trainable) or not has_kernel(h, U):
        return _differentiable(h, weight, bias, constants)
    if recorded:
        pooled = _Smooth.apply(*trainable, constants)
    else:
        found = _fused_products(*trainable, U, center)
        pooled = smooth.launch(torch.empty_like(found[0], dtype=h.dtype), *found, seed, *plan)
    return pooled if flat else pooled.reshape(*leading, classes)
