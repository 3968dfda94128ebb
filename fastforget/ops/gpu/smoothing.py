"""Chooses and starts a kernel for the smooth operator. The tiles were tuned on an H100."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from fastforget.ops.gpu.launch import Launch, block_size, planned
from fastforget.ops.gpu.smooth_kernels import narrow_kernel, tiled_kernel

MANY_ROWS = 8192  # from here, a thread for each row keeps a GPU busy


def _tiles(rows: int, classes: int, rank: int, samples: int) -> dict[str, int]:
    draws = block_size(samples, 64, least=1)
    if classes <= 32:
        pairs, across, warps = 32, 32, 1
    elif samples == 1:
        pairs, across, warps = 16, 128 if rank <= 16 else 64, 4
    else:
        large = rows * draws > 2**16 and draws > 8 and rank <= 16
        pairs, across, warps = 128 if large else 64, 64, 4
    return {
        "ROWS": max(1, pairs // draws),
        "DRAWS": draws,
        "BLOCK_CLASSES": block_size(classes, across),
        "warps": warps,
    }


def _tiled(rows: int, samples: int, **fixed: Any) -> Callable[..., None]:
    classes, rank = fixed["CLASSES"], fixed["RANK"]
    tiles = _tiles(rows, classes, rank, samples)
    down, across = triton.cdiv(rows, tiles["ROWS"]), triton.cdiv(classes, tiles["BLOCK_CLASSES"])
    # Too few rows are split by classes, if that saves a program enough tiles to pay for a launch.
    steps = across * triton.cdiv(samples, tiles["DRAWS"])
    splits = block_size(min(256 // down, across // 2), 64, least=1) if steps > 16 else 1
    fixed |= tiles | {
        "row_count": rows,
        "SAMPLES": samples,
        "SPAN": triton.cdiv(across, splits) * tiles["BLOCK_CLASSES"],
        "SPLITS": splits,
        "BLOCK_RANK": block_size(rank),
        "BLOCK_UNMOVED": block_size(classes, 512 * tiles["warps"] // tiles["ROWS"], least=1),
    }
    measure, pool = (
        Launch(tiled_kernel, (down, splits), MEASURE=m, **fixed) for m in (True, False)
    )
    measured, resumed = splits > 1 and fixed["RULE"] == "probs", samples > tiles["DRAWS"]

    def run(tensors: Sequence[Any], *steering: float) -> None:
        out = tensors[0]
        running = torch.empty_like(out, dtype=torch.float32) if resumed else None
        parts = out.new_empty(rows * samples * splits, dtype=torch.float32) if measured else None
        if measured:
            measure((*tensors, running, parts), *steering)
        pool((*tensors, running, parts), *steering)

    return run


@planned
def _plan(
    rows: int, classes: int, rank: int, samples: int, edit_all: bool, rule: str
) -> Callable[..., None]:
    fixed: dict[str, Any] = {"CLASSES": classes, "RANK": rank, "EDIT_ALL": edit_all, "RULE": rule}
    width = block_size(classes, least=2)
    if rows < MANY_ROWS or samples == 1 or rule == "logits" or rank > 8 or width * (rank + 4) > 192:
        return _tiled(rows, samples, **fixed)
    fixed |= {"row_count": rows, "most_samples": samples, "ROWS": 32, "BLOCK_CLASSES": width}
    return Launch(narrow_kernel, (triton.cdiv(rows, 32),), warps=1, **fixed)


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
    launch = _plan(*logits.shape, directions.shape[0], samples if noise else 1, edit_all, rule)
    target = out if out.is_contiguous() else out.new_empty(out.shape)
    products = (logits.contiguous(), coordinates.contiguous(), directions.contiguous())
    launch((target, *products, seed if noise else None), gain, threshold, noise)
    if target is not out:
        out.copy_(target)
