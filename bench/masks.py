"""saliency_mask and masked_update_ over the tensors of a ResNet-18 and of a ViT-B/16."""

import torch
from torch import Tensor
from torchvision.models import get_model

import fastforget as ff
from bench.cases import Call, Case, measure, summarise
from bench.timing import record


def _random_like(model: str, dtype: torch.dtype) -> list[Tensor]:
    with torch.device("meta"):
        shapes = [weight.shape for weight in get_model(model).parameters()]
    # As in a real model, the layers' gradients differ in size by orders of magnitude.
    return [
        (torch.randn(shape) * 10 ** torch.empty(()).uniform_(-4, -2)).to(dtype) for shape in shapes
    ]


def _sigmoid(g: Tensor) -> Tensor:
    size = g.abs()
    return size < (size - 0.1).mul_(0.1).sigmoid_()


def _each(function, *lists: list[Tensor]) -> Call:  # noqa: ANN001
    """One kernel, compiled for any length, run on each tensor."""
    torch.compiler.reset()
    fast, flat = torch.compile(function, dynamic=True), [[x.view(-1) for x in xs] for xs in lists]
    return lambda: [fast(*parts) for parts in zip(*flat, strict=True)]


def cases(model: str, dtype: torch.dtype) -> list[Case]:
    grads, params = _random_like(model, dtype), _random_like(model, dtype)
    labels, size = {"dtype": str(dtype)[6:], "shape": model}, sum(g.nbytes for g in grads)

    def top() -> list[Tensor]:
        sizes = torch.cat([g.flatten() for g in grads]).abs_()
        cut = sizes.kthvalue(len(sizes) // 2).values
        return list((sizes > cut).split([g.numel() for g in grads]))

    mask = ff.saliency_mask(grads, "top")
    floats = [chosen.to(dtype) for chosen in mask.unpack()]
    bools = [chosen.bool() for chosen in floats]

    def update(p: Tensor, g: Tensor, m: Tensor) -> None:
        p.sub_(g * m, alpha=1e-3)

    return [
        Case(
            {"operator": "sigmoid mask"} | labels,
            ours=lambda: ff.saliency_mask(grads),
            tuned=[lambda: [_sigmoid(g) for g in grads]],
            compiled=_each(_sigmoid, grads),
            paper=lambda: [g.abs() < 1 / (1 + torch.exp(-0.1 * (g.abs() - 0.1))) for g in grads],
            bytes=size,
        ),
        # torch.compile has no kernel for a selection, and would call the same kthvalue.
        Case(
            {"operator": "top mask"} | labels,
            lambda: ff.saliency_mask(grads, "top"),
            [top],
            None,
            bytes=size,
        ),
        Case(
            {"operator": "masked update"} | labels,
            ours=lambda: ff.masked_update_(params, grads, mask, 1e-3),
            tuned=[lambda: torch._foreach_addcmul_(params, grads, floats, value=-1e-3)],
            compiled=_each(update, params, grads, bools),
            paper=lambda: [
                p.copy_(m * (p - 1e-3 * g) + (1 - m) * p)
                for p, g, m in zip(params, grads, floats, strict=True)
            ],
            bytes=3 * size,
            others={"unmasked": lambda: torch._foreach_add_(params, grads, alpha=-1e-3)},
        ),
    ]


def main() -> None:
    settings = [
        ("resnet18", torch.float32),
        ("vit_b_16", torch.float32),
        ("resnet18", torch.bfloat16),
        ("resnet18", torch.float16),
    ]
    rows = [measure(case) for setting in settings for case in cases(*setting)]
    record("masks", rows)
    summarise(rows, "operator", "dtype")
