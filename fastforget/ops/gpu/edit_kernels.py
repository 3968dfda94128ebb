"""The two kernels of the edit operator. A B of None stands for A."""

import triton
import triton.language as tl

from fastforget.ops.gpu.common import dot, load, thin_dot
from fastforget.ops.gpu.noise import normals


@triton.jit
def _row_offsets(rows: tl.tensor, inner_count: tl.tensor, strides: tl.tuple) -> tl.tensor:
    if inner_count is None:
        offsets = rows * strides[1]
    else:
        offsets = rows // inner_count * strides[0] + rows % inner_count * strides[1]
    return offsets


@triton.jit
def _steer(
    coordinates: tl.tensor,
    score: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    flags: tl.tensor,
    seed: tl.tensor,
    gain: tl.tensor,
    threshold: tl.tensor,
    noise: tl.tensor,
    RANK: tl.constexpr,
    REPLAY: tl.constexpr,
) -> tl.tuple:
    """Each row's weights on the columns of B, and whether it is gated."""
    width: tl.constexpr = coordinates.shape[1]
    if REPLAY:
        gated = tl.load(flags + rows, live, other=0) != 0
    else:
        if score is None:
            first = tl.where(tl.arange(0, width)[None, :] == 0, coordinates, 0.0)
            gated = ~(tl.abs(tl.sum(first, 1)) < threshold)
        else:
            gated = ~(score < threshold)
        if flags is not None:
            tl.store(flags + rows, gated.to(tl.uint8), live)
    weights = gain * coordinates
    if seed is not None:
        z = normals(tl.load(seed), rows, rows * 0, RANK, width)
        weights += tl.where(gated[:, None], noise * z, 0.0)
    return weights, gated


