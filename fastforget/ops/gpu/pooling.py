"""The smooth and aggregate operators on a GPU: one program a row, a tile of draws at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastforget.ops.gpu.common import MAX_RANK, block_size, dot, load, log_add, normals
from fastforget.ops.smooth import reference


@triton.jit
def _draws(
    logits: tl.tensor,
    directions: tl.tensor,
    weights: tl.tensor,
    draw_offsets: tl.tensor,
    live: tl.tensor,
    classes: tl.tensor,
    class_stride: tl.tensor,
    CLASSES: tl.constexpr,
    RANK: tl.constexpr,
) -> tl.tensor:
    """A `[draws, classes]` tile: read from a stack, or made from one row and its directions."""
    inside = (classes < CLASSES)[None, :]
    offsets = classes.to(tl.int64)[None, :] * class_stride
    if directions is None:
        tile = load(logits + draw_offsets[:, None] + offsets, live[:, None] & inside)
    else:
        ranks = tl.arange(0, weights.shape[1]).to(tl.int64)[:, None]
        moves = load(directions + ranks * CLASSES + classes[None, :], (ranks < RANK) & inside)
        tile = dot(weights, moves, tl.zeros((weights.shape[0], classes.shape[0]), tl.float32))
        tile += load(logits + offsets, inside)
    return tl.where(inside, tile, float("-inf"))


@triton.jit
def pool_kernel(
    out: tl.tensor,
    logits: tl.tensor,
    coordinates: tl.tensor,
    directions: tl.tensor,
    seed: tl.tensor,
    gain: tl.tensor,
    threshold: tl.tensor,
    noise: tl.tensor,
    samples: tl.tensor,
    strides: tl.tuple,
    CLASSES: tl.constexpr,
    RANK: tl.constexpr,
    EDIT_ALL: tl.constexpr,
    RULE: tl.constexpr,
    BLOCK_DRAWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * strides[1]
    out += row * CLASSES
    count = tl.zeros((), tl.int32) + samples
    steady = tl.zeros((BLOCK_DRAWS, BLOCK_RANK), tl.float32)
    if directions is not None:
        ranks = tl.arange(0, BLOCK_RANK)
        gated = ~(tl.abs(tl.load(coordinates + row * RANK).to(tl.float32)) < threshold)
        moved = gain * load(coordinates + row * RANK + ranks, ranks < RANK)[None, :]
        steady += moved if EDIT_ALL else tl.where(gated, moved, 0.0)
        count = tl.where(gated, count, 1)

    first = 0
    while first < count:
        draws = first + tl.arange(0, BLOCK_DRAWS)
        live, offsets = draws < count, draws.to(tl.int64) * strides[0]
        weights = steady
        if seed is not None:  # noqa: SIM102  (the outer test is made at compile time)
            if gated:
                weights += noise * normals(tl.load(seed), row + draws * 0, draws, BLOCK_RANK)

        normaliser = tl.full((BLOCK_DRAWS,), float("-inf") if RULE == "probs" else 0.0, tl.float32)
        if RULE == "probs":
            for start in range(0, CLASSES, BLOCK_CLASSES):
                classes = start + tl.arange(0, BLOCK_CLASSES)
                tile = _draws(
                    logits, directions, weights, offsets, live, classes, strides[2], CLASSES, RANK
                )
                normaliser = log_add(normaliser, tile, 1)

        # The running result lives in `out`, since the classes need not fit in registers.
        for start in range(0, CLASSES, BLOCK_CLASSES):
            classes = start + tl.arange(0, BLOCK_CLASSES)
            tile = _draws(
                logits, directions, weights, offsets, live, classes, strides[2], CLASSES, RANK
            )
            resumed = (classes < CLASSES) & (first > 0)
            if RULE == "logits":
                total = load(out + classes, resumed)
                total += tl.sum(tl.where(live[:, None], tile, 0.0), 0) / count
            else:
                tile -= normaliser[:, None] + tl.log(count.to(tl.float32))
                total = tl.load(out + classes, resumed, other=float("-inf"))
                total = log_add(total, tl.where(live[:, None], tile, float("-inf")), 0)
            tl.debug_barrier()  # every thread has read the old total
            tl.store(out + classes, total, classes < CLASSES)
        tl.debug_barrier()
        first += BLOCK_DRAWS


def _pool(
    out: Tensor,
    stacked: Tensor,
    operands: tuple[Tensor | float | None, ...],
    rank: int,
    edit_all: bool,
    rule: str,
) -> None:
    samples, rows, classes = stacked.shape
    direct = out.dtype == torch.float32 and out.is_contiguous()
    total = out if direct else out.new_empty(out.shape, dtype=torch.float32)
    block_rank = block_size(rank, MAX_RANK)
    pool_kernel[(rows,)](
        *(total, stacked, *operands, samples, stacked.stride()),
        CLASSES=classes,
        RANK=rank,
        EDIT_ALL=edit_all,
        RULE=rule,
        BLOCK_DRAWS=block_size(samples, 32 if block_rank <= 32 else 16),
        BLOCK_CLASSES=block_size(classes, 64 if block_rank <= 32 else 32),
        BLOCK_RANK=block_rank,
        num_stages=1,
    )
    if not direct:
        out.copy_(total)


def aggregate(out: Tensor, stacked: Tensor, rule: str) -> None:
    stacked = stacked.reshape(stacked.shape[0], -1, stacked.shape[-1])
    _pool(out, stacked, (None, None, None, 0.0, 0.0, 0.0), 0, False, rule)


def smooth(
    out: Tensor,
    logits: Tensor,
    coordinates: Tensor,
    directions: Tensor,
    seed: Tensor | None,
    gain: float,
    threshold: float,
    edit_all: bool,
    noise: float,
    samples: int,
    rule: str,
) -> None:
    rank = directions.shape[0]
    if rank > MAX_RANK:
        settings = (seed, gain, threshold, edit_all, noise, samples, rule)
        out.copy_(reference(logits, coordinates, directions, *settings))
        return
    tensors = (coordinates.contiguous(), directions.contiguous(), seed if noise else None)
    operands = (*tensors, float(gain), float(threshold), float(noise))
    _pool(out, logits.expand(samples if noise else 1, -1, -1), operands, rank, edit_all, rule)
