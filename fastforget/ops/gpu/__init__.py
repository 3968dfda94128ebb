"""The Triton kernels and their launchers. Imported on first use of a GPU."""

from fastforget.ops.gpu.confusion import confusion_backward, confusion_forward
from fastforget.ops.gpu.editing import edit
from fastforget.ops.gpu.pooling import aggregate, smooth

__all__ = ["aggregate", "confusion_backward", "confusion_forward", "edit", "smooth"]
