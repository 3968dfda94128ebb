"""Which body runs each operator on this machine, and why."""

import os
from typing import NamedTuple

import torch

from fastforget.ops.mask import why_no_cuda
from fastforget.ops.native import native
from fastforget.ops.operator import HAS_TRITON


class Route(NamedTuple):
    operator: str
    device: str
    kernel: str
    why: str


def routes() -> list[Route]:
    offered = ", ".join(native.instruction_sets())
    forced = os.environ.get("FASTFORGET_ISA")
    why = (
        f"set by FASTFORGET_ISA; this CPU runs {offered}" if forced else f"the widest of {offered}"
    )
    cpu = (f"C++ {native.instruction_set()}", f"{why}; {torch.get_num_threads()} threads")

    triton = ("Triton", "Triton is installed") if HAS_TRITON else ("reference", "no Triton")
    problem = why_no_cuda(0) if torch.cuda.is_available() or not native.HAS_CUDA else None
    cuda = ("reference", problem) if problem else ("CUDA C++", "built with nvcc")
    gpu = {
        "project_smooth": triton,
        "confusion_loss": triton,
        "saliency_mask": cuda,
        "masked_update_": cuda,
    }
    if not torch.cuda.is_available():
        gpu = {
            name: ("none", f"torch sees no GPU (else: {kernel})")
            for name, (kernel, _) in gpu.items()
        }
    return [
        *(Route(name, *route) for name in gpu for route in (("cpu", *cpu), ("cuda", *gpu[name]))),
        Route("all", "other", "reference", "float64, and devices without a kernel, use PyTorch"),
    ]
