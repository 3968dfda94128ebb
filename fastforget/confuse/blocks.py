"""Block-diagonal matrices, held as `[blocks, size, size]` and padded with zeros at the end."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastforget.core.moments import gram
from fastforget.ops.matmul import matmul

_BLOCK = 576  # wider moments keep only diagonal blocks, which bounds their size and their cost


def split(rows: Tensor, count: int, size: int) -> Tensor:
    """`[count, rows, size]`: the columns that each block acts on."""
    missing = count * size - rows.shape[1]
    padded = F.pad(rows, (0, missing)) if missing else rows
    return padded.unflatten(1, (count, size)).transpose(0, 1)


def second_moment(rows: Tensor) -> Tensor:
    count = math.ceil(rows.shape[1] / _BLOCK)
    return gram(split(rows.float(), count, math.ceil(rows.shape[1] / count)))


def times(rows: Tensor, blocks: Tensor) -> Tensor:
    """The product, laid out like `rows`, so that a transposed one costs no copy."""
    count, size, _ = blocks.shape
    shape = (len(rows), count * size)
    found = rows.new_empty(shape) if rows.stride(1) == 1 else rows.new_empty(shape[::-1]).T
    matmul(split(rows, count, size), blocks, out=split(found, count, size))
    return found[:, : rows.shape[1]]


def level(moment: Tensor) -> Tensor:
    return moment.diagonal(dim1=1, dim2=2).mean().clamp(min=1e-30)


def damped(moment: Tensor, unit: Tensor, damping: float) -> Tensor:
    return moment / unit + damping * torch.eye(moment.shape[1], device=moment.device)


def damped_inverse(moment: Tensor, unit: Tensor, damping: float) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky(damped(moment, unit, damping))) / unit
