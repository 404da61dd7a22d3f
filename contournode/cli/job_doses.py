"""Doses under `contournode jobs`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from contournode import own_files
from contournode.cli.listing import read_list
from contournode.cli.options import ConfigOption, JsonOption
from contournode.cli.printing import plain, print_json, print_table, short_time
from contournode.config import load_config
from contournode.errors import ContournodeError

if TYPE_CHECKING:
    from contournode.storage.tables import MeasuredDose

ReportOption = Annotated[
    Path | None, typer.Option("--dose-files", metavar="FOLDER", help="Also save dose.csv and dvh.svg there.")
]


def doses(config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """List the doses that the node holds, and the jobs that they fit."""
    from contournode.storage.doses import list_doses

    found = read_list(load_config(config), list_doses)
    if as_json:
        print_json(found)
        return
    unmatched = "none with this Patient ID and frame of reference"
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
    if dose["problem"]:
        print(f"\nThe dose was not measured. {plain(dose['problem'])}")
        return
    text = dose["text"]
    print(f"\n{plain(text['description'])} {dose['basis']}")
    print_table(text["headings"], text["rows"])
    for note in text["notes"]:
        print(plain(note))
    print()
    print_table(*dose["histogram"])


def save_dose_files(folder: Path, measured: "MeasuredDose | None") -> None:
    if measured is None or measured.problem:
        raise ContournodeError("The job has no dose table; send its RTDOSE to the node.")
    own_files.write_all(folder, {"dose.csv": measured.csv, "dvh.svg": measured.svg.encode()})
