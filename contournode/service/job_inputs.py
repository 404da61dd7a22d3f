"""What goes into a job beside its own images: the other phases of its 4DCT, and the clinic's structure set."""

from dataclasses import dataclass
from pathlib import Path

from sqlalchemy.orm import Session

from contournode.config import Config
from contournode.config.rules import Handling
from contournode.service.clinic_sets import clinic_set_of
from contournode.service.four_d import gets_envelopes, phases_of
from contournode.storage import lifecycle
from contournode.storage.data_folder import DataFolder
from contournode.storage.reasons import Cause
from contournode.storage.spool import SeriesFolder, digest_of
from contournode.storage.states import JobState
from contournode.storage.tables import Job


@dataclass(frozen=True)
class PhaseSeries:
    phase: str
    files: tuple[Path, ...]  # none if it is known to be incomplete

    @property
    def digest(self) -> str:
        return digest_of(list(self.files))


@dataclass(frozen=True)
class JobInputs:
    clinic_set: Path | None
    phases: tuple[PhaseSeries, ...]
    digests: list[str]

    @classmethod
    def of(cls, session: Session, data: DataFolder, job: Job, handling: Handling) -> "JobInputs":
        phases = []
        for other in phases_of(session, job) if gets_envelopes(job, handling) else ():
            folder = SeriesFolder(data, other)
            is_whole = not other.interruption and not folder.what_is_missing()
            phases.append(PhaseSeries(other.phase or "", tuple(folder.images()) if is_whole else ()))
        digests = [phase.digest for phase in phases]
        if handling.with_clinic_set and (own := clinic_set_of(session, job)):
            return cls(data.returned / own.file_name, tuple(phases), [*digests, own.clinic_digest or ""])
        return cls(None, tuple(phases), digests)


def have_changed(session: Session, data: DataFolder, job: Job, handling: Handling) -> bool:
    """Whether there is one that the job's latest contouring lacked. One that has since been deleted is no news."""
    return not {*JobInputs.of(session, data, job, handling).digests} <= {*job.input_digests, digest_of([])}


def reconsider(session: Session, data: DataFolder, config: Config, job: Job, why: Cause) -> None:
    """Start a job over for an input that came late, unless a person has approved its result."""
    rule = next((rule for rule in config.rules if rule.name == job.rule), None)
    has_begun = job.state in (JobState.CONTOURING, JobState.SENDING, JobState.DONE) or (
        job.state == JobState.FAILED and job.starts > 0 and job.superseded_by is None
    )
    if rule and has_begun and job.images_kept and not job.has_approved_set and have_changed(session, data, job, rule):
        lifecycle.apply(job, lifecycle.Event.REOPENED, why)
