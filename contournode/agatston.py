"""A scan's coronary calcium score, or the reason why it has none."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import auto
from typing import Any

from contournode.codes import WordedCode

LEFT_MAIN = "A_Coronary_L"
ARTERIES = (LEFT_MAIN, "A_LAD", "A_LCX", "A_Coronary_R")
_CATEGORIES = {0: "0", 10: "1-10", 100: "11-100", 400: "101-400"}  # by their highest score


class NoCalciumScore(WordedCode):
    """Why a scan has no score."""

    CONTRAST = auto(), "the heart holds contrast, which cannot be told from calcium; use a scan without contrast"
    NOISE = auto(), "noise in the heart reaches 130 HU; use a smoother kernel or thicker slices"
    NO_CORONARIES = auto(), "not all four coronaries were drawn; use a scan that shows the whole heart"
    MISSING_SLICES = auto(), "slices are missing; use the whole series"
    PROJECTION = auto(), "an intensity projection changes a lesion's size; use one phase or the average"


class CalciumCaution(WordedCode):
    """Why a score may be too low or too high."""

    METAL = auto(), "Metal lies near a coronary artery. It was left out, with any calcium that touches it."
    THICK_SLICES = auto(), "Slices over 3 mm apart hide small lesions, so the score may be too low."
    TUBE_VOLTAGE = auto(), "The score is defined at 120 kV. It reads higher below that, and lower above it."


@dataclass(frozen=True)
class CalciumScore:
    """The Agatston score of the coronary arteries. It has not been compared with a reader's.

    Attributes:
        by_artery: The score of `A_Coronary_L`, `A_LAD`, `A_LCX` and `A_Coronary_R`; empty when there is no score.
        reason: Why there is no score; None when there is one.
        cautions: Why the score may be too low or too high.
    """

    by_artery: Mapping[str, float] = field(default_factory=dict)
    reason: NoCalciumScore | None = None
    cautions: tuple[CalciumCaution, ...] = ()

    @property
    def agatston(self) -> float | None:
        """The total; None when there is no score."""
        return None if self.reason else round(sum(self.by_artery.values()), 1)

    @property
    def category(self) -> str | None:
        """One of "0", "1-10", "11-100", "101-400" and "over 400"; None when there is no score."""
        if (total := self.agatston) is None:
            return None
        whole = max(round(total), total > 0)
        return next((name for highest, name in _CATEGORIES.items() if whole <= highest), "over 400")

    @property
    def message(self) -> str:
        """Sentences with the reason or the cautions; empty when there are none."""
        if self.reason:
            return f"There is no calcium score, because {self.reason.sentence}."
        return " ".join(caution.sentence for caution in self.cautions)

    def as_json(self) -> dict[str, Any]:
        """As `contournode calcium --json` prints it, and the job log keeps it."""
        return {
            "agatston": self.agatston,
            "by_artery": dict(self.by_artery),
            "category": self.category,
            "reason": self.reason,
            "cautions": list(self.cautions),
            "message": self.message,
        }
