"""Which jobs someone is looking for."""

import re
from dataclasses import dataclass
from datetime import date, datetime, time

from anyascii import anyascii
from sqlalchemy import ColumnElement, func
from sqlalchemy.orm import InstrumentedAttribute

from contournode.storage.states import JobState
from contournode.storage.tables import Job

_MAX_WORDS = 16
_NOT_TYPED = re.compile(r"[^a-z0-9 ]")
_BETWEEN_WORDS = re.compile(r"[,^]|(?<=\D)-(?=\D)")  # the hyphen of a double name, but not that of an ID
_UMLAUTS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa"})


def folded(text: str | None) -> str:
    """As on an English keyboard, without case or punctuation. Each connection to the job log has it as a function."""
    return _NOT_TYPED.sub("", anyascii(text or "").lower())


def spellings(name: str | None) -> str:
    """A name folded in each way that people type it, as in "muller mueller". It is an SQL function too."""
    name = (name or "").lower().replace("^", " ").replace("=", " ")
    return folded(name) if name.isascii() else f"{folded(name)} {folded(name.translate(_UMLAUTS))}"


@dataclass(frozen=True)
class Search:
    state: JobState | None = None
    patient: str = ""  # words, each of which is somewhere in the patient's ID or name
    since: date | None = None  # the first and the last day of arrival, in local time
    until: date | None = None

    @property
    def conditions(self) -> list[ColumnElement[bool]]:
        patient = Job.patient_id + " " + func.coalesce(Job.patient_name, "")
        conditions = between(Job.created_at, self.since, self.until)
        for word in _BETWEEN_WORDS.sub(" ", self.patient).split()[:_MAX_WORDS]:
            # A word with no letter or digit folds to nothing, which every name holds.
            place = func.instr(func.spellings(patient), folded(word)) if folded(word) else func.instr(patient, word)
            conditions.append(place > 0)
        if self.state:
            conditions.append(Job.state == self.state)
        return conditions


def between(column: InstrumentedAttribute[float], since: date | None, until: date | None) -> list[ColumnElement[bool]]:
    """That a time is on or between two days."""
    conditions = [column >= _seconds(since, time.min)] if since else []
    return conditions + ([column <= _seconds(until, time.max)] if until else [])


def _seconds(day: date, at: time) -> float:
    """Near the ends of the calendar, local time cannot be worked out."""
    return datetime.combine(min(max(day, date(1970, 1, 2)), date(9000, 1, 1)), at).timestamp()
