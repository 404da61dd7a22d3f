"""Published models of coronary events and pneumonitis. Each is one that two independent sources agree on."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from math import exp, log
from typing import Any

from contournode.dose.caveats import Caveat, CaveatKind
from contournode.dose.dosimeter import Dosimeter
from contournode.dose.matching import RoiFinder
from contournode.dose.metrics import parse_metrics
from contournode.dose.protocol import Bound, Constraint
from contournode.dose.verdicts import check

# Appelt's odds ratios. "none" states that no factor applies, since that is never assumed.
RISK_FACTORS = {
    "lung-disease": 2.27,
    "lower-tumour": 1.87,
    "over-63": 1.66,
    "sequential-chemotherapy": 1.60,
    "former-smoker": 0.69,
    "smoker": 0.62,
    "none": 1.0,
}


def _percent(logit: float) -> float:
    return 100 / (1 + exp(-logit))


@dataclass(frozen=True)
class RiskModel:
    name: str
    outcome: str
    population: str
    structure: str
    mean_gy: tuple[float, float]  # the range in which it holds
    fractions: tuple[int, int]  # likewise
    quantity: str
    form: Callable[[float, float], float]  # of a coefficient and the mean dose
    coefficient: float
    interval: tuple[float, float] | None = None  # the coefficient's, at 95%
    takes_factors: bool = False

    @property
    def validity(self) -> str:
        return "a mean of {:g} to {:g} Gy, in {} to {} fractions".format(*self.mean_gy, *self.fractions)


RISK_MODELS = (
    RiskModel(
        "Darby 2013", "Major coronary events", "women treated for breast cancer", "Heart", (0.03, 27.7), (15, 40),
        "rate ratio", lambda slope, gy: 1 + slope * gy, 0.074, (0.029, 0.145),
    ),
    RiskModel(
        "van den Bogaard 2017", "Acute coronary events within 9 years", "910 patients treated for breast cancer",
        "Heart", (0.5, 15.3), (15, 40), "hazard ratio", lambda ratio, gy: ratio**gy, 1.165, (1.006, 1.350),
    ),
    RiskModel(
        "van Nimwegen 2016", "Coronary heart disease", "survivors of Hodgkin lymphoma", "Heart", (0, 20), (10, 40),
        "rate ratio", lambda slope, gy: 1 + slope * gy, 0.074, (0.033, 0.148),
    ),
    RiskModel(
        "QUANTEC 2010", "Symptomatic pneumonitis", "pooled series of conventional lung treatment", "Lungs-GTV",
        (7, 27), (25, 40), "% risk", lambda slope, gy: _percent(slope * (gy - 3.87 / 0.126)), 0.126, (0.100, 0.153),
    ),
    RiskModel(
        "Appelt 2014", "Symptomatic pneumonitis", "QUANTEC's series, adjusted for the patient's risk factors",
        "Lungs-GTV", (7, 27), (25, 40), "% risk", lambda slope, gy: _percent(-4.76 + slope * gy), 0.138,
        takes_factors=True,
    ),
)  # fmt: skip


@dataclass(frozen=True)
class RiskEstimate:
    """One model's figure, or else the reason why it gives none."""

    model: RiskModel
    mean_gy: float | None
    value: float | None = None
    interval: tuple[float, float] | None = None
    reason: Caveat | None = None

    def as_json(self) -> dict[str, Any]:
        low, high = self.interval or (None, None)
        figures = {"mean_gy": self.mean_gy, "value": self.value, "low": low, "high": high}
        return {
            "model": self.model.name,
            "outcome": self.model.outcome,
            "structure": self.model.structure,
            "quantity": self.model.quantity,
            **{key: figure and round(figure, 4) for key, figure in figures.items()},
            "population": self.model.population,
            "valid_for": self.model.validity,
            "reason": self.reason and self.reason.kind.value,
            "notes": [str(self.reason)] if self.reason else [],
        }


def estimate(model: RiskModel, finder: RoiFinder, dosimeter: Dosimeter, factors: Collection[str]) -> RiskEstimate:
    """The mean dose is taken as a constraint's is, so that all that makes a verdict unknown withholds a risk too."""
    constraint = Constraint(model.structure, parse_metrics("Mean[Gy]")[0], None, Bound(">=", 0), model.fractions)
    found = check(constraint, finder.find(model.structure), dosimeter, None)
    if found.reason or found.value is None:
        return RiskEstimate(model, found.value, reason=found.caveats[0])
    gy = found.value
    if not model.mean_gy[0] <= gy <= model.mean_gy[1]:
        return RiskEstimate(model, gy, reason=Caveat(CaveatKind.OUTSIDE_MODEL, model.mean_gy))
    value = model.form(model.coefficient, gy)
    if model.takes_factors:
        if not factors:
            return RiskEstimate(model, gy, reason=Caveat(CaveatKind.NO_RISK_FACTORS))
        value = _percent(log(value / (100 - value)) + sum(log(RISK_FACTORS[factor]) for factor in set(factors)))
    ends = [model.form(end, gy) for end in model.interval or ()]
    return RiskEstimate(model, gy, value, (min(ends), max(ends)) if ends else None)
