"""A dose, at any point in the patient."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import isfinite
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
import scipy  # which loads ndimage on first use, so that a cohort that needs none starts sooner
from numpy.typing import NDArray
from pydicom.uid import RTDoseStorage, RTStructureSetStorage

from contournode.errors import ConfigError, ContournodeError
from contournode.folders import AnyPath, files_under
from contournode.formats.dicom.files import describe, is_dicom, optional, read_header
from contournode.formats.dicom.rtdose import PLAN_CLASSES, DoseFrames, read_dose_grid
from contournode.geometry.grids import Floats, SliceStack
from contournode.record.headers import RT_CLASSES, read_object
from contournode.record.objects import Header, StructureSetHeader
from contournode.record.patient import patient_record, record_for_set
from contournode.record.plan_doses import PlanDose
from contournode.record.reasons import RecordError, RecordNote, RecordReason

_LEAST_PEAK_SHARE = 0.9
_SAME_DOSE_SHARE = 0.02


@dataclass(frozen=True, eq=False)
class DoseGrid:
    stack: SliceStack
    gy: NDArray[np.float32]

    def at(self, points_mm: Floats) -> Floats:
        """Linear between the voxels' centres, and NaN past the outer voxels' faces."""
        indices = self.stack.to_index(points_mm).T
        gy = scipy.ndimage.map_coordinates(self.gy, indices, output=np.float64, order=1, mode="nearest")
        for along, size in zip(indices, self.stack.shape, strict=True):
            gy[(along < -0.501) | (along > size - 0.499)] = np.nan
        return np.asarray(gy)

    def some_points_mm(self) -> Floats:
        return self.stack.to_patient(np.random.default_rng(0).uniform(0, np.subtract(self.stack.shape, 1), (20_000, 3)))

    def lies_as(self, other: "DoseGrid") -> bool:
        is_as_large = self.stack.shape == other.stack.shape
        return is_as_large and np.allclose(self.stack.corners_mm(), other.stack.corners_mm(), rtol=0, atol=1e-3)


@dataclass(frozen=True)
class Eqd2:
    """The linear-quadratic model's equivalent in fractions of 2 Gy."""

    fractions: int
    alpha_beta_gy: float

    def of(self, gy: Floats) -> Floats:
        return gy * (gy / self.fractions + self.alpha_beta_gy) / (2 + self.alpha_beta_gy)


