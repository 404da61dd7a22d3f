"""What a study has done so far. A patient is recorded whole or not at all, so a kill loses or doubles none."""

import fcntl
import json
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from contournode import durable
from contournode.cohort.flags import PatientFlag
from contournode.cohort.kept import KeptPatient, KeptTreatment
from contournode.cohort.layout import CohortFolder
from contournode.errors import ConfigError, ContournodeError

FORMAT = 2
TO_BE_CHECKED = "?"  # a fingerprint that no source gives

SCHEMA = f"""
CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE patients (
    id TEXT PRIMARY KEY, fingerprint TEXT NOT NULL, problem TEXT NOT NULL, kept TEXT,
    measured_for TEXT NOT NULL DEFAULT '', measurement TEXT
);
CREATE TABLE IF NOT EXISTS results (patient_id TEXT NOT NULL, structure TEXT NOT NULL, record TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS results_by_patient ON results (patient_id);
CREATE INDEX IF NOT EXISTS results_by_structure ON results (structure);
-- A file is known by a hash, since its path may name the patient.
CREATE TABLE IF NOT EXISTS owners (file_key BLOB PRIMARY KEY, patient_id TEXT) WITHOUT ROWID;
-- The patients of the latest run, in order.
CREATE TABLE listed (id TEXT UNIQUE NOT NULL, own TEXT NOT NULL, fractions INTEGER, is_current INTEGER NOT NULL);
PRAGMA user_version = {FORMAT};
"""
_STOPPED = "The run stopped before this patient; run it again to go on."


@dataclass(frozen=True)
class PatientMeasurement:
    rows: dict[str, dict[str, Any]]  # by the name under which a structure is compared between patients
    flags: list[PatientFlag] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # for patients.csv, by column
    checks: list[dict[str, Any]] = field(default_factory=list)
    risks: list[dict[str, Any]] = field(default_factory=list)
    dvh_for: str = ""


@dataclass(frozen=True)
class PatientOutcome:
    """With neither a problem nor a measurement, the earlier rows are still right."""

    fingerprint: str
    kept: KeptPatient | None
    problem: str = ""
    measured_for: str = ""
    measurement: PatientMeasurement | None = None
    absence: str = ""  # why the source could not confirm what is kept


@dataclass(frozen=True)
class JournalEntry:
    fingerprint: str = ""
    kept: KeptPatient | None = None
    problem: str = ""
    measured_for: str = ""
    dvh_for: str = ""

    @property
    def stands(self) -> bool:
        """Whether what is kept is the patient's treatment, as far as any source has said."""
        return bool(self.fingerprint and self.kept)

    def withdrawn(self, problem: str) -> PatientOutcome:
        """The source has no one answer now. The contours stay, so that mending it takes no second contouring."""
        return PatientOutcome("", self.kept and replace(self.kept, treatment=KeptTreatment("", "", {}, {})), problem)


@dataclass(frozen=True)
class ListedPatient:
    label: str
    own: Mapping[str, str] = field(default_factory=dict)  # the user's columns
    fractions: int | None = None


@dataclass(frozen=True)
class PatientReport:
    """A problem, or else a measurement without its rows."""

    patient: ListedPatient
    kept: KeptPatient | None
    problem: str
    measurement: PatientMeasurement | None


_KEPT: TypeAdapter[KeptPatient | None] = TypeAdapter(KeptPatient | None)
_MEASUREMENT = TypeAdapter(PatientMeasurement)


