"""A list of patients, as a spreadsheet saves it or a person types it. An ID is text, and never a number."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from contournode.cohort.identifiers import DATE_OR_UID
from contournode.errors import ConfigError
from contournode.spreadsheets import SheetRow, heading_key, read_sheet
from contournode.text_files import brief

# From the surest heading to the vaguest, as `heading_key` spells them.
_ID_HEADINGS = (
    r"pat(ient)?(id|identifier)s?",
    r"mrns?|medicalrecordnumber|(patient|hospital)(no|nr|number)",
    r"ids?",
    r"patients?",
)
_FRACTIONS_HEADING = r"(n|no|nr|num|number)?(of)?(fractions|fx)"
_NAME_HEADING = (
    r"(patients?|pat|pt|subject)?((first|last|family|given|middle|full|maiden|sur|fore|vor|nach)?names?|initials)+"
    r"|patient|nameof(the)?patient"
)
_BIRTH_HEADING = r"(patients?)?(dob|birth(date|day)|dateofbirth)"
_TOTAL = r"(grand )?totals?(\s*[:=].*|\s+\d+( patients)?)?"
_IDENTIFYING_HEADING = r".*(birth|address|postcode|phone|email|accession|instanceuid).*|dob|date.*|.*date|ssn|nhs.*"
_NOT_KNOWN = ("", "na", "nan", "unknown", "none")
_TITLE_ROWS = 20
_LONGEST_ID = 64


@dataclass(frozen=True)
class PatientList:
    """Attributes:
    rows: By Patient ID, in the file's order, the user's own values under their headings.
    fractions: For each patient who has a number in a column of fractions.
    total_line: That of a last row called Total, which is no patient.
    """

    rows: dict[str, dict[str, str]]
    fractions: dict[str, int] = field(default_factory=dict)
    total_line: int | None = None

    @property
    def columns(self) -> list[str]:
        return list(next(iter(self.rows.values()), ()))

    def withheld(self, *, has_pseudonyms: bool) -> list[str]:
        """The columns that no output may hold: names, birth dates and, with pseudonyms, any ID or date."""
        return [
            column
            for column in self.columns
            if re.fullmatch(f"{_NAME_HEADING}|{_BIRTH_HEADING}", heading_key(column))
            or (has_pseudonyms and self._identifies(column))
        ]

    def _identifies(self, column: str) -> bool:
        values = {patient_id: row[column] for patient_id, row in self.rows.items()}
        return (
            bool(re.fullmatch("|".join((*_ID_HEADINGS, _IDENTIFYING_HEADING)), heading_key(column)))
            or bool(re.search(r"(\b|_)(u?id|mrn|date)(\b|_)", column, re.IGNORECASE))
            or any(DATE_OR_UID.search(value) for value in values.values())
            or any(len(patient_id) > 3 and patient_id in value for patient_id, value in values.items())
            or any(len(word) > 3 and word in values for value in values.values() for word in re.split(r"[\s,;]", value))
            or all(patient_id == value for patient_id, value in values.items())
        )


def read_patient_list(path: Path) -> PatientList:
    """Raises ConfigError for a file in which an ID could be lost or mistaken."""
    rows = read_sheet(path)
    first, column = _find_ids(rows, path)
    headings = rows[first - 1].cells if first else []
    for row in rows[: max(first - 1, 0)]:
        words = [cell for cell in row.cells if cell]
        if len(words) == 1 and re.fullmatch(r"[\w-]*\d[\w-]*", words[0]) and not DATE_OR_UID.fullmatch(words[0]):
            raise ConfigError(f"Line {row.line} of {path} may be an ID, but is above the heading; move or remove it.")
    own = _own_columns(headings, column)
    counted = [at for at in own if re.fullmatch(_FRACTIONS_HEADING, heading_key(headings[at]))]
    if len(counted) > 1:
        raise ConfigError(f"{path} has two columns of fractions; leave one of them.")
    values: dict[str, dict[str, list[str]]] = {}
    fractions: dict[str, int] = {}
    total_line = _total_line(rows[first:], column, path)
    for row in rows[first:]:
        cells = [*row.cells, *[""] * max(len(headings), column + 1)]
        if cells[: len(headings)] == headings != [] or row.line == total_line:
            continue
        if extra := [cell for at, cell in enumerate(cells) if cell and at > column and at not in own]:
            raise ConfigError(
                f"Line {row.line} of {path} has {brief(extra[0])} under no heading; "
                "put each ID on a line of its own, and give each other column a heading."
            )
        patient_id = checked_id(cells[column], row.line, path)
        known = values.setdefault(patient_id, {heading: [] for at, heading in own.items() if at not in counted})
        for at, heading in own.items():
            if at not in counted:
                known[heading] += [cells[at]] if cells[at] and cells[at] not in known[heading] else []
            elif (number := _fractions(cells[at], row.line, path)) and fractions.setdefault(
                patient_id, number
            ) != number:
                raise ConfigError(f"Line {row.line} of {path} repeats a patient with other fractions; leave one line.")
    if not values:
        raise ConfigError(f"{path} lists no patient; put one Patient ID on each line.")
    joined = {key: {heading: "; ".join(each) for heading, each in known.items()} for key, known in values.items()}
    return PatientList(joined, fractions, total_line)


def _total_line(rows: Sequence[SheetRow], column: int, path: Path) -> int | None:
    """Only the last row can be a total. One with the count where an ID belongs could also be a patient."""
    labels = [at for row in rows[-1:] for at, cell in enumerate(row.cells) if re.fullmatch(_TOTAL, cell.lower())]
    if column in labels:
        return rows[-1].line
    if labels and rows[-1].cells[column : column + 1] == [str(len(rows) - 1)]:
        raise ConfigError(f"Line {rows[-1].line} of {path} looks like a total, and not like a patient; remove it.")
    return None


def risk_factors(own: Mapping[str, str]) -> tuple[str, ...]:
    """From a patient's own columns."""
    stated = " ".join(value for column, value in own.items() if heading_key(column) == "riskfactors").lower()
    return tuple(sorted({*re.split(r"[\s,;+]+", stated)} - {"", "na", "n/a", "nan", "unknown"}))


