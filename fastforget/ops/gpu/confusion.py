"""The confusion loss on a GPU. Sums have a fixed order, and nothing waits for the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastforget.ops.gpu.common import block_size, load, log_add

_TILE = 2048  # logits a program holds at once


@triton.jit
def errors_kernel(
    saved: tl.tensor,
    partial: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    row_count: tl.tensor,
    strides: tl.tuple,
    CLASSES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64)
    rows = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    live = rows < row_count
    logits += rows * strides[0]
    log_sum = tl.full((BLOCK_ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_ROWS,), tl.float32)
    for start in range(0, CLASSES, BLOCK_CLASSES):
        classes = (start + tl.arange(0, BLOCK_CLASSES).to(tl.int64))[None, :]
        z = load(logits[:, None] + classes * strides[1], live[:, None] & (classes < CLASSES))
        total += tl.sum(z, 1)
        log_sum = log_add(log_sum, tl.where(classes < CLASSES, z, float("-inf")), 1)
    label = tl.load(labels + rows, live, other=0)
    valid = (label >= 0) & (label < CLASSES)
    own = tl.where(valid, load(logits + label * strides[1], live & valid), float("nan"))
    tl.store(saved + 3 + rows, log_sum, live)
    wrong = log_sum - (total - own) / (CLASSES - 1)
    tl.store(partial + 2 * block, tl.sum(tl.where(live, log_sum - own, 0.0), 0) / row_count)
    tl.store(partial + 2 * block + 1, tl.sum(tl.where(live, wrong, 0.0), 0) / row_count)


@triton.jit
def loss_kernel(
    saved: tl.tensor, partial: tl.tensor, blocks: tl.tensor, BLOCK: tl.constexpr
) -> None:
    rights, wrongs = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    start = 0
    while start < blocks:
        index = start + tl.arange(0, BLOCK).to(tl.int64)
        rights += load(partial + 2 * index, index < blocks)
        wrongs += load(partial + 2 * index + 1, index < blocks)
        start += BLOCK
    right, wrong = tl.sum(rights, 0), tl.sum(wrongs, 0)
    sign = tl.where(right > wrong, 1.0, tl.where(right < wrong, -1.0, 0.0))
    tl.store(saved, tl.log((1 + tl.exp(-right)) * (1 + tl.exp(-wrong))) + tl.abs(right - wrong))
    tl.store(saved + 1, sign - 1 + 1 / (1 + tl.exp(-right)))
    tl.store(saved + 2, -sign - 1 + 1 / (1 + tl.exp(-wrong)))


@triton.jit
def gradient_kernel(
    out: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    saved: tl.tensor,
    grad: tl.tensor,
    row_count: tl.tensor,
    strides: tl.tuple,
    out_strides: tl.tuple,
    CLASSES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    live = rows < row_count
    scale = tl.load(grad) / row_count
    right, wrong = tl.load(saved + 1) * scale, tl.load(saved + 2) * scale
    label, log_sum = tl.load(labels + rows, live), load(saved + 3 + rows, live)
    for start in range(0, CLASSES, BLOCK_CLASSES):
        classes = (start + tl.arange(0, BLOCK_CLASSES).to(tl.int64))[None, :]
        inside = live & (classes < CLASSES)
        p = tl.exp(load(logits + rows * strides[0] + classes * strides[1], inside) - log_sum)
        gradient = (right + wrong) * p - tl.where(classes == label, right, wrong / (CLASSES - 1))
        tl.store(out + rows * out_strides[0] + classes * out_strides[1], gradient, inside)


def _tiling(logits: Tensor) -> tuple[int, dict[str, int]]:
    rows, classes = logits.shape
    across = block_size(classes, _TILE, least=2)
    down = min(256, _TILE // across)
    return triton.cdiv(rows, down), {
        "CLASSES": classes,
        "BLOCK_ROWS": down,
        "BLOCK_CLASSES": across,
    }


def confusion_forward(saved: Tensor, logits: Tensor, labels: Tensor) -> None:
    blocks, tile = _tiling(logits)
    partial = logits.new_empty(blocks, 2, dtype=torch.float32)
    errors_kernel[(blocks,)](
        saved, partial, logits, labels.contiguous(), len(logits), logits.stride(), **tile
    )
    loss_kernel[(1,)](saved, partial, blocks, BLOCK=1024)


def confusion_backward(
    out: Tensor, logits: Tensor, labels: Tensor, saved: Tensor, grad: Tensor
) -> None:
    blocks, tile = _tiling(logits)
    tensors = (out, logits, labels.contiguous(), saved.contiguous(), grad)
    gradient_kernel[(blocks,)](*tensors, len(logits), logits.stride(), out.stride(), **tile)
