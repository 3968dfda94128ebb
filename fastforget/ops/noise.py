"""The noise stream that the reference, the C++ kernels and the Triton kernels share.

Philox4x32-10, keyed by the seed, turns the counter (draw, direction // 4, row) into four words,
and Box-Muller turns those into four normals. Any draw can be made alone, in any order.
"""

import math

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def draw_seed(generator: torch.Generator | None, device: torch.device) -> Tensor:
    """Drawn outside the operator: a compiler would merge two calls with equal arguments."""
    if generator is None:
        return torch.randint(2**63 - 1, (1,), device=device)
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    return torch.randint(2**63 - 1, (1,), generator=generator, device=generator.device).to(device)


def philox(seed: Tensor, *counter: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Four random 32-bit words from a counter of four, each held in an int64."""
    c0, c1, c2, c3 = counter
    key0, key1 = seed & _WORD, (seed >> 32) & _WORD
    for _ in range(10):
        high0, low0 = _multiply_wide(c0, 0xD2511F53)
        high2, low2 = _multiply_wide(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high2 ^ c1 ^ key0, low2, high0 ^ c3 ^ key1, low0
        key0, key1 = (key0 + 0x9E3779B9) & _WORD, (key1 + 0xBB67AE85) & _WORD
    return c0, c1, c2, c3


def _multiply_wide(word: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    # Both factors exceed 2^31, so this is the product less word * 2^32, and it fits an int64.
    product = word * (factor - 2**32)
    return (product >> 32) + word, product & _WORD


def uniform(word: Tensor, dtype: torch.dtype) -> Tensor:
    """In (0, 1), and exact in float32."""
    return ((word >> 9).to(dtype) + 0.5) * 2.0**-23


def normals(seed: Tensor, draws: range, rows: int, rank: int, dtype: torch.dtype) -> Tensor:
    """Standard normals of shape `[len(draws), rows, rank]`."""
    draw = torch.arange(draws.start, draws.stop, device=seed.device)[:, None, None]
    row = torch.arange(rows, device=seed.device)[:, None]
    group = torch.arange((rank + 3) // 4, device=seed.device)
    words = philox(seed, draw, group, row & _WORD, row >> 32)
    u = uniform(torch.stack(words, -1), dtype)
    radius, angle = (-2 * u[..., ::2].log()).sqrt(), 2 * math.pi * u[..., 1::2]
    return torch.stack([radius * angle.cos(), radius * angle.sin()], -1).flatten(2)[..., :rank]
