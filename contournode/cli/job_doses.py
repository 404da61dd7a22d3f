"""Doses under `contournode jobs`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from contournode import own_files
from contournode.cli.dose import print_checks, print_text
from contournode.cli.listing import read_list
from contournode.cli.options import ConfigOption, JsonOption
from contournode.cli.printing import plain, print_json, print_table, short_time
from contournode.config import load_config
from contournode.errors import ContournodeError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from contournode.storage.tables import Job

ReportOption = Annotated[
    Path | None,
    typer.Option(
        "--dose-files",
        metavar="FOLDER",
        help="Also save the dose table, its plot and the named report there.",
    ),
]


def doses(config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """List the doses that the node holds, and the jobs that they fit."""
    from contournode.storage.doses import list_doses

    found = read_list(load_config(config), list_doses)
    if as_json:
        print_json(found)
        return
    unmatched = "none; `jobs show` says why, if the patient has a job"
    print_table(
        ("RECEIVED", "FROM", "PATIENT", "JOBS"),
        (
            (
                short_time(each["received_at"]),
                each["source"],
                each["patient_id"],
                ", ".join(map(str, each["jobs"])) or unmatched,
            )
            for each in found
        ),
    )


def print_dose(dose: dict[str, Any] | None) -> None:
    if dose is None:
        return
    if dose["problem"] and not dose["plan"]:
        print(f"\nThe dose was not measured. {plain(dose['problem'])}")
    for plan in dose["plans"]:
        print(f"\n{plain(plan['text']['description'])} {plain(plan['basis'])}")
        print_text(plan["text"])
        print_checks(plan.get("check_text"))
        print()
        print_table(*plan["histogram"])
    for unused in dose["not_used"]:
        print(f"\nA dose came for {plain(unused['plan'])}, and is not used. {plain(unused['problem'])}")


def save_dose_files(folder: Path, session: "Session", job: "Job") -> None:
    """Those of the first table, which is the course's."""
    from contournode.dose.chart import patient_line, report_html, report_pdf
    from contournode.storage.doses import chart_report, measured_dose

    if (measured := measured_dose(session, job)) is None or measured.problem:
        raise ContournodeError("The job has no dose table; send its RTDOSE to the node.")
    files = {"dose.csv": measured.csv, "dvh.svg": measured.svg.encode()}
    if report := chart_report(session, job, measured):
        patient = patient_line(job.patient_name or "", job.patient_id)
        files |= {"report.html": report_html(report, patient).encode(), "report.pdf": report_pdf(report, patient)}
    own_files.write_all(folder, files)
