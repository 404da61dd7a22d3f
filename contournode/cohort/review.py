"""Which patients to look at first: those with a serious flag, or with a value far from the others'."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from contournode.cohort.flags import PatientFlag
from contournode.geometry.grids import Floats

_LEAST_FOR_OUTLIERS = 8
_FENCE = 3  # interquartile ranges past a quartile
_BARS = 16
_REASONS_KEPT = 6


@dataclass(frozen=True)
class Distribution:
    count: int
    quantiles: list[float]  # the least, the quartiles and the greatest
    bars: list[float]  # from 0 to 1


@dataclass(frozen=True)
class PatientToReview:
    weight: float
    patient_id: str
    reasons: list[str]
    picture: str


class Outliers:
    """Values past Tukey's far fences. A volume is compared as a ratio, and weighs more than a dose."""

    def __init__(self) -> None:
        self._weights: dict[str, float] = defaultdict(float)
        self._reasons: dict[str, list[tuple[float, str]]] = defaultdict(list)

    def __contains__(self, patient_id: str) -> bool:
        return patient_id in self._weights

    def examine(
        self, rows: Iterable[dict[str, Any]], structure: str, quantities: list[str], if_cut_off: set[str]
    ) -> dict[str, Distribution]:
        patient_ids, known, is_judged = [], [], True
        for row in rows:
            patient_ids.append(row["patient_id"])
            usable = if_cut_off if row["cut_off"] == "yes" else quantities
            known.append(np.array([row.get(name) if name in usable else None for name in quantities], float))
            is_judged &= row["contours"] != "clinic"  # tumours come in all sizes
        found = {}
        for quantity, values in zip(quantities, np.reshape(known, (-1, len(quantities))).T, strict=True):
            if len(present := values[~np.isnan(values)]):
                bars = np.histogram(present, _BARS, (present.min(), present.max() + 1e-6))[0]
                quantiles = np.percentile(present, [0, 25, 50, 75, 100]).tolist()
                found[quantity] = Distribution(len(present), quantiles, (bars / bars.max()).tolist())
            if is_judged and len(present) >= _LEAST_FOR_OUTLIERS:
                for index, weight in _far_out(values, is_volume=quantity == "volume_ml"):
                    reason = f"{structure} has {quantity} {values[index]:.4g}, and the median is {quantiles[2]:.4g}."
                    self._add(patient_ids[index], weight, reason)
        return found

    def _add(self, patient_id: str, weight: float, reason: str) -> None:
        self._weights[patient_id] += weight
        self._reasons[patient_id] = heapq.nlargest(_REASONS_KEPT, [*self._reasons[patient_id], (weight, reason)])

    def to_review(self, patient_id: str, flags: Sequence[PatientFlag], picture: str) -> PatientToReview | None:
        serious = [str(flag) for flag in flags if flag.is_serious]
        reasons = [*serious[: 2 * _REASONS_KEPT], *(text for _, text in self._reasons.get(patient_id, ()))]
        weight = len(serious) + self._weights.get(patient_id, 0)
        return PatientToReview(weight, patient_id, reasons, picture) if reasons else None


def _far_out(values: Floats, *, is_volume: bool) -> Iterator[tuple[int, float]]:
    scaled = np.log(values.clip(1e-3)) if is_volume else values
    low, high = np.nanpercentile(scaled, [25, 75])
    # Where nearly all are alike, as with a V30Gy of 0, a small difference is no outlier.
    spread = max(high - low, 0.05 if is_volume else 2)
    distances = np.maximum(low - scaled, scaled - high) / spread / _FENCE
    for index in np.flatnonzero(distances > 1).tolist():
        yield index, min(float(distances[index]), 3) * (1 if is_volume else 0.1)
