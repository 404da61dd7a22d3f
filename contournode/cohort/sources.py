"""What an export and a PACS have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from contournode.cohort.choosing import CourseChoice
from contournode.cohort.identifiers import Alias
from contournode.cohort.journal import Journal
from contournode.cohort.kept import KeptPatient
from contournode.cohort.pseudonyms import Aliases
from contournode.cohort.workers import Workers


@dataclass(frozen=True)
class WantedPatient:
    alias: Alias
    fingerprint: str = ""  # of the files from which `earlier` was made
    earlier: KeptPatient | None = None
    add_plans: bool = False


@dataclass(frozen=True)
class PatientFiles:
    """An export gives all of a patient's files. A PACS gives its choice, or None if the earlier result must stand."""

    fingerprint: str
    exported: Sequence[Path] = field(default=(), repr=False)
    choice: CourseChoice | None = field(default=None, repr=False)
    fetched_to: Path | None = None  # without names already, and to be deleted afterwards


class PatientSource(Protocol):
    @property
    def strays(self) -> Sequence[Path]:
        """Damaged files that are no one's for sure."""

    def list_patient_ids(
        self, journal: Journal, workers: Workers, aliases: Aliases, say: Callable[[str], None]
    ) -> list[str]:
        """The Patient IDs that it is known to hold. Raises SourceLostError if it holds nothing at all."""

    def fetch(self, wanted: WantedPatient) -> PatientFiles | None:
        """None if nothing has changed.

        Raises UnavailableError or RecordError for this patient, and SourceLostError when no other would fare better.
        """
