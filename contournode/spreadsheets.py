"""Tables from and for spreadsheets, in which text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from contournode import durable
from contournode.errors import ConfigError
from contournode.text_files import read_text

_NOT_DATA = r"# |#$|sep=|(```|~~~)\w*$|[-:=]{3,}$"  # with the fences and rules of a table pasted from Markdown


@dataclass(frozen=True)
class SheetRow:
    line: int  # on which it ends
    cells: list[str]  # without the spaces around them, or the marks by which people keep leading zeros


def read_sheet(path: Path, *, or_windows: bool = False) -> list[SheetRow]:
    """The rows of a CSV file as any spreadsheet saves it, less empty ones, comments and markup. Raises ConfigError."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise ConfigError(f"{path} is a workbook; save its sheet as CSV UTF-8.")
    try:
        text = read_text(path, or_windows=or_windows)
    except OSError as error:
        raise ConfigError(f"Cannot read {path} ({error.strerror}); correct the path or its permissions.") from None
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter_of(text), skipinitialspace=True)
    try:
        rows = [SheetRow(reader.line_num, list(map(_unwrapped, cells))) for cells in reader]
    except csv.Error as error:
        raise ConfigError(f"{path} cannot be read as a table ({error}); save it as CSV.") from None
    return [row for row in rows if any(row.cells) and not re.match(_NOT_DATA, "".join(row.cells))]


def delimiter_of(text: str) -> str:
    """The mark that most lines have. A comma is the last choice, since it may be a decimal one."""
    lines = re.sub(r'"[^"]*"', "", text[:100_000]).splitlines()
    counts = {mark: sum(mark in line for line in lines if not line.startswith("# ")) for mark in "\t;|,"}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else ","


def heading_key(heading: str) -> str:
    """Its letters and digits in lower case, so that Patient ID and patient_id are alike."""
    return re.sub(r"[\W_]", "", heading.lower())


def _unwrapped(text: str) -> str:
    """People keep leading zeros by writing '007 or ="007"."""
    text = re.sub("[\u200b\ufeff]", "", text).strip()
    return (match[1] if (match := re.fullmatch(r'="(.*)"', text)) else text.removeprefix("'")).strip()


def plain(value: object) -> str:
    """Spell out control characters, so that they cannot steer a terminal or forge a line."""
    if (text := str(value)).isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and not re.fullmatch(r"-\d+([.,]\d+)?", value):
        return f"'{plain(value)}" if value.lstrip().startswith(("=", "+", "-", "@")) else plain(value)
    return round(value, 4) if isinstance(value, float) else value


def csv_bytes(rows: Sequence[Mapping[str, object]], columns: Sequence[str] = ()) -> bytes:
    """By default with a column for each key that any row has."""
    columns = columns or list(dict.fromkeys(key for row in rows for key in row))
    file = io.BytesIO()
    _write(file, rows, columns)
    return file.getvalue()


def write_csv(path: Path, rows: Iterable[Mapping[str, object]], columns: Sequence[str]) -> None:
    """Row by row, for a table of any length; private, and whole or not at all."""
    with durable.replacing(path, draft=path.with_name(f".{path.name}.part")) as file:
        _write(file, rows, columns)


def _write(file: BinaryIO, rows: Iterable[Mapping[str, object]], columns: Sequence[str]) -> None:
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")  # Excel needs the byte order mark to read UTF-8
    writer = csv.writer(text)
    writer.writerow(map(cell, columns))
    writer.writerows([cell(row.get(key)) for key in columns] for row in rows)
    text.detach()
