"""The confusion loss on a GPU. Sums have a fixed order, and nothing waits for the host."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastforget.ops.gpu.common import LOWEST, exp, load, log_of
from fastforget.ops.gpu.launch import Launch, block_size, constant_where, planned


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
    # A thread takes four parts of a tile and keeps its own sums, to spare shuffles between threads.
    width: tl.constexpr = (BLOCK_CLASSES + 3) // 4
    totals = tl.zeros((BLOCK_ROWS, width), tl.float32)
    peak, exps = tl.full((BLOCK_ROWS,), LOWEST, tl.float32), totals
    for start in range(0, CLASSES, 4 * width):
        parts, highest = (), peak[:, None]
        for part in tl.static_range(4):
            classes = (start + part * width + tl.arange(0, width).to(tl.int64))[None, :]
            z = load(logits[:, None] + classes * strides[1], live[:, None] & (classes < CLASSES))
            totals += z
            parts += (tl.where(classes < CLASSES, z, float("-inf")),)  # type: ignore[assignment]
            highest = tl.maximum(highest, parts[part])
        higher = tl.max(highest, 1)
        exps *= exp(peak - higher)[:, None]
        for part in tl.static_range(4):
            exps += exp(parts[part] - higher[:, None])
        peak = higher
    log_sum, total = log_of(peak, tl.sum(exps, 1)), tl.sum(totals, 1)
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
        p = exp(load(logits + rows * strides[0] + classes * strides[1], inside) - log_sum)
        gradient = (right + wrong) * p - tl.where(classes == label, right, wrong / (CLASSES - 1))
        tl.store(out + rows * out_strides[0] + classes * out_strides[1], gradient, inside)


def _over_rows(kernel: Any, tile: int, rows: int, classes: int, **strides: Any) -> Launch:
    """A program holds `tile` logits at once."""
    across = block_size(classes, tile, least=2)
    down = min(256, tile // across)
    fixed: dict[str, Any] = {name: constant_where(own, classes) for name, own in strides.items()}
    fixed |= {"row_count": rows, "CLASSES": classes, "BLOCK_ROWS": down, "BLOCK_CLASSES": across}
    return Launch(kernel, (triton.cdiv(rows, down),), **fixed)


@planned
def _errors(rows: int, classes: int, strides: Any) -> Launch:
    return _over_rows(errors_kernel, 4096, rows, classes, strides=strides)


@planned
def _gradient(rows: int, classes: int, strides: Any, out_strides: Any) -> Launch:
    return _over_rows(
        gradient_kernel, 2048, rows, classes, strides=strides, out_strides=out_strides
    )


@planned
def _over_blocks(blocks: int) -> Launch:
    return Launch(loss_kernel, (1,), 16, blocks=blocks, BLOCK=block_size(blocks, 8192, least=512))


def confusion_forward(saved: Tensor, logits: Tensor, labels: Tensor) -> None:
    errors = _errors(*logits.shape, logits.stride())
    partial = saved.new_empty(2 * errors.grid[0])
    errors((saved, partial, logits, labels.contiguous()))
    _over_blocks(errors.grid[0])((saved, partial))


def confusion_backward(
    out: Tensor, logits: Tensor, labels: Tensor, saved: Tensor, grad: Tensor
) -> None:
    launch = _gradient(*logits.shape, logits.stride(), out.stride())
    launch((out, logits, labels.contiguous(), saved.contiguous(), grad))
