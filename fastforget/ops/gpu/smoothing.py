"""Chooses and starts a kernel for the smooth operator. The tiles were tuned on an H100."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from fastforget.ops.gpu.launch import Launch, block_size, planned
from fastforget.ops.gpu.smooth_thin import thin_smooth_kernel
from fastforget.ops.gpu.smooth_tiled import tiled_smooth_kernel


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
    splits = block_size(min(1024 // down, across // 2), 64, least=1) if steps > 16 else 1
    fixed |= tiles | {
        "row_count": rows,
        "SAMPLES": samples,
        "SPAN": triton.cdiv(across, splits) * tiles["BLOCK_CLASSES"],
        "SPLITS": splits,
        "BLOCK_RANK": block_size(rank),
        "BLOCK_UNMOVED": block_size(classes, 512 * tiles["warps"] // tiles["ROWS"], least=1),
    }
    measure, pool = (
        Launch(tiled_smooth_kernel, (down, splits), MEASURE=m, **fixed) for m in (True, False)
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


def _suits_thin(rows: int, classes: int, rank: int, samples: int) -> bool:
    width = block_size(classes, least=2)
    fits = rank <= 8 and (128 <= width <= 4096 or width * (rank + 4) <= 192)
    # It takes the draws one after the other, and its table costs small jobs an allocation.
    busy = rows * samples * max(32, width) >= 2**22 and (samples <= 64 or rows * width >= 2**18)
    return fits and (samples == 1 or busy)


def _thin(rows: int, samples: int, **fixed: Any) -> Callable[..., None]:
    width = block_size(fixed["CLASSES"], least=2)
    down, warps = max(32, 256 // width) if width <= 32 else max(2, 512 // width), -(-width // 512)
    draws, programs = max(1, 32 * warps // down), triton.cdiv(rows, down)
    fixed |= {"ROWS": down, "DRAWS": draws, "BLOCK_CLASSES": width}
    launch = Launch(
        thin_smooth_kernel, (programs,), warps, row_count=rows, samples=samples, **fixed
    )
    size = programs * draws * down * fixed["RANK"]

    def run(tensors: Sequence[Any], *steering: float) -> None:
        out, *_, seed = tensors
        table = None if seed is None else out.new_empty(size, dtype=torch.float32)
        launch((*tensors, table), *steering)

    return run


@planned
def _plan(
    rows: int, classes: int, rank: int, samples: int, edit_all: bool, rule: str
) -> Callable[..., None]:
    kind = _thin if rule != "logits" and _suits_thin(rows, classes, rank, samples) else _tiled
    return kind(rows, samples, CLASSES=classes, RANK=rank, EDIT_ALL=edit_all, RULE=rule)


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
