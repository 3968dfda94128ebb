"""The one way that benchmarks take a time, and the one way that they record it."""

import csv
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from fastforget.ops.native import native

RESULTS = Path(__file__).parent / "results"
Row = dict[str, object]


def _clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def once(call: Callable[[], object]) -> tuple[object, float]:
    """The call's result, and the seconds that it took."""
    start = _clock()
    result = call()
    return result, _clock() - start


def race(calls: Mapping[str, Callable[[], object]], rounds: int = 7) -> dict[str, float]:
    """Median seconds a call. Entrants take turns, so that a slow spell hits them all."""
    repeats = {}
    for name, call in calls.items():
        call()
        repeats[name] = max(1, int(0.02 / once(call)[1]))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = _clock()
            for _ in range(repeats[name]):
                call()
            times[name].append((_clock() - start) / repeats[name])
    return {name: statistics.median(values) for name, values in times.items()}


def machine() -> Row:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(names, platform.processor()),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "",
        "isa": native.instruction_set(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "python": platform.python_version(),
    }


def record(name: str, rows: Sequence[Row]) -> None:
    """Print the rows, and write them to bench/results with the hardware and versions."""
    rows = [
        {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in r.items()} for r in rows
    ]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table = Table(*columns, title=name, box=None)
    for row in rows:
        table.add_row(*(str(row.get(column, "")) for column in columns))
    Console(width=220).print(table)
    RESULTS.mkdir(exist_ok=True)
    with (RESULTS / f"{name}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(
            file, list(dict.fromkeys([*columns, *machine()])), lineterminator="\n"
        )
        writer.writeheader()
        writer.writerows(machine() | row for row in rows)