@triton.jit
def sweeping_edit_kernel(
    out: tl.tensor,
    h: tl.tensor,
    A: tl.tensor,
    B: tl.tensor,
    center: tl.tensor,
    shift: tl.tensor,
    gate: tl.tensor,
    seed: tl.tensor,
    flags: tl.tensor,
    gain: tl.tensor,
    threshold: tl.tensor,
    noise: tl.tensor,
    row_count: tl.tensor,
    inner_count: tl.tensor,
    h_strides: tl.tuple,
    out_strides: tl.tuple,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    D: tl.constexpr,
    RANK: tl.constexpr,
    EDIT_ALL: tl.constexpr,
    REPLAY: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """For any rank and layout: sweeps a tile of rows twice, on the tensor cores.

    The second sweep comes from cache only if tiles have few rows. Those give too small a product
    to share among warps, so SPLIT warps each take a part of the columns.
    """
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    live = rows < row_count
    h += _row_offsets(rows, inner_count, h_strides)[:, None]
    out += _row_offsets(rows, inner_count, out_strides)[:, None]
    ranks = tl.arange(0, BLOCK_RANK).to(tl.int64)

    if SPLIT > 1:
        parts = tl.arange(0, SPLIT)[:, None] * (BLOCK_D // SPLIT) + tl.arange(0, BLOCK_D // SPLIT)
        sums = tl.zeros((SPLIT, BLOCK_ROWS, BLOCK_RANK), tl.float32)
        scores = tl.zeros((SPLIT, BLOCK_ROWS), tl.float32)
    else:
        parts = tl.arange(0, BLOCK_D)
        sums = tl.zeros((BLOCK_ROWS, BLOCK_RANK), tl.float32)
        scores = tl.zeros((BLOCK_ROWS,), tl.float32)
    for start in range(0, D, BLOCK_D):
        across = tl.expand_dims(start + parts.to(tl.int64), -2)
        down = tl.expand_dims(start + parts.to(tl.int64), -1)
        x = tl.load(h + across * h_strides[2], live[:, None] & (across < D), other=0.0)
        if center is not None:
            x = x.to(tl.float32) - load(center + across, across < D)
        if gate is not None:
            scores += tl.sum(x.to(tl.float32) * load(gate + across, across < D), -1)
        a = tl.load(
            A + down * a_strides[0] + ranks * a_strides[1], (down < D) & (ranks < RANK), other=0.0
        )
        sums = dot(x, a, sums)
    if SPLIT > 1:
        coordinates, score = tl.sum(sums, 0), tl.sum(scores, 0)
    else:
        coordinates, score = sums, scores
    weights, gated = _steer(
        coordinates,
        None if gate is None else score,
        rows,
        live,
        flags,
        seed,
        gain,
        threshold,
        noise,
        RANK,
        REPLAY,
    )

    for start in range(0, D, BLOCK_D):
        columns = (start + tl.arange(0, BLOCK_D).to(tl.int64))[None, :]
        inside = columns < D
        row = tl.load(
            h + columns * h_strides[2],
            live[:, None] & inside,
            other=0.0,
            eviction_policy="evict_first",
        ).to(tl.float32)
        offsets = columns * b_strides[0] + ranks[:, None] * b_strides[1]
        b = tl.load((A if B is None else B) + offsets, inside & (ranks < RANK)[:, None], other=0.0)
        move = thin_dot(weights, b, tl.zeros((BLOCK_ROWS, BLOCK_D), tl.float32))
        if shift is not None:
            move += load(shift + columns, inside)
        edited = row + move if EDIT_ALL else tl.where(gated[:, None], row + move, row)
        tl.store(
            out + columns * out_strides[2],
            edited,
            live[:, None] & inside,
            eviction_policy="evict_first",
        )


@triton.jit
def _interleaved(
    pointers: tl.tensor,
    stride: tl.tensor,
    mask: tl.tensor,
    COUNT: tl.constexpr,
    FIRST: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    if STEP == WIDTH:
        found = load(pointers + FIRST * stride, mask & (FIRST < COUNT))
    else:
        found = tl.join(
            _interleaved(pointers, stride, mask, COUNT, FIRST, 2 * STEP, WIDTH),
            _interleaved(pointers, stride, mask, COUNT, FIRST + STEP, 2 * STEP, WIDTH),
        )
    return found


@triton.jit
def _load_local(
    pointers: tl.tensor,
    stride: tl.tensor,
    mask: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`[..., WIDTH]`: COUNT values from each pointer, then zeros.

    Joined values stay in one thread, so sums over the last dimension need no shuffles.
    """
    found = _interleaved(pointers, stride, mask, COUNT, 0, 1, WIDTH)
    return tl.reshape(found, pointers.shape + (WIDTH,))  # noqa: RUF005


@triton.jit
def thin_edit_kernel(
    out: tl.tensor,
    h: tl.tensor,
    A: tl.tensor,
    B: tl.tensor,
    center: tl.tensor,
    shift: tl.tensor,
    gate: tl.tensor,
    seed: tl.tensor,
    flags: tl.tensor,
    gain: tl.tensor,
    threshold: tl.tensor,
    noise: tl.tensor,
    row_count: tl.tensor,
    share: tl.tensor,
    inner_count: tl.tensor,
    h_strides: tl.tuple,
    out_strides: tl.tuple,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    D: tl.constexpr,
    RANK: tl.constexpr,
    EDIT_ALL: tl.constexpr,
    REPLAY: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    """For low ranks: keeps A and B in registers, and reads each of its share of the rows once."""
    columns = tl.arange(0, BLOCK_D).to(tl.int64)[None, :]
    inside = columns < D
    a = _load_local(A + columns * a_strides[0], a_strides[1], inside, RANK, BLOCK_RANK)
    b = a
    if B is not None:
        b = _load_local(B + columns * b_strides[0], b_strides[1], inside, RANK, BLOCK_RANK)
    origin = None if center is None else load(center + columns, inside)
    offset = None if shift is None else load(shift + columns, inside)
    direction = None if gate is None else load(gate + columns, inside)
    h += columns * h_strides[2]
    out += columns * out_strides[2]

    first = tl.program_id(0).to(tl.int64) * share
    end = tl.minimum(first + share, row_count)
    rows = first + tl.arange(0, BLOCK_ROWS)
    ahead = tl.load(
        h + _row_offsets(rows, inner_count, h_strides)[:, None], (rows < end)[:, None] & inside, 0.0
    )
    while first < end:
        rows = first + tl.arange(0, BLOCK_ROWS)
        row, later = ahead.to(tl.float32), rows + BLOCK_ROWS
        # The next rows travel while these are worked on.
        ahead = tl.load(
            h + _row_offsets(later, inner_count, h_strides)[:, None],
            (later < end)[:, None] & inside,
            0.0,
        )
        x = row if center is None else row - origin
        score = None if gate is None else tl.sum(x * direction, 1)
        weights, gated = _steer(
            tl.sum(x[:, :, None] * a, 1),
            score,
            rows,
            rows < end,
            flags,
            seed,
            gain,
            threshold,
            noise,
            RANK,
            REPLAY,
        )
        edited = row + tl.sum(weights[:, None, :] * b, 2)
        if shift is not None:
            edited += offset
        if not EDIT_ALL:
            edited = tl.where(gated[:, None], edited, row)
        tl.store(
            out + _row_offsets(rows, inner_count, out_strides)[:, None],
            edited,
            (rows < end)[:, None] & inside,
        )
        first += BLOCK_ROWS
