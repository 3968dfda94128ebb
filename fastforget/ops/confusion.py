"""CONFUSE's confusion loss (Eq. 2), without building the confusion set.

right = mean(logsumexp(z) - z[label])                          the forget set's error
wrong = mean(logsumexp(z) - (sum(z) - z[label]) / (C - 1))     the error on all other labels
loss  = -log sigmoid(right) - log sigmoid(wrong) + |right - wrong|

The forward operator returns the loss, its slopes in `right` and `wrong`, and each row's
logsumexp, in one vector. From those the backward operator needs one exp for each logit.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastforget.ops.checks import KERNEL_DTYPES, check_floats, check_shape
from fastforget.ops.native import native
from fastforget.ops.observers import needs_plain_torch, observed, with_direct_backward
from fastforget.ops.operator import (
    Operator,
    has_kernel,
    pull_back,
    working_dtype,
)


def forward_reference(logits: Tensor, labels: Tensor) -> Tensor:
    z = logits.to(working_dtype(logits))
    inside = labels.clamp(0, z.shape[1] - 1)
    own = z.gather(1, inside[:, None])[:, 0].masked_fill(inside != labels, torch.nan)
    log_sums = z.logsumexp(1)
    right = (log_sums - own).mean()
    wrong = (log_sums - (z.sum(1) - own) / (z.shape[1] - 1)).mean()
    loss = -F.logsigmoid(right) - F.logsigmoid(wrong) + (right - wrong).abs()
    sign = (right - wrong).sign()
    return torch.cat(
        [torch.stack([loss, sign - (-right).sigmoid(), -sign - (-wrong).sigmoid()]), log_sums]
    )


def backward_reference(logits: Tensor, labels: Tensor, saved: Tensor, grad: Tensor) -> Tensor:
    right, wrong = saved[1:3] * grad / logits.shape[0]
    p = (logits - saved[3:, None]).exp()
    own = F.one_hot(labels, logits.shape[1]).to(p.dtype)
    return (right * (p - own) + wrong * (p - (1 - own) / (logits.shape[1] - 1))).to(logits.dtype)


def check(logits: Tensor, labels: Tensor, *rest: Tensor) -> None:
    check_floats("logits", logits)
    if not isinstance(labels, Tensor) or labels.dtype != torch.int64:
        raise TypeError(
            f"labels must be a tensor of integers, got {getattr(labels, 'dtype', type(labels))}"
        )
    shape = logits.shape
    if len(shape) != 2 or not shape[0] or shape[1] < 2 or labels.shape != shape[:1]:
        raise ValueError(
            "logits must be [rows, classes] with a row and two classes or more, and labels [rows]; "
            f"got {list(shape)} and {list(labels.shape)}"
        )
    if labels.device != logits.device:
        raise ValueError(f"labels is on {labels.device}, but logits is on {logits.device}")
    if rest:
        check_shape("saved", rest[0], logits, (shape[0] + 3,))
        check_shape("grad", rest[1], logits, ())


confusion_forward = Operator(
    "confusion_forward(Tensor logits, Tensor labels) -> Tensor",
    reference=forward_reference,
    cpu=native.confusion_forward,
    allocate=lambda logits, _: logits.new_empty(logits.shape[0] + 3, dtype=working_dtype(logits)),
    check=check,
)
confusion_backward = Operator(
    "confusion_backward(Tensor logits, Tensor labels, Tensor saved, Tensor grad) -> Tensor",
    reference=backward_reference,
    cpu=native.confusion_backward,
    check=check,
)


def _reference_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return forward_reference(logits, labels)[0]


class _ConfusionLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        saved = confusion_forward(logits, labels)
        ctx.save_for_backward(logits, labels, saved)
        return torch.select_copy(saved, 0, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        logits, labels, saved = ctx.saved_tensors
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():  # a second derivative
            return pull_back(_reference_loss, (logits, labels), (True, False))[1](grad)[0], None
        return confusion_backward(logits, labels, saved, grad), None


@with_direct_backward
class _OnTheCpu(torch.autograd.Function):
    """The same for plain CPU tensors, with the least Python: at common sizes that is the cost."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        loss = logits.new_empty((), dtype=torch.float32)
        ctx.save_for_backward(logits, labels)
        ctx.sums = native.confusion_loss(loss, logits, labels)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        logits, labels = ctx.saved_tensors
        if torch.is_grad_enabled() or observed(grad):
            return pull_back(_reference_loss, (logits, labels), (True, False))[1](grad)[0], None
        out = torch.empty_like(logits)
        native.confusion_backward(out, logits, labels, ctx.sums, grad)
        return out, None


def confusion_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Eq. 2 of CONFUSE for `logits [rows, classes]` and the true `labels [rows]`, in float32.

    A label out of range raises in the CPU kernel. Elsewhere nothing is made to wait: it gives NaN.
    """
    if (
        type(logits) is Tensor
        and logits.is_cpu
        and logits.dtype in KERNEL_DTYPES
        and observed(logits, labels) <= 1
    ):
        try:
            return _OnTheCpu.apply(logits, labels)
        except (BufferError, RuntimeError, TypeError, ValueError):
            pass  # The extension refuses bad arguments; what follows converts or explains them.
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        labels = labels.long().contiguous()
    check(logits, labels)
    if needs_plain_torch() or not has_kernel(logits):
        return _reference_loss(logits, labels)
    return _ConfusionLoss.apply(logits, labels)
