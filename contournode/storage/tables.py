"""The job log's rows. Only `lifecycle` changes the state of a job or of a delivery.

One patient's series is one job. Each time it is contoured it gains a result, which has a delivery for each destination.
A structure set that comes back belongs to one result, and has an edit for each structure.
Times are seconds since the epoch.
"""

import hashlib
import json
import time
from enum import StrEnum
from typing import Any

from sqlalchemy import JSON, Dialect, Enum, ForeignKey, Index, String, TypeDecorator
from sqlalchemy.orm import DeclarativeBase, Mapped, WriteOnlyMapped, mapped_column, relationship

from contournode.anatomy.structures import STRUCTURES
from contournode.storage.reasons import COMMANDS, ActionWords, Reason
from contournode.storage.states import Change, DeliveryState, JobState, ReturnState


def _text_enum(kind: type[StrEnum], length: int = 16) -> Enum:
    return Enum(kind, native_enum=False, length=length, values_callable=lambda members: list(map(str, members)))


class _ReasonAsJson(TypeDecorator[Reason]):
    impl, cache_ok = String, True

    def process_bind_param(self, value: Reason | None, dialect: Dialect) -> str:
        reason = value or Reason()
        return json.dumps({"cause": reason.cause, **reason.facts})

    def process_result_value(self, value: str | None, dialect: Dialect) -> Reason:
        return Reason(**json.loads(value or "{}"))


class Base(DeclarativeBase):
    pass


