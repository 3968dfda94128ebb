"""The matrix product of the fits and the protected steps."""

import torch
from torch import Tensor

from fastforget.ops.native import native
from fastforget.ops.observers import observed

_WORTH_IT = 2**18  # multiply-adds


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """`a @ b` for two matrices, or two equal stacks of them. `out` must not overlap either."""
    if not _beats_blas(a, b):
        return torch.matmul(a, b, out=out)
    out = a.new_empty(*a.shape[:-1], b.shape[-1]) if out is None else out
    for operands in zip(out, a, b, strict=True) if a.dim() == 3 else [(out, a, b)]:
        native.matmul(*operands)
    return out


def _beats_blas(a: Tensor, b: Tensor) -> bool:
    """On an AMD processor with AVX-512, torch's BLAS reaches half the kernel's rate."""
    return (
        a.is_cpu
        and a.dtype == b.dtype == torch.float32
        and a.shape[-2] * a.shape[-1] * b.shape[-1] >= _WORTH_IT
        and native.instruction_set() == "avx512bf16"
        and not observed(a, b)
    )
