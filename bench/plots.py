"""Draws the pictures in docs/ from results.csv."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.timing import recorded

IMAGES = Path(__file__).parents[1] / "docs/images"


def _speedups(rows: list[dict[str, str]]) -> Figure:
    figure = Figure((8, 3.6), layout="constrained")
    axes, operators = figure.add_subplot(), list(dict.fromkeys(row["operator"] for row in rows))
    for place, dtype in enumerate(("float32", "bfloat16", "float16")):
        own = [row for row in rows if row["dtype"] == dtype]
        heights = [operators.index(row["operator"]) + 0.2 * (place - 1) for row in own]
        axes.scatter([float(row["speedup"]) for row in own], heights, 22, label=dtype, alpha=0.8)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(xscale="log", yticks=range(len(operators)), yticklabels=operators)
    axes.set(xlabel="times faster than the better of tuned eager PyTorch and torch.compile")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False)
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