class Job(Base):
    __tablename__ = "jobs"
    __table_args__ = (
        Index("jobs_by_state", "state", "images_kept", "changed_at"),
        Index("jobs_by_patient", "patient_id", "served_at"),
        {"sqlite_autoincrement": True},
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    state: Mapped[JobState] = mapped_column(_text_enum(JobState, 32))
    reason: Mapped[Reason] = mapped_column(_ReasonAsJson, default=Reason())
    created_at: Mapped[float] = mapped_column(default=time.time)
    changed_at: Mapped[float]

    series_uid: Mapped[str] = mapped_column(index=True)
    study_uid: Mapped[str] = mapped_column(index=True)
    patient_id: Mapped[str]
    patient_name: Mapped[str | None]  # None where it was not recorded
    series_description: Mapped[str]
    frame_of_reference_uid: Mapped[str] = mapped_column(default="")
    phase: Mapped[str | None]  # of a 4DCT: "average", or as in "50%"
    is_projection: Mapped[bool] = mapped_column(default=False)
    source_ae_title: Mapped[str]
    source_host: Mapped[str]  # empty for a watched folder, whose name stands in for the AE title
    called_ae_title: Mapped[str] = mapped_column(default="")

    rule: Mapped[str | None]
    rule_skips: Mapped[bool] = mapped_column(default=False)
    template: Mapped[str | None]
    chosen_destinations: Mapped[list[str]] = mapped_column(JSON, default=list)  # empty for all

    # Goes up whenever the job starts over. Work begun under an earlier revision is thrown away.
    revision: Mapped[int] = mapped_column(default=0)
    # Why the images may be only part of the series. Set during every transfer, so that a crash leaves it set.
    interruption: Mapped[str | None]
    broke_off_at: Mapped[list[str]] = mapped_column(JSON, default=list)  # instances that a transfer must get as far as
    # The instances that the series is known to have: those stored, and by cause those refused when last sent.
    instances: Mapped[list[str]] = mapped_column(JSON, default=list, deferred=True)
    refused: Mapped[dict[str, list[str]]] = mapped_column(JSON, default=dict, deferred=True)
    # Files that were held when another image of the series changed. They are of the earlier version until sent again.
    outdated_images: Mapped[list[str]] = mapped_column(JSON, default=list)
    # Digests of what else went into the latest contouring: the clinic's set, and the other phases.
    input_digests: Mapped[list[str]] = mapped_column(JSON, default=list)
    allow_gaps: Mapped[bool] = mapped_column(default=False)
    starts: Mapped[int] = mapped_column(default=0)
    crashes: Mapped[int] = mapped_column(default=0)
    served_at: Mapped[float] = mapped_column(default=0)  # when the worker last finished a task of it

    # What decides which actions can work.
    has_gaps: Mapped[bool] = mapped_column(default=False)
    refused_under: Mapped[str | None]  # a digest of the settings under which its images were skipped or refused
    superseded_by: Mapped[int | None]  # the job that holds its scan under another patient
    standing_result_id: Mapped[int | None]  # with which it was done before an operator retried or resent it

    image_count: Mapped[int] = mapped_column(default=0)
    images_kept: Mapped[bool] = mapped_column(default=True)
    deleted_image_count: Mapped[int] = mapped_column(default=0)

    events: WriteOnlyMapped["JobEvent"] = relationship(order_by="JobEvent.id")
    results: Mapped[list["JobResult"]] = relationship(back_populates="job", order_by="JobResult.id")

    @property
    def file_stem(self) -> str:
        """Tied to the series, so that a job log restored from a backup cannot point at another patient's files."""
        return f"{self.id:06d}-{hashlib.sha256(self.series_uid.encode()).hexdigest()[:8]}"

    @property
    def result(self) -> "JobResult | None":
        """The result that stands for the images as they are now."""
        return next((result for result in self.results if result.revision == self.revision), None)

    @property
    def standing_result(self) -> "JobResult | None":
        """The result to go back to if a retry comes to nothing, unless a newer one is out or on its way."""
        for result in reversed(self.results):
            if result.id == self.standing_result_id:
                return result
            if any(each.delivered_at or each.state == DeliveryState.IN_FLIGHT for each in result.deliveries):
                break
        return None

    @property
    def result_to_replace(self) -> "JobResult | None":
        """The latest result that a planning system holds or is being sent, or failing that the latest."""
        delivered = [each for each in self.results if each.was_delivered or each.deliveries_in(DeliveryState.IN_FLIGHT)]
        return next(reversed(delivered or self.results), None)

    @property
    def has_approved_set(self) -> bool:
        """Whether a result has come back approved, so that a new one could be mistaken for it."""
        return any(each.is_approved and not each.is_clinics_own for result in self.results for each in result.returns)

    def note_refused(self, instance: str, why: str, *, at_most: int) -> bool:
        """Say whether that is news."""
        known = [each for instances in self.refused.values() for each in instances]
        if is_news := instance not in known and len(known) < at_most:
            self.refused = {**self.refused, why: [*self.refused.get(why, ()), instance]}
        return is_news

    def note_came(self, instance: str) -> bool:
        """Say whether it had been refused."""
        if was_refused := any(instance in instances for instances in self.refused.values()):
            left = {why: [each for each in instances if each != instance] for why, instances in self.refused.items()}
            self.refused = {why: instances for why, instances in left.items() if instances}
        return was_refused

    def note_held(self, held: set[str]) -> None:
        if not self.instances and len(held) < self.image_count:
            return  # a job of the first schema has only this count to show that it lost images
        if not held.issubset(self.instances):
            self.instances = sorted(held.union(self.instances))
        self.image_count = len(self.instances)

    def forget_images(self) -> None:
        self.instances, self.outdated_images, self.broke_off_at, self.interruption = [], [], [], None

    def reason_in_words(self, actions: ActionWords = COMMANDS) -> str:
        return self.reason.in_words(self.id, self.state, actions)


class JobEvent(Base):
    __tablename__ = "job_events"

    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"), index=True)
    at: Mapped[float]
    state: Mapped[JobState] = mapped_column(_text_enum(JobState, 32))
    reason: Mapped[Reason] = mapped_column(_ReasonAsJson)


class JobResult(Base):
    __tablename__ = "results"

    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[int] = mapped_column(ForeignKey("jobs.id"), index=True)
    revision: Mapped[int]
    created_at: Mapped[float] = mapped_column(default=time.time)
    file_name: Mapped[str]
    seg_file_name: Mapped[str | None]  # beside the RTSTRUCT, if a destination takes DICOM SEG
    rtstruct_uid: Mapped[str] = mapped_column(index=True)
    replaces_uid: Mapped[str | None]
    images_digest: Mapped[str]
    model_version: Mapped[str]
    volumes_ml: Mapped[dict[str, float]] = mapped_column(JSON)
    notes: Mapped[list[dict[str, Any] | str]] = mapped_column(JSON)  # a bare sentence was stored with no severity
    is_partial: Mapped[bool] = mapped_column(default=False)
    stage_seconds: Mapped[dict[str, float]] = mapped_column(JSON)
    rule: Mapped[str | None]
    flags: Mapped[list[dict[str, Any]]] = mapped_column(JSON, default=list)
    roi_names: Mapped[dict[str, str]] = mapped_column(JSON, default=dict)  # as written -> as the model calls it
    calcium: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))
    # Where the slices lay, so that a correction can be measured after the images are deleted.
    frame_of_reference_uid: Mapped[str] = mapped_column(default="", index=True)
    stack: Mapped[dict[str, Any]] = mapped_column(JSON, default=dict, deferred=True)

    job: Mapped[Job] = relationship(back_populates="results")
    deliveries: Mapped[list["Delivery"]] = relationship(back_populates="result", order_by="Delivery.id")
    returns: Mapped[list["ReturnedSet"]] = relationship(back_populates="result", order_by="ReturnedSet.id")
    scores: Mapped[list["ReviewerScore"]] = relationship(order_by="ReviewerScore.id", cascade="all, delete-orphan")

    @property
    def correction(self) -> "ReturnedSet | None":
        """The one that counts."""
        return next((each for each in self.returns if each.is_current), None)

    @property
    def was_delivered(self) -> bool:
        """Whether a destination has had it, even if it has been resent since."""
        return any(delivery.delivered_at is not None for delivery in self.deliveries)

    @property
    def is_delivered_everywhere(self) -> bool:
        return self.deliveries == self.deliveries_in(DeliveryState.DELIVERED)

    def structure_of(self, roi_name: str) -> str:
        """The name under which an ROI counts in the trend: the model's, whatever a template called it."""
        firsts = {drawn: written for written, drawn in reversed(self.roi_names.items())}
        if roi_name in firsts.values():
            return self.roi_names[roi_name]
        return f"{roi_name} (derived)" if roi_name in STRUCTURES or roi_name in firsts else roi_name

    def deliveries_in(self, state: DeliveryState) -> list["Delivery"]:
        return [delivery for delivery in self.deliveries if delivery.state == state]


