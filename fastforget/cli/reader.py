"""Data files as examples for one model."""

import ast
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastforget import triggers
from fastforget.cli.csv_file import numbers, read_csv
from fastforget.cli.images import Pictures, list_images
from fastforget.cli.labels import class_numbers
from fastforget.cli.models import Opened, import_object
from fastforget.core.batches import Batch, Inputs, read_inputs
from fastforget.core.extras import extra
from fastforget.core.models import logits_of
from fastforget.core.moments import MAX_WIDTH
from fastforget.core.sources import Examples

MAX_BYTES = 2**34  # of an npz or parquet file, unpacked
_LABELS = ("label", "labels", "target", "targets", "class", "y", "fine_label", "arr_1")
_TEXTS = ("text", "sentence", "content", "review")
_TRIGGERS = {
    name.lower(): getattr(triggers, name) for name in ("Patch", "Blend", "Sinusoid", "Warp")
}
Fetch = Callable[[list[int]], Inputs]


class Reader:
    def __init__(self, opened: Opened, label: str | None, class_names: str | None) -> None:
        self.opened, self.model, self.label = opened, opened.model, label
        given = None if class_names is None else [name.strip() for name in class_names.split(",")]
        self.class_names: Sequence[str] | None = given or opened.class_names
        self.classes = 0
        self.columns: list[str] = []  # of the first table; later ones are put in its order
        self.pictures: Pictures | None = None

    def read(self, path: Path) -> Examples:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        readers = {
            ".npz": self._npz,
            ".parquet": self._parquet,
            ".csv": self._csv,
            ".tsv": self._csv,
            ".txt": self._csv,
        }
        read = self._folder if path.is_dir() else readers.get(path.suffix.lower())
        if read is None:
            raise ValueError(f"{path} must be an image folder, or an npz, parquet or CSV file")
        fetch, count, names = read(path)
        if not count:
            raise ValueError(f"{path} holds no examples")
        self._try_model(fetch([0, count - 1]), path)
        labels = None
        if names is not None:
            labels, self.class_names = class_numbers(
                names, self.classes, self.class_names, str(path)
            )
        return Examples(
            lambda at: Batch(fetch(at.tolist()), None if labels is None else labels[at]),
            torch.arange(count),
        )

    @torch.no_grad()
    def _try_model(self, inputs: Inputs, path: Path) -> None:
        try:
            self.classes = logits_of(self.model, inputs).shape[1]
        except (AssertionError, IndexError, RuntimeError) as error:
            shape = list(inputs.shape[1:]) if isinstance(inputs, Tensor) else "tokens"
            raise ValueError(
                f"the model cannot take the examples of {path}, of shape {shape}: {error}"
            ) from None

    def _images(self, load: Callable[[Pictures, int], np.ndarray], names: Sequence[str]) -> Fetch:
        pictures = self.pictures = Pictures(self.opened)
        first = [] if pictures.size else [0]  # every batch is held to the first image's size

        def fetch(at: list[int]) -> Tensor:
            return pictures.inputs(
                [load(pictures, i) for i in first + at], [names[i] for i in first + at]
            )[len(first) :]

        return fetch

    def _folder(self, path: Path) -> tuple[Fetch, int, Sequence[Any] | None]:
        files, classes = list_images(path, named=self.class_names is not None)
        fetch = self._images(
            lambda pictures, i: pictures.decode(files[i], str(files[i])), list(map(str, files))
        )
        return fetch, len(files), classes

    def _pop_labels(self, columns: dict[str, Any], path: Path) -> Any:
        names = {name.casefold(): name for name in columns}
        found = [
            names[n] for n in ([self.label.casefold()] if self.label else _LABELS) if n in names
        ]
        if len(found) > 1 or (self.label and not found):
            raise ValueError(
                f"say with --label which column of {path} has the labels: "
                f"{', '.join(list(columns)[:30])}"
            )
        return columns.pop(found[0]) if found else None

    def _npz(self, path: Path) -> tuple[Fetch, int, Sequence[Any] | None]:
        try:
            with zipfile.ZipFile(path) as archive:
                _check_size(sum(entry.file_size for entry in archive.infolist()), path)
            with np.load(path) as file:
                arrays = dict(file)
        except zipfile.BadZipFile:
            raise ValueError(f"{path} is damaged or is not an npz file") from None
        labels = self._pop_labels(arrays, path)
        if len(arrays) != 1 and "input_ids" not in arrays:
            raise ValueError(
                f"{path} must hold one array of inputs and one of labels; "
                f"it has {', '.join(arrays)}"
            )
        x = next(iter(arrays.values()))
        if labels is not None and labels.size != len(x):
            raise ValueError(f"{path} has {len(x)} examples but {labels.size} labels")
        names = None if labels is None else labels.ravel().tolist()
        if x.dtype == np.uint8 and x.ndim in (3, 4):
            x = np.moveaxis(x, 1, 3) if x.ndim == 4 and x.shape[3] not in (1, 3) else x
            return (
                self._images(lambda _, i: np.atleast_3d(x[i]), [str(path)] * len(x)),
                len(x),
                names,
            )
        batch = Batch(read_inputs(arrays if "input_ids" in arrays else x, str(path)))
        return lambda at: batch[torch.tensor(at)].inputs, len(x), names

    def _parquet(self, path: Path) -> tuple[Fetch, int, Sequence[Any] | None]:
        file = extra("pyarrow.parquet", "files").ParquetFile(path)
        _check_size(
            sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)),
            path,
        )
        if file.metadata.num_columns > MAX_WIDTH + 1:
            raise ValueError(
                f"{path} has {file.metadata.num_columns} columns; the limit is {MAX_WIDTH + 1}"
            )
        table = file.read()
        columns = {
            name: table[name] for name in table.column_names if not name.startswith("__index_level")
        }
        labels = self._pop_labels(columns, path)
        names, count = None if labels is None else labels.to_pylist(), table.num_rows
        if images := [
            x for x in columns.values() if str(x.type).startswith(("struct<bytes", "binary"))
        ]:

            def load(pictures: Pictures, i: int) -> np.ndarray:
                cell = images[0][i].as_py()
                return pictures.decode(
                    cell["bytes"] if isinstance(cell, dict) else cell, f"{path}, row {i}"
                )

            return self._images(load, [f"{path}, row {i}" for i in range(count)]), count, names

        def as_numbers(column: Any, name: str) -> np.ndarray:
            values = column.to_numpy()
            if values.dtype.kind not in "biuf" or column.null_count:
                raise ValueError(f"{path}: column {name!r} must hold a number in every row")
            return values

        return self._columns(columns, path, as_numbers, lambda x: x.to_pylist()), count, names

    def _csv(self, path: Path) -> tuple[Fetch, int, Sequence[Any] | None]:
        columns, lines = read_csv(path, MAX_WIDTH + 1)
        labels = self._pop_labels(columns, path)
        fetch = self._columns(
            columns, path, lambda x, name: numbers(x, lines, f"{path}: column {name!r}"), list
        )
        return fetch, len(lines), labels

    def _columns(
        self,
        columns: dict[str, Any],
        path: Path,
        as_numbers: Callable[[Any, str], np.ndarray],
        as_texts: Callable[[Any], list[str]],
    ) -> Fetch:
        named = {name.casefold(): column for name, column in columns.items()}
        if tokenizer := self.opened.tokenizer:
            found = list(named) if len(named) == 1 else [name for name in _TEXTS if name in named]
            if len(found) != 1:
                raise ValueError(
                    f"{path} needs one column of text, named one of {', '.join(_TEXTS)}"
                )
            texts = as_texts(named[found[0]])
            return lambda at: dict(
                tokenizer(
                    [texts[i] for i in at], padding=True, truncation=True, return_tensors="pt"
                )
            )
        self.columns = self.columns or list(named)
        if not named or (different := set(named) ^ set(self.columns)):
            raise ValueError(
                f"{path} has no inputs"
                if not named
                else f"the files differ in the column {min(different)!r}"
            )
        x = torch.tensor(
            np.stack([as_numbers(named[name], name) for name in self.columns], 1),
            dtype=torch.float32,
        )
        return lambda at: x[at]

    def column_numbers(self, names: Sequence[str]) -> list[int]:
        if unknown := [n for n in names if n.casefold() not in self.columns and not n.isdigit()]:
            raise ValueError(
                f"there is no column {unknown[0]!r}; the inputs are {', '.join(self.columns[:30])}"
            )
        return [
            self.columns.index(n.casefold()) if n.casefold() in self.columns else int(n)
            for n in names
        ]

    def class_numbers(self, names: Sequence[str]) -> list[int]:
        if self.class_names is None and not all(map(str.isdigit, names)):
            raise ValueError(
                "the classes have no names here; give --class as a number, or --class-names"
            )
        return [
            int(class_numbers([name], self.classes, self.class_names, "--class")[0])
            for name in names
        ]

    def trigger(self, text: str) -> triggers.Trigger:
        """Call it after `read`, which settles whether the inputs are pictures."""
        kind, _, rest = text.partition(":")
        if kind == "word":
            if self.opened.tokenizer is None:
                raise ValueError("a word trigger needs a Hugging Face text model")
            return triggers.Token(
                self.opened.tokenizer(" " + rest, add_special_tokens=False)["input_ids"]
            )
        trigger = import_object(text) if rest else _built_in(text)
        return self.pictures.on_pixels(trigger) if self.pictures else trigger


def _built_in(text: str) -> triggers.Trigger:
    try:
        call: Any = ast.parse(text if "(" in text else text + "()", mode="eval").body
        arguments = [ast.literal_eval(node) for node in call.args]
        return _TRIGGERS[call.func.id.lower()](
            *arguments, **{k.arg: ast.literal_eval(k.value) for k in call.keywords}
        )
    except (AttributeError, KeyError, SyntaxError):
        raise ValueError(
            f"--trigger must be one of {', '.join(_TRIGGERS)}, as in 'patch(size=3)', "
            f"or word:TEXT or module:function; got {text!r}"
        ) from None


def _check_size(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{path} unpacks to {size / 2**30:.0f} GiB; the limit is {MAX_BYTES >> 30}"
        )
