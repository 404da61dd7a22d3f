"""What limits a figure or a verdict. Each kind is worded here, once."""

from dataclasses import dataclass
from enum import StrEnum, auto


class CaveatKind(StrEnum):
    """Its value is the code that tables give."""

    # The contour
    CUT = auto()
    GAPS = auto()
    GUESSED = auto()
    INTERPOLATED = auto()
    FLAGGED = auto()
    AS_READ = auto()
    OVERLAPS = auto()
    SKIPS_SLICES = auto()
    NO_THICKNESS = auto()
    # Its dose
    OUTSIDE_GRID = auto()
    PARTLY_OUTSIDE_GRID = auto()
    GRAZES_GRID = auto()
    RANGE_OUTSIDE_GRID = auto()
    ISODOSE_OUTSIDE_GRID = auto()
    TOO_SMALL = auto()
    NO_PRESCRIPTION = auto()
    # A protocol's structure
    MISSING = auto()
    EMPTY = auto()
    AMBIGUOUS = auto()
    OTHER_PLANES = auto()
    SIDES_SWAPPED = auto()
    # A verdict
    CUT_IN_DOSE = auto()
    PART_OF_COURSE = auto()
    FRACTIONS_UNKNOWN = auto()
    OTHER_FRACTIONS = auto()
    NO_EQD2 = auto()
    INEXACT_EQD2 = auto()
    PHYSICAL_OR_EQD2 = auto()
    FAILS_IN_PART = auto()
    RANGE_CROSSES_LIMIT = auto()
    # A table, and a risk
    PERCENT_IS_PHYSICAL = auto()
    OUTSIDE_MODEL = auto()
    NO_RISK_FACTORS = auto()


_WORDS = {
    CaveatKind.CUT: "It is cut off, so its volume, mean and percentages are only those of the part that is drawn.",
    CaveatKind.GAPS: "It is not drawn along {:.0f} mm between its ends; fill in those slices.",
    CaveatKind.GUESSED: "Its position is guessed, since the CT does not show it.",
    CaveatKind.INTERPOLATED: "Part of it is interpolated.",
    CaveatKind.FLAGGED: "Its automatic contour is flagged, so check that first.",
    CaveatKind.AS_READ: "{}",
    CaveatKind.OVERLAPS: "Its outlines overlap or repeat on {} of its planes, and count once there.",
    CaveatKind.SKIPS_SLICES: "It skips some of the CT's slices, and is taken to be joined across them.",
    CaveatKind.NO_THICKNESS: "Its thickness is unknown, since no two neighbouring planes of the set are drawn.",
    CaveatKind.OUTSIDE_GRID: "It lies outside the dose grid, so its dose is unknown.",
    CaveatKind.PARTLY_OUTSIDE_GRID: "{:.1f}% of it lies outside the dose grid, so the dose to the whole is unknown.",
    CaveatKind.GRAZES_GRID: "{:.2g}% of it lies outside the dose grid, and is left out.",
    CaveatKind.RANGE_OUTSIDE_GRID: "A shift of {:g} mm takes it out of the dose grid, so its ranges are unknown.",
    CaveatKind.ISODOSE_OUTSIDE_GRID: "The dose grid is too small for {}; export the dose on a larger one.",
    CaveatKind.TOO_SMALL: "It is too small for {}.",
    CaveatKind.NO_PRESCRIPTION: "{} is relative to the prescribed dose, which is not known; state it.",
    CaveatKind.MISSING: "The set has no ROI for {}.",
    CaveatKind.EMPTY: "{} encloses nothing.",
    CaveatKind.AMBIGUOUS: "{} could be any of {}; rename the others, or name one in the protocol.",
    CaveatKind.OTHER_PLANES: "{} cannot be combined, since they are not drawn on parallel planes.",
    CaveatKind.SIDES_SWAPPED: "{} lies on the patient's right of {}, so check their names.",
    CaveatKind.CUT_IN_DOSE: "It is cut off where it gets {:.1f} Gy, so what is missing could break the limit.",
    CaveatKind.PART_OF_COURSE: "The dose is not known to be the physical dose of a course; give that and its RTPLAN.",
    CaveatKind.FRACTIONS_UNKNOWN: "It holds for {} fractions, and no RTPLAN gives one number; state that.",
    CaveatKind.OTHER_FRACTIONS: "It holds for {} fractions, and the plan has {}.",
    CaveatKind.NO_EQD2: "The limit is in EQD2, which takes an alpha/beta and the number of fractions; state them.",
    CaveatKind.INEXACT_EQD2: (
        "This EQD2 may not use each plan's own fractions; give each plan's dose and RTPLAN, and state no number."
    ),
    CaveatKind.PHYSICAL_OR_EQD2: (
        "The verdict would be worse in EQD2; write the limit in EQD2Gy, or state its fractions if it is physical."
    ),
    CaveatKind.FAILS_IN_PART: "The part that could be measured already breaks the limit.",
    CaveatKind.RANGE_CROSSES_LIMIT: "Moved by its position error of {:g} mm, its range reaches past the limit.",
    CaveatKind.PERCENT_IS_PHYSICAL: "Percentages of the prescription, and a target's indices, are of physical dose.",
    CaveatKind.OUTSIDE_MODEL: "The model holds only for a mean dose of {:g} to {:g} Gy.",
    CaveatKind.NO_RISK_FACTORS: "The model needs the patient's risk factors; state them, or that there are none.",
}


@dataclass(frozen=True)
class Caveat:
    """`str(caveat)` is a whole sentence."""

    kind: CaveatKind
    values: tuple[object, ...] = ()

    def __str__(self) -> str:
        return _WORDS[self.kind].format(*self.values)
