"""The chart report, as a page and a PDF, with its plot and spreadsheets."""

import base64
import hashlib
from datetime import datetime
from math import ceil
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from contournode import own_files
from contournode.dose.pdf import typeset
from contournode.dose.table import DoseTable
from contournode.dose.wording import Json, as_report, dvh_records, round_step
from contournode.folders import AnyPath
from contournode.spreadsheets import csv_bytes, plain

PAGE, PDF, TABLE, CHECKS, DVHS, PLOT = "report.html", "report.pdf", "dose.csv", "protocol.csv", "dvh.csv", "dvh.svg"
PLOT_SCRIPT = Path(__file__).with_name("templates") / "dvh-plot.js"

_TEMPLATES = Environment(
    loader=PackageLoader("contournode.dose"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_LEGEND_COLUMNS = 5


def dvh_svg(table: DoseTable) -> str:
    """The cumulative DVHs of all its structures, as an SVG picture."""
    return plot_svg(as_report(table)["curves"], every=True)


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
    """One file that needs no network. `report` is from `wording.as_report`."""
    script = PLOT_SCRIPT.read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _TEMPLATES.get_template(PAGE).render(
        report=with_heading(report, patient), plot=plot_svg(report["curves"]), script=script, script_digest=digest
    )


def report_pdf(report: Json, patient: str | None = None) -> bytes:
    return typeset(with_heading(report, patient), plot_svg(report["curves"], has_legend=False))


def report_files(*, has_protocol: bool) -> list[str]:
    return [PAGE, PDF, TABLE, DVHS, PLOT, *[CHECKS] * has_protocol]


def write_dose_report(table: DoseTable, folder: AnyPath, *, name_patient: bool = False) -> None:
    """Write report.html and report.pdf, dvh.svg, dose.csv and dvh.csv, and protocol.csv for a protocol.

    Args:
        table: From `dose_table`.
        folder: It is made if need be. Only an earlier report's unchanged files are replaced.
        name_patient: Put the patient's name and ID on the page and the PDF. Otherwise no file has them.
    """
    report = as_report(table)
    patient = patient_line(table.facts.patient_name, table.facts.patient_id) if name_patient else None
    files = {
        PAGE: report_html(report, patient).encode(),
        PDF: report_pdf(report, patient),
        TABLE: table.as_csv(),
        DVHS: csv_bytes(dvh_records(table)),
        PLOT: plot_svg(report["curves"], every=True).encode(),
    }
    own_files.write_all(Path(folder), files | ({CHECKS: table.checks_as_csv()} if table.protocol else {}))
    if not table.protocol:
        own_files.remove(Path(folder, CHECKS))  # an earlier plan's verdicts
