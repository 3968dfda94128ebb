"""The noise stream that ops/noise.py defines."""

import triton
import triton.language as tl


@triton.jit
def _normal_pair(word0: tl.tensor, word1: tl.tensor) -> tl.tuple:
    radius = tl.sqrt(-2.0 * tl.log(((word0 >> 9).to(tl.float32) + 0.5) / 8388608.0))
    turns = ((word1 >> 9).to(tl.float32) + 0.5) / 8388608.0
    # tl.sin and tl.cos carry slow paths for huge angles; here a quarter turn is all there is.
    quarter = (turns * 4 + 0.5).to(tl.int32)
    x = (turns * 4 - quarter.to(tl.float32)) * 1.5707963267948966
    x2 = x * x
    sine = x * (1 + x2 * (-1 / 6 + x2 * (1 / 120 + x2 * (-1 / 5040 + x2 * (1 / 362880)))))
    cosine = 1 + x2 * (-1 / 2 + x2 * (1 / 24 + x2 * (-1 / 720 + x2 * (1 / 40320))))
    odd = (quarter & 1) != 0
    return (
        tl.where(((quarter + 1) & 2) != 0, -radius, radius) * tl.where(odd, sine, cosine),
        tl.where((quarter & 2) != 0, -radius, radius) * tl.where(odd, cosine, sine),
    )


@triton.jit
def four_normals(seed: tl.tensor, rows: tl.tensor, draws: tl.tensor, group: tl.tensor) -> tl.tuple:
    """For int64 `rows`, along directions 4 * group and the next three. The arguments broadcast."""
    zeros = ((rows + draws + group) * 0).to(tl.uint32)
    w0, w1, w2, w3 = tl.philox(
        seed,
        (zeros + draws).to(tl.uint32),
        (zeros + group).to(tl.uint32),
        zeros + rows.to(tl.uint32),
        zeros + (rows >> 32).to(tl.uint32),
    )
    n0, n1 = _normal_pair(w0, w1)
    n2, n3 = _normal_pair(w2, w3)
    return n0, n1, n2, n3


@triton.jit
def normals(
    seed: tl.tensor, rows: tl.tensor, draws: tl.tensor, RANK: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """`[n, WIDTH]` for n pairs of a row and a draw. Columns past RANK only repeat others."""
    n: tl.constexpr = rows.shape[0]
    groups: tl.constexpr = 1 if RANK <= 4 else 2 if RANK <= 8 else WIDTH // 4
    n0, n1, n2, n3 = four_normals(seed, rows[:, None], draws[:, None], tl.arange(0, groups))
    found = tl.reshape(tl.join(tl.join(n0, n2), tl.join(n1, n3)), (n, 1, 4 * groups))
    return tl.reshape(tl.broadcast_to(found, (n, WIDTH // (4 * groups), 4 * groups)), (n, WIDTH))
