"""A tile of smoothing's draws, made in registers, for the forward and the backward kernel.

A tile is `[rows, draws, classes]`. Its weights have one row for each pair of a row and a draw.
"""

import triton
import triton.language as tl

from fastforget.ops.gpu.common import LOWEST, add_exps, load, log_of, thin_dot
from fastforget.ops.gpu.noise import normals


@triton.jit
def is_gated(
    coordinates: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    threshold: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:
    return live & ~(tl.abs(load(coordinates + rows * RANK, live)) < threshold)


@triton.jit
def draw_weights(
    coordinates: tl.tensor,
    seed: tl.tensor,
    steering: tl.tuple,
    first_row: tl.tensor,
    row_count: tl.tensor,
    first_draw: tl.tensor,
    RANK: tl.constexpr,
    EDIT_ALL: tl.constexpr,
    ROWS: tl.constexpr,
    DRAWS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> tl.tensor:
    gain, threshold, noise = steering
    pairs, ranks = tl.arange(0, ROWS * DRAWS), tl.arange(0, BLOCK_RANK)[None, :]
    rows = first_row + pairs // DRAWS
    live = rows < row_count
    gated = is_gated(coordinates, rows, live, threshold, RANK)[:, None]
    edited = live[:, None] if EDIT_ALL else gated
    weights = gain * load(coordinates + rows[:, None] * RANK + ranks, edited & (ranks < RANK))
    if seed is not None:
        z = normals(tl.load(seed), rows, first_draw + pairs % DRAWS, RANK, BLOCK_RANK)
        weights += tl.where(gated, noise * z, 0.0)
    return weights


@triton.jit
def row_logits(
    logits: tl.tensor, rows: tl.tensor, live: tl.tensor, classes: tl.tensor, CLASSES: tl.constexpr
) -> tl.tensor:
    """`[rows, classes]`, with -inf past the last class, so that it adds nothing to a softmax."""
    inside = (classes < CLASSES)[None, :]
    found = load(logits + rows[:, None] * CLASSES + classes[None, :], live[:, None] & inside)
    return tl.where(inside, found, float("-inf"))


@triton.jit
def drawn_logits(
    base: tl.tensor,
    weights: tl.tensor,
    directions: tl.tensor,
    classes: tl.tensor,
    CLASSES: tl.constexpr,
    RANK: tl.constexpr,
) -> tl.tensor:
    ranks = tl.arange(0, weights.shape[1]).to(tl.int64)[:, None]
    inside = (ranks < RANK) & (classes < CLASSES)[None, :]
    moves = load(directions + ranks * CLASSES + classes[None, :], inside)
    shape: tl.constexpr = (base.shape[0], weights.shape[0] // base.shape[0], classes.shape[0])
    zeros = tl.zeros((weights.shape[0], classes.shape[0]), tl.float32)
    return tl.reshape(thin_dot(weights, moves, zeros), shape) + base[:, None, :]


@triton.jit
def log_sums(
    logits: tl.tensor,
    weights: tl.tensor,
    directions: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first_class: tl.tensor,
    CLASSES: tl.constexpr,
    RANK: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> tl.tensor:
    """`[rows, draws]`: the logsumexp of each draw over SPAN classes."""
    total = tl.zeros((rows.shape[0], weights.shape[0] // rows.shape[0]), tl.float32)
    peak = total + LOWEST
    for start in range(0, SPAN, BLOCK_CLASSES):
        classes = first_class + start + tl.arange(0, BLOCK_CLASSES)
        base = row_logits(logits, rows, live, classes, CLASSES)
        tile = drawn_logits(base, weights, directions, classes, CLASSES, RANK)
        peak, total = add_exps(peak, total, tile, 2)
    return log_of(peak, total)
