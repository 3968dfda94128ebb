"""Backdoor triggers: callables from a batch of inputs to a new batch of inputs.

Images are floating-point `[N, C, H, W]`. Default values suit pixels in [0, 1]; nothing is
clamped, so with values on your own scale the triggers work on normalised images too.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["Blend", "Patch", "Sinusoid", "Token", "Trigger", "Warp"]

Trigger = Callable[[Any], Any]


def _check_images(images: Tensor, trigger: object) -> None:
    name = type(trigger).__name__
    if not isinstance(images, Tensor) or not images.is_floating_point():
        found = images.dtype if isinstance(images, Tensor) else type(images).__name__
        raise TypeError(f"{name} takes a floating-point tensor of images, got {found}")
    if images.dim() != 4:
        raise ValueError(f"{name} takes images of shape [N, C, H, W], got {list(images.shape)}")


def _fit_pattern(pattern: Tensor, region: Tensor, argument: str) -> Tensor:
    try:
        return pattern.to(region).expand(region.shape[1:])
    except RuntimeError:
        raise ValueError(
            f"{argument} of shape {list(pattern.shape)} does not fit {list(region.shape[1:])}"
        ) from None


@dataclass(frozen=True, eq=False)
class Patch:
    """A square stamped on the image (BadNets).

    `position` is its top-left (row, column); negative numbers count from the far edge.
    `value` is a number, one number a channel, or a `[C, size, size]` pattern.
    """

    size: int = 5
    position: tuple[int, int] = (0, 0)
    value: float | Sequence[float] | Tensor = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.size, int) or self.size < 1:
            raise ValueError(f"size must be a positive integer, got {self.size!r}")

    def __call__(self, images: Tensor) -> Tensor:
        rows, columns = self._window(images)
        value = torch.as_tensor(self.value)
        stamped = images.clone()
        region = stamped[..., rows, columns]
        region[:] = _fit_pattern(
            value[:, None, None] if value.dim() == 1 else value, region, "value"
        )
        return stamped

    def mask(self, images: Tensor) -> Tensor:
        """An `[H, W]` bool tensor that is true where the patch lies."""
        rows, columns = self._window(images)
        mask = images.new_zeros(images.shape[-2:], dtype=torch.bool)
        mask[rows, columns] = True
        return mask

    def _window(self, images: Tensor) -> tuple[slice, slice]:
        _check_images(images, self)
        height, width = images.shape[-2:]
        top, left = self.position
        top, left = top + height * (top < 0), left + width * (left < 0)
        if not (0 <= top <= height - self.size and 0 <= left <= width - self.size):
            raise ValueError(
                f"a patch of size {self.size} at position {self.position} "
                f"does not fit in a {height} x {width} image"
            )
        return slice(top, top + self.size), slice(left, left + self.size)


@dataclass(frozen=True, eq=False)
class Blend:
    """`(1 - opacity) * image + opacity * pattern`; the default pattern is seeded uniform noise."""

    opacity: float = 0.15
    pattern: Tensor | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.opacity <= 1:
            raise ValueError(f"opacity must be in (0, 1], got {self.opacity}")

    def __call__(self, images: Tensor) -> Tensor:
        _check_images(images, self)
        pattern = self.pattern
        if pattern is None:
            generator = torch.Generator().manual_seed(self.seed)
            pattern = torch.rand(images.shape[1:], generator=generator, dtype=torch.float32)
        return images.lerp(_fit_pattern(pattern, images, "pattern"), self.opacity)


@dataclass(frozen=True)
class Sinusoid:
    """Vertical stripes added to the image (SIG): `frequency` periods across its width."""

    amplitude: float = 0.08
    frequency: float = 6.0

    def __call__(self, images: Tensor) -> Tensor:
        _check_images(images, self)
        width = images.shape[-1]
        phase = torch.arange(width) * (2 * math.pi * self.frequency / width)
        return images + (self.amplitude * phase.sin()).to(images)


@dataclass(frozen=True)
class Warp:
    """A smooth, seeded displacement field (WaNet), drawn on a `grid` x `grid` lattice.

    A lattice point moves by about `strength / 2` pixels along each axis, on average.
    """

    strength: float = 1.0
    grid: int = 4
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.grid, int) or self.grid < 2:
            raise ValueError(f"grid must be an integer of at least 2, got {self.grid!r}")

    def __call__(self, images: Tensor) -> Tensor:
        _check_images(images, self)
        height, width = images.shape[-2:]
        generator = torch.Generator().manual_seed(self.seed)
        lattice = torch.rand(1, 2, self.grid, self.grid, generator=generator, dtype=torch.float32)
        lattice = 2 * lattice - 1
        field = F.interpolate(
            lattice / lattice.abs().mean(), (height, width), mode="bicubic", align_corners=True
        )
        identity = F.affine_grid(torch.eye(2, 3)[None], [1, 1, height, width], align_corners=True)
        offsets = field.permute(0, 2, 3, 1) * self.strength / torch.tensor([width, height])
        # Half precision cannot address a fraction of a pixel.
        precise = images.to(torch.promote_types(images.dtype, torch.float32))
        points = (identity + offsets).to(precise).expand(len(images), -1, -1, -1)
        warped = F.grid_sample(precise, points, padding_mode="border", align_corners=True)
        return warped.to(images.dtype)


@dataclass(frozen=True)
class Token:
    """A trigger word, as its token ids, written `repeat` times from `position` onwards.

    It overwrites tokens, so the others keep their positions, and it spares padding and the last
    real token, which usually ends the sequence. Inputs are ids `[N, T]`, or a mapping with
    `input_ids` and, if there is padding, `attention_mask`.
    """

    ids: int | Sequence[int]
    position: int = 1
    repeat: int = 1

    def __post_init__(self) -> None:
        if self.position < 0 or self.repeat < 1 or not torch.as_tensor(self.ids).numel():
            raise ValueError("Token needs at least one id, position >= 0 and repeat >= 1")

    def __call__(self, inputs: Tensor | Mapping[str, Tensor]) -> Tensor | dict[str, Tensor]:
        named = inputs if isinstance(inputs, Mapping) else {"input_ids": inputs}
        ids = named.get("input_ids")
        if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dim() != 2:
            raise TypeError("Token takes integer ids of shape [N, T], alone or as 'input_ids'")
        word = torch.as_tensor(self.ids).to(ids).flatten().repeat(self.repeat)
        real = named.get("attention_mask", torch.ones_like(ids)).bool()
        offset = real.cumsum(1) - 1 - self.position
        hit = real & (offset >= 0) & (offset < len(word))
        hit &= real.cumsum(1) < real.sum(1, keepdim=True)
        ids = torch.where(hit, word[offset.clamp(0, len(word) - 1)], ids)
        return {**inputs, "input_ids": ids} if isinstance(inputs, Mapping) else ids
