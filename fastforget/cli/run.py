"""One run of a command: its model and files, and what it writes and prints."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from rich.console import Console

from fastforget import storage
from fastforget.cli.models import Opened, open_model
from fastforget.cli.options import Common
from fastforget.cli.reader import Reader
from fastforget.core.progress import progress_bar
from fastforget.core.sources import Data
from fastforget.evidence.report import Report
from fastforget.result import Result, UnlearningFailed
from fastforget.triggers import Trigger

_OUTPUTS = (storage.MANIFEST, "report.json", "report.html")


def _check_out(out: Path, overwrite: bool) -> None:
    if blocked := [path for path in (out, *out.parents) if path.is_file()]:
        raise FileExistsError(f"{blocked[0]} is a file; --out must be a folder")
    if not overwrite and (taken := [name for name in _OUTPUTS if (out / name).exists()]):
        raise FileExistsError(f"{out / taken[0]} exists; pass --overwrite to replace it")


class Run:
    def __init__(self, options: Common, out: Path | None) -> None:
        if out is not None:  # before any work is done
            _check_out(out, options.overwrite)
        self.options = options

    def open(self, weights: Path | None) -> Opened:
        options = self.options
        return open_model(options.model, weights, options.device, options.size, options.normalize)

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.open(self.options.weights), self.options.label, self.options.class_names)

    def read(self, path: Path | None) -> Data:
        return None if path is None else self.reader.read(path)

    def trigger(self, text: str | None) -> Trigger | None:
        return None if text is None else self.reader.trigger(text)

    def finish(self, title: str, job: Callable[[], Result], out: Path) -> int:
        """Runs the job, saves what came of it, and returns the exit code."""
        try:
            with progress_bar(title):
                result = job()
        except UnlearningFailed as failure:
            failure.report.notes.append("No result was saved.")
            # A report beside an older result would seem to describe that one.
            return self.publish(failure.report, None if (out / storage.MANIFEST).exists() else out)
        result.save(out, overwrite=True)
        return self.publish(result.report, out)

    def publish(self, report: Report, out: Path | None) -> int:
        if self.reader.pictures is not None:
            opened = self.reader.opened
            size = opened.size or "unchanged"
            report.facts["images"] = (
                f"size {size}, mean {list(opened.mean)}, std {list(opened.std)}"
            )
        if out is not None:
            out.mkdir(parents=True, exist_ok=True)
            report.to_json(out / "report.json")
            report.to_html(out / "report.html")
        if self.options.as_json:
            print(report.to_json())
        else:
            Console().print(report)
        return 0 if report.passed else 1
