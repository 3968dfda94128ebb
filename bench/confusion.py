"""confusion_loss with its backward pass."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fastforget as ff
from bench.cases import Call, Case, compiled, measure, summarise
from bench.timing import record

SHAPES = [(64, 10), (256, 10), (8192, 10), (256, 100), (4096, 100), (256, 1000), (2048, 1000)]


def _combined(right: Tensor, wrong: Tensor) -> Tensor:
    return F.softplus(-right) + F.softplus(-wrong) + (right - wrong).abs()


def _closed_form(logits: Tensor, labels: Tensor) -> Tensor:
    log_p, classes = logits.log_softmax(1, dtype=torch.float32), logits.shape[1]
    right = F.nll_loss(log_p, labels)
    return _combined(right, (-log_p.sum() / len(labels) - right) / (classes - 1))


def _as_printed(logits: Tensor, labels: Tensor) -> Tensor:
    classes = logits.shape[1]
    others = ((labels + torch.arange(1, classes)[:, None]) % classes).flatten()
    return _combined(
        F.cross_entropy(logits, labels), F.cross_entropy(logits.repeat(classes - 1, 1), others)
    )


class _Nothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        return logits.new_empty(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.empty_like(ctx.saved_tensors[0])


def case(rows: int, classes: int, dtype: torch.dtype = torch.float32) -> Case:
    logits, labels = (
        torch.randn(rows, classes).to(dtype).requires_grad_(),
        torch.randint(classes, (rows,)),
    )

    def with_backward(loss: Callable[[], Tensor]) -> Call:
        return lambda: torch.autograd.grad(loss(), logits)

    return Case(
        {
            "operator": "confusion_loss + backward",
            "dtype": str(dtype)[6:],
            "shape": f"{rows}x{classes}",
        },
        ours=with_backward(lambda: ff.confusion_loss(logits, labels)),
        tuned=[with_backward(lambda: _closed_form(logits, labels))],
        compiled=with_backward(compiled(_closed_form, logits, labels)),
        paper=with_backward(lambda: _as_printed(logits, labels))
        if rows * classes**2 < 5e7
        else None,
        bytes=3 * logits.nbytes,
        exps=logits.numel(),
        # What autograd costs for a loss that does no work.
        others={"empty_function": with_backward(lambda: _Nothing.apply(logits))},
    )


def main() -> None:
    rows = [measure(case(*shape)) for shape in SHAPES]
    record("confusion", rows)
    summarise(rows, "dtype")
