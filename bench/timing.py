"""The one way that benchmarks take a time, and the one way that they record it."""

import csv
import itertools
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.table import Table

from fastforget.ops.native import native

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler is chatty
RESULTS = Path(os.environ.get("FASTFORGET_RESULTS", Path(__file__).with_name("results.csv")))
Row = dict[str, Any]
Name = TypeVar("Name")


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def once(call: Callable[[], object]) -> tuple[object, float]:
    """The call's result, and the seconds that it took."""
    start = clock()
    result = call()
    return result, clock() - start


def race(
    calls: Mapping[Name, Callable[[], object]], rounds: int = 7, settling: int = 0
) -> dict[Name, float]:
    """Median seconds a call. Entrants take turns, so that a slow spell hits them all.

    The first `settling` turns do not count: a virtual machine's memory is slow at first.
    """
    repeats = {}
    for name, call in calls.items():
        call()
        call()
        repeats[name] = max(1, int(0.01 / once(call)[1]))
    times: dict[Name, list[float]] = {name: [] for name in calls}
    for _ in range(settling + rounds):
        for name, call in calls.items():
            start = clock()
            for _ in range(repeats[name]):
                call()
            times[name].append((clock() - start) / repeats[name])
    return {name: statistics.median(values[settling:]) for name, values in times.items()}


def machine(device: str) -> Row:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return {
        "device": device,
        "cpu": next(names, platform.processor()),
        "gpu": torch.cuda.get_device_name() if device == "cuda" else "",
        "isa": native.instruction_set(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "python": platform.python_version(),
    }


def cpu_seconds(call: Callable[[], Any]) -> tuple[Any, float]:
    """For jobs too long to repeat: processor time, which other load on the machine leaves alone."""
    start = time.process_time()
    result = call()
    return result, time.process_time() - start


def peak_bytes(call: Callable[[], object], device: torch.device | None = None) -> int:
    """The most that torch's allocator holds for the call at once."""
    if device is not None and device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(sizes, initial=0))


def recorded() -> list[dict[str, str]]:
    if not RESULTS.exists():
        return []
    with RESULTS.open(newline="") as file:
        return [{key: value for key, value in row.items() if value} for row in csv.DictReader(file)]


def record(suite: str, rows: Sequence[Row], device: str = "cpu") -> None:
    """Print the rows, and put them and the hardware in results.csv, replacing the suite's."""
    rows = [
        {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()}
        for row in rows
    ]
    table = Table(*dict.fromkeys(key for row in rows for key in row), title=suite, box=None)
    for row in rows:
        table.add_row(*(str(row.get(column.header, "")) for column in table.columns))
    Console(width=240).print(table)
    here = {"suite": suite} | machine(device)
    # A CPU's timings have rows for each instruction set.
    timed = "speedup" in rows[0] or suite == "overheads"
    keys = ["suite", "device", *["isa"] * (device == "cpu" and timed)]
    kept = [row for row in recorded() if any(row[key] != here[key] for key in keys)]
    everything = sorted(
        [*kept, *(here | row for row in rows)],
        key=lambda row: (row["device"], row["suite"]),
    )
    with RESULTS.open("w", newline="") as file:
        columns = dict.fromkeys(
            ["suite", *machine(device), *(key for row in everything for key in row)]
        )
        writer = csv.DictWriter(file, list(columns), lineterminator="\n")
        writer.writeheader()
        writer.writerows(everything)
