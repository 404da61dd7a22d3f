"""One metric of one structure in one dose. Whatever is costly is worked out once."""

from collections.abc import MutableMapping
from dataclasses import dataclass

import numpy as np

from contournode.anatomy.catalogue import entry_for
from contournode.dose.caveats import Caveat, CaveatKind
from contournode.dose.conformity import isodose_ml, max_gy_beyond
from contournode.dose.dvh import Dvh, dvh_of, shifted_dvhs
from contournode.dose.grids import Dose
from contournode.dose.matching import RoiMatch
from contournode.dose.metrics import Metric, MetricKind
from contournode.dose.outlines import Outlines
from contournode.dose.sampling import scan_lines_of

NEGLIGIBLE_OUTSIDE_PERCENT = 0.5
_ISODOSE_SHARES = {MetricKind.CI: 1.0, MetricKind.R50: 0.5}
_D2CM_MM = 20


@dataclass(frozen=True, eq=False)
class DoseSample:
    """One structure in one dose, as plain values that no metric or protocol affects.

    Attributes:
        volume_ml: 0 when its thickness is unknown, and None when it encloses nothing.
        dvh: That of the part in the dose grid.
        shift_mm: The position error of a coronary, valve or node.
        shifted_dvhs: With such a structure moved that far in each direction.
        width_mm: The diameter with which it was drawn.
        cut_face_gy: The greatest dose where the scan's ends cut it.
    """

    volume_ml: float | None
    dvh: Dvh | None = None
    shift_mm: float | None = None
    shifted_dvhs: tuple[Dvh, ...] = ()
    width_mm: float | None = None
    cut_face_gy: float = 0.0

    @property
    def outside_percent(self) -> float | None:
        inside_ml = self.dvh.volume_ml if self.dvh else 0
        return round(100 * (1 - inside_ml / self.volume_ml), 6) + 0.0 if self.volume_ml else None

    @property
    def is_in_grid(self) -> bool:
        return self.outside_percent is not None and self.outside_percent <= NEGLIGIBLE_OUTSIDE_PERCENT

    @property
    def caveats(self) -> tuple[Caveat, ...]:
        if self.volume_ml is None:
            return (Caveat(CaveatKind.EMPTY, ("It",)),)
        if self.dvh is None:
            return (Caveat(CaveatKind.OUTSIDE_GRID if self.volume_ml else CaveatKind.NO_THICKNESS),)
        if not self.is_in_grid:
            return (Caveat(CaveatKind.PARTLY_OUTSIDE_GRID, (self.outside_percent,)),)
        grazes = Caveat(CaveatKind.GRAZES_GRID, (self.outside_percent,))
        no_range = Caveat(CaveatKind.RANGE_OUTSIDE_GRID, (self.shift_mm,))
        return (grazes,) * bool(self.outside_percent) + (no_range,) * bool(self.shift_mm and not self.shifted_dvhs)


def sample(outlines: Outlines, dose: Dose) -> DoseSample:
    if not outlines.rings or not len((lines := scan_lines_of(outlines)).planes):
        return DoseSample(None)
    if not (volume_ml := lines.volume_ml):
        return DoseSample(0.0)
    shift_mm = entry_for(outlines.standard_name or "").position_error_mm
    dvh = dvh_of(lines, dose)
    return DoseSample(
        volume_ml,
        dvh,
        shift_mm,
        tuple(shifted_dvhs(lines, dose, shift_mm)) if shift_mm and dvh else (),
        outlines.width_mm if shift_mm else None,
        max((float(np.nan_to_num(dose.at(face_mm)).max()) for face_mm in outlines.cut_faces_mm), default=0.0),
    )


@dataclass(frozen=True)
class MetricReading:
    """A metric of the part of a structure that is drawn and lies in the grid, or else why there is none."""

    value: float | None
    range: tuple[float, float] | None = None
    caveats: tuple[Caveat, ...] = ()


class Dosimeter:
    """Measures a physical dose, or its EQD2 for any alpha/beta.

    A percentage of the prescription is always one of physical doses, so that EQD2 does not move the 95% isodose.
    """

    def __init__(
        self,
        physical: Dose,
        fractions: int | None,
        prescription_gy: float | None,
        body: Outlines | None,
        kept: MutableMapping[str, DoseSample],
    ) -> None:
        self.physical, self.fractions, self.prescription_gy = physical, fractions, prescription_gy
        self._body, self._kept = body, kept
        self._doses: dict[float | None, Dose] = {None: physical}
        self._isodoses_ml: dict[float, float | None] = {}
        self._beyond_gy: dict[tuple[str, float | None], float | None] = {}

    def dose(self, alpha_beta_gy: float | None) -> Dose:
        """Raises ContournodeError when it cannot be turned into EQD2."""
        if alpha_beta_gy is not None and alpha_beta_gy not in self._doses:
            self._doses[alpha_beta_gy] = self.physical.as_eqd2(alpha_beta_gy, self.fractions)
        return self._doses[alpha_beta_gy]

    def sample(self, rois: RoiMatch, alpha_beta_gy: float | None) -> DoseSample:
        terms = f"EQD2 {alpha_beta_gy:g} Gy, {self.fractions or 'planned'}" if alpha_beta_gy else "physical"
        if (key := f"{terms}: {rois.key}") not in self._kept:
            self._kept[key] = sample(rois.outlines, self.dose(alpha_beta_gy))
        return self._kept[key]

    def read(self, rois: RoiMatch, metric: Metric, alpha_beta_gy: float | None) -> MetricReading:
        if metric.needs_prescription and not self.prescription_gy:
            return MetricReading(None, caveats=(Caveat(CaveatKind.NO_PRESCRIPTION, (metric.name,)),))
        alpha_beta_gy = None if metric.is_always_physical else alpha_beta_gy
        found = self.sample(rois, alpha_beta_gy)
        if found.dvh is None or not found.volume_ml:
            return MetricReading(None)
        if metric.kind is MetricKind.D2CM:
            amount, unit = self._d2cm_gy(rois, alpha_beta_gy), metric.unit_gy(self.prescription_gy)
        elif metric.kind in _ISODOSE_SHARES:
            amount, unit = self._isodose_ml(_ISODOSE_SHARES[metric.kind]), found.volume_ml
        else:
            return self._from_dvhs(metric, found.dvh, found.shifted_dvhs)
        if amount is None:
            return MetricReading(None, caveats=(Caveat(CaveatKind.ISODOSE_OUTSIDE_GRID, (metric.name,)),))
        return MetricReading(amount / unit)

    def _from_dvhs(self, metric: Metric, dvh: Dvh, shifted: tuple[Dvh, ...]) -> MetricReading:
        if (value := metric.of(dvh, self.prescription_gy)) is None:
            return MetricReading(None, caveats=(Caveat(CaveatKind.TOO_SMALL, (metric.name,)),))
        moved = [each for other in shifted if (each := metric.of(other, self.prescription_gy)) is not None]
        return MetricReading(value, (min(value, *moved), max(value, *moved)) if moved else None)

    def _d2cm_gy(self, target: RoiMatch, alpha_beta_gy: float | None) -> float | None:
        if (key := (target.key, alpha_beta_gy)) not in self._beyond_gy:
            self._beyond_gy[key] = max_gy_beyond(self.dose(alpha_beta_gy), target.outlines, _D2CM_MM, self._body)
        return self._beyond_gy[key]

    def _isodose_ml(self, share: float) -> float | None:
        if share not in self._isodoses_ml:
            self._isodoses_ml[share] = isodose_ml(self.physical, share * (self.prescription_gy or 0), self._body)
        return self._isodoses_ml[share]
