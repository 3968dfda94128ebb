"""saliency_mask and masked_update_ over the tensors of a ResNet-18 and of a ViT-B/16."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.models import get_model

import fastforget as ff
from bench.cases import Call, Case, Recipe
from bench.timing import Row

SETTINGS = [
    ("resnet18", torch.float32),
    ("resnet18", torch.bfloat16),
    ("resnet18", torch.float16),
    ("vit_b_16", torch.float32),
    ("vit_b_16", torch.bfloat16),
]


def _random_like(model: str, dtype: torch.dtype) -> list[Tensor]:
    with torch.device("meta"):
        shapes = [weight.shape for weight in get_model(model).parameters()]
    # As in a real model, the layers' gradients differ in size by orders of magnitude.
    return [
        (torch.randn(shape) * 10 ** torch.empty(()).uniform_(-4, -2)).to(dtype) for shape in shapes
    ]


def _labels(operator: str, model: str, dtype: torch.dtype) -> Row:
    return {"operator": operator, "dtype": str(dtype)[6:], "shape": model}


def _each(function: Callable[..., object], *lists: list[Tensor]) -> Call:
    flat = [[x.view(-1) for x in xs] for xs in lists]
    return lambda: [function(*parts) for parts in zip(*flat, strict=True)]


def _sigmoid(g: Tensor) -> Tensor:
    size = g.abs()
    return size < (size - 0.1).mul_(0.1).sigmoid_()


def sigmoid_mask(model: str, dtype: torch.dtype) -> Case:
    grads, fast = _random_like(model, dtype), torch.compile(_sigmoid, dynamic=True)
    flat = [g.view(-1) for g in grads]
    return Case(
        _labels("sigmoid mask", model, dtype),
        ours=lambda: ff.saliency_mask(grads),
        tuned=[_each(_sigmoid, grads), lambda: _sigmoid(torch.cat(flat))],
        compiled=[_each(fast, grads), lambda: fast(torch.cat(flat))],
        paper=lambda: [g.abs() < 1 / (1 + torch.exp(-0.1 * (g.abs() - 0.1))) for g in grads],
        bytes=sum(g.nbytes for g in grads),
    )


def top_mask(model: str, dtype: torch.dtype) -> Case:
    grads = _random_like(model, dtype)
    flat, half = [g.view(-1) for g in grads], sum(g.numel() for g in grads) // 2

    def above(cut: Callable[[Tensor], Tensor]) -> Call:
        return lambda: (sizes := torch.cat(flat).abs_()) > cut(sizes)

    # On a GPU kthvalue gives a whole vector to one block, and topk or even a sort is faster.
    cuts = (
        [lambda x: x.kthvalue(half).values]
        if grads[0].is_cpu
        else [lambda x: x.topk(half, sorted=False).values.min(), lambda x: x.sort().values[half]]
    )
    return Case(
        _labels("top mask", model, dtype),
        ours=lambda: ff.saliency_mask(grads, "top"),
        tuned=list(map(above, cuts)),
        compiled=[],  # it has no kernel for a selection, and would call the same ones
        bytes=sum(g.nbytes for g in grads),
    )


def _update(p: Tensor, g: Tensor, m: Tensor) -> None:
    p.sub_(g * m, alpha=1e-3)


def masked_update(model: str, dtype: torch.dtype) -> Case:
    grads, params = _random_like(model, dtype), _random_like(model, dtype)
    # The kernels skip stretches with no bit set, which a top share of these gradients has many of.
    mask = ff.saliency_mask(grads, "stochastic")
    floats = [chosen.to(dtype) for chosen in mask.unpack()]
    bools = [chosen.bool() for chosen in floats]
    return Case(
        _labels("masked update", model, dtype),
        ours=lambda: ff.masked_update_(params, grads, mask, 1e-3),
        tuned=[lambda: torch._foreach_addcmul_(params, grads, floats, value=-1e-3)],
        compiled=[_each(torch.compile(_update, dynamic=True), params, grads, bools)],
        paper=lambda: [
            p.copy_(m * (p - 1e-3 * g) + (1 - m) * p)
            for p, g, m in zip(params, grads, floats, strict=True)
        ],
        bytes=3 * sum(g.nbytes for g in grads),
        others={"unmasked": lambda: torch._foreach_add_(params, grads, alpha=-1e-3)},
    )


def recipes(device: torch.device) -> list[Recipe]:
    makers = (sigmoid_mask, top_mask, masked_update)
    return [Recipe(make, setting) for make in makers for setting in SETTINGS]
