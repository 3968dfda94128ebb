"""The aggregate operator on a GPU: one read of the stack."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastforget.ops.gpu.common import LOWEST, add_exps, load, log_add, log_of
from fastforget.ops.gpu.launch import Launch, block_size, constant_where, planned

_TILE = 4096  # logits a program holds at once


@triton.jit
def aggregate_kernel(
    out: tl.tensor,
    stacked: tl.tensor,
    row_count: tl.tensor,
    samples: tl.tensor,
    strides: tl.tuple,
    CLASSES: tl.constexpr,
    RULE: tl.constexpr,
    DRAWS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    classes = (tl.program_id(1).to(tl.int64) * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES))[None, :]
    inside = (rows < row_count) & (classes < CLASSES)
    stacked += (rows * strides[1] + classes * strides[2])[None, :, :]
    total = tl.zeros((ROWS, BLOCK_CLASSES), tl.float32)
    peak, first = total + LOWEST, 0
    while first < samples:
        draws = (first + tl.arange(0, DRAWS).to(tl.int64))[:, None, None]
        tile = load(stacked + draws * strides[0], (draws < samples) & inside)
        if RULE == "logits":
            total += tl.sum(tile, 0)
        else:
            if RULE == "probs":
                tile = tl.where(classes < CLASSES, tile, float("-inf"))
                nothing = tl.full((DRAWS, ROWS), float("-inf"), tl.float32)
                tile -= log_add(nothing, tile, 2)[:, :, None]
            peak, total = add_exps(peak, total, tl.where(draws < samples, tile, float("-inf")), 0)
        first += DRAWS
    total /= samples
    tl.store(
        out + rows * CLASSES + classes, total if RULE == "logits" else log_of(peak, total), inside
    )


@planned
def _plan(samples: int, rows: int, classes: int, strides: tuple[int, ...], rule: str) -> Launch:
    across = block_size(classes, _TILE, least=1)
    down = block_size(rows // 512, _TILE // across, least=1)
    return Launch(
        aggregate_kernel,
        (triton.cdiv(rows, down), triton.cdiv(classes, across)),
        warps=8,
        row_count=rows,
        samples=samples,
        strides=constant_where(strides, classes),
        CLASSES=classes,
        RULE=rule,
        DRAWS=block_size(samples, _TILE // across // down, least=1),
        ROWS=down,
        BLOCK_CLASSES=across,
    )


def aggregate(out: Tensor, stacked: Tensor, rule: str) -> None:
    stacked = stacked.reshape(stacked.shape[0], -1, stacked.shape[-1])
    if rule == "probs" and stacked.shape[2] > _TILE:  # no one program sees a whole draw
        stacked, rule = stacked.log_softmax(2, dtype=torch.float32), "lse"
    _plan(*stacked.shape, stacked.stride(), rule)((out, stacked))
