"""Each model contours each test patient through the pipeline, and its polygons are scored as they were written."""

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from contournode.anatomy.structures import structure_named
from contournode.datasets.identity import identify
from contournode.datasets.index import DatasetPatient
from contournode.datasets.patient_files import PatientData
from contournode.datasets.resampling import mask_on
from contournode.errors import ContournodeError
from contournode.evaluation.candidates import Candidate, refuse_seen
from contournode.evaluation.doses import DosePair, PatientDose
from contournode.evaluation.metrics import Agreement, Mask, measure, within_reference_ends
from contournode.evaluation.pictures import case_picture, outlined
from contournode.evaluation.traits import traits_of
from contournode.evaluation.verdicts import meaning
from contournode.formats.dicom.contour_data import Holes
from contournode.formats.dicom.rtstruct_reader import read_rois
from contournode.formats.writing import Format, WriteOptions, write_result
from contournode.geometry.contours import Contour, rasterise
from contournode.geometry.grids import SliceStack
from contournode.geometry.image import CtImage
from contournode.pipeline.contouring import Pipeline

END_INSET_MM = 10


@dataclass(frozen=True)
class Score:
    model: str
    patient: str
    structure: str
    agreement: Agreement
    left_out: str  # the reason, or empty when it was drawn
    picture: bytes = field(default=b"", repr=False)
    doses: Mapping[str, DosePair] = field(default_factory=dict)  # by metric


@dataclass(frozen=True)
class Scoring:
    structures: Sequence[str]
    open_ended: Sequence[str]
    tolerance_mm: float
    dose_metrics: str


@dataclass
class Scores:
    rows: list[Score] = field(default_factory=list)
    seconds: dict[str, list[float]] = field(default_factory=dict)  # by model, for each scan that it contoured
    device: str = ""
    traits: dict[str, dict[str, str]] = field(default_factory=dict)  # each patient's scanner, contrast and sex
    dose_notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class _Contoured:
    contours: dict[str, Sequence[Contour]]  # by meaning
    left_out: dict[str, str] = field(default_factory=dict)  # with the reason
    refusal: str = ""
    seconds: float = 0

    def why_no(self, name: str) -> str:
        if reason := self.left_out.get(meaning(name)):
            return f"{name} was left out: {reason}."
        return self.refusal or f"{name} was not drawn where the reference is."


def labels_for(candidate: Candidate, names: Sequence[str]) -> dict[str, str]:
    """For each of the names that a model draws, its own."""
    labels = {meaning(label): label for label in candidate.structures}
    return {name: labels[meaning(name)] for name in names if meaning(name) in labels}


def score_patients(
    candidates: Sequence[Candidate],
    patients: Sequence[DatasetPatient],
    scoring: Scoring,
    report: Callable[[str, str], None],
) -> Scores:
    """Raises ContournodeError when a model has seen one of the patients, or when a patient's files cannot be read."""
    refuse_seen(candidates, {patient.name: patient.known_as for patient in patients})
    configs = dict.fromkeys(candidate.config for candidate in candidates)
    pipelines = {config: Pipeline(config, withhold_failed=False) for config in configs}
    scores = Scores(device=pipelines[candidates[0].config].device_name)
    for patient in patients:
        data = _read(patient, candidates)
        dose = PatientDose(patient, scoring.dose_metrics)
        names = [name for name in scoring.structures if name in data.masks]
        heart: Sequence[Contour] = ()
        for config, pipeline in pipelines.items():
            able = {each: own for each in candidates if each.config == config and (own := labels_for(each, names))}
            if not able:
                continue
            report(patient.name, "+".join(each.version for each in able))
            wanted = {label for each, own in able.items() for label in (*own.values(), *each.beside)}
            result = _contour(pipeline, data, wanted, config.holes)
            heart = heart or result.contours.get("Heart", ())
            for each, own in able.items():
                if not result.refusal:
                    scores.seconds.setdefault(each.version, []).append(result.seconds)
                rows = (_score(each.version, patient.name, name, data, result, dose, scoring) for name in own)
                scores.rows += filter(None, rows)
        scores.traits[patient.name] = traits_of(data, heart)
        scores.dose_notes += [f"{patient.name}: {note}" for note in dose.notes]
    return scores