def checked_id(text: str, line: int, path: Path) -> str:
    if not text:
        raise ConfigError(f"Line {line} of {path} has no Patient ID; fill it in, or remove the line.")
    if re.fullmatch(r"\d([.,]\d+E\+?|E\+)\d+", text, re.IGNORECASE):
        raise ConfigError(
            f"Line {line} of {path} has {text}, an ID that a spreadsheet took for a number; "
            "format the column as text, and enter the IDs again."
        )
    if len(text) > _LONGEST_ID or not text.isprintable() or "\\" in text:
        raise ConfigError(f"Line {line} of {path} has {brief(text)}, which cannot be a Patient ID; correct it.")
    return text


def unique_heading(heading: str, taken: Collection[str]) -> str:
    """Statistics programs ignore case, or cannot tell two columns of one name apart."""
    keys = {each.casefold() for each in taken}
    choices = (heading, *(f"{heading}_{number}" for number in range(2, len(keys) + 3)))
    return next(choice for choice in choices if choice.casefold() not in keys)


def _own_columns(headings: Sequence[str], id_column: int) -> dict[int, str]:
    own: dict[int, str] = {}
    for at, heading in enumerate(headings):
        if heading and at != id_column:
            own[at] = unique_heading(" ".join(heading.split()), own.values())
    return own


def _fractions(text: str, line: int, path: Path) -> int | None:
    if (match := re.fullmatch(r"(\d{1,3})([.,]0{1,2})?", text)) and int(match[1]):
        return int(match[1])
    if heading_key(text) not in _NOT_KNOWN:
        raise ConfigError(f"Line {line} of {path} has {brief(text)} fractions; give a whole number, or leave it empty.")
    return None


def _find_ids(rows: Sequence[SheetRow], path: Path) -> tuple[int, int]:
    """The first row of IDs, and their column."""
    for heading in _ID_HEADINGS:
        for number, row in enumerate(rows[:_TITLE_ROWS]):
            columns = [at for at, cell in enumerate(row.cells) if re.fullmatch(heading, heading_key(cell))]
            if len(columns) > 1:
                raise ConfigError(f"Line {row.line} of {path} has two headings for Patient IDs; leave one of them.")
            if columns:
                return number + 1, columns[0]
    used = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    if len(used) > 1:
        raise ConfigError(f"{path} has several columns and none is called Patient ID; give that heading to the IDs.")
    return 0, min(used, default=0)
