"""Makes torch compute on a CPU with AVX-512 as it does on one with AVX2."""

import os

from fastforget import _C


def hold_torch_to_avx2() -> None:
    """Call it before torch is imported."""
    if "avx512" in _C.instruction_sets():
        os.environ.update(
            ATEN_CPU_CAPABILITY="avx2",
            ONEDNN_MAX_CPU_ISA="AVX2",
            MKL_ENABLE_INSTRUCTIONS="AVX2",
            # torch.compile's cache does not tell vector widths apart, and code for another
            # corrupts memory.
            TORCH_COMPILE_CACHE_KEY_TAG="AVX2",
        )