def _score(
    model: str, patient: str, name: str, data: PatientData, result: _Contoured, dose: PatientDose, scoring: Scoring
) -> Score | None:
    stack, image, is_open_ended = scoring_stack(data), CtImage(data.hu, data.stack), name in scoring.open_ended
    contours = result.contours.get(meaning(name), ())
    reference, drawn = reference_on(stack, data, name), rasterise_on(stack, contours, data.stack)
    if is_open_ended:
        reference, drawn = within_reference_ends(reference, drawn, stack, inset_mm=END_INSET_MM)
    if not len(slices := np.flatnonzero(reference.any(axis=(1, 2)))):
        return None
    agreement = measure(reference, drawn, stack, tolerance_mm=scoring.tolerance_mm)
    picture = case_picture(image, reference, drawn, stack, sagittal=is_open_ended)
    score = Score(model, patient, name, agreement, "" if drawn.any() else result.why_no(name), picture)
    if score.left_out or not dose.is_known:
        return score
    clinicians = data.rois.get(name) or outlined(structure_named(name), reference, stack, image)
    both = [
        [each for each in own if not is_open_ended or slices[0] <= each.slice_index <= slices[-1]]
        for own in (clinicians.contours, contours)
    ]
    return replace(score, doses=dose.compare(name, both[0], both[1], data.stack))


def _read(patient: DatasetPatient, candidates: Sequence[Candidate]) -> PatientData:
    try:
        data = patient.read()
    except ContournodeError as error:
        raise ContournodeError(f"{patient.name}: {error}") from error
    # The files decide who this is, since they or the index may have changed.
    patient_id = str(data.scan.header.get("PatientID") or patient.name) if data.scan else patient.name
    refuse_seen(candidates, {patient.name: [patient_id.strip(), identify(patient_id, data.hu)]})
    return data


def _contour(pipeline: Pipeline, data: PatientData, names: set[str], holes: Holes) -> _Contoured:
    started = time.perf_counter()
    try:
        drawn = pipeline.contour(data.hu, data.stack, only=names)
        rois = drawn.rois
        if data.scan and rois:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "contours.dcm"
                write_result(Format.RTSTRUCT, path, data.scan, drawn, WriteOptions(holes=holes))
                rois = read_rois(path, data.scan)
    except ContournodeError as error:
        return _Contoured({}, refusal=f"The scan was refused. {error}")
    contours = {meaning(roi.structure.name): roi.contours for roi in rois}
    left_out = {meaning(name): reason for name, reason in drawn.left_out.items()}
    return _Contoured(contours, left_out, seconds=time.perf_counter() - started)


def scoring_stack(data: PatientData) -> SliceStack:
    """The CT's own slices, on which the polygons lie, with its pixels split if the reference's are finer."""
    stack = data.stack
    rows, columns = (max(1, round(mm / min(data.mask_stack.pixel_spacing_mm))) for mm in stack.pixel_spacing_mm)
    if data.mask_stack is stack or rows == columns == 1:
        return stack
    row_step_mm, column_step_mm = stack.row_step_mm / rows, stack.column_step_mm / columns
    origins_mm = stack.origins_mm - row_step_mm * (rows - 1) / 2 - column_step_mm * (columns - 1) / 2
    return SliceStack(origins_mm, row_step_mm, column_step_mm, stack.rows * rows, stack.columns * columns)


def reference_on(stack: SliceStack, data: PatientData, name: str) -> Mask:
    return data.masks[name] if data.mask_stack is stack else mask_on(stack, data.masks[name], data.mask_stack)


def rasterise_on(stack: SliceStack, contours: Sequence[Contour], scan: SliceStack) -> Mask:
    if stack is not scan:
        scale = np.divide(stack.shape[1:], scan.shape[1:])
        contours = [replace(contour, points=contour.points * scale + (scale - 1) / 2) for contour in contours]
    return rasterise(contours, stack)
