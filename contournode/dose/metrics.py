"""Dose metrics, spelt as in AAPM TG-263, and four indices for targets."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

from contournode.errors import ConfigError
from contournode.text_files import brief

if TYPE_CHECKING:
    from contournode.dose.dvh import Dvh

USUAL_METRICS = "Mean[Gy],Max[Gy],D0.03cc[Gy],V5Gy[%],V15Gy[%],V20Gy[%],V30Gy[%]"
TARGET_METRICS = "D95%[Gy],V100%[%],CI,R50%,D2cm[%],HI"
MAX_METRICS = 200

_NUMBER = r"(?P<number>\d{1,9}(?:\.\d{0,9})?|\.\d{1,9})"
_DOSE = r"(?P<dose>c?gy|eqd2gy|%)"
_FORMS = (
    rf"(?P<kind>mean|max|min|d2cm)\[{_DOSE}\]",
    rf"(?P<kind>dc?){_NUMBER}(?P<volume>%|cc)\[{_DOSE}\]",
    rf"(?P<kind>c?v){_NUMBER}{_DOSE}\[(?P<volume>cc|%)\]",
    r"(?P<kind>ci|hi|r50%)",
)


class MetricKind(StrEnum):
    MEAN = "mean"
    MAX = "max"
    MIN = "min"
    D = "d"  # the least dose in the hottest volume
    DC = "dc"  # the greatest dose in the coldest volume
    V = "v"  # the volume with a dose or more
    CV = "cv"  # the rest
    CI = "ci"  # the prescription isodose's volume over the target's
    R50 = "r50%"  # likewise for half the prescription
    D2CM = "d2cm"  # the greatest dose 2 cm or more from the target
    HI = "hi"  # (D2% - D98%) / D50%


@dataclass(frozen=True)
class Metric:
    name: str  # as it was asked for
    kind: MetricKind
    number: float
    dose_unit: str  # of the dose that it takes or gives: "gy", "cgy", "eqd2gy", "%", or none for a ratio
    volume_unit: str  # likewise: "cc", "%" or none

    @property
    def gives_volume(self) -> bool:
        return self.kind in (MetricKind.V, MetricKind.CV)

    @property
    def unit(self) -> str:
        """That of its value."""
        return self.volume_unit if self.gives_volume else self.dose_unit

    @property
    def needs_prescription(self) -> bool:
        return self.dose_unit == "%" or self.kind in (MetricKind.CI, MetricKind.R50)

    @property
    def is_always_physical(self) -> bool:
        return self.needs_prescription or self.kind is MetricKind.HI

    @property
    def is_for_targets(self) -> bool:
        return self.kind in (MetricKind.CI, MetricKind.R50, MetricKind.D2CM, MetricKind.HI)

    @property
    def is_of_the_hottest_part(self) -> bool:
        """Such a metric holds for a structure that is drawn only where the dose is."""
        return self.kind in (MetricKind.MAX, MetricKind.D, MetricKind.V) and self.volume_unit != "%"

    @property
    def grows_with_the_structure(self) -> bool:
        """Whether its value for a part is the least that it can be for the whole."""
        return self.is_of_the_hottest_part or (self.kind is MetricKind.CV and self.volume_unit == "cc")

    def unit_gy(self, prescription_gy: float | None) -> float:
        return {"cgy": 0.01, "%": (prescription_gy or 0) / 100}.get(self.dose_unit, 1)

    def of(self, dvh: "Dvh", prescription_gy: float | None = None) -> float | None:
        """For all but CI, R50% and D2cm, which take more than a DVH. None when there is too little volume or dose."""
        volume_ml, unit_gy = dvh.volume_ml, self.unit_gy(prescription_gy)
        unit_ml = volume_ml / 100 if self.volume_unit == "%" else 1
        if self.gives_volume:
            hot_ml = dvh.ml_with(self.number * unit_gy)
            return (hot_ml if self.kind is MetricKind.V else volume_ml - hot_ml) / unit_ml
        if self.kind in (MetricKind.D, MetricKind.DC):
            if (ml := self.number * unit_ml) > volume_ml * (1 + 1e-9):
                return None
            return dvh.gy_to(ml if self.kind is MetricKind.D else volume_ml - ml) / unit_gy
        if self.kind is MetricKind.HI:
            hottest, median, coldest = (dvh.gy_to(share * volume_ml) for share in (0.02, 0.5, 0.98))
            return (hottest - coldest) / median if median else None
        gy = {MetricKind.MEAN: dvh.mean_gy, MetricKind.MIN: dvh.gy[0], MetricKind.MAX: dvh.gy[-1]}[self.kind]
        return float(gy) / unit_gy


def parse_metrics(names: str | Iterable[str]) -> list[Metric]:
    """From a list, or from text with commas between them. Raises ConfigError."""
    wanted = dict.fromkeys(filter(None, map(str.strip, names.split(",") if isinstance(names, str) else names)))
    if not 1 <= len(wanted) <= MAX_METRICS:
        raise ConfigError(f"From 1 to {MAX_METRICS} metrics can be measured; list them as in {USUAL_METRICS}.")
    for name in wanted:
        if parse_metric(name) is None:
            raise ConfigError(f"{brief(name)} is not a known metric; {METRIC_REMEDY}.")
    return list(filter(None, map(parse_metric, wanted)))


METRIC_REMEDY = (
    "write it with its unit, as in Mean[Gy], Max[Gy], Min[Gy], D95%[Gy] (up to 100%), D0.03cc[Gy], V15Gy[%], "
    "V15Gy[cc] or CV15Gy[cc], or for a target CI, R50%, D2cm[%] or HI"
)


def parse_metric(name: str) -> Metric | None:
    spelling = "".join(name.lower().split())
    if (match := next(filter(None, (re.fullmatch(form, spelling) for form in _FORMS)), None)) is None:
        return None
    parts = {"number": "0", "dose": "", "volume": ""} | match.groupdict()
    metric = Metric(name, MetricKind(parts["kind"]), float(parts["number"]), parts["dose"], parts["volume"])
    return None if not metric.gives_volume and metric.volume_unit == "%" and metric.number > 100 else metric
