"""The options that several commands share. Nothing here imports torch, so --help is quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[
    str,
    Argument(help="torchvision:NAME, timm:NAME, a Hugging Face name or folder, or module:factory."),
]
Source = Annotated[Path, Argument(help="An image folder, or an npz, parquet or CSV file.")]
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
Classes = Annotated[
    list[str] | None, Option("--class", help="A forgotten class, by name or number. Repeatable.")
]
Columns = Annotated[
    list[str] | None,
    Option("--column", help="A forgotten input column, by name or number. Repeatable."),
]


@dataclass(frozen=True)
class Common:
    """What every command that runs a model takes."""

    model: Model
    weights: Annotated[
        Path | None, Option(help="A state_dict or safetensors file for the model.")
    ] = None
    label: Annotated[str | None, Option(help="The column that holds the labels.")] = None
    class_names: Annotated[
        str | None, Option(help="The model's classes in order, separated by commas.")
    ] = None
    size: Size = None
    normalize: Normalize = None
    device: Device = "cpu"
    as_json: Json = False
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier output.")] = False
