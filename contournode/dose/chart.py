"""The chart report, as a page and a PDF. It is made from the plain values of `wording.as_report`."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import product
from math import ceil, dist, floor, log10
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from contournode.dose.pdf import typeset
from contournode.spreadsheets import plain

Json = dict[str, Any]

PLOT_SCRIPT = Path(__file__).with_name("templates") / "dvh-plot.js"

_TEMPLATES = Environment(
    loader=PackageLoader("contournode.dose"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_LEGEND_COLUMNS = 5
_SPARE_COLORS = np.array(list(product(range(0, 201, 40), repeat=3)))
_PAPER = [255, 255, 255]
_ALIKE = 20  # colours that are nearer than this in RGB look the same in a thin line


def round_step(span: float, steps: int) -> float:
    """The least of 1, 2 and 5 times a power of ten that covers the span in so many steps."""
    power = 10.0 ** floor(log10(max(span, 1e-6) / steps))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * steps >= span)


def curve_colors(structure_colors: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """Of those that look alike the first keeps its colour, and each other gets the one least like any in use."""
    colors: dict[str, list[int]] = {}
    for name, color in structure_colors.items():
        darker = [round(0.8 * value) for value in color]  # it was chosen for a CT's black, and may be white
        if all(dist(darker, other) >= _ALIKE for other in colors.values()):
            colors[name] = darker
    for name in structure_colors:
        if name not in colors:
            distances = np.linalg.norm(_SPARE_COLORS[:, None] - np.array([*colors.values(), _PAPER]), axis=2)
            colors[name] = _SPARE_COLORS[distances.min(axis=1).argmax()].tolist()
    return {name: "#{:02x}{:02x}{:02x}".format(*color) for name, color in colors.items()}


def plot_svg(curves: Json, *, every: bool = False, has_legend: bool = True) -> str:
    tick_gy = round_step(curves["most_gy"], 10)
    ticks = [tick_gy * number for number in range(ceil(curves["most_gy"] / tick_gy) + 1)]
    across = 880 * curves["step_gy"] / ticks[-1]
    lines = [
        line | {"points": " ".join(f"{across * at:.1f},{400 - 4 * y:.1f}" for at, y in enumerate(line["percent"]))}
        for line in curves["lines"]
        if every or line["is_shown"]
    ]
    return _TEMPLATES.get_template("dvh.svg").render(
        lines=lines, ticks=ticks, columns=_LEGEND_COLUMNS, title=curves["title"], has_legend=has_legend
    )


def patient_line(name: str, patient_id: str) -> str:
    """From a DICOM Person Name, in each of its scripts."""
    written = (" ".join(group.replace("^", ", ", 1).replace("^", " ").split()).strip(", ") for group in name.split("="))
    return plain("; ".join(filter(None, (" / ".join(filter(None, written)), patient_id and f"ID {patient_id}"))))


def with_heading(report: Json, patient: str | None) -> Json:
    """The report's facts, after the patient and with today's date."""
    named = ["Patient", patient or "Not named in this copy"]
    return report | {"facts": [named, *report["facts"], ["Printed", f"{datetime.now():%Y-%m-%d %H:%M}"]]}


def report_html(report: Json, patient: str | None = None) -> str:
    """One file that needs no network."""
    script = PLOT_SCRIPT.read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _TEMPLATES.get_template("report.html").render(
        report=with_heading(report, patient), plot=plot_svg(report["curves"]), script=script, script_digest=digest
    )


def report_pdf(report: Json, patient: str | None = None) -> bytes:
    return typeset(_printable(with_heading(report, patient)), plot_svg(report["curves"], has_legend=False))


def _printable(value: Any) -> Any:
    """No font has the control characters that a name may hold."""
    if isinstance(value, dict):
        return {key: _printable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_printable, value))
    return plain(value) if isinstance(value, str) else value
