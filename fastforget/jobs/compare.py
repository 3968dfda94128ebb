"""Several methods on one task, in one table."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from fastforget.core.progress import progress_bar
from fastforget.core.sources import Data, examples
from fastforget.core.text import plain_text, printable
from fastforget.evidence.report import GAP_METRICS, Report
from fastforget.jobs.audit import audit
from fastforget.result import Result, UnlearningFailed

if TYPE_CHECKING:
    from rich.table import Table


@dataclass(frozen=True, repr=False)
class Comparison:
    """An audit of each method's result. `errors` says why a method gave none."""

    reports: dict[str, Report]
    errors: dict[str, str] = dataclasses.field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {
            "reports": {name: r.to_dict() for name, r in self.reports.items()},
            "errors": self.errors,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __rich__(self) -> "Table":
        from rich import box
        from rich.table import Table
        from rich.text import Text

        first = next(iter(self.reports.values()), Report(""))
        metrics = [metric for metric in GAP_METRICS if metric in first.figures]
        table = Table(
            "method", *metrics, "gap", "seconds", "verdict", box=box.SIMPLE_HEAD, show_edge=False
        )
        for column in ("original", "retrained"):
            if column in first.columns:
                table.add_row(column, *(f"{first.value(metric, column):.1f}" for metric in metrics))
        for name, report in self.reports.items():
            cells = [f"{report.value(metric):.1f}" for metric in metrics]
            cells += [
                "" if report.gap is None else f"{report.gap:.1f}",
                f"{report.facts['seconds']:.1f}",
            ]
            table.add_row(Text(printable(name)), *cells, Text(printable(report.verdict)))
        for name, error in self.errors.items():
            table.add_row(
                Text(printable(name)),
                *[""] * (len(metrics) + 2),
                Text(printable(f"error: {error}")),
            )
        return table

    def __repr__(self) -> str:
        return plain_text(self, width=160)


def compare(
    job: Callable[..., Result],
    methods: Sequence[Any] | Mapping[str, Any],
    test: Data,
    *,
    original: nn.Module | None = None,
    retrained: nn.Module | None = None,
    **audit_options: Any,
) -> Comparison:
    """Call `job(method=m)` for each method and audit the result on `test`.

    `methods` holds names or settings, or maps labels to them. If "retrain" is one of them and no
    `retrained` model is given, its result serves. Other keywords go to `ff.audit`.
    """
    if isinstance(methods, str) or not methods:
        raise ValueError(
            "methods must be a list of names or settings, or a mapping of labels to them"
        )
    if not isinstance(methods, Mapping):
        names = [m if isinstance(m, str) else type(m).__name__.lower() for m in methods]
        labels = [
            f"{n} {names[:i].count(n) + 1}" if names.count(n) > 1 else n
            for i, n in enumerate(names)
        ]
        methods = dict(zip(labels, methods, strict=True))
    test = examples(test, "test")
    for name in ("forget", "retain"):
        if audit_options.get(name) is not None:
            audit_options[name] = examples(audit_options[name], name)

    comparison = Comparison({})
    with progress_bar("methods") as update:
        for done, label in enumerate(sorted(methods, key=lambda label: label != "retrain"), 1):
            try:
                result = job(method=methods[label])
            except UnlearningFailed as failure:
                result = failure.result
            except ValueError as error:  # a method that does not suit the task, or that diverged
                comparison.errors[label] = str(error)
                continue
            retrained = result.model if retrained is None and label == "retrain" else retrained
            comparison.reports[label] = audit(
                result, test, original=original, retrained=retrained, **audit_options
            )
            update(done / len(methods))
    return comparison
