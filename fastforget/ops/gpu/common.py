"""Device functions that several kernels use.

Kernels loop over run-time bounds with `while`: in Triton 3.6 the interpreter cannot run such a
`range`. It also gets bfloat16 arithmetic wrong, so only the two products compute in 16 bits.
"""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-3.4028234663852886e38)  # a finite peak, so that -inf minus it is not NaN
LOG2_E = tl.constexpr(1.4426950408889634)
_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 0) > 0


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    """The 11 leading bits, which TF32 holds exactly, and the rest."""
    high = (x.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b to float32 accuracy, in the fewest tensor-core products that give it."""
    narrow_a: tl.constexpr = a.dtype.primitive_bitwidth == 16
    narrow_b: tl.constexpr = b.dtype.primitive_bitwidth == 16
    x, y = a.to(tl.float32), b.to(tl.float32)
    if narrow_a and a.dtype == b.dtype and _COMPILED:
        total = tl.dot(a, b, total)
    elif narrow_a:
        high, low = _halves(y)
        total = tl.dot(x, high, tl.dot(x, low, total, "tf32"), "tf32")
    elif narrow_b:
        high, low = _halves(x)
        total = tl.dot(high, y, tl.dot(low, y, total, "tf32"), "tf32")
    else:
        total = tl.dot(x, y, total, "tf32x3")
    return total


@triton.jit
def thin_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The same for a float32 `a` of few columns, where the passes of "tf32x3" over the result,
    which guard long sums and infinities, would cost more than the product."""
    a_high, a_low = _halves(a)
    if b.dtype == tl.bfloat16 and _COMPILED:
        for _ in tl.static_range(3):
            part = a.to(tl.bfloat16)
            total = tl.dot(part, b, total)
            a -= part.to(tl.float32)
    elif b.dtype.primitive_bitwidth == 16:
        total = dot(a, b, total)
    else:
        b_high, b_low = _halves(b.to(tl.float32))
        total = tl.dot(a_low, b_high, tl.dot(a_high, b_low, total, "tf32"), "tf32")
        total = tl.dot(a_high, b_high, total, "tf32")
    return total


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)  # unlike tl.exp, it spends nothing on subnormals


@triton.jit
def add_exps(peak: tl.tensor, total: tl.tensor, tile: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """Adds exp(tile) to the sum `total * exp(peak)`, which starts from (LOWEST, 0)."""
    higher = tl.maximum(peak, tl.max(tile, AXIS))
    terms = tl.sum(exp(tile - tl.expand_dims(higher, AXIS)), AXIS)
    return higher, total * exp(peak - higher) + terms


@triton.jit
def log_of(peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.where(peak == float("inf"), peak, peak + tl.log(total))


@triton.jit
def log_add(before: tl.tensor, tile: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """log(exp(before) + sum(exp(tile), AXIS))"""
    peak = tl.maximum(before, LOWEST)
    peak, total = add_exps(peak, exp(before - peak), tile, AXIS)
    return log_of(peak, total)
