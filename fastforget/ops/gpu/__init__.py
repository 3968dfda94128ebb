"""The Triton kernels and their launchers. Imported on first use of a GPU."""

from fastforget.ops.gpu.aggregating import aggregate
from fastforget.ops.gpu.confusion import confusion_backward, confusion_forward
from fastforget.ops.gpu.editing import edit
from fastforget.ops.gpu.head import products
from fastforget.ops.gpu.smoothing import smooth
from fastforget.ops.gpu.spreading import smooth_backward

__all__ = [
    "aggregate",
    "confusion_backward",
    "confusion_forward",
    "edit",
    "products",
    "smooth",
    "smooth_backward",
]
