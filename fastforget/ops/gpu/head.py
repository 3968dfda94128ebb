"""The three products of ops/linear_head.py in one launch, which reads a narrow head's rows once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastforget.ops.gpu.common import dot, load
from fastforget.ops.gpu.launch import Launch, block_size, constant_where, dense, planned


@triton.jit
def _multiply(
    out: tl.tensor,
    coordinates: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    U: tl.tensor,
    center: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    row_count: tl.tensor,
    x_strides: tl.tuple,
    w_strides: tl.tuple,
    u_strides: tl.tuple,
    D: tl.constexpr,
    CLASSES: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    """A tile of `x @ weight.T + bias`, and the same rows' coordinates unless those are None."""
    ranks = tl.arange(0, BLOCK_RANK).to(tl.int64)[None, :]
    live, known = rows < row_count, classes < CLASSES
    logits = tl.zeros((rows.shape[0], classes.shape[1]), tl.float32)
    sums = tl.zeros((rows.shape[0], BLOCK_RANK), tl.float32)
    for start in range(0, D, BLOCK_D):
        columns = start + tl.arange(0, BLOCK_D).to(tl.int64)
        across, down = columns[None, :], columns[:, None]
        tile = tl.load(x + rows * x_strides[0] + across * x_strides[1], live & (across < D), 0.0)
        w = tl.load(weight + classes * w_strides[0] + down * w_strides[1], known & (down < D), 0.0)
        logits = dot(tile, w, logits)
        if coordinates is not None:
            offsets = down * u_strides[0] + ranks * u_strides[1]
            u = tl.load(U + offsets, (down < D) & (ranks < RANK), 0.0)
            if center is None:
                sums = dot(tile, u, sums)
            else:
                sums = dot(tile.to(tl.float32) - load(center + across, across < D), u, sums)
    if bias is not None:
        logits += load(bias + classes, known)
    tl.store(out + rows * CLASSES + classes, logits, live & known)
    if coordinates is not None:
        tl.store(coordinates + rows * RANK + ranks, sums, live & (ranks < RANK))


@triton.jit
def products_kernel(
    logits: tl.tensor,
    coordinates: tl.tensor,
    directions: tl.tensor,
    h: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    U: tl.tensor,
    center: tl.tensor,
    row_count: tl.tensor,
    h_strides: tl.tuple,
    w_strides: tl.tuple,
    u_strides: tl.tuple,
    D: tl.constexpr,
    CLASSES: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    across: tl.constexpr = (CLASSES + BLOCK_CLASSES - 1) // BLOCK_CLASSES
    # The first row of programs makes the directions, by taking the basis for rows.
    down, part = tl.program_id(0).to(tl.int64) // across - 1, tl.program_id(0) % across
    rows = (down * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    classes = (part.to(tl.int64) * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES))[None, :]
    if down < 0:
        ranks = tl.arange(0, BLOCK_RANK).to(tl.int64)[:, None]
        _multiply(
            directions,
            None,
            U,
            weight,
            None,
            U,
            None,
            ranks,
            classes,
            RANK,
            (u_strides[1], u_strides[0]),
            w_strides,
            u_strides,
            D,
            CLASSES,
            RANK,
            BLOCK_D,
            BLOCK_RANK,
        )
    elif part == 0:
        _multiply(
            logits,
            coordinates,
            h,
            weight,
            bias,
            U,
            center,
            rows,
            classes,
            row_count,
            h_strides,
            w_strides,
            u_strides,
            D,
            CLASSES,
            RANK,
            BLOCK_D,
            BLOCK_RANK,
        )
    elif across > 1:
        _multiply(
            logits,
            None,
            h,
            weight,
            bias,
            U,
            None,
            rows,
            classes,
            row_count,
            h_strides,
            w_strides,
            u_strides,
            D,
            CLASSES,
            RANK,
            BLOCK_D,
            BLOCK_RANK,
        )


def _tiles(rows: int, d: int, classes: int, rank: int, size: int) -> dict[str, Any]:
    large = rows >= 4096 and classes > 128 and rank <= 16
    down, across = (128, 128) if large else (64, 128 if rows >= 4096 else 32)
    across = block_size(classes, across)
    return {
        "BLOCK_ROWS": block_size(rows, down),
        "BLOCK_CLASSES": across,
        "BLOCK_D": block_size(d, (256 if across <= 32 and rank <= 16 else 128) // size),
        "warps": 8 if large else 4,
        "stages": 3,
    }


@planned
def _plan(rows: int, d: int, classes: int, rank: int, size: int, *strides: Any) -> Launch:
    tiles = _tiles(rows, d, classes, rank, size)
    down = 1 + triton.cdiv(rows, tiles["BLOCK_ROWS"])
    return Launch(
        products_kernel,
        (down * triton.cdiv(classes, tiles["BLOCK_CLASSES"]),),
        row_count=rows,
        h_strides=constant_where(strides[0], d),
        w_strides=constant_where(strides[1], d),
        u_strides=constant_where(strides[2], d, rank),
        D=d,
        CLASSES=classes,
        RANK=rank,
        BLOCK_RANK=block_size(rank),
        **tiles,
    )


def products(
    h: Tensor, weight: Tensor, bias: Tensor | None, U: Tensor, center: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    (rows, d), classes, rank = h.shape, weight.shape[0], U.shape[1]
    logits = h.new_empty((rows, classes), dtype=torch.float32)
    found = (logits, logits.new_empty((rows, rank)), logits.new_empty((rank, classes)))
    size = max(h.element_size(), weight.element_size())
    launch = _plan(rows, d, classes, rank, size, h.stride(), weight.stride(), U.stride())
    launch((*found, h, weight, dense(bias), U, dense(center)))
    return found
