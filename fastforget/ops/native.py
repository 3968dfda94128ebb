"""Loads the compiled extension and connects it to torch."""

import ctypes
import os
from pathlib import Path

import torch

try:
    import fastforget._C as native
except ModuleNotFoundError as error:
    raise ImportError(
        f"fastforget's compiled extension is not in {Path(__file__).parents[1]}. If that is a "
        "source checkout, it hides any installed copy: run Python from another folder, or build "
        "the extension in place with `pip install -e .`"
    ) from error

__all__ = ["native"]

# A lookup through torch's own extension searches the libraries that it depends on.
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
native.connect(torch, ctypes.cast(_parallel_for, ctypes.c_void_p).value)

if _requested := os.environ.get("FASTFORGET_ISA"):
    native.use_instruction_set(_requested)
