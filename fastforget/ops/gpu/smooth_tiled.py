"""The smooth operator for any rank and any number of classes, on the tensor cores."""

import triton
import triton.language as tl

from fastforget.ops.gpu.common import LOWEST, add_exps, any_of, load, log_add, log_of, thin_dot
from fastforget.ops.gpu.draws import draw_weights, is_gated, log_sums, row_logits


@triton.jit
def _unmoved(
    out: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    CLASSES: tl.constexpr,
    RULE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Rows that are one draw of their own logits."""
    total = tl.zeros(rows.shape, tl.float32)
    normaliser, peak = total, total + LOWEST
    if RULE == "probs":
        for start in range(0, CLASSES, BLOCK):
            tile = row_logits(logits, rows, live, start + tl.arange(0, BLOCK), CLASSES)
            peak, total = add_exps(peak, total, tile, 1)
        normaliser = log_of(peak, total)
    for start in range(0, CLASSES, BLOCK):
        classes = start + tl.arange(0, BLOCK)
        tile = row_logits(logits, rows, live, classes, CLASSES) - normaliser[:, None]
        inside = live[:, None] & (classes < CLASSES)[None, :]
        tl.store(out + rows[:, None] * CLASSES + classes[None, :], tile, inside)


@triton.jit
def _pooled_moves(
    total: tl.tensor,
    weights: tl.tensor,
    directions: tl.tensor,
    normaliser: tl.tensor,
    draws: tl.tensor,
    classes: tl.tensor,
    SAMPLES: tl.constexpr,
    CLASSES: tl.constexpr,
    RANK: tl.constexpr,
    RULE: tl.constexpr,
) -> tl.tensor:
    """Adds a tile of draws to `total [classes, rows]`, without the logits that they all share.

    The product is turned, since a sum along its last dimension stays within a few threads.
    """
    ranks = tl.arange(0, weights.shape[1]).to(tl.int64)[None, :]
    inside = (classes < CLASSES)[:, None] & (ranks < RANK)
    turned = load(directions + ranks * CLASSES + classes[:, None], inside)
    zeros = tl.zeros((classes.shape[0], weights.shape[0]), tl.float32)
    moves = tl.reshape(thin_dot(turned, tl.trans(weights), zeros), total.shape + (draws.shape[1],))  # noqa: RUF005
    if RULE == "logits":
        total += tl.sum(tl.where((draws < SAMPLES)[None, :, :], moves, 0.0), 2) / SAMPLES
    elif SAMPLES == 1:
        total = tl.sum(moves, 2) - tl.sum(normaliser, 1)[None, :]
    else:
        offset = tl.where(draws < SAMPLES, normaliser + tl.log(SAMPLES * 1.0), float("inf"))
        total = log_add(total, moves - offset[None, :, :], 2)
    return total


@triton.jit
def tiled_smooth_kernel(
    out: tl.tensor,
    logits: tl.tensor,
    coordinates: tl.tensor,
    directions: tl.tensor,
    seed: tl.tensor,
    running: tl.tensor,
    parts: tl.tensor,
    gain: tl.tensor,
    threshold: tl.tensor,
    noise: tl.tensor,
    row_count: tl.tensor,
    SAMPLES: tl.constexpr,
    CLASSES: tl.constexpr,
    RANK: tl.constexpr,
    EDIT_ALL: tl.constexpr,
    RULE: tl.constexpr,
    MEASURE: tl.constexpr,
    SPAN: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    DRAWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_UNMOVED: tl.constexpr,
) -> None:
    """A program takes a few rows and SPAN of their classes, a tile of draws at a time.

    If the classes are split, "probs" takes two launches: one to MEASURE the `parts` of each draw's
    normaliser, and one to use them. Between tiles of draws the result waits in `running`.
    """
    first_row, split = tl.program_id(0).to(tl.int64) * ROWS, tl.program_id(1)
    rows = first_row + tl.arange(0, ROWS)
    live = rows < row_count
    if not EDIT_ALL:  # noqa: SIM102  (the outer test is made at compile time)
        if not any_of(is_gated(coordinates, rows, live, threshold, RANK)):
            if not MEASURE and split == 0:
                _unmoved(out, logits, rows, live, CLASSES, RULE, BLOCK_UNMOVED)
            return

    for first in tl.range(0, SAMPLES, DRAWS, num_stages=1):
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
        draws = (first + tl.arange(0, DRAWS))[None, :]
        drawn, slots = live[:, None] & (draws < SAMPLES), (rows[:, None] * SAMPLES + draws) * SPLITS
        if RULE != "probs":
            normaliser = tl.zeros((ROWS, DRAWS), tl.float32)
        elif MEASURE or SPLITS == 1:
            normaliser = log_sums(
                logits,
                weights,
                directions,
                rows,
                live,
                split * SPAN,
                CLASSES,
                RANK,
                SPAN,
                BLOCK_CLASSES,
            )
        else:
            found = load(parts + slots[:, :, None] + tl.arange(0, SPLITS), drawn[:, :, None])
            normaliser = log_add(tl.full((ROWS, DRAWS), float("-inf"), tl.float32), found, 2)
        if MEASURE:
            tl.store(parts + slots + split, normaliser, drawn)
        else:
            for start in range(0, SPAN, BLOCK_CLASSES):
                classes = split * SPAN + start + tl.arange(0, BLOCK_CLASSES)
                at = rows[None, :] * CLASSES + classes[:, None]
                inside = (classes < CLASSES)[:, None] & live[None, :]
                total = tl.full(at.shape, 0.0 if RULE == "logits" else float("-inf"), tl.float32)
                if SAMPLES > DRAWS:
                    total = tl.load(running + at, inside & (first > 0), total)
                total = _pooled_moves(
                    total,
                    weights,
                    directions,
                    normaliser,
                    draws,
                    classes,
                    SAMPLES,
                    CLASSES,
                    RANK,
                    RULE,
                )
                if SAMPLES > DRAWS:
                    tl.debug_barrier()  # every thread has read the old total
                    tl.store(running + at, total, inside & (first + DRAWS < SAMPLES))
                last = inside & (first + DRAWS >= SAMPLES)
                tl.store(out + at, total + load(logits + at, last), last)
            if SAMPLES > DRAWS:
                tl.debug_barrier()
