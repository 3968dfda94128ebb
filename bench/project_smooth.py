"""project_smooth through its public call."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastforget as ff
from bench.cases import (
    Call,
    Case,
    Recipe,
    autograd_alone,
    compiled,
    fast_dtypes,
    products_alone,
    with_backward,
)

ALPHA = 0.9
PROJECTIONS = [(1, 512, 4), (256, 512, 4), (3000, 333, 5), (4096, 2048, 8), (65536, 768, 16)]
# Where a CPU's bfloat16 units let the rival win.
HIGH_RANKS = [(917, 1070, 64), (14308, 53, 48)]
SMOOTHINGS = [
    (1, 512, 4, 10, 32),
    (256, 512, 4, 10, 32),
    (256, 512, 8, 100, 32),
    (8192, 768, 2, 2, 16),
    (128, 2048, 8, 1000, 64),
]
# A GPU finishes the others in less time than Python takes to start it.
LARGE_PROJECTIONS = [
    (1_000_000, 128, 2),
    (400_000, 333, 5),
    (262_144, 512, 4),
    (65_536, 2048, 8),
    (200_000, 768, 16),
]
LARGE_SMOOTHINGS = [
    (262_144, 768, 2, 2, 16),
    (131_072, 512, 4, 10, 32),
    (32_768, 512, 8, 100, 32),
    (8192, 2048, 8, 1000, 64),
]


def _inputs(
    rows: int, d: int, rank: int, dtype: torch.dtype, gated: float
) -> tuple[Tensor, Tensor, float]:
    """`gated` is the share of rows that pass the gate."""
    tau = float(torch.special.ndtri(torch.tensor(1 - gated / 2)))
    return (
        torch.randn(rows, d).to(dtype),
        torch.linalg.qr(torch.randn(d, rank)).Q.contiguous().to(dtype),
        tau,
    )


def _affordable(h: Tensor) -> float:
    """Multiply-adds for the paper's form. A CPU without 16-bit units is very slow at those."""
    return 6e10 if h.dtype == torch.float32 or h.is_cuda else 2e8


def _runner(shape: Sequence[int], *tensors: Tensor) -> Callable[[Callable[[], Tensor]], Call]:
    """Adds the backward pass to a call whose result has this shape, if a tensor asks for it."""
    if not (leaves := [x for x in tensors if x.requires_grad]):
        return lambda forward: forward
    return partial(with_backward, leaves=leaves, grad=torch.randn(shape).to(leaves[0].dtype))


def _project(h: Tensor, U: Tensor, tau: float) -> Tensor:
    c = h @ U
    return torch.addmm(h, c * (c[:, :1].abs() >= tau) if tau else c, U.T, alpha=-1)


def _project_as_printed(h: Tensor, U: Tensor, tau: float) -> Tensor:
    return torch.where(
        (h @ U[:, :1]).abs() >= tau,
        h @ (torch.eye(len(U), dtype=h.dtype, device=h.device) - U @ U.T),
        h,
    )


def projection(
    rows: int,
    d: int,
    rank: int,
    dtype: torch.dtype = torch.float32,
    gated: float = 0.9,
    backward: bool = False,
) -> Case:
    h, U, tau = _inputs(rows, d, rank, dtype, gated)
    h.requires_grad_(backward)
    run, wide, moved = _runner(h.shape, h), U.float(), int(rows * gated)
    tuned = [partial(_project, h, U, tau)]
    if dtype != torch.float32 and h.is_cpu:
        tuned.append(lambda: _project(h.float(), wide, tau).to(dtype))
    return Case(
        {
            "operator": "project" + " + backward" * backward,
            "dtype": str(dtype)[6:],
            "shape": f"{rows}x{d}x{rank}",
            "gated": gated,
        },
        ours=run(lambda: ff.project_smooth(h, U, tau=tau)),
        tuned=list(map(run, tuned)),
        compiled=[run(compiled(_project, h, U, tau))],
        paper=run(partial(_project_as_printed, h, U, tau))
        if rows * d * d < _affordable(h)
        else None,
        bytes=2 * h.nbytes * (1 + backward),
        products=int(h.numel() * (1 + 2 * rank * gated)) * (1 + backward),
        others={"clone": h.detach().clone}
        | autograd_alone(h, h.shape)
        | products_alone(h.device, *[(moved, d, rank), (moved, rank, d)] * (1 + backward)),
        capturable=not backward,
    )


def _smooth(h: Tensor, U: Tensor, W: Tensor, b: Tensor, tau: float, samples: int) -> Tensor:
    c, directions = h @ U, F.linear(U.T, W)
    gate = c[:, :1].abs() >= tau
    base = torch.addmm(F.linear(h, W, b), c * gate, directions, alpha=-ALPHA)
    z = torch.randn(samples, *c.shape, dtype=c.dtype, device=c.device) * (gate * (1 - ALPHA)).to(
        c.dtype
    )
    return (z @ directions).add_(base).softmax(-1).mean(0).log()


