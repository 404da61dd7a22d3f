"""A protocol: the dose constraints that a plan must meet, as a CSV file that a physicist edits in a spreadsheet."""

import operator
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from contournode.config.protocols import SHIPPED_PROTOCOLS, shipped_protocol_file
from contournode.dose.metrics import METRIC_REMEDY, Metric, parse_metric
from contournode.errors import ConfigError
from contournode.folders import AnyPath
from contournode.spreadsheets import delimiter_of, heading_key, read_sheet
from contournode.text_files import brief, read_text

MAX_CONSTRAINTS = 500
_MAX_BYTES = 10**7
_LONGEST_NAME = 200
_HEADINGS = {  # in lower case and letters alone
    "structure": r"structures?(name|id)?|roi(name)?|organ",
    "metric": r"metrics?",
    "aim": r"aims?|goal",
    "limit": r"limits?",
    "fractions": r"((number|no|nr|num|n)(of)?|total)?(fractions?|fxs?|fr|fractionation)(n|number|count)?",
    "alpha_beta": r"(alphabeta|[a\N{GREEK SMALL LETTER ALPHA}][bß\N{GREEK SMALL LETTER BETA}])(ratio)?(gy)?",
    "source": r"sources?",
}
_SIGNS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}
_RESPELT = {"≤": "<=", "≦": "<=", "⩽": "<=", "=<": "<=", "≥": ">=", "≧": ">=", "⩾": ">=", "=>": ">="}
_UNITS = {"ml": "cc", "cm3": "cc"}
_DASHES = re.compile("[\u2010-\u2015\u2212]")
_BOUND = re.compile(r"(?P<sign>[<>]=?)(?P<number>\d{1,9}(?:[.,]\d{0,20})?|[.,]\d{1,20})(?P<unit>[a-z%][a-z23]*)?")


@dataclass(frozen=True)
class Bound:
    sign: str
    value: float

    @property
    def is_upper(self) -> bool:
        return self.sign.startswith("<")

    def holds_for(self, value: float) -> bool:
        return bool(_SIGNS[self.sign](value, self.value))

    def __str__(self) -> str:
        return f"{self.sign}{self.value:g}"


@dataclass(frozen=True)
class Constraint:
    """One row. It has an aim or a limit, or both in the same direction."""

    structure: str
    metric: Metric
    aim: Bound | None
    limit: Bound | None
    fractions: tuple[int, int] | None = None  # the fewest and the most for which it holds
    alpha_beta_gy: float | None = None
    source: str = ""

    @property
    def bounds(self) -> list[Bound]:
        """The stricter first."""
        return [bound for bound in (self.aim, self.limit) if bound]


@dataclass(frozen=True)
class DoseProtocol:
    """As `read_protocol` gives it.

    Attributes:
        name: That of a shipped protocol, or of the file.
        constraints: Its rows.
        is_shipped: Whether it came with contournode, so that its limits are second-hand.
    """

    name: str
    constraints: tuple[Constraint, ...]
    is_shipped: bool = False


def read_protocol(name_or_file: AnyPath) -> DoseProtocol:
    """Read a shipped protocol by its name, or a CSV file with the columns structure, metric, aim and limit.

    Raises:
        ConfigError: There is no such protocol, or one of its rows is wrong. The message names the line.
    """
    if isinstance(name_or_file, str) and name_or_file in SHIPPED_PROTOCOLS:
        return replace(read_protocol(shipped_protocol_file(name_or_file)), name=name_or_file, is_shipped=True)
    path = Path(name_or_file)
    if not path.exists() or path.is_dir():
        raise ConfigError(
            f"{brief(str(name_or_file))} is neither a file nor a shipped protocol; `contournode protocols` lists those."
        )
    rows, has_decimal_commas = _rows(path)
    if not 1 <= len(rows) <= MAX_CONSTRAINTS:
        raise ConfigError(f"{path} has {len(rows)} rows below its headings; give from 1 to {MAX_CONSTRAINTS}.")
    constraints = []
    for line, cells in rows.items():
        try:
            constraints.append(_constraint(cells, has_decimal_commas))
        except ValueError as error:
            raise ConfigError(f"Line {line} of {path} {error}.") from None
    return DoseProtocol(path.name, tuple(constraints))


