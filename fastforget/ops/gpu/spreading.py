"""The gradient of smoothing on a GPU; csrc/cpu/smooth_backward.h has the formula.

Each program walks its own share of the rows, and keeps its own sums for the directions, so that
the result does not depend on which program finishes first.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastforget.ops.gpu.common import any_of, exp, load, thin_dot
from fastforget.ops.gpu.draws import draw_weights, drawn_logits, is_gated, log_sums, row_logits
from fastforget.ops.gpu.launch import Launch, block_size, planned

_MOST_SUMS = 2**24  # floats, over all programs


@triton.jit
def _shares(
    z: tl.tensor, grad: tl.tensor, pooled: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """The gradient that each draw gets, if it is not normalised, times the number of draws."""
    shares = load(grad + at, inside)[:, None, :] + tl.zeros_like(z)
    if pooled is not None:
        # A class that is masked in every draw gets no gradient, where -inf - -inf would give NaN.
        level = load(pooled + at, inside)
        shares *= exp(z - tl.where(level == float("-inf"), 0.0, level)[:, None, :])
    return tl.where(inside[:, None, :], shares, 0.0)


@triton.jit
def spread_kernel(
    out: tl.tensor,
    sums: tl.tensor,
    grad: tl.tensor,
    pooled: tl.tensor,
    logits: tl.tensor,
    coordinates: tl.tensor,
    directions: tl.tensor,
    seed: tl.tensor,
    gain: tl.tensor,
    threshold: tl.tensor,
    noise: tl.tensor,
    row_count: tl.tensor,
    SAMPLES: tl.constexpr,
    CLASSES: tl.constexpr,
    RANK: tl.constexpr,
    EDIT_ALL: tl.constexpr,
    RULE: tl.constexpr,
    ROWS: tl.constexpr,
    DRAWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    first_row = program * ROWS
    while first_row < row_count:
        rows = first_row + tl.arange(0, ROWS)
        live = rows < row_count
        noisy = any_of(is_gated(coordinates, rows, live, threshold, RANK))
        samples, first = tl.where(noisy, SAMPLES, 1), 0
        while first < samples:
            weights = draw_weights(
                coordinates,
                seed,
                (gain, threshold, noise),
                first_row,
                row_count,
                first,
                RANK,
                EDIT_ALL,
                ROWS,
                DRAWS,
                BLOCK_RANK,
            )
            drawn = live[:, None, None] & (first + tl.arange(0, DRAWS) < samples)[None, :, None]
            share = tl.zeros((ROWS, DRAWS), tl.float32)
            normaliser = share
            if RULE == "probs":
                normaliser = log_sums(
                    logits,
                    weights,
                    directions,
                    rows,
                    live,
                    0,
                    CLASSES,
                    RANK,
                    CLASSES,
                    BLOCK_CLASSES,
                )
            # The first sweep only adds up what the softmax takes off in the second.
            for sweep in tl.static_range(0 if RULE == "probs" else 1, 2):
                for start in range(0, CLASSES, BLOCK_CLASSES):
                    classes = start + tl.arange(0, BLOCK_CLASSES)
                    known = (classes < CLASSES)[None, :]
                    at, inside = rows[:, None] * CLASSES + classes[None, :], live[:, None] & known
                    base = row_logits(logits, rows, live, classes, CLASSES)
                    z = drawn_logits(base, weights, directions, classes, CLASSES, RANK)
                    z -= normaliser[:, :, None]
                    found = _shares(z, grad, pooled, at, inside)
                    if sweep == 0:
                        share += tl.sum(found, 2)
                    else:
                        if RULE == "probs":
                            found -= exp(z) * share[:, :, None]
                        found = tl.where(drawn, found * (1 / samples), 0.0)
                        total = load(out + at, inside & (first > 0)) + tl.sum(found, 1)
                        if sums is not None:
                            ranks = tl.arange(0, BLOCK_RANK)[:, None]
                            own = sums + (program * RANK + ranks) * CLASSES + classes[None, :]
                            flat = tl.reshape(found, (ROWS * DRAWS, BLOCK_CLASSES))
                            more = thin_dot(
                                tl.trans(weights), flat, load(own, known & (ranks < RANK))
                            )
                        tl.debug_barrier()  # every thread has read the old totals
                        tl.store(out + at, total, inside)
                        if sums is not None:
                            tl.store(own, more, known & (ranks < RANK))
            tl.debug_barrier()
            first += DRAWS
        first_row += tl.num_programs(0).to(tl.int64) * ROWS


def _tiles(rows: int, classes: int, rank: int, samples: int) -> dict[str, Any]:
    if rows * samples <= 4096 and classes > 256:  # too few to fill the GPU, so take long strides
        draws = block_size(samples, 16, least=1)
        across = block_size(classes, 8192 // block_size(rank))
        return {"ROWS": 16 // draws, "DRAWS": draws, "BLOCK_CLASSES": across, "warps": 8}
    draws = block_size(samples, 32, least=1)
    return {
        "ROWS": max(1, 32 // draws),
        "DRAWS": draws,
        "BLOCK_CLASSES": block_size(classes, 128 if rank <= 16 else 32),
        "warps": 1 if classes <= 16 and rank <= 16 else 4,
    }


@planned
def _plan(
    rows: int, classes: int, rank: int, samples: int, edit_all: bool, rule: str, summed: bool
) -> Launch:
    tiles = _tiles(rows, classes, rank, samples)
    most = min(2048, max(1, _MOST_SUMS // (rank * classes))) if summed else 2**30
    return Launch(
        spread_kernel,
        (min(most, triton.cdiv(rows, tiles["ROWS"])),),
        row_count=rows,
        SAMPLES=samples,
        CLASSES=classes,
        RANK=rank,
        EDIT_ALL=edit_all,
        RULE=rule,
        BLOCK_RANK=block_size(rank),
        **tiles,
    )


def smooth_backward(out: Tensor, grad: Tensor, *arguments: Any) -> None:
    *tensors, seed, gain, threshold, edit_all, noise, samples, rule, summed = arguments
    pooled, *products = (x.contiguous() for x in tensors)
    (rows, classes), rank = grad.shape, products[1].shape[1]
    launch = _plan(rows, classes, rank, samples if noise else 1, edit_all, rule, summed)
    sums = out.new_zeros(launch.grid[0], rank, classes) if summed else None
    operands = (
        grad.contiguous(),
        None if rule == "logits" else pooled,
        *products,
        seed if noise else None,
    )
    launch((out, sums, *operands), gain, threshold, noise)
    if sums is not None:
        torch.sum(sums, 0, out=out[rows:])
