"""What is done to each patient: choose, contour, keep and measure. A worker keeps the models loaded for it."""

import hashlib
import secrets
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydicom import Dataset

from contournode import durable, own_files
from contournode.api import Contourer, Result
from contournode.cohort import flags
from contournode.cohort.choosing import CourseChoice, UnavailableError, choose
from contournode.cohort.columns import calcium_cells
from contournode.cohort.corrected import CorrectedSet, drawn_on
from contournode.cohort.flags import CohortFlag
from contournode.cohort.identifiers import Alias, age_years, day_of, remove_identifiers
from contournode.cohort.journal import JournalEntry, ListedPatient, PatientOutcome
from contournode.cohort.kept import (
    DOSES,
    TARGETS,
    KeptContours,
    KeptCt,
    KeptPatient,
    keep_only_targets,
    write_object,
)
from contournode.cohort.layout import PICTURE, RTSTRUCT, CohortFolder
from contournode.cohort.measuring import PatientMeasurer, measured_for
from contournode.cohort.patient_list import risk_factors
from contournode.cohort.sources import PatientFiles, WantedPatient
from contournode.config import Config
from contournode.dose.request import DoseRequest
from contournode.errors import ConfigError, ContournodeError
from contournode.formats.dicom.files import calling_files, optional, read_file, read_header, refusing_damage
from contournode.formats.dicom.scan import Scan
from contournode.formats.dicom.series import read_scan
from contournode.record.headers import person_of, read_object
from contournode.record.objects import Header
from contournode.results import NoteKind

# All that the RTSTRUCT takes from the CT's patient and study, so that it names no one.
_COPIED = ("PatientID", "StudyInstanceUID", "StudyDate", "StudyTime", "FrameOfReferenceUID")

_contourers: dict[str, Contourer] = {}


@dataclass(frozen=True)
class PatientTask:
    """Dask logs a failed task's arguments, so its repr has only the label."""

    wanted: WantedPatient = field(repr=False)
    folder: str
    entry: JournalEntry = field(repr=False)
    request: DoseRequest = field(repr=False)
    files: PatientFiles | None = None  # None if what is kept is to be measured
    corrected: Sequence[CorrectedSet] = field(default=(), repr=False)


@dataclass(frozen=True)
class CohortAnalysis:
    folder: CohortFolder
    request: DoseRequest = field(default_factory=DoseRequest)
    config: Config = field(default_factory=Config)
    template: str | None = None
    add_plans: bool = False

    def contour(self, scan: Scan) -> tuple[Result, str]:
        """With the versions of all the models."""
        if (key := repr(self.config)) not in _contourers:
            _contourers.clear()
            _contourers[key] = Contourer(self.config)
        return _contourers[key].contour(scan, template=self.template), _contourers[key].model_version

    def request_for(self, patient: ListedPatient) -> DoseRequest:
        """With what the list says of them. Raises ConfigError."""
        factors = risk_factors(patient.own) if self.request.risk else ()
        if not (patient.fractions or factors):
            return self.request
        try:
            return replace(self.request, fractions=patient.fractions or self.request.fractions, risk_factors=factors)
        except ConfigError as error:
            raise ConfigError(f"In the patient list: {error}") from None

    def process(self, task: PatientTask) -> PatientOutcome:
        """Raises ConfigError and OSError, which would befall every patient alike."""
        if not self.folder.state.is_dir():
            raise ConfigError(
                f"A worker does not see {self.folder.root}; share it with every machine, under this path."
            )
        with calling_files("A file"):  # exports name their files after the patient
            outcome = self._update(task)
            return outcome if outcome.problem else self.measure(task, outcome)

    def _update(self, task: PatientTask) -> PatientOutcome:
        outcome = PatientOutcome(task.entry.fingerprint, task.entry.kept)
        try:
            if task.files:
                outcome = PatientOutcome(task.files.fingerprint, self._keep(task, task.files))
        except UnavailableError as error:
            if not task.entry.stands:
                return task.entry.withdrawn(str(error))
            outcome = replace(outcome, absence=str(error))
        except ConfigError:
            raise
        except ContournodeError as error:
            return task.entry.withdrawn(str(error))
        return outcome

    def measure(self, task: PatientTask, outcome: PatientOutcome) -> PatientOutcome:
        assert outcome.kept
        alias, request = task.wanted.alias, task.request
        corrected = drawn_on(task.corrected, outcome.kept.ct, alias)
        wanted_for = measured_for(request, outcome.kept, corrected)
        if task.entry.measured_for == wanted_for:
            return replace(outcome, measured_for=wanted_for)
        try:
            measurement = PatientMeasurer(self.folder, alias, outcome.kept, corrected).measure(
                request, task.entry.dvh_for
            )
        except ContournodeError as error:
            return replace(outcome, problem=str(error))
        return replace(outcome, measured_for=wanted_for, measurement=measurement)

    def _keep(self, task: PatientTask, files: PatientFiles) -> KeptPatient:
        earlier, alias = task.wanted.earlier, replace(task.wanted.alias, is_applied=bool(files.fetched_to))
        choice = files.choice
        if not files.fetched_to:
            choice = choose(_read_export(files.exported, alias), earlier, add_plans=self.add_plans)
        if choice is None:
            assert earlier
            own = [*dict.fromkeys([*earlier.treatment.flags, CohortFlag.SOURCE_INCOMPLETE.raised()])]
            return replace(earlier, treatment=replace(earlier.treatment, flags=own))
        hidden = self.folder.kept(alias.label)
        for each in (hidden.parent, hidden):
            durable.make_folder(each)
        ct = _described(choice, alias, earlier.ct if earlier else None)
        if earlier and is_contoured(earlier, ct, hidden):
            contours = earlier.contours
            if ct.images < earlier.ct.images:
                ct, choice = earlier.ct, choice.flagged(CohortFlag.SOURCE_INCOMPLETE.raised())
        else:
            contours = self._contours(choice.ct_files, alias, task.folder)
        stored = task.entry.kept.treatment.folder if task.entry.kept else ""
        if choice.treatment.folder != stored or not (hidden / stored).is_dir():
            _keep_treatment(choice, alias, hidden / choice.treatment.folder)
        return KeptPatient(task.folder, ct, contours, choice.treatment)

    def _contours(self, files: Sequence[Path], alias: Alias, name: str) -> KeptContours:
        visible, hidden, marks = self.folder.root / name, self.folder.kept(alias.label), self.folder.marks
        for file in (RTSTRUCT, PICTURE):
            if (visible / file).exists() and not own_files.is_ours(visible / file, marks=marks):
                raise ContournodeError(
                    f"{name}/{file} may hold your changes, and the CT is to be contoured; move it away."
                )
        result, models = self.contour(_without_names(read_scan(files), alias))
        stored = hidden / f"contours-{secrets.token_hex(8)}.dcm"
        result.write_rtstruct(stored)
        result.save_preview(picture := stored.with_suffix(".png"))
        for each in (visible.parent, visible):
            durable.make_folder(each)
        for file, source in ((RTSTRUCT, stored), (PICTURE, picture)):
            own_files.write(visible / file, source.read_bytes(), marks=marks)
        raised = {NoteKind.PARTIAL: CohortFlag.CUT_OFF, NoteKind.LEFT_OUT: CohortFlag.LEFT_OUT}
        drawn = [each for each in result.structures if each.contours]
        return KeptContours(
            stored.name,
            result.model_version,
            models,
            {each.name: round(each.volume_ml, 4) for each in drawn},
            [each.name for each in drawn if each.is_cut],
            [
                *map(flags.of_contours, result.flags),
                *(raised[note.kind].raised(note.structure) for note in result.notes if note.kind in raised),
            ],
            result.roi_names,
            result.stack.as_json(),
            calcium_cells(result.calcium) if result.calcium else {},
        )


