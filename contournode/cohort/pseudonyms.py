"""The key file: the only place where a pseudonym meets its Patient ID."""

import csv
import io
import re
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path

from contournode import durable
from contournode.cohort.identifiers import Alias
from contournode.cohort.layout import digest
from contournode.cohort.patient_list import checked_id
from contournode.errors import ConfigError
from contournode.spreadsheets import SheetRow, cell, delimiter_of, heading_key, read_sheet
from contournode.text_files import brief, read_text

_PSEUDONYM, _ID, _DATE, _SECRET = _HEADINGS = ("pseudonym", "patient_id", "date", "secret")
_SECRET_LETTERS = 24
_LETTERS = "BCDFGHJKLMNPQRSTVWXZ"  # no digit, which could be part of an ID, and no vowel, which could make a name


class Aliases:
    """Without a key file, each patient goes by their own ID."""

    def __init__(self, key_file: Path | None = None) -> None:
        self.key_file = key_file
        self._by_id = _read(key_file) if key_file else {}
        self._ids = {alias.label: alias.patient_id for alias in self._by_id.values()}

    def of(self, patient_id: str) -> Alias:
        """A patient who is new to the key gets a pseudonym, which lasts only once it is saved."""
        if self.key_file and patient_id not in self._by_id:
            alias = self._by_id[patient_id] = Alias(f"P-{_letters(10)}", patient_id, _letters(_SECRET_LETTERS))
            self._ids[alias.label] = patient_id
        return self._by_id.get(patient_id) or Alias(patient_id, patient_id)

    def patient_id(self, label: str) -> str | None:
        return self._ids.get(label) if self.key_file else label

    def save(self, aliases: Iterable[Alias], dates: Mapping[str, str] | None = None) -> None:
        """Add rows for new patients, and fill in empty cells. Nothing that the file holds is changed."""
        if self.key_file is None:
            return
        wanted = {
            alias.label: {_PSEUDONYM: alias.label, _ID: _as_typed(alias.patient_id), _SECRET: _sealed(alias)}
            | {_DATE: (dates or {}).get(alias.label, "")}
            for alias in aliases
        }
        _extend(self.key_file, wanted)


def _letters(count: int) -> str:
    return "".join(secrets.choice(_LETTERS) for _ in range(count))


def _sealed(alias: Alias) -> str:
    """Its last characters show when a spreadsheet has dropped an ID's zeros, or sorted one column alone."""
    return alias.secret + digest(alias.label, alias.patient_id, alias.secret)[:6].upper()


def _as_typed(patient_id: str) -> str:
    return f"'{patient_id}" if patient_id.startswith("'") else str(cell(patient_id))


def _table(path: Path) -> tuple[SheetRow, dict[str, int], list[SheetRow]] | None:
    """The row of headings, the place of each of ours, and the rows below. None if there is no key yet."""
    rows = read_sheet(path) if path.exists() else []
    for number, row in enumerate(rows):
        keys = list(map(heading_key, row.cells))
        places = {heading: keys.index(heading_key(heading)) for heading in _HEADINGS if heading_key(heading) in keys}
        if _PSEUDONYM in places and _ID in places:
            return row, places, [each for each in rows[number + 1 :] if each.cells != row.cells]
    if rows:
        raise ConfigError(f"{path} lacks the columns patient_id and pseudonym; give the key file, or a new name.")
    return None


def _values(row: SheetRow, places: Mapping[str, int]) -> dict[str, str]:
    return {heading: "".join(row.cells[at : at + 1]) for heading, at in places.items()}


def _read(path: Path) -> dict[str, Alias]:
    _, places, rows = _table(path) or (None, {}, [])
    aliases: dict[str, Alias] = {}
    owners: dict[str, str] = {}
    for row in rows:
        values, where = _values(row, places), f"Line {row.line} of {path}"
        sealed = values.get(_SECRET, "").upper()
        secret = sealed[:_SECRET_LETTERS] or _letters(_SECRET_LETTERS)
        alias = Alias(values[_PSEUDONYM], checked_id(values[_ID], row.line, path), secret)
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", alias.label) or not alias.is_pseudonym:
            raise ConfigError(
                f"{where} has the pseudonym {brief(alias.label)}; give one of letters and digits, not the ID."
            )
        if sealed not in ("", _sealed(alias)):
            raise ConfigError(
                f"{where} no longer has the ID and pseudonym that were saved, as when a spreadsheet drops leading "
                "zeros; put them back as they were."
            )
        is_new_label = owners.setdefault(alias.label.casefold(), alias.patient_id) == alias.patient_id
        if aliases.setdefault(alias.patient_id, alias).label != alias.label or not is_new_label:
            raise ConfigError(f"{where} repeats an ID or a pseudonym; give each patient one line.")
    return aliases


def _extend(path: Path, wanted: dict[str, dict[str, str]]) -> None:
    table, delimiter = _table(path), ","
    headings, places, rows = table or (SheetRow(0, []), {}, [])
    lines: dict[int, list[str]] = {0: []}
    if table:
        delimiter = delimiter_of(text := read_text(path))
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        lines = {reader.line_num: cells for cells in reader}  # noqa: B035
    before = [list(cells) for cells in lines.values()]
    width = max(map(len, lines.values()))
    added = {heading: width + at for at, heading in enumerate(each for each in _HEADINGS if each not in places)}

    def fill(cells: list[str], values: Mapping[str, str]) -> list[str]:
        for heading, at in (places | added).items():
            if values.get(heading):
                cells += [""] * (at + 1 - len(cells))
                cells[at] = cells[at] if cells[at].strip() else values[heading]
        return cells

    fill(lines[headings.line], {heading: heading for heading in added})
    for row in rows:
        fill(lines[row.line], wanted.pop(_values(row, places)[_PSEUDONYM], {}))
    after = [*lines.values(), *(fill([""] * (width + len(added)), values) for values in wanted.values())]
    if after != before:
        csv.writer(content := io.StringIO(), delimiter=delimiter).writerows(after)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        durable.write(path.resolve(), content.getvalue().encode("utf-8-sig"))