@contextmanager
def open_journal(folder: CohortFolder, upgrade: Callable[["Journal"], None]) -> Iterator["Journal"]:
    """`upgrade` is given a journal of the first format."""
    for each in (folder.root, folder.state):
        durable.make_folder(each)
    with durable.create_private(folder.state / "lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ContournodeError(f"Another run is writing to {folder.root}; wait for it, or stop it.") from None
        os.close(os.open(folder.journal, os.O_CREAT | os.O_RDWR, 0o600))
        try:
            with closing(sqlite3.connect(folder.journal)) as database:
                journal = Journal(database, folder)
                if (version := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                    raise ConfigError(f"A later contournode made {folder.root}; upgrade this one.")
                if not version and database.execute("SELECT 1 FROM sqlite_master WHERE name = 'patients'").fetchone():
                    upgrade(journal)
                elif not version:
                    database.executescript(f"BEGIN; {SCHEMA} COMMIT;")
                yield journal
        except sqlite3.DatabaseError as error:
            raise ContournodeError(
                f"{folder.journal} cannot be used ({error}); check the disk, or choose a new folder."
            ) from None


class Journal:
    """A patient goes by their label: the Patient ID, or the pseudonym."""

    def __init__(self, database: sqlite3.Connection, folder: CohortFolder) -> None:
        self.database, self.folder = database, folder

    def setting(self, name: str) -> Any:
        row = self.database.execute("SELECT value FROM settings WHERE name = ?", [name]).fetchone()
        return json.loads(row[0]) if row else None

    def remember(self, settings: Mapping[str, object]) -> None:
        with self.database:
            values = [(name, json.dumps(value)) for name, value in settings.items()]
            self.database.executemany("REPLACE INTO settings VALUES (?, ?)", values)

    def differences(self, settings: Mapping[str, object]) -> list[str]:
        """Among those that it has."""
        stored = dict(self.database.execute("SELECT name, value FROM settings"))
        return [name for name, value in settings.items() if stored.get(name, json.dumps(value)) != json.dumps(value)]

    def is_empty(self) -> bool:
        query = "SELECT 1 FROM listed UNION ALL SELECT 1 FROM owners WHERE patient_id NOT NULL"
        return self.database.execute(query).fetchone() is None

    def kept_labels(self) -> list[str]:
        return [label for (label,) in self.database.execute("SELECT id FROM patients WHERE kept != 'null'")]

    def doubt_all(self) -> None:
        """So that the next run asks the source for every patient's plans again."""
        with self.database:
            self.database.execute("UPDATE patients SET fingerprint = ? WHERE fingerprint != ''", [TO_BE_CHECKED])

    def entry(self, label: str) -> JournalEntry:
        query = """SELECT fingerprint, kept, problem, measured_for, json_extract(measurement, '$.dvh_for')
                   FROM patients WHERE id = ?"""
        if (row := self.database.execute(query, [label]).fetchone()) is None:
            return JournalEntry()
        return JournalEntry(row[0], _KEPT.validate_json(row[1]), row[2], row[3], row[4] or "")

    def listed(self) -> list[ListedPatient]:
        rows = self.database.execute("SELECT id, own, fractions FROM listed ORDER BY rowid")
        return [ListedPatient(label, json.loads(own), fractions) for label, own, fractions in rows]

    def list_patients(self, patients: Iterable[tuple[ListedPatient, bool]]) -> None:
        """Each with whether their rows are what this run asks for. The rows of all others stay, unseen."""
        rows = [(each.label, json.dumps(each.own), each.fractions, is_current) for each, is_current in patients]
        with self.database:
            self.database.execute("DELETE FROM listed")
            self.database.executemany("INSERT INTO listed VALUES (?, ?, ?, ?)", rows)

    def record(self, label: str, outcome: PatientOutcome) -> None:
        with self.database:
            self.write(label, outcome)

    def write(self, label: str, outcome: PatientOutcome) -> None:
        """In the caller's transaction."""
        execute = self.database.execute
        execute(
            """INSERT INTO patients (id, fingerprint, problem, kept) VALUES (?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
               SET fingerprint = excluded.fingerprint, problem = excluded.problem, kept = excluded.kept""",
            [label, outcome.fingerprint, outcome.problem, _KEPT.dump_json(outcome.kept).decode()],
        )
        execute("UPDATE listed SET is_current = ? WHERE id = ?", [not outcome.problem, label])
        if not outcome.fingerprint:
            execute("UPDATE patients SET measured_for = '' WHERE id = ?", [label])
        if measurement := outcome.measurement:
            stored = _MEASUREMENT.dump_json(replace(measurement, rows={})).decode()
            query = "UPDATE patients SET measured_for = ?, measurement = ? WHERE id = ?"
            execute(query, [outcome.measured_for, stored, label])
            execute("DELETE FROM results WHERE patient_id = ?", [label])
            rows = [(label, name, json.dumps(row | {"patient_id": label})) for name, row in measurement.rows.items()]
            self.database.executemany("INSERT INTO results VALUES (?, ?, ?)", rows)

    def reports(self) -> Iterator[PatientReport]:
        """With those who have not had their turn, so that a stopped run's files account for everyone."""
        query = """SELECT id, own, fractions, is_current, kept, problem, measurement
                   FROM listed LEFT JOIN patients USING (id) ORDER BY listed.rowid"""
        for label, own, fractions, is_current, kept, problem, measurement in self.database.execute(query):
            yield PatientReport(
                ListedPatient(label, json.loads(own), fractions),
                _KEPT.validate_json(kept or "null"),
                "" if is_current else problem or _STOPPED,
                _MEASUREMENT.validate_json(measurement) if is_current else None,
            )

    def rows_of_patient(self, label: str) -> dict[str, dict[str, Any]]:
        query = "SELECT structure, record FROM results WHERE patient_id = ? ORDER BY rowid"
        return {structure: json.loads(record) for structure, record in self.database.execute(query, [label])}

    def rows(self) -> Iterator[dict[str, Any]]:
        for (label,) in self.database.execute("SELECT id FROM listed WHERE is_current ORDER BY rowid"):
            yield from self.rows_of_patient(label).values()

    def structures(self) -> list[str]:
        """In an order that does not hang on which patient was finished first."""
        query = """SELECT structure FROM listed JOIN results ON patient_id = id WHERE is_current
                   GROUP BY structure ORDER BY min(listed.rowid * 1e12 + results.rowid)"""
        return [structure for (structure,) in self.database.execute(query)]

    def rows_of_structure(self, structure: str) -> Iterator[dict[str, Any]]:
        query = "SELECT record FROM listed JOIN results ON patient_id = id WHERE is_current AND structure = ?"
        return (json.loads(record) for (record,) in self.database.execute(query, [structure]))
