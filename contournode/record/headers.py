"""Reading from DICOM files what the record needs to know."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import multimode
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.uid import RTDoseStorage, RTStructureSetStorage

from contournode.anatomy.structures import Structure
from contournode.anatomy.targets import target_kind
from contournode.formats.dicom.completeness import is_projection, why_not_a_slice
from contournode.formats.dicom.derived import MAKER
from contournode.formats.dicom.files import (
    FileFaultError,
    attribute,
    describe,
    optional,
    printable,
    read_file,
    read_header,
    refusing_damage,
    unusable,
)
from contournode.formats.dicom.rtdose import PLAN_CLASSES, DoseFrames, dose_frames
from contournode.geometry.grids import slice_normal
from contournode.record.objects import (
    CtHeader,
    DoseHeader,
    FractionGroup,
    Header,
    Person,
    PlanHeader,
    StructureSetHeader,
)

RT_CLASSES = (RTStructureSetStorage, RTDoseStorage, *PLAN_CLASSES)
_KEPT_BYTES = 10**8


def read_object(
    path: Path, dataset: Dataset | None = None, decoded: dict[Path, DoseFrames] | None = None
) -> Header | None:
    """None for any other kind of object. `dataset` is the file's header, if that has been read.

    A dose's frames are added to `decoded` while that is small, so that measuring it need not read them again.
    Raises ContournodeError for a damaged file.
    """
    dataset = read_header(path) if dataset is None else dataset
    with refusing_damage(describe(path)):
        common: dict[str, Any] = {
            "path": path,
            "uid": _text(dataset, "SOPInstanceUID"),
            "person": person_of(dataset),
            "study_uid": _text(dataset, "StudyInstanceUID"),
            "series_uid": _text(dataset, "SeriesInstanceUID"),
            "frame_of_reference_uid": _text(dataset, "FrameOfReferenceUID"),
        }
        kind = optional(dataset, "SOPClassUID")
        if kind == RTDoseStorage:
            return _dose(dataset, common | _grid(path, dataset, decoded))
        if kind in PLAN_CLASSES:
            return _plan(dataset, common)
        if kind == RTStructureSetStorage:
            return _structure_set(dataset, common)
        if why_not_a_slice(dataset) is None:
            slices = int(optional(dataset, "NumberOfFrames") or 1)
            return CtHeader(**common, slices=slices, is_projection=is_projection(dataset))
    return None


def read_objects(paths: Iterable[Path], decoded: dict[Path, DoseFrames] | None = None) -> list[Header]:
    """Raises ContournodeError for a damaged file, which may be the very one that decides."""
    return [header for path in paths if (header := read_object(path, None, decoded))]


def person_of(dataset: Dataset) -> Person:
    return Person(
        *(_text(dataset, key) for key in ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate"))
    )


def _text(dataset: Dataset, keyword: str) -> str:
    return printable(optional(dataset, keyword) or "", length=128).strip()


def _term(dataset: Dataset, keyword: str) -> str:
    return _text(dataset, keyword).upper().replace(" ", "_")


def _items(parents: Sequence[Dataset], *keywords: str) -> list[Dataset]:
    return [item for parent in parents for keyword in keywords for item in attribute(parent, keyword) or ()]


def _optional_items(parents: Sequence[Dataset], keyword: str) -> list[Dataset]:
    return [item for parent in parents for item in optional(parent, keyword) or ()]


def _uids(items: Iterable[Dataset], keyword: str = "ReferencedSOPInstanceUID") -> tuple[str, ...]:
    return tuple(sorted({_text(item, keyword) for item in items} - {""}))


def _numbers(items: Sequence[Dataset], *keywords: str) -> tuple[int, ...]:
    stated = (attribute(item, keyword) for item in items for keyword in keywords)
    return tuple(sorted({int(number) for number in stated if number not in (None, "")}))


def _greatest(items: Sequence[Dataset], keyword: str) -> float | None:
    stated = (optional(item, keyword) for item in items)
    return max((float(value) for value in stated if isinstance(value, int | float) and 0 < value < 1e5), default=None)


def _dates(dataset: Dataset, *prefixes: str) -> tuple[str, ...]:
    def digits(keyword: str) -> str:
        return re.sub(r"\D", "", _text(dataset, keyword))

    days = ((digits(f"{prefix}Date"), digits(f"{prefix}Time")) for prefix in prefixes)
    return tuple(day + time.ljust(6, "0") if len(day) == 8 else "" for day, time in days)


def _beams(groups: Sequence[Dataset]) -> tuple[int, ...]:
    beams = _items(groups, "ReferencedBeamSequence", "ReferencedBrachyApplicationSetupSequence")
    return _numbers(beams, "ReferencedBeamNumber", "ReferencedBrachyApplicationSetupNumber")


def _structure_set_uid(*datasets: Dataset) -> str:
    return next(iter(_uids(_items(datasets, "ReferencedStructureSetSequence"))), "")


def _dose(dataset: Dataset, common: dict[str, Any]) -> DoseHeader:
    plans, overviews = _items([dataset], "ReferencedRTPlanSequence"), _items([dataset], "PlanOverviewSequence")
    groups, only = _items(plans, "ReferencedFractionGroupSequence"), overviews if len(overviews) == 1 else []
    summation = _term(dataset, "DoseSummationType")
    return DoseHeader(
        **common,
        dates=(next(filter(None, _dates(dataset, "Content", "InstanceCreation", "Series")), ""),),
        dose_type=_term(dataset, "DoseType"),
        summation="MULTI_PLAN" if summation == "PLAN_OVERVIEW" and len(overviews) > 1 else summation,
        plan_uids=_uids(plans),
        fraction_groups=_numbers(groups, "ReferencedFractionGroupNumber"),
        beams=_beams(groups),
        structure_set_uid=_structure_set_uid(dataset, *only),
        is_anonymised=_term(dataset, "PatientIdentityRemoved") == "YES",
        label=" + ".join(filter(None, (_text(item, "RTPlanLabel") for item in overviews))),
        fractions=max(_numbers(only, "NumberOfFractionsIncluded"), default=0) or None,
        prescription_gy=_greatest(_items(only, "PrescriptionOverviewSequence"), "TotalPrescriptionDose"),
    )


def _grid(path: Path, dataset: Dataset, decoded: dict[Path, DoseFrames] | None) -> dict[str, Any]:
    if not optional(dataset, "Rows"):
        return {"has_grid": False}
    try:
        frames = dose_frames(read_file(path))
    except FileFaultError as error:
        return {"fault": str(error)}
    if decoded is not None and sum(each.gy.nbytes for each in decoded.values()) < _KEPT_BYTES:
        decoded[path] = frames
    normal, first_mm = slice_normal(frames.orientation), frames.origins_mm[0]
    layout = str((frames.gy.shape[1:], np.round([*frames.orientation, *frames.spacing_mm], 3) + 0))
    digest = hashlib.sha256(layout.encode() + (frames.origins_mm.round(2) + 0).tobytes())
    digest.update(frames.gy.data)
    found = {"digest": digest.hexdigest()[:32], "max_gy": float(frames.gy.max()), "frames": len(frames.gy)}
    plane = {"plane_mm": round(float(first_mm @ normal), 2), "plane_layout": layout}
    return found | plane if len(frames.gy) == 1 else found


def _plan(dataset: Dataset, common: dict[str, Any]) -> PlanHeader:
    beams, stored = _items([dataset], "BeamSequence", "IonBeamSequence"), _items([dataset], "FractionGroupSequence")
    setup = [beam for beam in beams if _term(beam, "TreatmentDeliveryType") in ("SETUP", "OPEN_PORTFILM")]
    has_metersets = bool(_greatest(_items(stored, "ReferencedBeamSequence"), "BeamMeterset"))
    groups = []
    for group in stored:
        # XiO and older Eclipse call imaging fields treatment. Only their want of monitor units tells them apart.
        unused = [beam for beam in _items([group], "ReferencedBeamSequence") if not optional(beam, "BeamMeterset")]
        idle = {*_numbers(setup, "BeamNumber"), *_numbers(unused if has_metersets else [], "ReferencedBeamNumber")}
        if (treating := tuple(beam for beam in _beams([group]) if beam not in idle)) or not _beams([group]):
            fractions = max(_numbers([group], "NumberOfFractionsPlanned"), default=0) or None
            gy = sum(_greatest([beam], "BeamDose") or 0 for beam in _items([group], "ReferencedBeamSequence"))
            groups += [
                FractionGroup(each, treating, fractions, gy) for each in _numbers([group], "FractionGroupNumber")
            ]
    references = _optional_items([dataset], "DoseReferenceSequence")
    targets = [item for item in references if _term(item, "DoseReferenceType") != "ORGAN_AT_RISK"]
    others = _optional_items([dataset], "ReferencedRTPlanSequence")
    return PlanHeader(
        **common,
        dates=_dates(dataset, "RTPlan", "Review", "InstanceCreation"),
        label=_text(dataset, "RTPlanLabel"),
        name=_text(dataset, "RTPlanName"),
        intent=_term(dataset, "PlanIntent"),
        approval=_term(dataset, "ApprovalStatus"),
        structure_set_uid=_structure_set_uid(dataset),
        fraction_groups=tuple(groups),
        has_metersets=has_metersets or bool(_items(stored, "ReferencedBrachyApplicationSetupSequence")),
        prescription_gy=_greatest(targets, "TargetPrescriptionDose"),
        relations=tuple((_term(item, "RTPlanRelationship"), uid) for item in others for uid in _uids([item])),
        is_anonymised=_term(dataset, "PatientIdentityRemoved") == "YES",
    )


def _referenced_studies(structures: Dataset) -> list[Dataset]:
    frames = _optional_items([structures], "ReferencedFrameOfReferenceSequence")
    return _optional_items(frames, "RTReferencedStudySequence")


def drawn_on_series(structures: Dataset) -> tuple[str, ...]:
    return _uids(_optional_items(_referenced_studies(structures), "RTReferencedSeriesSequence"), "SeriesInstanceUID")


def drawn_in_frame(structures: Dataset) -> str:
    """That of most of its ROIs. Others may be on an MR."""
    rois, frames = (
        _optional_items([structures], keyword)
        for keyword in ("StructureSetROISequence", "ReferencedFrameOfReferenceSequence")
    )
    uids = multimode(filter(None, (_text(roi, "ReferencedFrameOfReferenceUID") for roi in rois)))
    return next(filter(None, [*uids, *(_text(item, "FrameOfReferenceUID") for item in (*frames, structures))]), "")


def _structure_set(dataset: Dataset, common: dict[str, Any]) -> StructureSetHeader:
    if (rois := attribute(dataset, "StructureSetROISequence")) is None:
        raise unusable("StructureSetROISequence")
    studies = _referenced_studies(dataset)
    series = _optional_items(studies, "RTReferencedSeriesSequence")
    drawn = {
        optional(item, "ReferencedROINumber"): digest
        for item in _optional_items([dataset], "ROIContourSequence")
        if (digest := _digest_of_contours(item))
    }
    kinds = {
        optional(item, "ReferencedROINumber"): _term(item, "RTROIInterpretedType")
        for item in _optional_items([dataset], "RTROIObservationsSequence")
    }
    named = [(optional(roi, "ROINumber"), str(optional(roi, "ROIName") or "")) for roi in rois]
    targets = [
        (kind, name)
        for number, name in named
        if number in drawn
        and (kind := target_kind(Structure(name, name, "", (0, 0, 0), interpreted_type=kinds.get(number, ""))))
    ]
    description = str(optional(dataset, "StructureSetDescription") or "")
    words = [_text(dataset, "Manufacturer"), description, *_uids(rois, "ROIGenerationDescription")]
    content = repr([(name, kinds.get(number), drawn.get(number)) for number, name in named])
    approval = _term(dataset, "ApprovalStatus")
    common["frame_of_reference_uid"] = drawn_in_frame(dataset)
    return StructureSetHeader(
        **common,
        dates=_dates(dataset, "StructureSet", "Review", "InstanceCreation"),
        label=_text(dataset, "StructureSetLabel"),
        approval=approval,
        ct_study_uids=_uids(studies),
        ct_series_uids=drawn_on_series(dataset),
        ct_image_uids=_uids(_optional_items(series, "ContourImageSequence")[:3]),
        # A copy of a result that replaces another inherits that one as its predecessor, and its description says so.
        predecessor_uids=tuple(
            uid
            for uid in _uids(_optional_items([dataset], "PredecessorStructureSetSequence"))
            if uid not in description
        ),
        roi_names=tuple(name for _, name in named),
        targets=tuple(targets),
        is_automatic=words[0] == MAKER and approval != "APPROVED",
        names_the_node=any(MAKER in each for each in words),
        digest=hashlib.sha256(content.encode()).hexdigest()[:32] if drawn else "",
    )


def _digest_of_contours(roi: Dataset) -> str:
    """From the raw bytes, since pydicom would make an object of each number."""
    items = (item for item in _optional_items([roi], "ContourSequence") if "ContourData" in item)
    stored = (item.get_item("ContourData").value for item in items)
    polygons = [text.strip(b"\0 ") for text in stored if isinstance(text, bytes) and text.count(b"\\") >= 8]
    return hashlib.sha256(b"|".join(polygons)).hexdigest() if polygons else ""