class Delivery(Base):
    __tablename__ = "deliveries"
    __table_args__ = (
        Index("deliveries_owed", "destination", "due_at"),
        Index("deliveries_made", "destination", "delivered_at"),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    result_id: Mapped[int] = mapped_column(ForeignKey("results.id"), index=True)
    destination: Mapped[str]
    state: Mapped[DeliveryState] = mapped_column(_text_enum(DeliveryState))
    attempts: Mapped[int]
    error: Mapped[str]
    ct_forwarded: Mapped[bool]
    due_at: Mapped[float | None]  # of the next attempt, for as long as it is owed
    is_overdue: Mapped[bool] = mapped_column(default=False)  # it has been failing for so long that a person is told
    failing_since: Mapped[float | None]
    delivered_at: Mapped[float | None]

    result: Mapped[JobResult] = relationship(back_populates="deliveries")

    @property
    def is_owed(self) -> bool:
        return self.due_at is not None

    @property
    def may_have_arrived(self) -> bool:
        """A destination can store a file and then fail to answer."""
        return self.attempts > 0 or self.delivered_at is not None


class ReturnedSet(Base):
    """An RTSTRUCT that was sent to the node: a review of a result, or the clinic's own set."""

    __tablename__ = "returned_sets"

    id: Mapped[int] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(unique=True)  # of the file, and its name
    received_at: Mapped[float] = mapped_column(default=time.time)
    source: Mapped[str]
    patient_id: Mapped[str]
    rtstruct_uid: Mapped[str]
    is_approved: Mapped[bool]
    series_uid: Mapped[str] = mapped_column(default="", index=True)  # of the CT that it is drawn on, if it says
    frame_of_reference_uid: Mapped[str] = mapped_column(default="", index=True)
    header: Mapped[dict[str, Any]] = mapped_column(JSON, default=dict)  # as the record knows it, once it has been read
    clinic_digest: Mapped[str | None]  # of its ROIs, if it is the clinic's own and made from no result of the node
    file_kept: Mapped[bool] = mapped_column(default=True, index=True)

    state: Mapped[ReturnState] = mapped_column(_text_enum(ReturnState), default=ReturnState.WAITING, index=True)
    reason: Mapped[str] = mapped_column(default="")
    starts: Mapped[int] = mapped_column(default=0)
    result_id: Mapped[int | None] = mapped_column(ForeignKey("results.id"), index=True)
    tolerance_mm: Mapped[float | None]
    case_kept: Mapped[bool] = mapped_column(default=False)
    is_current: Mapped[bool] = mapped_column(default=False)  # among its result's corrections
    newest_result_id: Mapped[int] = mapped_column(default=0)  # of any job, when it was examined
    change_number: Mapped[int] = mapped_column(default=0, index=True)  # the highest is the latest; 0 if it is unread

    result: Mapped[JobResult | None] = relationship(back_populates="returns")
    edits: Mapped[list["Edit"]] = relationship(order_by="Edit.id", cascade="all, delete-orphan")

    @property
    def label(self) -> str:
        return str(self.header.get("label", ""))

    @property
    def is_clinics_own(self) -> bool:
        return self.clinic_digest is not None

    @property
    def file_name(self) -> str:
        return f"{self.digest}.dcm"


class Edit(Base):
    """What became of one ROI. One that was removed has no figures."""

    __tablename__ = "edits"

    id: Mapped[int] = mapped_column(primary_key=True)
    returned_set_id: Mapped[int] = mapped_column(ForeignKey("returned_sets.id"), index=True)
    structure: Mapped[str]  # as the model calls it, or for a derived ROI as written
    roi_name: Mapped[str]  # as written
    change: Mapped[Change] = mapped_column(_text_enum(Change))
    dice: Mapped[float | None]
    surface_dice: Mapped[float | None]
    added_path_mm: Mapped[float | None]


class ReviewerScore(Base):
    __tablename__ = "scores"

    id: Mapped[int] = mapped_column(primary_key=True)
    result_id: Mapped[int] = mapped_column(ForeignKey("results.id"), index=True)
    at: Mapped[float] = mapped_column(default=time.time)
    reviewer: Mapped[str]
    account: Mapped[str | None]  # None where the reviewer's name was typed
    structure: Mapped[str]
    roi_name: Mapped[str]
    score: Mapped[int]


class AuditEntry(Base):
    __tablename__ = "audit_entries"

    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[int | None] = mapped_column(ForeignKey("jobs.id"), index=True)
    at: Mapped[float] = mapped_column(default=time.time, index=True)
    kind: Mapped[str]  # an AuditKind
    who: Mapped[str]
    place: Mapped[str]
    action: Mapped[str]


class DoseFile(Base):
    """An RTDOSE or RTPLAN that was sent to the node. The row outlives the file, so that the record stays whole."""

    __tablename__ = "dose_files"
    __table_args__ = ({"sqlite_autoincrement": True},)

    id: Mapped[int] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(unique=True)  # of the file, and its name
    received_at: Mapped[float] = mapped_column(default=time.time)
    source: Mapped[str]
    patient_id: Mapped[str] = mapped_column(index=True)
    frame_of_reference_uid: Mapped[str] = mapped_column(index=True)
    is_plan: Mapped[bool]
    file_kept: Mapped[bool] = mapped_column(default=True, index=True)
    is_read: Mapped[bool] = mapped_column(default=False, index=True)
    header: Mapped[dict[str, Any]] = mapped_column(JSON, default=dict)  # as the record knows it; empty if damaged

    @property
    def file_name(self) -> str:
        return f"{self.digest}.dcm"


class MeasuredDose(Base):
    """One plan's dose table for a result, or the reason why a dose has none. It outlives the files."""

    __tablename__ = "measured_doses"

    id: Mapped[int] = mapped_column(primary_key=True)
    result_id: Mapped[int] = mapped_column(ForeignKey("results.id"), index=True)
    position: Mapped[int]  # the course is first
    measured_at: Mapped[float]
    name: Mapped[str]  # as in "plan BOOST"
    standing: Mapped[str]  # why it is not, or may not be, the whole treatment
    dose_digest: Mapped[str]  # of its plans and their values
    inputs_digest: Mapped[str]  # of all that went into the table
    correction_id: Mapped[int | None]  # the returned set that it was measured on, if not the automatic contours
    problem: Mapped[str]
    figures: Mapped[dict[str, Any]] = mapped_column(JSON)
    csv: Mapped[bytes] = mapped_column(deferred=True)
    svg: Mapped[str] = mapped_column(deferred=True)


class TakenFile(Base):
    """A file in a watched folder that has been dealt with. A digest stands for it, since paths name patients."""

    __tablename__ = "taken_files"

    folder: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(primary_key=True)


class Tally(Base):
    """A running total, or the number of jobs in a state. See `tallies`."""

    __tablename__ = "tallies"

    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[float]
