"""Runs a job for a command, and writes and prints what came of it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from torch import nn

import fastforget as ff
from fastforget import storage
from fastforget.cli.models import open_model
from fastforget.cli.reader import Reader
from fastforget.core.progress import progress_bar

__all__ = ["audit", "forget", "open_model", "remove_trigger", "start"]

_OUTPUTS = (storage.MANIFEST, "report.json", "report.html")


def _check_out(out: Path | None, overwrite: bool) -> None:
    if out is None:
        return
    if blocked := [path for path in (out, *out.parents) if path.is_file()]:
        raise FileExistsError(f"{blocked[0]} is a file; --out must be a folder")
    if not overwrite and (taken := [name for name in _OUTPUTS if (out / name).exists()]):
        raise FileExistsError(f"{out / taken[0]} exists; pass --overwrite to replace it")


def start(
    model: str,
    weights: Path | None,
    device: str,
    size: int | None,
    normalize: str | None,
    label: str | None,
    class_names: str | None,
    out: Path | None,
    overwrite: bool,
) -> Reader:
    """Opens the model, once it is clear that the output will have somewhere to go."""
    _check_out(out, overwrite)
    return Reader(open_model(model, weights, device, size, normalize), label, class_names)


def _publish(reader: Reader, report: ff.Report, out: Path | None, as_json: bool) -> int:
    if reader.pictures is not None:
        opened = reader.opened
        report.facts["images"] = (
            f"size {opened.size or 'unchanged'}, mean {list(opened.mean)}, std {list(opened.std)}"
        )
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
        report.to_json(out / "report.json")
        report.to_html(out / "report.html")
    if as_json:
        print(report.to_json())
    else:
        Console().print(report)
    return 0 if report.passed else 1


def _finish(
    reader: Reader, title: str, job: Callable[[], ff.Result], out: Path, as_json: bool
) -> int:
    try:
        with progress_bar(title):
            result = job()
    except ff.UnlearningFailed as failure:
        failure.report.notes.append("No result was saved.")
        # A report beside an older result would seem to describe that one.
        return _publish(
            reader, failure.report, None if (out / storage.MANIFEST).exists() else out, as_json
        )
    result.save(out, overwrite=True)
    return _publish(reader, result.report, out, as_json)


def remove_trigger(
    reader: Reader,
    data: Path,
    trigger: str | None,
    suspects: Path | None,
    method: str,
    layer: str,
    out: Path,
    as_json: bool,
) -> int:
    clean, odd = reader.read(data), None if suspects is None else reader.read(suspects)
    function = None if trigger is None else reader.trigger(trigger)

    def job() -> ff.Result:
        return ff.remove_trigger(
            reader.model, clean, function, suspects=odd, method=method, layer=layer
        )

    return _finish(reader, "removing the trigger", job, out, as_json)


def forget(
    reader: Reader,
    data: Path,
    samples: Path | None,
    holdout: Path | None,
    classes: Sequence[str] | None,
    columns: Sequence[str] | None,
    method: str,
    out: Path,
    as_json: bool,
) -> int:
    def job() -> ff.Result:
        model, examples = reader.model, reader.read(data)
        if samples is not None:
            unseen = None if holdout is None else reader.read(holdout)
            return ff.forget(model, reader.read(samples), examples, holdout=unseen, method=method)
        if classes:
            return ff.forget_class(model, examples, reader.class_numbers(classes), method=method)
        return ff.forget_feature(
            model, examples, reader.column_numbers(columns or ()), method=method
        )

    return _finish(reader, "forgetting", job, out, as_json)


def audit(
    reader: Reader,
    test: Path,
    result: Path | None,
    retrained: nn.Module | None,
    trigger: str | None,
    files: dict[str, Path | None],
    classes: Sequence[str] | None,
    columns: Sequence[str] | None,
    durability: bool,
    out: Path | None,
    as_json: bool,
) -> int:
    data = reader.read(test)
    options: dict[str, Any] = {
        name: reader.read(path) for name, path in files.items() if path is not None
    }
    with progress_bar("auditing"):
        report = ff.audit(
            reader.model if result is None else ff.load(result, reader.model),
            data,
            original=None if result is None else reader.model,
            retrained=retrained,
            trigger=None if trigger is None else reader.trigger(trigger),
            classes=reader.class_numbers(classes) if classes else None,
            columns=reader.column_numbers(columns) if columns else None,
            durability=durability,
            class_names=reader.class_names,
            **options,
        )
    return _publish(reader, report, out, as_json)
