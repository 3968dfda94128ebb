"""The edit operator on a GPU. A program sweeps its rows twice, the second time from cache."""

import triton
import triton.language as tl
from torch import Tensor

from fastforget.ops.edit import reference
from fastforget.ops.gpu.common import MAX_RANK, block_size, dot, load, normals


@triton.jit
def edit_kernel(
    out: tl.tensor,
    h: tl.tensor,
    A: tl.tensor,
    B: tl.tensor,
    center: tl.tensor,
    shift: tl.tensor,
    gate: tl.tensor,
    seed: tl.tensor,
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
    BLOCK_ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    outer, inner = (rows // inner_count)[:, None], (rows % inner_count)[:, None]
    h += outer * h_strides[0] + inner * h_strides[1]
    out += outer * out_strides[0] + inner * out_strides[1]
    live = (rows < row_count)[:, None]
    ranks = tl.arange(0, BLOCK_RANK).to(tl.int64)

    weights = tl.zeros((BLOCK_ROWS, BLOCK_RANK), tl.float32)
    score = tl.zeros((BLOCK_ROWS,), tl.float32)
    for start in range(0, D, BLOCK_D):
        columns = start + tl.arange(0, BLOCK_D).to(tl.int64)
        inside = columns < D
        x = load(h + columns[None, :] * h_strides[2], live & inside[None, :])
        if center is not None:
            x -= load(center + columns, inside)[None, :]
        if gate is not None:
            score += tl.sum(x * load(gate + columns, inside)[None, :], 1)
        offsets = columns[:, None] * a_strides[0] + ranks[None, :] * a_strides[1]
        weights = dot(x, load(A + offsets, inside[:, None] & (ranks < RANK)[None, :]), weights)
    if gate is None:
        score = tl.abs(tl.sum(tl.where(ranks[None, :] == 0, weights, 0.0), 1))
    gated = ~(score < threshold)

    weights *= gain
    if seed is not None:  # noqa: SIM102  (the outer test is made at compile time)
        if tl.max(gated.to(tl.int32), 0) > 0:
            z = normals(tl.load(seed), rows, rows * 0, BLOCK_RANK)
            weights += tl.where(gated[:, None], noise * z, 0.0)

    for start in range(0, D, BLOCK_D):
        columns = start + tl.arange(0, BLOCK_D).to(tl.int64)
        inside = columns < D
        x = load(h + columns[None, :] * h_strides[2], live & inside[None, :])
        offsets = columns[None, :] * b_strides[0] + ranks[:, None] * b_strides[1]
        edited = dot(weights, load(B + offsets, inside[None, :] & (ranks < RANK)[:, None]), x)
        if shift is not None:
            edited += load(shift + columns, inside)[None, :]
        if not EDIT_ALL:
            edited = tl.where(gated[:, None], edited, x)
        tl.store(out + columns[None, :] * out_strides[2], edited, live & inside[None, :])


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
) -> None:
    d, rank = A.shape
    if rank > MAX_RANK:
        out.copy_(reference(h, A, B, center, shift, gate, seed, gain, threshold, edit_all, noise))
        return
    # Two leading dimensions describe channels-first maps and repeated rows without a copy.
    shape = (h.shape[0] if h.dim() > 2 else 1, -1, d)
    source, target = h.reshape(shape), out.reshape(shape)
    rows = h.numel() // d
    block_rank = block_size(rank, MAX_RANK)
    block_rows = 32 if block_rank <= 32 else 16
    edit_kernel[(triton.cdiv(rows, block_rows),)](
        *(target, source, A, B),
        *(None if vector is None else vector.contiguous() for vector in (center, shift, gate)),
        *(seed if noise else None, float(gain), float(threshold), float(noise)),
        *(rows, source.shape[1], source.stride(), target.stride(), A.stride(), B.stride()),
        D=d,
        RANK=rank,
        EDIT_ALL=edit_all,
        BLOCK_ROWS=block_rows,
        BLOCK_D=block_size(d, 64 if block_rank <= 32 else 32),
        BLOCK_RANK=block_rank,
        num_stages=2,
    )
    if target.data_ptr() != out.data_ptr():
        out.copy_(target.reshape(out.shape))
