"""Device functions that several kernels use.

Kernels widen to float32 straight after a load, and loop over run-time bounds with `while`:
Triton's interpreter gets bfloat16 arithmetic wrong, and in 3.6 cannot run such a `range`.
"""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-3.4028234663852886e38)  # a finite peak, so that -inf minus it is not NaN
MAX_RANK = 64  # the weights of a tile of rows must fit in registers


def block_size(size: int, most: int, least: int = 16) -> int:
    """tl.dot needs powers of two, and 16 or more along the dimension that it sums."""
    return max(least, min(most, triton.next_power_of_2(size)))


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    # The default, TF32, keeps 10 bits. Three TF32 products give float32 accuracy on tensor cores.
    return tl.dot(a, b, total, input_precision="tf32x3")


@triton.jit
def log_add(total: tl.tensor, tile: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """log(exp(total) + sum(exp(tile), AXIS))"""
    peak = tl.maximum(tl.maximum(total, tl.max(tile, AXIS)), LOWEST)
    terms = tl.sum(tl.exp(tile - tl.expand_dims(peak, AXIS)), AXIS)
    return tl.where(peak == float("inf"), peak, peak + tl.log(tl.exp(total - peak) + terms))


@triton.jit
def _normal_pair(word0: tl.tensor, word1: tl.tensor) -> tl.tuple:
    radius = tl.sqrt(-2.0 * tl.log(((word0 >> 9).to(tl.float32) + 0.5) / 8388608.0))
    angle = ((word1 >> 9).to(tl.float32) + 0.5) * (6.283185307179586 / 8388608.0)
    return radius * tl.cos(angle), radius * tl.sin(angle)


@triton.jit
def normals(seed: tl.tensor, rows: tl.tensor, draws: tl.tensor, RANK: tl.constexpr) -> tl.tensor:
    """The stream of ops/noise.py: `[n, RANK]` for n pairs of an int64 row and a draw."""
    zeros = tl.zeros((rows.shape[0], RANK // 4), tl.uint32)
    w0, w1, w2, w3 = tl.philox(
        seed,
        zeros + draws.to(tl.uint32)[:, None],
        zeros + tl.arange(0, RANK // 4).to(tl.uint32)[None, :],
        zeros + rows.to(tl.uint32)[:, None],
        zeros + (rows >> 32).to(tl.uint32)[:, None],
    )
    n0, n1 = _normal_pair(w0, w1)
    n2, n3 = _normal_pair(w2, w3)
    return tl.reshape(tl.join(tl.join(n0, n2), tl.join(n1, n3)), (rows.shape[0], RANK))
