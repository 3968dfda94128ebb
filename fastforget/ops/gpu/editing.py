"""Chooses and starts a kernel for the edit operator. The tiles were tuned on an H100."""

from typing import Any

import triton
from torch import Tensor

from fastforget.ops.gpu.edit_kernels import sweeping_edit_kernel, thin_edit_kernel
from fastforget.ops.gpu.launch import Launch, block_size, constant_where, dense, planned


def _thin_tiles(rows: int, d: int, rank: int, held: int) -> dict[str, int] | None:
    """None unless a program has registers for `held` values of each column."""
    width = block_size(d, least=1)
    for each in (16, 8):  # columns for a thread; the more, the fewer shuffles
        warps = max(1, width // (32 * each))
        if rank <= 8 and warps <= 16 and (held + 4) * each <= (192 if warps <= 8 else 96):
            down = min(128, 1024 * warps // width)
            return {
                "share": down * min(16, 1 + rows // (1024 * down)),
                "BLOCK_ROWS": down,
                "BLOCK_D": width,
                "BLOCK_RANK": block_size(rank, least=1),
                "warps": warps,
            }
    return None


def _sweeping_tiles(rows: int, d: int, rank: int, size: int, along_rows: bool) -> dict[str, int]:
    stages = 3
    if rows <= 1024 and d > 128:  # too few to fill the GPU, so each program must be short
        down, across, split, warps, stages = 16, 8192 // block_size(rank), 8, 8, 1
    elif d >= 512 and along_rows and (rank <= 16 or rows <= 4096):
        down, across, split, warps = 16, 512 // size if rank <= 16 else 128, 4, 4
    elif size == 2:
        down, across, split, warps = 64, 64, 1, 4
    else:
        down, across, split, warps = 32, 64 if rank <= 32 else 32, 1, 2
    return {
        "BLOCK_ROWS": down,
        "BLOCK_D": block_size(d, across),
        "BLOCK_RANK": block_size(rank),
        "SPLIT": split,
        "warps": warps,
        "stages": stages,
    }


@planned
def _plan(
    shape: tuple[int, ...],
    strides: tuple[tuple[int, ...], ...],
    basis: tuple[int, ...],
    size: int,
    symmetric: bool,
    vectors: int,
    noisy: bool,
    edit_all: bool,
    replay: bool,
) -> Launch:
    (*outer, inner, width), (d, rank) = shape, basis
    if width != d:
        raise ValueError(f"h has {width} features, but the edit takes {d}")
    rows = inner * outer[0] if outer else inner
    flat = not outer or all(own[0] == inner * own[1] for own in strides[:2])
    along_rows = strides[0][-1] == strides[1][-1] == 1
    held = block_size(rank, least=1) * (2 - symmetric) + vectors
    # In the thin kernel every thread of a row would make the row's noise again.
    thin = _thin_tiles(rows, d, rank, held) if along_rows and not noisy else None
    tiles: dict[str, Any] = thin or _sweeping_tiles(rows, d, rank, size, along_rows)
    return Launch(
        thin_edit_kernel if thin else sweeping_edit_kernel,
        (triton.cdiv(rows, tiles.get("share", tiles["BLOCK_ROWS"])),),
        row_count=rows,
        inner_count=None if flat else inner,
        h_strides=constant_where((0, *strides[0])[-3:], d),
        out_strides=constant_where((0, *strides[1])[-3:], d),
        a_strides=constant_where(strides[2], d, rank),
        b_strides=constant_where(strides[3], d, rank),
        D=d,
        RANK=rank,
        EDIT_ALL=edit_all,
        REPLAY=replay,
        **tiles,
    )


def edit(
    out: Tensor,
    h: Tensor,
    A: Tensor,
    B: Tensor,
    center: Tensor | None,
    shift: Tensor | None,
    gate: Tensor | None,
    seed: Tensor | None,
    gain: float,
    threshold: float,
    edit_all: bool,
    noise: float,
    flags: Tensor | None = None,
    replay: bool = False,
) -> None:
    source, target = h, out
    if h.dim() != 2:
        # Two leading dimensions describe channels-first maps and repeated rows without a copy.
        shape = (h.shape[0] if h.dim() > 2 else 1, -1, h.shape[-1])
        source, target = h.reshape(shape), out.reshape(shape)
    strides = (source.stride(), target.stride(), A.stride(), B.stride())
    vectors = (dense(center), dense(shift), dense(gate))
    given = 3 - (center is None) - (shift is None) - (gate is None)
    kind = (max(h.element_size(), A.element_size()), A is B, given, noise != 0, edit_all, replay)
    launch = _plan(source.shape, strides, A.shape, *kind)
    operands = (A, None if A is B else B, *vectors, seed if noise else None, flags)
    launch((target, source, *operands), gain, threshold, noise)
    if target is not out and target.data_ptr() != out.data_ptr():
        out.copy_(target.reshape(out.shape))
