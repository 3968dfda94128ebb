"""One operator on one shape: ours, the paper's form, tuned PyTorch, torch.compile and the floor."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from bench.timing import Row, peak_bytes, race
from fastforget.ops.native import native

Call = Callable[[], object]


@dataclass
class Case:
    labels: Row
    ours: Call
    tuned: Sequence[Call]  # the best of them counts
    compiled: Call | None
    paper: Call | None = None  # None where it would not fit in memory
    bytes: int = 0  # read and written
    products: int = 0  # multiply-adds
    exps: int = 0
    others: dict[str, Call] = field(default_factory=dict)


def compiled(function: Callable[..., object], *arguments: object) -> Call:
    torch.compiler.reset()
    fast = torch.compile(function, dynamic=False)
    return lambda: fast(*arguments)


@functools.cache
def rates(threads: int) -> tuple[float, float]:
    """Seconds for a multiply-add in a large product, and for an exp in cache."""
    a, out, x = torch.randn(1024, 1024), torch.empty(1024, 1024), torch.randn(2**17)
    y = torch.empty_like(x)
    seconds = race({"product": lambda: torch.mm(a, a, out=out), "exp": lambda: torch.exp(x, out=y)})
    return seconds["product"] / 1024**3, seconds["exp"] / len(x)


def measure(case: Case) -> Row:
    source = torch.ones(max(1, case.bytes // 8))
    target = source.clone()
    calls = {"ours": case.ours, **case.others} | (
        {"compiled": case.compiled} if case.compiled else {}
    )
    tuned = {f"tuned {i}": call for i, call in enumerate(case.tuned)}
    seconds = race(calls | tuned | {"copy": lambda: target.copy_(source)}, rounds=5)
    best = min(range(len(case.tuned)), key=lambda i: seconds[f"tuned {i}"])
    product, exp = rates(torch.get_num_threads())
    times = {
        "tuned": seconds[f"tuned {best}"],
        **{name: seconds[name] for name in calls},
        "floor": max(seconds["copy"], case.products * product + case.exps * exp),
        **(race({"paper": case.paper}, rounds=1) if case.paper else {}),
    }
    return (
        case.labels
        | {"isa": native.instruction_set(), "threads": torch.get_num_threads()}
        | {f"{name}_us": 1e6 * value for name, value in times.items()}
        | {
            "speedup": min(times["tuned"], times.get("compiled", math.inf)) / times["ours"],
            "over_floor": times["ours"] / times["floor"],
        }
        | {"ours_mb": peak_bytes(case.ours) / 1e6, "tuned_mb": peak_bytes(case.tuned[best]) / 1e6}
    )


def summarise(rows: Sequence[Row], *keys: str) -> None:
    groups: dict[tuple[object, ...], list[float]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(float(row["speedup"]))
    for group, speedups in groups.items():
        print(
            *group,
            f"geometric mean {statistics.geometric_mean(speedups):.1f}x,",
            f"least {min(speedups):.2f}x",
        )
