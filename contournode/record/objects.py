"""What the record knows of each DICOM object. An empty value means that the object does not state it.

The job log stores these as JSON, so a new field needs a default.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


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
    beams_gy: float = 0  # the sum of their Beam Doses, which are for one fraction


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
    frames: int = 0
    plane_mm: float | None = None  # for a file of one plane, its place along the normal
    plane_layout: str = ""  # equal for planes that can be stacked


Header = CtHeader | StructureSetHeader | PlanHeader | DoseHeader


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