@dataclass(frozen=True, eq=False)
class Dose:
    """The dose of a plan or of a course, as `read_dose` gives it."""

    grids: Sequence[DoseGrid] = field(repr=False)  # to be added
    source: PlanDose
    eqd2: Eqd2 | None = None
    phases: tuple["Dose", ...] = ()  # in an EQD2 of several plans, each converted with its own fractions

    @property
    def frame_of_reference_uid(self) -> str:
        """The patient coordinates in which it lies."""
        return self.source.frame_of_reference_uid

    @property
    def uids(self) -> list[str]:
        """The SOP Instance UIDs of the files that count."""
        return [each.uid for each in self.source.files]

    @property
    def patient_id(self) -> str:
        """As the RTDOSE has it."""
        return self.source.files[0].person.patient_id

    @property
    def patient_name(self) -> str:
        """As the RTDOSE has it."""
        return self.source.files[0].person.name

    @property
    def plans(self) -> tuple[PlanDose, ...]:
        """Those that are delivered in turn, each with its `label`, `fractions` and `prescription_gy`."""
        return self.source.phases or (self.source,)

    @property
    def fractions(self) -> int | None:
        """Of all its plans together, if the RTPLANs say."""
        counts = [plan.fractions or 0 for plan in self.plans]
        return sum(counts) if all(counts) else None

    @cached_property
    def prescription_gy(self) -> float | None:
        """The physical dose that all its plans together prescribe, if the RTPLANs say and their dose bears that out.

        It does not when the plans are for separate targets, or when a boost states the whole course's prescription.
        """
        doses_gy = [plan.prescription_gy or 0 for plan in self.plans]
        is_borne_out = len(doses_gy) == 1 or (all(doses_gy) and self._reaches(_LEAST_PEAK_SHARE * sum(doses_gy)))
        return sum(doses_gy) if all(doses_gy) and is_borne_out else None

    def _reaches(self, gy: float) -> bool:
        places = []
        for grid in self.grids:
            hot = np.flatnonzero(grid.gy >= gy / len(self.grids))
            some = np.append(hot[:: len(hot) // 50_000 + 1], grid.gy.argmax())
            places.append(grid.stack.to_patient(np.column_stack(np.unravel_index(some, grid.gy.shape))))
        hot_mm = np.concatenate(places)
        return bool(np.any(np.nansum([grid.at(hot_mm) for grid in self.grids], axis=0) >= gy))

    @property
    def has_exact_eqd2(self) -> bool:
        """Whether each part was converted with its own fractions, as far as the RTPLANs and the dose tell."""
        source = self.source
        if self.eqd2 is None or self.phases:
            return bool(self.phases)
        groups = [group.fractions for plan in source.plans for group in plan.fraction_groups]
        is_described = not source.is_sum or len(source.plans) >= max(len(source.plan_uids), 2)
        return is_described and {source.fractions, *groups} <= {None, self.eqd2.fractions}

    @property
    def alpha_beta_gy(self) -> float | None:
        """None for physical dose."""
        return self.eqd2.alpha_beta_gy if self.eqd2 else None

    @property
    def is_partial(self) -> bool:
        """Whether it is known to be less than a course."""
        standing = self.source.standing
        return self.source.is_partial or bool(standing and standing.reason == RecordReason.IN_COURSE)

    @property
    def is_in_doubt(self) -> bool:
        """Whether it may be less than a course, or may not be physical."""
        return bool(self.source.shortfall) or self.source.has(RecordReason.NOT_PHYSICAL)

    @property
    def description(self) -> str:
        """What quantity it is, and of what."""
        if self.eqd2 is None:
            return f"Dose of {self.source.description}"
        fractions = " + ".join(str(each.eqd2.fractions) for each in self.phases or (self,) if each.eqd2)
        return f"EQD2 ({fractions} fractions, alpha/beta {self.eqd2.alpha_beta_gy:g} Gy) of {self.source.description}"

    @property
    def cautions(self) -> tuple[str, ...]:
        """Sentences on why the values may not be those of a whole course."""
        source = self.source
        sentences = [str(note) for note in (source.standing, *source.notes) if note]
        is_mixed = source.is_sum or any(len(plan.fraction_groups) > 1 for plan in source.plans)
        if self.eqd2 and is_mixed and not (self.phases or source.fractions):
            sentences.append(
                "The dose mixes several plans or fraction groups, and this EQD2 takes all fractions to be alike."
            )
        if self.eqd2 and self.fractions not in (None, self.eqd2.fractions):
            sentences.append(f"This EQD2 is for {self.eqd2.fractions} fractions, but the RTPLAN has {self.fractions}.")
        return tuple(sentences)

    def at(self, points_mm: Floats) -> Floats:
        """The Gy at (n, 3) points in DICOM patient coordinates; NaN outside the grid."""
        parts: Sequence[Dose | DoseGrid] = self.phases or self.grids
        gy = np.sum([part.at(points_mm) for part in parts], axis=0)
        return self.eqd2.of(gy) if self.eqd2 and not self.phases else np.asarray(gy)

    def as_eqd2(self, alpha_beta_gy: float, fractions: int | None = None) -> Self:
        """The same dose, converted point by point. Without `fractions`, each plan has the number in its RTPLAN.

        Raises ContournodeError when their number is unknown, or the dose is not the physical dose of whole plans.
        """
        if not (isfinite(alpha_beta_gy) and alpha_beta_gy > 0) or (fractions is not None and fractions < 1):
            raise ConfigError("EQD2 needs an alpha/beta above 0 Gy and one fraction or more; correct them.")
        files = self.source.files
        if self.source.is_partial or any(each.dose_type == "EFFECTIVE" for each in files):
            raise ContournodeError("EQD2 needs the physical dose of a whole course, which this is not; give that dose.")
        if files[0].summation == "PLAN_OVERVIEW" and fractions not in (None, files[0].fractions or fractions):
            raise ContournodeError(
                f"The dose says that it holds {files[0].fractions} fractions, and not {fractions}; "
                "leave the number of fractions out, or give the dose of the whole course."
            )
        if self.source.phases and self.fractions and fractions in (None, self.fractions):
            phases = tuple(load(plan).as_eqd2(alpha_beta_gy) for plan in self.source.phases)
            if self._is_the_sum_of(phases):
                return replace(self, eqd2=Eqd2(self.fractions, alpha_beta_gy), phases=phases)
        if not (fractions := fractions or self.source.fractions):
            raise ContournodeError(
                "EQD2 needs the number of fractions; state it, or give each plan's own dose with its RTPLAN, "
                "if that has one fraction group."
            )
        return replace(self, eqd2=Eqd2(fractions, alpha_beta_gy), phases=())

    def _is_the_sum_of(self, phases: Sequence["Dose"]) -> bool:
        """A planning system's sum may weight its plans, as when a replan took over after some fractions."""
        points_mm = self.grids[0].some_points_mm()
        ours, theirs = (
            np.sum([grid.at(points_mm) for dose in doses for grid in dose.grids], axis=0) for doses in ([self], phases)
        )
        known = np.isfinite(ours + theirs)
        return bool(known.any() and np.isclose(ours[known].sum(), theirs[known].sum(), rtol=_SAME_DOSE_SHARE))


def read_dose(
    paths: AnyPath | Iterable[AnyPath], *, add_plans: bool = False, structures: AnyPath | None = None
) -> Dose:
    """Read the treatment's dose from among RTDOSE files.

    Args:
        paths: RTDOSE and RTPLAN files, or folders with some. With the RTPLANs, missing beams are noticed.
        add_plans: Add the doses of several plans, although nothing in them says that they make one course.
        structures: The RTSTRUCT that the dose is for. Without `add_plans`, plans on another CT are passed over.

    Raises:
        ContournodeError: A file is damaged, no dose can be used, or nothing says which of several is the treatment's.
    """
    decoded: dict[Path, DoseFrames] = {}
    headers: list[Header] = []
    for path in map(Path, [paths] if isinstance(paths, str | PathLike) else paths):
        if path.is_dir():
            headers += filter(None, (_read_if_one_of(each, RT_CLASSES, decoded) for each in files_under(path)))
        elif header := _read_if_one_of(path, (RTDoseStorage, *PLAN_CLASSES), decoded):
            headers.append(header)
        else:
            raise ContournodeError(
                f"{describe(path)} is not an RTDOSE; give the dose that the planning system exported."
            )
    record = patient_record(header for header in headers if not isinstance(header, StructureSetHeader))
    if structures and record.doses and not add_plans:
        own = _read_if_one_of(Path(structures), (RTStructureSetStorage,))
        record = record_for_set(own, headers) if isinstance(own, StructureSetHeader) else record
    return load(record.dose_asked_for(add_plans=add_plans), decoded)


def _read_if_one_of(
    path: Path, sop_classes: Sequence[str], decoded: dict[Path, DoseFrames] | None = None
) -> Header | None:
    if is_dicom(path) and optional(dataset := read_header(path), "SOPClassUID") in sop_classes:
        return read_object(path, dataset, decoded)
    return None


def load(source: PlanDose, decoded: dict[Path, DoseFrames] | None = None) -> Dose:
    if len(source.phases) > 2 and len(source.grids) > 2:
        _refuse_a_hidden_sum(*sorted(source.phases, key=lambda phase: -phase.peak_gy))
    grids: list[DoseGrid] = []
    for files in source.grids:
        grid = DoseGrid(*read_dose_grid([each.path for each in files], decoded))
        if twin := next(filter(grid.lies_as, grids), None):
            np.add(twin.gy, grid.gy, out=twin.gy)
        else:
            grids.append(grid)
    return Dose(grids, source)


def _refuse_a_hidden_sum(highest: PlanDose, *others: PlanDose) -> None:
    """Some planning systems export a sum as one more plan, and only its values show that."""
    fractions = [each.fractions for each in others]
    has_own_fractions = highest.fractions not in (None, 1, sum(filter(None, fractions))) and all(fractions)
    if has_own_fractions or highest.peak_gy > (1 + _SAME_DOSE_SHARE) * sum(each.peak_gy for each in others):
        return
    whole = load(highest)
    points_mm = whole.grids[0].some_points_mm()
    theirs, ours = whole.at(points_mm), np.sum([load(each).at(points_mm) for each in others], axis=0)
    known = np.isfinite(theirs + ours)
    if np.abs(theirs - ours)[known].sum() < _SAME_DOSE_SHARE * theirs[known].sum():
        raise RecordError(RecordNote(RecordReason.HIDDEN_SUM, highest.name))