def _rows(path: Path) -> tuple[dict[int, dict[str, str]], bool]:
    """Each line's cells by heading, and whether the file may be from where a comma marks decimals."""
    if path.stat().st_size > _MAX_BYTES:
        raise ConfigError(f"{path} is over {_MAX_BYTES:,} bytes; check that it is the right file.")
    sheet = iter(read_sheet(path, or_windows=True))  # a misread name finds no ROI
    headings = next((row for row in sheet if {"structure", "metric"} <= set(_columns(row.cells))), None)
    if headings is None:
        raise ConfigError(f"{path} has no row of headings; start it with the line structure,metric,aim,limit.")
    columns, rows = _columns(headings.cells), {}
    if "limit" not in columns or any(columns.count(name) > 1 for name in _HEADINGS):
        raise ConfigError(f"Line {headings.line} of {path} lacks the heading limit, or repeats a heading; correct it.")
    for row in sheet:
        # What is copied from a page comes with other dashes, spaces and digits.
        cells = [_DASHES.sub("-", unicodedata.normalize("NFKC", cell)) for cell in row.cells]
        if any(re.search(r"\n.*\[.*[<>≤≥]", cell) for cell in cells):
            raise ConfigError(f"A quotation mark in {path} takes in the rows up to line {row.line}; remove it.")
        if any(cell and (at >= len(columns) or not any(headings.cells[at:])) for at, cell in enumerate(cells)):
            raise ConfigError(
                f"Line {row.line} of {path} has more cells than there are headings; "
                "write decimals with a point, and give every column a heading."
            )
        if _columns(cells) != columns:
            rows[row.line] = dict.fromkeys(_HEADINGS, "") | dict(zip(columns, cells, strict=False))
    return rows, delimiter_of(read_text(path, or_windows=True)) != ","


def _columns(cells: list[str]) -> list[str]:
    keys = (heading_key(cell.replace("?/?", "a/b")) for cell in cells)  # Excel's plain CSV has no Greek
    return [next((name for name, form in _HEADINGS.items() if re.fullmatch(form, key)), "") for key in keys]


def _constraint(cells: Mapping[str, str], has_decimal_commas: bool) -> Constraint:
    """Raises ValueError, with words that follow "Line 3 of FILE"."""
    if not 0 < len(cells["structure"]) <= _LONGEST_NAME:
        raise ValueError(f"names no structure; give one in every row, in up to {_LONGEST_NAME} characters")
    if (metric := parse_metric(re.sub(r"(?<![1-9]),|,(?!\d{3})", ".", cells["metric"]))) is None:
        raise ValueError(f"has the metric {brief(cells['metric'])}, which is not known; {METRIC_REMEDY}")
    aim, limit = (_bound(cells[key], metric, has_decimal_commas) for key in ("aim", "limit"))
    if not (aim or limit):
        raise ValueError("has neither an aim nor a limit; give one, as in <=20")
    if (
        aim
        and limit
        and (aim.is_upper != limit.is_upper or not (limit.holds_for(aim.value) or aim.value == limit.value))
    ):
        raise ValueError(f"has the aim {aim}, which is not within its limit {limit}; make the aim the stricter")
    alpha_beta_gy = _alpha_beta_gy(cells["alpha_beta"])
    if alpha_beta_gy and metric.dose_unit != "eqd2gy":
        raise ValueError("has an alpha/beta for a physical dose; remove it, or write the dose as in Mean[EQD2Gy]")
    fractions = _fractions(cells["fractions"])
    return Constraint(cells["structure"], metric, aim, limit, fractions, alpha_beta_gy, cells["source"])


def _bound(text: str, metric: Metric, has_decimal_commas: bool) -> Bound | None:
    if text.casefold() in ("", "-", "n/a", "na"):
        return None
    spelling = re.sub(r"(?<!\d)\s|\s(?!\d)|(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", "", text).casefold()
    for typed, sign in _RESPELT.items():
        spelling = spelling.replace(typed, sign)
    if re.match(r"[?=][\d.]", spelling):
        raise ValueError(f"has {brief(text)}, as when a plain CSV loses a sign; type <= or >=, or save it as CSV UTF-8")
    if (match := _BOUND.fullmatch(spelling)) is None:
        raise ValueError(
            f"has {brief(text)}, which is no aim or limit; write a sign and a number, as in <=20 or >=1500"
        )
    if re.fullmatch(rf"[1-9]\d?\d?[,{'.' * has_decimal_commas}]\d{{3}}", match["number"]):
        raise ValueError(f"has {brief(text)}, which could be in thousands; write it as in 1500 or 1.5")
    if (unit := match["unit"]) and _UNITS.get(unit, unit) not in (metric.unit, metric.unit.removeprefix("eqd2")):
        raise ValueError(f"has {brief(text)}, whose unit is not that of {metric.name}; make the two agree")
    bound = Bound(match["sign"], float(match["number"].replace(",", ".")))
    if (metric.gives_volume and metric.unit == "%" and bound.value > 100) or (
        metric.unit in ("gy", "eqd2gy") and bound.value >= 400
    ):
        raise ValueError(f"has {brief(text)}, which is too much for {metric.name}; check its unit")
    return bound


def _fractions(text: str) -> tuple[int, int] | None:
    if not text:
        return None
    match = re.fullmatch(r"(\d{1,3})(?:[.,]0+)?(?: ?(?:-|to) ?(\d{1,3}))?", text)
    if match is None or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise ValueError(f"has the fractions {brief(text)}; write a number or a range, as in 5 or 30 to 35")
    return int(match[1]), int(match[2] or match[1])


def _alpha_beta_gy(text: str) -> float | None:
    if not text:
        return None
    if not re.fullmatch(r"\d{1,2}([.,]\d+)?", text) or not (gy := float(text.replace(",", "."))):
        raise ValueError(f"has the alpha/beta {brief(text)}; write a number of Gy above 0, as in 3")
    return gy
