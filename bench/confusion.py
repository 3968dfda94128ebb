"""confusion_loss with its backward pass."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fastforget as ff
from bench.cases import Case, Recipe, autograd_alone, compiled, with_backward

SHAPES = [(64, 10), (256, 10), (8192, 10), (256, 100), (4096, 100), (256, 1000), (2048, 1000)]
LARGE_SHAPES = [(1_000_000, 100), (131_072, 1000), (8192, 20_000)]  # for a GPU


def _combined(right: Tensor, wrong: Tensor) -> Tensor:
    return F.softplus(-right) + F.softplus(-wrong) + (right - wrong).abs()


def _closed_form(logits: Tensor, labels: Tensor) -> Tensor:
    log_p, classes = logits.log_softmax(1, dtype=torch.float32), logits.shape[1]
    right = F.nll_loss(log_p, labels)
    return _combined(right, (-log_p.sum() / len(labels) - right) / (classes - 1))


def _as_printed(logits: Tensor, labels: Tensor) -> Tensor:
    classes = logits.shape[1]
    others = (
        (labels + torch.arange(1, classes, device=labels.device)[:, None]) % classes
    ).flatten()
    return _combined(
        F.cross_entropy(logits, labels), F.cross_entropy(logits.repeat(classes - 1, 1), others)
    )


def case(rows: int, classes: int, dtype: torch.dtype = torch.float32) -> Case:
    logits, labels = (
        torch.randn(rows, classes).to(dtype).requires_grad_(),
        torch.randint(classes, (rows,)),
    )
    run = partial(with_backward, leaves=[logits], grad=None)
    return Case(
        {
            "operator": "confusion_loss + backward",
            "dtype": str(dtype)[6:],
            "shape": f"{rows}x{classes}",
        },
        ours=run(lambda: ff.confusion_loss(logits, labels)),
        tuned=[run(lambda: _closed_form(logits, labels))],
        compiled=[run(compiled(_closed_form, logits, labels))],
        paper=run(lambda: _as_printed(logits, labels)) if rows * classes**2 < 5e7 else None,
        bytes=3 * logits.nbytes,
        exps=logits.numel(),
        others=autograd_alone(logits),
        capturable=False,
    )


def recipes(device: torch.device) -> list[Recipe]:
    found = [Recipe(case, shape) for shape in SHAPES]
    for dtype in (torch.float32, torch.bfloat16) if device.type == "cuda" else ():
        found += [Recipe(case, (*shape, dtype)) for shape in LARGE_SHAPES]
    return found
