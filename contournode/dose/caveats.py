"""What limits a figure or a verdict. Each kind is worded here, once."""

from dataclasses import dataclass
from enum import auto

from contournode.codes import WordedCode


class CaveatKind(WordedCode):
    """Its value is the code that tables give."""

    # The contour
    CUT = auto(), "It is cut off, so its volume, mean and percentages are only those of the part that is drawn."
    GAPS = auto(), "It is not drawn along {:.0f} mm between its ends; fill in those slices."
    GUESSED = auto(), "Its position is guessed, since the CT does not show it."
    INTERPOLATED = auto(), "Part of it is interpolated."
    FLAGGED = auto(), "Its automatic contour is flagged, so check that first."
    AS_READ = auto(), "{}"
    OVERLAPS = auto(), "Its outlines overlap or repeat on {} of its planes, and count once there."
    SKIPS_SLICES = auto(), "It skips some of the CT's slices, and is taken to be joined across them."
    NO_THICKNESS = auto(), "Its thickness is unknown, since no two neighbouring planes of the set are drawn."
    # Its dose
    OUTSIDE_GRID = auto(), "It lies outside the dose grid, so its dose is unknown."
    PARTLY_OUTSIDE_GRID = auto(), "{:.1f}% of it lies outside the dose grid, so the dose to the whole is unknown."
    GRAZES_GRID = auto(), "{:.2g}% of it lies outside the dose grid, and is left out."
    RANGE_OUTSIDE_GRID = auto(), "A shift of {:g} mm takes it out of the dose grid, so its ranges are unknown."
    ISODOSE_OUTSIDE_GRID = auto(), "The dose grid is too small for {}; export the dose on a larger one."
    TOO_SMALL = auto(), "It is too small for {}."
    NO_PRESCRIPTION = auto(), "{} is relative to the prescribed dose, which is not known; state it."
    # A protocol's structure
    MISSING = auto(), "The set has no ROI for {}."
    EMPTY = auto(), "{} encloses nothing."
    AMBIGUOUS = auto(), "{} could be any of {}; rename the others, or name one in the protocol."
    OTHER_PLANES = auto(), "{} cannot be combined, since they are not drawn on parallel planes."
    SIDES_SWAPPED = auto(), "{} lies on the patient's right of {}, so check their names."
    # A verdict
    CUT_IN_DOSE = auto(), "It is cut off where it gets {:.1f} Gy, so what is missing could break the limit."
    PART_OF_COURSE = auto(), "The dose is not known to be the physical dose of a course; give that and its RTPLAN."
    FRACTIONS_UNKNOWN = auto(), "This applies only to {} fractions, and no RTPLAN says how many there are; state that."
    FRACTION_GROUPS = (
        auto(),
        "This applies only to {} fractions, and the plans or fraction groups have {}. "
        "State {} fractions if they follow one another, or {} if they are treated together.",
    )
    OTHER_FRACTIONS = auto(), "This applies only to {} fractions, and the plan has {}."
    NO_EQD2 = auto(), "The limit is in EQD2, which takes an alpha/beta and the number of fractions; state them."
    INEXACT_EQD2 = (
        auto(),
        "This EQD2 may not use each plan's own fractions; give each plan's dose and RTPLAN, and state no number.",
    )
    PHYSICAL_OR_EQD2 = (
        auto(),
        "The verdict would be worse in EQD2; write the limit in EQD2Gy, or state its fractions if it is physical.",
    )
    FAILS_IN_PART = auto(), "The part that could be measured already breaks the limit."
    RANGE_CROSSES_LIMIT = auto(), "Moved by its position error of {:g} mm, its range reaches past the limit."
    # A table, and a risk
    PERCENT_IS_PHYSICAL = auto(), "Percentages of the prescription, and a target's indices, are of physical dose."
    OUTSIDE_MODEL = auto(), "The model holds only for a mean dose of {:g} to {:g} Gy."
    NO_RISK_FACTORS = auto(), "The model needs the patient's risk factors; state them, or that there are none."


@dataclass(frozen=True)
class Caveat:
    """`str(caveat)` is a whole sentence."""

    kind: CaveatKind
    values: tuple[object, ...] = ()

    def __str__(self) -> str:
        return self.kind.sentence.format(*self.values)
