"""The three products of ops/linear_head.py in one launch, which reads a narrow head's rows once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastforget.ops.gpu.common import dot, load
from fastforget.ops.gpu.launch import Launch, block_size, constant_where, dense, planned


@triton.jit
def _tile(operand: tl.tuple, columns: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """An operand is a pointer to each of its vectors, the step along them, and which are real."""
    pointers, step, real = operand
    return tl.load(pointers + columns * step, real & (columns < D), 0.0)


@triton.jit
def _multiply(
    x: tl.tuple, w: tl.tuple, u: tl.tuple, center: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """`x @ w`, and unless u is None `(x - center) @ u`."""
    first = tl.zeros((x[0].shape[0], w[0].shape[1]), tl.float32)
    second = tl.zeros((x[0].shape[0], 1 if u is None else u[0].shape[1]), tl.float32)
    for start in range(0, D, BLOCK):
        columns = start + tl.arange(0, BLOCK).to(tl.int64)
        tile = _tile(x, columns[None, :], D)
        first = dot(tile, _tile(w, columns[:, None], D), first)
        if u is not None:
            if center is None:
                centered = tile
            else:
                centered = tile.to(tl.float32) - load(center + columns, columns < D)[None, :]
            second = dot(centered, _tile(u, columns[:, None], D), second)
    return first, second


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
    ranks = tl.arange(0, BLOCK_RANK).to(tl.int64)
    live, known = rows < row_count, classes < CLASSES
    w = (weight + classes * w_strides[0], w_strides[1], known)
    if down < 0:
        basis = (U + ranks[:, None] * u_strides[1], u_strides[0], ranks[:, None] < RANK)
        moves = _multiply(basis, w, None, None, D, BLOCK_D)[0]
        tl.store(directions + ranks[:, None] * CLASSES + classes, moves, basis[2] & known)
    else:
        x = (h + rows * h_strides[0], h_strides[1], live)
        if across == 1 or part == 0:
            u = (U + ranks[None, :] * u_strides[1], u_strides[0], ranks[None, :] < RANK)
            found, along = _multiply(x, w, u, center, D, BLOCK_D)
            tl.store(coordinates + rows * RANK + ranks[None, :], along, live & u[2])
        else:
            found = _multiply(x, w, None, None, D, BLOCK_D)[0]
        if bias is not None:
            found += load(bias + classes, known)
        tl.store(logits + rows * CLASSES + classes, found, live & known)


def _tiles(rows: int, d: int, classes: int, rank: int, size: int) -> dict[str, Any]:
    large = rows >= 4096 and classes > 128 and rank <= 16
    down, across = (128, 128) if large else (64, 128 if rows >= 4096 else 32)
    across = block_size(classes, across)
    depth = 256 if across <= 32 and rank <= 16 else 128  # bytes of a row at each step
    return {
        "BLOCK_ROWS": block_size(rows, down),
        "BLOCK_CLASSES": across,
        "BLOCK_D": block_size(d, 32 if large else depth // size),
        "warps": 8 if large else 4,
        "stages": 5 if large and size == 2 else 3,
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
