"""The output of `info` and `reproduce`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import fastforget
from fastforget.ops.info import Route, routes


def show_routes(as_json: bool) -> None:
    versions = {"fastforget": fastforget.__version__, "torch": str(torch.__version__)}
    if as_json:
        print(json.dumps(versions | {"routes": [route._asdict() for route in routes()]}, indent=2))
        return
    table = Table(
        *Route._fields, title=", ".join(map(" ".join, versions.items())), box=box.SIMPLE_HEAD
    )
    for route in routes():
        table.add_row(*route)
    Console().print(table)


def show_reproduction(
    paper: str,
    names: Sequence[str],
    data: Path | None,
    scale: str,
    seeds: int | None,
    plots: Path | None,
    device: str,
    as_json: bool,
) -> None:
    from fastforget.core.extras import extra
    from fastforget.experiments import datasets, reproduce

    extra("matplotlib", "experiments")
    rows = reproduce.reproduce(
        paper, names, data, scale, seeds, device, lambda step: print(step, file=sys.stderr)
    )
    paths = [str(path) for path in reproduce.plot(rows, plots or datasets.CACHE / "plots", paper)]
    if as_json:
        found = {
            "paper": paper,
            "scale": scale,
            "rows": rows,
            "doubts": reproduce.doubts(rows),
            "plots": paths,
        }
        print(json.dumps(found, indent=2))
        return
    console = Console(width=None if sys.stdout.isatty() else 160)
    for table in reproduce.tables(rows):
        console.print(table)
    print(*reproduce.doubts(rows), f"plots: {Path(paths[0]).parent}", sep="\n")
