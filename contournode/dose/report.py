"""A dose table as people read it: as text cells, a plot and a page."""

from dataclasses import dataclass
from math import ceil, floor, log10
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from contournode import __version__, own_files
from contournode.dose.table import DoseTable, StructureDose
from contournode.folders import AnyPath
from contournode.geometry.grids import Floats
from contournode.spreadsheets import csv_bytes, plain

PAGE, TABLE, HISTOGRAMS, PLOT = "report.html", "dose.csv", "dvh.csv", "dvh.svg"

_TEMPLATES = Environment(
    loader=PackageLoader("contournode.dose"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_LEGEND_COLUMNS = 5


@dataclass(frozen=True)
class TableText:
    description: str
    headings: list[str]
    rows: list[list[str]]
    notes: list[str]


def as_text(table: DoseTable) -> TableText:
    has_widths = any(row.width_mm for row in table.rows)
    rows = [
        [
            row.structure.name,
            _figure(row.volume_ml, 2),
            *[_figure(row.width_mm, 1) if row.width_mm else ""] * has_widths,
            *(_cell(row, name) for name in table.metrics),
        ]
        for row in table.rows
    ]
    notes = [*table.cautions]
    if any(row.values_in_grid for row in table.rows):
        notes.append("A value with * is that of the part inside the dose grid, and not of the whole structure.")
    if shifts := [f"{row.structure.name} {row.shift_mm:g} mm" for row in table.rows if row.ranges]:
        notes.append(f"In brackets is the range when a structure is moved by its position error: {', '.join(shifts)}.")
    notes += [f"{row.structure.name}: {' '.join(row.notes)}" for row in table.rows if row.notes]
    if table.empty:
        notes.append(f"These enclose nothing, and are left out: {', '.join(table.empty)}.")
    headings = ["Structure", "Volume ml", *["Width mm"] * has_widths, *table.metrics]
    return TableText(f"{table.dose_description}.", headings, rows, notes)


def _figure(value: float | None, decimals: int = 2) -> str:
    return "unknown" if value is None else f"{value:z.{decimals}f}"


def _cell(row: StructureDose, metric: str) -> str:
    if (inside := row.values_in_grid.get(metric)) is not None:
        return f"{_figure(inside)}*"
    ends = row.ranges.get(metric)
    return _figure(row.values[metric]) + (f" ({ends[0]:z.1f}-{ends[1]:z.1f})" if ends else "")


def round_step(span: float, steps: int) -> float:
    """The least of 1, 2 and 5 times a power of ten that covers the span in so many steps."""
    power = 10.0 ** floor(log10(max(span, 1e-6) / steps))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * steps >= span)


def _curves(table: DoseTable, steps: int) -> tuple[Floats, dict[str, Floats]]:
    """Common doses, and the percentage of each whole structure that is known to get each of them."""
    measured = [(row, row.histogram) for row in table.rows if row.histogram]
    most_gy = max((histogram.gy[-1] for _, histogram in measured), default=1)
    step_gy = round_step(most_gy, steps)
    gy = step_gy * np.arange(floor(most_gy / step_gy) + 2, dtype=np.float64)
    return gy, {
        row.structure.name: 100 * np.array([histogram.ml_with(each) for each in gy]) / (row.volume_ml or np.nan)
        for row, histogram in measured
    }


def histogram_text(table: DoseTable) -> tuple[list[str], list[list[str]]]:
    """The histograms for a terminal: headings, and each structure's percentage at a dozen doses."""
    gy, curves = _curves(table, 16)
    rows = [
        [name + "*" * bool(table[name].values_in_grid), *(f"{share:.1f}" for share in percent[1:])]
        for name, percent in curves.items()
    ]
    return ["DVH, % with", *(f"{dose:g} Gy" for dose in gy[1:])], rows


def dvh_svg(table: DoseTable) -> str:
    """The cumulative histograms, as an SVG picture."""
    gy, curves = _curves(table, 400)
    tick_gy = round_step(gy[-1], 10)
    ticks = [tick_gy * number for number in range(ceil(gy[-1] / tick_gy) + 1)]
    lines = [
        {
            "name": plain(name),
            # Colours are chosen for a CT's black, so white is darkened.
            "color": "rgb({},{},{})".format(*(round(0.8 * value) for value in table[name].structure.color)),
            "is_partial": bool(table[name].values_in_grid),
            "points": " ".join(
                f"{x:.1f},{y:.1f}" for x, y in zip(880 * gy / ticks[-1], 400 - 4 * percent, strict=True)
            ),
        }
        for name, percent in curves.items()
    ]
    return _TEMPLATES.get_template("dvh.svg").render(
        lines=lines, ticks=ticks, columns=_LEGEND_COLUMNS, title=table.dose_description
    )


def write_dose_report(table: DoseTable, folder: AnyPath) -> None:
    """Write report.html, dvh.svg, the table as dose.csv and the histograms as dvh.csv. None names the patient."""
    folder = Path(folder)
    gy, curves = _curves(table, 1000)
    records = [
        {"Dose[Gy]": float(dose), **{f"{name} [%]": float(percent[at]) for name, percent in curves.items()}}
        for at, dose in enumerate(gy)
    ]
    plot = dvh_svg(table)
    page = _TEMPLATES.get_template(PAGE).render(text=as_text(table), plot=plot, version=__version__)
    files = {TABLE: table.as_csv(), HISTOGRAMS: csv_bytes(records), PLOT: plot.encode(), PAGE: page.encode()}
    own_files.write_all(folder, files)
