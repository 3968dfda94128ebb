"""The commands."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import fastforget as ff
from fastforget.cli.options import (
    Classes,
    Columns,
    Common,
    Device,
    Json,
    Method,
    Out,
    Source,
    TriggerText,
)

if TYPE_CHECKING:
    from fastforget.cli.run import Run

app = typer.Typer(
    help="Make a trained PyTorch classifier forget, and see whether it worked.",
    epilog="Exit codes: 0 done, 1 the verdict is 'failed', 2 bad input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@contextlib.contextmanager
def _plain_errors(as_json: bool = False) -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError, TypeError, ValueError) as error:
        from fastforget.core.text import printable

        if as_json:
            print(json.dumps({"error": str(error)}))
        typer.echo(f"error: {printable(str(error))}", err=True)
        raise typer.Exit(2) from None


@app.command()
def info(as_json: Json = False) -> None:
    """Say which kernel runs each operator here, and why."""
    with _plain_errors(as_json):
        from fastforget.cli.show import show_routes

        show_routes(as_json)


@app.command()
def demo() -> None:
    """Plant backdoors in small models and remove them, in under a minute and offline."""
    with _plain_errors():
        from fastforget.experiments.demo import main

        main()


@app.command()
def reproduce(
    paper: Annotated[str, Argument(help="instantforget or confuse.")],
    dataset: Annotated[list[str] | None, Option(help="Only this data set. Repeatable.")] = None,
    data: Annotated[Path | None, Option(help="A folder that holds the data sets.")] = None,
    scale: Annotated[str, Option(help="default, which fits a CPU, or paper.")] = "default",
    seeds: Annotated[int | None, Option(min=1, help="How many seeds to run.")] = None,
    plots: Annotated[Path | None, Option(help="Where to draw; by default in the cache.")] = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Rerun a paper's experiments. Models and results are cached, so a stopped run resumes."""
    with _plain_errors(as_json):
        from fastforget.cli.show import show_reproduction

        show_reproduction(paper, dataset or (), data, scale, seeds, plots, device, as_json)


def _job(command: Callable[..., int]) -> Callable[..., int]:
    """Registers `command(run, ...)`, with the common options beside its own, and its exit code."""
    model, *common = inspect.signature(Common).parameters.values()
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def with_common_options(**given: Any) -> None:
        options = Common(**{option.name: given.pop(option.name) for option in (model, *common)})
        with _plain_errors(options.as_json):
            from fastforget.cli.run import Run

            raise typer.Exit(command(Run(options, given["out"]), **given))

    with_common_options.__signature__ = inspect.Signature([model, *own, *common])  # type: ignore[attr-defined]
    with_common_options.__annotations__ = {p.name: p.annotation for p in (model, *own, *common)}
    app.command()(with_common_options)
    return command


@_job
def remove_trigger(
    run: "Run",
    data: Source,
    out: Out,
    trigger: TriggerText = None,
    suspects: Annotated[
        Path | None, Option(help="Inputs that seem to carry an unknown trigger.")
    ] = None,
    method: Method = "auto",
    layer: Annotated[str, Option(help="The module to edit.")] = "auto",
) -> int:
    """Remove a backdoor, using clean DATA."""
    arguments = (run.reader.model, run.read(data), run.trigger(trigger))
    job = functools.partial(ff.remove_trigger, *arguments, suspects=run.read(suspects), layer=layer)
    return run.finish("removing the trigger", lambda: job(method=method), out)


@_job
def forget(
    run: "Run",
    data: Source,
    out: Out,
    samples: Annotated[
        Path | None, Option(help="The examples to forget; DATA is then the rest.")
    ] = None,
    holdout: Annotated[
        Path | None, Option(help="Labelled examples that the model never saw.")
    ] = None,
    classes: Classes = None,
    columns: Columns = None,
    method: Method = "auto",
) -> int:
    """Forget samples, classes or input columns, using training DATA."""
    if sum(map(bool, (samples, classes, columns))) != 1 or (holdout and not samples):
        raise ValueError("give one of --samples (with --holdout), --class and --column")
    reader, examples = run.reader, run.read(data)

    def job() -> ff.Result:
        if classes:
            return ff.forget_class(
                reader.model, examples, reader.class_numbers(classes), method=method
            )
        if columns:
            return ff.forget_feature(
                reader.model, examples, reader.column_numbers(columns), method=method
            )
        unseen = run.read(holdout)
        return ff.forget(reader.model, run.read(samples), examples, holdout=unseen, method=method)

    return run.finish("forgetting", job, out)


@_job
def audit(
    run: "Run",
    test: Source,
    result: Annotated[
        Path | None, Option(help="A saved result, to audit against MODEL as the original.")
    ] = None,
    retrained: Annotated[Path | None, Option(help="The weights of a retrained model.")] = None,
    trigger: TriggerText = None,
    forgotten: Annotated[Path | None, Option("--forget", help="The forgotten examples.")] = None,
    retain: Annotated[Path | None, Option(help="The retained examples.")] = None,
    classes: Classes = None,
    columns: Columns = None,
    durability: Annotated[
        bool, Option("--durability", help="Repeat after a short fine-tune on --retain.")
    ] = False,
    out: Annotated[Path | None, Option(help="A folder for report.json and report.html.")] = None,
) -> int:
    """Measure whether a model has forgotten, on labelled TEST data."""
    from fastforget.core.progress import progress_bar

    reader, data = run.reader, run.read(test)
    with progress_bar("auditing"):
        report = ff.audit(
            reader.model if result is None else ff.load(result, reader.model),
            data,
            forget=run.read(forgotten),
            retain=run.read(retain),
            original=None if result is None else reader.model,
            retrained=None if retrained is None else run.open(retrained).model,
            trigger=run.trigger(trigger),
            classes=reader.class_numbers(classes) if classes else None,
            columns=reader.column_numbers(columns) if columns else None,
            durability=durability,
            class_names=reader.class_names,
        )
    return run.publish(report, out)
