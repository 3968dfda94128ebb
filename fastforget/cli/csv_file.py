"""CSV as people save it: any common separator, titles above the header, and empty rows."""

import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

MAX_BYTES = 2**30
_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Table(NamedTuple):
    columns: dict[str, list[str]]
    lines: list[int]


def _rows(text: str, separator: str) -> list[tuple[int, list[str]]]:
    # Tab-separated text is seldom quoted, and a sentence may well start with a quotation mark.
    quoting: Any = (
        csv.QUOTE_NONE
        if separator == "\t" and not re.search(r'"\t|"\r?$', text[:4096], re.M)
        else csv.QUOTE_MINIMAL
    )
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, quoting=quoting
    )
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return [(line, row) for line, row in rows if any(row)]


def _separator(text: str) -> str:
    """The one that gives the most rows one width; a decimal comma never splits the header too."""

    def agreement(separator: str) -> tuple[int, bool]:
        widths = Counter(len(row) for _, row in _rows(text[: 2**16], separator) if len(row) > 1)
        return max(widths.values(), default=0), separator != ","

    best = max(_SEPARATORS, key=agreement)
    return best if 2 * agreement(best)[0] > len(_rows(text[: 2**16], best)) else "\x1f"


def read_csv(path: Path, most_columns: int) -> Table:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of 1 GiB for CSV; use parquet or npz")
    try:
        text = path.read_text(encoding="utf-8-sig")
        rows = _rows(text, _separator(text))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from None
    except csv.Error as error:
        raise ValueError(f"{path} is not valid CSV: {error}") from None
    if len(rows) < 2:
        raise ValueError(f"{path} needs a header and at least one row")
    width = Counter(len(row) for _, row in rows).most_common(1)[0][0]
    if width > most_columns:
        raise ValueError(f"{path} has {width} columns; the limit is {most_columns}")

    def filled(row: list[str]) -> int:
        return sum(map(bool, row[1:]))  # an index column has no name

    full = Counter(filled(row) for _, row in rows).most_common(1)[0][0]
    start = next(i for i, (_, row) in enumerate(rows) if filled(row) >= full)
    (line, header), body = rows[start], rows[start + 1 :]
    names = [name.casefold() for name in header if name]
    if any(_NUMBER.fullmatch(name) for name in names) and names[:2] != ["0", "1"]:
        raise ValueError(
            f"{path}, line {line}: expected a header that names the columns, found numbers"
        )
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(f"{path}, line {line}: the column {repeated[0]!r} appears twice")
    for line, row in body:
        if any(row[len(header) :]) or any(header[len(row) :]):
            raise ValueError(f"{path}, line {line}: {len(row)} values for {len(header)} columns")
    columns = {name: [row[i] for _, row in body] for i, name in enumerate(header) if name}
    return Table(columns, [line for line, _ in body])


def numbers(cells: list[str], lines: list[int], where: str) -> np.ndarray:
    """One column. A comma is read as a decimal mark only if it cannot be a thousands mark."""
    commas = [cell for cell in cells if _DECIMAL_COMMA.fullmatch(cell)]
    if (
        commas
        and not all(map(_THOUSANDS.fullmatch, commas))
        and not any("." in cell for cell in cells)
    ):
        cells = [cell.replace(",", ".") for cell in cells]
    truths = {"true": "1", "false": "0"}
    cells = [truths.get(cell.casefold(), cell) for cell in cells]
    for cell, line in zip(cells, lines, strict=True):
        if not _NUMBER.fullmatch(cell):
            problem = "is empty" if not cell else f"holds {cell!r}, which is not a plain number"
            raise ValueError(f"{where}, line {line}, {problem}")
    return np.array(cells, dtype=np.float64)