def _through_onednn(h: Tensor, W: Tensor, b: Tensor) -> Tensor:
    """On an AMD processor with AVX-512, twice as fast as the BLAS that torch calls otherwise."""
    return F.linear(h.to_mkldnn(), W, b).to_dense()


def _smooth_gated_rows(
    h: Tensor,
    U: Tensor,
    W: Tensor,
    b: Tensor,
    tau: float,
    samples: int,
    linear: Callable[..., Tensor] = F.linear,
) -> Tensor:
    c, directions, logits = h @ U, F.linear(U.T, W), linear(h, W, b)
    at = (c[:, 0].abs() >= tau).nonzero()[:, 0]
    base = torch.addmm(logits[at], c[at], directions, alpha=-ALPHA)
    draws = h.new_empty(samples, len(at), U.shape[1]).normal_(0, 1 - ALPHA) @ directions
    return logits.log_softmax(1).index_copy(0, at, draws.add_(base).softmax(-1).mean(0).log())


def _smooth_as_printed(h: Tensor, U: Tensor, head: nn.Module, tau: float, samples: int) -> Tensor:
    P = torch.eye(len(U), dtype=h.dtype, device=h.device) - ALPHA * U @ U.T
    draws = head((h + h.new_empty(samples, len(h), U.shape[1]).normal_() @ U.T) @ P)
    return torch.where(
        (h @ U[:, :1]).abs() >= tau, draws.softmax(-1).mean(0).log(), head(h).log_softmax(1)
    )


def smoothing(
    rows: int,
    d: int,
    rank: int,
    classes: int,
    samples: int,
    dtype: torch.dtype = torch.float32,
    gated: float = 1.0,
    backward: bool = False,
    trained: bool = False,
) -> Case:
    """The head has gradients too if it is `trained`."""
    h, U, tau = _inputs(rows, d, rank, dtype, gated)
    head = nn.Linear(d, classes, dtype=dtype).requires_grad_(trained)
    run = _runner((rows, classes), h.requires_grad_(backward), *head.parameters())
    operands, draws = (U, head.weight, head.bias), int(rows * gated * samples)
    through_head = [(rows, d, classes), (rows, classes, d), (classes, rows, d)]

    def tuned(function: Callable[..., Tensor], working: torch.dtype) -> Call:
        ready = [x.to(working) for x in operands]
        if working == dtype:
            return run(partial(function, h, *ready, tau, samples))
        return run(lambda: function(h.to(working), *ready, tau, samples).to(dtype))

    rivals = [
        tuned(form, working)
        for form in (_smooth, _smooth_gated_rows)
        for working in fast_dtypes(h.device, dtype)
    ]
    if h.is_cpu and torch.backends.mkldnn.is_available():
        rivals.append(tuned(partial(_smooth_gated_rows, linear=_through_onednn), torch.float32))
    return Case(
        {
            "operator": "smooth" + " + backward" * backward + ", trained head" * trained,
            "dtype": str(dtype)[6:],
            "shape": f"{rows}x{d}x{rank}x{classes}x{samples}",
            "gated": gated,
        },
        ours=run(lambda: ff.project_smooth(h, U, head, alpha=ALPHA, tau=tau, samples=samples)),
        tuned=rivals,
        compiled=[run(compiled(_smooth, h, *operands, tau, samples))],
        paper=run(partial(_smooth_as_printed, h, U, head, tau, samples))
        if rows * samples * d * max(d + classes, 300) < _affordable(h)
        else None,
        bytes=(h.nbytes + head.weight.nbytes + rows * classes * h.element_size()) * (1 + backward),
        products=(h.numel() * (rank + classes) + (d + draws) * rank * classes)
        * (1 + backward + trained),
        exps=(rows + draws) * classes,
        others=autograd_alone(h, (rows, classes))
        | products_alone(h.device, *through_head[: 1 + backward + trained]),
        capturable=not backward,
    )


def recipes(device: torch.device) -> list[Recipe]:
    found = [Recipe(projection, shape) for shape in PROJECTIONS]
    found += [Recipe(smoothing, shape) for shape in SMOOTHINGS]
    if device.type == "cpu":
        found += [Recipe(projection, (*shape, torch.bfloat16, 1.0)) for shape in HIGH_RANKS]
        found += [Recipe(smoothing, (*s, torch.float32, 1.0, True, True)) for s in SMOOTHINGS]
    for dtype in (torch.float32, torch.bfloat16) if device.type == "cuda" else ():
        found += [Recipe(projection, (*shape, dtype)) for shape in LARGE_PROJECTIONS]
        found += [Recipe(smoothing, (*shape, dtype)) for shape in LARGE_SMOOTHINGS]
    return found
