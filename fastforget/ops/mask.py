"""Which weights to change, one bit each, chosen over all of a model's gradients at once."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fastforget.ops.checks import check_choice, check_floats, check_number
from fastforget.ops.native import native
from fastforget.ops.noise import draw_seed, philox, uniform
from fastforget.ops.operator import working_dtype

RULES = ("sigmoid", "stochastic", "top")
Order = tuple[int, ...] | None  # dimensions from the outermost in memory; None if they are in order


@functools.cache
def why_no_cuda(index: int) -> str | None:
    """Why the CUDA kernels cannot run on this GPU, such as a driver older than the toolkit."""
    if not native.HAS_CUDA or torch.version.hip:
        return "built without CUDA"
    return native.cuda_problem(index)


def device_index(tensor: Tensor) -> int | None:
    """How the extension names the device, or None if it has no kernel for it."""
    if tensor.is_cpu:
        return -1
    return tensor.get_device() if tensor.is_cuda and not why_no_cuda(tensor.get_device()) else None


def in_order(tensor: Tensor, order: Order) -> Tensor:
    return tensor if order is None else tensor.permute(order)


def from_flat(flat: Tensor, shape: Sequence[int], order: Order) -> Tensor:
    """The inverse of flattening `in_order`."""
    if order is None:
        return flat.view(shape)
    return flat.view([shape[dim] for dim in order]).permute(
        [order.index(d) for d in range(len(order))]
    )


def _bytes(count: int) -> int:
    return (count + 31) // 32 * 4


@dataclass(frozen=True, eq=False, repr=False)
class SaliencyMask:
    """One bit a weight. Each tensor starts on a new 32-bit word, in its own memory order."""

    bits: Tensor
    shapes: Sequence[tuple[int, ...] | None]  # None where there was no gradient
    orders: Sequence[Order]

    def __len__(self) -> int:
        return len(self.shapes)

    def __repr__(self) -> str:
        return f"SaliencyMask({len(self)} tensors, density {self.density:.4f})"

    @cached_property
    def density(self) -> float:
        """The share of the weights with a gradient that the mask keeps."""
        ones = torch.tensor([byte.bit_count() for byte in range(256)], device="cpu")
        kept = int(self.bits.bincount(minlength=256).cpu() @ ones)
        return kept / max(1, sum(math.prod(shape) for shape in self.shapes if shape is not None))

    def unpack(self) -> list[Tensor | None]:
        """A bool tensor for each gradient, and None where there was none."""
        powers = 1 << torch.arange(8, dtype=torch.uint8, device=self.bits.device)
        counts = [0 if shape is None else math.prod(shape) for shape in self.shapes]
        parts = (
            (self.bits[:, None] & powers).bool().flatten().split([8 * _bytes(n) for n in counts])
        )
        return [
            None if shape is None else from_flat(part[: math.prod(shape)], shape, order)
            for part, shape, order in zip(parts, self.shapes, self.orders, strict=True)
        ]


def reference(
    grads: Sequence[Tensor | None],
    seed: Tensor | None,
    rule: str,
    gamma: float,
    tau: float,
    keep: int,
) -> list[Tensor]:
    """A flat bool tensor for each gradient that is there."""
    sizes = {
        i: g.flatten().to(working_dtype(g)).abs() for i, g in enumerate(grads) if g is not None
    }
    if rule == "top":
        ranking = torch.cat(list(sizes.values())).argsort(descending=True, stable=True)
        kept = torch.zeros_like(ranking, dtype=torch.bool).index_fill_(0, ranking[:keep], True)
        return list(kept.split([len(size) for size in sizes.values()]))
    masks = []
    for index, size in sizes.items():
        value = size
        if rule == "stochastic":
            assert seed is not None
            group = torch.arange(math.ceil(len(size) / 128), device=size.device)[:, None]
            lane = torch.arange(32, device=size.device)
            words = philox(seed, lane, lane * 0 + index, group & 0xFFFFFFFF, group >> 32)
            value = uniform(torch.stack(words, 1).flatten()[: len(size)], size.dtype)
        masks.append(value < torch.sigmoid(gamma * (size - tau)))
    return masks


def pack(masks: Sequence[Tensor]) -> Tensor:
    padded = torch.cat([torch.nn.functional.pad(mask, (0, -len(mask) % 32)) for mask in masks])
    return (padded.view(-1, 8) << torch.arange(8, device=padded.device)).sum(1, dtype=torch.uint8)


def tensor_list(name: str, tensors: Tensor | Iterable[Tensor | None]) -> list[Tensor | None]:
    if not isinstance(tensors, Iterable) or isinstance(tensors, str | dict):
        raise TypeError(f"{name} must be a sequence of tensors, got {type(tensors).__name__}")
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _memory_order(tensor: Tensor) -> Order:
    if tensor.is_contiguous():
        return None
    order = tuple(sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True))
    return order if tensor.permute(order).is_contiguous() else None


def saliency_mask(
    grads: Tensor | Iterable[Tensor | None],
    rule: str = "sigmoid",
    *,
    gamma: float = 0.1,
    tau: float = 0.1,
    keep: float = 0.5,
    generator: torch.Generator | None = None,
) -> SaliencyMask:
    """Choose weights by the size of their gradients. With `s = sigmoid(gamma * (|g| - tau))`:

    - "sigmoid" keeps a weight if `|g| < s` (CONFUSE, Eq. 3);
    - "stochastic" keeps it with probability `s`;
    - "top" keeps exactly the largest share `keep` of all weights; ties go to those first in memory.

    A gradient may be None; its weights are left out.
    """
    check_choice("rule", rule, RULES)
    check_number("gamma", gamma, -math.inf)
    check_number("tau", tau, -math.inf)
    check_number("keep", keep, high=1.0)
    grads = tensor_list("grads", grads)
    first = next((grad for grad in grads if grad is not None), None)
    if first is None:
        raise ValueError("grads holds no gradient; call backward first")
    check_floats("every gradient", first)
    seed = draw_seed(generator, first.device) if rule == "stochastic" else None

    def on_kernels(grads: list[Tensor | None]) -> Tensor | None:
        if (index := device_index(first)) is None:
            return None
        allocate = functools.partial(first.new_empty, dtype=torch.uint8)
        return native.make_mask(grads, seed, rule, gamma, tau, keep, index, allocate)

    try:  # The extension checks a list far faster than Python can, but the loop below says more.
        bits = on_kernels(grads)
    except (BufferError, RuntimeError, TypeError, ValueError):
        bits = None
    orders: list[Order] = [None] * len(grads)
    if bits is None:
        dense = list(grads)
        for index, grad in enumerate(grads):
            if grad is not None:
                check_floats("every gradient", grad, first)
                orders[index] = _memory_order(grad)
                dense[index] = in_order(grad, orders[index]).contiguous()
        if (bits := on_kernels(dense)) is None:
            count = round(keep * sum(grad.numel() for grad in dense if grad is not None))
            bits = pack(reference(dense, seed, rule, gamma, tau, count))
    return SaliencyMask(bits, [None if grad is None else grad.shape for grad in grads], orders)
