"""What the record needs to know of each DICOM object. An empty value means that the object does not state it."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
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
from contournode.formats.dicom.rtdose import PLAN_CLASSES, dose_frames
from contournode.geometry.grids import slice_normal

RT_CLASSES = (RTStructureSetStorage, RTDoseStorage, *PLAN_CLASSES)


@dataclass(frozen=True, order=True)
class Person:
    patient_id: str
    issuer: str = ""
    name: str = field(default="", repr=False)
    birth_date: str = field(default="", repr=False)

    def differences(self, other: "Person") -> set[str]:
        """Of what both state."""
        stated = {
            "issuer": (self.issuer.casefold(), other.issuer.casefold()),
            "name": (_name_key(self.name), _name_key(other.name)),
            "birth_date": (self.birth_date, other.birth_date),
        }
        return {key for key, (ours, theirs) in stated.items() if ours and theirs and ours != theirs}


def _name_key(name: str) -> str:
    """The family and first names, whatever their order, case, accents and punctuation."""
    names = " ".join(unicodedata.normalize("NFKD", name.split("=")[0]).split("^")[:2])
    return " ".join(sorted(re.sub(r"[^\w ]", "", names.casefold()).split()))


@dataclass(frozen=True, kw_only=True)
class ObjectHeader:
    path: Path = field(compare=False, repr=False)
    uid: str
    person: Person
    study_uid: str = ""
    series_uid: str = ""
    frame_of_reference_uid: str = ""
    dates: tuple[str, ...] = ()  # each as YYYYMMDDHHMMSS, the most telling first


@dataclass(frozen=True, kw_only=True)
class CtHeader(ObjectHeader):
    slices: int = 1
    is_projection: bool = False


@dataclass(frozen=True, kw_only=True)
class StructureSetHeader(ObjectHeader):
    label: str = ""
    approval: str = ""
    ct_study_uids: tuple[str, ...] = ()
    ct_series_uids: tuple[str, ...] = ()
    ct_image_uids: tuple[str, ...] = ()  # a few, for when an anonymiser has changed only the series' UID
    predecessor_uids: tuple[str, ...] = ()
    roi_names: tuple[str, ...] = ()
    targets: tuple[tuple[str, str], ...] = ()  # each drawn target's kind and name
    is_automatic: bool = False  # it is as the node wrote it, or says so
    names_the_node: bool = False  # words that the node writes have come through a planning system
    digest: str = ""  # of its closed contours and their names, in any encoding; empty for a set of mere points

    @property
    def is_approved(self) -> bool:
        return self.approval == "APPROVED"


@dataclass(frozen=True, order=True)
class FractionGroup:
    number: int
    beams: tuple[int, ...]  # those that treat, brachytherapy set-ups included
    fractions: int | None = None


@dataclass(frozen=True, kw_only=True)
class PlanHeader(ObjectHeader):
    label: str = ""
    name: str = ""
    intent: str = ""
    approval: str = ""
    structure_set_uid: str = ""
    fraction_groups: tuple[FractionGroup, ...] = ()  # those that treat
    has_metersets: bool = False  # a simulator's plan, which only marks the isocentre, has none
    prescription_gy: float | None = None
    relations: tuple[tuple[str, str], ...] = ()  # RT Plan Relationship, and the other plan's UID
    is_anonymised: bool = False

    @property
    def fractions(self) -> int | None:
        """Unknown for several fraction groups, which may be delivered in turn or on the same days."""
        return self.fraction_groups[0].fractions if len(self.fraction_groups) == 1 else None

    def related(self, *relationships: str) -> set[str]:
        return {uid for relationship, uid in self.relations if relationship in relationships}


@dataclass(frozen=True, kw_only=True)
class DoseHeader(ObjectHeader):
    dose_type: str = "PHYSICAL"
    summation: str = "PLAN"
    plan_uids: tuple[str, ...] = ()
    fraction_groups: tuple[int, ...] = ()
    beams: tuple[int, ...] = ()
    structure_set_uid: str = ""
    is_anonymised: bool = False
    # From the Plan Overview Sequence, which describes the plan without its RTPLAN.
    label: str = ""
    fractions: int | None = None
    prescription_gy: float | None = None
    # From the grid.
    has_grid: bool = True
    fault: str = ""  # why it cannot be read, as FileFaultError puts it
    digest: str = ""  # of its values and their places, so the same for each export of one calculation
    max_gy: float = 0
    plane_mm: float | None = None  # for a file of one plane, its place along the normal
    plane_layout: str = ""  # equal for planes that can be stacked


Header = CtHeader | StructureSetHeader | PlanHeader | DoseHeader


def read_object(path: Path, dataset: Dataset | None = None) -> Header | None:
    """None for any other kind of object. `dataset` is the file's header, if that has been read.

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
            return _dose(dataset, common | _grid(path, dataset))
        if kind in PLAN_CLASSES:
            return _plan(dataset, common)
        if kind == RTStructureSetStorage:
            return _structure_set(dataset, common)
        if why_not_a_slice(dataset) is None:
            slices = int(optional(dataset, "NumberOfFrames") or 1)
            return CtHeader(**common, slices=slices, is_projection=is_projection(dataset))
    return None


def read_objects(paths: Iterable[Path]) -> list[Header]:
    """Raises ContournodeError for a damaged file, which may be the very one that decides."""
    return [header for path in paths if (header := read_object(path))]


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


def _grid(path: Path, dataset: Dataset) -> dict[str, Any]:
    if not optional(dataset, "Rows"):
        return {"has_grid": False}
    try:
        frames = dose_frames(read_file(path))
    except FileFaultError as error:
        return {"fault": str(error)}
    normal, first_mm = slice_normal(frames.orientation), frames.origins_mm[0]
    layout = str((frames.gy.shape[1:], np.round([*frames.orientation, *frames.spacing_mm], 3) + 0))
    digest = hashlib.sha256(layout.encode() + (frames.origins_mm.round(2) + 0).tobytes())
    digest.update(frames.gy.data)
    found = {"digest": digest.hexdigest()[:32], "max_gy": float(frames.gy.max())}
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
            groups += [FractionGroup(each, treating, fractions) for each in _numbers([group], "FractionGroupNumber")]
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


def _structure_set(dataset: Dataset, common: dict[str, Any]) -> StructureSetHeader:
    if (rois := attribute(dataset, "StructureSetROISequence")) is None:
        raise unusable("StructureSetROISequence")
    frames = _optional_items([dataset], "ReferencedFrameOfReferenceSequence")
    studies = _optional_items(frames, "RTReferencedStudySequence")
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
    frame_uids = [_text(roi, "ReferencedFrameOfReferenceUID") for roi in rois] + [*_uids(frames, "FrameOfReferenceUID")]
    common["frame_of_reference_uid"] = next(filter(None, frame_uids), common["frame_of_reference_uid"])
    description = str(optional(dataset, "StructureSetDescription") or "")
    words = [_text(dataset, "Manufacturer"), description, *_uids(rois, "ROIGenerationDescription")]
    content = repr([(name, kinds.get(number), drawn.get(number)) for number, name in named])
    approval = _term(dataset, "ApprovalStatus")
    return StructureSetHeader(
        **common,
        dates=_dates(dataset, "StructureSet", "Review", "InstanceCreation"),
        label=_text(dataset, "StructureSetLabel"),
        approval=approval,
        ct_study_uids=_uids(studies),
        ct_series_uids=_uids(series, "SeriesInstanceUID"),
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
