"""A masked optimiser step over a list of tensors, in one pass. Other weights keep their bits."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastforget.ops.checks import check_floats, check_number, check_shape, check_writable
from fastforget.ops.mask import SaliencyMask, device_index, in_order, tensor_list
from fastforget.ops.native import native
from fastforget.ops.operator import working_dtype


class Step(NamedTuple):
    lr: float
    weight_decay: float = 0.0
    beta1: float = 0.0  # SGD's momentum
    beta2: float = 0.0
    eps: float = 0.0
    number: int = 1


def reference(weight: Tensor, grad: Tensor, mask: Tensor, step: Step, *state: Tensor) -> None:
    """Plain SGD without state, SGD with momentum for one state tensor, AdamW for two."""
    w, g = weight.to(working_dtype(weight)), grad.to(working_dtype(weight))
    if len(state) == 2:
        new = [state[0].lerp(g, 1 - step.beta1), state[1].lerp(g * g, 1 - step.beta2)]
        scale = (new[1] / (1 - step.beta2**step.number)).sqrt() + step.eps
        g = new[0] / (1 - step.beta1**step.number) / scale + step.weight_decay * w
    else:
        g = g + step.weight_decay * w if step.weight_decay else g
        new = [step.beta1 * momentum + g for momentum in state]
        g = new[0] if new else g
    for old, value in zip((weight, *state), (w - step.lr * g, *new), strict=True):
        old.copy_(torch.where(mask, value.to(old.dtype), old))


def check_mask(mask: SaliencyMask, params: Sequence[Any]) -> None:
    if not isinstance(mask, SaliencyMask):
        raise TypeError(f"mask must come from saliency_mask, got {type(mask).__name__}")
    if len(params) != len(mask):
        raise ValueError(f"there are {len(params)} params, but the mask covers {len(mask)} tensors")
    for index, (param, shape) in enumerate(zip(params, mask.shapes, strict=True)):
        check_floats(f"params[{index}]", param, mask.bits)
        if shape is not None and param.shape != shape:
            raise ValueError(
                f"params[{index}] has shape {list(param.shape)}, but its mask {list(shape)}"
            )


def masked_step(
    params: list[Any], grads: list[Any], mask: SaliencyMask, step: Step, *states: list[Any]
) -> None:
    """Each of `states` has a tensor for each parameter with a gradient, float32 or better."""
    if not (isinstance(mask, SaliencyMask) and _as_they_lie(params, grads, mask, step, states)):
        check_mask(mask, params)
        if len(grads) != len(params):
            raise ValueError(f"there are {len(params)} params but {len(grads)} grads")
        active = [i for i, g in enumerate(grads) if g is not None and mask.shapes[i] is not None]
        for i in active:
            check_shape(f"grads[{i}]", grads[i], params[i], params[i].shape)
            check_writable(f"params[{i}]", params[i])
        with torch.no_grad():
            if not _through_copies(params, grads, mask, step, states, active):
                chosen: list[Any] = mask.unpack()
                for i in active:
                    reference(params[i], grads[i], chosen[i], step, *(state[i] for state in states))
    stepped = zip(params, grads, mask.shapes, strict=True)
    torch.autograd.graph.increment_version(
        [p for p, g, s in stepped if not (g is None or s is None)]
    )


def _launch(
    tensors: Sequence[list[Any]], mask: SaliencyMask, shapes: Sequence[Any], step: Step
) -> bool:
    index = device_index(mask.bits)
    lists = [*tensors, [], []][:4]
    return index is not None and bool(native.step(*lists, mask.bits, shapes, *step, index))


def _as_they_lie(
    params: list[Any], grads: list[Any], mask: SaliencyMask, step: Step, states: Sequence[list[Any]]
) -> bool:
    """The extension checks everything before it writes, far faster than Python can."""
    try:
        if any(map(Tensor.is_neg, [*params, *[g for g in grads if g is not None]])):
            return False
        tensors, shapes = [params, grads, *states], list(mask.shapes)
        if any(mask.orders):
            tensors = [
                [
                    x if x is None or o is None else x.permute(o)
                    for x, o in zip(xs, mask.orders, strict=True)
                ]
                for xs in tensors
            ]
            shapes = [
                s if o is None else x.shape
                for s, o, x in zip(shapes, mask.orders, tensors[0], strict=True)
            ]
            if any(
                o and p.shape != s for p, s, o in zip(params, mask.shapes, mask.orders, strict=True)
            ):
                return False
        return _launch(tensors, mask, shapes, step)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return False  # the caller's checks say what is wrong


def _through_copies(
    params: list[Any],
    grads: list[Any],
    mask: SaliencyMask,
    step: Step,
    states: Sequence[list[Any]],
    active: list[int],
) -> bool:
    """Copies the tensors that are not laid out as the mask is, and writes the results back."""
    if len({params[i].data_ptr() for i in active}) < len(active):
        return False
    views = [[None if x is None else x.detach() for x in xs] for xs in (params, grads, *states)]
    copies: list[list[Any]] = [list(xs) for xs in views]
    for xs, ys in zip(views, copies, strict=True):
        for i in active:
            xs[i] = in_order(xs[i], mask.orders[i])  # type: ignore[arg-type]
            ys[i] = xs[i].resolve_neg().contiguous()  # type: ignore[union-attr]
    shapes = [None if s is None else p.shape for s, p in zip(mask.shapes, copies[0], strict=True)]
    if not _launch(copies, mask, shapes, step):
        return False
    for xs, ys in [(views[0], copies[0]), *zip(views[2:], copies[2:], strict=True)]:
        for i in active:
            if xs[i] is not ys[i]:
                xs[i].copy_(ys[i])  # type: ignore[union-attr]
    return True


def masked_update_(
    params: Tensor | Iterable[Tensor],
    grads: Tensor | Iterable[Tensor | None],
    mask: SaliencyMask,
    lr: float,
) -> None:
    """`p -= lr * g` in place, where the mask is set. A gradient of None skips its parameter."""
    check_number("lr", lr, -math.inf)
    masked_step(tensor_list("params", params), tensor_list("grads", grads), mask, Step(lr))
