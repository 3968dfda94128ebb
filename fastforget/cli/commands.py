"""The commands and their options."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Make a trained PyTorch classifier forget, and see whether it worked.",
    epilog="Exit codes: 0 done, 1 the verdict is 'failed', 2 bad input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[
    str,
    Argument(help="torchvision:NAME, timm:NAME, a Hugging Face name or folder, or module:factory."),
]
Source = Annotated[Path, Argument(help="An image folder, or an npz, parquet or CSV file.")]
Weights = Annotated[Path | None, Option(help="A state_dict or safetensors file for the model.")]
Out = Annotated[Path, Option(help="The folder for the result and its report.")]
TriggerText = Annotated[
    str | None,
    Option(
        "--trigger",
        help="patch, blend, sinusoid or warp, with settings as in 'patch(size=3)'; "
        "word:TEXT; or module:function.",
    ),
]
Method = Annotated[str, Option(help="auto, a paper's method or a rival.")]
Label = Annotated[str | None, Option(help="The column that holds the labels.")]
Names = Annotated[str | None, Option(help="The model's classes in order, separated by commas.")]
Size = Annotated[
    int | None, Option(min=1, max=4096, help="Resize images to this many pixels a side.")
]
Normalize = Annotated[
    str | None,
    Option(
        help="none, imagenet, or MEAN/STD such as 0.5,0.5,0.5/0.2,0.2,0.2. "
        "By default the model's own."
    ),
]
Device = Annotated[str, Option(help="cpu, cuda or another torch device.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier output.")]
Classes = Annotated[
    list[str] | None, Option("--class", help="A forgotten class, by name or number. Repeatable.")
]
Columns = Annotated[
    list[str] | None,
    Option("--column", help="A forgotten input column, by name or number. Repeatable."),
]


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


@app.command()
def remove_trigger(
    model: Model,
    data: Source,
    out: Out,
    weights: Weights = None,
    trigger: TriggerText = None,
    suspects: Annotated[
        Path | None, Option(help="Inputs that seem to carry an unknown trigger.")
    ] = None,
    method: Method = "auto",
    layer: Annotated[str, Option(help="The module to edit.")] = "auto",
    label: Label = None,
    class_names: Names = None,
    size: Size = None,
    normalize: Normalize = None,
    device: Device = "cpu",
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Remove a backdoor, using clean DATA."""
    with _plain_errors(as_json):
        from fastforget.cli import run

        reader = run.start(
            model, weights, device, size, normalize, label, class_names, out, overwrite
        )
        code = run.remove_trigger(reader, data, trigger, suspects, method, layer, out, as_json)
    raise typer.Exit(code)


@app.command()
def forget(
    model: Model,
    data: Source,
    out: Out,
    weights: Weights = None,
    samples: Annotated[
        Path | None, Option(help="The examples to forget; DATA is then the rest.")
    ] = None,
    holdout: Annotated[
        Path | None, Option(help="Labelled examples that the model never saw.")
    ] = None,
    classes: Classes = None,
    columns: Columns = None,
    method: Method = "auto",
    label: Label = None,
    class_names: Names = None,
    size: Size = None,
    normalize: Normalize = None,
    device: Device = "cpu",
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Forget samples, classes or input columns, using training DATA."""
    with _plain_errors(as_json):
        if sum(map(bool, (samples, classes, columns))) != 1 or (holdout and not samples):
            raise ValueError("give one of --samples (with --holdout), --class and --column")
        from fastforget.cli import run

        reader = run.start(
            model, weights, device, size, normalize, label, class_names, out, overwrite
        )
        code = run.forget(reader, data, samples, holdout, classes, columns, method, out, as_json)
    raise typer.Exit(code)


@app.command()
def audit(
    model: Model,
    test: Source,
    weights: Weights = None,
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
    label: Label = None,
    class_names: Names = None,
    size: Size = None,
    normalize: Normalize = None,
    device: Device = "cpu",
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Measure whether a model has forgotten, on labelled TEST data."""
    with _plain_errors(as_json):
        from fastforget.cli import run

        reader = run.start(
            model, weights, device, size, normalize, label, class_names, out, overwrite
        )
        other = (
            None
            if retrained is None
            else run.open_model(model, retrained, device, size, normalize).model
        )
        files = {"forget": forgotten, "retain": retain}
        code = run.audit(
            reader, test, result, other, trigger, files, classes, columns, durability, out, as_json
        )
    raise typer.Exit(code)
