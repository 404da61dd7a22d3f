"""A study folder of version 0.2.0, in today's format. Its contours stay, and its doses are kept at the next run."""

import json
from typing import Any

from contournode import durable, own_files
from contournode.cohort.flags import CohortFlag, PatientFlag
from contournode.cohort.journal import SCHEMA, TO_BE_CHECKED, Journal, PatientMeasurement, PatientOutcome
from contournode.cohort.kept import KeptContours, KeptCt, KeptPatient, KeptTreatment
from contournode.cohort.layout import PROBLEMS, RESULTS, REVIEW, RTSTRUCT, SUMMARY, CohortFolder
from contournode.cohort.measuring import AUTOMATIC, measured_for
from contournode.dose.request import DoseRequest

_SAVED_TABLES = "from-0.2.0"
_CONTOURS = "contours-0.2.0.dcm"


def upgrade(journal: Journal) -> None:
    """Files are only copied, and the journal changes in one transaction, so a kill at any point loses nothing."""
    database, models = journal.database, journal.setting("models")
    _save_tables(journal.folder)
    alpha_beta_gy, fractions = journal.setting("EQD2") or (None, None)
    asked = DoseRequest(tuple(journal.setting("metrics") or ["Mean[Gy]"]), None, None, alpha_beta_gy, fractions)
    template = journal.setting("template")
    patients = database.execute("SELECT id, problem, flags FROM patients ORDER BY rowid").fetchall()
    with database:
        database.executescript(f"BEGIN; DROP TABLE patients; {SCHEMA}")
        database.execute("DELETE FROM settings WHERE name != 'contouring settings'")
        settings = {"template": template and template["called"], "pseudonyms": False}
        database.executemany("INSERT INTO settings VALUES (?, ?)", [(k, json.dumps(v)) for k, v in settings.items()])
        for label, problem, sentences in patients:
            outcome = PatientOutcome("", None, problem)
            if not problem and (rows := journal.rows_of_patient(label)):
                kept = _kept(journal.folder, label, rows, json.loads(sentences), models)
                first = next(iter(rows.values()))
                facts = {"contours": AUTOMATIC} | ({"dose": first["dose"]} if first["dose_uid"] else {})
                rows = {name: row | {"contours": AUTOMATIC} for name, row in rows.items()}
                measurement = PatientMeasurement(rows, kept.contours.flags, facts)
                outcome = PatientOutcome(TO_BE_CHECKED, kept, "", measured_for(asked, kept), measurement)
            database.execute("INSERT INTO listed VALUES (?, '{}', NULL, 0)", [label])
            journal.write(label, outcome)


def _save_tables(folder: CohortFolder) -> None:
    """Nothing says whether the user has written in them, so each is replaced only once there is a copy."""
    for path in (folder.root / name for name in (RESULTS, PROBLEMS, REVIEW, SUMMARY)):
        if path.is_file() and not own_files.is_ours(path, marks=folder.marks):
            content, saved = path.read_bytes(), folder.root / _SAVED_TABLES
            durable.make_folder(saved)
            own_files.write(saved / path.name, content)
            path.unlink()
            own_files.write(path, content, marks=folder.marks)


def _kept(
    folder: CohortFolder, label: str, rows: dict[str, dict[str, Any]], sentences: list[str], models: str
) -> KeptPatient:
    first, hidden = next(iter(rows.values())), folder.kept(label)
    if (rtstruct := folder.root / first["folder"] / RTSTRUCT).is_file():
        for each in (hidden.parent, hidden):
            durable.make_folder(each)
        durable.copy(rtstruct, hidden / _CONTOURS)
    code = CohortFlag.EARLIER_FLAG.raised().code
    contours = KeptContours(
        _CONTOURS,
        first["model_version"],
        models,
        {name: row["volume_ml"] for name, row in rows.items()},
        [name for name, row in rows.items() if row["cut_off"] == "yes"],
        [PatientFlag(code, sentence, is_of_contours=True) for sentence in sentences],
    )
    doses = first["dose_uid"].split()
    treatment = KeptTreatment("", first["paired_by"], dict.fromkeys(doses, "dose"), dict.fromkeys(doses, ""))
    return KeptPatient(first["folder"], KeptCt(first["ct_series_uid"]), contours, treatment)
