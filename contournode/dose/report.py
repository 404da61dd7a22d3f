"""A table's report, as a folder of files."""

from pathlib import Path

from contournode import own_files
from contournode.dose.chart import patient_line, plot_svg, report_html, report_pdf
from contournode.dose.table import DoseTable
from contournode.dose.wording import as_report, dvh_records
from contournode.folders import AnyPath
from contournode.spreadsheets import csv_bytes

PAGE, PDF, TABLE, CHECKS, DVHS, PLOT = "report.html", "report.pdf", "dose.csv", "protocol.csv", "dvh.csv", "dvh.svg"


def dvh_svg(table: DoseTable) -> str:
    """The cumulative DVHs of all its structures, as an SVG picture."""
    return plot_svg(as_report(table)["curves"], every=True)


def _is_one_file(path: Path) -> bool:
    return path.suffix.lower() in (".pdf", ".html") and not path.is_dir()


def report_files(path: Path, *, has_protocol: bool) -> list[Path]:
    names = PAGE, PDF, TABLE, DVHS, PLOT, *[CHECKS] * has_protocol
    return [path] if _is_one_file(path) else [path / name for name in names]


def write_dose_report(table: DoseTable, folder: AnyPath, *, name_patient: bool = False) -> None:
    """Write report.html and report.pdf, dvh.svg, dose.csv and dvh.csv, and protocol.csv for a protocol.

    Args:
        table: From `dose_table`.
        folder: It is made if need be. Only an earlier report's unchanged files are replaced. A name that ends
            in .pdf or .html is that one file instead.
        name_patient: Put the patient's name and ID on the page and the PDF. Otherwise no file has them.
    """
    report = as_report(table)
    patient = patient_line(table.facts.patient_name, table.facts.patient_id) if name_patient else None
    if _is_one_file(path := Path(folder)):
        content = (
            report_pdf(report, patient) if path.suffix.lower() == ".pdf" else report_html(report, patient).encode()
        )
        own_files.write_all(path.parent, {path.name: content})
        return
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
