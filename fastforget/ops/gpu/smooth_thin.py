"""The smooth operator for low ranks and up to some thousand classes, with one exp for each logit.

A program keeps its rows and the directions in registers. A draw moves the logits by m, so its
softmax is `p * exp(m) / sum(p * exp(m))`, where p is the softmax without noise. While m is
moderate, that needs no maximum, however small p is.
"""

import triton
import triton.language as tl

from fastforget.ops.gpu.common import LOG2_E, LOWEST, any_of, exp, load, log_add, log_of
from fastforget.ops.gpu.draws import is_gated, row_logits
from fastforget.ops.gpu.noise import four_normals

# No normal of the stream passes 5.8, nor a pair of them in length, so eight stay within 11.6.
# Factors within 2^48 of 1 leave room for a quotient of two, summed over 2^20 draws.
_LONGEST_DIRECTION = tl.constexpr(48 / 11.6)


@triton.jit
def _deal(
    table: tl.tensor,
    seed: tl.tensor,
    first_row: tl.tensor,
    first_draw: tl.tensor,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    DRAWS: tl.constexpr,
) -> None:
    """Each thread makes the normals of one draw, and leaves them where all can read them."""
    pairs = tl.arange(0, DRAWS * ROWS)
    tl.debug_barrier()
    for j in tl.static_range(RANK):
        if j % 4 == 0:
            four = four_normals(seed, first_row + pairs % ROWS, first_draw + pairs // ROWS, j // 4)
        tl.store(table + pairs * RANK + j, four[j % 4])
    tl.debug_barrier()


@triton.jit
def _move(table: tl.tensor, draw: tl.tensor, moves: tl.tuple, ROWS: tl.constexpr) -> tl.tensor:
    rank: tl.constexpr = len(moves)
    own = table + (draw * ROWS + tl.arange(0, ROWS))[:, None] * rank
    move = tl.load(own) * moves[0]
    for j in tl.static_range(1, rank):
        move += tl.load(own + j) * moves[j]
    return move


@triton.jit
def thin_smooth_kernel(
    out: tl.tensor,
    logits: tl.tensor,
    coordinates: tl.tensor,
    directions: tl.tensor,
    seed: tl.tensor,
    table: tl.tensor,
    gain: tl.tensor,
    threshold: tl.tensor,
    noise: tl.tensor,
    row_count: tl.tensor,
    samples: tl.tensor,
    CLASSES: tl.constexpr,
    RANK: tl.constexpr,
    EDIT_ALL: tl.constexpr,
    RULE: tl.constexpr,
    ROWS: tl.constexpr,
    DRAWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    rows, classes = first_row + tl.arange(0, ROWS), tl.arange(0, BLOCK_CLASSES)
    live, known = rows < row_count, (classes < CLASSES)[None, :]
    gated = is_gated(coordinates, rows, live, threshold, RANK)
    base = row_logits(logits, rows, live, classes, CLASSES)
    noisy = any_of(gated)
    moves, lengths = (), tl.zeros((1, BLOCK_CLASSES), tl.float32)
    for j in tl.static_range(RANK):
        direction = load(directions + j * CLASSES + classes[None, :], known & (noisy | EDIT_ALL))
        steady = gain * load(coordinates + rows * RANK + j, live if EDIT_ALL else gated)
        base += steady[:, None] * direction
        moves += (direction * (noise * LOG2_E),)  # type: ignore[assignment]
        lengths += moves[j] * moves[j]
    nothing = tl.full((ROWS,), float("-inf"), tl.float32)
    if RULE == "probs":
        base -= log_add(nothing, base, 1)[:, None]

    if seed is not None:  # noqa: SIM102  (the outer test is made at compile time)
        if noisy:
            table += tl.program_id(0).to(tl.int64) * (DRAWS * ROWS * RANK)
            key, total, draw = tl.load(seed), tl.zeros_like(base), 0
            if tl.sqrt(tl.max(lengths)) < _LONGEST_DIRECTION:
                p = exp(base)
                while draw < samples:
                    if draw % DRAWS == 0:
                        _deal(table, key, first_row, draw, RANK, ROWS, DRAWS)
                    factor = tl.exp2(_move(table, draw % DRAWS, moves, ROWS))
                    if RULE == "probs":
                        factor *= (1 / tl.sum(p * factor, 1))[:, None]
                    total += factor
                    draw += 1
                change = tl.log(total / samples)
            else:
                peak = total + LOWEST
                while draw < samples:
                    if draw % DRAWS == 0:
                        _deal(table, key, first_row, draw, RANK, ROWS, DRAWS)
                    move = _move(table, draw % DRAWS, moves, ROWS) * (1 / LOG2_E)
                    if RULE == "probs":
                        move -= log_add(nothing, base + move, 1)[:, None]
                    higher = tl.maximum(peak, move)
                    peak, total = higher, total * exp(peak - higher) + exp(move - higher)
                    draw += 1
                change = log_of(peak, total / samples)
            base = tl.where(gated[:, None], base + change, base)
    tl.store(out + rows[:, None] * CLASSES + classes[None, :], base, live[:, None] & known)
