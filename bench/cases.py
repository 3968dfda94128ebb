"""One operator on one shape: ours, the paper's form, tuned PyTorch, torch.compile and the floor."""

import functools
import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.timing import Row, peak_bytes, race, record

Call = Callable[[], object]


@dataclass
class Case:
    labels: Row
    ours: Call
    tuned: Sequence[Call]  # the best of them counts, and so for the compiled ones
    compiled: Sequence[Call]
    paper: Call | None = None  # None where it would not fit in memory
    bytes: int = 0  # read and written
    products: int = 0  # multiply-adds
    exps: int = 0
    others: dict[str, Call] = field(default_factory=dict)
    capturable: bool = True  # in a CUDA graph; autograd's engine is left out of that


@dataclass(frozen=True)
class Recipe:
    """How to make a case, in a form that another process can be sent."""

    make: Callable[..., Case]
    arguments: tuple[object, ...]
    labels: Row = field(default_factory=dict)  # "threads" also takes effect

    def build(self, device: torch.device) -> Case:
        torch.compiler.reset()
        torch.set_num_threads(self.labels.get("threads", _THREADS))
        # Only here: a default device intercepts every call, which would slow the small cases.
        with device:
            return self.make(*self.arguments)


_THREADS = torch.get_num_threads()


def compiled(function: Callable[..., Tensor], *arguments: object) -> Callable[[], Tensor]:
    return functools.partial(torch.compile(function, dynamic=False), *arguments)


def with_backward(
    forward: Callable[[], Tensor], leaves: Sequence[Tensor], grad: Tensor | None
) -> Call:
    return lambda: torch.autograd.grad(forward(), leaves, grad)


def autograd_alone(leaf: Tensor, shape: Sequence[int] = ()) -> dict[str, Call]:
    """The least that a gradient written in Python can take: that of a function that only allocates.

    `shape` is its result's. There is no such call if `leaf` asks for no gradient.
    """
    if not leaf.requires_grad:
        return {}
    like = leaf.new_ones(shape)

    class Nothing(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, leaf: Tensor) -> Tensor:
            return torch.empty_like(like)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            return torch.empty_like(leaf)

    call = with_backward(lambda: Nothing.apply(leaf), [leaf], like if shape else None)
    return {"empty_function": call}


def products_alone(device: torch.device, *shapes: tuple[int, int, int]) -> dict[str, Call]:
    """A CPU's BLAS on the matrix products only, m x k by k x n, in float32 and into warm memory."""
    if device.type != "cpu":
        return {}
    operands = [(torch.randn(m, k), torch.randn(k, n), torch.empty(m, n)) for m, k, n in shapes]
    return {"products": lambda: [torch.mm(a, b, out=out) for a, b, out in operands]}


def _compile(recipe: Recipe, device: torch.device) -> None:
    case = recipe.build(device)
    for call in (case.ours, *case.compiled):
        call()
    del case, call
    torch.cuda.empty_cache()


def compile_ahead(recipes: Sequence[Recipe], device: torch.device, jobs: int) -> None:
    """Fills the caches that Triton and torch.compile keep on disk."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, recipes, [device] * len(recipes)))


@functools.cache
def _product_rate(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    """Seconds for a multiply-add in a large product, by the fastest of torch's libraries."""
    side = 4096 if device.type == "cuda" else 1024
    a = torch.randn(side, side, device=device, dtype=dtype)
    calls = {"blas": functools.partial(torch.mm, a, a, out=torch.empty_like(a))}
    if a.is_cpu and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        calls["onednn"] = functools.partial(F.linear, a.to_mkldnn(), a.to_mkldnn())
    return min(race(calls).values()) / side**3


@functools.cache
def _exp_rate(device: torch.device, threads: int) -> float:
    """Seconds for an exp in cache. A GPU's outruns its cache, and is counted as free."""
    if device.type == "cuda":
        return 0.0
    x, y = torch.randn(2, 2**17)
    return race({"exp": lambda: torch.exp(x, out=y)})["exp"] / len(x)


def fast_dtypes(device: torch.device, dtype: torch.dtype) -> list[torch.dtype]:
    """Those worth multiplying in. A CPU without units for 16 bits is very slow at them."""
    if device.type == "cuda" or dtype == torch.float32:
        return [dtype]
    has_units = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported,
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported,
    }
    return [torch.float32, dtype] if has_units[dtype]() else [torch.float32]


def _copy(size: int, device: torch.device) -> Call:
    """Reads and writes `size` bytes in all."""
    source = torch.rand(max(1, size // 8), device=device)
    return functools.partial(source.clone().copy_, source)


def _in_a_graph(call: Call) -> float:
    """Seconds a call in a CUDA graph, which leaves the GPU's time without Python's."""
    from triton.testing import do_bench_cudagraph

    torch.cuda.synchronize()
    return do_bench_cudagraph(call, rep=2, return_mode="median") / 1000


def measure(case: Case, device: torch.device) -> Row:
    rivals = {
        (kind, index): call
        for kind, calls in (("tuned", case.tuned), ("compiled", case.compiled))
        for index, call in enumerate(calls)
    }
    own = {"ours": case.ours, **case.others, "copy": _copy(case.bytes, device)}
    seconds = race(own | rivals, rounds=5, settling=3)
    best = {key[0]: key for key in sorted(rivals, key=seconds.__getitem__, reverse=True)}
    dtypes = fast_dtypes(device, getattr(torch, case.labels["dtype"]))
    product = min(_product_rate(device, dtype, torch.get_num_threads()) for dtype in dtypes)
    exp = _exp_rate(device, torch.get_num_threads())
    times = {name: seconds[name] for name in own} | {k: seconds[key] for k, key in best.items()}
    times["floor"] = max(times["copy"], case.products * product + case.exps * exp)
    if case.paper:
        times |= race({"paper": case.paper}, rounds=1)
    if device.type == "cuda" and case.capturable:
        times["ours_graph"] = _in_a_graph(case.ours)
        if case.compiled:
            times["compiled_graph"] = _in_a_graph(rivals[best["compiled"]])
    return {f"{name}_us": 1e6 * value for name, value in times.items()} | {
        "speedup": min(times[kind] for kind in best) / times["ours"],
        "over_floor": times["ours"] / times["floor"],
        "ours_mb": peak_bytes(case.ours, device) / 1e6,
        "tuned_mb": peak_bytes(rivals[best["tuned"]], device) / 1e6,
    }


def run(suite: str, recipes: Sequence[Recipe], device: torch.device) -> None:
    rows, groups = [], {}
    for recipe in recipes:
        case = recipe.build(device)
        settings = {"threads": torch.get_num_threads()}
        print(*case.labels.values(), flush=True)
        rows.append(case.labels | settings | recipe.labels | measure(case, device))
        groups.setdefault((case.labels["operator"], case.labels["dtype"]), []).append(
            rows[-1]["speedup"]
        )
    torch.set_num_threads(_THREADS)
    record(suite, rows, device.type)
    for group, speedups in groups.items():
        mean = statistics.geometric_mean(speedups)
        print(*group, f"geometric mean {mean:.1f}x, least {min(speedups):.2f}x")