def is_contoured(earlier: KeptPatient, ct: KeptCt, hidden: Path) -> bool:
    """A series that has lost images is still the one that was contoured."""
    before = earlier.ct
    is_alike = ct.images == before.images and (ct.digest == before.digest or not (ct.digest and before.digest))
    is_same = ct.series_uid == before.series_uid and (is_alike or ct.images < before.images or not before.images)
    return is_same and (hidden / earlier.contours.file).is_file()


def _read_export(files: Sequence[Path], alias: Alias) -> list[Header]:
    """The record sees only what the study may keep, so that none of its reasons can quote anything else."""
    headers = []
    for path in files:
        try:
            person = person_of(dataset := read_header(path))
            if str(optional(dataset, "PatientID") or "").strip() != alias.patient_id:
                raise ContournodeError("A file is damaged, or lacks this Patient ID; export the patient again.")
            header = read_object(path, _cleaned(dataset, alias))
        except ContournodeError as error:
            raise UnavailableError(str(error)) from None
        headers += [replace(header, person=person)] if header else []
    return headers


def _cleaned(dataset: Dataset, alias: Alias, *, for_good: bool = False) -> Dataset:
    with refusing_damage("A file"):
        keep_only_targets(dataset)
        return remove_identifiers(dataset, alias, for_good=for_good)


def _described(choice: CourseChoice, alias: Alias, earlier: KeptCt | None) -> KeptCt:
    if not choice.ct_files:
        assert earlier
        return replace(earlier, images=choice.ct_images)
    header, content = _cleaned(read_header(choice.ct_files[0]), alias), set()
    for path in () if alias.is_applied else choice.ct_files:
        with refusing_damage("A file"):
            content.add(hashlib.sha256(path.read_bytes()).digest())
    return KeptCt(
        choice.ct_uid,
        str(optional(header, "StudyInstanceUID") or ""),
        str(optional(header, "FrameOfReferenceUID") or ""),
        choice.ct_images,
        hashlib.sha256(b"".join(sorted(content))).hexdigest() if content else "",
        age_years(header),
        sex if (sex := optional(header, "PatientSex")) in ("F", "M", "O") else "",
        day_of(header),
    )


def _without_names(scan: Scan, alias: Alias) -> Scan:
    header = _cleaned(scan.header, alias, for_good=True)
    text = {key: scan.stored_text.get(key, b"") for key in _COPIED}
    if alias.is_pseudonym:
        text = {key: str(optional(header, key) or "").encode() for key in _COPIED}
    images = tuple(replace(image, sop_instance_uid=alias.uid(image.sop_instance_uid)) for image in scan.images)
    return replace(scan, header=header, stored_text=text, images=images)


def _keep_treatment(choice: CourseChoice, alias: Alias, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for each in (folder, folder / DOSES):
        durable.make_folder(each)
    places = {folder / DOSES / f"{number}.dcm": header for number, header in enumerate(choice.course)}
    for path, header in (places | ({folder / TARGETS: choice.targets} if choice.targets else {})).items():
        write_object(path, _cleaned(read_file(header.path), alias, for_good=True))
