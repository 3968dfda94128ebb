"""Draws the pictures in docs/ from results.csv."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.timing import recorded

IMAGES = Path(__file__).parents[1] / "docs/images"


def _speedups(rows: list[dict[str, str]]) -> Figure:
    def machine(row: dict[str, str]) -> str:
        return row.get("gpu") or f"{row['cpu']}, {row['isa']}"

    machines = list(dict.fromkeys(map(machine, rows)))
    operators = sorted({row["operator"] for row in rows}, reverse=True)
    figure = Figure((13, 3.8), layout="constrained")
    panels = figure.subplots(1, len(machines), sharex=True, sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, machines, strict=True):
        for place, dtype in enumerate(("float32", "bfloat16", "float16")):
            own = [row for row in rows if (machine(row), row["dtype"]) == (name, dtype)]
            heights = [operators.index(row["operator"]) + 0.2 * (1 - place) for row in own]
            speedups = [float(row["speedup"]) for row in own]
            axes.scatter(speedups, heights, 18, label=dtype, alpha=0.8)
        axes.axvline(1, color="grey", linewidth=1)
        axes.axvline(3, color="grey", linewidth=1, linestyle=":")
        axes.set(title=name, xscale="log", yticks=range(len(operators)), yticklabels=operators)
        axes.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
    panels[-1].legend(frameon=False)
    figure.supxlabel(
        "times faster than the better of tuned eager PyTorch and torch.compile", size=10
    )
    return figure


def _backdoors(rows: list[dict[str, str]]) -> Figure:
    figure = Figure((10, 3.4), layout="constrained")
    shown = {
        "original": "#b8bcc4",
        "instantforget": "#d97706",
        "auto": "#1f6feb",
        "retrained": "#1a9850",
    }
    titles = {
        "attack": "Attack success (%), lower is better",
        "target_class": "Accuracy of the target class (%)",
    }
    for axes, (metric, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for place, (model, colour) in enumerate(shown.items()):
            own = [row for row in rows if row["model"] == model]
            label = {"auto": "fastforget", "instantforget": "InstantForget as printed"}.get(
                model, model
            )
            at = [index + 0.2 * (place - 1.5) for index in range(len(own))]
            axes.bar(at, [float(row[metric]) for row in own], 0.2, color=colour, label=label)
        axes.set_xticks(
            range(len(own)), [f"{row['trigger']}\n{row['dataset']}" for row in own], fontsize=8
        )
        axes.set_title(title, fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    return figure


def main() -> None:
    rows = recorded()
    IMAGES.mkdir(exist_ok=True)
    _speedups([row for row in rows if "speedup" in row]).savefig(IMAGES / "speedups.png", dpi=100)
    _backdoors([row for row in rows if row["suite"] == "remove_trigger"]).savefig(
        IMAGES / "backdoors.png", dpi=100
    )
