"""Runs a paper's studies over data sets and seeds, and sums them up in tables and plots."""

import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from fastforget.core.extras import extra
from fastforget.experiments import confuse, datasets, instantforget
from fastforget.experiments.study import Row, Study
from fastforget.ops.checks import check_choice, check_count

PAPERS = {"instantforget": instantforget, "confuse": confuse}
KEYS = ("experiment", "dataset", "method")


def reproduce(
    paper: str,
    names: Sequence[str] = (),
    data: Path | None = None,
    scale: str = "default",
    seeds: int | None = None,
    device: str = "cpu",
    on_step: Callable[[str], None] = lambda step: None,
) -> list[Row]:
    """A row for each experiment, data set and method, with {"mean", "std"} over seeds."""
    check_choice("paper", paper, PAPERS)
    module = PAPERS[paper]
    check_choice("scale", scale, module.SEEDS)
    check_count("seeds", seeds := module.SEEDS[scale] if seeds is None else seeds)
    for name in names:
        check_choice("dataset", name, module.DATASETS)
        datasets.load(name, data, most=1)  # missing data should not wait to be found
    groups: dict[tuple[str, ...], list[Row]] = {}
    for name in names or module.DATASETS:
        for seed in range(seeds):
            folder = datasets.CACHE / "reproduce" / paper / scale / f"{name}-{seed}"
            study = Study(name, seed, module.scale(scale, name), data, folder, on_step, device)
            module.run(study)
            for row in study.rows:
                groups.setdefault(tuple(row[key] for key in KEYS), []).append(row)
    return [
        rows[0]
        | {"seeds": len(rows)}
        | {name: _spread([row[name] for row in rows]) for name in rows[0] if name not in KEYS}
        for rows in groups.values()
    ]


def _spread(values: list[float]) -> dict[str, float | None]:
    return {
        "mean": statistics.mean(values),
        "std": statistics.stdev(values) if len(values) > 1 else None,
    }


def doubts(rows: Sequence[Row]) -> list[str]:
    """Experiments in which there was too little to forget for the result to mean much."""
    least = {"attack success": 85, "loss attack AUC": 55}
    return [
        f"{row['experiment']}, {row['dataset']}: "
        f"the original's {name} is only {row[name]['mean']:.0f}"
        for row in rows
        for name, bound in least.items()
        if row["method"] == "original" and name in row and row[name]["mean"] < bound
    ]


def _by_experiment(rows: Sequence[Row]) -> dict[str, tuple[list[Row], list[str]]]:
    found = {}
    for experiment in dict.fromkeys(row["experiment"] for row in rows):
        own = [row for row in rows if row["experiment"] == experiment]
        found[experiment] = (
            own,
            list(dict.fromkeys(k for row in own for k, v in row.items() if isinstance(v, dict))),
        )
    return found


def tables(rows: Sequence[Row]) -> list[Table]:
    def cell(figure: dict[str, float] | None) -> str:
        if figure is None:
            return ""
        return f"{figure['mean']:.1f}" + (
            "" if figure["std"] is None else f" ± {figure['std']:.1f}"
        )

    found = []
    for experiment, (own, names) in _by_experiment(rows).items():
        table = Table("dataset", "method", *names, title=experiment, box=box.SIMPLE_HEAD)
        for row in own:
            table.add_row(row["dataset"], row["method"], *(cell(row.get(name)) for name in names))
        found.append(table)
    return found


def plot(rows: Sequence[Row], folder: Path, paper: str) -> list[Path]:
    """A picture for each experiment, with a panel for each figure."""
    Figure, paths = extra("matplotlib.figure", "experiments").Figure, []
    folder.mkdir(parents=True, exist_ok=True)
    for experiment, (own, names) in _by_experiment(rows).items():
        sets, methods = (list(dict.fromkeys(row[key] for row in own)) for key in KEYS[1:])
        down = -(-len(names) // 3)
        figure = Figure((12, 2.8 * down + 0.6), layout="constrained")
        for number, name in enumerate(names, 1):
            axes = figure.add_subplot(down, 3, number)
            for place, method in enumerate(methods):
                bars = [
                    (sets.index(r["dataset"]), r[name])
                    for r in own
                    if r["method"] == method and name in r
                ]
                at = [x + 0.8 * (place + 0.5) / len(methods) - 0.4 for x, _ in bars]
                heights, errors = [f["mean"] for _, f in bars], [f["std"] or 0 for _, f in bars]
                axes.bar(
                    at,
                    heights,
                    0.8 / len(methods),
                    yerr=errors or None,
                    color=f"C{place}",
                    label=method,
                )
            axes.set(title=name, xticks=range(len(sets)), xticklabels=sets)
            axes.set_yscale("log" if name in ("seconds", "GFLOPs") else "linear")
        figure.legend(
            *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=8
        )
        figure.suptitle(f"{paper}: {experiment}")
        paths.append(folder / (re.sub(r"\W+", "-", f"{paper} {experiment}".lower()) + ".png"))
        figure.savefig(paths[-1], dpi=80)
    return paths
