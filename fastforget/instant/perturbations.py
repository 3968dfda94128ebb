"""InstantForget's input-space perturbations (Definition 4). `mask` broadcasts over an input."""

import torch
from torch import Tensor


def mask_noise(x: Tensor, mask: Tensor, sigma: float) -> Tensor:
    return x + sigma * mask * torch.randn_like(x)


def patch_mean(x: Tensor, mask: Tensor, sigma: float) -> Tensor:
    """Fills the mask with the mean of the rest: of each channel, for images."""
    outside = (~mask).expand(x.shape[1:])
    axes = tuple(range(-max(1, x.dim() - 2), 0))
    mean = (x * outside).sum(axes, keepdim=True) / outside.sum(axes, keepdim=True).clamp(min=1)
    return torch.where(mask, mean, x)


def swap_offsets(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The flat positions of the mask's bounding box, and the shifts that move it off itself."""
    height, width = mask.shape[-2:]
    plane = mask.reshape(-1, height, width).any(0)
    (top, bottom), (left, right) = (map(int, axis.aminmax()) for axis in plane.nonzero().T)
    down = torch.arange(-top, height - bottom)[:, None]
    across = torch.arange(-left, width - right)
    apart = (down.abs() > bottom - top) | (across.abs() > right - left)
    if not apart.any():
        raise ValueError("patch_swap needs a trigger that leaves room for a patch of its size")
    box = torch.arange(top, bottom + 1)[:, None] * width + torch.arange(left, right + 1)
    return box.flatten().to(mask.device), (down * width + across)[apart].to(mask.device)


def patch_swap(x: Tensor, mask: Tensor, sigma: float) -> Tensor:
    """Exchanges the trigger's patch with a random one that does not overlap it."""
    box, shifts = swap_offsets(mask)
    pixels = x.reshape(len(x), -1, x.shape[-2] * x.shape[-1])
    other = box + shifts[torch.randint(len(shifts), (len(x), 1, 1), device=x.device)]
    box, other = (index.expand(*pixels.shape[:2], -1) for index in (box, other))
    swapped = pixels.scatter(2, box, pixels.gather(2, other)).scatter(
        2, other, pixels.gather(2, box)
    )
    return swapped.view(x.shape)


PERTURBATIONS = {"mask_noise": mask_noise, "patch_mean": patch_mean, "patch_swap": patch_swap}
