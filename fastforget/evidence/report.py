"""The figures of an audit or a job, side by side, with a verdict."""

import dataclasses
import json
import math
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fastforget.core.files import write_atomically
from fastforget.core.text import format_fact, plain_text, printable
from fastforget.evidence.page import fragment, page
from fastforget.evidence.tally import Figure

if TYPE_CHECKING:
    from rich.console import RenderableType

Destination = str | os.PathLike[str] | None
COLUMNS = ("original", "unlearned", "retrained")
GAP_METRICS = (
    *("clean accuracy", "attack success", "recovered accuracy"),
    *("forget accuracy", "retain accuracy", "loss attack AUC", "forgotten class accuracy"),
    "predictions that flip with the feature",
)


@dataclass
class Report:
    """`figures[metric][column]` is a percentage with its 95% interval."""

    title: str
    figures: dict[str, dict[str, Figure]] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # method, time, rounds, bytes and the like
    failures: list[str] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)  # what the evidence could not show
    notes: list[str] = field(default_factory=list)
    curves: dict[str, dict[str, list[list[float]]]] = field(default_factory=dict)  # for the page

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def verdict(self) -> str:
        if self.failures:
            return "failed: " + "; ".join(self.failures)
        return "not verified: " + "; ".join(self.unverified) if self.unverified else "passed"

    @property
    def columns(self) -> list[str]:
        found = dict.fromkeys(column for row in self.figures.values() for column in row)
        return sorted(found, key=lambda name: COLUMNS.index(name) if name in COLUMNS else 3)

    @property
    def gap(self) -> float | None:
        """The mean distance from the retrained model, in points, over the main figures."""
        rows = (self.figures.get(metric, {}) for metric in GAP_METRICS)
        gaps = [abs(r["unlearned"].value - r["retrained"].value) for r in rows if "retrained" in r]
        return sum(gaps) / len(gaps) if gaps else None

    def add(self, metric: str, column: str, figure: Figure) -> None:
        if not math.isnan(figure.value):
            self.figures.setdefault(metric, {})[column] = figure

    def value(self, metric: str, column: str = "unlearned") -> float:
        return self.figures[metric][column].value

    def to_dict(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "passed": self.passed, "verdict": self.verdict}

    def to_json(self, path: Destination = None) -> str:
        """The report as JSON, which is also written to `path` if given."""
        return _written(json.dumps(self.to_dict(), indent=2, allow_nan=False), path)

    def to_html(self, path: Destination = None) -> str:
        """The report as one self-contained page, which is also written to `path` if given."""
        return _written(page(self), path)

    def _repr_html_(self) -> str:
        return fragment(self)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Report":
        report = cls(**{item.name: saved[item.name] for item in dataclasses.fields(cls)})
        report.figures = {
            metric: {column: Figure(**figure) for column, figure in row.items()}
            for metric, row in saved["figures"].items()
        }
        return report

    def __rich__(self) -> "RenderableType":
        from rich import box
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text  # never parsed as markup, so class names stay text

        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        table.add_column("% (95% interval)")
        for column in self.columns:
            table.add_column(Text(column), justify="right")
        for metric, row in self.figures.items():
            cells = (format_figure(row[c]) if c in row else "" for c in self.columns)
            table.add_row(Text(printable(metric)), *cells)
        lines = [
            *(f"{key}: {format_fact(value)}" for key, value in self.facts.items()),
            *self.notes,
        ]
        colour = "red" if self.failures else "yellow" if self.unverified else "green"
        return Group(
            Text(printable(self.title), "bold"),
            *([table] if self.figures else []),
            *(Text(printable(line)) for line in lines),
            Text(printable(f"verdict: {self.verdict}"), f"bold {colour}"),
        )

    def __str__(self) -> str:
        return plain_text(self)

    __repr__ = __str__


def _written(text: str, path: Destination) -> str:
    if path is not None:
        write_atomically(path, text.encode())
    return text


def format_figure(figure: Figure) -> str:
    return f"{figure.value:.1f} ({figure.low:.1f}-{figure.high:.1f})"
