"""project_smooth through its public call."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastforget as ff
from bench.cases import Case, compiled, measure, summarise
from bench.timing import record

ALPHA = 0.9
PROJECTIONS = [(1, 512, 4), (256, 512, 4), (3000, 333, 5), (4096, 2048, 8), (65536, 768, 16)]
SMOOTHINGS = [
    (1, 512, 4, 10, 32),
    (256, 512, 4, 10, 32),
    (256, 512, 8, 100, 32),
    (8192, 768, 2, 2, 16),
    (128, 2048, 8, 1000, 64),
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


def _project(h: Tensor, U: Tensor, tau: float) -> Tensor:
    c = h @ U
    return torch.addmm(h, c * (c[:, :1].abs() >= tau) if tau else c, U.T, alpha=-1)


def _project_as_printed(h: Tensor, U: Tensor, tau: float) -> Tensor:
    return torch.where(
        (h @ U[:, :1]).abs() >= tau, h @ (torch.eye(len(U), dtype=h.dtype) - U @ U.T), h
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
    grad, wide = torch.ones_like(h), U.float()

    def run(forward):  # noqa: ANN001, ANN202
        return (lambda: torch.autograd.grad(forward(), h, grad)) if backward else forward

    tuned = [partial(_project, h, U, tau)]
    if dtype != torch.float32:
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
        compiled=run(compiled(_project, h, U, tau)),
        paper=run(partial(_project_as_printed, h, U, tau))
        if rows * d * d < (4e10 if dtype == torch.float32 else 2e8)
        else None,
        bytes=2 * h.nbytes * (1 + backward),
        products=int(h.numel() * (1 + 2 * rank * gated)) * (1 + backward),
        others={"clone": h.detach().clone},
    )


def _smooth(h: Tensor, U: Tensor, W: Tensor, b: Tensor, tau: float, samples: int) -> Tensor:
    c, directions = h @ U, F.linear(U.T, W)
    gate = c[:, :1].abs() >= tau
    base = torch.addmm(F.linear(h, W, b), c * gate, directions, alpha=-ALPHA)
    z = torch.randn(samples, *c.shape, dtype=c.dtype) * (gate * (1 - ALPHA)).to(c.dtype)
    return (z @ directions).add_(base).softmax(-1).mean(0).log()


def _smooth_gated_rows(
    h: Tensor, U: Tensor, W: Tensor, b: Tensor, tau: float, samples: int
) -> Tensor:
    c, directions, logits = h @ U, F.linear(U.T, W), F.linear(h, W, b)
    at = (c[:, 0].abs() >= tau).nonzero()[:, 0]
    base = torch.addmm(logits[at], c[at], directions, alpha=-ALPHA)
    draws = torch.randn(samples, len(at), U.shape[1]) @ ((1 - ALPHA) * directions)
    return logits.log_softmax(1).index_copy_(0, at, draws.add_(base).softmax(-1).mean(0).log())


def _smooth_as_printed(h: Tensor, U: Tensor, head: nn.Module, tau: float, samples: int) -> Tensor:
    P = torch.eye(len(U), dtype=h.dtype) - ALPHA * U @ U.T
    draws = head((h + torch.randn(samples, len(h), U.shape[1], dtype=h.dtype) @ U.T) @ P)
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
) -> Case:
    h, U, tau = _inputs(rows, d, rank, dtype, gated)
    head = nn.Linear(d, classes, dtype=dtype).requires_grad_(False)
    operands, draws = (U, head.weight, head.bias), int(rows * gated * samples)
    wide = [x.float() for x in operands]
    return Case(
        {
            "operator": "smooth",
            "dtype": str(dtype)[6:],
            "shape": f"{rows}x{d}x{rank}x{classes}x{samples}",
            "gated": gated,
        },
        ours=lambda: ff.project_smooth(h, U, head, alpha=ALPHA, tau=tau, samples=samples),
        tuned=[
            lambda f=f: f(h.float(), *wide, tau, samples).to(dtype)
            for f in (_smooth, _smooth_gated_rows)
        ],
        compiled=compiled(_smooth, h, *operands, tau, samples),
        paper=partial(_smooth_as_printed, h, U, head, tau, samples)
        if rows * samples * d * (d + classes) < (6e10 if dtype == torch.float32 else 2e8)
        else None,
        bytes=h.nbytes + head.weight.nbytes + rows * classes * h.element_size(),
        products=h.numel() * (rank + classes) + (d + draws) * rank * classes,
        exps=(rows + draws) * classes,
    )


def main() -> None:
    rows = [measure(projection(*shape)) for shape in PROJECTIONS]
    rows += [measure(smoothing(*shape)) for shape in SMOOTHINGS]
    record("project_smooth", rows)
    summarise(rows, "dtype")
