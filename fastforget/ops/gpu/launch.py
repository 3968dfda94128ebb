"""Starts a Triton kernel with as little Python as possible: on most shapes, that is the cost."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Launchers work out their tiles once for each shape.
planned = functools.lru_cache(maxsize=1024)


def block_size(size: int, most: int = 2**20, least: int = 16) -> int:
    """tl.dot needs powers of two, and 16 or more along the dimension that it sums."""
    return max(least, min(most, triton.next_power_of_2(size)))


def constant_where(strides: Sequence[int], *widths: int) -> tuple[Any, ...]:
    """Strides that equal a width become constants, which costs no further compilation.

    Of a variable Triton knows only whether 16 divides it, and so would load single elements.
    """
    return tuple(tl.constexpr(stride) if stride in widths else stride for stride in strides)


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


class Launch:
    """A kernel whose last arguments, the sizes and the constants, are fixed."""

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], warps: int = 4, stages: int = 1, **fixed: Any
    ) -> None:
        self.kernel, self.grid = kernel, (*grid, 1, 1)[:3]
        self.options = {"num_warps": warps, "num_stages": stages}
        self.fixed = [fixed[name] for name in kernel.arg_names[-len(fixed) :]]
        self.compiled: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, tensors: Sequence[Any], *floats: float) -> None:
        """Takes the kernel's first arguments: tensors or None, and then floats."""
        device = tensors[0].get_device()
        if device >= 0 and device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self(tensors, *floats)
        addresses = [None if x is None else x.data_ptr() for x in tensors]
        if 0 in addresses:
            raise ValueError("a tensor has no memory behind it")
        # All that Triton checks or specialises a kernel on, beyond the fixed arguments.
        pairs = zip(tensors, addresses, strict=True)
        key = tuple([at and (x.dtype, x.get_device(), at % 16 == 0) for x, at in pairs])
        if run := self.compiled.get(key):
            stream = torch._C._cuda_getCurrentRawStream(device)
            run(*addresses, *floats, *self.fixed, stream=stream)
        else:
            arguments = (*tensors, *map(float, floats), *self.fixed)
            try:
                binary = self.kernel[self.grid](*arguments, **self.options)
            except triton.OutOfResources:  # a GPU with less shared memory cannot load ahead
                self.options["num_stages"] = 1
                binary = self.kernel[self.grid](*arguments, **self.options)
            if device >= 0:  # the interpreter compiles nothing
                self.compiled[key] = binary[self.grid]
